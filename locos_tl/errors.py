"""The errors we raise on purpose. Each message names the cause and the way out."""

import inspect
import math
import os
import warnings
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager
from numbers import Integral, Real
from pathlib import Path
from typing import Any

_NAMES_SHOWN = 20


class InputError(ValueError):
    """An argument, trial or file that we cannot use."""


class NoGapError(InputError):
    """A corruption that does not lower the metric, so that nothing can be recovered."""


class ModelError(ValueError):
    """A model that cannot be loaded, or whose numbers we could not vouch for."""


def warn(message: str) -> None:
    """Warn at the first caller outside this package."""
    package = str(Path(__file__).parent) + os.sep
    frame = inspect.currentframe()
    level = 1
    while frame and frame.f_back and frame.f_code.co_filename.startswith(package):
        frame = frame.f_back
        level += 1
    warnings.warn(message, stacklevel=level)


def one_of(name: str, value: Any, choices: Collection[str]) -> None:
    """Refuse a value that is not among the choices."""
    if not isinstance(value, str) or value not in choices:
        raise InputError(f"Unknown {name} {value!r}: choose from {', '.join(choices)}.")


def whole_number(name: str, value: Any, minimum: int = 0, maximum: int | None = None) -> int:
    """The value as an int, if it is a whole number within the limits."""
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < minimum:
        raise InputError(f"{name} must be a whole number of at least {minimum}, not {value!r}.")
    if maximum is not None and int(value) > maximum:
        raise InputError(f"{name} must be at most {maximum:,}, not {int(value):,}.")
    return int(value)


def as_list(given: Any) -> list[Any]:
    """One item or several as a list. Arrays, Series and tensors give plain Python numbers."""
    if hasattr(given, "tolist"):
        given = given.tolist()
    if isinstance(given, str) or not isinstance(given, Iterable):
        return [given]
    return [item.tolist() if hasattr(item, "tolist") else item for item in given]


def picked(items: Sequence[Any], index: Any) -> list[Any]:
    """The items at an index, a slice, several indices, or a mask of truth values."""
    if isinstance(index, slice):
        return list(items[index])
    indices = as_list(index)
    if len(indices) == len(items) and all(type(i) is bool for i in indices):
        return [item for item, is_chosen in zip(items, indices, strict=True) if is_chosen]
    if not all(type(i) is int for i in indices):
        raise InputError(f"Cannot pick by {index!r:.40}: give indices, a slice or a mask.")
    return [items[i] for i in indices]


def finite_number(name: str, value: Any) -> float:
    if isinstance(value, bool) or not isinstance(value, Real) or not math.isfinite(value):
        raise InputError(f"{name} must be a finite number, not {value!r}.")
    return float(value)


def checked_seed(seed: Any) -> int:
    """The seed as an int, if PyTorch's generators take it."""
    return whole_number("seed", seed, maximum=2**63 - 1)


def excerpt(text: str, width: int = 60) -> str:
    """Users' text, quoted and cut to fit a one-line message."""
    if len(text) > width:
        text = text[: width - 1] + "…"
    return repr(text)


def counted(count: int, noun: str) -> str:
    """A count with its noun: `1 row`, `2,000 rows`."""
    return f"1 {noun}" if count == 1 else f"{count:,} {noun}s"


def first_few(names: Sequence[str]) -> str:
    """A list, cut to fit a one-line message."""
    shown = ", ".join(names[:_NAMES_SHOWN])
    return f"{shown}, …" if len(names) > _NAMES_SHOWN else shown


def first_line(error: BaseException) -> str:
    """A library's error, cut to fit a one-line message."""
    return str(error).strip().partition("\n")[0][:200] or type(error).__name__


@contextmanager
def located(where: object) -> Iterator[None]:
    """A block whose `InputError`s start with the place that they are about, such as a row."""
    try:
        yield
    except InputError as error:
        raise InputError(f"{where}: {error}") from None
