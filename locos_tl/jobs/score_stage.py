"""The first stage of a run, which scores the heads, and the inputs that all stages share."""

import math
import random
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import pandas as pd
from markupsafe import Markup

from locos_tl.causal.calibration import Calibrated, calibrate
from locos_tl.data.trials import Trials
from locos_tl.errors import counted
from locos_tl.jobs.job import Findings
from locos_tl.jobs.options import RetrievalOptions
from locos_tl.jobs.presets import Preset, limits_of
from locos_tl.model import Model
from locos_tl.model.view.devices import out_of_memory
from locos_tl.rankings.comparison import compare
from locos_tl.rankings.head_scores import HeadScores
from locos_tl.rankings.ranking import DELTANET_HEAD
from locos_tl.runs.folder import Section
from locos_tl.runs.runner import Runner
from locos_tl.scoring.attribution import attribute
from locos_tl.scoring.detectors import MEANINGS, Detector
from locos_tl.scoring.score_heads import Scores, scored
from locos_tl.scoring.tracing import with_cited_needles

_HEADS_IN_THE_EXAMPLE = 10
_ONE_PROMPT = (
    "The shortest prompt that was scored. The menu gives each head's score on this prompt alone. "
    "The tables above give its mean over all trials, which can be far from that, and even have the "
    "other sign: many heads serve one kind of fact, and do nothing for another."
)


@dataclass
class StageInputs:
    """The model, the options, the trials and the scores. The scoring stage fills in the scores."""

    model: Model
    options: RetrievalOptions
    preset: Preset
    sets: dict[str, Trials]  # "fit" and "held_out", or the one that is needed
    transfer: Mapping[str, Trials]
    scores: Scores
    chosen: Sequence[str]  # the methods whose rankings are tested
    detectors: Mapping[str, Detector]
    _means: Calibrated | None = None

    @property
    def running(self) -> dict[str, Any]:
        """The keyword arguments that every experiment takes."""
        names = ("seed", "batch_size", "chunk_size", "progress")
        return {name: getattr(self.options, name) for name in names}

    def reply_limits(self, usual_tokens: int | None = None) -> dict[str, Any]:
        """The keyword arguments that limit a reply."""
        limits = limits_of(self.options, usual_tokens)
        return {"max_new_tokens": limits.max_new_tokens, "thinking_budget": limits.thinking_budget}

    @property
    def lead(self) -> HeadScores:
        """The leading ranking: LOCOS, or else the first."""
        rankings = self.rankings()
        return rankings.get("locos") or next(iter(rankings.values()))

    def rankings(self, most: int | None = None) -> dict[str, HeadScores]:
        """The rankings to test: all that the user gave, or the first `most` of a run's."""
        names = [name for name in self.chosen if name in self.scores] or list(self.scores)
        if "score" in self.preset.stages:
            names = names[:most]
        return {name: self.scores[name] for name in names}

    def sample(self, count: int | None = None) -> Trials:
        """A seeded sample of the scoring trials, for costly checks. By default `--check-trials`."""
        fit = self.sets["fit"]
        count = min(count or self.options.check_trials, len(fit))
        chosen = random.Random(self.options.seed).sample(range(len(fit)), count)
        return Trials(fit[index] for index in sorted(chosen))

    def calibrated(self) -> Calibrated:
        """The stand-ins for ablated heads. Their means are taken once, for all stages."""
        if self._means is None:
            prompts = self.sets.get("calibration") or self.sets.get("fit")
            if self.preset.calibration_sample:
                prompts = self.sample(self.preset.calibration_sample)
            runner = Runner(self.model, **self.running)
            site, mode = self.options.site, self.options.mode
            self._means = calibrate(runner, site, mode, prompts, bos=self.preset.calibration_bos)
        return self._means


