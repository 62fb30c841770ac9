"""How a pass adds its keys and values to the cache. Left alone, a layer copies all it holds."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, Literal, NamedTuple
from weakref import proxy

import torch
from torch import Tensor

from locos_tl.model.view.internals import Widened
from locos_tl.model.view.protocol import KeysOrValues

# "in place" needs each tensor to be a view with room after its end. "discard" is for a last pass.
Writing = Literal["copy", "in place", "discard"]


@contextmanager
def writing(cache: Any, how: Writing) -> Iterator[None]:
    """Replace the `update` of each layer of a `transformers` cache."""
    if how == "in place":
        for layer in cache.layers:
            layer.update = partial(_write_in_place, proxy(layer))
    if how != "discard":
        yield
        return
    joiner = _Joiner()
    for layer in cache.layers:
        layer.update = partial(joiner.update, layer.keys, layer.values)
    try:
        with torch.autograd.graph.saved_tensors_hooks(joiner.pack, _unpack):
            yield
    finally:
        joiner.latest.clear()  # the graph holds the joiner, in a cycle that Python cannot see


def _write_in_place(layer: Any, keys: Tensor, values: Tensor, *_: Any, **__: Any) -> Any:
    def extended(old: KeysOrValues, new: KeysOrValues) -> KeysOrValues:
        batch, n_kv_heads, length, d_head = old.shape
        both = old.as_strided((batch, n_kv_heads, length + new.shape[2], d_head), old.stride())
        both[:, :, length:] = new
        return both

    layer.keys = extended(layer.keys, keys)
    layer.values = extended(layer.values, values)
    return layer.keys, layer.values


class _CacheLayerKind(NamedTuple):
    """How to make a view of joined keys or values again."""

    old: KeysOrValues
    new: KeysOrValues
    view: tuple[Any, Any, int]  # size, stride and offset


class _Joiner:
    """Joins old and new for one layer at a time, and keeps neither result.

    A backward pass would keep every layer's, which is a second KV cache. It is given their parts
    instead, and joins them again when it reaches that layer.
    """

    def __init__(self) -> None:
        self.latest: list[tuple[Tensor, Tensor, Tensor]] = []  # joined, old, new

    def update(
        self, old_keys: Tensor, old_values: Tensor, keys: Tensor, values: Tensor, *_: Any, **__: Any
    ) -> tuple[KeysOrValues, KeysOrValues]:
        self.latest.clear()
        for old, new in ((old_keys, keys), (old_values, values)):
            self.latest.append((torch.cat([old, new], dim=2), old, new.detach()))
        return self.latest[0][0], self.latest[1][0]

    def pack(self, saved: Tensor) -> Tensor | _CacheLayerKind:
        for joined, old, new in [] if isinstance(saved, Widened) else self.latest:
            same = saved.untyped_storage().data_ptr() == joined.untyped_storage().data_ptr()
            if same and joined.numel() and joined.is_contiguous():
                return _CacheLayerKind(
                    old, new, (saved.shape, saved.stride(), int(saved.storage_offset()))
                )
        return saved.detach()


def _unpack(packed: Tensor | _CacheLayerKind) -> Tensor:
    if isinstance(packed, Tensor):
        return packed
    return torch.cat([packed.old, packed.new], dim=2).as_strided(*packed.view)
