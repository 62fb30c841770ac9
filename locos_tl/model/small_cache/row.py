"""One sequence's cache, which attends and then drops what is worth least; and such rows as the
layers of a `transformers` cache.

A prompt is read exactly. As soon as a layer has read it, that layer's entries compete with those of
the layers below, so the whole cache never exists. A reply is read from what is left, and every few
tokens the entries compete again.
"""

from __future__ import annotations

import copy
import weakref
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from itertools import islice, pairwise
from typing import Any, NamedTuple

import torch
from jaxtyping import Float, Int
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention
from transformers.cache_utils import CacheLayerMixin

from locos_tl.errors import InputError
from locos_tl.model.intervening.head_edits import Emphasis
from locos_tl.model.small_cache.group import (
    N_QUERIES,
    Grams,
    Group,
    Queries,
    Rule,
    Softmax,
    TokenWeights,
    Worth,
)

_BLOCK = 256  # queries whose pattern is formed at a time
FEWEST_SPARE = 8  # tokens that are read between two drops, if the budget has room for them
_SPARE_SHARE = 1 / 32  # of the budget, if that is more
_OVERDRAFT = 1.1  # times the budget, that may be held while the layers above have yet to read

NewPairs = Float[Tensor, "kv_head 2 new d_head"]


class LayerShape(NamedTuple):
    """What the cache needs to know of an attention layer."""

    n_groups: int
    window: int | None
    grams: Grams

    def heads_of(self, group: int) -> slice:
        size = len(self.grams) // self.n_groups
        return slice(group * size, (group + 1) * size)


@dataclass(frozen=True)
class Held:
    """A layer's groups after `length` tokens, with its last queries and the stream's size there."""

    groups: list[Group]
    length: int
    softmax: Softmax
    queries: Queries
    stream: Float[Tensor, " query"]


Kept = dict[int, list[Int[Tensor, " position"]]]  # by layer and group


