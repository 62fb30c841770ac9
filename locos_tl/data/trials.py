"""A set of trials, and our file format for one."""

from __future__ import annotations

import json
from collections.abc import Iterable, Sequence
from copy import copy
from pathlib import Path
from typing import Any, overload

import pandas as pd

from locos_tl.data.chat import in_chat
from locos_tl.data.groups import halves
from locos_tl.data.trial import Trial, context_text, meta_of, needle_text
from locos_tl.errors import InputError, counted, excerpt, first_few, picked
from locos_tl.io.display import Result, Summary
from locos_tl.io.files import PathLike, require_suffix, write_text
from locos_tl.model.text.tokenizer import Tokenizer
from locos_tl.model.view.model_view import ModelView
from locos_tl.model.view.protocol import Model

FORMAT_VERSION = 1
MAX_TRIALS = 1_000_000  # that we make or place in one call
_ROWS_SHOWN = 6


class Trials(Result, Sequence[Trial]):
    """A sequence of `Trial`."""

    def __init__(self, trials: Iterable[Trial]) -> None:
        self._trials = tuple(trials) if isinstance(trials, Iterable) else (trials,)
        for index, trial in enumerate(self._trials):
            if not isinstance(trial, Trial):
                raise InputError(
                    f"Expected trials, but item {index} is a {type(trial).__name__}: use "
                    "Trial(prompt, needle, answer), read_trials or make_trials."
                )

    @overload
    def __getitem__(self, index: int) -> Trial: ...
    @overload
    def __getitem__(self, index: slice | Sequence[int]) -> Trials: ...
    def __getitem__(self, index: Any) -> Trial | Trials:
        chosen = picked(self._trials, index)
        is_one = isinstance(index, int) or getattr(index, "ndim", 1) == 0
        return chosen[0] if is_one else Trials(chosen)

    def __len__(self) -> int:
        return len(self._trials)

    def __add__(self, other: Iterable[Trial]) -> Trials:
        return Trials([*self, *other])

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Trials) and self._trials == other._trials

    def split(self) -> tuple[Trials, Trials]:
        """Two sets of nearly equal size, each in the original order.

        They have no needle, passage or group in common. Built-in trials have no fact or name in
        common either, distractors included.
        """
        first, second = halves(self)
        return Trials(self[i] for i in first), Trials(self[i] for i in second)

    def as_chat(self, model: Model, *, thinking: bool = False, answer_prefix: str = "") -> Trials:
        """Each prompt as a user's message in the model's chat template.

        Args:
            thinking: Let a reasoning model open a thinking block.
            answer_prefix: Text that the assistant's reply is made to start with.
        """
        if thinking and answer_prefix:
            raise InputError("An answer prefix leaves no room to think: choose one of the two.")
        tokenizer = Tokenizer(ModelView(model))
        return Trials(
            in_chat(tokenizer, trial, trial.id or str(index), thinking, answer_prefix)
            for index, trial in enumerate(self)
        )

    def save(self, path: PathLike) -> None:
        """Write JSONL that `read_trials` reads back."""
        require_suffix(path, "JSON lines", (".jsonl", ".json"), "to_frame() gives a table")
        write_text(path, as_jsonl(self))

    def to_frame(self) -> pd.DataFrame:
        """A row a trial: `id, prompt, needle, answer`, a column for each key of `meta`, and the
        `context` if there is one."""
        rows = []
        for index, trial in enumerate(self):
            row = {
                "id": trial.id or str(index),
                "prompt": trial.prompt,
                "needle": needle_text(trial),
                "answer": trial.answer,
            }
            row |= {key: value for key, value in trial.meta.items() if key not in row}
            if trial.context_span:
                row.setdefault("context", context_text(trial))
            rows.append(row)
        return pd.DataFrame(rows, columns=None if rows else ["id", "prompt", "needle", "answer"])

    def _summary(self) -> Summary:
        table = self[:_ROWS_SHOWN].to_frame()[["id", "needle", "answer"]]
        table["needle"] = table["needle"].map(excerpt)
        notes = ["…"] if len(self) > _ROWS_SHOWN else []
        return Summary(counted(len(self), "trial"), table, notes)


def as_jsonl(trials: Iterable[Trial]) -> str:
    try:
        return "".join(json.dumps(_record(trial), ensure_ascii=False) + "\n" for trial in trials)
    except TypeError as error:
        raise InputError(f"A trial's meta must hold JSON values only: {error}.") from error


def _record(trial: Trial) -> dict[str, Any]:
    record = {
        "version": FORMAT_VERSION,
        "id": trial.id,
        "prompt": trial.prompt,
        "needle": trial.needle,
        "answer": trial.answer,
        "meta": dict(trial.meta),
    }
    if trial.context_span:
        record["context"] = trial.context_span
    return record


def require_needles(trials: Iterable[Trial]) -> None:
    for index, trial in enumerate(trials):
        if not trial.spans:
            raise InputError(
                f"Trial {trial.id or index} has no needle: it marks no evidence span, as is so in "
                "BABILong, LongBench and PopQA. Scoring needs one: let it be cited "
                "(needles='cited', --needles cited), or use such trials for ablation."
            )


def some_trials(trials: Iterable[Trial], name: str = "trials") -> Trials:
    """Any sequence of `Trial` as `Trials`, if it is not empty."""
    result = Trials(trials)
    if not result:
        raise InputError(f"{name} is empty: give at least one Trial.")
    return result


def from_source(trials: Iterable[Trial], path: PathLike | None) -> Trials:
    """Copies that know their file. `replace` would look for every needle again."""
    named = Trials(map(copy, trials))
    for trial in named:
        object.__setattr__(trial, "source", Path(path).name if path else None)
    return named


def data_name(trials: Sequence[Trial]) -> str:
    """What a caption calls them."""
    tasks = [meta_of(trial).get("task") for trial in trials]
    names = [
        trial.source or (task and f"the {task} task")
        for trial, task in zip(trials, tasks, strict=True)
    ]
    known = first_few([str(name) for name in dict.fromkeys(names) if name])
    count = counted(len(trials), "trial")
    return f"{count} of {known}" if known else count
