"""The subcommands, and errors as single lines. Heavy imports wait until a job runs."""

import inspect
import sys
import warnings
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Annotated, Any

import typer

from locos_tl._version import __version__
from locos_tl.cli import options

app = typer.Typer(add_completion=False, pretty_exceptions_enable=False)


def _command(*groups: Callable[..., None]) -> Callable[[Any], Any]:
    """Register a subcommand whose `**shared` stands for the options of these groups."""

    def register(function: Any) -> Any:
        parameters = [
            parameter.replace(kind=parameter.KEYWORD_ONLY)
            for source in (function, *groups)
            for parameter in inspect.signature(source).parameters.values()
            if parameter.kind is not parameter.VAR_KEYWORD
        ]
        function.__signature__ = inspect.Signature(parameters)
        function.__annotations__ = {p.name: p.annotation for p in parameters}
        return app.command()(function)

    return register


@app.callback(invoke_without_command=True)
def _top(
    context: typer.Context,
    version: Annotated[bool, typer.Option("--version", help="Print the version.")] = False,
) -> None:
    """Find the attention heads that retrieve meaning from a context, and test them by ablation."""
    if version or not context.invoked_subcommand:
        print(__version__ if version else context.get_help())
        raise typer.Exit


@_command(options.common, options.scoring, options.ablation)
def run(
    out: options.Out = Path("locos-results"), rankings: options.Rankings = None, **shared: Any
) -> None:
    """Score heads on half of the trials, ablate them on the other half, and write a report."""
    _job(out, command="run", rankings=rankings, **shared)


@_command(options.common, options.scoring)
def score(out: options.Out = Path("locos-scores"), **shared: Any) -> None:
    """Score heads on all of your trials, or on the first half of the built-in ones."""
    _job(out, command="score", **shared)


@_command(options.common, options.ablation)
def ablate(
    scores: options.ScoreFiles,
    out: options.Out = Path("locos-ablation"),
    calibrate_on: options.CalibrateOn = None,
    **shared: Any,
) -> None:
    """Ablate the top heads of saved scores on held-out trials."""
    _job(out, command="ablate", scores=scores, calibrate_on=calibrate_on, **shared)


def _job(
    out: Path,
    device: str | None,
    device_map: str | None,
    batch_size: int | None,
    chunk_size: int | None,
    quiet: bool,
    **settings: Any,
) -> None:
    try:
        from locos_tl.model.loading import quieten
        from locos_tl.model.stream import Plan
        from locos_tl.retrieval.job import Job, Settings

        job, plan = Job(Settings(**settings)), Plan(batch_size, chunk_size)
        progress = not quiet and sys.stderr.isatty()
        quieten(downloads=not progress)
        job.run(
            out.expanduser(),
            device,
            device_map,
            plan,
            progress,
            lambda x: print(x, end="\n\n", flush=True),
        )
    except KeyboardInterrupt:
        _say("Interrupted. Finished work is saved: repeat the command to resume.")
        raise typer.Exit(130) from None


def _say(message: object) -> None:
    print(" ".join(str(message).split()), file=sys.stderr)


def main(arguments: Sequence[str] | None = None) -> int:
    """Run the command and return its exit status."""
    if hasattr(sys.stdout, "reconfigure"):  # a console that cannot show a letter is no error
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_, **__: _say(f"Warning: {message}")
            return app(arguments, prog_name="locos-tl", standalone_mode=False) or 0
    except OSError as error:
        _say(f"Error: {error.filename}: {error.strerror}." if error.filename else f"Error: {error}")
    except ValueError as error:
        _say(f"Error: {error}")
    except Exception as error:
        if hasattr(error, "format_message"):  # a usage error, from whichever click typer has
            _say(f"Error: {error.format_message()} See --help.")
            return 2
        from locos_tl.work import out_of_memory

        if not out_of_memory(error):
            raise
        _say("Error: out of memory. Try --dtype bfloat16, --device-map auto or a smaller model.")
    return 1
