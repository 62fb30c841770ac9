"""Read many prompts, computing what they have in common once."""

from collections.abc import Collection, Iterator, Sequence
from os.path import commonprefix
from typing import Any

from torch.nn.utils.rnn import pad_sequence

from locos_tl.errors import ModelError
from locos_tl.model.intervening.head_edits import Intervention
from locos_tl.model.running.batch import Batch, Batching
from locos_tl.model.running.cached_batch import CachedBatch
from locos_tl.model.running.whole import WholeBatch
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


def new_batch(view: ModelView, batching: Batching, n_rows: int = 1) -> Batch:
    """A batch that has read nothing, of the kind that the model's hooks allow."""
    _require_the_whole_cache(view)
    per_row = [()] * n_rows
    if view.reads_whole:
        return WholeBatch(
            view, batching.suited_to(view), None, per_row, [[]] * n_rows, [0] * n_rows
        )
    return CachedBatch.empty(view, batching, None, per_row)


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
        after: Tokens and a batch that has read them, from which the first takes its prefix.
        below: A layer, and for each sequence a *donor*: a batch that has read the same tokens,
            computed the same below that layer, and kept its input. Those layers are not run.
        keep_residuals: The layers whose inputs are kept, so that these batches can be donors.
        room: For more tokens, after a sequence that is read alone.
    """
    _require_the_whole_cache(view)
    per_row = per_row or [()] * len(sequences)
    if view.reads_whole:
        alone = batching.suited_to(view)
        both = zip(sequences, per_row, strict=True)
        return [WholeBatch(view, alone, intervention, [own], [list(x)], [0]) for x, own in both]

    layer, donors = below or (0, ())
    rows: dict[int, Any] = {-1: after[1]} if after else {}
    shared = [0] * len(sequences)  # how many tokens each takes from the one before it
    previous = after[0] if after else ()
    for i, sequence in enumerate(sequences):
        if batching.share and per_row[i] == per_row[max(i - 1, 0)]:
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
            cached = cached.beside([], room=len(sequences[indices[0]]) - done + room)
        kept = [other for other in keep_residuals if other > layer]
        cached.feed([sequences[i][done:] for i in indices], keep_residuals=kept, start=start)
        for row, i in enumerate(indices):
            rows[i] = cached if is_alone else cached.row(row)
            if layer:
                rows[i].take_layers_below(layer, donors[i])

    fresh = {i: len(sequences[i]) for i, length in enumerate(shared) if not length}
    for group in similar_lengths(fresh, view.batch_tokens):
        read(CachedBatch.empty(view, batching, intervention, [per_row[i] for i in group]), group)
    for i, length in enumerate(shared):
        if length:
            read(rows[i - 1].row(0, length), [i])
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
