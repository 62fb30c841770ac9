"""The KV groups of a layer that have the same reach: what they hold, and their attention."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from einops import einsum
from jaxtyping import Bool, Float, Int
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from locos_tl.model.small_cache.layout import Reach
from locos_tl.model.view.protocol import KeysOrValues

Queries = Float[Tensor, "batch kv_head in_group query d_head"]
Seen = Bool[Tensor, "batch query key"]

_ROOM = 1 / 32  # spare positions, so that decoding seldom copies a whole group's cache


class Groups:
    """`index` picks their KV heads among the layer's."""

    def __init__(self, kv_heads: Sequence[int], reach: Reach) -> None:
        first = kv_heads[0]
        last = kv_heads[-1]
        are_adjacent = last - first + 1 == len(kv_heads)
        self.index = slice(first, last + 1) if are_adjacent else list(kv_heads)  # a slice is faster
        self.reach = reach
        self._store: Float[Tensor, "2 batch kv_head slot d_head"] | None = None  # keys, values
        self._length = 0

    @property
    def nbytes(self) -> int:
        return 0 if self._store is None else self._store[..., : self._length, :].nbytes

    def extended(
        self, keys: KeysOrValues, values: KeysOrValues, survivors: Int[Tensor, "batch kept"] | None
    ) -> tuple[KeysOrValues, KeysOrValues]:
        """What was held, and then the new. Of those, only the `survivors` are held from now on."""
        new = torch.stack([keys, values])
        if self._store is None:
            self._store = new[..., :0, :]
        if survivors is None:
            both = self._appended(self._store, new)
        else:
            both = torch.cat([self._store, new], dim=3)
            slots = survivors[:, None, :, None].expand(*both.shape[:3], -1, both.shape[4])
            self._store = both.gather(3, slots.to(both.device))
            self._length = survivors.shape[1]
        return both[0], both[1]

    def _appended(self, store: Tensor, new: Tensor) -> Tensor:
        start = self._length
        end = start + new.shape[3]
        if end > store.shape[3] or new.requires_grad:  # a backward pass needs the old one as it is
            room = new.new_empty(*new.shape[:3], int(end * _ROOM), new.shape[4])
            store = torch.cat([store[..., :start, :], new, room], dim=3)
        else:
            store[..., start:end, :] = new
        self._store = store
        self._length = end
        return store[..., :end, :]

    def reorder(self, rows: Int[Tensor, " batch"]) -> None:
        if self._store is not None:
            self._store = self._store[:, rows.to(self._store.device)]


class Softmax(NamedTuple):
    """How a model turns q · k into weights."""

    scale: float
    cap: float | None  # a soft-cap on the scores, as in Gemma-2
    sinks: Float[Tensor, "kv_head in_group"] | None  # a score for no key at all, as in gpt-oss

    def pattern(
        self, q: Queries, k: KeysOrValues, seen: Seen | None
    ) -> Float[Tensor, "batch kv_head in_group query key"]:
        scores = einsum(q, k, "b kv g q d, b kv k d -> b kv g q k").float() * self.scale
        if self.cap:
            scores = self.cap * torch.tanh(scores / self.cap)
        if seen is not None:
            hidden = ~seen[:, None, None].to(q.device)
            scores = scores.masked_fill(hidden, torch.finfo(scores.dtype).min)
        if self.sinks is None:
            return scores.softmax(-1)
        sinks = self.sinks[:, :, None, None].to(scores).expand(*scores.shape[:-1], 1)
        return torch.cat([scores, sinks], dim=-1).softmax(-1)[..., :-1]

    def attend(self, q: Queries, k: KeysOrValues, v: KeysOrValues, seen: Seen | None) -> Queries:
        if self.cap or self.sinks is not None:
            return weighted(self.pattern(q, k, seen), v)
        # A group's queries go in as one head's, so that no key is repeated.
        mask = None if seen is None else seen.repeat(1, q.shape[2], 1)[:, None].to(q.device)
        z = scaled_dot_product_attention(q.flatten(2, 3), k, v, mask, scale=self.scale)
        return z.unflatten(2, q.shape[2:4])


def weighted(
    pattern: Float[Tensor, "batch kv_head in_group query key"], v: KeysOrValues
) -> Queries:
    return einsum(pattern.to(v), v, "b kv g q k, b kv k d -> b kv g q d")
