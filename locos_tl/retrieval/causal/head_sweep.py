"""What `ablation_curve` and `sufficiency_curve` share: from sets of heads to a curve."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import asdict, replace
from typing import Any

from locos_tl.curves.builder import CurveBuilder, Measured, Point
from locos_tl.curves.curve import Curve, rows_of
from locos_tl.curves.design import Axis, Design, own_metric
from locos_tl.data.judge import unanswered
from locos_tl.data.prompts import TrialPrompt, forcing_note, tokenise
from locos_tl.data.task import Task, TaskLike, as_task
from locos_tl.data.trial import own_seed
from locos_tl.data.trials import Trials, some_trials
from locos_tl.data.wrong_question import with_wrong_questions
from locos_tl.errors import InputError, warn
from locos_tl.heads import Head
from locos_tl.model.text.reply import Limits
from locos_tl.retrieval.causal.calibration import Calibration, calibrate, check_options
from locos_tl.retrieval.causal.rankings import held_out, held_out_pairs, leading
from locos_tl.retrieval.causal.sweep import AblatedReplies
from locos_tl.retrieval.causal.task_sweep import AblatedMetric
from locos_tl.runs.runner import Runner

_SUBJECTS = {"k": "the top k heads of {} ablated", "keep": "only the top heads of {} kept"}

Conditions = dict[Point, list[tuple[Head, ...]]]  # from (method, k) to each trial's ablated heads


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
        settings |= {"site": self.site, "mode": self.mode, "reference": leading(rankings)}

        if isinstance(data, Task):
            metric = AblatedMetric(runner.tokenizer, data, self.mode, self._calibrate_on, at_answer)
            builder = CurveBuilder(runner, design, data, held_out_pairs(data, rankings.values()))
            builder.add(name, metric, conditions, _head_names)
            return builder.curve(**settings)

        prompts = tokenise(runner.tokenizer, data)
        means = calibrate(runner, self.site, self.mode, self._calibrate_on)
        replies = AblatedReplies(
            runner.tokenizer, prompts, self._limits, means.replacement, at_answer
        )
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
