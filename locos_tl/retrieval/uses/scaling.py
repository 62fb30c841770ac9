"""Turning heads up or down while you run the model yourself."""

from collections.abc import Iterable
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor

from locos_tl.errors import finite_number
from locos_tl.heads import Head, HeadLike, head_mask
from locos_tl.model.checking.self_check import checked_view
from locos_tl.model.view.hook_points import EvenHook, HookSet, attention_hook
from locos_tl.model.view.protocol import Hook, Model
from locos_tl.model.view.transfers import Sent
from locos_tl.model.view.undo import borrows_model


class Scaling(HookSet):
    """Hooks that multiply some heads' output."""

    def __init__(self, model: Model, hooks: list[Hook], heads: list[Head], factor: float) -> None:
        super().__init__(model, hooks)
        self.heads = heads
        self.factor = factor

    def __repr__(self) -> str:
        return f"Scaling({self.factor:g} × the output of {self.heads})"


@borrows_model
def scale(model: Model, heads: HeadLike | Iterable[HeadLike], factor: float) -> Scaling:
    """Multiply heads' output at every position, inside a `with` block or through `.fwd_hooks`."""
    factor = finite_number("factor", factor)
    view = checked_view(model)
    chosen = view.checked_heads(heads)
    factors = torch.where(head_mask(chosen, view.shape), factor, 1.0)
    sent = Sent(factors)

    def scaler(layer: int) -> Hook:
        def scale_heads(z: Float[Tensor, "batch pos head d_head"], hook: Any) -> Tensor:
            return z * sent.beside(z)[layer, :, None]

        names = " ".join(str(head) for head in chosen if head.layer == layer)
        scale_heads.__name__ = f"{factor:g} × {names}"
        return attention_hook(layer, "z"), EvenHook(scale_heads, layer, factors[layer])

    layers = sorted({head.layer for head in chosen})
    return Scaling(model, [scaler(layer) for layer in layers], chosen, factor)
