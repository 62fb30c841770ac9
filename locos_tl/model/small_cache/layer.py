"""Rows as the layers of a `transformers` cache."""

import weakref
from typing import Any

import torch
from jaxtyping import Int
from torch import Tensor
from transformers.cache_utils import CacheLayerMixin

from locos_tl.errors import InputError
from locos_tl.model.small_cache.row import CacheRow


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
