"""`Trials`: a set of trials, with its file format, its chat form and its groups.

Trials that share a fact or a text form a *group*. A group stays on one side of a split, and is
resampled as one.
"""

from __future__ import annotations

import json
from collections.abc import Callable, Iterable, Sequence, Set
from copy import copy
from dataclasses import replace
from itertools import pairwise
from pathlib import Path
from typing import Any, overload

import pandas as pd

from locos_tl.data.matching import find_needle
from locos_tl.data.trial import Trial, context_text, marked, meta_of, needle_text
from locos_tl.errors import InputError, counted, excerpt, first_few, located, picked
from locos_tl.io.display import Result, Summary
from locos_tl.io.files import PathLike, digest, require_suffix, write_text
from locos_tl.model import Model
from locos_tl.model.text.prompt import joint
from locos_tl.model.text.tokenizer import Tokenizer
from locos_tl.model.view.model_view import ModelView

_PASSAGE = 200  # characters that make a prompt's line a passage of its own

FORMAT_VERSION = 1
MAX_TRIALS = 1_000_000  # that we make or place in one call
_ROWS_SHOWN = 6


def text_label(text: str) -> str:
    """A label that is the same for texts that differ only in case and spacing."""
    return digest(" ".join(text.casefold().split()))


def _needle_and_groups(trial: Trial) -> list[str]:
    spans = trial.spans or [(0, len(trial.prompt))]
    labels = [text_label(trial.prompt[start:end]) for start, end in spans]
    groups = trial.meta.get("groups", [])
    if not isinstance(groups, (list, tuple)):
        groups = [groups]
    return labels + [digest(f"group {group}") for group in groups]


def _passages(trial: Trial) -> list[str]:
    """A trial's context; or, where none is marked, each long line that holds a needle."""
    if passage := meta_of(trial).get("passage"):
        return [str(passage)]
    if trial.context_span:
        return [text_label(context_text(trial))]
    labels = []
    for start, end in trial.spans:
        before = trial.prompt[:start].rpartition("\n")[2]
        line = before + trial.prompt[start:end] + trial.prompt[end:].partition("\n")[0]
        if len(line) >= _PASSAGE:
            labels.append(text_label(line))
    return labels


def ties(trial: Trial) -> list[str]:
    """Labels for all that a trial must not share with a held-out one."""
    labels = _needle_and_groups(trial) + _passages(trial)
    if pool := meta_of(trial).get("pool"):
        labels.append(digest(f"pool {pool}"))
    return list(dict.fromkeys(labels))


def is_among(trial: Trial, used: Set[str]) -> bool:
    """Whether a trial shares its needle, passage, group or fact with those that have these
    `ties`.
    """
    meta = meta_of(trial)
    if "fact" in meta and "relation" in meta:  # a name in common does not make it the same trial
        return digest(f"group {meta['relation']}: {meta['fact']}") in used
    return not used.isdisjoint(_needle_and_groups(trial) + _passages(trial))


def _dependence(trial: Trial) -> list[str]:
    """Labels for what makes trials succeed or fail together."""
    meta = meta_of(trial)
    if "fact" in meta and "relation" in meta:  # its groups also hold names, which do not
        return [digest(f"fact {meta['relation']} {meta['fact']}")]
    return _needle_and_groups(trial) + _passages(trial)


def sharing(labels: Sequence[Sequence[str]]) -> Any:
    """SciPy's `DisjointSet` of the indices, in which those with a label in common are joined."""
    from scipy.cluster.hierarchy import DisjointSet

    linked = DisjointSet(range(len(labels)))
    owners: dict[str, int] = {}
    for index, own in enumerate(labels):
        for label in own:
            linked.merge(owners.setdefault(label, index), index)
    return linked


