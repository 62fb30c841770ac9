"""Which positions a KV group holds, and which of them a query sees.

Both follow from the attention mask alone, so they are worked out once a pass, for all layers.
"""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from jaxtyping import Bool, Int
from torch import Tensor

Positions = Int[Tensor, "batch pos"]  # counted without padding
NOWHERE = -1  # the position of padding, and of a slot that holds nothing


@dataclass(frozen=True)
class Reach:
    """A query sees the first `sink` tokens and the last `recent`, within its layer's `window`."""

    sink: int = 0
    recent: int | None = None  # None for all
    window: int | None = None  # the model's own, in a sliding-window layer

    @property
    def is_whole(self) -> bool:
        return self.recent is None and self.window is None

    def sees(self, queries: Positions, keys: Positions) -> Bool[Tensor, "batch query key"]:
        queries = queries[:, :, None]
        keys = keys[:, None, :]
        seen = (keys != NOWHERE) & (keys <= queries)
        if self.recent is not None:
            seen &= (keys < self.sink) | (keys > queries - self.recent)
        if self.window is not None:
            seen &= keys > queries - self.window
        return seen


class View(NamedTuple):
    """What a block of new tokens attends to: the keys that were held before it, then its own."""

    positions: Positions
    seen: Bool[Tensor, "batch query key"] | None  # None if every query sees every key
    survivors: Int[Tensor, "batch kept"] | None  # the keys to hold on to; None for all


class Layout:
    """The positions of one pass: all that were read before it, and its own."""

    def __init__(self, real: Bool[Tensor, "batch pos"]) -> None:
        self.real = real
        self._queries = real.cumsum(-1) - 1
        self._keys = self._queries.masked_fill(~real, NOWHERE)
        self._is_padded = not real.all()
        self._views: dict[tuple[Reach, range], View] = {}

    def view(self, reach: Reach, block: range) -> View:
        if reach.is_whole:  # its masks are too large to keep
            return self._whole(block)
        if (reach, block) not in self._views:
            self._views[reach, block] = self._limited(reach, block)
        return self._views[reach, block]

    def _whole(self, block: range) -> View:
        keys = self._keys[:, : block.stop]
        if len(block) == 1 and not self._is_padded:
            return View(keys, None, None)
        return View(keys, Reach().sees(self._queries[:, block], keys), None)

    def _limited(self, reach: Reach, block: range) -> View:
        keys = torch.cat([self._held(reach, block.start), self._keys[:, block]], dim=1)
        seen = reach.sees(self._queries[:, block], keys)
        return View(keys, seen, _to_the_right(seen[:, -1]))

    def _held(self, reach: Reach, length: int) -> Positions:
        """After `length` columns a group holds what the last of them saw."""
        keys = self._keys[:, :length]
        if not length:
            return keys
        seen = reach.sees(self._queries[:, [length - 1]], keys)[:, 0]
        return keys.masked_fill(~seen, NOWHERE).gather(1, _to_the_right(seen))


def _to_the_right(chosen: Bool[Tensor, "batch key"]) -> Int[Tensor, "batch kept"]:
    """Each row's chosen indices, in order. A row with fewer than the others begins with fillers."""
    n_dropped = chosen.shape[1] - int(chosen.sum(-1).max())
    return chosen.byte().argsort(dim=1, stable=True)[:, n_dropped:]
