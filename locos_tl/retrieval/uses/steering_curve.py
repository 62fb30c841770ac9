"""`steering_curve`: how often a reply follows its context, by method and strength."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import pandas as pd

from locos_tl.curves.curve import Curve
from locos_tl.curves.design import Axis, Design
from locos_tl.data import matching
from locos_tl.data.groups import group_names
from locos_tl.data.prompts import TrialPrompt, tokenise
from locos_tl.data.trial import Trial, meta_of, own_seed
from locos_tl.data.trials import data_name, some_trials
from locos_tl.defaults import MAX_NEW_TOKENS, STEERING_HEADS, THINKING_BUDGET
from locos_tl.errors import InputError, checked_seed, finite_number, one_of
from locos_tl.io.files import digest
from locos_tl.io.spans import Span
from locos_tl.model.checking.self_check import checked_view
from locos_tl.model.running.cached_batch import Batching
from locos_tl.model.text.reply import Limits, Reply, ReplyEnd
from locos_tl.model.text.tokenizer import Tokenizer
from locos_tl.model.view.identity import describe
from locos_tl.model.view.model_view import ModelView
from locos_tl.model.view.protocol import Model
from locos_tl.model.view.undo import borrows_model
from locos_tl.rankings.head_scores import HeadScores
from locos_tl.retrieval.causal.controls import control_heads
from locos_tl.retrieval.causal.rankings import Rankings, counts_for, held_out, named, rank_heads
from locos_tl.retrieval.uses.steerer import (
    DEFAULT_STRENGTH,
    NEED_NO_HEADS,
    WITH_HEADS,
    Steerer,
    Steering,
)
from locos_tl.runs.runner import Cell, Runner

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
    runner = Runner(batch_size, chunk_size, progress)
    limits = Limits(max_new_tokens, thinking_budget, end_at)
    seed = checked_seed(seed)
    strengths = checked_strengths(strength)
    trials = some_trials(trials)
    _require_contexts(trials)
    rankings = named(rankings)
    view = checked_view(model)
    tokenizer = Tokenizer(view)
    prompts = tokenise(tokenizer, trials)
    counts = counts_for(view, _usual_count(view, rankings) if k is None else k)
    methods = _Methods(view, rankings, counts, controls, seed)
    points = {
        f"{name}/{count}/{x:g}": (name, count, x)
        for name, count in methods.lines
        for x in strengths
    }

    def answer(cells: list[Cell], batching: Batching) -> Iterator[dict[Cell, Any]]:
        for index in dict.fromkeys(index for index, _ in cells):
            own = [cell for cell in cells if cell[0] == index]
            wanted = {cell: methods.steering(*points[cell[1]], trials[index]) for cell in own}
            distinct = list(dict.fromkeys(wanted.values()))
            results = judged_replies(
                tokenizer, trials[index], prompts[index], distinct, limits, batching
            )
            yield {cell: results[steering] for cell, steering in wanted.items()}

    def inputs(cell: Cell) -> list[Any]:
        trial = trials[cell[0]]
        steering = methods.steering(*points[cell[1]], trial)
        return [limits, steering, _context_of(trial), meta_of(trial).get("memory")]

    results, lost = runner.map_cells("steering", view, prompts, list(points), answer, inputs=inputs)
    groups = group_names(trials)
    is_held_out = held_out(trials, rankings.values())
    rows = []
    for key, (name, count, x) in points.items():
        for index, result in results.items():
            row = {"method": name, "k": count, "strength": x, "id": prompts[index].label}
            row["answer"] = prompts[index].answers[0]
            row |= result[key] | {"group": groups[index], "held_out": is_held_out[index]}
            rows.append(row | {"run": digest(repr(inputs((index, key))))})
    meta = {
        **describe(view),
        "data": data_name(trials),
        "seed": seed,
        "reference": methods.reference,
        "controls": [name for name, _ in methods.lines if name not in rankings],
        "metric": "accuracy",
        "notes": methods.notes + lost,
    }
    return Curve(pd.DataFrame(rows).astype({"memory": float}), meta, _DESIGN)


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


class _Methods:
    """The lines of the curve, and what each does on a trial."""

    def __init__(
        self,
        view: ModelView,
        rankings: dict[str, Any],
        counts: list[int],
        controls: Sequence[str],
        seed: int,
    ) -> None:
        if taken := set(rankings) & set(_KNOWN_CONTROLS):
            raise InputError(f"A ranking cannot be named {min(taken)!r}, as a control is.")
        if 0 in counts:
            raise InputError("k must be at least 1: strength=0 gives the plain reply.")
        self._view = view
        self._seed = seed
        self._ranked, self.notes = rank_heads(view, rankings, counts)
        self.reference = "locos" if "locos" in rankings else next(iter(rankings))
        self.lines: list[Line] = [(name, count) for name in rankings for count in counts]
        for control in [controls] if isinstance(controls, str) else dict.fromkeys(controls):
            one_of("control", control, _KNOWN_CONTROLS)
            own_counts = [0] if control in NEED_NO_HEADS else counts
            if control == "all":
                own_counts = [len(view.heads)]
            self.lines += [(control, count) for count in own_counts]

    def steering(self, name: str, count: int, strength: float, trial: Trial) -> Steering:
        if strength == 0:
            return Steering()
        if name in _OTHER_METHODS:
            return Steering(name, strength, tuple(self._ranked[self.reference][:count]))
        heads = self._ranked.get(name, self._view.heads)[:count]
        if name == "random":
            draw = own_seed(trial, self._seed)
            heads = control_heads("random", [], count, self._view.heads, draw)
        return Steering(WITH_HEADS, strength, tuple(heads))


def judged_replies(
    tokenizer: Tokenizer,
    trial: Trial,
    prompt: TrialPrompt,
    conditions: list[Steering],
    limits: Limits,
    batching: Batching,
) -> dict[Steering, dict[str, Any]]:
    context = _context_of(trial)
    context_tokens = [prompt.tokens[position] for position in prompt.overlapping(*context)]
    size = batching.batch_size or max(1, tokenizer.view.cache_tokens // (2 * prompt.length))
    results = {}
    for first in range(0, len(conditions), size):
        some = conditions[first : first + size]
        replies = [prompt.reply(tokenizer, limits) for _ in some]
        Steerer(tokenizer, prompt, context, some).fill(replies, batching)
        for steering, reply in zip(some, replies, strict=True):
            results[steering] = _judged(trial, prompt, reply, context_tokens)
    return results


def _context_of(trial: Trial) -> list[Span]:
    return [trial.context_span] if trial.context_span else list(trial.spans)


def _judged(trial: Trial, prompt: TrialPrompt, reply: Reply, context: list[int]) -> dict[str, Any]:
    verdict = prompt.judge.verdict(reply)
    memory = None
    if remembered := meta_of(trial).get("memory"):
        aliases = [remembered] if isinstance(remembered, str) else remembered
        memory = float(verdict != "correct" and bool(matching.find_answers(aliases, reply.text)))
    tokens = reply.tokens[reply.start :]
    return {
        "generation": reply.text.strip(),
        "accuracy": float(verdict == "correct"),
        "memory": memory,
        "score": prompt.judge.rouge_l(reply.text),
        "repeated": repeated_share(tokens),
        "pasted": pasted_share(tokens, context),
        "tokens": len(tokens),
        "verdict": verdict,
    }


def _runs(tokens: Sequence[int], length: int) -> list[tuple[int, ...]]:
    return [tuple(tokens[at : at + length]) for at in range(len(tokens) - length + 1)]


def repeated_share(tokens: Sequence[int]) -> float:
    """Of a reply's runs of four tokens, the share that it has said before."""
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
