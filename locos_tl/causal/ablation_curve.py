"""Ablation curves. `ablation_curve` asks whether the top heads are needed, by ablating them.
`sufficiency_curve` asks whether they are enough, by ablating all others.
"""

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import asdict, replace
from itertools import product
from typing import Any, cast

from locos_tl.causal.calibration import Calibration, calibrate, check_options, mlp_stand_ins
from locos_tl.causal.rankings import (
    CONTROLS,
    HEAD_CONTROLS,
    Rankings,
    control_heads,
    counts_for,
    held_out,
    held_out_pairs,
    leading,
    named,
    rank_heads,
    unmatched_note,
)
from locos_tl.causal.sweep import AblatedMetric, AblatedReplies
from locos_tl.curves.builder import CurveBuilder, Measured, Point
from locos_tl.curves.curve import Curve, rows_of
from locos_tl.curves.design import Axis, Design, own_metric
from locos_tl.data.corruption import with_wrong_questions
from locos_tl.data.prompts import TrialPrompt, forcing_note, tokenise
from locos_tl.data.task import Task, TaskLike, as_task
from locos_tl.data.trial import own_seed, unanswered
from locos_tl.data.trials import Trials, require_needles, some_trials
from locos_tl.defaults import MAX_NEW_TOKENS, THINKING_BUDGET
from locos_tl.errors import InputError, one_of, warn, whole_number
from locos_tl.heads import MLP, Head
from locos_tl.model import Model
from locos_tl.model.intervening.head_edits import Replacement
from locos_tl.model.text.reply import Limits, ReplyEnd
from locos_tl.model.view.undo import borrows_model
from locos_tl.runs.runner import Runner

_SUBJECTS = {"k": "the top k heads of {} ablated", "keep": "only the top heads of {} kept"}

Conditions = dict[Point, list[tuple[Head, ...]]]  # from (method, k) to each trial's ablated heads

_MAX_DRAWS = 100


class HeadSweep:
    """The trials or the task of a curve over sets of heads, and how those heads are ablated.

    By default, trials are answered under the paper's mean ablation of the query. A task is measured
    by its metric, with the heads' outputs resampled from its corrupted prompts.

    Attributes:
        seeds: One for each trial's own random draw. It follows from the trial's text, so that the
            order of the trials changes nothing.
    """

    def __init__(
        self,
        runner: Runner,
        given: TaskLike,
        site: str | None,
        mode: str | None,
        calibrate_on: Calibration | None,
        limits: Limits,
    ) -> None:
        self._runner = runner
        self._calibrate_on = calibrate_on
        self._limits = limits
        self._data: Task | Trials
        if mode == "knock_out" and isinstance(given, Task):
            raise InputError("mode='knock_out' is for trials. On a task, use locos_tl.knock_out.")
        if isinstance(given, Task) or mode == "resample":
            runner.in_float32 = True
            self._data = as_task(runner.tokenizer, given, runner.seed)
            self.site, self.mode = site or "output", mode or "resample"
            self.seeds = [f"{runner.seed} {x.clean} {x.corrupted}" for x in self._data.items]
            if self.site != "output":
                raise InputError(f"On a task it is a head's output that is ablated, not {site!r}.")
        else:
            self._data = some_trials(given)
            self.site, self.mode = site or "query", mode or "mean"
            self.seeds = [own_seed(trial, runner.seed) for trial in self._data]
            check_options(self.site, self.mode)
        self.is_task = isinstance(self._data, Task)
        self.title = f"{self.mode.capitalize()} ablation of the {self.site}"
        if self.mode == "knock_out":
            require_needles(cast(Trials, self._data))
            self.title = "Knock-out of the needle"

    def in_every_trial(self, heads: Iterable[Head]) -> list[tuple[Head, ...]]:
        return [tuple(heads)] * len(self.seeds)

    def curve(
        self,
        name: str,
        design: Design,
        conditions: Conditions,
        rankings: Mapping[str, Any],
        *,
        at_answer: bool = False,
        levels: Mapping[str, list[TrialPrompt]] | None = None,
        **settings: Any,
    ) -> Curve:
        """Measure the untouched model, the `conditions`, and the untouched model on `levels`."""
        runner = self._runner
        data = self._data
        untouched = self.in_every_trial([])
        conditions = {("none", 0): untouched} | conditions
        site = "attention" if self.mode == "knock_out" else self.site
        settings |= {"site": site, "mode": self.mode, "reference": leading(rankings)}

        if isinstance(data, Task):
            metric = AblatedMetric(runner.tokenizer, data, self.mode, self._calibrate_on, at_answer)
            builder = CurveBuilder(runner, design, data, held_out_pairs(data, rankings.values()))
            builder.add(name, metric, conditions, _head_names)
            return builder.curve(**settings)

        prompts = tokenise(runner.tokenizer, data)
        means = calibrate(runner, self.site, self.mode, self._calibrate_on)
        ablating = means.replacement
        ablated = {part for own in conditions.values() for parts in own for part in parts}
        if mlps := sorted(part.layer for part in ablated if isinstance(part, MLP)):
            if not isinstance(ablating, Replacement):
                raise InputError(f"MLP{mlps[0]} has no attention to knock out: leave it out.")
            stand_ins = mlp_stand_ins(runner, mlps, self.mode, self._calibrate_on)
            ablating = replace(ablating, mlps=stand_ins)
        replies = AblatedReplies(runner.tokenizer, prompts, self._limits, ablating, at_answer)
        builder = CurveBuilder(
            runner, design, data, held_out(data, rankings.values(), means.prompts)
        )
        builder.add(name, replies, conditions, _head_names)
        for level, changed in (levels or {}).items():
            on_changed = replace(replies, prompts=changed)
            builder.add(f"{name}_{level}", on_changed, {(level, 0): untouched}, _head_names)
        runner.notes += forcing_note(prompts)
        curve = builder.curve(**settings, **asdict(self._limits), metric=own_metric(data))

        verdicts = rows_of(curve.trials, "none")["verdict"].tolist()
        if verdicts.count("empty") > len(verdicts) / 2:
            warn(" ".join(["With no ablation:", *unanswered(verdicts)]))
        return curve

    def levels(
        self, controls: Collection[str], required: Collection[str]
    ) -> dict[str, list[TrialPrompt]]:
        """The prompts of the controls that change the prompt, as far as the trials allow them."""
        levels = {}
        for name in ("no_needle", "wrong_question"):
            try:
                if name in controls:
                    levels[name] = self._changed_prompts(name)
            except InputError as error:
                if name in required:
                    raise InputError(f"There can be no control {name}: {error}") from None
        return levels

    def _changed_prompts(self, control: str) -> list[TrialPrompt]:
        trials = self._data
        if isinstance(trials, Task):
            raise InputError("on a task, the corrupted prompts are the control. Leave it out.")
        if control == "no_needle":
            if not all(trial.spans for trial in trials):
                raise InputError("not every trial marks a needle.")
            return tokenise(self._runner.tokenizer, trials, needles=False)
        misasked = with_wrong_questions(trials, self._runner.seed)
        if misasked is None:
            raise InputError("every trial needs a question, and another trial's to take instead.")
        return tokenise(self._runner.tokenizer, misasked)


