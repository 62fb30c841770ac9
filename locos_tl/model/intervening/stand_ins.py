"""A hook that overwrites an activation, also at some positions only, or with another prompt's."""

from collections.abc import Sequence
from typing import Any

from jaxtyping import Float
from torch import Tensor

from locos_tl.errors import InputError
from locos_tl.model.intervening.head_edits import without_gates
from locos_tl.model.intervening.padding import Padding
from locos_tl.model.view.transfers import Sent, as_index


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
        heads: list[int] | None,
        positions: Sequence[int] | None,
        has_source: bool,
        padding: Padding,
    ) -> None:
        self.__name__ = name
        self._value = Sent(value)
        self._heads = heads
        self._positions = positions
        self._source_length = value.shape[1] if has_source else None
        self._padding = padding
        self._longest = 0  # of the passes so far

    def __call__(self, x: Float[Tensor, "batch pos *rest"], hook: Any) -> Tensor:
        value = self._value.beside(x)
        if len(value) not in (1, len(x)):
            raise InputError(f"The source has {len(value)} prompts, and the batch {len(x)}.")
        edited = x.clone()
        padded_rows = self._padding.token_columns(x)
        if padded_rows is None:
            self._overwrite(edited, value, range(x.shape[1]))
        for row, columns in enumerate(padded_rows or ()):
            own = value.expand(len(x), *value.shape[1:])[row, None]
            self._overwrite(edited[row, None], own, columns)
        self._longest = max(self._longest, x.shape[1])
        return edited

    def _overwrite(self, x: Tensor, value: Tensor, token_columns: Sequence[int]) -> None:
        positions = self._chosen(len(token_columns))
        columns = as_index([token_columns[position] for position in positions])
        if self._source_length:
            value = value[:, as_index(positions)]
        if self._heads is None:
            x[:, columns] = value
        for head in self._heads or ():
            without_gates(x, value.shape[2])[:, columns, head] = value[:, :, head]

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
        end = source or length
        if self._positions is None:
            return list(range(end))
        if outside := [position for position in self._positions if not -end <= position < end]:
            raise InputError(f"Position {outside[0]} is not among the prompt's {end} tokens.")
        return [position % end for position in self._positions]
