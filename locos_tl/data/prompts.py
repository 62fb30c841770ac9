"""Trials, and pairs of a clean and a corrupted prompt, as one model's tokens."""

import inspect
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from numbers import Real
from os.path import commonprefix
from typing import Any

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from locos_tl.data.trial import Judge, Trial, meta_of, without_needles
from locos_tl.errors import InputError, excerpt, first_line, located
from locos_tl.heads import token_positions
from locos_tl.io.text import Span
from locos_tl.model.intervening.replay import Readout, Twins, along
from locos_tl.model.running.whole import by_pass
from locos_tl.model.text.prompt import Prompt, encode_prompt
from locos_tl.model.text.reply import Limits, Reply
from locos_tl.model.text.tokenizer import Tokenizer
from locos_tl.model.view.model_view import ModelView

_QUESTIONS = (
    re.compile(r"(?<=Question: )[^\n?？]+[?？]?"),
    re.compile(r"[^\s.!?。？][^\n.!?。？]{0,300}[?？]"),
)

Metric = Callable[..., Tensor]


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


@dataclass(frozen=True)
class Pair:
    """A clean and a corrupted sequence. Both run on into the answer, and are measured at `steps`.

    With a `rival`, there is one step: where the two answers part. Without, all of the answer's.
    """

    prompt: Prompt
    clean: list[int]
    corrupted: list[int]
    steps: list[int]
    targets: list[int]
    rival: int | None
    kind: str  # of corruption: "fact", "filler" or "given"
    named: Mapping[str, list[int]]  # positions
    metric: Metric | None = None  # the user's own

    @property
    def content(self) -> list[Any]:
        return [self.corrupted, self.steps, self.rival]

    @property
    def first_change(self) -> int:
        return len(commonprefix([self.clean, self.corrupted]))

    def positions(self, given: Any) -> list[int]:
        """The positions that a name or an index of the prompt stands for."""
        named = {"all": list(range(len(self.clean))), **self.named}
        with located(f"Pair {self.prompt.label}"):
            return token_positions(given, len(self.prompt.tokens), named)

    def by_pass(self, view: ModelView) -> list["Pair"]:
        """The pairs to run: this one, or under a user's hook one that ends with each step."""
        return [self._at_steps(steps) for steps in by_pass(view, self.steps)]

    def _at_steps(self, steps: list[int]) -> "Pair":
        end = steps[-1] + 1
        targets = [self.targets[self.steps.index(step)] for step in steps]
        clean, corrupted = self.clean[:end], self.corrupted[:end]
        return replace(self, clean=clean, corrupted=corrupted, steps=steps, targets=targets)

    def before_the_cap(self, view: ModelView) -> Readout:
        """The answer's logit less the rival's, or less the mean logit, before any soft-cap."""
        targets = torch.tensor(self.targets)
        if self.rival is None:
            against, bias = view.mean_unembedding, view.b_U.mean()
        else:
            against, bias = view.unembedding(torch.tensor(self.rival)), view.b_U[self.rival]
        directions = view.unembedding(targets) - against
        return along(view, self.steps, directions, view.b_U[self.targets] - bias)

    def readout(self, view: ModelView) -> Readout:
        """The metric, on the logits as the model gives them out."""
        if self.metric is not None:
            return Readout(list(range(len(self.clean))), self._users_metric, needs_logits=True)
        if view.soft_cap or view.reads_whole:
            return Readout(self.steps, self._difference, needs_logits=True)
        return self.before_the_cap(view)

    def twins(self, view: ModelView) -> Twins:
        """The two sequences with their metric, as a replay takes them."""
        return Twins(self.clean, self.corrupted, self.readout(view))

    def _difference(self, logits: Float[Tensor, "batch step vocab"]) -> Float[Tensor, "batch step"]:
        against = logits.mean(-1) if self.rival is None else logits[..., self.rival]
        return logits[:, list(range(len(self.targets))), self.targets] - against

    def _users_metric(self, logits: Float[Tensor, "batch pos vocab"]) -> Float[Tensor, "batch 1"]:
        assert self.metric is not None
        asked = self._asked_by(self.metric)
        values = []
        for row in logits.split(1):
            try:
                given = self.metric(row, **asked)
            except (IndexError, TypeError) as error:
                raise self._bad_metric(row, f"raised {first_line(error)!r}") from error
            if not isinstance(given, (Tensor, Real, np.ndarray)):
                raise self._bad_metric(row, f"gave {given!r:.40}")
            value = torch.as_tensor(given).flatten()
            if len(value) not in (1, row.shape[1]):
                raise self._bad_metric(row, f"gave {len(value)} numbers")
            if not value[-1].isfinite():
                raise self._bad_metric(row, f"gave {float(value[-1])}")
            if row.requires_grad and not value.requires_grad:
                raise self._bad_metric(row, "gave a number with no gradient")
            values.append(value[-1:].float())
        return torch.stack(values)

    def _asked_by(self, metric: Metric) -> dict[str, int]:
        """The token ids that the metric has parameters for."""
        parameters = inspect.signature(metric).parameters
        asked = {"answer": self.targets[0]} if "answer" in parameters else {}
        if "rival" in parameters and self.rival is not None:
            asked["rival"] = self.rival
        elif "rival" in parameters and parameters["rival"].default is inspect.Parameter.empty:
            raise InputError("The metric takes a rival, and the task has none: give Task a rival.")
        return asked

    def _bad_metric(self, logits: Tensor, what: str) -> InputError:
        return InputError(
            f"Pair {self.prompt.label}: the metric {what}. It gets one prompt's logits, of shape "
            f"{tuple(logits.shape)}, and must give a tensor with one number."
        )


def measured_at(prompt: Prompt, rival: Prompt | None) -> tuple[list[int], int | None]:
    """The steps among the forced tokens, and the rival's token if the two answers part."""
    if rival is not None:
        shared = len(commonprefix([prompt.forced, rival.forced]))
        if prompt.answer_start <= shared < min(len(prompt.forced), len(rival.forced)):
            return [shared], rival.forced[shared]
    return prompt.forced_steps, None


def paired(
    prompt: Prompt, corrupted: list[int], steps: list[int], rival: int | None, kind: str
) -> Pair:
    """The `Pair` of a prompt and its corruption. `steps` count among the forced tokens."""
    read = prompt.forced[: steps[-1]]
    return Pair(
        prompt,
        clean=[*prompt.tokens, *read],
        corrupted=[*corrupted, *read],
        steps=[len(prompt.tokens) - 1 + step for step in steps],
        targets=[prompt.forced[step] for step in steps],
        rival=rival,
        kind=kind,
        named={},
    )
