"""Read activations, and hooks that edit them. The hooks go wherever `fwd_hooks` do."""

from collections.abc import Iterable, Sequence
from typing import Any

import torch
from einops import einsum
from jaxtyping import Float, Int
from torch import Tensor
from torch.nn.functional import normalize

from locos_tl.errors import InputError
from locos_tl.model.view.hook_points import savers
from locos_tl.model.view.model_view import ModelView
from locos_tl.model.view.protocol import Hook, Model
from locos_tl.model.view.undo import borrows_model


@borrows_model
def record(
    model: Model,
    tokens: Int[Tensor, "batch pos"],
    names: Iterable[str],
    *,
    fwd_hooks: Sequence[Hook] = (),
) -> dict[str, Tensor]:
    """One pass: the activations at those hooks, and "logits", in float32 on the CPU.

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
