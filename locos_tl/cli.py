"""The `locos-tl` command. Each subcommand takes its flags from `jobs/options.py`, and hands them to
a job, whose heavy imports wait until it runs. Errors are printed as single lines.
"""

import inspect
import sys
import warnings
from collections.abc import Callable, Sequence
from dataclasses import Field, fields
from functools import wraps
from pathlib import Path
from typing import Annotated, Any, get_args, get_origin

import typer
from typer import Argument

from locos_tl.defaults import __version__
from locos_tl.errors import InputError, ModelError, first_few
from locos_tl.io.console import say, show, warn_once, warned
from locos_tl.jobs import options
from locos_tl.jobs.options import AblationOptions, CalibrationOptions, CommonOptions, DeviceOptions

_FIND = "Find heads"
_TEST = "Test them"
_USE = "Use them"
_FILES = "Head files"
_STUDIES = "Other studies"

Out = Annotated[Path, typer.Option(help="Folder for the results. Run again to resume in it.")]
ScoreFiles = Annotated[list[Path], Argument(help="Score files, such as locos.json.")]

app = typer.Typer(add_completion=False, pretty_exceptions_enable=False)
sudoku = typer.Typer(
    help="Train, run and take apart a model that solves Sudoku.", no_args_is_help=True
)


def with_flags(*groups: type) -> Callable[[Any], Any]:
    """Give a subcommand a flag for each option of these groups, which it gets as `**flags`.

    It then runs with the libraries silenced, and an interrupt ends it with one line.
    """

    def decorate(function: Any) -> Any:
        @wraps(function)
        def command(**given: Any) -> None:
            try:
                from locos_tl.model.loading.load import quieten

                quieten(downloads=not DeviceOptions(quiet=given["quiet"]).progress)
                function(**{name: _expanded(name, value) for name, value in given.items()})
            except KeyboardInterrupt:
                say("Interrupted. Finished work is saved: repeat the command to resume.")
                raise typer.Exit(130) from None

        own = list(inspect.signature(function).parameters.values())[:-1]
        flags = [_flag(option) for group in groups for option in fields(group)]
        command.__signature__ = inspect.Signature(own + flags)  # type: ignore[attr-defined]
        command.__annotations__ = {x.name: x.annotation for x in own + flags}
        return command

    return decorate


def _expanded(name: str, value: Any) -> Any:
    return Path(value).expanduser() if name == "out" else value


def _flag(option: Field[Any]) -> inspect.Parameter:
    about = option.metadata
    kind: Any = option.type
    plain = (get_args(kind) or [kind])[0]  # without the None
    names = about.get("flags", ["--" + option.name.replace("_", "-")])
    more: dict[str, Any] = {}
    if get_origin(plain) is list and not about.get("repeated"):
        kind = str | None
        more = {"callback": _comma_separated(get_args(plain)[0]), "metavar": "A,B,…"}
    flag = typer.Option(
        *names,
        help=about["help"],
        rich_help_panel=about["panel"],
        show_default=about["shown"],
        **more,
    )
    return inspect.Parameter(
        option.name,
        inspect.Parameter.KEYWORD_ONLY,
        default=option.default,
        annotation=Annotated[kind, flag],
    )


def _comma_separated(kind: type) -> Callable[[str | None], list[Any] | None]:
    def parse(text: str | None) -> list[Any] | None:
        try:
            return None if text is None else [kind(part.strip()) for part in text.split(",")]
        except ValueError:
            raise typer.BadParameter(
                f"{text!r} is not a comma-separated list of {kind.__name__}s."
            ) from None

    return parse


app.add_typer(sudoku, name="sudoku", rich_help_panel=_STUDIES)


def _run_stages(out: Path, command: str, **flags: Any) -> None:
    from locos_tl.jobs.retrieval import run_stages

    run_stages(out, command, options.RetrievalOptions(**flags))


@app.command(rich_help_panel=_FIND)
@with_flags(options.RunOptions)
def run(out: Out = Path("locos-results"), **flags: Any) -> None:
    """Score heads on half of the trials, ablate them on the other half, and write a report."""
    _run_stages(out, "run", **flags)


@app.command(rich_help_panel=_FIND)
@with_flags(CommonOptions, options.ScoringOptions)
def score(out: Out = Path("locos-scores"), **flags: Any) -> None:
    """Score heads on all of your trials, or on the first half of the built-in ones."""
    _run_stages(out, "score", **flags)


