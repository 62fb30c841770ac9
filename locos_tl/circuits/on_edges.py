"""Scoring edges and running circuits, over all pairs of a task."""

from collections.abc import Iterator, Sequence
from math import ceil
from typing import Any

import torch
from jaxtyping import Float, Int
from torch import Tensor

from locos_tl.curves.builder import Measured, Run, by_trial
from locos_tl.data.pair import Pair
from locos_tl.io.files import digest
from locos_tl.model.intervening.edges import (
    Edges,
    edge_scores,
    metric_under,
    recorded,
    replays_for_edges,
    require_a_sum,
    run_circuit,
)
from locos_tl.model.intervening.graph import Graph
from locos_tl.model.intervening.replay import TwinReplays
from locos_tl.model.running.batch import Batching
from locos_tl.model.view.model_view import ModelView
from locos_tl.runs.runner import Runner

_MOST_BLOCKS = 8  # whose sums are held and saved, however many pairs there are
_SMALLEST_BLOCK = 8
_WRITE_NUMBERS = 2**27  # of all senders' writes in a batch


def batches(
    view: ModelView, graph: Graph, batching: Batching, pairs: Sequence[Pair]
) -> Iterator[tuple[list[int], float, TwinReplays]]:
    """Each batch, with the indices of its pairs, and its weight in a pair's mean over its steps."""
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
                runs = replays_for_edges(view, batching, [part.twins(view) for part in parts])
                require_a_sum(graph, runs)
                yield indices, 1 / len(passes), runs


def scores_and_gaps(
    runner: Runner, graph: Graph, pairs: Sequence[Pair], steps: int
) -> tuple[Float[Tensor, "receiver sender"], Float[Tensor, " pair"]]:
    """The mean score of every edge. Pairs are summed in blocks, so that memory does not grow."""
    size = max(_SMALLEST_BLOCK, ceil(len(pairs) / _MOST_BLOCKS))
    blocks = [pairs[first : first + size] for first in range(0, len(pairs), size)]

    def score(number: int, batching: Batching) -> dict[str, Any]:
        total = torch.zeros(graph.edges.shape)
        gaps = torch.zeros(len(blocks[number]))
        for indices, weight, runs in batches(runner.view, graph, batching, blocks[number]):
            scored = edge_scores(graph, runs, steps)
            total += weight * scored.scores
            gaps[indices] += weight * (scored.clean - scored.corrupted)
        return {"scores": total[graph.edges], "gaps": gaps}

    def inputs(number: int) -> list[Any]:
        return [steps, [(pair.prompt.content, pair.content) for pair in blocks[number]]]

    prompts = [block[0].prompt for block in blocks]
    results = runner.map("edges", prompts, score, inputs, needs_all=True)
    scores = torch.zeros(graph.edges.shape)
    for result in results.values():
        scores[graph.edges] += torch.as_tensor(result["scores"]) / len(pairs)
    return scores, torch.cat([torch.as_tensor(result["gaps"]) for result in results.values()])


class CircuitRuns:
    """The experiment of keeping only some edges. A condition is what `condition` gives for them."""

    def __init__(self, view: ModelView, graph: Graph, pairs: Sequence[Pair]) -> None:
        self._view = view
        self._graph = graph
        self._pairs = pairs
        self._kept: dict[str, Edges] = {}
        self.prompts = [pair.prompt for pair in pairs]

    def condition(self, edges: Int[Tensor, "edge 2"]) -> str:
        """A name for the circuit of those edges, each a receiver's number and a sender's."""
        kept = torch.zeros_like(self._graph.edges)
        kept[edges[:, 0], edges[:, 1]] = True
        name = digest(repr(kept.nonzero().tolist()))
        self._kept[name] = kept
        return name

    def inputs(self, index: int, circuit: str) -> list[Any]:
        return [circuit, self._pairs[index].content]

    def measure(self, runs: list[Run], batching: Batching) -> Iterator[dict[Run, Measured]]:
        graph = self._graph
        indices = list(by_trial(runs))
        circuits = list(dict.fromkeys(circuit for _, circuit in runs))
        pairs = [self._pairs[index] for index in indices]
        metrics = torch.zeros(len(pairs), 2 + len(circuits))
        for rows, weight, both in batches(self._view, graph, batching, pairs):
            corrupted = recorded(graph, both.corrupted)
            found = [metric_under(both.clean), corrupted.metric]
            for circuit in circuits:
                found.append(run_circuit(graph, both.clean, corrupted, self._kept[circuit]).metric)
            metrics[rows] += weight * torch.stack(found, dim=1).cpu()

        results = {}
        for index, (clean, corrupt, *scores) in zip(indices, metrics.tolist(), strict=True):
            for circuit, score in zip(circuits, scores, strict=True):
                results[index, circuit] = {"score": score, "clean": clean, "corrupted": corrupt}
        yield {run: results[run] for run in runs}
