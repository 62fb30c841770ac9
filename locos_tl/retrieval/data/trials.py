"""A question over a context, and sets of them."""

from __future__ import annotations

import json
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field, replace
from hashlib import sha256
from numbers import Integral
from typing import Any, overload

import pandas as pd

from locos_tl.errors import InputError, excerpt
from locos_tl.io.display import Shown, Summary
from locos_tl.io.files import PathLike, write_text
from locos_tl.model.network import Network
from locos_tl.model.text import Codec
from locos_tl.retrieval.data.matching import Span, find_needle

FORMAT_VERSION = 1


@dataclass(frozen=True, repr=False)
class Trial:
    """A prompt, the part of it that holds the evidence, and the expected answer.

    Attributes:
        needle: A substring of the prompt or a `(start, end)` character span, or several. None
            where the evidence is not known: such a trial serves for ablation, not for scoring.
        answer: A string, or aliases. The first is the one that is teacher-forced.
        id: Names the trial in results and errors; by default its position does.
        meta: Any JSON values. Trials whose `meta["groups"]` share a label are never split.
        spans: Where the needles are in the prompt.
    """

    prompt: str
    needle: str | Span | Sequence[str | Span] | None
    answer: str | Sequence[str]
    _: KW_ONLY
    id: str | None = None
    meta: Mapping[str, Any] = field(default_factory=dict, compare=False)
    spans: tuple[Span, ...] = field(init=False, compare=False)

    def __post_init__(self) -> None:
        for name in ("needle", "answer"):
            object.__setattr__(self, name, _frozen(getattr(self, name)))
        if not _is_text(self.prompt):
            raise InputError(f"The prompt must be text and not empty, but is {self.prompt!r:.60}.")
        if not self.answers or not all(map(_is_text, self.answers)):
            raise InputError(
                f"The answer must be text or a list of aliases, none empty, "
                f"but is {self.answer!r:.60}."
            )
        if not (self.id is None or isinstance(self.id, str)) or not isinstance(self.meta, Mapping):
            raise InputError("A trial's id must be text, and its meta a mapping.")
        several = isinstance(self.needle, tuple) and self.needle and not _is_span(self.needle)
        needles: Any = self.needle if several else [self.needle] * (self.needle is not None)
        object.__setattr__(self, "spans", tuple(sorted({self._locate(n) for n in needles})))
        if not without_needles(self).strip():
            raise InputError("The needle is the whole prompt: mark only the evidence in it.")

    def _locate(self, needle: Any) -> Span:
        if _is_span(needle):
            start, end = map(int, needle)
            if not (0 <= start < end <= len(self.prompt) and self.prompt[start:end].strip()):
                raise InputError(
                    f"The needle span {needle} marks no text in a prompt of {len(self.prompt)} "
                    "characters: give (start, end) with start < end, counted from 0."
                )
            return start, end
        if not _is_text(needle):
            raise InputError(
                f"The needle is empty or not text ({needle!r:.60}): give a substring of the "
                "prompt or a (start, end) character span."
            )
        found = find_needle(needle, self.prompt)
        if not found:
            raise InputError(
                f"The needle {excerpt(needle)} is not in the prompt: copy it from there."
            )
        if len(found) > 1:
            raise InputError(
                f"The needle {excerpt(needle)} occurs {len(found)} times in the prompt: give a "
                f"character span instead, such as needle={list(found[0])} or {list(found[1])}."
            )
        return found[0]

    @property
    def answers(self) -> tuple[str, ...]:
        """The answer's aliases, also when there is only one."""
        return self.answer if isinstance(self.answer, tuple) else (self.answer,)

    def __repr__(self) -> str:
        needle = excerpt(_needle_text(self))
        return f"Trial({excerpt(self.prompt)}, needle={needle}, answer={self.answer!r})"


def _frozen(value: Any) -> Any:
    return tuple(map(_frozen, value)) if isinstance(value, (list, tuple)) else value


def _is_text(value: Any) -> bool:
    """A lone surrogate, which JSON allows, is no character and would crash a tokenizer."""
    return (
        isinstance(value, str)
        and bool(value.strip())
        and value.encode(errors="ignore").decode() == value
    )


def _is_span(value: Any) -> bool:
    pair = isinstance(value, tuple) and len(value) == 2
    return pair and all(isinstance(x, Integral) and not isinstance(x, bool) for x in value)


def _needle_text(trial: Trial) -> str:
    return " … ".join(trial.prompt[start:end] for start, end in trial.spans)


def without_needles(trial: Trial) -> str:
    """The prompt with its needles cut out, leaving no doubled space."""
    kept, at = "", 0
    for start, end in trial.spans:
        kept += trial.prompt[at:start]
        at = max(at, end + (kept[-1:] in ("", " ") and trial.prompt[end : end + 1] == " "))
    return kept + trial.prompt[at:]


def digest(text: str) -> str:
    return sha256(text.encode()).hexdigest()[:12]