@app.command(rich_help_panel=_FIND)
@with_flags(options.RunOptions)
def paper(out: Out = Path("locos-paper"), **flags: Any) -> None:
    """Run the paper's whole protocol on NoLiMa's files, from --trials or from the Hub.

    The defaults become those of the authors' code: 200 one-hop trials of up to 50,000 tokens are
    scored by every method, and up to 100 heads are ablated on the same needles. Then come the
    checks.
    """
    flags["trials"] = flags["trials"] or "hf:amodaresi/NoLiMa"
    _run_stages(out, "paper", **flags)


@app.command(rich_help_panel=_TEST)
@with_flags(CommonOptions, AblationOptions, CalibrationOptions)
def ablate(scores: ScoreFiles, out: Out = Path("locos-ablation"), **flags: Any) -> None:
    """Ablate the top heads of saved scores on held-out trials."""
    _run_stages(out, "ablate", scores=scores, **flags)


@app.command(rich_help_panel=_TEST)
@with_flags(CommonOptions, options.PathOptions)
def direct_path(out: Out = Path("locos-direct-path"), **flags: Any) -> None:
    """Set each head's direct effect against its total effect, and trace one head's paths."""
    _run_stages(out, "direct-path", **flags)


@app.command(rich_help_panel=_TEST)
@with_flags(CommonOptions, options.PatchOptions)
def patch(out: Out = Path("locos-patching"), **flags: Any) -> None:
    """Corrupt the needle, and patch every head and every layer's input."""
    _run_stages(out, "patch", **flags)


@app.command(rich_help_panel=_TEST)
@with_flags(options.CircuitOptions)
def circuit(out: Out = Path("locos-circuit"), **flags: Any) -> None:
    """Find the edges that carry a task, and test them on held-out pairs."""
    from locos_tl.jobs.circuit import run_circuit_job

    run_circuit_job(out, options.CircuitOptions(**flags))


@app.command(rich_help_panel=_TEST)
@with_flags(CommonOptions, AblationOptions, CalibrationOptions)
def specificity(scores: ScoreFiles, out: Out = Path("locos-specificity"), **flags: Any) -> None:
    """Ablate the same heads on literal retrieval, recall and arithmetic."""
    _run_stages(out, "specificity", scores=scores, **flags)


@app.command(rich_help_panel=_TEST)
@with_flags(CommonOptions, AblationOptions, CalibrationOptions, options.TransferOptions)
def transfer(scores: ScoreFiles, out: Out = Path("locos-transfer"), **flags: Any) -> None:
    """Ablate the same heads on MuSiQue, BABILong or PopQA files."""
    _run_stages(out, "transfer", scores=scores, **flags)


@app.command(rich_help_panel=_TEST)
@with_flags(CommonOptions, options.CacheOptions)
def cache(out: Out = Path("locos-cache"), **flags: Any) -> None:
    """Measure accuracy with a smaller KV cache, beside SnapKV and recent tokens alone."""
    _run_stages(out, "cache", **flags)


@app.command(rich_help_panel=_USE)
@with_flags(options.CitingOptions)
def cite(
    file: Annotated[
        str | None, Argument(help="Conversations or prompts, with any documents and replies.")
    ] = None,
    out: Out = Path("locos-citations"),
    **flags: Any,
) -> None:
    """Find the sources of each statement of a reply, and write a table, a page and JSON."""
    from locos_tl.jobs.cite import run_citing

    run_citing(out, file, options.CitingOptions(**flags))


@app.command(rich_help_panel=_USE)
@with_flags(CommonOptions, options.SteeringOptions)
def steer(scores: ScoreFiles, out: Out = Path("locos-steering"), **flags: Any) -> None:
    """Steer replies toward their context with the top heads, beside CAD, DeCoRe and controls."""
    _run_stages(out, "steer", scores=scores, **flags)


@app.command(rich_help_panel=_FILES)
def compare(
    scores: ScoreFiles,
    k: Annotated[int | None, typer.Option(help="How many top heads.", show_default="20")] = None,
) -> None:
    """Print how far two or more rankings agree, in any of the formats."""
    from locos_tl.rankings import comparison
    from locos_tl.rankings.head_scores import load_several

    show(comparison.compare(load_several(scores), k=k))


