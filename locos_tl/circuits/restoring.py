"""Activation patching: run the corrupted prompt, restore one clean activation, see what returns."""

from collections.abc import Callable, Sequence
from statistics import fmean
from typing import Any, NamedTuple

import torch
from jaxtyping import Float
from torch import Tensor

from locos_tl.data.pair import Pair
from locos_tl.model.intervening.readout import Readout
from locos_tl.model.intervening.replay import Activations, Edit, Replay
from locos_tl.model.running.cached_batch import Batching
from locos_tl.model.running.prefill import prefill
from locos_tl.model.view.model_view import ModelView

# The kinds of site that make up each kind of component.
SITES = {"heads": ["z"], "mlps": ["MLP", "experts"], "resid": ["input"]}


class Component(NamedTuple):
    layer: int
    head: int | None = None


class Restoring(NamedTuple):
    """What is restored, one component at a time, and how the effect is found."""

    over: str
    exact: bool
    readout: Callable[[Pair, ModelView], Readout] = Pair.readout

    def components(self, view: ModelView) -> list[Component]:
        if self.over == "heads":
            return [Component(*head) for head in view.heads]
        layers = range(view.n_layers)
        return [Component(i) for i in layers if self.over == "resid" or view.mlp_hooks(i)]

    def measure(
        self, view: ModelView, batching: Batching, pair: Pair, places: Sequence[Sequence[int]]
    ) -> dict[str, Any]:
        """The pair's `gap`, and as `value` each component's effect at each set of positions."""
        gaps = []
        values = []
        for part in pair.by_pass(view):
            readout = self.readout(part, view)
            # Before the first change the two runs are the same, and restoring does nothing.
            first = max(pair.first_change, min((at[0] for at in places if at), default=0))
            start = min(first, readout.columns[0])
            clean, corrupted = replays(view, batching, part, start, readout)
            columns = [[i - start for i in at if first <= i < len(part.clean)] for at in places]
            gaps.append(float((clean.metric - corrupted.metric).mean()))
            values.append(self._effects(clean, corrupted, columns).cpu())
        return {"gap": fmean(gaps), "value": torch.stack(values).mean(0)}

    def _effects(
        self, clean: Replay, corrupted: Replay, places: list[list[int]]
    ) -> Float[Tensor, "place component"]:
        restored = clean.record(SITES[self.over])
        if self.exact:
            return torch.stack([self._exactly(restored, corrupted, at).cpu() for at in places])
        by_position = self._from_a_gradient(restored, corrupted)
        return torch.stack([by_position[at].sum(0) for at in places])

    def _exactly(
        self, restored: Activations, corrupted: Replay, columns: list[int]
    ) -> Float[Tensor, " component"]:
        components = self.components(corrupted.view)
        if not columns:
            return torch.zeros(len(components))
        skip = min(columns[0], corrupted.columns[0])
        at = torch.isin(torch.arange(skip, len(corrupted.tokens)), torch.tensor(columns))
        variants = [
            [Edit(site, x[skip:], head, at) for site, x in restored.items() if site[1] == layer]
            for layer, head in components
        ]
        return corrupted.from_column(skip).effects(variants).mean(-1)

    def _from_a_gradient(
        self, restored: Activations, corrupted: Replay
    ) -> Float[Tensor, "pos component"]:
        """Attribution patching: the activation's change, along the corrupted run's gradient."""
        gradients = corrupted.gradients_at(SITES[self.over])
        before = corrupted.record(SITES[self.over])
        by_layer: dict[int, Any] = {}
        for site, gradient in gradients.items():
            change = (restored[site].float() - before[site]).to(gradient)
            effect = (gradient * change).sum(-1).reshape(len(change), -1)
            by_layer[site[1]] = by_layer.get(site[1], 0) + effect
        effects = torch.cat([by_layer[layer] for layer in sorted(by_layer)], dim=1)
        return effects / len(corrupted.metric)


def replays(
    view: ModelView, batching: Batching, pair: Pair, start: int, readout: Readout
) -> tuple[Replay, Replay]:
    """The clean run and the corrupted one, from position `start` on."""
    clean, corrupted = prefill(view, batching, [pair.clean[:start], pair.corrupted[:start]])
    return (
        Replay(clean, pair.clean[start:], readout.after(start)),
        Replay(corrupted, pair.corrupted[start:], readout.after(start)),
    )
