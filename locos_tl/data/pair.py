"""`Pair`: a clean and a corrupted prompt as one model's tokens, and the metrics of their runs."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from numbers import Real
from os.path import commonprefix
from typing import Any, NamedTuple

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from locos_tl.errors import InputError, first_line, located
from locos_tl.heads import Marks, token_positions
from locos_tl.model.intervening.replay import Readout, Twins, along
from locos_tl.model.running.batch import Batching
from locos_tl.model.running.decode import new_batch
from locos_tl.model.running.whole import by_pass
from locos_tl.model.text.prompt import Prompt
from locos_tl.model.view.model_view import ModelView

METRIC_NAMES = ("kl", "probability")
Metric = str | Callable[..., Tensor]  # one of those names, or the user's function

Logits = Float[Tensor, "batch step vocab"]


class Sides(NamedTuple):
    """The tokens that count for the answer at one step, and those that count against it."""

    answers: list[int]
    rivals: list[int]


@dataclass(frozen=True)
class Pair:
    """A clean and a corrupted sequence. Both run on into the answer, and are measured at `steps`.

    With a `rival`, there is one step: where the two answers part. Without, all of the answer's.

    Attributes:
        kind: Of the corruption: "fact", "filler", "question" or "given".
        named: Positions, by their names.
        sides: All tokens of the one step, if the answer or the rival is a list.
        values: For the parameters of the user's metric.
    """

    prompt: Prompt
    clean: list[int]
    corrupted: list[int]
    steps: list[int]
    targets: list[int]
    rival: int | None
    kind: str
    named: Mapping[str, list[int]]
    metric: Metric | None = None
    sides: Sides | None = None
    values: Mapping[str, Any] = field(default_factory=dict)

    @property
    def content(self) -> list[Any]:
        return [self.corrupted, self.steps, self.rival, *filter(None, [self.metric, self.sides])]

    @property
    def marks(self) -> Marks:
        """The names for an edit, to which a trial's "answer" is from the prompt's last token on."""
        is_a_trial = {"needle", "after"} <= set(self.named)
        named = {name: x for name, x in self.named.items() if name != "answer" or not is_a_trial}
        return Marks(len(self.prompt.tokens), named)

    @property
    def first_change(self) -> int:
        return len(commonprefix([self.clean, self.corrupted]))

    @property
    def changed(self) -> list[int]:
        """The positions at which the two sequences differ."""
        return [at for at, token in enumerate(self.clean) if token != self.corrupted[at]]

    def positions(self, given: Any) -> list[int]:
        """The positions that a name or an index of the prompt stands for."""
        named = {"all": list(range(len(self.clean))), **self.named}
        with located(f"Pair {self.prompt.label}"):
            return token_positions(given, len(self.prompt.tokens), named)

    def by_pass(self, view: ModelView) -> list["Pair"]:
        """The pairs to run: this one, or under a user's hook one that ends with each step."""
        if len(self.steps) == 1:
            return [self]
        return [self._at_steps(steps) for steps in by_pass(view, self.steps)]

    def _at_steps(self, steps: list[int]) -> "Pair":
        end = steps[-1] + 1
        targets = [self.targets[self.steps.index(step)] for step in steps]
        clean, corrupted = self.clean[:end], self.corrupted[:end]
        return replace(self, clean=clean, corrupted=corrupted, steps=steps, targets=targets)

    def twins(self, view: ModelView, readout: Readout | None = None) -> Twins:
        """The two sequences as a replay takes them. By default they are measured by the metric."""
        return Twins(self.clean, self.corrupted, readout or self.readout(view), self.marks)

    def readout(self, view: ModelView) -> Readout:
        """The metric, by the cheapest way that gives the same number."""
        if self.metric or self.sides or view.soft_cap or view.reads_whole:
            return self.on_the_logits(view)
        return self.before_the_cap(view)

    def before_the_cap(self, view: ModelView) -> Readout:
        """The answer's logit less the rival's, or less the mean logit, before any soft-cap."""
        targets = torch.tensor(self.targets)
        if self.rival is None:
            against, bias = view.mean_unembedding, view.b_U.mean()
        else:
            against, bias = view.unembedding(torch.tensor(self.rival)), view.b_U[self.rival]
        directions = view.unembedding(targets) - against
        return along(view, self.steps, directions, view.b_U[self.targets] - bias)

    def on_the_logits(self, view: ModelView) -> Readout:
        """The metric, from the logits as the model gives them out."""
        if self.metric == "kl":
            return minus_kl(view, [self])[0]
        if callable(self.metric):
            return Readout(list(range(len(self.clean))), self._users_metric, needs_logits=True)
        measure = self._probability if self.metric == "probability" else self._difference
        return Readout(self.steps, measure, needs_logits=True)

    def _difference(self, logits: Logits) -> Float[Tensor, "batch step"]:
        if self.sides:
            against = logits[..., self.sides.rivals] if self.sides.rivals else logits
            return logits[..., self.sides.answers].mean(-1) - against.mean(-1)
        against = logits.mean(-1) if self.rival is None else logits[..., self.rival]
        return logits[:, list(range(len(self.targets))), self.targets] - against

    def _probability(self, logits: Logits) -> Float[Tensor, "batch step"]:
        assert self.sides is not None
        answers, rivals = (logits.softmax(-1)[..., tokens].sum(-1) for tokens in self.sides)
        return answers - rivals

    def _users_metric(self, logits: Float[Tensor, "batch pos vocab"]) -> Float[Tensor, "batch 1"]:
        assert callable(self.metric)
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

    def _asked_by(self, metric: Callable[..., Tensor]) -> dict[str, Any]:
        """The token ids and the values that the metric has parameters for."""
        known: dict[str, Any] = {"answer": next(iter(self.targets), None), "rival": self.rival}
        if self.sides:
            known = {"answer": self.sides.answers, "rival": self.sides.rivals or None}
        known = {name: x for name, x in known.items() if x is not None} | dict(self.values)
        parameters = inspect.signature(metric).parameters
        for name in {"answer", "rival"} & set(parameters) - set(known):
            if parameters[name].default is inspect.Parameter.empty:
                raise InputError(f"The metric takes the {name}, and the task has none: give one.")
        return {name: x for name, x in known.items() if name in parameters}

    def _bad_metric(self, logits: Tensor, what: str) -> InputError:
        return InputError(
            f"Pair {self.prompt.label}: the metric {what}. It gets one prompt's logits, of shape "
            f"{tuple(logits.shape)}, and must give a tensor with one number."
        )


