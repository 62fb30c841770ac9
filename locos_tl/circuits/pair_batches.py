"""A task's pairs in batches, as replays that all work on edges runs on."""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from locos_tl.data.pair import Pair
from locos_tl.model.intervening.edges import replays_for_edges, require_a_sum
from locos_tl.model.intervening.graph import Graph
from locos_tl.model.intervening.replay import Readout, TwinReplays
from locos_tl.model.running.batch import Batching
from locos_tl.model.view.model_view import ModelView

_WRITE_NUMBERS = 2**27  # of all senders' writes in a batch

Readouts = Callable[[ModelView, Sequence[Pair]], list[Readout]]


class PairBatch(NamedTuple):
    indices: list[int]  # of its pairs
    weight: float  # in a pair's mean over its steps, which a user's hook puts in separate batches
    runs: TwinReplays

    @property
    def start(self) -> int:
        """The position at which the replays begin."""
        return self.runs.clean.prefix.width


def metrics(view: ModelView, pairs: Sequence[Pair]) -> list[Readout]:
    return [pair.readout(view) for pair in pairs]


def batches(
    view: ModelView,
    graph: Graph,
    batching: Batching,
    pairs: Sequence[Pair],
    readouts: Readouts = metrics,
    needed: int | None = None,
) -> Iterator[PairBatch]:
    """The pairs in batches, the longest first. `readouts` says how they are measured.

    The replays begin where the prompts part, or earlier if that position is `needed`.
    """
    fit = _WRITE_NUMBERS // (len(graph.sender_nodes) * view.model.cfg.d_model)
    waiting = sorted(range(len(pairs)), key=lambda i: -pairs[i].prompt.length)
    while waiting:
        longest = pairs[waiting[0]].prompt.length
        size = batching.batch_size or max(1, min(fit, view.batch_tokens) // longest)
        alike = [
            i for i in waiting if view.pin_for(pairs[i].prompt.length) == view.pin_for(longest)
        ]
        indices = alike[: size if batching.share else 1]
        waiting = waiting[len(indices) :]
        passes = list(zip(*(pairs[index].by_pass(view) for index in indices), strict=True))
        with view.pinned(longest):
            for parts in passes:
                measured = zip(parts, readouts(view, parts), strict=True)
                twins = [part.twins(view, readout) for part, readout in measured]
                runs = replays_for_edges(view, batching, twins, [] if needed is None else [needed])
                require_a_sum(graph, runs)
                yield PairBatch(indices, 1 / len(passes), runs)