def score(inputs: StageInputs) -> Findings:
    runner = Runner(inputs.model, **inputs.running)
    if inputs.options.needles == "cited":  # here, so that later stages have those needles too
        inputs.sets["fit"] = with_cited_needles(runner, inputs.sets["fit"])
    limits = replace(limits_of(inputs.options), end_at=inputs.preset.end_at)
    teacher_force = inputs.options.teacher_force
    inputs.scores = scored(
        runner, inputs.sets["fit"], dict(inputs.detectors), teacher_force, limits
    )

    files = {f"{name}.json": scores for name, scores in inputs.scores.items()}
    example = Section("One prompt", [_ONE_PROMPT, _example(inputs)], appendix=True)
    return Findings(
        files, [inputs.lead], [example, *describe_scores(inputs)], [_answer(inputs.lead)]
    )


def _answer(scores: HeadScores) -> str:
    if scores.all_tied:
        return f"{scores.method} gives every head the same score."
    top = scores.order[:_HEADS_IN_THE_EXAMPLE]
    layers = sorted(head.layer for head in top)
    answer = (
        f"The top heads by {scores.method} are {', '.join(map(str, top[:3]))}. The top {len(top)} "
        f"lie in the layers {layers[0]} to {layers[-1]}, of {len(scores.values)}."
    )
    if scores.sample:
        n_trials = counted(len(scores.sample.records), "trial")
        which = "teacher-forced" if scores.meta.get("teacher_force") else "answered correctly"
        answer = f"Of {n_trials}, {len(scores.sample.scored)} were {which} and scored. {answer}"
    stability = scores.stability(len(top))
    if math.isnan(stability):
        return answer
    return f"{answer} Two halves of the trials agree on {stability:.0%} of those heads."


def _example(inputs: StageInputs) -> str:
    """The shortest prompt that was scored."""
    steps = inputs.lead.trials["steps"]
    correct = [trial for trial, count in zip(inputs.sets["fit"], steps, strict=True) if count]
    try:
        view = attribute(
            inputs.model,
            min(correct, key=lambda trial: len(trial.prompt)),
            teacher_force=inputs.options.teacher_force,
            **inputs.reply_limits(),
        )
    except (RuntimeError, MemoryError) as error:
        if not out_of_memory(error):
            raise
        return "Out of memory on the shortest prompt."
    if inputs.lead.unit == DELTANET_HEAD:
        return Markup(view.to_html())
    return Markup(view.to_html(heads=inputs.lead.order[:_HEADS_IN_THE_EXAMPLE]))


def describe_scores(inputs: StageInputs) -> list[Section]:
    lead = inputs.lead
    items = [lead, lead.plot(), lead.plot_layers()]
    if (
        lead.unit == "head"
        and lead.meta.get("kv_heads", lead.values.shape[1]) < lead.values.shape[1]
    ):
        items.append(Section("By KV group", [lead.by_kv_group(), lead.by_kv_group().plot()]))
    if lead.sample:
        items.append(Section("Scoring trials", [lead.trials]))
    sections = [Section("Which heads", items)]
    alike = {name: x for name, x in inputs.scores.items() if x.unit != DELTANET_HEAD}
    if len(alike) > 1:
        sections.append(_other_methods(inputs, alike))
    for name, scores in inputs.scores.items():
        if name not in alike:
            sections.append(Section("DeltaNet heads", [scores, scores.plot()], appendix=True))
    return sections


def _other_methods(inputs: StageInputs, scores: dict[str, HeadScores]) -> Section:
    n_heads = inputs.model.cfg.n_heads
    by_head = Scores({name: one.by_head(n_heads) for name, one in scores.items()})
    agreement = compare(scores)
    maps = [one.plot() for one in scores.values() if one is not inputs.lead]
    meanings = [(name, MEANINGS[name]) for name in scores if name in MEANINGS]
    items = [
        pd.DataFrame(meanings, columns=["method", "scores a head by"]),
        by_head,
        by_head.plot(),
        agreement.plot(),
        Section("Every pair", [agreement]),
        Section("The map of each method", maps),
    ]
    return Section("Other methods", items, appendix=True)
