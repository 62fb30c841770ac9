"""Find the attention heads that retrieve meaning from a context, and test them by ablation."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from locos_tl._version import __version__ as __version__

if TYPE_CHECKING:
    from locos_tl.head_scores import HeadScores
    from locos_tl.heads import Head
    from locos_tl.model.capture import phi_from_cache
    from locos_tl.model.loading import load
    from locos_tl.retrieval.ablation import ablate
    from locos_tl.retrieval.ablation_study import ablation_curve
    from locos_tl.retrieval.attribution import attribute
    from locos_tl.retrieval.detectors import Capture
    from locos_tl.retrieval.scoring import score_heads
    from locos_tl.retrieval.tasks import make_trials
    from locos_tl.retrieval.trial_files import read_trials
    from locos_tl.retrieval.trials import Trial, Trials

__all__ = [
    "Capture",
    "Head",
    "HeadScores",
    "Trial",
    "Trials",
    "ablate",
    "ablation_curve",
    "attribute",
    "load",
    "make_trials",
    "phi_from_cache",
    "read_trials",
    "score_heads",
]

# Importing torch takes seconds, which `locos-tl --help` should not wait for.
_HOMES = {
    "Capture": "retrieval.detectors",
    "Head": "heads",
    "HeadScores": "head_scores",
    "Trial": "retrieval.trials",
    "Trials": "retrieval.trials",
    "ablate": "retrieval.ablation",
    "ablation_curve": "retrieval.ablation_study",
    "attribute": "retrieval.attribution",
    "load": "model.loading",
    "make_trials": "retrieval.tasks",
    "phi_from_cache": "model.capture",
    "read_trials": "retrieval.trial_files",
    "score_heads": "retrieval.scoring",
}


def __getattr__(name: str) -> Any:
    if name == "maths":
        return import_module("locos_tl.maths")
    if name not in _HOMES:
        raise AttributeError(f"module 'locos_tl' has no attribute {name!r}")
    return getattr(import_module(f"locos_tl.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__", "maths"]
