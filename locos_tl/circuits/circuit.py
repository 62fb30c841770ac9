"""`find_circuit`: the edges that carry a task, and how much of it they carry alone."""

from collections.abc import Iterator, Sequence
from itertools import product
from math import ceil
from typing import Any

import pandas as pd
import torch
from jaxtyping import Float, Int
from plotly.graph_objects import Figure
from torch import Tensor

from locos_tl.curves.builder import CurveBuilder, Measured, Point, Run, by_trial, require_a_gap
from locos_tl.curves.curve import Curve
from locos_tl.curves.design import Axis, Design
from locos_tl.data.prompts import Pair
from locos_tl.data.task import Task, TaskLike, as_task
from locos_tl.defaults import EDGES, STEPS
from locos_tl.errors import InputError, as_list, counted, warn, whole_number
from locos_tl.heads import Head, Node
from locos_tl.io.display import Result, Summary, with_origin
from locos_tl.io.files import digest
from locos_tl.maths.statistics import seeded
from locos_tl.model import Model
from locos_tl.model.checking.check_graph import checked_graph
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
from locos_tl.model.view.undo import borrowed, borrows_model
from locos_tl.plots.graph import graph_figure
from locos_tl.runs.runner import Runner

_MOST_BLOCKS = 8  # whose sums are held and saved, however many pairs there are
_SMALLEST_BLOCK = 8
_WRITE_NUMBERS = 2**27  # of all senders' writes in a batch

MAX_STEPS = 1000
_ROWS_SHOWN = 10
_MOST_DRAWN = 1000
_DESIGN = Design(
    "Faithfulness against the number of edges",
    Axis("edges", "edges"),
    metrics=("faithfulness", "score"),
    printed=("faithfulness",),
    rival="random",
    of_a_task=True,
)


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
    """The experiment of keeping only some edges. A condition names one set of edges."""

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


