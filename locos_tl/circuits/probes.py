"""What activations say about labels: linear probes, and single neurons."""

from dataclasses import dataclass

import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits, cross_entropy

from locos_tl.errors import InputError

_ITERATIONS = 150


@dataclass(frozen=True, eq=False)
class Probe:
    """One logistic regression for each target, in the activations' own units."""

    weight: Float[Tensor, "d target *classes"]
    bias: Float[Tensor, " target *classes"]

    def logits(self, x: Float[Tensor, "item d"]) -> Float[Tensor, "item target *classes"]:
        return torch.tensordot(x.to(self.weight), self.weight, dims=1) + self.bias

    def predict(self, x: Float[Tensor, "*item d"]) -> Tensor:
        """Booleans or classes, as the labels were."""
        return self.logits(x) > 0 if self.bias.ndim == 1 else self.logits(x).argmax(-1)


@torch.inference_mode(False)  # the user may have turned it on
def fit_probe(
    x: Float[Tensor, "item d"],
    labels: Bool[Tensor, "item target"] | Int[Tensor, "item target"],
    *,
    mask: Bool[Tensor, "item target"] | None = None,
) -> Probe:
    """Fit all targets at once: boolean labels by logistic regression, classes by multinomial.

    The penalty is scikit-learn's default, on activations scaled as a whole to unit variance.

    Args:
        mask: Which labels count; all by default.
    """
    mask = torch.ones_like(labels, dtype=torch.bool) if mask is None else mask.bool()
    if (
        x.ndim != 2
        or labels.ndim != 2
        or len(x) != len(labels)
        or mask.shape != labels.shape
        or len(x) < 2
    ):
        raise InputError(
            "Give activations as item × d and labels (and a mask) as item × target, for several "
            f"items, not {tuple(x.shape)} and {tuple(labels.shape)}."
        )
    if labels.is_floating_point() or (labels[mask] < 0).any() or not x.isfinite().all():
        raise InputError(
            "Labels must be booleans or classes counted from 0, and activations finite."
        )
    x = x.detach().float()
    mask = mask.to(x.device, copy=True)  # one from inference mode could not be saved for backward
    labels = labels.to(x.device) * mask
    centred = x - x.mean(0)
    binary = labels.dtype == torch.bool
    scale = centred.square().mean().sqrt().clamp(min=1e-12)
    # The same objective in nearly white coordinates, where L-BFGS needs far fewer steps.
    covariance = (centred / scale).T.cov(correction=0).reshape(x.shape[1], -1)
    variances, axes = torch.linalg.eigh(covariance.cpu() if x.is_mps else covariance)
    whiten = (axes * (variances.clamp(min=0) + 100 / len(x)).rsqrt()).to(x.device)
    white = centred / scale @ whiten
    shape = [labels.shape[1], *([] if binary else [int(labels.max()) + 1])]
    weight, bias = (x.new_zeros(size, requires_grad=True) for size in ([x.shape[1], *shape], shape))
    optimiser = torch.optim.LBFGS(
        [weight, bias], max_iter=_ITERATIONS, history_size=10, line_search_fn="strong_wolfe"
    )

    def objective() -> Tensor:
        optimiser.zero_grad()
        logits = torch.tensordot(white, weight, dims=1) + bias
        if binary:
            losses = binary_cross_entropy_with_logits(logits, labels.float(), reduction="none")
        else:
            losses = cross_entropy(logits.mT, labels.long(), reduction="none")
        loss = ((losses * mask).sum() + (whiten @ weight.flatten(1)).square().sum() / 2) / len(x)
        loss.backward()
        return loss

    optimiser.step(objective)
    found = torch.tensordot(whiten / scale, weight.detach(), dims=1)
    return Probe(found, bias.detach() - torch.tensordot(x.mean(0), found, dims=1))


def selectivity(
    activations: Float[Tensor, "item neuron"],
    conditions: Int[Tensor, "item target"],
    value: int,
    *,
    min_count: int = 10,
    standardise: bool = False,
) -> Float[Tensor, "target neuron"]:
    """By how much a neuron's mean where a target's condition is `value` beats its mean under
    every other condition. A condition met fewer than `min_count` times is left out; the result is
    NaN where that leaves nothing to compare.

    Args:
        standardise: Give d′: each difference over the two conditions' pooled deviation. It does not
            depend on the scale of the activations.
    """
    if activations.ndim != 2 or conditions.ndim != 2 or len(activations) != len(conditions):
        raise InputError("Give activations as item × neuron and conditions as item × target.")

    like = activations
    if activations.is_mps:  # which has no float64
        activations = activations.cpu()
    activations = activations.double() - activations.mean(0)  # or a variance would lose its digits

    def moments(condition: int) -> tuple[Tensor, Tensor]:
        """The mean and the variance, as target × neuron."""
        met = (conditions == condition).T.to(activations.device).double()
        count = met.sum(-1, keepdim=True)
        weights = (met / count).masked_fill(count < max(min_count, 1), torch.nan)
        mean = weights @ activations
        return mean, (weights @ activations.square() - mean.square()).clamp(min=0)

    own_mean, own_variance = moments(value)
    least = torch.full_like(own_mean, torch.nan)
    for other in set(conditions.unique().tolist()) - {value}:
        mean, variance = moments(other)
        lead = own_mean - mean
        if standardise:
            deviation = ((own_variance + variance) / 2).sqrt()
            lead = lead / deviation.clamp(min=1e-6 * activations.std(0).clamp(min=1e-30))
        least = torch.fmin(least, lead)  # which passes over NaN
    return least.to(like.dtype).to(like.device)
