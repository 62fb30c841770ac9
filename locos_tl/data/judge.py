"""Whether a reply gives a trial's answer, and where."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

from locos_tl.data import matching
from locos_tl.data.trial import Trial, meta_of
from locos_tl.errors import counted
from locos_tl.io.spans import Span
from locos_tl.model.text.reply import Reply

Verdict = Literal[
    "correct", "wrong", "empty", "cut off", "still thinking", "forced", "out of memory", "imported"
]

_TAGGED = re.compile(r"<answer>(.*?)</answer>", re.DOTALL | re.IGNORECASE)
_WAYS_OUT = {
    "empty": "empty: use the chat template (as_chat, --chat) or an answer prefix",
    "cut off": "cut off before any answer: raise max_new_tokens (--max-new-tokens)",
    "still thinking": "still thinking at the limit: raise thinking_budget (--thinking-budget)",
}


@dataclass(frozen=True)
class Judge:
    """Each data set's own rule. The fields are those of `TrialMeta`."""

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
