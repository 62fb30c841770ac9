"""Detectors: the built-in ones, and how a user names them or brings their own.

A detector is a function from a `Capture` to layer × head × step, which is pooled over all steps
of all trials, or to layer × head, which is averaged over trials.
"""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import KW_ONLY, dataclass

import torch
from jaxtyping import Float, Int
from torch import Tensor

from locos_tl.errors import InputError, one_of
from locos_tl.maths.contribution import spatial_contrast
from locos_tl.scoring.capture import Capture

PerStep = Float[Tensor, "layer head step"]
PerTrial = Float[Tensor, "layer head"]


@dataclass(frozen=True)
class Detector:
    """A function that scores heads, and what it needs to be shown.

    `score_heads` takes a plain function too, which needs nothing of this.

    Attributes:
        score: From a `Capture` to layer × head × step, or to layer × head.
        whole_reply: Also record the reply's other steps, as `other_pattern` and `other_targets`.
        every_trial: Also score the teacher-forced answer of a trial that the model gets wrong.
        deltanet: It scores the heads of Gated DeltaNet layers, and not those of attention.
    """

    score: Callable[[Capture], Tensor]
    _: KW_ONLY
    whole_reply: bool = False
    every_trial: bool = False
    deltanet: bool = False


def locos(c: Capture) -> PerStep:
    return spatial_contrast(c.phi, c.needle, c.visible)


def locos_logit(c: Capture) -> PerStep:
    return spatial_contrast(c.phi_logit, c.needle, c.visible)


def locos_total(c: Capture) -> PerStep:
    return spatial_contrast(c.phi_total, c.needle, c.visible)


def locos_deltanet(c: Capture) -> PerStep:
    return spatial_contrast(c.phi_deltanet(), c.needle, c.visible)


def attention(c: Capture) -> PerStep:
    return spatial_contrast(c.pattern, c.needle, c.visible)


def dla(c: Capture) -> PerStep:
    return c.phi.sum(-1)


def wu(c: Capture) -> PerStep:
    return _copies(c, c.pattern, c.targets)


def _copies(
    c: Capture, pattern: Float[Tensor, "layer head step key"], targets: Int[Tensor, " step"]
) -> PerStep:
    """Whether the most-attended key is in the needle and holds the target. Ties share the point."""
    looked_at = pattern == pattern.amax(-1, keepdim=True)
    holds_target = c.needle & (c.tokens == targets[:, None])
    return (looked_at & holds_target).sum(-1) / looked_at.sum(-1)


def headkv(c: Capture) -> PerTrial:
    return c.prompt_pattern[..., c.needle].sum(-1).amax(-1)


def headkv_r2(c: Capture) -> PerTrial:
    """HeadKV's own score: of a head's n most-attended positions, the attention on the needle's."""
    n = int(c.needle.sum())
    lowest = c.pattern.topk(n).values[..., -1:]
    tied = c.pattern == lowest
    above = c.pattern > lowest
    chances = above + tied * (n - above.sum(-1, keepdim=True)) / tied.sum(-1, keepdim=True)
    return (c.pattern * chances)[..., c.needle].sum((-2, -1)) / n


def qrhead(c: Capture) -> PerTrial:
    """QRHead: attention from the question to the needle, less that from "N/A" in its place."""
    return (c.question_pattern() - c.question_pattern("N/A"))[..., c.needle].sum(-1)


def contrastive(c: Capture) -> PerStep:
    on_needle = c.pattern[..., c.needle].sum(-1)
    if not len(c.other_targets):  # a limit cut the reply off at the answer
        return on_needle
    return on_needle - c.other_pattern[..., c.needle].sum(-1).mean(-1, keepdim=True)


DETECTORS: dict[str, Detector] = {
    "locos": Detector(locos),
    "locos_logit": Detector(locos_logit),
    "attention": Detector(attention),
    "dla": Detector(dla),
    "wu": Detector(wu),
    "headkv": Detector(headkv),
    "locos_total": Detector(locos_total),
    "contrastive": Detector(contrastive, whole_reply=True),
    "locos_deltanet": Detector(locos_deltanet, deltanet=True),
    "qrhead": Detector(qrhead),
    "headkv_r2": Detector(headkv_r2),
}
MEANINGS = {
    "locos": "what it writes toward the answer from the needle, less that from elsewhere",
    "locos_logit": "the same as locos, in logits",
    "attention": "its attention on the needle, less that on as many other tokens",
    "dla": "all that it writes toward the answer, from anywhere (direct logit attribution)",
    "wu": "how often it looks straight at the answer's token in the needle (Wu et al.)",
    "headkv": "its largest attention on the needle from the end of the prompt",
    "locos_total": "the same as locos, through all later layers",
    "contrastive": "its attention on the needle during the answer, less that at other steps",
    "qrhead": "its attention from the question to the needle",
    "headkv_r2": "how much of its strongest attention is on the needle",
    "locos_lens": "the same as locos, read through a tuned lens",
}
# The others are asked for by name. Most cost a pass or more decoding.
DEFAULT_METHODS = ("locos", "locos_logit", "attention", "dla", "wu", "headkv")


# Two baselines as the LOCOS authors' code computes them, for `locos-tl paper`.


def wu_at_every_step(c: Capture) -> PerTrial:
    """Wu et al.'s count of copies at all of the reply's steps, over the needle's length."""
    pattern = torch.cat([c.pattern, c.other_pattern], dim=2)
    targets = torch.cat([c.targets, c.other_targets])
    return _copies(c, pattern, targets).sum(-1) / c.needle.sum()


AS_THE_AUTHORS = {
    "wu": Detector(wu_at_every_step, whole_reply=True),
    "headkv": Detector(headkv, every_trial=True),
}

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
