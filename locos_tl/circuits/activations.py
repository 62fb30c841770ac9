"""Tools for any activation: recording it, hooks that edit it, and linear probes."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from einops import einsum
from jaxtyping import Bool, Float, Int
from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits, cross_entropy, normalize

from locos_tl.errors import InputError
from locos_tl.model import Hook, Model
from locos_tl.model.view.hook_points import savers
from locos_tl.model.view.model_view import ModelView
from locos_tl.model.view.undo import borrows_model

_ITERATIONS = 150


@borrows_model
def record(
    model: Model,
    tokens: Int[Tensor, "batch pos"],
    names: Iterable[str],
    *,
    fwd_hooks: Sequence[Hook] = (),
) -> dict[str, Tensor]:
    """The activations at those hooks, and "logits", from one pass: float32, on the CPU.

    Pad on the right. What is recorded is what `fwd_hooks` leave.
    """
    view = ModelView(model)
    names = [names] if isinstance(names, str) else list(names)
    if unknown := [x for x in (*names, *(name for name, _ in fwd_hooks)) if x not in view.hooks]:
        raise InputError(f"The model has no hook {unknown[0]!r}: see model.hook_dict.")
    if tokens.ndim != 2 or not 0 < tokens.shape[1] <= view.n_ctx:
        raise InputError(
            f"tokens must be batch × pos, with at most {view.n_ctx} positions, not "
            f"{tuple(tokens.shape)}."
        )
    if tokens.numel() and not (tokens.min() >= 0 and tokens.max() < view.d_vocab):
        raise InputError(
            f"tokens must be ids below {view.d_vocab}, for which there are embeddings."
        )
    saved: dict[str, list[Tensor]] = {}
    hooks = savers(names, saved, lambda x: x.to("cpu", torch.float32, copy=True))

    tokens = tokens.to(view.device)
    with view.hooks.attached([*fwd_hooks, *hooks]), view.inference():
        logits = model(tokens, attention_mask=torch.ones_like(tokens)).float().cpu()
    view.require_finite(logits, "logits")
    return {name: passes[-1] for name, passes in saved.items()} | {"logits": logits}


def patch_directions(
    name: str,
    directions: Float[Tensor, "batch direction d"],
    source: Float[Tensor, "batch d"],
    positions: Int[Tensor, " batch"],
) -> list[Hook]:
    """At one position a row, add Σ (ŵ·source − ŵ·x) ŵ to the activation x, over the directions w.

    Directions that are not orthogonal each add their own part, in full.
    """
    if (
        directions.ndim != 3
        or source.shape != directions.shape[::2]
        or positions.shape != source.shape[:1]
    ):
        raise InputError(
            "Give directions as batch × direction × d, the source as batch × d, and a position for "
            "each row."
        )
    units = normalize(directions.float(), dim=-1)

    def patch(x: Float[Tensor, "batch pos d"], hook: Any) -> Tensor:
        if x.shape[::2] != source.shape:
            raise InputError(
                f"{name} has shape {tuple(x.shape)}, and the patch is for {tuple(source.shape)}."
            )
        at = (torch.arange(len(x), device=x.device), positions.to(x.device))
        w = units.to(x.device)
        amounts = einsum(w, source.to(w) - x[at], "batch w d, batch d -> batch w")
        return x.index_put(
            at, einsum(w, amounts, "batch w d, batch w -> batch d").to(x), accumulate=True
        )

    return [(name, patch)]


def ablate_neurons(
    name: str, neurons: Sequence[int], means: Float[Tensor, "neuron *rest"]
) -> list[Hook]:
    """Hold some neurons at their entries of `means`, which covers them all, at every position.

    For `mlp.hook_post`; at `attn.hook_z` the indices are heads.
    """
    chosen = [int(index) for index in neurons]
    if not all(0 <= index < len(means) for index in chosen):
        raise InputError(f"Neurons {chosen[:10]} do not all lie in 0 to {len(means) - 1}.")

    def ablate(x: Float[Tensor, "batch pos neuron *rest"], hook: Any) -> Tensor:
        if x.shape[2:] != means.shape:
            raise InputError(
                f"means has shape {tuple(means.shape)}, and {name} needs {tuple(x.shape[2:])}."
            )
        x = x.clone()
        x[:, :, chosen] = means[chosen].to(x)
        return x

    return [(name, ablate)]


@dataclass(frozen=True, eq=False)
class Probe:
    """One logistic regression for each target, in the activations' own units."""

    weight: Float[Tensor, "d target *classes"]
    bias: Float[Tensor, " target *classes"]

    def logits(self, x: Float[Tensor, "item d"]) -> Float[Tensor, "item target *classes"]:
        return torch.tensordot(x.to(self.weight), self.weight, dims=1) + self.bias

    def predict(self, x: Float[Tensor, "*item d"]) -> Tensor:
        """The predicted labels: booleans or classes, as in fitting."""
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
    """Each neuron's selectivity for each target: by how much its mean where the target's condition
    is `value` exceeds its mean under every other condition. A condition met fewer than `min_count`
    times is left out; the result is NaN where that leaves nothing to compare.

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
