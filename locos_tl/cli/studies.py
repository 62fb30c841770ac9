"""The subcommands of the transport and Sudoku studies."""

from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Argument, Option

from locos_tl.cli import options
from locos_tl.cli.common import app, command, output_to, running, say, show
from locos_tl.errors import checked_seed, first_few

_PANEL = "Other studies"
sudoku = typer.Typer(
    help="Train, run and take apart a model that solves Sudoku.", no_args_is_help=True
)
app.add_typer(sudoku, name="sudoku", rich_help_panel=_PANEL)

Seed = Annotated[int, Option(help="For every random draw.")]
Device = Annotated[str | None, Option(help="cpu, cuda or mps.", show_default="the best there is")]
Quiet = Annotated[bool, Option("--quiet", help="No progress bars.")]
Model = Annotated[
    str | None,
    Option(help="small or search (both 6×6), or a folder from `train`.", show_default="small"),
]


@command(options.model, options.files, panel=_PANEL)
def transport(
    file: Annotated[
        str, Argument(help="HaluEval, MedHallu, or rows of prompt, response and label.")
    ],
    out: options.Out = Path("locos-transport"),
    n: Annotated[
        int | None, Option("--n-questions", "--n", help="A sample of the questions.")
    ] = None,
    seed: Seed = 0,
    **shared: Any,
) -> None:
    """Test whether attention's transport measures detect hallucinations, with length controlled."""
    with running(shared["quiet"]) as progress:
        from locos_tl.io.sources import ReadOptions
        from locos_tl.jobs.configs import from_options
        from locos_tl.jobs.transport import run_transport
        from locos_tl.runs.model_choice import ModelChoice
        from locos_tl.transport.examples import read_examples

        reading = from_options(ReadOptions, shared)
        examples = read_examples(file, reading, n, checked_seed(seed))
        choice = from_options(ModelChoice, shared)
        run_transport(examples, choice, seed, output_to(out), progress)


@sudoku.command()
def train(
    out: options.Out = Path("locos-sudoku-model"),
    preset: Annotated[
        str, Option(help="small or search (6×6, a CPU), or paper (9×9, a GPU).")
    ] = "small",
    size: Annotated[int | None, Option(help="4, 6 or 9.", show_default="the preset's")] = None,
    steps: Annotated[int | None, Option(show_default="the preset's")] = None,
    batch_size: Annotated[int | None, Option(show_default="the preset's")] = None,
    seed: Seed = 0,
    device: Device = None,
    quiet: Quiet = False,
) -> None:
    """Train a model on solver traces."""
    with running(quiet) as progress:
        from locos_tl import sudoku
        from locos_tl.runs.ranks import rank

        sizes = {"size": size, "steps": steps, "batch_size": batch_size}
        sudoku.train(out, preset=preset, seed=seed, device=device, progress=progress, **sizes)
        if not rank():
            show(f"Model: {out}")


@sudoku.command()
def solve(
    puzzles: Annotated[
        list[str], Argument(help="Puzzles row by row, . or 0 blank; or files of them.")
    ],
    model: Model = None,
    device: Device = None,
) -> None:
    """Print the model's own grid for each puzzle, one a line, and how many are right."""
    with running(quiet=True):
        from locos_tl import sudoku
        from locos_tl.sudoku.puzzles import is_solution, read_arguments
        from locos_tl.sudoku.solving import recipe_in

        wanted = read_arguments(puzzles, recipe_in(model).size)
        grids = sudoku.solve(sudoku.load_model(model, device=device), wanted)
        print(*grids, sep="\n")
        wrong = [
            str(i)
            for i, pair in enumerate(zip(wanted, grids, strict=True), 1)
            if not is_solution(*pair)
        ]
        count = f"Solved {len(grids) - len(wrong)} of {len(grids)}."
        say(f"{count} Wrong: {first_few(wrong)}." if wrong else count)


@sudoku.command()
def study(
    out: Annotated[Path, Option(help="Folder for the report and its tables.")] = Path(
        "locos-sudoku"
    ),
    model: Model = None,
    n: Annotated[int, Option(help="Puzzles in each analysis.")] = 1000,
    margin: Annotated[float, Option(help="That a naked-single neuron must clear.")] = 3.0,
    seed: Seed = 0,
    device: Device = None,
    quiet: Quiet = False,
) -> None:
    """Probe, patch and ablate a model, and write a report."""
    with running(quiet):
        from locos_tl.jobs.sudoku import run_study

        run_study(output_to(out), model, device=device, n=n, margin=margin, seed=seed)
