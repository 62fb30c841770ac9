"""The mean activation that stands in for an ablated head."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from einops import einsum
from jaxtyping import Float
from torch import Tensor

from locos_tl.model.hooks import attention_hook
from locos_tl.model.intervene import SITES, without_gates
from locos_tl.model.network import Network
from locos_tl.model.prefill import similar_lengths
from locos_tl.model.protocol import Hook
from locos_tl.model.stream import Batching, Stream, Tokens


def token_means(
    net: Network, batching: Batching, sequences: dict[int, Tokens], site: str
) -> Iterator[tuple[int, Float[Tensor, "layer head d_head"]]]:
    """For each sequence, every head's query or output, averaged over its tokens in float32."""
    lengths = {index: len(tokens) for index, tokens in sequences.items()}
    for group in similar_lengths(lengths, net.batch_tokens):
        means = _means(net, batching, [sequences[index] for index in group], site)
        yield from zip(group, means, strict=True)


def _means(
    net: Network, batching: Batching, sequences: Sequence[Tokens], site: str
) -> Float[Tensor, "batch layer head d_head"]:
    lengths = torch.tensor([len(tokens) for tokens in sequences])[:, None]
    means = torch.zeros(len(sequences), *net.shape, net.d_head, device=net.device)

    def adder(layer: int, chunk: range) -> Hook:
        shares = (torch.tensor(chunk) < lengths) / lengths  # padding has none

        def add(x: Float[Tensor, "batch pos head d_head"], hook: Any) -> None:
            x = without_gates(x, net.n_heads)
            part = einsum(x.float(), shares.to(x.device), "b pos head d, b pos -> b head d")
            means[:, layer] += part.to(means.device)

        return attention_hook(layer, SITES[site]), add

    stream = Stream.empty(net, batching, ablated=[()] * len(sequences))
    stream.feed(sequences, edit=lambda chunk: [adder(i, chunk) for i in net.attention_layers])
    net.require_finite(means, f"{site} activations")
    return means.cpu()