class Circuit(Result):
    """A part of a model's graph: the edges with the largest scores, positive or negative.

    Attributes:
        gap: The metric on the clean prompts less that on the corrupted ones, over the pairs that
            were used to find the circuit. Scores are in the same units.
    """

    def __init__(
        self,
        model: Model,
        graph: Graph,
        scores: Float[Tensor, "receiver sender"],
        task: Task,
        meta: dict[str, Any],
    ) -> None:
        self._model = model
        self._graph = graph
        self._scores = scores
        self._ties = {tie for item in task.items for tie in item.ties}
        self.meta = meta
        self.gap: float = meta["gap"]
        order = scores[graph.edges].abs().argsort(descending=True, stable=True)
        self._ranked = graph.edges.nonzero()[order]

    def __len__(self) -> int:
        return self.meta["edges"]

    def _edges(self) -> pd.DataFrame:
        """The table of `to_frame`, with a `Node` in place of each name."""
        receivers, senders = self._ranked[: len(self)].T
        ends = [self._graph.receiver_nodes[number] for number in receivers.tolist()]
        frame = pd.DataFrame(ends, columns=["receiver", "input"])
        frame.insert(0, "sender", [self._graph.sender_nodes[number] for number in senders.tolist()])
        return frame.assign(score=self._scores[receivers, senders].double().numpy())

    def connected_nodes(self) -> pd.DataFrame:
        """The table of `connected`, with a `Node` in place of each name."""
        frame = self._edges()
        group_size = self.meta["shape"][1] // self.meta["kv_heads"]
        reaching = {self._graph.receiver_nodes[-1][0]}  # the logits
        while True:
            edges = frame[frame["receiver"].isin(reaching)]
            senders = set(edges["sender"])
            senders |= {
                Node("KV", x.layer, x.index // group_size) for x in senders if x.kind == "head"
            }
            if senders <= reaching:
                return edges.reset_index(drop=True)
            reaching |= senders

    def to_frame(self) -> pd.DataFrame:
        """A table of `sender, receiver, input, score`, strongest first. `input` is q, k or v for
        attention.
        """
        return self._edges().astype({"sender": str, "receiver": str})

    def connected(self) -> pd.DataFrame:
        """The edges that have a path to the logits. The others change no output."""
        return self.connected_nodes().astype({"sender": str, "receiver": str})

    @property
    def heads(self) -> list[Head]:
        """The circuit's attention heads that reach the logits, strongest first. KV groups are not
        listed.
        """
        nodes = dict.fromkeys(self.connected_nodes()[["sender", "receiver"]].to_numpy().ravel())
        return [Head(node.layer, node.index) for node in nodes if node.kind == "head"]

    def faithfulness(
        self, task: TaskLike, *, batch_size: int | None = None, progress: bool = True
    ) -> float:
        """The share of the gap that is left when every other edge carries its corrupted write.

        All edges give 1, and none 0. Measure it on other pairs than the circuit was found on.
        """
        curve = self._measured(task, {"circuit": self._ranked}, [len(self)], batch_size, progress)
        return float(curve.to_frame()["faithfulness"].item())

    def curve(
        self,
        task: TaskLike,
        *,
        edges: int | Sequence[int] | None = None,
        batch_size: int | None = None,
        progress: bool = True,
    ) -> Curve:
        """The faithfulness of the strongest edges, and of as many random ones, with intervals.

        Args:
            edges: The numbers of edges. By default from none to twice this circuit's, doubling.
        """
        total = len(self._ranked)
        if edges is None:
            edges = [0, *(min(total, int(len(self) * 2**power)) for power in range(-4, 2))]
        counts = sorted({_count(count, total) for count in as_list(edges)})
        if not counts:
            raise InputError("edges is empty: give some numbers, such as [50, 100, 200].")
        shuffle = torch.randperm(total, generator=seeded(self.meta["seed"]))
        rankings = {"circuit": self._ranked, "random": self._graph.edges.nonzero()[shuffle]}
        return self._measured(task, rankings, counts, batch_size, progress)

    def _measured(
        self,
        given: TaskLike,
        rankings: dict[str, Int[Tensor, "edge 2"]],
        counts: list[int],
        batch_size: int | None,
        progress: bool,
    ) -> Curve:
        """The curve of each ranking's first edges."""
        with borrowed(self._model):
            seed = self.meta["seed"]
            runner = Runner(self._model, seed, batch_size, None, progress, in_float32=True)
            task = as_task(runner.tokenizer, given, seed)
            runs = CircuitRuns(
                runner.view, checked_graph(runner.view), task.pairs(runner.tokenizer)
            )
            held_out = [self._ties.isdisjoint(item.ties) for item in task.items]
            if not all(held_out) and set(counts) - {0, len(self._ranked)}:
                warn(
                    f"{held_out.count(False)} of {len(task)} pairs are not held out from those "
                    "that the circuit was found on, which flatters it: use Task.split()."
                )

            conditions: dict[Point, list[str]] = {}
            for (name, ranked), count in product(rankings.items(), counts):
                conditions[name, count] = [runs.condition(ranked[:count])] * len(task)
            builder = CurveBuilder(runner, _DESIGN, task, held_out)
            builder.add("circuits", runs, conditions)
            return builder.curve("circuit", ["random"])

    @with_origin
    def plot(self) -> Figure:
        """The graph, from the embedding at the bottom to the logits at the top."""
        connected = self.connected_nodes()
        frame = connected[:_MOST_DRAWN].assign(score=connected["score"] / self.gap)
        title = f"A circuit of {counted(len(self), 'edge')}"
        if len(frame) < len(self):
            which = "strongest " if len(frame) < len(connected) else ""
            title += f": the {which}{len(frame):,} that have a path to the logits"
        return graph_figure(frame, title)

    def _summary(self) -> Summary:
        title = f"A circuit of {len(self):,} of {len(self._ranked):,} edges, strongest first"
        note = (
            f"{counted(len(self.connected()), 'edge')} and {counted(len(self.heads), 'head')} have "
            f"a path to the logits. A score estimates how much of the gap, {self.gap:.2f}, passes "
            "along that edge."
        )
        return Summary(title, self.to_frame()[:_ROWS_SHOWN], [note, *self.meta["notes"]])


@borrows_model
def find_circuit(
    model: Model,
    task: TaskLike,
    *,
    edges: int | str = EDGES,
    steps: int = STEPS,
    seed: int = 0,
    batch_size: int | None = None,
    chunk_size: int | None = None,
    progress: bool = True,
) -> Circuit:
    """Score every edge between the embedding, the heads, the MLPs and the logits; keep the largest.

    Args:
        edges: How many to keep, at most; or "all".
        steps: Points of the integrated gradient, from the corrupted run toward the clean one. With
            one, this is plain edge attribution patching.
    """
    steps = whole_number("steps", steps, 1, MAX_STEPS)
    runner = Runner(model, seed, batch_size, chunk_size, progress, in_float32=True)
    view = runner.view
    task = as_task(runner.tokenizer, task, runner.seed)
    pairs = task.pairs(runner.tokenizer)
    graph = checked_graph(view)
    count = _count(edges, int(graph.edges.sum()))

    scores, gaps = scores_and_gaps(runner, graph, pairs, steps)
    runner.notes += require_a_gap([pair.prompt for pair in pairs], gaps)
    meta = runner.meta(task)
    meta |= {"edges": count, "steps": steps, "gap": float(gaps.mean()), "shape": view.shape}
    return Circuit(model, graph, scores, task, meta)


def _count(edges: Any, total: int) -> int:
    return total if edges == "all" else min(total, whole_number('edges, if not "all",', edges))
