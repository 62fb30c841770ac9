"""Trials as one model's tokens."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from locos_tl.data.trial import Judge, Trial, meta_of, without_needles
from locos_tl.errors import InputError, excerpt
from locos_tl.io.text import Span
from locos_tl.model.text.prompt import Prompt, encode_prompt
from locos_tl.model.text.reply import Limits, Reply
from locos_tl.model.text.tokenizer import Tokenizer

_QUESTIONS = (
    re.compile(r"(?<=Question: )[^\n?？]+[?？]?"),
    re.compile(r"[^\s.!?。？][^\n.!?。？]{0,300}[?？]"),
)


@dataclass(frozen=True, eq=False)
class TrialPrompt(Prompt):
    """A tokenised trial. Its `answer` is the first alias."""

    needle: list[int]  # positions
    judge: Judge
    trial: Trial

    @property
    def answers(self) -> tuple[str, ...]:
        return self.judge.answers

    @property
    def content(self) -> list[Any]:
        """Everything about the prompt that a result can depend on."""
        return [
            *super().content,
            self.needle,
            self.judge,
            meta_of(self.trial).get("max_new_tokens"),
        ]

    def reply(self, tokenizer: Tokenizer, limits: Limits) -> Reply:
        """An empty reply, for the model to fill."""
        if own_limit := meta_of(self.trial).get("max_new_tokens"):
            limits = replace(limits, max_new_tokens=own_limit)
        if self.judge.tagged:
            limits = replace(limits, end_at="stop token")
        return Reply(tokenizer, limits, self)


def tokenise(
    tokenizer: Tokenizer, trials: Sequence[Trial], *, needles: bool = True
) -> list[TrialPrompt]:
    """Check and tokenise every trial before any is run. Without `needles`, they are cut out."""
    return [
        _prompt(tokenizer, trial, trial.id or str(i), needles) for i, trial in enumerate(trials)
    ]


def _prompt(tokenizer: Tokenizer, trial: Trial, label: str, needles: bool) -> TrialPrompt:
    text = trial.prompt if needles else without_needles(trial)
    thinking = "thinking" in str(meta_of(trial).get("template"))
    as_written = meta_of(trial).get("as_written", False)
    answer = trial.answers[0] if as_written else trial.answers[0].strip()
    prompt = encode_prompt(
        tokenizer, f"Trial {label}", text, answer, thinking=thinking, as_written=as_written
    )
    needle = prompt.overlapping(*trial.spans) if needles else []
    if needles and trial.spans and not 0 < len(needle) < len(prompt.tokens):
        raise InputError(
            f"Trial {label}: the needle covers {len(needle)} of the {len(prompt.tokens)} "
            f"tokens of {excerpt(text)}. It must cover some of them, and not the whole prompt."
        )
    own: dict[str, Any] = {
        "label": label,
        "needle": needle,
        "named": {"needle": needle},
        "judge": Judge.of(trial),
        "trial": trial,
    }
    return TrialPrompt(**vars(prompt) | own)


def question_span(trial: Trial) -> Span | None:
    """Where the question is, after the needles: the text of `meta["question"]`, or else what
    follows the last `Question: `, or else the last sentence that ends in a question mark.
    """
    after = max((end for _, end in trial.spans), default=0)
    given = trial.meta.get("question")
    patterns = [re.compile(re.escape(given))] if given and isinstance(given, str) else []
    for pattern in [*patterns, *_QUESTIONS]:
        if matches := list(pattern.finditer(trial.prompt, after)):
            return matches[-1].span()
    return None


def forcing_note(prompts: Sequence[Prompt]) -> list[str]:
    if not any(prompt.lead.text.strip() for prompt in prompts):
        return []
    return ["A teacher-forced answer follows an empty thinking block, not the model's own."]
