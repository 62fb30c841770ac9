"""What the subcommands share. Heavy imports wait until one of them runs."""

import inspect
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

import typer

if TYPE_CHECKING:
    from locos_tl.runs.output import Output

app = typer.Typer(add_completion=False, pretty_exceptions_enable=False)


def command(*groups: Callable[..., None], panel: str) -> Callable[[Any], Any]:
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
        return app.command(rich_help_panel=panel)(function)

    return register


def say(message: object) -> None:
    print(" ".join(str(message).split()), file=sys.stderr)


warned: set[str] = set()  # what this command has warned of, which it then says no second time


def warn_once(message: object, *_: Any, **__: Any) -> None:
    if str(message) not in warned:
        warned.add(str(message))
        say(f"Warning: {message}")


def show(result: object) -> None:
    lines = [line for line in str(result).split("\n") if line not in warned]
    print("\n".join(lines), end="\n\n", flush=True)


def output_to(folder: Path) -> "Output":
    from locos_tl.runs.output import Output

    return Output(folder.expanduser(), show)


@contextmanager
def running(quiet: bool) -> Iterator[bool]:
    """Silences the libraries, turns an interrupt into one line, and gives whether to show bars."""
    try:
        from locos_tl.model.loading.load import quieten

        progress = not quiet and sys.stderr.isatty()
        quieten(downloads=not progress)
        yield progress
    except KeyboardInterrupt:
        say("Interrupted. Finished work is saved: repeat the command to resume.")
        raise typer.Exit(130) from None