@app.command(rich_help_panel=_FILES)
def export(
    scores: Annotated[Path, Argument(help="A head file in any of the formats.")],
    out: Annotated[Path, Argument(help="The file to write; for duo, a folder.")],
    format: Annotated[str, typer.Option(help="csv, locos (the authors'), wu, headkv or duo.")],
    kv_heads: Annotated[int | None, typer.Option(help="If the file does not record it.")] = None,
    n_heads: Annotated[int | None, typer.Option(help="For scores that are by KV group.")] = None,
    sink: Annotated[int | None, typer.Option(help="For duo.", show_default="128")] = None,
    recent: Annotated[int | None, typer.Option(help="For duo.", show_default="256")] = None,
) -> None:
    """Write scores for another tool, and say what had to change."""
    from locos_tl.rankings.head_scores import HeadScores

    if out.exists() and scores.exists() and out.samefile(scores):
        raise InputError(f"That would overwrite {scores}: choose another name for the export.")
    sizes = {"kv_heads": kv_heads, "n_heads": n_heads, "sink": sink, "recent": recent}
    changes = HeadScores.load(scores).export(out, format, **sizes)
    print(f"Wrote {out}.", *(changes or ["Nothing had to change."]), sep="\n")


@app.command(rich_help_panel=_STUDIES)
@with_flags(options.TransportOptions)
def transport(
    file: Annotated[
        str, Argument(help="HaluEval, MedHallu, or rows of prompt, response and label.")
    ],
    out: Out = Path("locos-transport"),
    **flags: Any,
) -> None:
    """Test whether attention's transport measures detect hallucinations, with length controlled."""
    from locos_tl.jobs.transport import run_transport

    run_transport(out, file, options.TransportOptions(**flags))


@sudoku.command()
@with_flags(options.SudokuTrainingOptions)
def train(out: Out = Path("locos-sudoku-model"), **flags: Any) -> None:
    """Train a model on solver traces."""
    from locos_tl.runs.ledger import rank
    from locos_tl.sudoku.training import train

    train(out, progress=options.DeviceOptions(quiet=flags.pop("quiet")).progress, **flags)
    if rank() == 0:
        show(f"Model: {out}")


@sudoku.command()
@with_flags(options.SudokuModelOptions)
def solve(
    puzzles: Annotated[
        list[str], Argument(help="Puzzles row by row, . or 0 blank; or files of them.")
    ],
    **flags: Any,
) -> None:
    """Print the model's own grid for each puzzle, one a line, and how many are right."""
    from locos_tl.sudoku.puzzles import is_solution, read_arguments
    from locos_tl.sudoku.solving import load_model, recipe_in, solve

    wanted = read_arguments(puzzles, recipe_in(flags["model"]).size)
    grids = solve(load_model(flags["model"], device=flags["device"]), wanted)
    print(*grids, sep="\n")
    numbered = enumerate(zip(wanted, grids, strict=True), 1)
    wrong = [str(number) for number, pair in numbered if not is_solution(*pair)]
    count = f"Solved {len(grids) - len(wrong)} of {len(grids)}."
    say(f"{count} Wrong: {first_few(wrong)}." if wrong else count)


@sudoku.command()
@with_flags(options.SudokuStudyOptions)
def study(
    out: Annotated[Path, typer.Option(help="Folder for the report and its tables.")] = Path(
        "locos-sudoku"
    ),
    **flags: Any,
) -> None:
    """Probe, patch and ablate a model, and write a report."""
    from locos_tl.jobs.sudoku import run_study

    run_study(out, options.SudokuStudyOptions(**flags))


@app.callback(invoke_without_command=True)
def _top(
    context: typer.Context,
    version: Annotated[bool, typer.Option("--version", help="Print the version.")] = False,
) -> None:
    """Find the attention heads that retrieve meaning from a context, and test them by ablation."""
    if version or not context.invoked_subcommand:
        print(__version__ if version else context.get_help())
        raise typer.Exit


def main(arguments: Sequence[str] | None = None) -> int:
    """Run the command and return its exit status."""
    if hasattr(sys.stdout, "reconfigure"):  # a console that cannot show a letter is no error
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        with warnings.catch_warnings():
            warned.clear()
            warnings.showwarning = warn_once
            return app(arguments, prog_name="locos-tl", standalone_mode=False) or 0
    except OSError as error:
        say(f"Error: {error.filename}: {error.strerror}." if error.filename else f"Error: {error}")
    except (InputError, ModelError) as error:  # any other error is a bug, and keeps its traceback
        say(f"Error: {error}")
    except Exception as error:
        if hasattr(error, "format_message"):  # a usage error, from whichever click typer has
            say(f"Error: {error.format_message()} See --help.")
            return 2
        from locos_tl.model.view.devices import out_of_memory

        if not out_of_memory(error):
            raise
        say("Error: out of memory. Try --dtype bfloat16, more GPUs or a smaller model.")
    return 1
