"""Testing circuits: the model is run with only some edges, and its metric and prediction are set
against those of the clean run and the corrupted one.
"""

from collections.abc import Iterator, Sequence
from functools import partial
from math import nan
from typing import Any

import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from locos_tl.circuits.pair_batches import batches
from locos_tl.curves.builder import Measured, Run, by_trial
from locos_tl.curves.design import Axis, Design
from locos_tl.data.pair import Pair, minus_kl
from locos_tl.io.files import digest
from locos_tl.model.intervening.edges import metric_under, recorded, run_circuit
from locos_tl.model.intervening.graph import Graph
from locos_tl.model.intervening.replay import Readout
from locos_tl.model.running.batch import Batching
from locos_tl.model.view.model_view import ModelView

DESIGN = Design(
    "Faithfulness against the number of edges",
    Axis("edges", "edges"),
    metrics=("faithfulness", "score", "kl_removed", "complement"),
    printed=("faithfulness", "kl_removed", "complement"),
    rival="random",
    of_a_task=True,
)

Condition = tuple[str, str | None]  # the name of a set of edges, and that of its complement


class CircuitRuns:
    """The experiment of keeping only some edges."""

    def __init__(self, view: ModelView, graph: Graph, pairs: Sequence[Pair]) -> None:
        self._view = view
        self._graph = graph
        self._pairs = pairs
        self._kept: dict[str, Bool[Tensor, "receiver sender"]] = {}
        self.prompts = [pair.prompt for pair in pairs]

    def condition(self, edges: Int[Tensor, "edge 2"], with_complement: bool) -> Condition:
        """The condition of keeping those edges, each a receiver's number and a sender's."""
        kept = self._graph.mask_of(edges)
        name = digest(repr(kept.nonzero().tolist()))
        self._kept[name] = kept
        if not with_complement:
            return name, None
        self._kept[f"not {name}"] = self._graph.edges & ~kept
        return name, f"not {name}"

    def inputs(self, index: int, condition: Condition) -> list[Any]:
        return [condition, self._pairs[index].content]

    def measure(self, runs: list[Run], batching: Batching) -> Iterator[dict[Run, Measured]]:
        graph = self._graph
        indices = list(by_trial(runs))
        circuits = list(dict.fromkeys(name for _, names in runs for name in names if name))
        pairs = [self._pairs[index] for index in indices]
        measured = torch.zeros(len(pairs), 2 + len(circuits), 2)
        for rows, weight, both in batches(self._view, graph, batching, pairs, _metric_and_kl):
            corrupted = recorded(graph, both.corrupted)
            found = [metric_under(both.clean), corrupted.metric]
            for circuit in circuits:
                found.append(run_circuit(graph, both.clean, corrupted, self._kept[circuit]).metric)
            measured[rows] += weight * torch.stack(found, dim=1).cpu()

        by_index = dict(zip(indices, measured.tolist(), strict=True))
        results = {}
        for index, (circuit, complement) in runs:
            clean, corrupt, *others = by_index[index]
            under = dict(zip(circuits, others, strict=True))
            results[index, (circuit, complement)] = {
                "score": under[circuit][0],
                "clean": clean[0],
                "corrupted": corrupt[0],
                "kl": under[circuit][1],
                "corrupted_kl": corrupt[1],
                "complement_score": under[complement][0] if complement else nan,
            }
        yield results


def _metric_and_kl(view: ModelView, pairs: Sequence[Pair]) -> list[Readout]:
    """Readouts of two numbers: the metric, and the KL divergence from the clean prediction."""

    def both(metric: Readout, kl: Readout, logits: Tensor) -> Float[Tensor, "batch 2 1"]:
        at_the_steps = logits[:, -len(kl.columns) :]
        numbers = metric.measure(logits).mean(-1), -kl.measure(at_the_steps).mean(-1)
        return torch.stack(numbers, dim=1)[..., None]

    readouts = []
    for pair, kl in zip(pairs, minus_kl(view, pairs), strict=True):
        metric = kl if pair.metric == "kl" else pair.on_the_logits(view)
        readouts.append(metric._replace(measure=partial(both, metric, kl)))
    return readouts
