"""One attention layer's part of a `transformers` cache, split by reach."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from jaxtyping import Float, Int
from torch import Tensor
from transformers.cache_utils import CacheLayerMixin

from locos_tl.errors import InputError
from locos_tl.model.small_cache.groups import Groups, Softmax, weighted
from locos_tl.model.small_cache.layout import Layout, Reach
from locos_tl.model.view.protocol import KeysOrValues

Heads = Float[Tensor, "batch head query d_head"]

_BLOCK = 256  # new tokens at a time: a limited group never holds more than these beyond its reach


class Attended(NamedTuple):
    z: Heads
    from_watched: Heads | None  # the part of z that comes from the watched positions


class SplitLayer(CacheLayerMixin):
    """A model expects one tensor of keys from its cache, and we have none to give. So `update`
    hands the new keys on as they are, and `attend` both stores them and attends."""

    is_sliding = False
    supports_early_init = False

    def __init__(self, reaches: Sequence[Reach], owner: Any) -> None:
        """`reaches` has one for each KV head. Only while `owner.is_open` can the layer be used."""
        super().__init__()
        self.owner = owner
        self.length = 0
        self._n_kv_heads = len(reaches)
        self._groups = [
            Groups([head for head, own in enumerate(reaches) if own == reach], reach)
            for reach in dict.fromkeys(reaches)
        ]

    @property
    def nbytes(self) -> int:
        return sum(groups.nbytes for groups in self._groups)

    def attend(
        self,
        layout: Layout,
        softmax: Softmax,
        q: Heads,
        k: KeysOrValues,
        v: KeysOrValues,
        watched: Int[Tensor, " position"] | None,
    ) -> Attended:
        queries = q.unflatten(1, (self._n_kv_heads, -1))
        z = torch.empty_like(queries)
        from_watched = None if watched is None else torch.empty_like(queries)
        for groups in self._groups:
            own = groups.index
            own_softmax = softmax
            if softmax.sinks is not None:
                own_softmax = softmax._replace(sinks=softmax.sinks[own])
            for start in range(0, q.shape[2], _BLOCK):
                end = min(start + _BLOCK, q.shape[2])
                view = layout.view(groups.reach, range(self.length + start, self.length + end))
                new = (slice(None), own, ..., slice(start, end), slice(None))
                keys, values = groups.extended(k[new], v[new], view.survivors)
                z[new] = own_softmax.attend(queries[new], keys, values, view.seen)
                if watched is not None and from_watched is not None:
                    pattern = own_softmax.pattern(queries[new], keys, view.seen)
                    is_watched = torch.isin(view.positions, watched)[:, None, None, None]
                    from_watched[new] = weighted(pattern * is_watched.to(pattern), values)
        self.length += q.shape[2]
        return Attended(
            z.flatten(1, 2), None if from_watched is None else from_watched.flatten(1, 2)
        )

    # What `transformers` asks of a layer

    def update(self, keys: Tensor, values: Tensor, *_: Any, **__: Any) -> tuple[Tensor, Tensor]:
        if not self.owner.is_open:
            raise InputError("A compressed cache can be used only in the block that made it.")
        return keys, values

    def lazy_initialization(self, *_: Any) -> None:
        """Each group makes its store when it first has keys."""

    def get_seq_length(self) -> int:
        return self.length

    def get_mask_sizes(self, query_length: int) -> tuple[int, int]:
        return self.length + query_length, 0

    def get_max_length(self) -> int:
        return -1  # no limit

    get_max_cache_shape = get_max_length  # its name in earlier releases

    def reorder_cache(self, beams: Int[Tensor, " batch"]) -> None:
        for groups in self._groups:
            groups.reorder(beams)

    def crop(self, *_: Any) -> None:
        raise InputError(
            "A compressed cache cannot take tokens back, as what they pushed out is gone. So it "
            "cannot serve assisted or prompt-lookup decoding: decode greedily, by sampling or by "
            "beam search."
        )

    reset = crop
