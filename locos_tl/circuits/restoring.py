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

from locos_tl.curves.gap import require_a_gap
from locos_tl.data.pair import Pair
from locos_tl.model.intervening.readout import Readout
from locos_tl.model.intervening.replay import Edit, Twins, replays
from locos_tl.model.running.batch import Batching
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


class Restoring(NamedTuple):
    """What is restored, one component at a time, and how the effect is found."""

    over: str
    exact: bool = True
    readout: Callable[[Pair, ModelView], Readout] = Pair.readout

    def components(self, view: ModelView) -> list[tuple[int, int]]:
        """The layer of each, and its head or else 0."""
        if self.over == "heads":
            return list(view.heads)
        layers = range(view.n_layers)
        return [(layer, 0) for layer in layers if self.over == "resid" or view.mlp_hooks(layer)]

    def run(self, name: str, runner: Runner, pairs: list[Pair], places: list[Places]) -> Restored:
        """Measure each pair at its own places. A task with no positive gap is refused."""
        view = runner.view

        def measure(index: int, batching: Batching) -> dict[str, Any]:
            return self._measure(view, batching, pairs[index], places[index])

        def inputs(index: int) -> list[Any]:
            method = self.exact or [_POINTS, _MEASURED]
            return [pairs[index].content, self.over, method, places[index]]

        results = runner.map(name, [pair.prompt for pair in pairs], measure, inputs)
        gaps = torch.tensor([result["gap"] for result in results.values()])
        runner.notes += require_a_gap([pairs[index].prompt for index in results], gaps)
        effects = torch.stack([torch.as_tensor(result["value"]) for result in results.values()])
        effects = effects.reshape(len(results), len(places[0]), view.n_layers, -1)
        return Restored(list(results), effects, gaps)

    def _measure(
        self, view: ModelView, batching: Batching, pair: Pair, places: Places
    ) -> dict[str, Any]:
        passes = [_TwoRuns(self, view, batching, part, places) for part in pair.by_pass(view)]
        width = view.n_heads if self.over == "heads" else 1
        effects = torch.zeros(len(places), view.n_layers, width)
        to_measure = [self.components(view)] * len(places)
        if not self.exact:
            for runs in passes:
                runs.add_estimates(effects, 1 / len(passes))
            to_measure = _largest(effects)
        for place, components in enumerate(to_measure):
            if components:
                layers, heads = zip(*components, strict=True)
                measured = [runs.exact_effects(place, components) for runs in passes]
                effects[place, layers, heads] = torch.stack(measured).mean(0)
        return {"gap": fmean(runs.gap for runs in passes), "value": effects}


class _TwoRuns:
    """A pair's clean run and its corrupted one, from the first position that is restored."""

    def __init__(
        self, how: Restoring, view: ModelView, batching: Batching, pair: Pair, places: Places
    ) -> None:
        readout = how.readout(pair, view)
        # Before the first change the two runs are the same, and restoring does nothing.
        changed = range(pair.first_change, len(pair.clean))
        places = [[position for position in at if position in changed] for at in places]
        first = min([readout.columns[0], *(at[0] for at in places if at)])
        shared = min(first, pair.first_change)

        self._over = how.over
        self._places = [[position - first for position in at] for at in places]
        self._skip = first - shared
        twins = Twins(pair.clean, pair.corrupted, readout)
        self._from_the_change = replays(view, batching, [twins], shared)
        clean, self._corrupted = (run.from_column(self._skip) for run in self._from_the_change)
        self._restored = clean.record(SITES[how.over])
        self.gap = float((clean.metric - self._corrupted.metric).mean())

    def exact_effects(
        self, place: int, components: Sequence[tuple[int, int]]
    ) -> Float[Tensor, " component"]:
        columns = self._places[place]
        corrupted = self._corrupted
        if not columns:
            return torch.zeros(len(components))
        skip = min(columns[0], corrupted.columns[0])
        at = torch.isin(torch.arange(skip, corrupted.length), torch.tensor(columns))
        variants = []
        for layer, head in components:
            own = head if self._over == "heads" else None
            sites = [site for site in self._restored if site[1] == layer]
            variants.append([Edit(site, self._restored[site][skip:], own, at) for site in sites])
        return corrupted.from_column(skip).effects(variants).mean(-1).cpu()

    def add_estimates(self, effects: Effects, weight: float) -> None:
        before = self._corrupted.record(SITES[self._over])
        clean, corrupted = self._from_the_change
        start, end = (run.record(["input"], layers=[0])[_EMBEDDINGS] for run in (corrupted, clean))
        points = [[Edit(_EMBEDDINGS, start.lerp(end, point))] for point in _POINTS]
        weight /= len(points) * len(self._corrupted.metric)  # a gradient is a sum over both
        for batch in corrupted.in_batches(points):
            gradients = corrupted.gradients_at(SITES[self._over], batch, self._skip)
            for site, gradient in gradients.items():
                change = (self._restored[site] - before[site]).to(gradient)
                by_position = (gradient * change).sum(-1).cpu()
                for place, columns in enumerate(self._places):
                    effects[place, site[1]] += weight * by_position[columns].sum(0)


def _largest(estimates: Effects) -> list[list[tuple[int, int]]]:
    """For each place, the layers and heads that have one of the largest estimates of all."""
    sizes = estimates.abs()
    least = sizes.flatten().topk(min(_MEASURED, sizes.numel())).values[-1]
    is_large = (sizes >= least) & (sizes > 0)
    return [[(layer, head) for layer, head in own.nonzero().tolist()] for own in is_large]
