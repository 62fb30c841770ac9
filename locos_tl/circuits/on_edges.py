"""Scoring edges and running circuits, over all pairs of a task."""

from collections.abc import Iterator, Sequence
from math import ceil
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor

from locos_tl.data.pair import Pair
from locos_tl.errors import ModelError
from locos_tl.io.files import digest
from locos_tl.model.intervening.edges import Edges, edge_scores, require_a_sum, run_circuit
from locos_tl.model.intervening.graph import Graph
from locos_tl.model.intervening.pair_batch import PairBatch, Twins
from locos_tl.model.running.cached_batch import Batching
from locos_tl.model.view.model_view import ModelView
from locos_tl.runs.runner import Done, Runner

_MOST_BLOCKS = 8  # whose sums are held and saved, however many pairs there are
_SMALLEST_BLOCK = 8
_WRITE_NUMBERS = 2**27  # of all senders' writes in a batch


def batches(
    view: ModelView, graph: Graph, batching: Batching, pairs: Sequence[Pair]
) -> Iterator[tuple[list[int], float, PairBatch]]:
    """Each batch, with the indices of its pairs, and its weight in a pair's mean over its steps."""
    fit = _WRITE_NUMBERS // (len(graph.sender_names) * view.model.cfg.d_model)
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
                twins = [Twins(x.clean, x.corrupted, x.readout(view)) for x in parts]
                batch = PairBatch(view, batching, twins)
                require_a_sum(graph, batch)
                yield indices, 1 / len(passes), batch


def scores_and_gaps(
    view: ModelView, graph: Graph, pairs: Sequence[Pair], steps: int, runner: Runner
) -> tuple[Float[Tensor, "receiver sender"], Float[Tensor, " pair"]]:
    """The mean score of every edge. Pairs are summed in blocks, so that memory does not grow."""
    size = max(_SMALLEST_BLOCK, ceil(len(pairs) / _MOST_BLOCKS))
    blocks = [pairs[first : first + size] for first in range(0, len(pairs), size)]

    def score(number: int, batching: Batching) -> dict[str, Any]:
        total = torch.zeros(graph.edges.shape)
        gaps = torch.zeros(len(blocks[number]))
        for indices, weight, batch in batches(view, graph, batching, blocks[number]):
            scored = edge_scores(graph, batch, steps)
            total += weight * scored.scores
            gaps[indices] += weight * (scored.clean - scored.corrupted)
        return {"scores": total[graph.edges], "gaps": gaps}

    def inputs(number: int) -> list[Any]:
        return [steps, [(pair.prompt.content, pair.content) for pair in blocks[number]]]

    prompts = [block[0].prompt for block in blocks]
    results, _ = runner.map("edges", view, prompts, score, inputs=inputs)
    if len(results) < len(blocks):
        raise ModelError("Out of memory on some pairs, even alone: use shorter ones.")
    scores = torch.zeros(graph.edges.shape)
    for result in results.values():
        scores[graph.edges] += torch.as_tensor(result["scores"]) / len(pairs)
    return scores, torch.cat([torch.as_tensor(result["gaps"]) for result in results.values()])


def run_circuits(
    view: ModelView, graph: Graph, pairs: Sequence[Pair], circuits: Sequence[Edges], runner: Runner
) -> Done:
    """For each pair: the metric of its clean run, of its corrupted one, and under each circuit."""

    def run(chosen: list[int], batching: Batching) -> Iterator[tuple[int, Tensor]]:
        metrics = torch.zeros(len(chosen), 2 + len(circuits))
        for indices, weight, batch in batches(view, graph, batching, [pairs[i] for i in chosen]):
            corrupted = batch.record(graph, batch.corrupted)
            found = [batch.run(batch.clean), corrupted.metric]
            found += [run_circuit(graph, batch, corrupted, kept).metric for kept in circuits]
            metrics[indices] += weight * torch.stack(found, dim=1).cpu()
        yield from zip(chosen, metrics, strict=True)

    edges = [digest(repr(kept.nonzero().tolist())) for kept in circuits]
    inputs = [edges, digest(repr([pair.content for pair in pairs]))]
    return runner.map_batches("circuits", view, [x.prompt for x in pairs], run, inputs=inputs)
