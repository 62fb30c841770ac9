"""Trials as one model's tokens."""

import re
from array import array
from collections.abc import Sequence
from dataclasses import dataclass, replace

from locos_tl.errors import InputError, excerpt
from locos_tl.model.decode import Limits, Reply
from locos_tl.model.stream import Tokens
from locos_tl.model.text import THINK_CLOSE, THINK_OPEN, Codec, Span, opens_thinking
from locos_tl.retrieval.data.judge import Judge
from locos_tl.retrieval.data.trial import Trial, meta_of, without_needles

_QUESTIONS = (
    re.compile(r"(?<=Question: )[^\n?？]+[?？]?"),
    re.compile(r"[^\s.!?。？][^\n.!?。？]{0,300}[?？]"),
)


@dataclass(frozen=True)
class Prompt:
    """A tokenised trial."""

    label: str
    text: str
    tokens: Tokens
    needle: list[int]  # positions
    forced: list[int]  # the reply that teacher forcing appends: the first alias, after any lead
    answer_start: int  # where that alias starts in `forced`
    judge: Judge
    max_new_tokens: int | None  # the trial's own limit, if it has one
    trial: Trial

    @property
    def answers(self) -> tuple[str, ...]:
        return self.judge.answers

    @property
    def length(self) -> int:
        """With the expected answer."""
        return len(self.tokens) + len(self.forced)

    def reply(self, codec: Codec, limits: Limits) -> Reply:
        """An empty reply, for the model to fill."""
        if self.max_new_tokens:
            limits = replace(limits, max_new_tokens=self.max_new_tokens)
        if self.judge.tagged:
            limits = replace(limits, end_at="stop token")
        return Reply(codec, limits, self.text, len(self.tokens))

    def forced_steps(self, codec: Codec) -> list[int]:
        """The indices in `forced` of the answer's own tokens: not the lead, nor a lone space."""
        answer = codec.locate(self.forced[self.answer_start :])
        blank = len(answer.text) - len(answer.text.lstrip())
        return [self.answer_start + i for i in answer.overlapping((blank, len(answer.text) + 1))]


def tokenise(codec: Codec, trials: Sequence[Trial], *, needles: bool = True) -> list[Prompt]:
    """Check and tokenise every trial before any is run. Without `needles`, they are cut out."""
    return [_prompt(codec, trial, trial.id or str(i), needles) for i, trial in enumerate(trials)]


def _prompt(codec: Codec, trial: Trial, label: str, needles: bool) -> Prompt:
    text = trial.prompt if needles else without_needles(trial)
    lead = _lead(codec, trial)
    space = "" if (text + lead)[-1].isspace() else " "
    try:
        encoded = codec.encode(text)
        lead_tokens = codec.continuation(text, lead) if lead else []
        forced = lead_tokens + codec.continuation(text + lead, space + trial.answers[0].strip())
    except InputError as error:
        raise InputError(f"Trial {label}: {error}") from None
    codec.require_fit(f"Trial {label}", len(encoded.tokens), len(forced))
    needle = encoded.overlapping(*trial.spans) if needles else []
    if needles and trial.spans and not 0 < len(needle) < len(encoded.tokens):
        raise InputError(
            f"Trial {label}: the needle covers {len(needle)} of the {len(encoded.tokens)} "
            f"tokens of {excerpt(text)}. It must cover some of them, and not the whole prompt."
        )
    return Prompt(
        label=label,
        text=text,
        tokens=array("i", encoded.tokens),
        needle=needle,
        forced=forced,
        answer_start=len(lead_tokens),
        judge=Judge.of(trial),
        max_new_tokens=meta_of(trial).get("max_new_tokens"),
        trial=trial,
    )


def question_span(trial: Trial) -> Span | None:
    """After the needles: the text of `meta["question"]`, or else what follows the last
    `Question: `, or else the last sentence that ends in a question mark."""
    after = max((end for _, end in trial.spans), default=0)
    given = trial.meta.get("question")
    patterns = [re.compile(re.escape(given))] if given and isinstance(given, str) else []
    for pattern in [*patterns, *_QUESTIONS]:
        if matches := list(pattern.finditer(trial.prompt, after)):
            return matches[-1].span()
    return None


def _lead(codec: Codec, trial: Trial) -> str:
    """Where the model would think first, a forced answer follows an empty thinking block."""
    if opens_thinking(trial.prompt):
        return f"{THINK_CLOSE}\n\n"
    if "thinking" in str(meta_of(trial).get("template")) and codec.can_think:
        return f"{THINK_OPEN}\n\n{THINK_CLOSE}\n\n"
    return ""


def forcing_note(prompts: Sequence[Prompt]) -> list[str]:
    if not any(prompt.answer_start for prompt in prompts):
        return []
    return ["A teacher-forced answer follows an empty thinking block, not the model's own."]
