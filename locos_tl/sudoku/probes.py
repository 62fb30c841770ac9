"""Probes of the board in the residual stream, after the clues and after a `pop`."""

from collections.abc import Mapping
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

import pandas as pd
import torch
from jaxtyping import Bool, Float, Int
from plotly.graph_objects import Figure
from torch import Tensor
from torch.nn.functional import normalize, pad

from locos_tl.circuits.activations import Probe, fit_probe
from locos_tl.errors import InputError, one_of, whole_number
from locos_tl.io.display import Result, Summary, with_interval
from locos_tl.maths.statistics import share_interval
from locos_tl.model import Model
from locos_tl.model.checking.self_check import checked_view
from locos_tl.model.loading.load import load
from locos_tl.model.view.undo import borrows_model
from locos_tl.plots import figures
from locos_tl.plots.boards import boards
from locos_tl.sudoku.board import UNITS, Board, Placed, as_text, states
from locos_tl.sudoku.presets import recipe_of, save_model
from locos_tl.sudoku.puzzles import MAX_PUZZLES, dig_for_guesses, stream
from locos_tl.sudoku.sample import PuzzleSample, residual, sample
from locos_tl.sudoku.solver import write_traces

MOMENTS = {"before the pop": -1, "at the pop": 0, "a token later": 1}
_TRIES = 4  # traces of each puzzle: a lucky guess leaves no pop

KINDS = ("unit", "cell", "candidates")


class Reader(NamedTuple):
    model: Model
    probes: list[Probe]  # the unit probe of each layer


class AfterPop(Result):
    """The unit probes around a trace's first pop. They were fitted where there is none."""

    def __init__(self, frame: pd.DataFrame, n_puzzles: int) -> None:
        self._frame = frame
        self._n_puzzles = n_puzzles

    def to_frame(self) -> pd.DataFrame:
        """A table of `model, moment, layer, undone, low, high, kept`, with a 95% interval over
        puzzles.

        A pop takes digits out of units. `undone` is the share of those that the probes read as
        gone, and `kept` the share of the digits that stay which they read as there. A model that
        follows the stack has `undone` near 0 before the pop, and both near 1 from it on.
        """
        return self._frame.copy()

    def plot(self) -> Figure:
        """A figure of `undone` by layer. The untrained model's is grey."""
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
    """Test probes around a trace's first pop. `readers` are named "trained" and "untrained"."""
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


def _labels(board: Board, placed: Placed, kind: str) -> tuple[Tensor, Bool[Tensor, "item target"]]:
    """A probe's labels, and which of them count."""
    position = board.position(placed)
    grids = board.grids(placed)
    if kind == "unit":
        present = position.met[:, board.n_cells :] > 0
        return present, torch.ones_like(present)
    if kind == "cell":
        return (grids - 1).clamp(min=0), grids > 0
    return position.candidates, (grids == 0).repeat_interleave(board.size, dim=1)


def _exact(
    board: Board, probe: Probe, x: Tensor, placed: Placed, kind: str
) -> Float[Tensor, "item place"]:
    """For each unit or cell, whether all of its digits are right; NaN where it does not count."""
    labels, mask = _labels(board, placed, kind)
    right = probe.predict(x) == labels
    if kind != "cell":
        right = right.unflatten(1, (-1, board.size)).all(-1)
        mask = mask.unflatten(1, (-1, board.size)).all(-1)
    return right.float().masked_fill(~mask, torch.nan)


def _with_interval(exact: Float[Tensor, "item place"]) -> tuple[float, ...]:
    counts = (~exact.isnan()).sum(-1)
    bounds = share_interval(exact.nanmean(-1).nan_to_num(), 0, weights=counts)
    return float(exact.nanmean()), *bounds.tolist()


