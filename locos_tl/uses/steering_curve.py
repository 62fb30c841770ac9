"""`steering_curve`: how often a reply follows its context, by method and strength."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import product
from typing import Any, NamedTuple

from locos_tl.causal.rankings import (
    Rankings,
    control_heads,
    counts_for,
    held_out,
    leading,
    named,
    rank_heads,
)
from locos_tl.curves.builder import CurveBuilder, Measured, Point, Run, by_trial
from locos_tl.curves.curve import Curve
from locos_tl.curves.design import Axis, Design
from locos_tl.data import matching
from locos_tl.data.prompts import TrialPrompt, tokenise
from locos_tl.data.trial import Trial, meta_of, own_seed
from locos_tl.data.trials import some_trials
from locos_tl.defaults import MAX_NEW_TOKENS, STEERING_HEADS, THINKING_BUDGET
from locos_tl.errors import InputError, as_list, finite_number, one_of
from locos_tl.io.text import Span
from locos_tl.model import Model
from locos_tl.model.running.batch import Batching
from locos_tl.model.text.reply import Limits, Reply, ReplyEnd
from locos_tl.model.text.tokenizer import Tokenizer
from locos_tl.model.view.model_view import ModelView
from locos_tl.model.view.undo import borrows_model
from locos_tl.rankings.head_scores import HeadScores
from locos_tl.runs.runner import Runner
from locos_tl.uses.steering import DEFAULT_STRENGTH, NEED_NO_HEADS, WITH_HEADS, Steerer, Steering

STRENGTHS = (0.0, 0.5, 1.0, 2.0)
CONTROLS = ("random", "all", "adacad", "cad", "decore")
_OTHER_METHODS = tuple(name for name in DEFAULT_STRENGTH if name != WITH_HEADS)
_KNOWN_CONTROLS = ("random", "all", *_OTHER_METHODS)
_LONGEST_COPY = 8  # tokens in a row from the context that do not count as pasted

_DESIGN = Design(
    "Steering toward the context",
    Axis("strength", "strength", untouched=0),
    metrics=("accuracy", "memory", "score", "repeated", "pasted"),
    printed=("accuracy", "memory"),
    rival="none",
    means=("tokens",),
    lines_by=("k",),
)

Line = tuple[str, int]  # a method's name, and its number of heads


@borrows_model
def steering_curve(
    model: Model,
    trials: Iterable[Trial],
    rankings: Rankings,
    *,
    k: int | Sequence[int] | None = None,
    strength: float | Sequence[float] = STRENGTHS,
    controls: Sequence[str] = CONTROLS,
    max_new_tokens: int = MAX_NEW_TOKENS,
    thinking_budget: int = THINKING_BUDGET,
    end_at: ReplyEnd = "line",
    seed: int = 0,
    batch_size: int | None = None,
    chunk_size: int | None = None,
    progress: bool = True,
) -> Curve:
    """Have each ranking's top k heads attend more to the context, and judge the greedy replies.

    Args:
        trials: Each needs a `context`, or else its needle is taken for one. `meta["memory"]` lists
            what a model would answer without it.
        k: By default 40, or as many as there are.
        controls: The same with "random" heads and with "all"; and other methods of `generate`, with
            the heads of the ranking named locos or else of the first.
        batch_size: Conditions of one trial at a time.

    The other options are those of `generate` and `ablation_curve`.

    `accuracy` is the share of replies that give the context's answer, and `memory` of those that
    give the remembered one instead. `repeated` is the share of a reply's runs of four tokens that
    it has said before, and `pasted` of its tokens in runs of more than eight from the context.
    """
    limits = Limits(max_new_tokens, thinking_budget, end_at)
    strengths = checked_strengths(strength)
    trials = some_trials(trials)
    _require_contexts(trials)
    rankings = named(rankings)
    runner = Runner(model, seed, batch_size, chunk_size, progress)
    replies = SteeredReplies(runner.tokenizer, tokenise(runner.tokenizer, trials), limits)
    counts = counts_for(runner.view, _usual_count(runner.view, rankings) if k is None else k)
    methods = _Lines(runner, rankings, counts, controls)

    conditions: dict[Point, list[Steering]] = {}
    for (name, count), x in product(methods.lines, strengths):
        conditions[name, count, x] = [methods.steering(name, count, x, trial) for trial in trials]
    builder = CurveBuilder(runner, _DESIGN, trials, held_out(trials, rankings.values()))
    builder.add("steering", replies, conditions)
    curve = builder.curve(leading(rankings), [x for x, _ in methods.lines if x not in rankings])
    curve.trials = curve.trials.astype({"memory": float})  # NaN where a trial has none
    return curve


def checked_strengths(strength: float | Sequence[float]) -> list[float]:
    listed = list(strength) if isinstance(strength, Iterable) else [strength]
    if not listed:
        raise InputError("strength is empty: give some, such as [0, 1, 2].")
    return sorted({finite_number("strength", x) for x in listed})


def _usual_count(view: ModelView, rankings: dict[str, Any]) -> int:
    listed = [
        len(view.checked_heads(x)) for x in rankings.values() if not isinstance(x, HeadScores)
    ]
    return min(STEERING_HEADS, len(view.heads), *listed)


def _require_contexts(trials: Sequence[Trial]) -> None:
    for index, trial in enumerate(trials):
        if not (trial.context_span or trial.spans):
            raise InputError(
                f"Trial {trial.id or index} has no context to steer toward: give it context=, the "
                "part of its prompt that is evidence."
            )


class _Lines:
    """The lines of the curve, and what each does on a trial."""

    def __init__(
        self, runner: Runner, rankings: dict[str, Any], counts: list[int], controls: Sequence[str]
    ) -> None:
        if taken := set(rankings) & set(_KNOWN_CONTROLS):
            raise InputError(f"A ranking cannot be named {min(taken)!r}, as a control is.")
        if 0 in counts:
            raise InputError("k must be at least 1: strength=0 gives the plain reply.")
        self._view = runner.view
        self._seed = runner.seed
        self._ranked = rank_heads(runner, rankings, counts)
        self.lines: list[Line] = [(name, count) for name in rankings for count in counts]
        for control in [controls] if isinstance(controls, str) else dict.fromkeys(controls):
            one_of("control", control, _KNOWN_CONTROLS)
            own_counts = [0] if control in NEED_NO_HEADS else counts
            if control == "all":
                own_counts = [len(self._view.heads)]
            self.lines += [(control, count) for count in own_counts]

    def steering(self, name: str, count: int, strength: float, trial: Trial) -> Steering:
        if strength == 0:
            return Steering()
        if name in _OTHER_METHODS:
            return Steering(name, strength, tuple(self._ranked[leading(self._ranked)][:count]))
        heads = self._ranked.get(name, self._view.heads)[:count]
        if name == "random":
            draw = own_seed(trial, self._seed)
            heads = control_heads("random", [], count, self._view.heads, draw)
        return Steering(WITH_HEADS, strength, tuple(heads))


class SteeredReplies(NamedTuple):
    """The experiment of steering replies. A condition is a `Steering`."""

    tokenizer: Tokenizer
    prompts: Sequence[TrialPrompt]
    limits: Limits

    def inputs(self, index: int, steering: Steering) -> list[Any]:
        trial = self.prompts[index].trial
        return [self.limits, steering, _context_of(trial), meta_of(trial).get("memory")]

    def measure(self, runs: list[Run], batching: Batching) -> Iterator[dict[Run, Measured]]:
        for index, steerings in by_trial(runs).items():
            prompt = self.prompts[index]
            context = _context_of(prompt.trial)
            context_tokens = [prompt.tokens[position] for position in prompt.overlapping(*context)]
            fit = self.tokenizer.view.cache_tokens // (2 * prompt.length)
            size = batching.batch_size or max(1, fit)
            for first in range(0, len(steerings), size):
                some = steerings[first : first + size]
                replies = [prompt.reply(self.tokenizer, self.limits) for _ in some]
                Steerer(self.tokenizer, prompt, context, some).fill(replies, batching)
                judged = [_judged(prompt, reply, context_tokens) for reply in replies]
                yield dict(zip([(index, x) for x in some], judged, strict=True))


def _context_of(trial: Trial) -> list[Span]:
    return [trial.context_span] if trial.context_span else list(trial.spans)


def _judged(prompt: TrialPrompt, reply: Reply, context: list[int]) -> Measured:
    memory = None
    if remembered := meta_of(prompt.trial).get("memory"):
        is_recalled = bool(matching.find_answers(as_list(remembered), reply.text))
        memory = float(is_recalled and not prompt.judge.find(reply.text))
    tokens = reply.tokens[reply.start :]
    return prompt.judge.marks(
        reply,
        memory=memory,
        repeated=repeated_share(tokens),
        pasted=pasted_share(tokens, context),
        tokens=len(tokens),
    )


def _runs(tokens: Sequence[int], length: int) -> list[tuple[int, ...]]:
    return [tuple(tokens[at : at + length]) for at in range(len(tokens) - length + 1)]


def repeated_share(tokens: Sequence[int]) -> float:
    """The share of a reply's runs of four tokens that it has said before."""
    runs = _runs(tokens, 4)
    return 1 - len(set(runs)) / len(runs) if runs else 0.0


def pasted_share(tokens: Sequence[int], context: Sequence[int]) -> float:
    """The share of a reply's tokens that lie in a run of more than eight from the context."""
    length = _LONGEST_COPY + 1
    copies = set(_runs(context, length))
    pasted = set()
    for start, run in enumerate(_runs(tokens, length)):
        if run in copies:
            pasted |= set(range(start, start + length))
    return len(pasted) / len(tokens) if tokens else 0.0