class CacheRow:
    """The cache of one sequence, without padding. A copy shares its tensors, and goes on alone.

    Attributes:
        emphasis: What steering adds to attention scores, from the position `emphasis_from` on.
        drops: If it is not None, what was kept at each length is noted here. A row that has not
            reached those lengths yet repeats those drops as it gets there.
    """

    def __init__(self, rule: Rule, shapes: Mapping[int, LayerShape]) -> None:
        self.rule = rule
        self.shapes = shapes
        self.layers: dict[int, Held] = {}
        self.emphasis: Emphasis | None = None
        self.emphasis_from = 0
        self.drops: dict[int, Kept] | None = None
        self._next_drop = 0  # the length at which one is due
        self._worth: dict[int, list[Worth]] = {}  # of the layers that compete in this pass

    def copied(self) -> CacheRow:
        twin = copy.copy(self)
        twin.layers = dict(self.layers)
        return twin

    def __deepcopy__(self, memo: object) -> CacheRow:
        return self.copied()

    def rewound(self) -> CacheRow:
        """A row that reads the same tokens again in one pass, and makes the same `drops`."""
        twin = self.copied()
        twin.layers = {}
        return twin

    def adopt(self, rule: Rule) -> None:
        """Hold what another rule would hold now. This row must have kept everything."""
        self.rule = rule
        self._worth = {layer: self._judged(layer) for layer in self.layers}
        self._drop(self.layers[max(self.layers)].length)

    @property
    def nbytes(self) -> int:
        return sum(group.nbytes for held in self.layers.values() for group in held.groups)

    # Attending

    def attend(
        self, layer: int, q: Queries, new: NewPairs, softmax: Softmax
    ) -> Iterator[tuple[slice, Queries]]:
        """Read new tokens in one layer. Yields each group's heads and their z, to save memory."""
        if layer not in self.layers:
            groups = [Group.empty(new)] * len(new)
            self.layers[layer] = Held(groups, 0, softmax, q[:, :0], q.new_empty(0).float())
        held = self.layers[layer]
        start = held.length
        end = start + q.shape[1]
        drops = self.drops or {}
        cuts = {x for x in (self.emphasis_from, *drops) if start < x < end}
        groups = []
        for number, group in enumerate(held.groups):
            heads = self.shapes[layer].heads_of(number)
            z = []
            for first, stop in pairwise(sorted({start, *cuts, end})):
                own = slice(first - start, stop - start)
                room = max(0, self._next_drop - stop)
                group = group.extended(new[number, :, own], first, room)
                z.append(self._attended(layer, heads, group, q[heads, own], stop, softmax))
                if stop in drops:
                    slots = torch.searchsorted(group.positions, drops[stop][layer][number])
                    group = group.keeping(slots, self._summarises(layer), stop, 0)
            groups.append(group)
            yield heads, z[0] if len(z) == 1 else torch.cat(z, dim=1)
        queries = torch.cat([held.queries, q[:, -N_QUERIES:].detach()], dim=1)[:, -N_QUERIES:]
        self.layers[layer] = Held(groups, end, softmax, queries, held.stream)

    def _attended(
        self, layer: int, heads: slice, group: Group, q: Queries, end: int, softmax: Softmax
    ) -> Queries:
        """The z of one group's heads, at the last positions before `end`."""
        start = end - q.shape[1]
        added = None
        if self.emphasis and start >= self.emphasis_from and layer in self.emphasis.amounts:
            amounts = self.emphasis.amounts[layer][0, heads, None]
            added = (amounts * self.emphasis.holds(group.positions)).to(q.device)
        is_plain = not softmax.cap and softmax.sinks is None and end <= (softmax.window or end)
        if start == 0 and is_plain and added is None:
            return _fused(group, q, softmax.scale)

        blocks = []
        for first in range(0, q.shape[1], _BLOCK):
            block = q[:, first : first + _BLOCK]
            stop = start + first + block.shape[1]
            seen = group.without_last(end - stop)
            own = None if added is None else added[:, : seen.length]
            blocks.append(seen.weighted(seen.pattern(block, stop, softmax.of(heads), own)))
        return blocks[0] if len(blocks) == 1 else torch.cat(blocks, dim=1)

    # Dropping

    def settle(self, layer: int, stream: Float[Tensor, " new"]) -> None:
        """After a layer has attended, with the size of the stream at the new positions."""
        held = self.layers[layer]
        self.layers[layer] = replace(held, stream=torch.cat([held.stream, stream])[-N_QUERIES:])
        if held.length < self._next_drop:
            return
        self._worth = {**self._worth, layer: self._judged(layer)}
        n_entries = sum(len(worth) for groups in self._worth.values() for worth in groups)
        budget = self._budget(held.length, self.spare(held.length))
        if layer == max(self.shapes) or n_entries > _OVERDRAFT * budget:
            self._drop(held.length)

    @torch.no_grad()
    def _judged(self, layer: int) -> list[Worth]:
        """Tokens that have left a sliding window count as gone already."""
        held = self.layers[layer]
        shape = self.shapes[layer]
        window = shape.window or held.length
        stream = held.stream[-window:]
        worths = []
        for number, group in enumerate(held.groups):
            heads = shape.heads_of(number)
            queries = held.queries[heads, -window:]
            hidden = None
            if shape.window:
                hidden = torch.where(group.positions < held.length - window, -torch.inf, 0)[None]
            pattern = group.pattern(queries, held.length, held.softmax.of(heads), hidden)
            evidence = TokenWeights(group, held.length, pattern, shape.grams[heads], stream)
            worths.append(self.rule.standing(evidence, shape.window))
        return worths

    def spare(self, length: int) -> int:
        """How many tokens are read before the next drop.

        They need room in the budget. Where the sink and the recent tokens leave none, it is one.
        """
        spare = max(FEWEST_SPARE, int(_SPARE_SHARE * self.rule.keep * length))
        n_groups = sum(shape.n_groups for shape in self.shapes.values())
        protected = n_groups * (self.rule.sink + self.rule.recent)
        while spare > 1 and self._budget(length, spare) < protected:
            spare //= 2
        return spare

    def _budget(self, length: int, spare: int) -> float:
        """The entries that may be kept now, so that the share still holds at the next drop."""
        if self.rule.keep == 1:
            return torch.inf
        budget = 0.0
        for layer, shape in self.shapes.items():
            whole = min(length + spare, shape.window or length + spare)
            budget += shape.n_groups * (self.rule.keep * whole - spare - self._summarises(layer))
        return budget

    def _summarises(self, layer: int) -> bool:
        """Whether a layer keeps a summary. A sliding window does not: it would never leave."""
        return self.rule.summarises and not self.shapes[layer].window

    def _drop(self, length: int) -> None:
        """Keep the best of the layers that have been judged so far."""
        worths = [worth for groups in self._worth.values() for worth in groups]
        spare = self.spare(length)
        chosen = iter(_best(worths, self._budget(length, spare)))
        for layer, own_worths in self._worth.items():
            held = self.layers[layer]
            groups = []
            for number, slots in enumerate(islice(chosen, len(own_worths))):
                group = held.groups[number].keeping(slots, self._summarises(layer), length, spare)
                groups.append(group)
                of_the_summary = own_worths[number].new_full([group.first_token], -torch.inf)
                own_worths[number] = torch.cat([of_the_summary, own_worths[number][slots]])
            self.layers[layer] = replace(held, groups=groups)
        if len(self._worth) == len(self.shapes):
            self._worth = {}
            self._next_drop = length + spare
            if self.drops is not None:
                self.drops = {**self.drops, length: self.kept()}

    def kept(self) -> Kept:
        return {
            layer: [group.positions[group.first_token :] for group in held.groups]
            for layer, held in self.layers.items()
        }


