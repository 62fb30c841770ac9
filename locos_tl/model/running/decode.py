"""The one decoder. It is given sequences that the model has read, and a way to choose tokens."""

from collections.abc import Callable, Collection, Sequence
from typing import Any, Protocol

from jaxtyping import Float
from torch import Tensor

from locos_tl.model.running.batch import Batch, stacked
from locos_tl.model.running.cached_batch import ROOM
from locos_tl.model.text.reply import Reply


class Decodable(Protocol):
    """Sequences that are read side by side, a token at a time."""

    def step(self, tokens: Sequence[int]) -> Float[Tensor, "row d_vocab"]:
        """Read one more token in each row, and give the logits of the next."""

    def drop_rows(self, dropped: Collection[int]) -> list[int]:
        """Returns where each row that is left was before."""


class Growing(Protocol):
    """What a row is decoded into, such as a `Reply`."""

    @property
    def done(self) -> bool: ...

    @property
    def last_token(self) -> int: ...

    def add(self, token: int) -> None: ...


# From the batch, the replies that its rows now stand for and their last tokens, to the next tokens.
Choose = Callable[[Any, list[int], list[int]], Sequence[int]]


def greedy(batch: Decodable, replies: list[int], tokens: list[int]) -> Sequence[int]:
    return batch.step(tokens).argmax(-1).tolist()


def decode(
    batch: Decodable, replies: Sequence[Growing], choose: Choose = greedy, leave: int = 0
) -> list[int]:
    """Add tokens until at most `leave` replies are unfinished, and return which those are.

    Each row must have read all before its reply's `last_token`. It leaves the batch once done.
    """
    going = list(range(len(replies)))
    while len(going) > leave:
        chosen = choose(batch, going, [replies[index].last_token for index in going])
        for index, token in zip(going, chosen, strict=True):
            replies[index].add(token)
        finished = [row for row, index in enumerate(going) if replies[index].done]
        going = [going[row] for row in batch.drop_rows(finished)]
    return going


def finish(rows: list[Batch], replies: Sequence[Reply], leave: int = 0) -> dict[int, Batch]:
    """Decode greedily from single rows, and return the rows of the unfinished replies by index.

    A row may have read past its reply. The list is emptied, so that its memory can go.
    """
    waiting = {i: x.row(0, replies[i].read) for i, x in enumerate(rows) if not replies[i].done}
    rows.clear()
    if len(waiting) <= leave:
        return waiting
    indices = list(waiting)
    batch = stacked([waiting.pop(index) for index in indices], room=ROOM)
    left = decode(batch, [replies[index] for index in indices], leave=leave)
    return {indices[place]: batch.row(row) for row, place in enumerate(left)}
