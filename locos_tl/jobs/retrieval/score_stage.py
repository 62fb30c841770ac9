"""Scoring, and the report's sections on any scores."""

import math
from dataclasses import replace

import pandas as pd
from markupsafe import Markup

from locos_tl.errors import counted
from locos_tl.jobs.job import Findings
from locos_tl.jobs.retrieval.presets import limits_of
from locos_tl.jobs.retrieval.stage import StageInputs
from locos_tl.model.view.memory import out_of_memory
from locos_tl.rankings.comparison import compare
from locos_tl.rankings.head_scores import HeadScores
from locos_tl.rankings.sample import DELTANET_HEAD
from locos_tl.retrieval.scoring.attribution import attribute
from locos_tl.retrieval.scoring.by_method import Scores
from locos_tl.retrieval.scoring.cited_needles import with_cited_needles
from locos_tl.retrieval.scoring.detectors import MEANINGS
from locos_tl.retrieval.scoring.score_heads import scored
from locos_tl.runs.report import Section
from locos_tl.runs.runner import Runner

_HEADS_IN_THE_EXAMPLE = 10
_ONE_PROMPT = (
    "The shortest prompt that was scored. The menu gives each head's score on this prompt alone. "
    "The tables above give its mean over all trials, which can be far from that, and even have the "
    "other sign: many heads serve one kind of fact, and do nothing for another."
)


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