def minus_kl(view: ModelView, pairs: Sequence[Pair]) -> list[Readout]:
    """For each pair, the readout of minus the KL divergence from its clean prediction to a run's.

    The clean predictions take one pass.
    """

    def measure(clean: Float[Tensor, "step vocab"], logits: Logits) -> Float[Tensor, "batch step"]:
        target = clean.to(logits, copy=True)  # which may have been made in inference mode
        return (target.exp() * (logits.log_softmax(-1) - target)).sum(-1)

    columns = sorted({step for pair in pairs for step in pair.steps})
    batch = new_batch(view, Batching(), [pair.marks for pair in pairs])
    logits = batch.feed([pair.clean for pair in pairs], columns)
    readouts = []
    for pair, row in zip(pairs, logits, strict=True):
        clean = row[[columns.index(step) for step in pair.steps]].log_softmax(-1)
        readouts.append(Readout(pair.steps, partial(measure, clean), needs_logits=True))
    return readouts


def measured_at(prompt: Prompt, rival: Prompt | None) -> tuple[list[int], int | None]:
    """The steps among the forced tokens, and the rival's token if the two answers part."""
    if rival is not None:
        shared = len(commonprefix([prompt.forced, rival.forced]))
        if prompt.answer_start <= shared < min(len(prompt.forced), len(rival.forced)):
            return [shared], rival.forced[shared]
    return prompt.forced_steps or [0], None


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
        targets=[prompt.forced[step] for step in steps if prompt.forced],
        rival=rival,
        kind=kind,
        named={},
    )
