"""One question over a context."""

from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from numbers import Integral
from typing import Any, cast

from locos_tl.data.matching import find_needle
from locos_tl.data.meta import TrialMeta
from locos_tl.errors import InputError, excerpt
from locos_tl.io.files import digest
from locos_tl.io.spans import Span


@dataclass(frozen=True, repr=False)
class Trial:
    """A prompt, the part of it that holds the answer (the needle), and the expected answer.

    Attributes:
        needle: A substring of the prompt or a `(start, end)` character span, or several. None
            where it is not known: such a trial serves for ablation, not for scoring.
        answer: A string, or aliases. The first is the one that is teacher-forced.
        context: The part of the prompt that is evidence, as against the question and any
            instructions: a substring or a span. Trials with the same context are never split.
        id: Names the trial in results and errors; by default its position does.
        meta: Any JSON values. Trials whose `meta["groups"]` share a label are never split.
        source: The name of the file that it was read from, for captions.
        spans: Where the needles are in the prompt, and `context_span` where the context is.
    """

    prompt: str
    needle: str | Span | Sequence[str | Span] | None
    answer: str | Sequence[str]
    _: KW_ONLY
    id: str | None = None
    meta: Mapping[str, Any] = field(default_factory=dict, compare=False)
    context: str | Span | None = field(default=None, compare=False)
    source: str | None = field(default=None, compare=False)
    spans: tuple[Span, ...] = field(init=False, compare=False)
    context_span: Span | None = field(init=False, compare=False)

    def __post_init__(self) -> None:
        for name in ("needle", "answer", "context"):
            object.__setattr__(self, name, _frozen(getattr(self, name)))
        if not is_text(self.prompt):
            raise InputError(f"The prompt must be text and not empty, but is {self.prompt!r:.60}.")
        if not self.answers or not all(map(is_text, self.answers)):
            raise InputError(
                "The answer must be text or a list of aliases, none empty, "
                f"but is {self.answer!r:.60}."
            )
        if not (self.id is None or isinstance(self.id, str)) or not isinstance(self.meta, Mapping):
            raise InputError("A trial's id must be text, and its meta a mapping.")
        spans = {locate(self.prompt, needle, "needle") for needle in self._needles()}
        object.__setattr__(self, "spans", tuple(sorted(spans)))
        if not without_needles(self).strip():
            raise InputError("The needle is the whole prompt: mark only the evidence in it.")
        context = None if self.context is None else locate(self.prompt, self.context, "context")
        object.__setattr__(self, "context_span", context)

    def _needles(self) -> Sequence[Any]:
        if self.needle is None:
            return []
        if isinstance(self.needle, tuple) and self.needle and not is_span(self.needle):
            return self.needle
        return [self.needle]

    @property
    def answers(self) -> tuple[str, ...]:
        """The answer's aliases, also when there is only one."""
        return self.answer if isinstance(self.answer, tuple) else (self.answer,)

    def __repr__(self) -> str:
        needle = excerpt(needle_text(self))
        return f"Trial({excerpt(self.prompt)}, needle={needle}, answer={self.answer!r})"


def meta_of(trial: Trial) -> TrialMeta:
    """A trial's `meta`, with the types of the keys that we know."""
    return cast(TrialMeta, trial.meta)


def locate(prompt: str, part: Any, what: str) -> Span:
    """Where a substring or a span lies in the prompt."""
    if is_span(part):
        start, end = map(int, part)
        if not (0 <= start < end <= len(prompt) and prompt[start:end].strip()):
            raise InputError(
                f"The {what} span {part} marks no text in a prompt of {len(prompt)} "
                "characters: give (start, end) with start < end, counted from 0."
            )
        return start, end
    if not is_text(part):
        raise InputError(
            f"The {what} is empty or not text ({part!r:.60}): give a substring of the "
            "prompt or a (start, end) character span."
        )
    found = find_needle(part, prompt)
    if not found:
        raise InputError(f"The {what} {excerpt(part)} is not in the prompt: copy it from there.")
    if len(found) > 1:
        raise InputError(
            f"The {what} {excerpt(part)} occurs {len(found)} times in the prompt: give a "
            f"character span instead, such as {what}={list(found[0])} or {list(found[1])}."
        )
    return found[0]


def marked(prompt: str, span: Span) -> str | Span:
    """A part of a prompt as its text, which reads better, unless that text is there twice."""
    text = prompt[span[0] : span[1]]
    return text if prompt.find(text) == prompt.rfind(text) else span


def is_span(value: Any) -> bool:
    pair = isinstance(value, (tuple, list)) and len(value) == 2
    return pair and all(isinstance(x, Integral) and not isinstance(x, bool) for x in value)


def needle_text(trial: Trial) -> str:
    return " … ".join(trial.prompt[start:end] for start, end in trial.spans)


def context_text(trial: Trial) -> str:
    start, end = trial.context_span or (0, 0)
    return trial.prompt[start:end]


def without_needles(trial: Trial) -> str:
    """The prompt with its needles cut out, leaving no doubled space."""
    kept = ""
    at = 0
    for start, end in trial.spans:
        kept += trial.prompt[at:start]
        if kept[-1:] in ("", " ") and trial.prompt[end : end + 1] == " ":
            end += 1
        at = max(at, end)
    return kept + trial.prompt[at:]


def _frozen(value: Any) -> Any:
    if hasattr(value, "tolist"):  # NumPy's arrays and numbers, which JSON cannot hold
        value = value.tolist()
    return tuple(map(_frozen, value)) if isinstance(value, (list, tuple)) else value


def is_text(value: Any) -> bool:
    """A lone surrogate, which JSON allows, is no character and would crash a tokenizer."""
    if not isinstance(value, str) or not value.strip():
        return False
    return value.encode(errors="ignore").decode() == value


def own_seed(trial: Trial, seed: int) -> str:
    """For a trial's random draws, which then do not depend on the other trials."""
    return f"{seed} {digest(trial.prompt)}"