def ablation_design(title: str, axis: Axis, of_a_task: bool = False) -> Design:
    metrics = ("score", "share") if of_a_task else ("score", "accuracy", "logprob")
    settings = ("site", "mode")
    return Design(
        title,
        axis,
        metrics,
        metrics[:2],
        "random",
        settings=settings,
        of_a_task=of_a_task,
        subject=_SUBJECTS[axis.column],
    )


def _head_names(heads: Sequence[Head]) -> Measured:
    return {"heads": " ".join(map(str, heads))}


@borrows_model
def ablation_curve(
    model: Model,
    trials: TaskLike,
    rankings: Rankings,
    *,
    k: Sequence[int] | None = None,
    calibrate_on: Calibration | None = None,
    site: str | None = None,
    mode: str | None = None,
    controls: Sequence[str] | None = None,
    random_draws: int | None = None,
    max_new_tokens: int = MAX_NEW_TOKENS,
    thinking_budget: int = THINKING_BUDGET,
    end_at: ReplyEnd = "line",
    seed: int = 0,
    batch_size: int | None = None,
    chunk_size: int | None = None,
    progress: bool = True,
) -> Curve:
    """Ablate each ranking's top k heads, and measure held-out trials' replies or a task's metric.

    On a task, a head's output is replaced by that of the corrupted prompt. With `mode="mean"` it is
    its mean at that position, over the prompts of `calibrate_on` that have as many tokens; by
    default, the task's corrupted ones. `score` is then the metric, and `share` that of the gap.

    Args:
        rankings: From name to `HeadScores`, or to a list with the best first. A list may hold
            MLPs, such as "MLP3", whose output is then ablated.
        k: The numbers of heads to ablate; 0, 5, 10 and 20 by default.
        controls: Of "random", "layer_matched" and "bottom", which ablate other heads; the last two
            refer to the ranking named locos, or else to the first. Also "no_needle", and
            "wrong_question", which asks another trial's question of the same context. By default,
            all that the trials allow; a task has neither of the last two.
        random_draws: Draw the random heads this many times for all trials, as the paper does, and
            show each draw. By default every trial has a draw of its own.
        seed: For the random controls and the bootstrap.

    `site`, `mode` and `calibrate_on` are those of `ablate`; the rest those of `score_heads`. On
    trials, `mode="knock_out"` only keeps the heads from attending to the needle.
    """
    limits = Limits(max_new_tokens, thinking_budget, end_at)
    asked_for = [] if controls is None else _checked_controls(controls)
    controls = list(CONTROLS if controls is None else asked_for)
    rankings = named(rankings)
    runner = Runner(model, seed, batch_size, chunk_size, progress)
    view = runner.view
    sweep = HeadSweep(runner, trials, site, mode, calibrate_on, limits)
    counts = counts_for(view, k)
    ranked = rank_heads(runner, rankings, counts, with_mlps=True)

    reference = leading(ranked)
    if "bottom" in controls and len(ranked[reference]) < len(view.heads):
        controls.remove("bottom")
        runner.notes.append(f"No bottom control: {reference} does not rank every head.")
    if relative := [name for name in controls if name in ("layer_matched", "bottom")]:
        runner.notes.append(f"Reference for {' and '.join(relative)}: the {reference} ranking.")
    if "layer_matched" in controls:
        runner.notes += unmatched_note(ranked[reference], counts, view.n_heads)

    conditions: Conditions = {}
    for (name, heads), count in product(ranked.items(), counts):
        conditions[name, count] = sweep.in_every_trial(heads[:count])
    draws = _draws(controls, sweep.seeds, runner.seed, random_draws)
    for (name, (control, seeds)), count in product(draws.items(), counts):
        drawn = [control_heads(control, ranked[reference], count, view.heads, x) for x in seeds]
        conditions[name, count] = [tuple(heads) for heads in drawn]

    design = ablation_design(sweep.title, Axis("k", "heads ablated (k)"), sweep.is_task)
    levels = sweep.levels(controls, asked_for)
    return sweep.curve(
        "ablation", design, conditions, rankings, levels=levels, k=counts, controls=list(draws)
    )


