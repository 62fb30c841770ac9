"""Patching heads, and the residual stream."""

from dataclasses import dataclass

from locos_tl.data.corruption import KINDS
from locos_tl.errors import counted, one_of, whole_number
from locos_tl.jobs.retrieval.stage import Findings, Stage, StageInputs
from locos_tl.rankings.ranking import ranking_of
from locos_tl.retrieval.causal.head_patching import POSITIONS, patch_heads
from locos_tl.retrieval.causal.residual_patching import patch_residual
from locos_tl.runs.report import Section

_TITLE = "Patching"


@dataclass(frozen=True)
class PatchConfig:
    check_trials: int = 16
    positions: str = "answer"
    screen: bool = False
    corruption: str = "fact"

    def __post_init__(self) -> None:
        whole_number("--check-trials", self.check_trials, 1)
        one_of("positions", self.positions, POSITIONS)
        one_of("corruption", self.corruption, KINDS)


def _patch(inputs: StageInputs, config: PatchConfig) -> Findings:
    trials = inputs.sample(config.check_trials)
    seed = inputs.asking.seed
    heads = patch_heads(
        inputs.model,
        trials,
        positions=config.positions,
        exact=not config.screen,
        corruption=config.corruption,
        seed=seed,
        **inputs.batch_options,
    )
    layers = patch_residual(
        inputs.model, trials, corruption=config.corruption, seed=seed, **inputs.batch_options
    )
    method = (
        f"The needle is corrupted, which costs {heads.trials['gap'].mean():.2f} logits on average. "
        "One head's output, or one layer's input, is then restored from the clean run. This is "
        f"measured on a sample of {counted(len(trials), 'scoring trial')}, each with its expected "
        "answer teacher-forced, whether or not the model would give it."
    )
    corruptions = heads.trials[["id", "answer", "corruption", "corrupted", "against", "gap"]]
    items = [
        method,
        heads,
        heads.plot(),
        layers.plot(),
        Section("By layer", [layers]),
        Section("Corruptions", [corruptions]),
    ]
    files = {"patching.json": heads, "residual_patching.csv": layers.to_frame()}
    best = ", ".join(map(str, ranking_of(heads)[:3]))
    answer = f"In patching, the heads that restore the most are {best}. {layers.reading()}"
    return Findings(files, [heads, layers], [Section(_TITLE, items)], [answer])


STAGE = Stage("patch", _TITLE, _patch, PatchConfig, ("patching.json", "residual_patching.csv"))
