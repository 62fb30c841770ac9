"""Find the attention heads that retrieve meaning from a context, and test them by ablation."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from locos_tl.io.versions import __version__ as __version__

if TYPE_CHECKING:
    from locos_tl.heads import Head
    from locos_tl.model.from_cache import phi_from_cache
    from locos_tl.model.loading import load
    from locos_tl.retrieval.causal.ablation import ablate
    from locos_tl.retrieval.causal.ablation_curve import ablation_curve
    from locos_tl.retrieval.causal.cache_budget import cache_curve
    from locos_tl.retrieval.causal.direct_path import direct_path_check
    from locos_tl.retrieval.causal.head_patching import patch_heads
    from locos_tl.retrieval.causal.inspection import inspect_head
    from locos_tl.retrieval.causal.paths import patch_paths
    from locos_tl.retrieval.causal.residual_patching import patch_residual
    from locos_tl.retrieval.causal.specificity import specificity
    from locos_tl.retrieval.causal.sufficiency import sufficiency_curve
    from locos_tl.retrieval.data.tasks import make_trials
    from locos_tl.retrieval.data.trial import Trial
    from locos_tl.retrieval.data.trial_files import read_trials
    from locos_tl.retrieval.data.trials import Trials
    from locos_tl.retrieval.score.attribution import attribute
    from locos_tl.retrieval.score.capture import Capture
    from locos_tl.retrieval.score.lens import TunedLens
    from locos_tl.retrieval.score.scoring import score_heads
    from locos_tl.retrieval.uses.citing import cite
    from locos_tl.retrieval.uses.compression import compress
    from locos_tl.retrieval.uses.generation import generate
    from locos_tl.retrieval.uses.scaling import scale
    from locos_tl.retrieval.uses.steering_curve import steering_curve
    from locos_tl.scores.comparison import compare
    from locos_tl.scores.head_scores import HeadScores

__all__ = [
    "Capture",
    "Head",
    "HeadScores",
    "Trial",
    "Trials",
    "TunedLens",
    "ablate",
    "ablation_curve",
    "attribute",
    "cache_curve",
    "cite",
    "compare",
    "compress",
    "direct_path_check",
    "generate",
    "inspect_head",
    "load",
    "make_trials",
    "patch_heads",
    "patch_paths",
    "patch_residual",
    "phi_from_cache",
    "read_trials",
    "scale",
    "score_heads",
    "specificity",
    "steering_curve",
    "sufficiency_curve",
]

# Importing torch takes seconds, which `locos-tl --help` should not wait for.
_HOMES = {
    "Capture": "retrieval.score.capture",
    "Head": "heads",
    "HeadScores": "scores.head_scores",
    "Trial": "retrieval.data.trial",
    "Trials": "retrieval.data.trials",
    "TunedLens": "retrieval.score.lens",
    "ablate": "retrieval.causal.ablation",
    "ablation_curve": "retrieval.causal.ablation_curve",
    "attribute": "retrieval.score.attribution",
    "cache_curve": "retrieval.causal.cache_budget",
    "cite": "retrieval.uses.citing",
    "compare": "scores.comparison",
    "compress": "retrieval.uses.compression",
    "direct_path_check": "retrieval.causal.direct_path",
    "generate": "retrieval.uses.generation",
    "inspect_head": "retrieval.causal.inspection",
    "load": "model.loading",
    "make_trials": "retrieval.data.tasks",
    "patch_heads": "retrieval.causal.head_patching",
    "patch_paths": "retrieval.causal.paths",
    "patch_residual": "retrieval.causal.residual_patching",
    "phi_from_cache": "model.from_cache",
    "read_trials": "retrieval.data.trial_files",
    "scale": "retrieval.uses.scaling",
    "score_heads": "retrieval.score.scoring",
    "specificity": "retrieval.causal.specificity",
    "steering_curve": "retrieval.uses.steering_curve",
    "sufficiency_curve": "retrieval.causal.sufficiency",
}
_PACKAGES = ("circuits", "maths", "sudoku", "transport")


def __getattr__(name: str) -> Any:
    if name in _PACKAGES:
        return import_module(f"locos_tl.{name}")
    if name not in _HOMES:
        raise AttributeError(f"module 'locos_tl' has no attribute {name!r}")
    return getattr(import_module(f"locos_tl.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return [*__all__, *_PACKAGES, "__version__"]
