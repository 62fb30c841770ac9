"""A survey of a model on a task: every edge's score, where each sender acts, and where each head
looks from there.

An edge's score is a sum over tokens. A sender *acts* at the position from which its edges have the
largest score, and a head *looks at* the position that it attends to most from there.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from math import ceil
from typing import Any, NamedTuple

import torch
from jaxtyping import Float, Int
from torch import Tensor

from locos_tl.circuits.pair_batches import batches
from locos_tl.circuits.positions import Positions, attention_rows, sinks
from locos_tl.curves.builder import require_a_gap
from locos_tl.data.pair import Pair
from locos_tl.data.task import Task, in_brief
from locos_tl.model.intervening.edges import edge_scores
from locos_tl.model.intervening.graph import Graph
from locos_tl.model.running.batch import Batching
from locos_tl.model.running.decode import similar_lengths
from locos_tl.plots.role_layout import Example
from locos_tl.runs.runner import Runner

_MOST_BLOCKS = 8  # whose sums are held and saved, however many pairs there are
_SMALLEST_BLOCK = 8
LOOKED_AT = 32  # the first pairs, over which attention is averaged


class Scored(NamedTuple):
    """The scores of all edges, as means over a task's pairs."""

    edges: Float[Tensor, "receiver sender"]
    by_position: Float[Tensor, "sender position"]  # of all of a sender's edges together
    peaks: Int[Tensor, "pair sender"]  # the token from which a sender has its largest score
    gaps: Float[Tensor, " pair"]

    def query(self, positions: Positions, index: int, sender: int) -> int | None:
        """The token at which a sender acts in one pair, if that pair has its position."""
        position = int(self.by_position[sender].abs().argmax())
        return positions.token(index, position, int(self.peaks[index, sender]))


def scored(
    runner: Runner, graph: Graph, pairs: Sequence[Pair], positions: Positions, steps: int
) -> Scored:
    """Score every edge. Pairs are summed in blocks, so that memory does not grow."""
    smallest = min(_SMALLEST_BLOCK, runner.batching.batch_size or _SMALLEST_BLOCK)
    size = max(smallest, ceil(len(pairs) / _MOST_BLOCKS))
    blocks = [range(len(pairs))[first : first + size] for first in range(0, len(pairs), size)]
    n_senders = len(graph.sender_nodes)

    def score(number: int, batching: Batching) -> dict[str, Any]:
        block = blocks[number]
        total = torch.zeros(graph.edges.shape)
        by_position = torch.zeros(n_senders, len(positions.names))
        peaks = torch.zeros(len(block), n_senders, dtype=torch.long)
        gaps = torch.zeros(len(block))
        for batch in batches(runner.view, graph, batching, [pairs[index] for index in block]):
            found = edge_scores(graph, batch.runs, steps)
            total += batch.weight * found.scores
            gaps[batch.indices] += batch.weight * (found.clean - found.corrupted)
            peaks[batch.indices] = batch.start + found.sent.abs().argmax(-1).T
            for own, sent in zip(batch.indices, found.sent.unbind(1), strict=True):
                names = positions.numbers[block[own]][batch.start :][: sent.shape[1]]
                by_position.index_add_(1, names, sent[:, : len(names)], alpha=batch.weight)
        return {"edges": total[graph.edges], "sent": by_position, "peaks": peaks, "gaps": gaps}

    def inputs(number: int) -> list[Any]:
        own = [(pairs[index], positions.numbers[index].tolist()) for index in blocks[number]]
        return [steps, positions.names, [(x.prompt.content, x.content, at) for x, at in own]]

    prompts = [pairs[block[0]].prompt for block in blocks]
    results = runner.map("edges", prompts, score, inputs, needs_all=True).values()

    def parts(name: str) -> list[Tensor]:
        return [torch.as_tensor(result[name]) for result in results]

    edges = torch.zeros(graph.edges.shape)
    edges[graph.edges] = torch.stack(parts("edges")).sum(0) / len(pairs)
    by_position = torch.stack(parts("sent")).sum(0) / len(pairs)
    return Scored(edges, by_position, torch.cat(parts("peaks")), torch.cat(parts("gaps")))


