"""Hooks that overwrite heads."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from jaxtyping import Bool, Float
from torch import Tensor

from locos_tl.model.network import Hook, attention_hook

SITES = {"query": "q", "output": "z"}
HeadSet = Collection[tuple[int, int]]


@dataclass(frozen=True, eq=False)
class Replacement:
    """What an ablated head's query or output is replaced by, at every position."""

    site: str
    values: Float[Tensor, "layer head d_head"]

    def hooks(self, rows: Sequence[HeadSet]) -> list[Hook]:
        """Hooks that ablate `rows[i]` in row i of a batch. A single row serves any batch."""
        n_layers, n_heads, _ = self.values.shape
        chosen = torch.zeros(n_layers, len(rows), n_heads, dtype=torch.bool)
        for row, heads in enumerate(rows):
            if heads:
                layers, indices = zip(*heads, strict=True)
                chosen[layers, row, indices] = True
        return [
            (attention_hook(layer, SITES[self.site]), _overwrite(chosen[layer], self.values[layer]))
            for layer in range(n_layers)
            if chosen[layer].any()
        ]


def _overwrite(
    chosen: Bool[Tensor, "batch head"], values: Float[Tensor, "head d_head"]
) -> Callable[..., Tensor]:
    def ablate_heads(x: Float[Tensor, "batch pos head d_head"], hook: Any) -> Tensor:
        return torch.where(chosen[:, None, :, None].to(x.device), values.to(x), x)

    return ablate_heads
