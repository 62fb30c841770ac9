"""Direct against total effects, and one head's paths."""

from dataclasses import dataclass

from locos_tl.errors import counted, whole_number
from locos_tl.jobs.retrieval.stage import Findings, Stage, StageInputs
from locos_tl.model.view.model_view import ModelView
from locos_tl.rankings.ranking import ranking_of
from locos_tl.retrieval.causal.direct_path import direct_path_check
from locos_tl.retrieval.causal.paths import patch_paths
from locos_tl.runs.report import Section

_TITLE = "Are late layers real"
_EFFECTS = ("direct", "linearized", "total")


@dataclass(frozen=True)
class DirectPathConfig:
    check_trials: int = 16
    sender: str | None = None

    def __post_init__(self) -> None:
        whole_number("--check-trials", self.check_trials, 1)

    def check_against(self, view: ModelView) -> None:
        if self.sender:
            view.checked_heads(self.sender)


def _direct_path(inputs: StageInputs, config: DirectPathConfig) -> Findings:
    model = inputs.model
    trials = inputs.sample(config.check_trials)
    seed = inputs.asking.seed
    locos = inputs.scores.get("locos")
    check = direct_path_check(model, trials, locos=locos, seed=seed, **inputs.batch_options)
    sender = config.sender or [*check.missed(), *ranking_of(check.scores["total"])][0]
    paths = patch_paths(model, trials, sender, seed=seed, **inputs.batch_options)
    method = (
        "One head's write from the needle is removed at the answer. The direct effect freezes "
        "every later head and MLP; the total effect lets them respond; the linearized effect "
        "estimates the total from one gradient. These are measured on a sample of "
        f"{counted(len(trials), 'scoring trial')}, each with its expected answer teacher-forced, "
        "whether or not the model would give it."
    )
    if locos is not None:
        method += " Whether LOCOS misses a head is judged by the run's own scores, above."
    agreement = Section("Rank agreement on this sample", [check.agreement()])
    items = [method, check, check.plot(), check.plot_heads(), agreement, paths.plot()]
    files = {f"{effect}.json": check.scores[effect] for effect in _EFFECTS}
    tables = {"direct_path.csv": check.to_frame(), "paths.csv": paths.to_frame()}
    return Findings(files | tables, [check, paths], [Section(_TITLE, items)], [check.reading()])


_OUTPUTS = (*(f"{effect}.json" for effect in _EFFECTS), "direct_path.csv", "paths.csv")
STAGE = Stage("direct-path", _TITLE, _direct_path, DirectPathConfig, _OUTPUTS)