@dataclass(frozen=True)
class Activity:
    """Where a model's senders act on a task, and where its heads look.

    Attributes:
        scores: What each sender's edges together score, from each of the `positions`.
        looks_at: For each sender, a position's name; or None if it is no head.
        example: The task's first pair, for a picture.
    """

    positions: list[str]
    scores: Float[Tensor, "sender position"]
    looks_at: list[str | None]
    example: Example

    def acts_at(self, sender: int) -> str:
        return self.positions[int(self.scores[sender].abs().argmax())]


class Survey(NamedTuple):
    scores: Float[Tensor, "receiver sender"]
    gap: float
    activity: Activity
    pairs: list[Pair]


def survey(runner: Runner, graph: Graph, task: Task, steps: int) -> Survey:
    """Survey a model on a task. One with no positive gap is refused."""
    tokenizer = runner.tokenizer
    pairs = task.pairs(tokenizer)
    positions = Positions(tokenizer, pairs)
    found = scored(runner, graph, pairs, positions, steps)
    runner.notes += require_a_gap([pair.prompt for pair in pairs], found.gaps)

    keys = _attention(runner, graph, pairs[:LOOKED_AT], positions, found).argmax(-1)
    looks_at = [
        positions.names[keys[node.layer, node.index]] if node.kind == "head" else None
        for node in graph.sender_nodes
    ]
    example = Example(
        clean=[tokenizer.decode_reply([token]) for token in pairs[0].clean],
        corrupted=[tokenizer.decode_reply([token]) for token in pairs[0].corrupted],
        positions=[positions.names[number] for number in positions.numbers[0]],
        answer=in_brief(task.answer[0]),
        rival=in_brief(task.rival[0]),
    )
    activity = Activity(positions.names, found.by_position, looks_at, example)
    return Survey(found.edges, float(found.gaps.mean()), activity, pairs)


def acting_tokens(
    graph: Graph, shape: tuple[int, int], positions: Positions, found: Scored, index: int
) -> Int[Tensor, "layer head"]:
    """The token at which each head acts in one pair; or −1, if the pair lacks that position."""
    tokens = torch.full(shape, -1)
    for sender, node in enumerate(graph.sender_nodes):
        if node.kind == "head" and (token := found.query(positions, index, sender)) is not None:
            tokens[node.layer, node.index] = token
    return tokens


def _attention(
    runner: Runner, graph: Graph, pairs: Sequence[Pair], positions: Positions, found: Scored
) -> Float[Tensor, "layer head position"]:
    """Each head's clean attention to each position, from where it acts and with the sinks aside."""
    view = runner.view
    queries = [acting_tokens(graph, view.shape, positions, found, i) for i in range(len(pairs))]

    def look(indices: list[int], batching: Batching) -> Iterator[tuple[int, Tensor]]:
        lengths = {index: len(pairs[index].clean) for index in indices}
        for group in similar_lengths(lengths, view.batch_tokens):
            sequences = [pairs[index].clean for index in group]
            marks = [pairs[index].marks for index in group]
            at = torch.stack([queries[index] for index in group])
            rows = attention_rows(view, batching, sequences, marks, at)
            for index, own in zip(group, rows, strict=True):
                attention = own[..., : lengths[index]]
                is_sink = sinks(view, pairs[index], attention)
                yield index, positions.by_name(index, attention * ~is_sink)

    def inputs(index: int) -> list[Any]:
        names = [positions.names, positions.numbers[index].tolist()]
        return [pairs[index].content, names, queries[index].tolist()]

    looked = runner.map_batches("attention", [pair.prompt for pair in pairs], look, inputs)
    return torch.stack([torch.as_tensor(rows) for rows in looked.values()]).mean(0)
