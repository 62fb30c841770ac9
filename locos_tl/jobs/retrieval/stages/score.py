"""Scoring, and the report's sections on any scores."""

import math
from dataclasses import asdict, dataclass, replace
from functools import cached_property, partial
from hashlib import sha256
from pathlib import Path
from typing import Any

import pandas as pd
from markupsafe import Markup

from locos_tl.errors import counted, one_of
from locos_tl.jobs.retrieval.presets import Preset
from locos_tl.jobs.retrieval.stage import Findings, Stage, StageInputs
from locos_tl.model.checking.self_check import checked_view
from locos_tl.model.text.tokenizer import Tokenizer
from locos_tl.model.view.memory import out_of_memory
from locos_tl.model.view.model_view import ModelView
from locos_tl.rankings.comparison import compare
from locos_tl.rankings.head_scores import HeadScores
from locos_tl.rankings.ranking import all_tied, ranking_of, unit_of
from locos_tl.rankings.sample import DELTANET_HEAD
from locos_tl.retrieval.scoring.attribution import attribute
from locos_tl.retrieval.scoring.by_method import Scores
from locos_tl.retrieval.scoring.cited_needles import NEEDLES, with_cited_needles
from locos_tl.retrieval.scoring.detectors import MEANINGS, Detector
from locos_tl.retrieval.scoring.lens import TunedLens, require_lens_fit
from locos_tl.retrieval.scoring.methods import resolve
from locos_tl.retrieval.scoring.score_heads import score_heads
from locos_tl.runs.report import Section
from locos_tl.runs.runner import Runner

_HEADS_IN_THE_EXAMPLE = 10
_ONE_PROMPT = (
    "The shortest prompt that was scored. The menu gives each head's score on this prompt alone. "
    "The tables above give its mean over all trials, which can be far from that, and even have the "
    "other sign: many heads serve one kind of fact, and do nothing for another."
)


@dataclass(frozen=True)
class ScoreConfig:
    methods: list[str] | None = None
    teacher_force: bool = False
    lens: Path | None = None
    needles: str = "marked"

    def __post_init__(self) -> None:
        one_of("needles", self.needles, NEEDLES)

    @cached_property
    def loaded_lens(self) -> TunedLens | None:
        return TunedLens.load(self.lens) if self.lens else None

    def detectors(self, preset: Preset) -> dict[str, Detector]:
        usual = [x for x in preset.methods if not (self.teacher_force and x == "contrastive")]
        chosen = resolve(usual if self.methods is None else self.methods, self.teacher_force)
        chosen |= {name: variant for name, variant in preset.variants.items() if name in chosen}
        if self.loaded_lens:
            chosen[self.loaded_lens.__name__] = Detector(
                partial(preset.lens_score, self.loaded_lens)
            )
        return chosen

    def recorded(self) -> dict[str, Any]:
        lens = self.loaded_lens
        content = sha256(lens.weights.numpy().tobytes()).hexdigest()[:12] if lens else None
        return asdict(self) | {"lens": content}

    def check_against(self, view: ModelView) -> None:
        if self.loaded_lens:
            require_lens_fit(view, self.loaded_lens)


def _score(inputs: StageInputs, config: ScoreConfig) -> Findings:
    limits = inputs.asking.limits()
    notes: list[str] = []
    fit = inputs.sets["fit"]
    if config.needles == "cited":  # here, so that later stages have those needles too
        tokenizer = Tokenizer(checked_view(inputs.model))
        fit, notes = with_cited_needles(tokenizer, fit, Runner(**inputs.batch_options))
    by_method = score_heads(
        inputs.model,
        fit,
        methods=config.detectors(inputs.preset),
        teacher_force=config.teacher_force,
        max_new_tokens=limits.max_new_tokens,
        thinking_budget=limits.thinking_budget,
        end_at=inputs.preset.end_at,
        seed=inputs.asking.seed,
        **inputs.batch_options,
    )
    for scores in by_method.values():
        scores.meta["notes"] = notes + scores.meta["notes"]
    handed_on: dict[str, Any] = {"scores": by_method, "sets": {**inputs.sets, "fit": fit}}
    inputs = replace(inputs, **handed_on)
    files = {f"{name}.json": scores for name, scores in inputs.scores.items()}
    example = Section("One prompt", [_ONE_PROMPT, _example(inputs, config)], appendix=True)
    sections = [example, *describe_scores(inputs)]
    return Findings(files, [inputs.lead], sections, [_answer(inputs.lead)], handed_on)


def _answer(scores: HeadScores) -> str:
    if all_tied(scores):
        return f"{scores.method} gives every head the same score."
    top = ranking_of(scores)[:_HEADS_IN_THE_EXAMPLE]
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


def _example(inputs: StageInputs, config: ScoreConfig) -> str:
    """The shortest prompt that was scored."""
    steps = inputs.lead.trials["steps"]
    scored = [trial for trial, count in zip(inputs.sets["fit"], steps, strict=True) if count]
    limits = inputs.asking.limits()
    try:
        view = attribute(
            inputs.model,
            min(scored, key=lambda trial: len(trial.prompt)),
            teacher_force=config.teacher_force,
            max_new_tokens=limits.max_new_tokens,
            thinking_budget=limits.thinking_budget,
        )
    except (RuntimeError, MemoryError) as error:
        if not out_of_memory(error):
            raise
        return "Out of memory on the shortest prompt."
    if unit_of(inputs.lead) == DELTANET_HEAD:
        return Markup(view.to_html())
    return Markup(view.to_html(heads=ranking_of(inputs.lead)[:_HEADS_IN_THE_EXAMPLE]))


def describe_scores(inputs: StageInputs) -> list[Section]:
    lead = inputs.lead
    items = [lead, lead.plot(), lead.plot_layers()]
    if (
        unit_of(lead) == "head"
        and lead.meta.get("kv_heads", lead.values.shape[1]) < lead.values.shape[1]
    ):
        items.append(Section("By KV group", [lead.by_kv_group(), lead.by_kv_group().plot()]))
    if lead.sample:
        items.append(Section("Scoring trials", [lead.trials]))
    sections = [Section("Which heads", items)]
    alike = {name: x for name, x in inputs.scores.items() if unit_of(x) != DELTANET_HEAD}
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


STAGE = Stage("score", "Which heads", _score, ScoreConfig, ("trials",))
