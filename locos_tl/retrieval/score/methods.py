"""From what a user passes as `methods` to named detectors, and from a detector to its scores."""

from collections.abc import Iterable, Mapping

import torch
from jaxtyping import Float
from torch import Tensor

from locos_tl.errors import InputError, one_of
from locos_tl.retrieval.score.capture import Capture
from locos_tl.retrieval.score.detectors import DEFAULT_METHODS, DETECTORS, Detector, contrastive

Methods = str | Detector | Iterable[str | Detector] | Mapping[str, str | Detector]


def resolve(methods: Methods | None, teacher_force: bool) -> dict[str, Detector]:
    """Names, functions, or a mapping from name to either, as named detectors."""
    detectors: dict[str, Detector] = {}
    for name, method in _named(DEFAULT_METHODS if methods is None else methods):
        if not callable(method):
            one_of("method", method, DETECTORS)
        detector = method if callable(method) else DETECTORS[method]
        if detectors.setdefault(name, detector) is not detector:
            raise InputError(f"Two methods are named {name!r}: pass a mapping from name to method.")
    if not detectors:
        raise InputError(f"methods is empty: choose from {', '.join(DETECTORS)}.")
    if teacher_force and contrastive in detectors.values():
        raise InputError(
            "contrastive compares steps of a decoded reply: drop teacher forcing, or it."
        )
    return detectors


def _named(methods: Methods) -> list[tuple[str, str | Detector]]:
    if isinstance(methods, Mapping):
        return [(str(name), method) for name, method in methods.items()]
    if isinstance(methods, str) or not isinstance(methods, Iterable):
        methods = [methods]
    return [(m if isinstance(m, str) else getattr(m, "__name__", "custom"), m) for m in methods]


def checked_scores(
    detector: Detector, name: str, capture: Capture, label: str
) -> tuple[Float[Tensor, "layer head"], str]:
    """What a detector returns, as one trial's scores and their weighting: "steps" or "trials"."""
    result = detector(capture)
    shape = capture.pattern.shape
    headless = capture.net.headless_layers
    if getattr(detector, "deltanet", False):
        shape = capture.phi_deltanet().shape
        headless = capture.net.attention_layers
    if not isinstance(result, Tensor) or result.shape not in (shape[:2], shape[:3]):
        got = tuple(result.shape) if isinstance(result, Tensor) else type(result).__name__
        raise InputError(
            f"The detector {name!r} returned {got} on trial {label}: return a tensor of shape "
            f"layer × head {tuple(shape[:2])} or layer × head × step {tuple(shape[:3])}."
        )
    scores = result.detach().to("cpu", torch.float32, copy=True)
    scores[headless] = 0
    if not scores.isfinite().all():
        raise InputError(f"The detector {name!r} returned NaN or infinity on trial {label}.")
    if scores.ndim == 3:
        return scores.mean(-1), "steps"
    return scores, "trials"
