"""The errors we raise on purpose. Each message names the cause and the way out."""

import os
import sys
import warnings
from collections.abc import Collection, Sequence
from numbers import Integral
from pathlib import Path
from typing import Any


class InputError(ValueError):
    """An argument, trial or file that we cannot use."""


class ModelError(ValueError):
    """A model that cannot be loaded, or whose numbers we could not vouch for."""


def warn(message: str) -> None:
    """Warn at the first caller outside this package."""
    package = str(Path(__file__).parent) + os.sep
    frame, level = sys._getframe(), 1
    while frame.f_back and frame.f_code.co_filename.startswith(package):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, stacklevel=level)


def one_of(name: str, value: Any, choices: Collection[str]) -> None:
    """Refuse a value that is not among the choices."""
    if not isinstance(value, str) or value not in choices:
        raise InputError(f"Unknown {name} {value!r}: choose from {', '.join(choices)}.")


def whole_number(name: str, value: Any, minimum: int = 0) -> int:
    """The value as an int, if it is a whole number of at least `minimum`."""
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < minimum:
        raise InputError(f"{name} must be a whole number of at least {minimum}, not {value!r}.")
    return int(value)


def excerpt(text: str, width: int = 60) -> str:
    """Users' text, quoted and cut to fit a one-line message."""
    return repr(text if len(text) <= width else text[: width - 1] + "…")


def first_few(names: Sequence[str]) -> str:
    """A list, cut to fit a one-line message."""
    return ", ".join(names[:20]) + ", …" * (len(names) > 20)


def first_line(error: BaseException) -> str:
    """A library's error, cut to fit a one-line message."""
    return str(error).strip().partition("\n")[0][:200] or type(error).__name__
