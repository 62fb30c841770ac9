"""From prompts to replies. `prefill` reads prompts, and computes what they share only once.
`decode`, the one decoder, takes sequences that have been read and a way to choose tokens.
"""

from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import replace
from os.path import commonprefix
from typing import Any, Protocol
from weakref import WeakSet

import torch
from jaxtyping import Float
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from locos_tl.errors import ModelError, warn
from locos_tl.heads import Choice, Marks
from locos_tl.model import Model, Tokens
from locos_tl.model.intervening.head_edits import Intervention
from locos_tl.model.running.batch import Batch, Batching, stacked
from locos_tl.model.running.cached_batch import ROOM, CachedBatch
from locos_tl.model.running.whole import WholeBatch
from locos_tl.model.text.reply import Reply
from locos_tl.model.view.model_view import ModelView

_MAX_PADDING = 0.1  # of the longest prompt in a batch
_told_of_edit: WeakSet[Model] = WeakSet()


def sharing_order(sequences: Sequence[Any]) -> list[int]:
    """The order in which each sequence has its longest common prefix with the one before it."""
    return sorted(range(len(sequences)), key=sequences.__getitem__)


def shared_length(view: ModelView, a: Tokens, b: Tokens) -> int:
    """The common prefix, or 0 where it would save less than a pass of its own costs."""
    length = len(commonprefix([list(a), list(b)]))
    return length if length >= view.batch_tokens // 32 else 0


def _edited_alike(choices: Sequence[Choice], a: Marks, b: Marks, length: int) -> int:
    """How many of two prompts' first tokens, at most `length`, the edits choose alike."""
    positions = torch.arange(length)
    differ = [a.holds(choice, positions) != b.holds(choice, positions) for choice in choices]
    return min([length, *(int(x.nonzero()[0]) for x in differ if x.any())])


def new_batch(view: ModelView, batching: Batching, marks: Sequence[Marks]) -> Batch:
    """A batch that has read nothing, with a row for each prompt's marks. It is of the kind that the
    model's hooks allow.
    """
    _require_the_whole_cache(view)
    if view.reads_whole:
        rows = [_whole(view, batching, [], own, None, ()) for own in marks]
        return stacked(rows)
    return CachedBatch.empty(view, batching, marks)


def _whole(
    view: ModelView, batching: Batching, tokens: Tokens, marks: Marks, intervention: Any, own: Any
) -> WholeBatch:
    if view.has_plain_hooks and view.model not in _told_of_edit:
        _told_of_edit.add(view.model)
        warn(
            "Under a plain hook nothing is batched or cached, which is right but slow. If the hook "
            "treats each token on its own, locos_tl.edit does the same at full speed."
        )
    alone = batching.suited_to(view)
    return WholeBatch(view, alone, intervention, [own], [marks], [list(tokens)], [0])


def _require_the_whole_cache(view: ModelView) -> None:
    if view.small_cache is not None:
        raise ModelError(
            "This needs the whole KV cache, which is not there inside a compress block: "
            "call it outside the block."
        )


def prefill(
    view: ModelView,
    batching: Batching,
    sequences: Sequence[Tokens],
    marks: Sequence[Marks],
    *,
    after: tuple[Tokens, Batch] | None = None,
    intervention: Intervention | None = None,
    per_row: Sequence[Any] | None = None,
    below: tuple[int, Sequence[Any]] | None = None,
    keep_residuals: Collection[int] = (),
    room: int = 0,
) -> list[Batch]:
    """Read the sequences, and give a single-row batch for each.

    A sequence takes its prefix from the one before it, so sorted ones compute each prefix once.

    Args:
        marks: Of the prompt that each sequence is the start of.
        after: Tokens and a batch that has read them, from which the first takes its prefix.
        below: A layer, and for each sequence a *donor*: a batch that has read the same tokens,
            computed the same below that layer, and kept its input. Those layers are not run.
        keep_residuals: The layers whose inputs are kept, so that these batches can be donors.
        room: For more tokens, after a sequence that is read alone.
    """
    _require_the_whole_cache(view)
    per_row = per_row or [()] * len(sequences)
    if view.reads_whole:
        each = zip(sequences, marks, per_row, strict=True)
        return [
            _whole(view, batching, x, its_marks, intervention, own) for x, its_marks, own in each
        ]

    layer, donors = below or (0, ())
    rows: dict[int, Any] = {-1: after[1]} if after else {}
    shared = [0] * len(sequences)  # how many tokens each takes from the one before it
    choices = [*view.choices, *getattr(intervention, "choices", ())]
    previous, their_marks = (after[0], after[1].marks[0]) if after else ((), marks[0])
    for i, sequence in enumerate(sequences):
        if batching.share and per_row[i] == per_row[max(i - 1, 0)]:
            alike = _edited_alike(choices, their_marks, marks[i], len(sequence))
            shared[i] = shared_length(view, previous, sequence[:alike])
        previous, their_marks = sequence, marks[i]

    def read(cached: CachedBatch, indices: list[int]) -> None:
        done = cached.width
        start = None
        if layer and any(len(sequences[i]) > done for i in indices):
            inputs = [donors[i].residuals[layer][0, done:] for i in indices]
            start = (layer, pad_sequence(inputs, batch_first=True))
        is_alone = len(indices) == 1
        if is_alone and not layer and not keep_residuals:
            cached = cached.beside([], room=len(sequences[indices[0]]) - done + room)
        kept = [other for other in keep_residuals if other > layer]
        cached.feed([sequences[i][done:] for i in indices], keep_residuals=kept, start=start)
        for row, i in enumerate(indices):
            rows[i] = cached if is_alone else cached.row(row)
            if layer:
                rows[i].take_layers_below(layer, donors[i])

    fresh = {i: len(sequences[i]) for i, length in enumerate(shared) if not length}
    for group in similar_lengths(fresh, view.batch_tokens):
        own_marks, own_rows = ([x[i] for i in group] for x in (marks, per_row))
        read(CachedBatch.empty(view, batching, own_marks, intervention, own_rows), group)
    for i, length in enumerate(shared):
        if length:
            read(replace(rows[i - 1].row(0, length), marks=[marks[i]]), [i])
    return [rows[i] for i in range(len(sequences))]


def similar_lengths(lengths: dict[int, int], budget: int) -> Iterator[list[int]]:
    """Batches of the keys that need little padding, and hold at most `budget` tokens or one key."""
    group: list[int] = []
    for i in sorted(lengths, key=lambda i: -lengths[i]):
        longest = lengths[group[0]] if group else 0
        too_short = lengths[i] < (1 - _MAX_PADDING) * longest
        if too_short or longest * (len(group) + 1) > budget:
            yield group
            group = []
        group.append(i)
    if group:
        yield group


class Decodable(Protocol):
    """Sequences that are read side by side, a token at a time."""

    def step(self, tokens: Sequence[int]) -> Float[Tensor, "row d_vocab"]:
        """Read one more token in each row, and give the logits of the next."""

    def drop_rows(self, dropped: Collection[int]) -> list[int]:
        """Remove some rows, and return where each row that is left was before."""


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
