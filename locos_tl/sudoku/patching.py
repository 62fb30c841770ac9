"""Patching along the probes' directions, to make the model believe that a placement is made."""

import pandas as pd
import torch
from jaxtyping import Float
from plotly.graph_objects import Figure
from torch import Tensor

from locos_tl.circuits import patch_directions
from locos_tl.errors import InputError
from locos_tl.io.display import Result, Summary, with_interval
from locos_tl.maths.statistics import bootstrap_interval
from locos_tl.model import Model
from locos_tl.model.view.undo import borrows_model
from locos_tl.plots import figures
from locos_tl.plots.boards import boards
from locos_tl.sudoku.board import as_text
from locos_tl.sudoku.probes import BoardProbes
from locos_tl.sudoku.puzzles import stream
from locos_tl.sudoku.sample import PuzzleSample, residual, sample

_PATCHES = ("units", "random", "random, as large")


class UnitPatching(Result):
    """How the logit of the solver's next placement changes under each patch.

    "units" follows the probes' three directions for that digit's row, column and box. "random"
    follows three random ones, and so moves less; "random, as large" is a random step of the same
    length as "units".
    """

    def __init__(
        self, data: PuzzleSample, changes: Float[Tensor, "patch layer puzzle placement"]
    ) -> None:
        self._data = data
        self._changes = changes
        self._next = data.traces[data.later(1)]

    def to_frame(self) -> pd.DataFrame:
        """A table of `patch, layer, change, low, high`: the mean change in logits, with a 95%
        interval.
        """
        own = self._changes[:, :, torch.arange(len(self._next)), self._next].permute(2, 0, 1)
        table = torch.cat([own.mean(0)[None], bootstrap_interval(own, None, 0)])
        rows = [
            (patch, layer, *table[:, i, layer].tolist())
            for i, patch in enumerate(_PATCHES)
            for layer in range(table.shape[2])
        ]
        return pd.DataFrame(rows, columns=["patch", "layer", "change", "low", "high"])

    def plot(self) -> Figure:
        """The change by layer, beside its controls."""
        title = "Patching a placement's unit directions"
        subtitle = "Bands: 95% intervals"
        return figures.curves(
            self.to_frame(), title, subtitle, "layer", "change in its logit", controls=_PATCHES[1:]
        )

    def plot_board(self, puzzle: int = 0) -> Figure:
        """The change in that digit's logit by cell, at the layer where the patch does most."""
        if puzzle not in range(len(self._next)):
            raise InputError(f"Choose a puzzle from 0 to {len(self._next) - 1}.")
        board = self._data.board
        token = int(self._next[puzzle])
        layer = int(self.to_frame().query("patch == 'units'")["change"].argmin())
        changes = self._changes[:, layer, puzzle, token % board.size :: board.size]
        [text] = as_text(board.grids(self._data.placed(self._data.later(0))[puzzle, None]))
        title = (
            f"Logits of the digit {token % board.size + 1}, with {board.words[token]} patched in "
            f"at layer {layer}"
        )
        return boards(
            dict(zip(_PATCHES, changes.numpy(), strict=True)),
            board.box,
            title,
            "change",
            signed=True,
            text=text,
        )

    def _summary(self) -> Summary:
        frame = self.to_frame()
        frame["cell"] = [with_interval(r.change, r.low, r.high) for r in frame.itertuples()]
        table = frame.pivot(index="layer", columns="patch", values="cell")[list(_PATCHES)]
        title = f"Change in the next placement's logit, {len(self._next):,} puzzles [95% interval]"
        return Summary(title, table.rename_axis(columns=None).reset_index())


@borrows_model
def patch_units(model: Model, probes: BoardProbes, *, n: int = 1000, seed: int = 0) -> UnitPatching:
    """At `clues_end`, move the residual toward what it is one placement later, along the unit
    probes' directions for that placement alone."""
    if not isinstance(probes, BoardProbes) or probes.model is not model:
        raise InputError("probes must come from probe_board, on this same model.")
    data = sample(model, n, "patching", seed)
    noise = stream("directions", seed)
    changes = []
    for batch in data.batches():
        by_layer = [_changes(probes, batch, layer, noise) for layer in range(model.cfg.n_layers)]
        changes.append(torch.stack(by_layer, dim=1))
    return UnitPatching(data, torch.cat(changes, dim=2))


def _changes(
    probes: BoardProbes, batch: PuzzleSample, layer: int, noise: torch.Generator
) -> Float[Tensor, "patch puzzle placement"]:
    board = batch.board
    name = residual(layer)
    start = batch.start
    clean = batch.read(probes.model, [name], batch.later(0))
    now = clean[name]
    later = batch.read(probes.model, [name], batch.later(1))[name]

    def change(directions: Tensor, source: Tensor) -> dict[str, Tensor]:
        hooks = patch_directions(name, directions, source, start)
        seen = batch.read(probes.model, [name], batch.later(0), hooks)
        return {key: x - clean[key] for key, x in seen.items()}

    units = board.constraints[batch.traces[batch.later(1)], 1:] - board.n_cells
    directions = probes.probes["unit", layer].weight.T[units]
    random = torch.nn.functional.normalize(torch.randn(directions.shape, generator=noise), dim=-1)
    own = change(directions, later)
    as_large = now + own[name].norm(dim=-1, keepdim=True) * random[:, 0]
    patches = own, change(random, later), change(random[:, :1], as_large)
    return torch.stack([patch["logits"][:, : board.n_placements] for patch in patches])
