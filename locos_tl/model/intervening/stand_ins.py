"""A hook that overwrites an activation, also at some positions only, or with another prompt's."""

from collections.abc import Sequence
from typing import Any

import torch
from jaxtyping import Bool, Float
from torch import Tensor

from locos_tl.errors import InputError
from locos_tl.heads import token_positions
from locos_tl.model.intervening.head_edits import overwritten
from locos_tl.model.intervening.padding import Padding
from locos_tl.model.view.transfers import Sent


class StandIn:
    """A hook that overwrites an activation with a fixed value.

    Positions count each row's own tokens of the prompt, without its padding. A reply is left alone,
    whether it is read whole or a token at a time; but with no source, a negative position counts
    from the end of each pass.

    Args:
        name: What results call the hook.
        value: A constant, with one position; or a source's activations, for all rows or for each.
        heads: The heads to overwrite. None is for an MLP's output.
    """

    def __init__(
        self,
        name: str,
        value: Float[Tensor, "batch pos *rest"],
        heads: Bool[Tensor, " head"] | None,
        positions: Sequence[int] | None,
        has_source: bool,
        padding: Padding,
    ) -> None:
        self.__name__ = name
        self._value = Sent(value)
        self._heads = None if heads is None else Sent(heads[None])
        self._positions = positions
        self._source_length = value.shape[1] if has_source else None
        self._padding = padding
        self._longest = 0  # of the passes so far

    def __call__(self, x: Float[Tensor, "batch pos *rest"], hook: Any) -> Tensor:
        value = self._value.beside(x)
        if len(value) not in (1, len(x)):
            raise InputError(f"The source has {len(value)} prompts, and the batch {len(x)}.")
        heads = None if self._heads is None else self._heads.beside(x)
        if self._positions is None and self._source_length is None:
            return overwritten(x, value, heads=heads)

        position_at = torch.full(x.shape[:2], -1)  # of each token that is overwritten
        for row, columns in enumerate(self._padding.token_columns(x)):
            chosen = self._chosen(len(columns))
            position_at[row, [columns[at] for at in chosen]] = torch.tensor(
                chosen, dtype=torch.long
            )
        self._longest = max(self._longest, x.shape[1])
        if self._source_length:
            value = value[torch.arange(len(value))[:, None], position_at.clamp(min=0)]
        return overwritten(x, value, position_at >= 0, heads)

    def _chosen(self, length: int) -> list[int]:
        """The positions to overwrite, in a row of that many tokens."""
        source = self._source_length
        if length == 1 and self._longest > 1 and not self._padding.is_there:  # a token of a reply
            return [0] if source is None and -1 in (self._positions or [-1]) else []
        if source is not None and not source <= length <= max(source, self._longest + 1):
            raise InputError(
                f"The prompt has {length} tokens and the source {source}: they must have the same "
                "length."
            )
        return token_positions(self._positions or "all", source or length)