def ties(trial: Trial) -> list[str]:
    """Labels for what a trial must not share with a held-out one: its needles and groups."""
    groups = trial.meta.get("groups", [])
    spans = trial.spans or [(0, len(trial.prompt))]
    labels = [" ".join(trial.prompt[start:end].casefold().split()) for start, end in spans]
    labels += [f"group {g}" for g in (groups if isinstance(groups, (list, tuple)) else [groups])]
    return [digest(label) for label in labels]


def record(trial: Trial) -> dict[str, Any]:
    """A trial as one line of our JSONL format holds it."""
    fields = {
        "id": trial.id,
        "prompt": trial.prompt,
        "needle": trial.needle,
        "answer": trial.answer,
    }
    return {"version": FORMAT_VERSION, **fields, "meta": dict(trial.meta)}


class Trials(Shown, Sequence[Trial]):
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
    def __getitem__(self, index: slice) -> Trials: ...
    def __getitem__(self, index: int | slice) -> Trial | Trials:
        return Trials(self._trials[index]) if isinstance(index, slice) else self._trials[index]

    def __len__(self) -> int:
        return len(self._trials)

    def __add__(self, other: Iterable[Trial]) -> Trials:
        return Trials([*self, *other])

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Trials) and self._trials == other._trials

    def split(self) -> tuple[Trials, Trials]:
        """Two sets of nearly equal size with no needle in common, each in the original order.

        Built-in trials have no fact or name in common either, distractors included.
        """
        from scipy.cluster.hierarchy import DisjointSet

        linked, owners = DisjointSet(range(len(self))), dict[str, int]()
        for index, trial in enumerate(self):
            for label in ties(trial):
                linked.merge(owners.setdefault(label, index), index)
        if linked.n_subsets < 2:
            raise InputError(
                f"Cannot split {len(self)} trial(s) into two sets with no needle or group in "
                "common: add trials with other needles."
            )
        sides: tuple[list[int], list[int]] = ([], [])
        for subset in sorted(linked.subsets(), key=lambda s: (-len(s), min(s))):
            min(sides, key=len).extend(subset)
        first, second = (Trials(self[i] for i in sorted(side)) for side in sides)
        return first, second

    def as_chat(self, model: Any, *, thinking: bool = False, answer_prefix: str = "") -> Trials:
        """Each prompt as a user's message in the model's chat template.

        Args:
            thinking: Let a reasoning model open a thinking block.
            answer_prefix: Text that the assistant's reply is made to start with.
        """
        if thinking and answer_prefix:
            raise InputError("An answer prefix leaves no room to think: choose one of the two.")
        codec = Codec(Network(model))

        def wrapped(index: int, trial: Trial) -> Trial:
            text = codec.chat(trial.prompt, thinking) + answer_prefix
            body = trial.prompt.strip()  # templates may trim it
            if body not in text or trial.meta.get("template", "plain") != "plain":
                raise InputError(
                    f"Trial {trial.id or index} is in a chat template already, or the template "
                    "rewrites it: apply the template yourself, and mark the needle in the result."
                )
            start = text.rindex(body)
            shift, end = start - trial.prompt.index(body), start + len(body)
            spans = [(max(a + shift, start), min(b + shift, end)) for a, b in trial.spans]
            same = not spans or (
                isinstance(trial.needle, str) and find_needle(trial.needle, text) == spans
            )
            meta = {**trial.meta, "template": "chat, thinking" if thinking else "chat"}
            return replace(trial, prompt=text, needle=trial.needle if same else spans, meta=meta)

        return Trials(wrapped(index, trial) for index, trial in enumerate(self))

    def save(self, path: PathLike) -> None:
        """Write JSONL that `read_trials` reads back."""
        write_text(path, as_jsonl(self))

    def to_frame(self) -> pd.DataFrame:
        """A row a trial: `id, prompt, needle, answer`, and a column for each key of `meta`."""
        rows = [
            {
                "id": t.id or str(i),
                "prompt": t.prompt,
                "needle": _needle_text(t),
                "answer": t.answer,
            }
            for i, t in enumerate(self)
        ]
        rows = [row | dict(t.meta) | row for row, t in zip(rows, self, strict=True)]
        return pd.DataFrame(rows, columns=None if rows else ["id", "prompt", "needle", "answer"])

    def _summary(self) -> Summary:
        table = self[:6].to_frame()[["id", "needle", "answer"]]
        table["needle"] = table["needle"].map(excerpt)
        return Summary(f"{len(self)} trials", table, ["…"] * (len(self) > 6))


def as_jsonl(trials: Iterable[Trial]) -> str:
    try:
        return "".join(json.dumps(record(t), ensure_ascii=False) + "\n" for t in trials)
    except TypeError as error:
        raise InputError(f"A trial's meta must hold JSON values only: {error}.") from error


def require_needles(trials: Iterable[Trial]) -> None:
    for index, trial in enumerate(trials):
        if not trial.spans:
            raise InputError(
                f"Trial {trial.id or index} has no needle: it marks no evidence span, as is so in "
                "BABILong and PopQA. Scoring needs one; use such trials for ablation."
            )


def some_trials(trials: Iterable[Trial], name: str = "trials") -> Trials:
    """Any sequence of `Trial` as `Trials`, if it is not empty."""
    if not (result := Trials(trials)):
        raise InputError(f"{name} is empty: give at least one Trial.")
    return result
