"""A hook that overwrites an activation, also at some positions only, or with another prompt's."""

from collections.abc import Sequence
from typing import Any

from jaxtyping import Float
from torch import Tensor

from locos_tl.errors import InputError
from locos_tl.model.intervening.head_edits import without_gates
from locos_tl.model.view.transfers import Sent, as_index


class StandIn:
    """Positions are those of the prompt. A reply, whether it is read whole or a token at a time
    from a KV cache, is left alone; but with no source, a negative one counts from each pass's end.

    Args:
        value: A constant, with one position; or a source's activations, for all rows or for each.
        heads: The heads to overwrite, of `n_heads`. None is for an MLP's output.
    """

    def __init__(
        self,
        value: Float[Tensor, "batch pos *rest"],
        heads: list[int] | None,
        n_heads: int,
        positions: Sequence[int] | None,
        has_source: bool,
    ) -> None:
        self._value = Sent(value)
        self._heads = heads
        self._n_heads = n_heads
        self._positions = positions
        self._source_length = value.shape[1] if has_source else None
        self._longest = 0  # of the passes so far

    def __call__(self, x: Float[Tensor, "batch pos *rest"], hook: Any) -> Tensor:
        columns = as_index(self._columns(x.shape[1]))
        value = self._value.beside(x)
        if len(value) not in (1, len(x)):
            raise InputError(f"The source has {len(value)} prompts, and the batch {len(x)}.")
        if self._source_length:
            value = value[:, columns]
        edited = x.clone()
        if self._heads is None:
            edited[:, columns] = value
        for head in self._heads or ():
            without_gates(edited, self._n_heads)[:, columns, head] = value[:, :, head]
        return edited

    def _columns(self, length: int) -> list[int]:
        source = self._source_length
        if length == 1 and self._longest > 1:  # a token of a reply
            return [0] if source is None and -1 in (self._positions or [-1]) else []
        if source is not None and not source <= length <= max(source, self._longest + 1):
            raise InputError(
                f"The prompt has {length} tokens and the source {source}: they must have the same "
                "length."
            )
        self._longest = max(self._longest, length)
        end = source or length
        if self._positions is None:
            return list(range(end))
        if outside := [position for position in self._positions if not -end <= position < end]:
            raise InputError(f"Position {outside[0]} is not among the prompt's {end} tokens.")
        return [position % end for position in self._positions]
