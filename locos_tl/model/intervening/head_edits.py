"""Hooks that overwrite heads, or narrow what they may see."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from jaxtyping import Bool, Float
from torch import Tensor

from locos_tl.model.small_cache.layout import Reach
from locos_tl.model.view.hook_points import attention_hook
from locos_tl.model.view.protocol import Hook

SITES = {"query": "q", "output": "z"}
HeadSet = Collection[tuple[int, int]]


def without_gates(
    x: Float[Tensor, "batch pos slot d_head"], n_heads: int
) -> Float[Tensor, "batch pos head d_head"]:
    """A view. In a gated model, `hook_q` holds each head's query and then its gate."""
    return x[:, :, :: x.shape[2] // n_heads]


def _by_layer(rows: Sequence[HeadSet], n_heads: int) -> dict[int, Bool[Tensor, "batch head"]]:
    layers = sorted({layer for heads in rows for layer, _ in heads})
    chosen = torch.zeros(max(layers, default=0) + 1, len(rows), n_heads, dtype=torch.bool)
    for row, heads in enumerate(rows):
        if heads:
            at_layers, at_heads = zip(*heads, strict=True)
            chosen[at_layers, row, at_heads] = True
    return {layer: chosen[layer] for layer in layers}


@dataclass(frozen=True, eq=False)
class Replacement:
    """What an ablated head's query or output is replaced by, at every position."""

    site: str
    values: Float[Tensor, "layer head d_head"] = field(repr=False)
    origin: str = ""  # stands for the values where results are saved

    def hooks(self, rows: Sequence[HeadSet], real: Tensor | None = None) -> list[Hook]:
        """Hooks that ablate `rows[i]` in row i of a batch. A single row serves any batch."""
        return [
            (attention_hook(layer, SITES[self.site]), _overwrite(chosen, self.values[layer]))
            for layer, chosen in _by_layer(rows, self.values.shape[1]).items()
        ]


def _overwrite(
    chosen: Bool[Tensor, "batch head"], values: Float[Tensor, "head d_head"]
) -> Callable[..., Tensor]:
    def ablate_heads(x: Float[Tensor, "batch pos head d_head"], hook: Any) -> Tensor:
        x = x.clone()
        own = without_gates(x, len(values))
        own[:] = torch.where(chosen[:, None, :, None].to(x.device), values.to(x), own)
        return x

    return ablate_heads


@dataclass(frozen=True)
class Window:
    """A limited head sees the first `sink` tokens and the last `recent`, its own among them."""

    sink: int
    recent: int
    n_heads: int

    def hooks(self, rows: Sequence[HeadSet], real: Bool[Tensor, "batch pos"]) -> list[Hook]:
        position = real.cumsum(-1) - 1

        def limiter(chosen: Bool[Tensor, "batch head"]) -> Callable[..., Tensor]:
            def limit(scores: Float[Tensor, "batch head query key"], hook: Any) -> Tensor:
                keys = position.to(scores.device)
                seen = Reach(self.sink, self.recent).sees(keys[:, -scores.shape[2] :], keys)
                hidden = ~seen[:, None] & chosen[:, :, None, None].to(scores.device)
                return scores.masked_fill(hidden, torch.finfo(scores.dtype).min)

            return limit

        return [
            (attention_hook(layer, "attn_scores"), limiter(chosen))
            for layer, chosen in _by_layer(rows, self.n_heads).items()
        ]


Intervention = Replacement | Window
