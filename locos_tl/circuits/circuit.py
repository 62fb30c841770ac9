"""`find_circuit`: the edges that carry a task, and how much of it they carry alone."""

from collections.abc import Sequence
from typing import Any

import pandas as pd
import torch
from jaxtyping import Float, Int
from plotly.graph_objects import Figure
from torch import Tensor

from locos_tl.circuits.gap import about, require_a_gap
from locos_tl.circuits.on_edges import run_circuits, scores_and_gaps
from locos_tl.curves.curve import Curve
from locos_tl.curves.design import Axis, Design
from locos_tl.data.task import Task, TaskLike, as_task
from locos_tl.errors import InputError, as_list, checked_seed, counted, warn, whole_number
from locos_tl.heads import Head, KVGroup, as_head
from locos_tl.io.display import Result, Summary, with_origin
from locos_tl.io.files import digest
from locos_tl.maths.statistics import seeded
from locos_tl.model.checking.check_graph import checked_graph
from locos_tl.model.checking.self_check import checked_view
from locos_tl.model.intervening.graph import Graph
from locos_tl.model.text.tokenizer import Tokenizer
from locos_tl.model.view.protocol import Model
from locos_tl.model.view.undo import borrowed, borrows_model
from locos_tl.plots.graph import graph_figure
from locos_tl.runs.runner import Runner

EDGES = 400
STEPS = 5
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


class Circuit(Result):
    """The edges with the largest scores, positive or negative.

    Attributes:
        gap: That of the pairs on which it was found, in the metric's units, as scores are.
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

    def to_frame(self) -> pd.DataFrame:
        """`sender, receiver, input, score`, strongest first. `input` is q, k or v for attention."""
        receivers, senders = self._ranked[: len(self)].T
        graph = self._graph
        frame = pd.DataFrame(graph.receiver_names, columns=["receiver", "input"])
        frame = frame.iloc[receivers.numpy()].reset_index(drop=True)
        frame.insert(0, "sender", pd.Series(graph.sender_names).to_numpy()[senders.numpy()])
        return frame.assign(score=self._scores[receivers, senders].double().numpy())

    def connected(self) -> pd.DataFrame:
        """The edges that have a path to the logits. The others change no output."""
        frame = self.to_frame()
        group_size = self.meta["shape"][1] // self.meta["kv_heads"]
        reaching = {"logits"}
        while True:
            edges = frame[frame["receiver"].isin(reaching)]
            senders = set(edges["sender"])
            heads = [as_head(name, self.meta["shape"]) for name in senders if "H" in name]
            senders |= {str(KVGroup(layer, head // group_size)) for layer, head in heads}
            if senders <= reaching:
                return edges.reset_index(drop=True)
            reaching |= senders

    @property
    def heads(self) -> list[Head]:
        """The attention heads that have a path to the logits, strongest first."""
        names = self.connected()[["sender", "receiver"]].to_numpy().ravel()
        heads = [name for name in dict.fromkeys(names) if "H" in name]
        return [as_head(name, self.meta["shape"]) for name in heads]

    def faithfulness(
        self, task: TaskLike, *, batch_size: int | None = None, progress: bool = True
    ) -> float:
        """The share of the gap that is left when every other edge carries its corrupted write.

        All edges give 1, and none 0. Measure it on other pairs than the circuit was found on.
        """
        runner = Runner(batch_size, None, progress, in_float32=True)
        with borrowed(self._model):
            curve = self._measured(task, {"circuit": self._ranked}, [len(self)], runner)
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
        runner = Runner(batch_size, None, progress, in_float32=True)
        total = len(self._ranked)
        if edges is None:
            edges = [0, *(min(total, int(len(self) * 2**power)) for power in range(-4, 2))]
        counts = sorted({_count(count, total) for count in as_list(edges)})
        if not counts:
            raise InputError("edges is empty: give some numbers, such as [50, 100, 200].")
        shuffle = torch.randperm(total, generator=seeded(self.meta["seed"]))
        rankings = {"circuit": self._ranked, "random": self._graph.edges.nonzero()[shuffle]}
        with borrowed(self._model):
            return self._measured(task, rankings, counts, runner)

    def _measured(
        self,
        given: TaskLike,
        rankings: dict[str, Int[Tensor, "edge 2"]],
        counts: list[int],
        runner: Runner,
    ) -> Curve:

        view = checked_view(self._model)
        tokenizer = Tokenizer(view)
        seed = self.meta["seed"]
        task = as_task(tokenizer, given, seed)
        pairs = task.pairs(tokenizer)
        graph = checked_graph(view)
        held_out = [self._ties.isdisjoint(item.ties) for item in task.items]
        if not all(held_out) and set(counts) - {0, int(graph.edges.sum())}:
            warn(
                f"{held_out.count(False)} of {len(task)} pairs are not held out from those that "
                "the circuit was found on, which flatters it: use Task.split()."
            )

        runs = {}  # each condition's edges, of which those that are alike are run once
        tables = {}
        for name, ranked in rankings.items():
            for count in counts:
                table = torch.zeros_like(graph.edges)
                table[ranked[:count, 0], ranked[:count, 1]] = True
                runs[name, count] = digest(repr(table.nonzero().tolist()))
                tables[runs[name, count]] = table
        results, notes = run_circuits(view, graph, pairs, list(tables.values()), runner)
        metrics = torch.stack([torch.as_tensor(x) for x in results.values()])
        notes += require_a_gap([pairs[index] for index in results], metrics[:, 0] - metrics[:, 1])

        groups = task.groups
        rows = []
        for (name, count), run in runs.items():
            for index, (clean, corrupted, *found) in zip(results, metrics.tolist(), strict=True):
                row = {"method": name, "edges": count, "id": pairs[index].prompt.label}
                row |= {
                    "score": found[list(tables).index(run)],
                    "clean": clean,
                    "corrupted": corrupted,
                }
                rows.append(row | {"group": groups[index], "held_out": held_out[index], "run": run})
        meta = about(view, task, seed, notes)
        meta |= {"reference": "circuit", "controls": ["random"], "metric": "faithfulness"}
        return Curve(pd.DataFrame(rows), meta, _DESIGN)

    @with_origin
    def plot(self) -> Figure:
        """The graph, from the embedding at the bottom to the logits at the top."""
        connected = self.connected()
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
    runner = Runner(batch_size, chunk_size, progress, in_float32=True)
    steps = whole_number("steps", steps, 1, MAX_STEPS)
    seed = checked_seed(seed)
    view = checked_view(model)
    tokenizer = Tokenizer(view)
    task = as_task(tokenizer, task, seed)
    pairs = task.pairs(tokenizer)
    graph = checked_graph(view)
    count = _count(edges, int(graph.edges.sum()))
    scores, gaps = scores_and_gaps(view, graph, pairs, steps, runner)
    meta = about(view, task, seed, require_a_gap(pairs, gaps))
    meta |= {"edges": count, "steps": steps, "gap": float(gaps.mean()), "shape": view.shape}
    return Circuit(model, graph, scores, task, meta)


def _count(edges: Any, total: int) -> int:
    return total if edges == "all" else min(total, whole_number('edges, if not "all",', edges))
