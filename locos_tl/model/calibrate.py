"""The mean activation that stands in for an ablated head."""

from collections.abc import Callable
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor

from locos_tl.model.intervene import SITES
from locos_tl.model.network import Network, attention_hook
from locos_tl.model.stream import Plan, Stream, Tokens, require_finite


def token_mean(
    net: Network, plan: Plan, tokens: Tokens, site: str
) -> Float[Tensor, "layer head d_head"]:
    """Every head's query or output, averaged over one prompt's tokens in float32."""
    total = torch.zeros(net.n_layers, net.n_heads, net.d_head, device=net.device)

    def adder(layer: int) -> Callable[..., None]:
        def add(x: Float[Tensor, "1 pos head d_head"], hook: Any) -> None:
            total[layer] += x[0].sum(0, dtype=torch.float32).to(total.device)

        return add

    with net.hooks((attention_hook(i, SITES[site]), adder(i)) for i in range(net.n_layers)):
        Stream.empty(net, plan).feed([tokens])
    require_finite(net, total, f"{site} activations")
    return total.cpu() / len(tokens)