class _FittedProbes:
    """One model's probes, and how they do on other puzzles."""

    def __init__(self, model: Model, fit: PuzzleSample, test: PuzzleSample) -> None:
        names = [residual(layer) for layer in range(model.cfg.n_layers)]
        fit_x = fit.read(model, names, fit.later(0))
        self.model = model
        self.board = fit.board
        self.x = test.read(model, names, test.later(0))
        self.placed = test.placed(test.later(0))
        self.probes = {}
        self.exact = {}
        for kind in KINDS:
            labels, mask = _labels(self.board, fit.placed(fit.later(0)), kind)
            for layer, name in enumerate(names):
                self.probes[kind, layer] = fit_probe(fit_x[name], labels, mask=mask)
                self.exact[kind, layer] = self.tested(kind, layer, layer)

    def tested(self, kind: str, fitted_on: int, read_at: int) -> Float[Tensor, "item place"]:
        probe = self.probes[kind, fitted_on]
        return _exact(self.board, probe, self.x[residual(read_at)], self.placed, kind)


class BoardProbes(Result):
    """Linear probes on each layer's output at `clues_end`, beside those of an untrained model.

    Attributes:
        probes: From (kind, layer) to the trained model's probe. The kinds are "unit" (a digit is
            present in a row, column or box), "cell" (a filled cell's digit) and "candidates".
        layer: Where the unit probes do best; the first such layer.
        model: The trained model.
    """

    def __init__(
        self, trained: _FittedProbes, untrained: _FittedProbes, test: PuzzleSample
    ) -> None:
        self.model = trained.model
        self._test = test
        self._board = test.board
        self._fitted = {"trained": trained, "untrained": untrained}
        self._own = trained
        self._layers = range(self.model.cfg.n_layers)
        self.probes = self._own.probes
        self.layer = max(
            self._layers, key=lambda i: round(float(self._own.exact["unit", i].mean()), 3)
        )

    def control(self) -> "BoardProbes":
        """The untrained model's probes, with that model as `.model`, for the other analyses."""
        untrained = self._fitted["untrained"]
        return BoardProbes(untrained, untrained, self._test)

    def _checked(self, kind: str, layer: int | None) -> int:
        one_of("kind", kind, KINDS)
        if layer is not None and whole_number("layer", layer) not in self._layers:
            raise InputError(
                f"Layer {layer} is out of range: the model has 0 to {self._layers[-1]}."
            )
        return self.layer if layer is None else layer

    def to_frame(self) -> pd.DataFrame:
        """A table of `model, kind, layer, exact_match, low, high` on held-out puzzles, with 95%
        intervals.
        """
        rows = [
            (name, *key, *_with_interval(exact))
            for name, fitted in self._fitted.items()
            for key, exact in fitted.exact.items()
        ]
        return pd.DataFrame(rows, columns=["model", "kind", "layer", "exact_match", "low", "high"])

    def across_layers(self, kind: str = "unit") -> pd.DataFrame:
        """The exact match of each layer's probes (rows) on every layer's activations (columns)."""
        self._checked(kind, None)
        table = []
        for fitted_on in self._layers:
            results = [self._own.tested(kind, fitted_on, read_at) for read_at in self._layers]
            table.append([float(exact.nanmean()) for exact in results])
        return pd.DataFrame(table).rename_axis(index="fitted on layer", columns="read at layer")

    def across_positions(self, layer: int | None = None) -> pd.DataFrame:
        """A table of `kind, placements, exact_match, low, high`: the same probes, later in the
        trace.
        """
        layer = self._checked("unit", layer)
        test = self._test
        x = test.read(self.model, [residual(layer)], test.solving)[residual(layer)]
        placed = test.placed(test.solving)
        since = (torch.arange(test.traces.shape[1]) - test.start[:, None])[test.solving]
        rows = []
        for kind in KINDS:
            exact = _exact(self._board, self.probes[kind, layer], x, placed, kind)
            rows += [
                (kind, n, *_with_interval(exact[since == n]))
                for n in range(self._board.n_cells - int(test.start.max()))
            ]
        return pd.DataFrame(rows, columns=["kind", "placements", "exact_match", "low", "high"])

    def after_pop(self, *, n: int = 250, seed: int = 0) -> AfterPop:
        """The unit probes where a trace backtracks, on n minimal puzzles that need a guess."""
        readers = {}
        for name, fitted in self._fitted.items():
            layers = range(fitted.model.cfg.n_layers)
            readers[name] = Reader(fitted.model, [fitted.probes["unit", i] for i in layers])
        n = whole_number("n", n, 10, MAX_PUZZLES)
        return after_pop(self._board, readers, n, whole_number("seed", seed))

    def similarity(self, layer: int | None = None) -> pd.DataFrame:
        """A table of `shared_units, cosine`: how alike two cells' candidate directions for one
        digit are.
        """
        board = self._board
        weight = self.probes["candidates", self._checked("unit", layer)].weight
        directions = normalize(weight, dim=0).unflatten(1, (-1, board.size))
        cosines = torch.einsum("mad,mbd->ab", directions, directions) / board.size
        shared = board.shared_units
        rows = [(count, float(cosines[shared == count].mean())) for count in range(3)]
        return pd.DataFrame(rows, columns=["shared_units", "cosine"])

    def plot(self) -> Figure:
        """Exact match by layer. The untrained model's probes are grey."""
        frame = self.to_frame()
        frame["kind"] += frame.pop("model").map({"trained": "", "untrained": ", untrained"})
        controls = [f"{kind}, untrained" for kind in KINDS]
        subtitle = "Held-out puzzles. Bands: 95% intervals"
        return figures.curves(
            frame, "Probes at clues_end", subtitle, "layer", "exact match", controls=controls
        )

    def plot_transfer(self, layer: int | None = None) -> Figure:
        """One layer's probes as the trace goes on."""
        title = f"The probes of layer {self._checked('unit', layer)}, later in the trace"
        return figures.curves(
            self.across_positions(layer),
            title,
            "Fitted at clues_end alone",
            "placements since clues_end",
            "exact match",
        )

    def plot_board(self, puzzle: int = 0, digit: int = 1, layer: int | None = None) -> Figure:
        """A board of where the unit probes place a digit, for one held-out puzzle."""
        board = self._board
        layer = self._checked("unit", layer)
        n_puzzles = len(self._own.placed)
        digit = whole_number("digit", digit)
        puzzle = whole_number("puzzle", puzzle)
        if not (1 <= digit <= board.size and puzzle < n_puzzles):
            raise InputError(
                f"Choose a digit from 1 to {board.size}, and a puzzle below {n_puzzles}."
            )
        belief = self.probes["unit", layer].logits(self._own.x[residual(layer)][puzzle]).sigmoid()
        by_cell = (belief[digit - 1 :: board.size, None] * board.units).unflatten(0, (3, -1)).sum(1)
        panels = {
            f"a {digit} in the {kind}": x.numpy() for kind, x in zip(UNITS, by_cell, strict=True)
        }
        [text] = as_text(board.grids(self._own.placed[puzzle, None]))
        return boards(
            panels,
            board.box,
            f"What the unit probes read at layer {layer}",
            "probability",
            top=1,
            text=text,
        )

    def _summary(self) -> Summary:
        table = self.to_frame().pivot(
            index=["model", "kind"], columns="layer", values="exact_match"
        )
        table = table.rename(columns="layer {}".format).rename_axis(columns=None).reset_index()
        cosines = ", ".join(f"{x:.2f}" for x in self.similarity()["cosine"])
        note = (
            f"At layer {self.layer}, the candidate directions of cells that share 0, 1 and 2 units "
            f"have mean cosines of {cosines}."
        )
        return Summary(
            f"Exact match of probes on {len(self._own.placed):,} held-out puzzles", table, [note]
        )


def _untrained_twin(model: Model, board: Board) -> Model:
    view = checked_view(model)
    if not (notes := getattr(view.backend.config, "sudoku", None)):
        raise InputError(
            f"{view.name} records no recipe: pass an untrained copy of it as untrained=."
        )
    with TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        save_model(recipe_of(notes).untrained(), board.words, board.words[board.pad], Path(folder))
        return load(folder, device=view.device)


@borrows_model
def probe_board(
    model: Model, *, n: int = 1000, seed: int = 0, untrained: Model | None = None
) -> BoardProbes:
    """Fit probes on 4n puzzles and test them on n others, for the model and for `untrained`: by
    default a model of its shape with random weights."""
    test = sample(model, n, "probe test", seed)
    fit = sample(model, 4 * n, "probe fit", seed)
    if untrained is None:
        untrained = _untrained_twin(model, fit.board)
    return BoardProbes(_FittedProbes(model, fit, test), _FittedProbes(untrained, fit, test), test)
