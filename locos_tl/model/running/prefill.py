"""Read many prompts, computing what they have in common once."""

from collections.abc import Collection, Iterator, Sequence
from os.path import commonprefix
from typing import Any

from torch.nn.utils.rnn import pad_sequence

from locos_tl.model.intervening.head_edits import HeadSet, Intervention
from locos_tl.model.running.cached_batch import Batching, CachedBatch
from locos_tl.model.view.model_view import ModelView
from locos_tl.model.view.protocol import Tokens

_MAX_PADDING = 0.1  # of the longest prompt in a batch


def sharing_order(sequences: Sequence[Any]) -> list[int]:
    """The order in which each sequence has its longest common prefix with the one before it."""
    return sorted(range(len(sequences)), key=sequences.__getitem__)


def shared_length(view: ModelView, a: Tokens, b: Tokens) -> int:
    """The common prefix, or 0 where it would save less than a pass of its own costs."""
    length = len(commonprefix([list(a), list(b)]))
    return length if length >= view.batch_tokens // 32 else 0


def prefill(
    view: ModelView,
    batching: Batching,
    sequences: Sequence[Tokens],
    *,
    after: tuple[Tokens, CachedBatch] | None = None,
    intervention: Intervention | None = None,
    ablated: Sequence[HeadSet] | None = None,
    below: tuple[int, Sequence[CachedBatch]] | None = None,
    keep_residuals: Collection[int] = (),
    room: int = 0,
) -> list[CachedBatch]:
    """One single-row batch for each sequence.

    A sequence takes its prefix from the one before it (from `after`, for the first), so sorted
    sequences compute every prefix once. `below` gives a layer, and batches of the same
    sequences that agree with these up to that layer and kept its input. A sequence that is
    read alone is written in place, and keeps `room` for more tokens.
    """
    heads = ablated or [()] * len(sequences)
    layer, donors = below or (0, ())
    cached_rows: dict[int, CachedBatch] = {-1: after[1]} if after else {}
    shared = [0] * len(sequences)  # how many tokens each takes from the one before it
    previous = after[0] if after else ()
    for i, sequence in enumerate(sequences):
        if batching.share and heads[i] == heads[max(i - 1, 0)]:
            shared[i] = shared_length(view, previous, sequence)
        previous = sequence

    def read(cached: CachedBatch, indices: list[int]) -> None:
        done = cached.width
        start = None
        if layer and any(len(sequences[i]) > done for i in indices):
            inputs = [donors[i].residuals[layer][0, done:] for i in indices]
            start = (layer, pad_sequence(inputs, batch_first=True))
        is_alone = len(indices) == 1
        if is_alone and not layer and not keep_residuals:
            cached = CachedBatch.stack([cached], room=len(sequences[indices[0]]) - done + room)
        cached.feed(
            [sequences[i][done:] for i in indices],
            keep_residuals=[kept for kept in keep_residuals if kept > layer],
            start=start,
        )
        for row, i in enumerate(indices):
            cached_rows[i] = cached if is_alone else cached.row(row)
            if layer:
                cached_rows[i].past[:layer] = donors[i].past[:layer]
                cached_rows[i].states |= {k: x for k, x in donors[i].states.items() if k < layer}
                cached_rows[i].residuals |= {
                    k: x for k, x in donors[i].residuals.items() if k <= layer
                }

    fresh = {i: len(sequences[i]) for i, length in enumerate(shared) if not length}
    for group in similar_lengths(fresh, view.batch_tokens):
        read(CachedBatch.empty(view, batching, intervention, [heads[i] for i in group]), group)
    for i, length in enumerate(shared):
        if length:
            read(cached_rows[i - 1].row(0, length), [i])
    return [cached_rows[i] for i in range(len(sequences))]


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
