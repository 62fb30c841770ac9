"""What `ablation_curve` and `sufficiency_curve` share: from sets of heads to a curve."""

from collections.abc import Collection, Mapping
from dataclasses import asdict
from typing import Any

from locos_tl.curves.curve import Curve
from locos_tl.curves.design import Axis, Design, own_metric
from locos_tl.data.judge import unanswered
from locos_tl.data.prompts import TrialPrompt, forcing_note, tokenise
from locos_tl.data.task import Task, TaskLike, as_task
from locos_tl.data.trial import own_seed
from locos_tl.data.trials import Trials, data_name, some_trials
from locos_tl.data.wrong_question import with_wrong_questions
from locos_tl.errors import InputError, warn
from locos_tl.model.text.reply import Limits
from locos_tl.model.text.tokenizer import Tokenizer
from locos_tl.model.view.identity import describe
from locos_tl.retrieval.causal.calibration import Calibration, calibrate, check_options
from locos_tl.retrieval.causal.rankings import held_out
from locos_tl.retrieval.causal.sweep import Conditions, Sweep, as_table
from locos_tl.retrieval.causal.task_sweep import TaskSweep
from locos_tl.runs.runner import Runner

_SUBJECTS = {"k": "the top k heads of {} ablated", "keep": "only the top heads of {} kept"}


class HeadSweep:
    """Trials are answered, under the paper's mean ablation of the query. A task is measured by its
    metric, with the heads' outputs resampled from its corrupted prompts.

    Attributes:
        seeds: One for each trial's own random draw. It follows from the trial's text, so that the
            order of the trials changes nothing.
    """

    def __init__(
        self,
        tokenizer: Tokenizer,
        given: TaskLike,
        site: str | None,
        mode: str | None,
        runner: Runner,
        seed: int,
    ) -> None:
        self._tokenizer = tokenizer
        self._runner = runner
        self._seed = seed
        self.is_task = isinstance(given, Task) or mode == "resample"
        self._asked: Task | Trials
        if self.is_task:
            runner.in_float32 = True
            self._asked = as_task(tokenizer, given, seed)
            self.site, self.mode = site or "output", mode or "resample"
            self.seeds = [f"{seed} {x.clean} {x.corrupted}" for x in self._asked.items]
        else:
            assert not isinstance(given, Task)
            self._asked = some_trials(given)
            self.site, self.mode = site or "query", mode or "mean"
            self.seeds = [own_seed(trial, seed) for trial in self._asked]
            check_options(self.site, self.mode)

    @property
    def title(self) -> str:
        return f"{self.mode.capitalize()} ablation of the {self.site}"

    def curve(
        self,
        name: str,
        conditions: Conditions,
        rankings: Mapping[str, Any],
        *,
        title: str,
        axis: Axis,
        meta: dict[str, Any],
        calibrate_on: Calibration | None,
        limits: Limits,
        at_answer: bool = False,
        levels: Mapping[str, list[TrialPrompt]] | None = None,
    ) -> Curve:
        """`name` is the sweep's in a run's folder. Its conditions' k becomes the axis."""
        tokenizer = self._tokenizer
        asked = self._asked
        meta = {**describe(tokenizer.view), "site": self.site, "mode": self.mode, **meta}
        meta["seed"] = self._seed

        if isinstance(asked, Task):
            how = self.site, self.mode, calibrate_on, self._runner, at_answer
            table, notes = TaskSweep(tokenizer, *how).run(asked, conditions, rankings.values())
            meta |= {"data": asked.data_name, "metric": "score"}
        else:
            prompts = tokenise(tokenizer, asked)
            calibrated = calibrate(tokenizer.view, self.site, self.mode, calibrate_on, self._runner)
            is_held_out = held_out(asked, rankings.values(), calibrated.prompts)
            sweep = Sweep(tokenizer, limits, calibrated.replacement, self._runner, at_answer)
            parts = [sweep.run(name, prompts, conditions)]
            for level, changed in (levels or {}).items():
                parts.append(
                    sweep.run(f"{name}_{level}", changed, {(level, 0): conditions["none", 0]})
                )
            table, notes = as_table(asked, parts, is_held_out)
            notes += forcing_note(prompts)
            meta |= {**asdict(limits), "data": data_name(asked), "metric": own_metric(asked)}
            verdicts = table.loc[table["method"] == "none", "verdict"].tolist()
            if verdicts.count("empty") > len(verdicts) / 2:
                warn(" ".join(["With no ablation:", *unanswered(verdicts)]))
        meta["notes"] = meta["notes"] + notes
        design = ablation_design(title, axis, self.is_task)
        return Curve(table.rename(columns={"k": axis.column}), meta, design)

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
        trials = self._asked
        if isinstance(trials, Task):
            raise InputError("on a task, the corrupted prompts are the control. Leave it out.")
        if control == "no_needle":
            if not all(trial.spans for trial in trials):
                raise InputError("not every trial marks a needle.")
            return tokenise(self._tokenizer, trials, needles=False)
        misasked = with_wrong_questions(trials, self._seed)
        if misasked is None:
            raise InputError("every trial needs a question, and another trial's to take instead.")
        return tokenise(self._tokenizer, misasked)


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
