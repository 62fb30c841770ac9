"""After a pop, do the unit probes read the restored board, or the abandoned one?"""

from collections.abc import Mapping
from typing import NamedTuple

import pandas as pd
import torch
from jaxtyping import Bool, Int
from plotly.graph_objects import Figure
from torch import Tensor
from torch.nn.functional import pad

from locos_tl.circuits.probes import Probe
from locos_tl.errors import InputError
from locos_tl.io.display import Result, Summary, with_interval
from locos_tl.maths.statistics import share_interval
from locos_tl.model.view.protocol import Model
from locos_tl.plots import figures
from locos_tl.sudoku.board import Board, Placed
from locos_tl.sudoku.generator import dig_for_guesses, stream
from locos_tl.sudoku.readout import residual
from locos_tl.sudoku.sample import PuzzleSample
from locos_tl.sudoku.solver import write_traces
from locos_tl.sudoku.stack import states

MOMENTS = {"before the pop": -1, "at the pop": 0, "a token later": 1}
_TRIES = 4  # traces of each puzzle: a lucky guess leaves no pop


class Reader(NamedTuple):
    model: Model
    probes: list[Probe]  # the unit probe of each layer


class AfterPop(Result):
    """The unit probes around a trace's first pop. They were fitted where there is none."""

    def __init__(self, frame: pd.DataFrame, n_puzzles: int) -> None:
        self._frame = frame
        self._n_puzzles = n_puzzles

    def to_frame(self) -> pd.DataFrame:
        """`model, moment, layer, undone, low, high, kept`, with a 95% interval over puzzles.

        A pop takes digits out of units. `undone` is the share of those that the probes read as
        gone, and `kept` the share of the digits that stay which they read as there. A model that
        follows the stack has `undone` near 0 before the pop, and both near 1 from it on.
        """
        return self._frame.copy()

    def plot(self) -> Figure:
        """`undone` by layer. The untrained model's is grey."""
        frame = self._frame.query("model == 'trained' or moment == 'at the pop'")
        series = frame["moment"] + frame["model"].map({"trained": "", "untrained": ", untrained"})
        return figures.curves(
            frame.assign(moment=series)[["moment", "layer", "undone", "low", "high"]],
            "Digits that a pop takes back",
            "Bands: 95% intervals",
            "layer",
            "share that the unit probes read as gone",
            controls=["at the pop, untrained"],
        )

    def reading(self) -> list[str]:
        """Sentences on the layer whose reading changes most across the pop."""
        trained = self._frame.query("model == 'trained'").set_index(["moment", "layer"])
        change = trained.loc["a token later", "undone"] - trained.loc["before the pop", "undone"]
        layer = change.idxmax()
        before, at, after = (trained.loc[moment, layer] for moment in MOMENTS)
        verdict = "It is unclear whether a pop restores the board"
        if after["low"] > max(before["high"], 0.5) and after["kept"] > 0.5:
            verdict = "A pop restores the board"
        elif after["high"] < 0.5:
            verdict = "A pop does not restore the board"
        shares = [with_interval(x["undone"], x["low"], x["high"]) for x in (before, at, after)]
        return [
            f"{verdict}. Of the digits that it takes back, layer {layer}'s probes read {shares[0]} "
            f"as gone a token before it, {shares[1]} at it, and {shares[2]} a token later.",
            f"Of the digits that stay, they read {before['kept']:.2f}, {at['kept']:.2f} and "
            f"{after['kept']:.2f} as there. Where that is low, they read no board at all.",
        ]

    def _summary(self) -> Summary:
        table = self._frame.pivot_table("undone", ["model", "moment"], "layer", sort=False)
        table = table.rename(columns="layer {}".format).rename_axis(columns=None).reset_index()
        title = f"Digits taken back that the probes read as gone, {self._n_puzzles:,} puzzles"
        return Summary(title, table, self.reading())


def after_pop(board: Board, readers: Mapping[str, Reader], n: int, seed: int) -> AfterPop:
    """`readers` are named "trained" and "untrained"."""
    n_ctx = min(reader.model.cfg.n_ctx for reader in readers.values())
    traces, pops = _up_to_the_first_pop(board, n, n_ctx, seed)
    placed = states(board, traces).placed
    puzzles = torch.arange(len(traces))
    abandoned = _in_units(board, placed[puzzles, pops - 1])
    rows = []
    for name, reader in readers.items():
        layers = [residual(layer) for layer in range(len(reader.probes))]
        for moment, offset in MOMENTS.items():
            at = torch.arange(traces.shape[1]) == (pops + offset)[:, None]
            seen = PuzzleSample(board, traces).read(reader.model, layers, at)
            restored = _in_units(board, placed[puzzles, pops + max(offset, 0)])
            gone = abandoned & ~restored
            for layer, probe in enumerate(reader.probes):
                read = probe.predict(seen[residual(layer)])
                undone = (gone & ~read).sum(-1)
                counts = gone.sum(-1)
                bounds = share_interval(undone / counts.clamp(min=1), seed, weights=counts)
                share = float(undone.sum() / counts.sum())
                kept = float(read[abandoned & restored].float().mean())
                rows.append((name, moment, layer, share, *bounds.tolist(), kept))
    columns = ["model", "moment", "layer", "undone", "low", "high", "kept"]
    return AfterPop(pd.DataFrame(rows, columns=columns), len(traces))


def _in_units(board: Board, placed: Placed) -> Bool[Tensor, "batch unit_digit"]:
    return board.position(placed).met[:, board.n_cells :] > 0


def _up_to_the_first_pop(
    board: Board, n: int, n_ctx: int, seed: int
) -> tuple[Int[Tensor, "batch pos"], Int[Tensor, " batch"]]:
    """A trace for each of n puzzles that gave one with a pop, and where that pop is.

    One push comes before it, so that a model that never nests its guesses is asked fairly.
    """
    source = stream("popping", seed)
    clues = board.placed(dig_for_guesses(board, n, source)).repeat_interleave(_TRIES, dim=0)
    traces, _ = write_traces(board, clues, source, n_ctx)
    is_pop = pad(traces[:, :-1] == board.pop, (0, 1))  # a token must follow it
    is_pop &= (traces == board.push).cumsum(-1) == 1
    has_pop = is_pop.any(-1).unflatten(0, (n, _TRIES))
    first_try = torch.arange(n) * _TRIES + has_pop.byte().argmax(-1)
    chosen = first_try[has_pop.any(-1)]
    if len(chosen) < 2:
        raise InputError(f"Too few traces have a pop within the model's {n_ctx} positions.")
    pops = is_pop[chosen].byte().argmax(-1)
    return traces[chosen, : int(pops.max()) + 2], pops
