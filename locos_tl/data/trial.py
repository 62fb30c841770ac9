"""`Trial`: one question over a context, with its notes and the judge of a reply to it."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from numbers import Integral
from typing import Any, Literal, TypedDict, cast

from locos_tl.data import matching
from locos_tl.data.matching import find_needle
from locos_tl.errors import InputError, counted, excerpt
from locos_tl.io.files import digest
from locos_tl.io.text import Span
from locos_tl.model.text.reply import Reply

# How a reply is judged: see `Judge`. Without one, it must hold an alias as whole words.
MatchRule = Literal["whole word", "normalised match", "sole label", "ROUGE-1 recall"]

Verdict = Literal[
    "correct", "wrong", "empty", "cut off", "still thinking", "forced", "out of memory", "imported"
]

_TAGGED = re.compile(r"<answer>(.*?)</answer>", re.DOTALL | re.IGNORECASE)
_WAYS_OUT = {
    "empty": "empty: use the chat template (as_chat, --chat) or an answer prefix",
    "cut off": "cut off before any answer: raise max_new_tokens (--max-new-tokens)",
    "still thinking": "still thinking at the limit: raise thinking_budget (--thinking-budget)",
}


class TrialMeta(TypedDict, total=False):
    # Judging the reply
    metric: MatchRule
    other_labels: list[str]  # of a closed set of answers, as in BABILong
    tagged: bool  # the reply may take many lines, and gives its answer in <answer> tags
    as_written: bool  # the answer follows the prompt with nothing put between them
    max_new_tokens: int  # in place of the experiment's own limit
    memory: list[str]  # what a model would say without the context

    # Keeping related trials together
    groups: list[str]
    passage: str  # the digest of the context as it was before a haystack was put around it
    pool: str  # trials of one pool stay on one side of a split, and may still be independent

    # Where the needle is
    question: str  # for qrhead, where the prompt does not mark it
    length: int
    depth: float
    length_unit: str
    template: str  # "plain", "chat" or "chat, thinking"

    # What a made trial says
    task: str
    relation: str
    fact: str
    name: str
    seed: int
    question_type: str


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
    """Whether a value is valid text. JSON allows lone surrogates, which crash a tokenizer."""
    if not isinstance(value, str) or not value.strip():
        return False
    return value.encode(errors="ignore").decode() == value


def own_seed(trial: Trial, seed: int) -> str:
    """A seed for one trial's random draws, which then do not depend on the other trials."""
    return f"{seed} {digest(trial.prompt)}"


@dataclass(frozen=True)
class Judge:
    """The rule by which a data set judges replies. Its fields are those of `TrialMeta`."""

    answers: tuple[str, ...]
    metric: str
    other_labels: Sequence[str]
    tagged: bool

    @classmethod
    def of(cls, trial: Trial) -> "Judge":
        meta = meta_of(trial)
        metric = meta.get("metric", "whole word")
        return cls(trial.answers, metric, meta.get("other_labels", ()), meta.get("tagged", False))

    def find(self, reply: str) -> list[Span]:
        """The characters of the reply that give the answer; none if it is wrong."""
        start, end = self._judged_part(reply)
        return [(start + a, start + b) for a, b in self._find_in(reply[start:end])]

    def _judged_part(self, reply: str) -> Span:
        tags = list(_TAGGED.finditer(reply)) if self.tagged else []
        return tags[-1].span(1) if tags else (0, len(reply))

    def _find_in(self, text: str) -> list[Span]:
        if self.other_labels:  # the first sentence must name the answer, and no other
            text = text.partition(".")[0]
            if matching.find_answers(self.other_labels, text):
                return []
        if exact := matching.find_answers(self.answers, text):
            return exact[:1]
        if self.metric == "normalised match":
            return matching.find_answers(self.answers, text, lenient=True)[:1]
        if self.metric == "ROUGE-1 recall":  # Wu et al.'s rule, for answers as long as a sentence
            recall, words = max(matching.recalled_words(answer, text) for answer in self.answers)
            return words if recall > 0.5 else []
        return []

    def is_settled(self, reply: str) -> bool:
        """Whether no more text could change what `find` gives."""
        if self.other_labels or self.tagged:
            return False
        return matching.is_settled(self.answers, reply)

    def rouge_l(self, reply: str) -> float:
        start, end = self._judged_part(reply)
        return matching.rouge_l(self.answers, reply[start:end])

    def verdict(self, reply: Reply) -> Verdict:
        text = reply.text
        if self.find(text):
            return "correct"
        if reply.thinking:
            return "still thinking"
        if not text.strip():
            return "empty"
        return "cut off" if reply.cut_off else "wrong"

    def marks(self, reply: Reply, **more: Any) -> dict[str, Any]:
        """A reply's columns in a curve's table, with any `more` measures."""
        verdict = self.verdict(reply)
        return {
            "generation": reply.text.strip(),
            "score": self.rouge_l(reply.text),
            "accuracy": float(verdict == "correct"),
            **more,
            "verdict": verdict,
        }


def unanswered(verdicts: Sequence[str]) -> list[str]:
    """A sentence for each kind of reply that gave no answer at all, with the option that helps."""
    sentences = []
    for verdict, way_out in _WAYS_OUT.items():
        if count := list(verdicts).count(verdict):
            verb = "was" if count == 1 else "were"
            sentences.append(f"Of {counted(len(verdicts), 'trial')}, {count} {verb} {way_out}.")
    return sentences
