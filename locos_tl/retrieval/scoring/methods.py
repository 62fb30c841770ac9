"""From what a user passes as `methods` to named detectors, and from a detector to its scores."""

from collections.abc import Callable, Iterable, Mapping

import torch
from jaxtyping import Float
from torch import Tensor

from locos_tl.errors import InputError, one_of
from locos_tl.retrieval.scoring.capture import Capture
from locos_tl.retrieval.scoring.detectors import DEFAULT_METHODS, DETECTORS, Detector

Method = str | Detector | Callable[[Capture], Tensor]
Methods = Method | Iterable[Method] | Mapping[str, Method]


def resolve(methods: Methods | None, teacher_force: bool) -> dict[str, Detector]:
    """Names, functions, or a mapping from name to either, as named detectors."""
    detectors: dict[str, Detector] = {}
    for name, method in _named(DEFAULT_METHODS if methods is None else methods):
        detector = _as_detector(method)
        if detectors.setdefault(name, detector) != detector:
            raise InputError(f"Two methods are named {name!r}: pass a mapping from name to method.")
    if not detectors:
        raise InputError(f"methods is empty: choose from {', '.join(DETECTORS)}.")
    if teacher_force and DETECTORS["contrastive"] in detectors.values():
        raise InputError(
            "contrastive compares steps of a decoded reply: drop teacher forcing, or it."
        )
    return detectors


def _as_detector(method: Method) -> Detector:
    if isinstance(method, Detector):
        return method
    if callable(method):
        return Detector(method)
    one_of("method", method, DETECTORS)
    return DETECTORS[method]


def _name_of(method: Method) -> str:
    if isinstance(method, str):
        return method
    return getattr(_as_detector(method).score, "__name__", "custom")


def _named(methods: Methods) -> list[tuple[str, Method]]:
    if isinstance(methods, Mapping):
        return [(str(name), method) for name, method in methods.items()]
    if isinstance(methods, str) or not isinstance(methods, Iterable):
        methods = [methods]
    return [(_name_of(method), method) for method in methods]


def checked_scores(
    detector: Detector, name: str, capture: Capture, label: str
) -> tuple[Float[Tensor, "layer head"], str]:
    """What a detector returns, as one trial's scores and their weighting: "steps" or "trials"."""
    result = detector.score(capture)
    shape = capture.pattern.shape
    headless = capture.view.headless_layers
    if detector.deltanet:
        shape = capture.phi_deltanet().shape
        headless = capture.view.attention_layers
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
