"""A command's options about its trials, in small groups. Each stage has its own besides.

The fields are named as the flags are, and `state/run.json` records them under those names.
"""

from collections.abc import Mapping
from dataclasses import MISSING, dataclass, fields
from pathlib import Path
from typing import Any, TypeVar

from locos_tl.defaults import MAX_NEW_TOKENS, THINKING_BUDGET
from locos_tl.errors import InputError, checked_seed, whole_number
from locos_tl.model.text.reply import Limits

Config = TypeVar("Config")


def from_options(kind: type[Config], options: Mapping[str, Any]) -> Config:
    """A config from the options of its fields' names. One that is None takes the default."""
    names = [field.name for field in fields(kind)]  # type: ignore[arg-type]
    return kind(**{name: options[name] for name in names if options.get(name) is not None})


def defaults_of(kind: type) -> dict[str, Any]:
    return {field.name: field.default for field in fields(kind) if field.default is not MISSING}


def refuse_any(config: object, names: tuple[str, ...], reason: str) -> None:
    for name in names:
        if getattr(config, name) not in (None, ""):
            raise InputError(f"--{name.replace('_', '-')} {reason}")


@dataclass(frozen=True)
class OwnTrials:
    """Trials from the user's files."""

    trials: str | None = None
    format: str | None = None
    encoding: str | None = None
    subset: str | None = None
    split: str | None = None
    question_type: str | None = None
    answer_prefix: str = ""
    calibrate_on: Path | None = None
    transfer: list[str] | None = None
    transfer_trials: int = 200

    def __post_init__(self) -> None:
        whole_number("--transfer-trials", self.transfer_trials, 1)


@dataclass(frozen=True)
class MadeTrials:
    """Trials that we make, of the built-in facts or of the user's."""

    task: str | None = None
    distractors: int | None = None
    rival: bool | None = None
    facts: str | None = None


@dataclass(frozen=True)
class Spread:
    """How many trials, how long, and where the needle goes in what."""

    n: int | None = None
    lengths: list[int] | None = None
    depths: list[float] | None = None
    haystack: str | None = None


@dataclass(frozen=True)
class Asking:
    """How the model is asked."""

    chat: bool = False
    thinking: bool = False
    max_new_tokens: int | None = None
    thinking_budget: int = THINKING_BUDGET
    seed: int = 0

    def __post_init__(self) -> None:
        checked_seed(self.seed)
        self.limits()

    def limits(self, usual_tokens: int | None = None) -> Limits:
        """`usual_tokens` is a preset's longest reply, which the option overrides."""
        tokens = usual_tokens if self.max_new_tokens is None else self.max_new_tokens
        return Limits(MAX_NEW_TOKENS if tokens is None else tokens, self.thinking_budget)
