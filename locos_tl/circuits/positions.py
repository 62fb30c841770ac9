"""The names of a task's positions, and the attention between them.

Pairs may have different lengths, so a result by position is kept by name: "IO", "S1+1" for the
token after a named one, or else the token itself where the pairs line up.
"""

from collections.abc import Sequence
from typing import Any

import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from locos_tl.data.pair import Pair
from locos_tl.heads import Marks
from locos_tl.model import Hook, Tokens
from locos_tl.model.running.batch import Batching
from locos_tl.model.running.decode import new_batch
from locos_tl.model.text.tokenizer import Tokenizer
from locos_tl.model.view.hook_points import attention_hook
from locos_tl.model.view.model_view import ModelView

OTHER = "other"  # the name of all tokens that have none
_SINK = 0.3  # of the attention of all heads together


class Positions:
    """The name of every token of some pairs.

    Attributes:
        names: All names, in the order of the first pair.
        numbers: For each pair, each token's index in `names`.
    """

    def __init__(self, tokenizer: Tokenizer, pairs: Sequence[Pair]) -> None:
        tokens = None
        if len({len(pair.prompt.tokens) for pair in pairs}) == 1:
            texts = [tokenizer.decode_reply([token]) for token in pairs[0].prompt.tokens]
            tokens = [f"{text.strip() or repr(text)} ({at})" for at, text in enumerate(texts)]
        by_pair = [_names(pair, tokens) for pair in pairs]
        self.names = list(dict.fromkeys(name for own in by_pair for name in own))
        number_of = {name: number for number, name in enumerate(self.names)}
        self.numbers = [torch.tensor([number_of[name] for name in own]) for own in by_pair]

    def token(self, index: int, position: int, preferred: int) -> int | None:
        """One pair's token with that position's name: the preferred one, or else the last."""
        own = (self.numbers[index] == position).nonzero()[:, 0].tolist()
        return preferred if preferred in own else max(own, default=None)

    def by_name(
        self, index: int, attention: Float[Tensor, "*row token"]
    ) -> Float[Tensor, "*row name"]:
        """One pair's attention to each name. Of the tokens with none, the largest alone counts."""
        numbers = self.numbers[index]
        sums = torch.zeros(*attention.shape[:-1], len(self.names)).index_add(-1, numbers, attention)
        if OTHER in self.names:
            other = self.names.index(OTHER)
            sums[..., other] = (attention * (numbers == other)).amax(-1)
        return sums


def _names(pair: Pair, tokens: list[str] | None) -> list[str]:
    length = len(pair.prompt.tokens)
    names = list(tokens or [OTHER] * length) + ["answer"] * (len(pair.clean) - length)
    named = pair.named
    if not named and not tokens:
        named = {"changed": pair.changed, "END": [length - 1]}
    for name, own in named.items():
        if own and own[-1] + 1 < length:
            names[own[-1] + 1] = f"{name}+1"
    for name in sorted(named, key=lambda name: -len(named[name])):  # the narrowest name wins
        for position in named[name]:
            if position < len(names):
                names[position] = name
    return names


def attention_rows(
    view: ModelView,
    batching: Batching,
    sequences: Sequence[Tokens],
    marks: Sequence[Marks],
    queries: Int[Tensor, "batch layer head"],
) -> Float[Tensor, "batch layer head key"]:
    """Each head's attention from a token of its own, in one pass over the sequences."""
    found = torch.zeros(*queries.shape, max(map(len, sequences)))

    def saver(layer: int, chunk: range) -> Hook:
        own = queries[:, layer] - chunk.start
        rows, heads = ((own >= 0) & (own < len(chunk))).nonzero().T

        def save(pattern: Float[Tensor, "batch head query key"], hook: Any) -> None:
            chosen = pattern[rows, heads, own[rows, heads]]
            found[rows, layer, heads, : pattern.shape[-1]] = chosen.to(found)

        return attention_hook(layer, "pattern"), save

    batch = new_batch(view, batching, marks)
    batch.feed(sequences, observe=lambda chunk: [saver(x, chunk) for x in view.attention_layers])
    return found


def sinks(
    view: ModelView, pair: Pair, rows: Float[Tensor, "layer head key"]
) -> Bool[Tensor, " key"]:
    """The *sinks*: the keys on which heads rest their attention when they read nothing.

    That is the first token, unless the corruption changes it, and any other that most heads favour.
    """
    is_sink = rows[view.attention_layers].mean((0, 1)) > _SINK
    is_sink[0] = True
    is_sink[pair.changed] = False
    return is_sink
