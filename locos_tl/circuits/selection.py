"""`Selection`: the content of a circuit. That is some edges in order, and what is known of them."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from functools import cached_property
from math import nan
from typing import Any

import pandas as pd
import torch
from jaxtyping import Float, Int
from torch import Tensor

from locos_tl.circuits.survey import Activity
from locos_tl.errors import InputError, as_list, finite_number, located
from locos_tl.heads import Node, as_node
from locos_tl.model.intervening.graph import Graph

Ranking = Int[Tensor, "edge 2"]  # each edge is a receiver's number and a sender's


@dataclass(frozen=True, eq=False)
class Selection:
    """Some of a graph's edges, the most important first.

    Attributes:
        scores: Of all edges, with NaN for those that have none.
        meta: The model; and for a circuit that was found, its data, `gap`, `steps` and `ties`.
        runners_up: The edges that a larger circuit would add, in order, if they are known.
    """

    graph: Graph
    edges: Ranking
    scores: Float[Tensor, "receiver sender"]
    meta: dict[str, Any]
    activity: Activity | None = None
    runners_up: Ranking = field(default_factory=lambda: torch.zeros(0, 2, dtype=torch.long))

    def of(self, edges: Ranking) -> "Selection":
        """Other edges, with the same scores."""
        return Selection(self.graph, edges, self.scores, self.meta, self.activity)

    def holds(self, edges: Ranking) -> Tensor:
        """For each of those edges, whether it is selected."""
        return self.graph.mask_of(self.edges)[edges[:, 0], edges[:, 1]]

    @cached_property
    def connected(self) -> "Selection":
        """The edges that have a path to the logits."""
        graph = self.graph
        kept = graph.mask_of(self.edges)
        reaches_the_logits = torch.zeros(len(kept), dtype=torch.bool)
        reaches_the_logits[-1] = True
        for number, sender in reversed(list(enumerate(graph.sender_nodes))):
            if kept[reaches_the_logits, number].any():
                reaches_the_logits[list(graph.inputs_of[sender].values())] = True
        return self.of(self.edges[reaches_the_logits[self.edges[:, 0]]])

    def frame(self) -> pd.DataFrame:
        """A table of `sender, receiver, input, score`, which holds `Node`s."""
        receivers, senders = self.edges.T
        ends = [self.graph.receiver_nodes[number] for number in receivers.tolist()]
        frame = pd.DataFrame(ends, columns=["receiver", "input"])
        frame.insert(0, "sender", [self.graph.sender_nodes[number] for number in senders.tolist()])
        return frame.assign(score=self.scores[receivers, senders].double().numpy())


def by_score(edges: Ranking, scores: Float[Tensor, "receiver sender"]) -> Ranking:
    """The edges by the size of their scores. Those that have none come last."""
    sizes = scores[edges[:, 0], edges[:, 1]].abs().nan_to_num(-1)
    return edges[sizes.argsort(descending=True, stable=True)]


def nodes_in(graph: Graph, given: Any) -> list[Node]:
    """The nodes that a user names: one, or several in any nesting of lists."""
    items = [given] if isinstance(given, Node) else as_list(given)
    if isinstance(given, (str, Node)) or not isinstance(given, Iterable):
        return [as_node(given, graph.nodes)]
    if items and all(isinstance(item, int) for item in items):  # a layer and a head
        return [as_node(given, graph.nodes)]
    return [node for item in items for node in nodes_in(graph, item)]


def among(graph: Graph, nodes: list[Node], meta: dict[str, Any]) -> Selection:
    """All edges among those nodes, the embedding and the logits."""
    chosen = {*nodes, graph.nodes["embed"], graph.nodes["logits"]}
    receivers = torch.zeros(len(graph.receiver_nodes), dtype=torch.bool)
    receivers[[number for node in chosen for number in graph.inputs_of[node].values()]] = True
    senders = torch.tensor([node in chosen for node in graph.sender_nodes])
    edges = (graph.edges & receivers[:, None] & senders).nonzero()
    return Selection(graph, edges, torch.full(graph.edges.shape, nan), meta)


def listed(graph: Graph, rows: Iterable[Any], meta: dict[str, Any]) -> Selection:
    """The edges of some rows, each `(sender, receiver, input)` and maybe a score.

    The keys or values of a head stand for those of its KV group, where that changes nothing.
    """
    sender_numbers = {node: number for number, node in enumerate(graph.sender_nodes)}
    named: dict[tuple[int, int], dict[Node, float]] = defaultdict(dict)  # by edge, then receiver
    for index, row in enumerate(rows):
        with located(f"Edge {index}"):
            sender, receiver, path, score = _parts(graph, row)
            edge = graph.inputs_of[receiver][path], sender_numbers.get(sender, -1)
            if edge[1] < 0 or not graph.edges[edge]:
                raise InputError(f"{sender} writes nothing before {receiver} reads.")
        named[edge][receiver] = score

    scores = torch.full(graph.edges.shape, nan)
    senders = {graph.sender_nodes[sender] for _, sender in named}
    for edge, by_receiver in named.items():
        scores[edge] = sum(by_receiver.values())
        group, path = graph.receiver_nodes[edge[0]]
        if group not in by_receiver:
            sharing = {x for x in senders if graph.inputs_of[x].get(path) == edge[0]}
            if others := sharing - set(by_receiver):
                raise InputError(
                    f"The edge from {graph.sender_nodes[edge[1]]} into {path} of "
                    f"{next(iter(by_receiver))} would also reach {min(others, key=str)}, as both "
                    f"share {group}. Give the edge to {group}, or to none of its heads."
                )
    return Selection(
        graph, torch.tensor(list(named), dtype=torch.long).reshape(-1, 2), scores, meta
    )


def _parts(graph: Graph, row: Any) -> tuple[Node, Node, str, float]:
    if not isinstance(row, (list, tuple)) or not 2 <= len(row) <= 4:
        raise InputError(
            f'write it as ("L8H6", "L9H9", "q") or ("MLP0", "logits"), not {row!r:.40}.'
        )
    sender, receiver, path, score = (*row, None, None)[:4]
    sender, receiver = as_node(sender, graph.nodes), as_node(receiver, graph.nodes)
    path = "" if pd.isna(path) is True else str(path).strip().lower()
    if path not in graph.inputs_of[receiver]:
        inputs = " or ".join(map(repr, graph.inputs_of[receiver])) or "nothing"
        raise InputError(f"the input of {receiver} is {inputs}, not {path!r:.20}.")
    return sender, receiver, path, nan if pd.isna(score) is True else finite_number("score", score)


def joined(left: Selection, right: Selection, edges: Ranking) -> Selection:
    """Those edges, with what either side knows of them. The left side's knowledge comes first."""
    lead = right if right.activity and not left.activity else left
    ties = sorted({*left.meta.get("ties", []), *right.meta.get("ties", [])})
    scores = left.scores.where(~left.scores.isnan(), right.scores)
    return replace(lead.of(edges), scores=scores, meta=lead.meta | {"ties": ties})
