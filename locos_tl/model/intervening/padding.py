"""Where the padding is in a batch that the user runs. A hook is not told, so we watch the pass."""

from collections.abc import Sequence
from typing import Any

import torch
from jaxtyping import Bool, Float
from torch import Tensor

from locos_tl.model.view.model_view import ModelView
from locos_tl.model.view.protocol import Hook


class Padding:
    """The padding of the current pass: that of its attention mask, or else its last pad tokens.

    TransformerLens makes no mask for a batch that is padded on the right, as none is needed.
    """

    def __init__(self, view: ModelView) -> None:
        self._model = view.model
        self._is_token: Bool[Tensor, "batch pos"] | None = None  # None if all are

    @property
    def is_there(self) -> bool:
        return self._is_token is not None

    def token_columns(self, x: Float[Tensor, "batch pos *rest"]) -> list[Sequence[int]]:
        """The columns of each row's own tokens."""
        if self._is_token is None or self._is_token.shape != x.shape[:2]:
            return [range(x.shape[1])] * len(x)
        return [row.nonzero().flatten().tolist() for row in self._is_token]

    def hook(self) -> Hook:
        """The hook that finds the padding of each pass."""

        def find_padding(embeddings: Float[Tensor, "batch pos d_model"], hook: Any) -> None:
            self._is_token = None
            if embeddings.shape[1] == 1:
                return
            self._note(self._before_the_last_pads(embeddings))

            def read_the_mask(block: Any, args: tuple[Any, ...], options: dict[str, Any]) -> None:
                handle.remove()
                is_token = _unmasked(args, options)
                if is_token is not None and not is_token.all():
                    self._note(is_token[:, -embeddings.shape[1] :].expand(len(embeddings), -1))

            first_block = self._model.blocks[0]
            handle = first_block.register_forward_pre_hook(read_the_mask, with_kwargs=True)

        return "hook_embed", find_padding

    def _note(self, is_token: Bool[Tensor, "batch pos"]) -> None:
        self._is_token = None if is_token.all() else is_token.cpu()

    def _before_the_last_pads(self, embeddings: Tensor) -> Bool[Tensor, "batch pos"]:
        """The longest row has no padding, so pad tokens at its end are text."""
        pad = getattr(self._model.tokenizer, "pad_token_id", None)
        rows, width, _ = embeddings.shape
        if pad is None or rows == 1:
            return torch.ones(rows, width, dtype=torch.bool)
        pad_embedding = self._model.embed.W_E[pad].to(embeddings)
        # Some models scale their embeddings, which leaves every sign as it is.
        is_pad = (embeddings.sign() == pad_embedding.sign()).all(-1).cpu()
        n_pads = is_pad.flip(1).cumprod(1).sum(1)
        return torch.arange(width) < (width - n_pads + n_pads.min())[:, None]


def _unmasked(args: tuple[Any, ...], options: dict[str, Any]) -> Bool[Tensor, "batch key"] | None:
    """The tokens that a block's mask lets attend to themselves; None if it got no mask."""
    positional = (x for x in args if isinstance(x, Tensor) and x.ndim == 4)
    mask = options.get("attention_mask", next(positional, None))
    if not isinstance(mask, Tensor):
        return None
    if mask.ndim == 2:
        return mask != 0
    n_queries, n_keys = mask.shape[2:]
    own_keys = mask[:, 0].diagonal(max(0, n_keys - n_queries), 1, 2)
    return own_keys if mask.dtype == torch.bool else own_keys == 0