def _checked_controls(controls: Sequence[str]) -> list[str]:
    listed = [controls] if isinstance(controls, str) else list(dict.fromkeys(controls))
    for control in listed:
        one_of("control", control, CONTROLS)
    return listed


def _draws(
    controls: list[str], own_seeds: list[str], seed: int, random_draws: int | None
) -> dict[str, tuple[str, list[str]]]:
    """From a curve's name to its kind of control, and the seed of each trial's draw."""
    draws = {}
    for control in controls:
        if control == "random" and random_draws is not None:
            for draw in range(1, whole_number("random_draws", random_draws, 1, _MAX_DRAWS) + 1):
                draws[f"random_{draw}"] = (control, [f"{seed} draw {draw}"] * len(own_seeds))
        elif control in HEAD_CONTROLS:
            draws[control] = (control, own_seeds)
    return draws


@borrows_model
def sufficiency_curve(
    model: Model,
    trials: TaskLike,
    rankings: Rankings,
    *,
    keep: Sequence[int] | None = None,
    calibrate_on: Calibration | None = None,
    positions: str | None = None,
    from_layer: int = 0,
    site: str | None = None,
    mode: str | None = None,
    max_new_tokens: int = MAX_NEW_TOKENS,
    thinking_budget: int = THINKING_BUDGET,
    seed: int = 0,
    batch_size: int | None = None,
    chunk_size: int | None = None,
    progress: bool = True,
) -> Curve:
    """Keep each ranking's top heads, or as many random ones, and ablate the rest.

    A model cannot read at all without its early heads, so the ablation has a scope.

    Args:
        keep: The numbers of heads to keep, of those in that scope; 0, 5, 10 and 20 by default.
        positions: Ablate from the prompt's last token on ("answer"), or at "all" positions. The
            first is the default for trials, and the second for a task.
        from_layer: Leave the layers below this one as they are.

    The other options are those of `ablation_curve`.
    """
    limits = Limits(max_new_tokens, thinking_budget)
    rankings = named(rankings)
    runner = Runner(model, seed, batch_size, chunk_size, progress)
    view = runner.view
    sweep = HeadSweep(runner, trials, site, mode, calibrate_on, limits)
    positions = positions or ("all" if sweep.is_task else "answer")
    one_of("positions", positions, ("answer", "all"))
    from_layer = whole_number("from_layer", from_layer, maximum=view.attention_layers[-1])
    scope = [head for head in view.heads if head.layer >= from_layer]
    counts = counts_for(view, keep, "keep")
    ranked = rank_heads(runner, rankings, counts)

    def all_but(kept: Sequence[Head]) -> tuple[Head, ...]:
        return tuple(sorted(set(scope) - set(kept)))

    conditions: Conditions = {}
    for name, heads in ranked.items():
        in_scope = [head for head in heads if head.layer >= from_layer]
        if len(in_scope) < counts[-1]:
            raise InputError(
                f"keep={counts[-1]} is more than the {len(in_scope)} heads of {name!r} from layer "
                f"{from_layer} on: lower it."
            )
        for count in counts:
            conditions[name, count] = sweep.in_every_trial(all_but(in_scope[:count]))
    for count in counts:
        drawn = [control_heads("random", [], count, scope, own) for own in sweep.seeds]
        conditions["random", count] = [all_but(heads) for heads in drawn]

    where = "the answer" if positions == "answer" else "every position"
    layers = f" from layer {from_layer} on" if from_layer else ""
    title = f"{sweep.title} of the other heads{layers}, at {where}"
    return sweep.curve(
        "sufficiency",
        ablation_design(title, Axis("keep", "heads kept (keep)"), sweep.is_task),
        conditions,
        rankings,
        at_answer=positions == "answer",
        controls=["random"],
        k=counts,
        positions=positions,
        from_layer=from_layer,
    )
