"""Roles: the groups of a circuit's heads that do the same thing, and the flow between them.

Heads have one *role* if they act at the same position, look at the same position from there, and
push the metric the same way. A head's sign is that of its strongest edge in the circuit.
"""

from collections import defaultdict
from typing import NamedTuple

import numpy as np
import pandas as pd

from locos_tl.circuits.selection import Selection
from locos_tl.heads import Head, Node
from locos_tl.plots.role_layout import Arrow, Box, Diagram

_MOST_ROLES = 7  # that are drawn
_MOST_POSITIONS = 4  # that have boxes above them
_LEAST_SHARE = 0.1  # of the strongest role's share, for a box or a spare arrow
_SPARE_ARROWS = 3  # beyond one for each box


class Group(NamedTuple):
    """A role, or a run of MLPs. `share` is what its edges to other nodes score, in gaps."""

    position: str
    looks_at: str | None
    sign: int
    nodes: list[Node]
    share: float
    depth: float  # a mean layer, in which a stronger node counts for more


class Roles:
    """The roles in a circuit whose model was surveyed on a task, the strongest first."""

    def __init__(self, selection: Selection) -> None:
        assert selection.activity is not None
        self._graph = selection.graph
        self._activity = selection.activity
        self._numbers = {node: number for number, node in enumerate(self._graph.sender_nodes)}
        edges = selection.connected.frame()
        edges["score"] = edges["score"].fillna(0) / selection.meta["gap"]
        self._edges = edges.sort_values("score", key=abs, ascending=False, kind="stable")
        self._strongest = self._edges.drop_duplicates("sender").set_index("sender")["score"]

        alike = defaultdict(list)
        for node, score in self._strongest.items():
            if node.kind == "head":
                looks_at = self._activity.looks_at[self._numbers[node]]
                alike[self._acts_at(node), looks_at, -1 if score < 0 else 1].append(node)
        roles = [self._group(*key, nodes) for key, nodes in alike.items()]
        self.roles = sorted(roles, key=lambda role: -abs(role.share))
        self._least = _LEAST_SHARE * min(1, abs(self.roles[0].share) if roles else 1)

    def _acts_at(self, node: Node) -> str:
        return self._activity.acts_at(self._numbers[node])

    def _group(self, position: str, looks_at: str | None, sign: int, nodes: list[Node]) -> Group:
        edges = self._edges
        leaving = edges["sender"].isin(nodes) & ~edges["receiver"].isin(nodes)
        layers = [node.layer + (node.kind == "MLP") / 2 for node in nodes]
        depth = float(np.average(layers, weights=self._strongest[nodes].abs() + 1e-9))
        return Group(position, looks_at, sign, nodes, float(edges["score"][leaving].sum()), depth)

    def _also_acts_at(self, node: Node, position: str | None) -> bool:
        """Whether a node does a good part of its work at a position that is not its own."""
        sizes = self._activity.scores[self._numbers[node]].abs()
        if position not in self._activity.positions or position == self._acts_at(node):
            return False
        return bool(sizes[self._activity.positions.index(position)] > sizes.max() / 5)

    def frame(self) -> pd.DataFrame:
        rows = [
            (*role[:3], [Head(node.layer, node.index) for node in role.nodes], role.share)
            for role in self.roles
        ]
        return pd.DataFrame(rows, columns=["position", "looks_at", "sign", "heads", "share"])

    def diagram(self) -> Diagram:
        """The strongest roles and runs of MLPs as boxes, with the strongest arrows between them."""
        roles = [x for x in self.roles[:_MOST_ROLES] if abs(x.share) >= self._least]
        runs = [x for x in self._runs(roles) if abs(x.share) >= self._least]
        groups = sorted(roles + runs, key=lambda group: -abs(group.share))
        places = [x.position for x in groups if x.position in self._activity.example.positions]
        drawn = list(dict.fromkeys(places))[:_MOST_POSITIONS]
        groups = sorted((x for x in groups if x.position in drawn), key=lambda group: group.depth)

        embed, logits = self._graph.nodes["embed"], self._graph.nodes["logits"]
        last = self._activity.example.positions[-1]
        boxes = [
            Box(self._acts_at(embed), None, [embed], 1.0),
            *(Box(x.position, x.looks_at, x.nodes, x.share) for x in groups),
            Box(last, None, [logits], 1.0),
        ]
        left_out = sum(len(role.nodes) for role in self.roles if role not in groups)
        return Diagram(self._activity.example, boxes, self._arrows(boxes), left_out)

    def _runs(self, roles: list[Group]) -> list[Group]:
        """The MLPs and mixers that act at one position, in runs between the roles there."""
        runs = defaultdict(list)
        for node in sorted(self._strongest.index, key=lambda node: node.layer):
            if node.kind in ("MLP", "mixer"):
                position = self._acts_at(node)
                below = sum(x.position == position and x.depth <= node.layer for x in roles)
                runs[position, node.kind, below].append(node)
        return [self._group(key[0], None, 1, nodes) for key, nodes in runs.items()]

    def _arrows(self, boxes: list[Box]) -> list[Arrow]:
        """The strongest arrow into each box and out of it, and then the strongest others."""
        box_of = {node: number for number, box in enumerate(boxes) for node in box.nodes}
        readers = defaultdict(list)  # by receiver: the boxes of the nodes that have that input
        for node in sorted(box_of, key=lambda node: -abs(self._strongest.get(node, 0))):
            for receiver in self._graph.inputs_of[node].values():
                readers[receiver].append(box_of[node])

        shares: dict[tuple[int, int], dict[str, float]] = defaultdict(lambda: defaultdict(float))
        for sender, receiver, path, score in self._edges.itertuples(index=False):
            ends = readers[self._graph.inputs_of[receiver][path]]
            if sender in box_of and ends:
                start = box_of[sender]
                # The heads of a KV group may be in several boxes. Prefer one that looks that way.
                end = min(ends, key=lambda x: boxes[x].looks_at != boxes[start].position)
                read_at = boxes[end].looks_at if path in ("k", "v") else boxes[end].position
                if not self._also_acts_at(sender, read_at):  # or the edge is not from its box
                    shares[start, end][path] += score

        arrows = []
        for (start, end), by_input in shares.items():
            largest = max(map(abs, by_input.values()))
            inputs = [path for path in "qkv" if abs(by_input.get(path, 0)) > largest / 3]
            if start != end:
                arrows.append(Arrow(start, end, "".join(inputs), sum(by_input.values())))
        arrows.sort(key=lambda arrow: -abs(arrow.share))
        weakest_first = arrows[::-1]
        needed = {*{x.start: x for x in weakest_first}.values()}
        needed |= {*{x.end: x for x in weakest_first}.values()}
        others = [x for x in arrows if x not in needed and abs(x.share) >= self._least]
        spare = others[: max(0, len(boxes) + _SPARE_ARROWS - len(needed))]
        return [arrow for arrow in arrows if arrow in needed or arrow in spare]
