"""The command's entry point, which turns errors into single lines."""

import sys
import warnings
from collections.abc import Sequence
from typing import Annotated

import typer

from locos_tl.cli.commands import app
from locos_tl.errors import InputError, ModelError
from locos_tl.io.console import say, warn_once, warned
from locos_tl.io.versions import __version__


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
        from locos_tl.model.view.memory import out_of_memory

        if not out_of_memory(error):
            raise
        say("Error: out of memory. Try --dtype bfloat16, more GPUs or a smaller model.")
    return 1