def _linked(
    trials: Sequence[Trial], labels_of: Callable[[Trial], list[str]], *, by_prompt: bool
) -> list[set[int]]:
    """Sets of indices that a chain of shared labels joins, or else prompts that begin alike."""
    linked = sharing([labels_of(trial) for trial in trials])
    if by_prompt:
        unmarked = [i for i, trial in enumerate(trials) if trial.spans and not trial.context_span]
        for a, b in pairwise(sorted(unmarked, key=lambda i: trials[i].prompt)):
            if _share_a_passage(trials[a], trials[b]):
                linked.merge(a, b)
    return linked.subsets()


def _share_a_passage(a: Trial, b: Trial) -> bool:
    """Whether two prompts are the same up to the end of both needles."""
    end = max(a.spans[-1][1], b.spans[-1][1])
    return a.prompt[:end] == b.prompt[:end]


def related(trials: Sequence[Trial]) -> list[set[int]]:
    """The sets of indices that a split must keep together."""
    return _linked(trials, ties, by_prompt=True)


def halves(trials: Sequence[Trial]) -> tuple[list[int], list[int]]:
    """The indices of two sets of nearly equal size that have nothing in common."""
    return two_sides(related(trials), counted(len(trials), "trial"))


def two_sides(sets: Sequence[Set[int]], what: str) -> tuple[list[int], list[int]]:
    """The sets dealt into two sides. Each goes whole to the side that is smaller so far."""
    if len(sets) < 2:
        raise InputError(
            f"Cannot split {what} into two sets with no needle, passage or group in common: add "
            "some on other passages, so that they can be held out."
        )
    sides: tuple[list[int], list[int]] = ([], [])
    for indices in sorted(sets, key=lambda indices: (-len(indices), min(indices))):
        min(sides, key=len).extend(indices)
    return sorted(sides[0]), sorted(sides[1])


def group_names(trials: Sequence[Trial]) -> list[str]:
    """For each trial, the group that it is resampled with. No name depends on the order."""
    names = [""] * len(trials)
    for indices in _linked(trials, _dependence, by_prompt=True):
        name = min(label for index in indices for label in _dependence(trials[index]))
        for index in indices:
            names[index] = name
    return names


def leak_note(count: int, total: int) -> str:
    return (
        f"{count} of {total} trials are not held out: they share a needle, passage, fact or name "
        "with those used for scoring or calibration. Trials.split() gives two sets that do not."
    )


def in_chat(
    tokenizer: Tokenizer, trial: Trial, label: str, thinking: bool, answer_prefix: str
) -> Trial:
    """The prompt as a user's message, with the needle and the context marked where they now are."""
    if meta_of(trial).get("template", "plain") != "plain":
        raise InputError(f"Trial {label} is in a chat template already: use it as it is.")
    with located(f"Trial {label}"):
        chat = tokenizer.template.chat(trial.prompt, thinking)
        tokenizer.template.require_plain_text(answer_prefix)
    text = chat.text
    if answer_prefix:
        text += "".join(joint(tokenizer, text, answer_prefix)) + answer_prefix
    spans = [chat.moved(span) for span in trial.spans]
    still_found = isinstance(trial.needle, str) and find_needle(trial.needle, text) == spans
    return replace(
        trial,
        prompt=text,
        needle=trial.needle if still_found or not spans else spans,
        context=marked(text, chat.moved(trial.context_span)) if trial.context_span else None,
        meta={**trial.meta, "template": "chat, thinking" if thinking else "chat"},
    )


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
        """A table with a row for each trial: `id, prompt, needle, answer`, a column for each key of
        `meta`, and the `context` if there is one.
        """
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
    """Copies of the trials that know their file. `replace` would look for each needle again."""
    named = Trials(map(copy, trials))
    for trial in named:
        object.__setattr__(trial, "source", Path(path).name if path else None)
    return named


def data_name(trials: Sequence[Trial]) -> str:
    """The trials' name in a caption."""
    tasks = [meta_of(trial).get("task") for trial in trials]
    names = [
        trial.source or (task and f"the {task} task")
        for trial, task in zip(trials, tasks, strict=True)
    ]
    known = first_few([str(name) for name in dict.fromkeys(names) if name])
    count = counted(len(trials), "trial")
    return f"{count} of {known}" if known else count
