"""Rotary embeddings whose frequencies follow from a sequence's length: LongRoPE and dynamic RoPE.

They take that length from the longest position of each pass, so a sequence that is read in pieces
would get several sets of frequencies. We pin them to those of one pass over the whole sequence.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch

from locos_tl.model.view import internals
from locos_tl.model.view.undo import undone


class Rotary:
    """`plain_up_to` is the longest sequence with the usual frequencies, and `limit` of any."""

    def __init__(self, module: Any, parameters: dict[str, Any], n_ctx: int) -> None:
        self.module = module
        self._kind = parameters["rope_type"]
        self._length = 1
        self.is_dynamic = self._kind == "dynamic"
        if self.is_dynamic:
            self.plain_up_to = n_ctx
            self.limit = int(n_ctx * parameters["factor"])
        else:
            self.plain_up_to = parameters["original_max_position_embeddings"]
            self.limit = n_ctx

    def pin_for(self, length: int) -> int:
        """One number for all lengths that have the same frequencies."""
        if length <= self.plain_up_to:
            return 1
        return length if self.is_dynamic else self.limit

    @contextmanager
    def pinned(self, length: int) -> Iterator[None]:
        with undone(partial(self._choose_frequencies, self._length)):
            self._choose_frequencies(length)
            with internals.swapped(self.module, "rope_type", "default"):
                yield

    def _choose_frequencies(self, length: int) -> None:
        """Dynamic RoPE remembers a longer sequence until it has seen a short one."""
        like = self.module.inv_freq
        with internals.swapped(self.module, "rope_type", self._kind):
            for last_position in (0, length - 1):
                self.module(like, torch.tensor([[last_position]], device=like.device))
        self._length = length


def length_dependent(root: torch.nn.Module, config: Any, n_ctx: int) -> Rotary | None:
    """The model's rotary embedding, if it is of that kind."""
    parameters = getattr(config, "rope_parameters", None) or {}
    if parameters.get("rope_type") not in ("longrope", "dynamic"):
        return None
    [module] = {x for x in root.modules() if "rope_type" in vars(x) and hasattr(x, "inv_freq")}
    return Rotary(module, parameters, n_ctx)