def _fused(group: Group, q: Queries, scale: float) -> Queries:
    """Plain causal attention, for a group that holds just these queries' own tokens."""
    keys, values = group.pairs[:, None, None].expand(-1, 1, len(q), -1, -1)
    return scaled_dot_product_attention(q[None], keys, values, is_causal=True, scale=scale)[0]


def _best(worths: list[Worth], budget: float) -> list[Int[Tensor, " kept"]]:
    """Each group's slots among the best of all. The host waits for the device once."""
    together = torch.cat([worth.to(worths[0].device) for worth in worths])
    best = together.argsort(descending=True, stable=True)[: int(min(max(budget, 0), len(together)))]
    is_kept = (together == torch.inf).index_fill(0, best, True) & (together != -torch.inf)
    by_group = is_kept.split([len(worth) for worth in worths])
    counts = torch.stack([own.sum() for own in by_group]).tolist()
    return [
        own.byte().argsort(descending=True, stable=True)[:count].to(worth.device)
        for own, count, worth in zip(by_group, counts, worths, strict=True)
    ]


class Conversations:
    """What the layers of one cache share.

    Attributes:
        inputs: All that was read so far, with its padding: token ids, or their embeddings.
        rereads: Whether a new turn makes the model read them again. None leaves it to the block.
    """

    def __init__(self, decoder: Any, rows: list[CacheRow], rereads: bool | None = None) -> None:
        self.decoder = weakref.ref(decoder)
        self.rows = rows
        self.rereads = rereads
        self.inputs: Tensor | None = None
        self.is_being_read = False

    def take(self, rows: Int[Tensor, " row"]) -> None:
        if self.inputs is not None:
            self.rows = [
                self.rows[row].copied() for row in torch.arange(len(self.rows))[rows.cpu()].tolist()
            ]
            self.inputs = self.inputs[rows.to(self.inputs.device)]


class SmallLayer(CacheLayerMixin):
    """A model expects one tensor of keys from its cache, and we have none to give. So `update`
    hands the new keys on as they are, to our own attention function, which stores them.

    `transformers` moves rows layer by layer. Here the first layer does it for all.
    """

    is_sliding = False
    supports_early_init = False

    def __init__(self, conversations: Conversations, is_first: bool) -> None:
        super().__init__()
        self.conversations = conversations
        self._is_first = is_first
        self._length = 0

    def update(self, keys: Tensor, values: Tensor, *_: Any, **__: Any) -> tuple[Tensor, Tensor]:
        if not self.conversations.is_being_read:
            raise InputError("A compressed cache can be used only inside a compress block.")
        self._length += keys.shape[2]
        return keys, values

    def lazy_initialization(self, *_: Any) -> None:
        """Each row makes its own tensors."""

    def get_seq_length(self) -> int:
        return self._length

    def get_mask_sizes(self, query_length: int) -> tuple[int, int]:
        return self._length + query_length, 0

    def get_max_length(self) -> int:
        return -1  # no limit

    get_max_cache_shape = get_max_length  # its name in earlier releases

    def batch_select_indices(self, rows: Int[Tensor, " row"]) -> None:
        if self._is_first:
            self.conversations.take(torch.as_tensor(rows))

    reorder_cache = batch_select_indices

    def batch_repeat_interleave(self, repeats: int) -> None:
        self.reorder_cache(torch.arange(len(self.conversations.rows)).repeat_interleave(repeats))

    def reset(self) -> None:
        self._length = 0
        self.conversations.rows = []
        self.conversations.inputs = None

    def crop(self, *_: Any) -> None:
        raise InputError(
            "A compressed cache cannot be cropped, as what its last tokens pushed out is gone. So "
            "it cannot serve assisted or prompt-lookup decoding: decode greedily, by sampling or "
            "by beam search."
        )
