"""`Batch`: sequences that the model has read so far, and can go on reading.

There are two kinds. A `CachedBatch` keeps keys and values, and is the usual one. Under a hook of
the user's, a `WholeBatch` keeps only the tokens, and reads them all again in each pass.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace
from typing import Any

from jaxtyping import Float, Int
from torch import Tensor

from locos_tl.errors import whole_number
from locos_tl.heads import Marks
from locos_tl.model import Hook, Tokens
from locos_tl.model.intervening.head_edits import Intervention
from locos_tl.model.view.model_view import ModelView

ChunkHooks = Callable[[range], list[Hook]]  # from the columns of a chunk to the hooks for it


@dataclass(frozen=True)
class Batching:
    """How work is cut up. It changes time and memory, and no result beyond rounding."""

    batch_size: int | None = None  # trials at a time
    chunk_size: int | None = None  # tokens at a time
    fuse: bool = True  # use fused attention where no pattern is needed
    share: bool = True  # compute once what several rows have in common
    last_resort: bool = False  # memory has run out, and nothing smaller is left to try

    def __post_init__(self) -> None:
        for name in ("batch_size", "chunk_size"):
            if getattr(self, name) is not None:
                whole_number(name, getattr(self, name), 1)

    def suited_to(self, view: ModelView) -> Batching:
        """This batching for a model: under a user's hook, nothing is batched or shared."""
        return replace(self, batch_size=1, share=False) if view.reads_whole else self


@dataclass
class Batch(ABC):
    """Sequences side by side, a row each.

    Attributes:
        intervention: Edits every token that is read from now on.
        per_row: What the intervention does in each row, such as which heads it ablates.
        marks: Of each row's prompt, by which an edit chooses its tokens.
    """

    view: ModelView
    batching: Batching
    intervention: Intervention | None
    per_row: list[Any]
    marks: list[Marks]

    @property
    @abstractmethod
    def lengths(self) -> list[int]:
        """How many tokens each row has read."""

    @property
    def width(self) -> int:
        """How many columns the rows take, with their padding."""
        return max(self.lengths)

    @abstractmethod
    def feed(
        self,
        sequences: Sequence[Tokens],
        columns: Sequence[int] = (),
        *,
        observe: ChunkHooks | None = None,
        edit: ChunkHooks | None = None,
        **options: Any,
    ) -> Float[Tensor, "batch column d_out"]:
        """Read one more sequence in each row, and give the logits at its `columns`, which ascend.

        After sequences of unequal length, take `row`s before reading on.

        Args:
            observe: Hooks that may be on any part of attention.
            edit: Hooks on parts that fused attention also has: not the scores or the pattern.
            options: With `unembed=False` the result is the final norm's output. `gradients=True`
                allows a backward pass. A `CachedBatch` has more, which only save work.
        """

    @abstractmethod
    def row(self, index: int, length: int | None = None) -> Batch:
        """One row as a batch of its own, as it stood after `length` tokens."""

    @abstractmethod
    def repeat(self, count: int) -> Batch:
        """A copy to read on in: of a single row `count` times, or of several rows once."""

    @abstractmethod
    def beside(self, others: Sequence[Any], room: int) -> Batch:
        """This single row and others of its kind, as one batch. Call `stacked`."""

    @abstractmethod
    def drop_rows(self, dropped: Collection[int]) -> list[int]:
        """Remove some rows, and return where each row that is left was before."""

    def under(self, intervention: Intervention, per_row: list[Any]) -> Batch:
        """The same rows, with an intervention on the tokens that they read from now on."""
        return replace(self, intervention=intervention, per_row=per_row)

    def step(self, tokens: Sequence[int]) -> Float[Tensor, "batch d_vocab"]:
        """Read one more token in each row, and give the logits of the next."""
        return self.feed([[token] for token in tokens], [0])[:, 0]

    def span(self, index: int, length: int) -> slice:
        """The columns of a row's first `length` tokens."""
        return slice(0, length)

    def edits(
        self, positions: Int[Tensor, "batch key"]
    ) -> tuple[list[Hook], dict[int, Float[Tensor, "batch head key"]]]:
        """The intervention's hooks, and what it adds to some layers' scores for those keys."""
        if self.intervention is None:
            return [], {}
        emphasis = self.intervention.emphasis(self.per_row)
        return self.intervention.hooks(self.per_row), emphasis.at(positions) if emphasis else {}


def stacked(rows: Sequence[Batch], room: int = 0) -> Batch:
    """Single rows as one batch, with `room` in its cache for that many more tokens."""
    return rows[0].beside(rows[1:], room)
