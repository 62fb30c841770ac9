"""What a detector sees of a trial, and the built-in detectors.

A detector is a pure function from a `Capture` to layer × head × step, which is pooled over all
steps of all trials, or to layer × head, which is averaged over trials.
"""

from collections.abc import Callable, Iterable, Mapping
from functools import cached_property

import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from locos_tl.errors import InputError, one_of
from locos_tl.maths.contribution import spatial_contrast
from locos_tl.model.capture import Rows
from locos_tl.model.replay import Replay

PROMPT_ROWS = 8  # HeadKV's observation window


class Capture:
    """One trial's answer steps. A step is the position that predicts one token of the answer.

    Attributes:
        tokens: The ids at the key positions: the prompt, then the reply so far.
        targets: The answer's token at each step.
        needle: Which keys are the needle's.
        visible: Which keys exist at each step.
        pattern: Attention at the steps.
        prompt_pattern: Attention from the last 8 prompt tokens.
    """

    def __init__(
        self,
        rows: Rows,
        tokens: Int[Tensor, " key"],
        targets: Int[Tensor, " step"],
        needle: Bool[Tensor, " key"],
        visible: Bool[Tensor, "step key"],
        prompt_pattern: Float[Tensor, "layer head row key"],
        other_pattern: Float[Tensor, "layer head other key"] | None,
        replay: Callable[[], Replay],
    ) -> None:
        self.tokens, self.targets, self.needle, self.visible = tokens, targets, needle, visible
        self.pattern: Float[Tensor, "layer head step key"] = rows.pattern
        self.prompt_pattern = prompt_pattern
        self._rows, self._other_pattern, self._make_replay = rows, other_pattern, replay

    @cached_property
    def phi(self) -> Float[Tensor, "layer head step key"]:
        """What each head writes from each key along the target's raw unembedding."""
        return self._rows.phi(self.targets)

    @cached_property
    def phi_logit(self) -> Float[Tensor, "layer head step key"]:
        """The same in logit units: through the norms on the way, their scales frozen."""
        return self._rows.phi(self.targets, in_logits=True)

    @cached_property
    def phi_total(self) -> Float[Tensor, "layer head step key"]:
        """Through every later path, to first order, toward the logit less the mean logit."""
        gradients = self._replay.gradients()[:, self._replay.columns]
        return self._rows.along(gradients.transpose(1, 2))

    @cached_property
    def _replay(self) -> Replay:
        """The answer's positions, ready to be read again under edits."""
        return self._make_replay()


Detector = Callable[[Capture], Tensor]
Methods = str | Detector | Iterable[str | Detector] | Mapping[str, str | Detector]
PerStep = Float[Tensor, "layer head step"]


def locos(c: Capture) -> PerStep:
    return spatial_contrast(c.phi, c.needle, c.visible)


def locos_logit(c: Capture) -> PerStep:
    return spatial_contrast(c.phi_logit, c.needle, c.visible)


def locos_total(c: Capture) -> PerStep:
    return spatial_contrast(c.phi_total, c.needle, c.visible)


def attention(c: Capture) -> PerStep:
    return spatial_contrast(c.pattern, c.needle, c.visible)


def dla(c: Capture) -> PerStep:
    return c.phi.sum(-1)


def wu(c: Capture) -> PerStep:
    looked_at = c.pattern.argmax(-1)
    return (c.needle[looked_at] & (c.tokens[looked_at] == c.targets)).float()


def headkv(c: Capture) -> Float[Tensor, "layer head"]:
    return c.prompt_pattern[..., c.needle].sum(-1).amax(-1)


def contrastive(c: Capture) -> PerStep:
    assert c._other_pattern is not None  # asking for this method has the other steps recorded
    on_needle = c.pattern[..., c.needle].sum(-1)
    if not c._other_pattern.numel():  # a limit cut the reply off at the answer
        return on_needle
    return on_needle - c._other_pattern[..., c.needle].sum(-1).mean(-1, keepdim=True)


DETECTORS: dict[str, Detector] = {
    f.__name__: f
    for f in (locos, locos_logit, attention, dla, wu, headkv, locos_total, contrastive)
}
DEFAULT_METHODS = tuple(DETECTORS)[:6]  # the others cost a backward pass, or more decoding


def resolve(methods: Methods | None, teacher_force: bool) -> dict[str, Detector]:
    """Names, functions, or a mapping from name to either, as named detectors."""
    methods = DEFAULT_METHODS if methods is None else methods
    if isinstance(methods, Mapping):
        named = [(str(name), method) for name, method in methods.items()]
    else:
        several = isinstance(methods, Iterable) and not isinstance(methods, str)
        items = list(methods) if several else [methods]  # type: ignore[arg-type]
        named = [(m if isinstance(m, str) else getattr(m, "__name__", "custom"), m) for m in items]
    detectors: dict[str, Detector] = {}
    for name, method in named:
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


def apply(
    name: str, detector: Detector, capture: Capture, label: str
) -> tuple[Float[Tensor, "layer head"], str]:
    """One trial's scores, and their weighting: "steps" or "trials"."""
    result, shape = detector(capture), capture.pattern.shape
    if not isinstance(result, Tensor) or result.shape not in (shape[:2], shape[:3]):
        got = tuple(result.shape) if isinstance(result, Tensor) else type(result).__name__
        raise InputError(
            f"The detector {name!r} returned {got} on trial {label}: return a tensor of shape "
            f"layer × head {tuple(shape[:2])} or layer × head × step {tuple(shape[:3])}."
        )
    result = result.detach().to("cpu", torch.float32, copy=True)
    if not result.isfinite().all():
        raise InputError(f"The detector {name!r} returned NaN or infinity on trial {label}.")
    return (result.mean(-1), "steps") if result.ndim == 3 else (result, "trials")
