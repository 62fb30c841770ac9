"""The ablation sweep on held-out trials."""

from dataclasses import asdict, dataclass
from typing import Any

from locos_tl.curves.curve import rows_of
from locos_tl.errors import counted
from locos_tl.jobs.retrieval.stage import Findings, Stage, StageInputs
from locos_tl.model.view.model_view import ModelView
from locos_tl.rankings.ranking import ranking_of
from locos_tl.retrieval.causal.ablation_curve import ablation_curve
from locos_tl.retrieval.causal.calibration import check_options
from locos_tl.retrieval.causal.rankings import checked_counts, counts_for
from locos_tl.runs.report import Section

_TITLE = "Do they matter"
_METHOD = (
    "Each ranking's top k heads are ablated, and the model answers again. The controls ablate as "
    "many other heads: drawn at random (random), from the same layers or else the nearest "
    "(layer_matched), or from the bottom of the ranking (bottom). With no needle in the prompt, "
    "the model can only guess, and with another trial's question it should fail too. Accuracy is "
    "the share of replies that hold the answer, and log-probability is that of the expected "
    "answer. ROUGE-L, the paper's measure, is the overlap of their words, which also falls if a "
    "right reply is wordy."
)


@dataclass(frozen=True)
class AblationConfig:
    k: list[int] | None = None
    site: str = "query"
    mode: str = "mean"

    def __post_init__(self) -> None:
        check_options(self.site, self.mode)

    def recorded(self) -> dict[str, Any]:
        return asdict(self) | {"k": None if self.k is None else checked_counts(self.k)}

    def check_against(self, view: ModelView) -> None:
        counts_for(view, self.k)


def sweep_options(inputs: StageInputs, config: AblationConfig) -> dict[str, Any]:
    """The options that `ablation_curve` and `specificity` have in common."""
    preset = inputs.preset
    limits = inputs.asking.limits(preset.ablation_tokens)
    k = config.k
    if k is None and preset.k:
        k = [count for count in preset.k if count <= len(ranking_of(inputs.lead))]
    return {
        "k": k,
        "site": config.site,
        "mode": config.mode,
        "calibrate_on": inputs.calibrated(config.site, config.mode),
        "random_draws": preset.random_draws,
        "max_new_tokens": limits.max_new_tokens,
        "thinking_budget": limits.thinking_budget,
        "end_at": preset.end_at,
        "seed": inputs.asking.seed,
        **inputs.batch_options,
    }


def _ablate(inputs: StageInputs, config: AblationConfig) -> Findings:
    curve = ablation_curve(
        inputs.model,
        inputs.sets["held_out"],
        inputs.rankings(),
        **sweep_options(inputs, config),
    )
    other_metrics = [curve.plot(metric) for metric in curve.design.metrics if metric != "accuracy"]
    unablated = rows_of(curve.trials, "none")[["id", "answer", "generation", "verdict", "score"]]
    items = [
        _METHOD,
        curve,
        curve.plot("accuracy"),  # of which the findings speak
        Section("Other metrics", other_metrics),
        Section("The test trials, with no ablation", [unablated]),
    ]
    files = {"ablation.csv": curve.to_frame(), "generations.csv": curve.trials}
    stand_in = "its mean" if config.mode == "mean" else "zero"
    counts = ", ".join(str(k) for k in curve.meta["k"])
    what = (
        f"The top k heads of each ranking were ablated, for k = {counts}: "
        f"each head's {config.site} was replaced by {stand_in}, while the model answered "
        f"{counted(len(unablated), 'test trial')}."
    )
    sentences = [" ".join([what, *curve.levels()]), *curve.reading()]
    return Findings(files, [curve], [Section(_TITLE, items)], sentences, doubts=curve.shortcut())


STAGE = Stage("ablate", _TITLE, _ablate, AblationConfig, ("ablation.csv", "generations.csv"))
