"""From the groups of options in `jobs/options.py` to the flags of a subcommand."""

import inspect
from collections.abc import Callable
from dataclasses import Field, fields
from functools import wraps
from pathlib import Path
from typing import Annotated, Any, get_args, get_origin

import typer

from locos_tl.io.console import say
from locos_tl.jobs.options import DeviceOptions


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
