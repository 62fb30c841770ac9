"""Every analysis of one model, as tables and a report."""

from pathlib import Path
from typing import Any

from locos_tl.errors import whole_number
from locos_tl.io.display import with_interval
from locos_tl.model.check import connect
from locos_tl.model.identity import describe
from locos_tl.plots import figures
from locos_tl.runs.folder import RunFolder
from locos_tl.runs.output import Output
from locos_tl.runs.report import Report, Section
from locos_tl.sudoku.heads import HeadRoles, analyse_heads
from locos_tl.sudoku.lens import logit_lens
from locos_tl.sudoku.neurons import find_neurons
from locos_tl.sudoku.patching import UnitPatching, patch_units
from locos_tl.sudoku.probes import BoardProbes, probe_board
from locos_tl.sudoku.puzzles import MAX_PUZZLES, make_puzzles
from locos_tl.sudoku.solving import Accuracy, board_in, evaluate, load_model

_TABLES = ("accuracy", "probes", "patching", "heads", "lens", "neurons")
_LEAD = (
    "The model reads shuffled clues and writes placements. Does it keep the board in mind by cell, "
    "or by unit: row, column and box? All puzzles here are ones that singles solve, and none was "
    "drawn for training. Layers, heads, rows and columns count from 0. A single is a placement "
    "that is the only one left for a cell (a naked single), or for a digit in a unit. "
    "clues_end is the token after the last clue. A probe is a linear classifier on the residual "
    "stream, and its exact match the share of units or cells in which it has every digit right."
)


def _findings(
    accuracy: Accuracy, probes: BoardProbes, patching: UnitPatching, heads: HeadRoles
) -> list[str]:
    grids = accuracy.to_frame().iloc[0]
    trained = probes.to_frame().query("model == 'trained'")
    best = trained.loc[trained.groupby("kind")["exact_match"].idxmax()].set_index("kind")
    unit = best.loc["unit", ["exact_match", "low", "high"]]
    cell = best.loc["cell", ["exact_match", "low", "high"]]
    verdict = "It is unclear whether the board is kept by unit or by cell"
    if unit["low"] > cell["high"]:
        verdict = "The board is kept by unit more than by cell"
    elif cell["low"] > unit["high"]:
        verdict = "The board is kept by cell more than by unit"
    changes = patching.to_frame().set_index(["patch", "layer"])
    layer = changes.loc["units", "change"].idxmin()
    return [
        f"The model solves {with_interval(*grids[['accuracy', 'low', 'high']])} of the grids.",
        f"{verdict}: the best probes match {with_interval(*unit)} of units, and "
        f"{with_interval(*cell)} of cells.",
        f"Patching a placement's unit directions at layer {layer} changes its logit by "
        f"{with_interval(*changes.loc['units', layer])}. A random edit as large changes it by "
        f"{with_interval(*changes.loc['random, as large', layer])}.",
        f"No head gives a unit more than {heads.to_frame()['focus'].max():.2f} times its even "
        "share of attention.",
    ]


def run_job(
    output: Output, path: Path | None, *, device: str | None, n: int, margin: float, seed: int
) -> None:
    size = board_in(path).size
    options: dict[str, Any] = {
        "n": whole_number("n", n, 10, MAX_PUZZLES),
        "seed": whole_number("seed", seed),
    }
    settings = {
        "command": "sudoku study",
        "model": str(path or "bundled"),
        "margin": margin,
        **options,
    }
    folder = RunFolder(output.folder, settings, [f"{name}.csv" for name in _TABLES])
    model = load_model(path, device=device)
    about = describe(connect(model))

    def kept(name: str, result: Any) -> Any:
        output.keep(f"{name}.csv", result.to_frame())
        output.show(result)
        return result

    with folder.claimed(about):
        accuracy = kept("accuracy", evaluate(model, make_puzzles(n, size=size, seed=seed)))
        probes = kept("probes", probe_board(model, **options))
        patching = kept("patching", patch_units(model, probes, **options))
        heads = kept("heads", analyse_heads(model, **options))
        lens = kept("lens", logit_lens(model, **options))
        neurons = kept("neurons", find_neurons(model, margin=margin, **options))
        layers = figures.matrix(
            probes.across_layers(), "Unit probes at other layers", "", "exact match"
        )
        sections = [
            Section("Accuracy", [accuracy]),
            Section("Probes", [probes, probes.plot(), probes.plot_board()]),
            Section("Transfer", [layers, probes.plot_transfer()]),
            Section("Patching", [patching, patching.plot(), patching.plot_board()]),
            Section("Heads", [heads, heads.plot()]),
            Section("Lens", [lens, lens.plot(), lens.plot_board()]),
            Section("Neurons", [neurons, neurons.plot()]),
        ]
        findings = _findings(accuracy, probes, patching, heads)
        title = f"A {size}×{size} Sudoku world model"
        output.publish(Report(title, _LEAD, sections, {**about, **settings}, findings=findings))
