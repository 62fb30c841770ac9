"""Scoring, and the report's sections on any scores."""

import math
from dataclasses import asdict, dataclass
from functools import cached_property, partial
from hashlib import sha256
from pathlib import Path
from typing import Any

import pandas as pd
from markupsafe import Markup

from locos_tl.errors import one_of
from locos_tl.model.check import connect
from locos_tl.model.memory import out_of_memory
from locos_tl.model.network import Network
from locos_tl.model.text import Codec
from locos_tl.retrieval.job.presets import Preset
from locos_tl.retrieval.job.stage import Findings, Materials, Stage
from locos_tl.retrieval.score.attribution import attribute
from locos_tl.retrieval.score.cited_needles import NEEDLES, with_cited_needles
from locos_tl.retrieval.score.detectors import MEANINGS, Detector
from locos_tl.retrieval.score.lens import TunedLens, require_lens_fit
from locos_tl.retrieval.score.methods import resolve
from locos_tl.retrieval.score.scores import Scores
from locos_tl.retrieval.score.scoring import score_heads
from locos_tl.runs.report import Section
from locos_tl.runs.runner import Runner
from locos_tl.scores.comparison import compare
from locos_tl.scores.head_scores import HeadScores
from locos_tl.scores.ranking import all_tied, ranking_of, unit_of
from locos_tl.scores.sample import DELTANET_HEAD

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
            chosen[self.loaded_lens.__name__] = partial(preset.lens_score, self.loaded_lens)
        return chosen

    def recorded(self) -> dict[str, Any]:
        lens = self.loaded_lens
        content = sha256(lens.weights.numpy().tobytes()).hexdigest()[:12] if lens else None
        return asdict(self) | {"lens": content}

    def check_against(self, net: Network) -> None:
        if self.loaded_lens:
            require_lens_fit(net, self.loaded_lens)


def _score(materials: Materials, config: ScoreConfig) -> Findings:
    limits = materials.asking.limits()
    notes: list[str] = []
    if config.needles == "cited":  # here, so that later stages have those needles too
        codec = Codec(connect(materials.model))
        fit, notes = with_cited_needles(codec, materials.sets["fit"], Runner(**materials.pace))
        materials.sets = {**materials.sets, "fit": fit}
    materials.scores = score_heads(
        materials.model,
        materials.sets["fit"],
        methods=config.detectors(materials.preset),
        teacher_force=config.teacher_force,
        max_new_tokens=limits.max_new_tokens,
        thinking_budget=limits.thinking_budget,
        end_at=materials.preset.end_at,
        seed=materials.asking.seed,
        **materials.pace,
    )
    for scores in materials.scores.values():
        scores.meta["notes"] = notes + scores.meta["notes"]
    files = {f"{name}.json": scores for name, scores in materials.scores.items()}
    example = Section("One prompt", [_ONE_PROMPT, _example(materials, config)], appendix=True)
    return Findings(
        files, [materials.lead], [example, *describe_scores(materials)], [_answer(materials.lead)]
    )


def _answer(scores: HeadScores) -> str:
    if all_tied(scores):
        return f"{scores.method} gives every head the same score."
    top = ranking_of(scores)[:_HEADS_IN_THE_EXAMPLE]
    layers = sorted(head.layer for head in top)
    answer = (
        f"The top heads by {scores.method} are {', '.join(map(str, top[:3]))}. The top {len(top)} "
        f"lie in the layers {layers[0]} to {layers[-1]}, of {len(scores.values)}."
    )
    stability = scores.stability(len(top))
    if math.isnan(stability):
        return answer
    return f"{answer} Two halves of the trials agree on {stability:.0%} of those."


def _example(materials: Materials, config: ScoreConfig) -> str:
    """The shortest prompt that was scored."""
    steps = materials.lead.trials["steps"]
    scored = [trial for trial, count in zip(materials.sets["fit"], steps, strict=True) if count]
    limits = materials.asking.limits()
    try:
        view = attribute(
            materials.model,
            min(scored, key=lambda trial: len(trial.prompt)),
            teacher_force=config.teacher_force,
            max_new_tokens=limits.max_new_tokens,
            thinking_budget=limits.thinking_budget,
        )
    except (RuntimeError, MemoryError) as error:
        if not out_of_memory(error):
            raise
        return "Out of memory on the shortest prompt."
    if unit_of(materials.lead) == DELTANET_HEAD:
        return Markup(view.to_html())
    return Markup(view.to_html(heads=ranking_of(materials.lead)[:_HEADS_IN_THE_EXAMPLE]))


def describe_scores(materials: Materials) -> list[Section]:
    lead = materials.lead
    items = [lead, lead.plot(), lead.plot_layers()]
    if (
        unit_of(lead) == "head"
        and lead.meta.get("kv_heads", lead.values.shape[1]) < lead.values.shape[1]
    ):
        items.append(Section("By KV group", [lead.by_kv_group(), lead.by_kv_group().plot()]))
    if lead.sample:
        items.append(Section("Scoring trials", [lead.trials]))
    sections = [Section("Which heads", items)]
    alike = {name: x for name, x in materials.scores.items() if unit_of(x) != DELTANET_HEAD}
    if len(alike) > 1:
        sections.append(_other_methods(materials, alike))
    for name, scores in materials.scores.items():
        if name not in alike:
            sections.append(Section("DeltaNet heads", [scores, scores.plot()], appendix=True))
    return sections


def _other_methods(materials: Materials, scores: dict[str, HeadScores]) -> Section:
    n_heads = materials.model.cfg.n_heads
    by_head = Scores({name: one.by_head(n_heads) for name, one in scores.items()})
    agreement = compare(scores)
    maps = [one.plot() for one in scores.values() if one is not materials.lead]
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
