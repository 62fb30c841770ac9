"""Every analysis of one model, as tables and a report."""

from pathlib import Path
from typing import Any

from locos_tl.errors import whole_number
from locos_tl.model.check import connect
from locos_tl.model.identity import describe
from locos_tl.plots import figures
from locos_tl.runs.folder import RunFolder
from locos_tl.runs.output import Output
from locos_tl.runs.report import Report, Section
from locos_tl.sudoku.heads import analyse_heads
from locos_tl.sudoku.lens import logit_lens
from locos_tl.sudoku.neurons import find_neurons
from locos_tl.sudoku.patching import patch_units
from locos_tl.sudoku.probes import probe_board
from locos_tl.sudoku.puzzles import MAX_PUZZLES, make_puzzles
from locos_tl.sudoku.solving import board_in, evaluate, load_model

_TABLES = ("accuracy", "probes", "patching", "heads", "lens", "neurons")
_LEAD = (
    "The model reads shuffled clues and writes placements. Does it keep the board in mind by cell, "
    "or by unit: row, column and box? All puzzles here are ones that singles solve, and none was "
    "drawn for training. Layers, heads, rows and columns count from 0."
)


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
        title = f"A {size}×{size} Sudoku world model"
        output.publish(Report(title, _LEAD, sections, {**about, **settings}))
