"""The `sudoku study` command: every analysis of one model, as tables and a report."""

from functools import partial
from pathlib import Path
from typing import Any

import pandas as pd

from locos_tl.errors import whole_number
from locos_tl.io.display import Summary, with_interval
from locos_tl.jobs.job import Findings, Job, Stage
from locos_tl.jobs.options import SudokuStudyOptions
from locos_tl.plots import figures
from locos_tl.runs.folder import Report, Section
from locos_tl.sudoku.analyses import Analyses, Keeper, analyse
from locos_tl.sudoku.probes import BoardProbes, probe_board
from locos_tl.sudoku.puzzles import MAX_PUZZLES, make_puzzles
from locos_tl.sudoku.solving import Accuracy, evaluate, load_model, recipe_in

_TABLES = ("accuracy", "probes", "patching", "heads", "lens", "neurons", "best_neurons", "control")
_GUESSING_TABLES = ("guessing", "after_pop")
_LEAD = (
    "The model reads shuffled clues and writes placements. Does it keep the board in mind by cell, "
    "or by unit: row, column and box? Unless a section says otherwise, singles solve the puzzles. "
    "None was drawn for training. Layers, heads, rows and columns count from 0. A single is a "
    "placement that is the only one left for a cell (a naked single), or for a digit in a unit. "
    "clues_end is the token after the last clue. A probe is a linear classifier on the residual "
    "stream, and its exact match the share of units or cells in which it has every digit right."
)


_GUESSING = (
    "These puzzles are minimal, as no clue can go, and singles do not solve them. The model must "
    "write push, which saves the board, and guess. At a dead end it must write pop, which restores "
    "that board. No solver helps it."
)
_POPPING = (
    "The abandoned placements are still in the model's context. Do the unit probes, fitted at "
    "clues_end, read the digits that a pop takes back as gone?"
)
_CONTROL = "The same analyses of a model of the same shape, with random weights."


def _grids_solved(accuracy: Accuracy) -> str:
    return with_interval(*accuracy.to_frame().iloc[0][["accuracy", "low", "high"]])


def _findings(found: Analyses) -> list[str]:
    trained = found.probes.to_frame().query("model == 'trained'")
    best = trained.loc[trained.groupby("kind")["exact_match"].idxmax()].set_index("kind")
    unit = best.loc["unit", ["exact_match", "low", "high"]]
    cell = best.loc["cell", ["exact_match", "low", "high"]]
    verdict = "It is unclear whether the board is kept by unit or by cell"
    if unit["low"] > cell["high"]:
        verdict = "The board is kept by unit more than by cell"
    elif cell["low"] > unit["high"]:
        verdict = "The board is kept by cell more than by unit"
    changes = found.patching.to_frame().set_index(["patch", "layer"])
    layer = changes.loc["units", "change"].idxmin()
    return [
        f"The model solves {_grids_solved(found.accuracy)} of grids that need no guess.",
        f"{verdict}: the best probes match {with_interval(*unit)} of units, and "
        f"{with_interval(*cell)} of cells.",
        f"Patching a placement's unit directions at layer {layer} changes its logit by "
        f"{with_interval(*changes.loc['units', layer])}. A random edit as large changes it by "
        f"{with_interval(*changes.loc['random, as large', layer])}.",
        f"No head gives a unit more than {found.heads.to_frame()['focus'].max():.2f} times its "
        "even share of attention.",
        *found.neurons.reading(),
    ]


def _sections(found: Analyses) -> list[Section]:
    probes = found.probes
    patching = found.patching
    neurons = found.neurons
    layers = figures.matrix(
        probes.across_layers(), "Unit probes at other layers", "", "exact match"
    )
    return [
        Section("Accuracy", [found.accuracy]),
        Section("Probes", [probes, probes.plot(), probes.plot_board()]),
        Section("Transfer", [layers, probes.plot_transfer()]),
        Section("Patching", [patching, patching.plot(), patching.plot_board()]),
        Section("Heads", [found.heads, found.heads.plot()]),
        Section("Lens", [found.lens, found.lens.plot(), found.lens.plot_board()]),
        Section("Neurons", [neurons, neurons.plot(), neurons.plot_best()]),
    ]


def _guessing(
    probes: BoardProbes, keep: Keeper, size: int, n: int, seed: int
) -> tuple[list[Section], list[str]]:
    puzzles = make_puzzles(n, size=size, needs_guess=True, seed=seed)
    accuracy = keep("guessing", evaluate(probes.model, puzzles))
    popped = keep("after_pop", probes.after_pop(n=max(10, n // 4), seed=seed))
    sections = [
        Section("Guessing", [_GUESSING, accuracy]),
        Section("After a pop", [_POPPING, popped, popped.plot()]),
    ]
    solved = f"It solves {_grids_solved(accuracy)} of minimal puzzles that need a guess."
    return sections, [solved, *popped.reading()]


def _study(job: Job, size: int, guesses: bool, options: SudokuStudyOptions) -> Findings:
    n, seed, margin = options.n, options.seed, options.margin

    def kept(name: str, result: Any) -> Any:
        job.keep(f"{name}.csv", result.to_frame())
        job.show(result)
        return result

    puzzles = make_puzzles(n, size=size, seed=seed)
    probes = probe_board(job.model, n=n, seed=seed)
    found = analyse(probes, puzzles, kept, margin=margin, n=n, seed=seed)
    job.keep("best_neurons.csv", found.neurons.best())
    sections = _sections(found)
    sentences = _findings(found)
    if guesses:
        more_sections, more_sentences = _guessing(probes, kept, size, n, seed)
        sections += more_sections
        sentences += more_sentences

    control = analyse(probes.control(), puzzles, lambda _, x: x, margin=margin, n=n, seed=seed)
    both = pd.DataFrame({"trained": found.headlines(), "untrained": control.headlines()})
    table = both.reset_index(names="figure")
    sections.append(Section("Control", [_CONTROL, Summary("Trained and untrained", table)]))
    return Findings({"control.csv": table}, [], sections, sentences)


def run_study(out: Path, options: SudokuStudyOptions) -> None:
    recipe = recipe_in(options.model)
    size = recipe.size
    guesses = recipe.backtracking and size > 4  # singles solve every 4×4 puzzle
    settings = {
        "command": "sudoku study",
        "model": str(Path(options.model)) if options.model else "bundled",
        "margin": options.margin,
        "n": whole_number("n", options.n, 10, MAX_PUZZLES),
        "seed": whole_number("seed", options.seed),
    }
    files = tuple(f"{name}.csv" for name in _TABLES + (_GUESSING_TABLES if guesses else ()))
    job = Job(out, partial(load_model, options.model, device=options.device), settings, files)
    report = Report(f"A {size}×{size} Sudoku world model", _LEAD, [], {**job.about, **settings})
    job.run(
        [Stage("sudoku", "The study", _study, files)], job, size, guesses, options, report=report
    )
