"""Activation patching: run the corrupted prompt, restore one clean activation, see what returns.

An exact effect takes a pass for each activation. An estimate is (clean − corrupted activation) ·
the metric's gradient there. One gradient misses large effects altogether, so it is a mean over
points between the corrupted embeddings and the clean ones (an integrated gradient). The few
largest estimates are then measured exactly.
"""

from collections.abc import Callable, Sequence
from statistics import fmean
from typing import Any, NamedTuple

import torch
from jaxtyping import Float
from torch import Tensor

from locos_tl.circuits.gap import require_a_gap
from locos_tl.data.pair import Pair
from locos_tl.model.intervening.readout import Readout
from locos_tl.model.intervening.replay import Activations, Edit, Replay
from locos_tl.model.running.cached_batch import Batching
from locos_tl.model.running.prefill import prefill
from locos_tl.model.view.model_view import ModelView
from locos_tl.runs.runner import Runner

# The kinds of site that make up each kind of component.
SITES = {"heads": ["z"], "mlps": ["MLP", "experts"], "resid": ["input"]}
_POINTS = (0.1, 0.3, 0.5, 0.7, 0.9)  # of the way from the corrupted embeddings to the clean ones
_MEASURED = 8  # of a pair's estimates, the largest
_EMBEDDINGS = ("input", 0)

Places = list[list[int]]  # sets of positions, each of which is restored at once
Effects = Float[Tensor, "place layer head"]  # with one "head" for an MLP or a layer's input


class Restored(NamedTuple):
    """The effects on a task's pairs, in the metric's units."""

    indices: list[int]  # of the pairs that memory could hold
    effects: Float[Tensor, "pair place layer head"]
    gaps: Float[Tensor, " pair"]
    notes: list[str]


class Restoring(NamedTuple):
    """What is restored, one component at a time, and how the effect is found."""

    over: str
    exact: bool
    readout: Callable[[Pair, ModelView], Readout] = Pair.readout

    def components(self, view: ModelView) -> list[tuple[int, int]]:
        """The layer of each, and its head or else 0."""
        if self.over == "heads":
            return list(view.heads)
        layers = range(view.n_layers)
        return [(layer, 0) for layer in layers if self.over == "resid" or view.mlp_hooks(layer)]

    def run(
        self, name: str, view: ModelView, runner: Runner, pairs: list[Pair], places: list[Places]
    ) -> Restored:
        """Measure each pair at its own places. A task with no positive gap is refused."""

        def measure(index: int, batching: Batching) -> dict[str, Any]:
            return self._measure(view, batching, pairs[index], places[index])

        def inputs(index: int) -> list[Any]:
            method = self.exact or [_POINTS, _MEASURED]
            return [pairs[index].content, self.over, method, places[index]]

        results, notes = runner.map(name, view, [x.prompt for x in pairs], measure, inputs=inputs)
        gaps = torch.tensor([result["gap"] for result in results.values()])
        notes += require_a_gap([pairs[index] for index in results], gaps)
        effects = torch.stack([torch.as_tensor(result["value"]) for result in results.values()])
        effects = effects.reshape(len(results), len(places[0]), view.n_layers, -1)
        return Restored(list(results), effects, gaps, notes)

    def _measure(
        self, view: ModelView, batching: Batching, pair: Pair, places: Places
    ) -> dict[str, Any]:
        gaps = []
        values = []
        for part in pair.by_pass(view):
            readout = self.readout(part, view)
            # Before the first change the two runs are the same, and restoring does nothing.
            start = min(pair.first_change, readout.columns[0])
            changed = range(pair.first_change, len(part.clean))
            columns = [[i - start for i in at if i in changed] for at in places]
            clean, corrupted = replays(view, batching, part, start, readout)
            gap, effects = self._gap_and_effects(clean, corrupted, columns)
            gaps.append(gap)
            values.append(effects)
        return {"gap": fmean(gaps), "value": torch.stack(values).mean(0)}

    def _gap_and_effects(
        self, clean: Replay, corrupted: Replay, places: Places
    ) -> tuple[float, Effects]:
        view = clean.view
        skip = min(
            [clean.columns[0], *(at[0] for at in places if at)]
        )  # tokens that stay as they are
        places = [[column - skip for column in at] for at in places]
        clean_rest = clean.from_column(skip)
        corrupted_rest = corrupted.from_column(skip)
        restored = clean_rest.record(SITES[self.over])

        effects = torch.zeros(
            len(places), view.n_layers, view.n_heads if self.over == "heads" else 1
        )
        to_measure = [self.components(view)] * len(places)
        if not self.exact:
            before = corrupted_rest.record(SITES[self.over])
            for site, gradient in self._mean_gradients(clean, corrupted, skip).items():
                by_position = (
                    (gradient * (restored[site] - before[site]).to(gradient)).sum(-1).cpu()
                )
                for place, at in enumerate(places):
                    effects[place, site[1]] += by_position[at].sum(0)
            to_measure = _largest(effects)

        for place, (at, components) in enumerate(zip(places, to_measure, strict=True)):
            if at and components:
                layers, heads = zip(*components, strict=True)
                effects[place, layers, heads] = self._exactly(
                    restored, corrupted_rest, at, components
                )
        return float((clean_rest.metric - corrupted_rest.metric).mean()), effects

    def _exactly(
        self,
        restored: Activations,
        corrupted: Replay,
        columns: list[int],
        components: Sequence[tuple[int, int]],
    ) -> Float[Tensor, " component"]:
        skip = min(columns[0], corrupted.columns[0])
        at = torch.isin(torch.arange(skip, len(corrupted.tokens)), torch.tensor(columns))
        variants = []
        for layer, head in components:
            own = head if self.over == "heads" else None
            sites = [site for site in restored if site[1] == layer]
            variants.append([Edit(site, restored[site][skip:], own, at) for site in sites])
        return corrupted.from_column(skip).effects(variants).mean(-1).cpu()

    def _mean_gradients(self, clean: Replay, corrupted: Replay, skip: int) -> Activations:
        """The metric's gradient after the first `skip` tokens, averaged over points and steps."""
        start, end = (run.record(["input"], layers=[0])[_EMBEDDINGS] for run in (corrupted, clean))
        weight = 1 / (len(_POINTS) * len(corrupted.metric))
        means: dict[Any, Any] = {}
        variants = [[Edit(_EMBEDDINGS, start.lerp(end, point))] for point in _POINTS]
        for batch in corrupted.in_batches(variants):
            for site, gradient in corrupted.gradients_at(SITES[self.over], batch, skip).items():
                means[site] = means.get(site, 0) + weight * gradient
        return means


def _largest(estimates: Effects) -> list[list[tuple[int, int]]]:
    """For each place, the layers and heads that have one of the largest estimates of all."""
    sizes = estimates.abs()
    least = sizes.flatten().topk(min(_MEASURED, sizes.numel())).values[-1]
    is_large = (sizes >= least) & (sizes > 0)
    return [[(layer, head) for layer, head in own.nonzero().tolist()] for own in is_large]


def replays(
    view: ModelView, batching: Batching, pair: Pair, start: int, readout: Readout
) -> tuple[Replay, Replay]:
    """The clean run and the corrupted one from `start` on, before which they must be the same."""
    [prefix] = prefill(view, batching, [pair.clean[:start]])
    return (
        Replay(prefix, pair.clean[start:], readout.after(start)),
        Replay(prefix, pair.corrupted[start:], readout.after(start)),
    )
