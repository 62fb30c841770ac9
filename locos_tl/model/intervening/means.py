"""The mean activation that stands in for an ablated head."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from einops import einsum
from jaxtyping import Float
from torch import Tensor

from locos_tl.model.intervening.head_edits import SITES, without_gates
from locos_tl.model.running.batch import Batching
from locos_tl.model.running.prefill import new_batch, similar_lengths
from locos_tl.model.view.hook_points import attention_hook, joined, savers
from locos_tl.model.view.model_view import ModelView
from locos_tl.model.view.protocol import Hook, Tokens


def token_means(
    view: ModelView, batching: Batching, sequences: dict[int, Tokens], site: str
) -> Iterator[tuple[int, Float[Tensor, "layer head d_head"]]]:
    """For each sequence, every head's query or output, averaged over its tokens in float32."""
    lengths = {index: len(tokens) for index, tokens in sequences.items()}
    for group in similar_lengths(lengths, view.batch_tokens):
        means = _means(view, batching, [sequences[index] for index in group], site)
        yield from zip(group, means, strict=True)


def _means(
    view: ModelView, batching: Batching, sequences: Sequence[Tokens], site: str
) -> Float[Tensor, "batch layer head d_head"]:
    lengths = torch.tensor([len(tokens) for tokens in sequences])[:, None]
    means = torch.zeros(len(sequences), *view.shape, view.d_head, device=view.device)

    def adder(layer: int, chunk: range) -> Hook:
        shares = (torch.tensor(chunk) < lengths) / lengths  # padding has none

        def add(x: Float[Tensor, "batch pos head d_head"], hook: Any) -> None:
            x = without_gates(x, view.n_heads)
            part = einsum(x.float(), shares.to(x.device), "b pos head d, b pos -> b head d")
            means[:, layer] += part.to(means.device)

        return attention_hook(layer, SITES[site]), add

    cached = new_batch(view, batching, len(sequences))
    cached.feed(sequences, edit=lambda chunk: [adder(i, chunk) for i in view.attention_layers])
    view.require_finite(means, f"{site} activations")
    return means.cpu()


def position_means(
    view: ModelView, batching: Batching, sequences: Sequence[Tokens], names: Sequence[str]
) -> dict[str, Float[Tensor, "pos *rest"]]:
    """The activations at those hooks, averaged over sequences that are all of one length."""
    batching = batching.suited_to(view)
    size = batching.batch_size or max(1, view.batch_tokens // len(sequences[0]))
    totals: dict[str, Any] = dict.fromkeys(names, 0)
    pieces: dict[str, list[Tensor]] = {}
    hooks = savers(names, pieces, lambda x: x.float().sum(0))
    for first in range(0, len(sequences), size):
        some = sequences[first : first + size]
        pieces.clear()
        cached = new_batch(view, batching, len(some))
        with view.pinned(len(some[0])):
            every = range(len(some[0]))  # with no column, a pass ends before the last MLP
            cached.feed(some, every, edit=lambda _: hooks, unembed=False)
        totals = {name: totals[name] + total for name, total in joined(pieces).items()}
    return {name: total / len(sequences) for name, total in totals.items()}
