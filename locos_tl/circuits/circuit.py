"""`Circuit`: a set of a model's edges, as a value that one can cut, combine, test and save."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import replace
from itertools import product
from math import nan
from typing import Any

import pandas as pd
import torch
from plotly.graph_objects import Figure

from locos_tl.circuits import files
from locos_tl.circuits.faithfulness import DESIGN, CircuitRuns, Condition
from locos_tl.circuits.roles import Roles
from locos_tl.circuits.selection import (
    Ranking,
    Selection,
    among,
    by_score,
    joined,
    listed,
    nodes_in,
)
from locos_tl.circuits.survey import survey
from locos_tl.curves.builder import CurveBuilder, Point
from locos_tl.curves.curve import Curve
from locos_tl.data.task import TaskLike, as_task
from locos_tl.defaults import STEPS
from locos_tl.errors import InputError, as_list, counted, warn, whole_number
from locos_tl.heads import Head
from locos_tl.io.display import Result, Summary, origin_of, signed
from locos_tl.io.files import PathLike
from locos_tl.maths.statistics import seeded
from locos_tl.model import Model
from locos_tl.model.checking.check_graph import checked_graph
from locos_tl.model.checking.self_check import checked_view
from locos_tl.model.view.identity import describe
from locos_tl.model.view.model_view import ModelView
from locos_tl.model.view.undo import borrowed
from locos_tl.plots.graph import graph_figure
from locos_tl.plots.role_figure import role_figure
from locos_tl.runs.runner import Runner

_ROWS_SHOWN = 10
_MOST_DRAWN = 1000


class Circuit(Result):
    """A set of a model's edges. `find_circuit` finds one, and this makes one by hand.

    `a | b`, `a & b`, `a - b` and `~a` work as on sets. The result has the scores and the pairs of
    the left circuit, where that has any.

    Args:
        edges: A table like that of `to_frame`, or a list such as `[("L8H6", "L9H9", "q"),
            ("L9H9", "logits", "")]`.
        nodes: In place of `edges`: all edges among these heads and MLPs, the embedding and the
            logits.
    """

    def __init__(
        self,
        model: Model,
        edges: pd.DataFrame | Iterable[Sequence[Any]] | Selection | None = None,
        *,
        nodes: Iterable[Any] | None = None,
    ) -> None:
        if (edges is None) == (nodes is None):
            raise InputError("Give a circuit either its edges or its nodes.")
        self._model = model
        self.selection = edges if isinstance(edges, Selection) else _by_hand(model, edges, nodes)

    @property
    def meta(self) -> dict[str, Any]:
        """The model, and the data and the settings that the circuit was found with."""
        return self.selection.meta | {"edges": len(self)}

    @property
    def gap(self) -> float:
        """The metric on the clean prompts less that on the corrupted ones, over the pairs that
        were used to find the circuit. Scores are in the same units.
        """
        return self.meta.get("gap", nan)

    # Files

    def save(self, path: PathLike, *, format: str = "ours") -> None:
        """Write JSON that `Circuit.load` reads back; or with format="eap-ig", a graph for EAP-IG
        and MIB.
        """
        files.save(self.selection, path, format)

    @classmethod
    def load(cls, path: PathLike, model: Model) -> Circuit:
        """Read a file of ours, or a graph of EAP-IG or MIB. One of another model is refused."""
        with borrowed(model):
            view = checked_view(model)
            return cls(model, files.load(path, checked_graph(view), meta_of_the_model(view)))

    # Cutting and combining

    def __len__(self) -> int:
        return len(self.selection.edges)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Circuit) and self._names() == other._names()

    def __hash__(self) -> int:
        return hash(self._names())

    def _names(self) -> frozenset[tuple[str, ...]]:
        return frozenset(self.to_frame().drop(columns="score").itertuples(index=False, name=None))

    def top(self, n: int) -> Circuit:
        """The circuit of the first `n` of these edges."""
        n = whole_number("n", n)
        own = self.selection
        runners_up = torch.cat([own.edges[n:], own.runners_up])
        return Circuit(self._model, replace(own, edges=own.edges[:n], runners_up=runners_up))

    def without(self, *nodes: Any) -> Circuit:
        """The circuit with no edge into or out of those nodes, such as "L8H6" or "MLP0"."""
        frame = self.selection.frame()
        named = nodes_in(self.selection.graph, nodes)
        touches = frame["sender"].isin(named) | frame["receiver"].isin(named)
        is_kept = torch.tensor(~touches.to_numpy(bool))
        return Circuit(self._model, self.selection.of(self.selection.edges[is_kept]))

    def __invert__(self) -> Circuit:
        own = self.selection
        others = (own.graph.edges & ~own.graph.mask_of(own.edges)).nonzero()
        return Circuit(self._model, own.of(by_score(others, own.scores)))

    def __or__(self, other: Circuit) -> Circuit:
        left, right = self._beside(other)
        edges = torch.cat([left.edges, right.edges[~left.holds(right.edges)]])
        return Circuit(self._model, joined(left, right, edges))

    def __and__(self, other: Circuit) -> Circuit:
        left, right = self._beside(other)
        return Circuit(self._model, joined(left, right, left.edges[right.holds(left.edges)]))

    def __sub__(self, other: Circuit) -> Circuit:
        left, right = self._beside(other)
        return Circuit(self._model, joined(left, right, left.edges[~right.holds(left.edges)]))

    def _beside(self, other: Circuit) -> tuple[Selection, Selection]:
        if not isinstance(other, Circuit):
            raise InputError(f"Cannot combine a circuit with {other!r:.40}: see Circuit.without.")
        files.require_its_model(other.meta, self.meta)
        return self.selection, other.selection

    # Reading

    def to_frame(self, *, by_position: bool = False) -> pd.DataFrame:
        """A table of `sender, receiver, input, score`, in the order of the ranking. `input` is q, k
        or v for attention.

        With `by_position`, a table of `sender, position, score`: what all edges of each of the
        circuit's senders score together, from each position.
        """
        if not by_position:
            return self.selection.frame().astype({"sender": str, "receiver": str})
        activity = self._surveyed(None).activity
        assert activity is not None
        senders = list(dict.fromkeys(self.selection.edges[:, 1].tolist()))
        names = [str(self.selection.graph.sender_nodes[number]) for number in senders]
        rows = pd.DataFrame(product(names, activity.positions), columns=["sender", "position"])
        return rows.assign(score=activity.scores[senders].flatten().double().numpy())

    def connected(self) -> pd.DataFrame:
        """The edges that have a path to the logits. The others change no output."""
        return Circuit(self._model, self.selection.connected).to_frame()

    @property
    def heads(self) -> list[Head]:
        """The circuit's attention heads that reach the logits, strongest first. KV groups are not
        listed.
        """
        ends = self.selection.connected.frame()[["sender", "receiver"]].to_numpy().ravel()
        return [Head(node.layer, node.index) for node in dict.fromkeys(ends) if node.kind == "head"]

    def roles(self, task: TaskLike | None = None, *, progress: bool = True) -> pd.DataFrame:
        """A table of `position, looks_at, sign, heads, share`, strongest first: the groups of heads
        that act at one position, look at one position from there, and push the metric one way.

        `share` is what a role's edges to other nodes score, as a share of the gap. A long path
        counts in every role that it passes through, so the shares do not add up to 1.

        Args:
            task: By default, the pairs that the circuit was found on.
        """
        return Roles(self._surveyed(task, progress)).frame()

    def plot(
        self, task: TaskLike | None = None, *, all_edges: bool = False, progress: bool = True
    ) -> Figure:
        """The roles as boxes above the prompt's tokens, with the strongest arrows between them.

        Args:
            task: By default, the pairs that the circuit was found on.
            all_edges: Draw every head and edge in place of that, as for a circuit with no pairs.
        """
        own = self.selection if task is None else self._surveyed(task, progress)
        title = f"A circuit of {counted(len(self), 'edge')}"
        if own.activity and not all_edges:
            return signed(role_figure(Roles(own).diagram(), title), origin_of(own.meta))
        connected = own.connected.frame()
        frame = connected[:_MOST_DRAWN].assign(score=connected["score"] / own.meta.get("gap", nan))
        if len(frame) < len(self):
            which = "strongest " if len(frame) < len(connected) else ""
            title += f": the {which}{len(frame):,} that have a path to the logits"
        return signed(graph_figure(frame, title), origin_of(own.meta))

    def _surveyed(self, given: TaskLike | None, progress: bool = False) -> Selection:
        """These edges with their scores and places on a task, or on their own pairs."""
        own = self.selection
        if given is None:
            if own.activity is None:
                raise InputError("This circuit was not found on any pairs: give roles() a task.")
            return own
        with borrowed(self._model):
            runner = Runner(self._model, own.meta["seed"], progress=progress, in_float32=True)
            task = as_task(runner.tokenizer, given, runner.seed)
            found = survey(runner, checked_graph(runner.view), task, own.meta.get("steps", STEPS))
            meta = runner.meta(task) | {"gap": found.gap}
        return Selection(own.graph, own.edges, found.scores, meta, found.activity)

    def _summary(self) -> Summary:
        title = f"A circuit of {len(self):,} of {int(self.selection.graph.edges.sum()):,} edges"
        connected = self.connected()
        reach = f"{counted(len(connected), 'edge')} and {counted(len(self.heads), 'head')}"
        notes = [f"{reach} have a path to the logits."]
        if not (self.selection.activity and self.heads):
            return Summary(title, self.to_frame()[:_ROWS_SHOWN], notes + self.meta["notes"])
        roles = self.roles()
        table = roles[:_ROWS_SHOWN].rename(columns={"position": "at", "looks_at": "looks at"})
        table["sign"] = table["sign"].map({1: "+", -1: "−"})
        table["heads"] = table["heads"].map(_head_names)
        strongest = [
            f"{edge.sender} → {edge.receiver}" + (f" ({edge.input})" if edge.input else "")
            for edge in connected[:5].itertuples()
        ]
        notes += [
            f"share: an estimate of how much of the gap, {self.gap:.2f}, passes through that role.",
            f"The first edges are {', '.join(strongest)}.",
        ]
        which = f"the {len(table)} strongest of its" if len(table) < len(roles) else "its"
        title += f": {which} {counted(len(roles), 'role')}"
        return Summary(title, table, notes + self.meta["notes"])

    # Testing

    def faithfulness(
        self, task: TaskLike, *, batch_size: int | None = None, progress: bool = True
    ) -> float:
        """The share of the gap that is left when every other edge carries its corrupted write.

        All edges give 1, and none 0. Measure it on other pairs than the circuit was found on.
        Errors on single pairs can cancel in it, so `curve` gives the KL divergence too.
        """
        rankings = {"circuit": self.selection.edges}
        curve = self._measured(task, rankings, [len(self)], batch_size, progress)
        return float(curve.to_frame()["faithfulness"].item())

    def curve(
        self,
        task: TaskLike,
        *,
        edges: int | Sequence[int] | None = None,
        batch_size: int | None = None,
        progress: bool = True,
    ) -> Curve:
        """The faithfulness of the first edges, and of as many random ones, with intervals.

        Beside it are `kl_removed`, the share of the KL divergence between the clean prediction and
        the corrupted one that those edges remove; and `complement`, the faithfulness of all others.

        Args:
            edges: The numbers of edges. By default from none to twice this circuit's, doubling.
                Only a circuit that was just found knows which edges come after its own.
        """
        own = self.selection
        ranked = torch.cat([own.edges, own.runners_up])
        if edges is None:
            edges = [0, *(int(len(self) * 2**power) for power in range(-4, 2))]
        counts = sorted({count_of(count, len(ranked)) for count in as_list(edges)})
        if not counts:
            raise InputError("edges is empty: give some numbers, such as [50, 100, 200].")
        every = own.graph.edges.nonzero()
        shuffled = every[torch.randperm(len(every), generator=seeded(self.meta["seed"]))]
        rankings = {"circuit": ranked, "random": shuffled}
        return self._measured(task, rankings, counts, batch_size, progress)

    def _measured(
        self,
        given: TaskLike,
        rankings: dict[str, Ranking],
        counts: list[int],
        batch_size: int | None,
        progress: bool,
    ) -> Curve:
        """The curve of each ranking's first edges. Beside a control, the complement is run too."""
        with borrowed(self._model):
            seed = self.meta["seed"]
            runner = Runner(self._model, seed, batch_size, None, progress, in_float32=True)
            task = as_task(runner.tokenizer, given, seed)
            graph = checked_graph(runner.view)
            runs = CircuitRuns(runner.view, graph, task.pairs(runner.tokenizer))
            ties = set(self.meta.get("ties", []))
            held_out = [ties.isdisjoint(item.ties) for item in task.items]
            if not all(held_out) and set(counts) - {0, int(graph.edges.sum())}:
                warn(
                    f"{held_out.count(False)} of {len(task)} pairs are not held out from those "
                    "that the circuit was found on, which flatters it: use Task.split()."
                )

            conditions: dict[Point, list[Condition]] = {}
            for (name, ranked), count in product(rankings.items(), counts):
                with_complement = name == "circuit" and "random" in rankings
                condition = runs.condition(ranked[:count], with_complement)
                conditions[name, count] = [condition] * len(task)
            builder = CurveBuilder(runner, DESIGN, task, held_out)
            builder.add("circuits", runs, conditions)
            return builder.curve("circuit", ["random"])


def count_of(edges: Any, total: int) -> int:
    """The number of edges that a user asks for, of so many."""
    return total if edges == "all" else min(total, whole_number('edges, if not "all",', edges))


def meta_of_the_model(view: ModelView) -> dict[str, Any]:
    """What every circuit records, also one that was found on no pairs."""
    sizes = {name: getattr(view, name) for name in ("n_layers", "n_heads", "n_kv_heads")}
    sizes["d_model"] = view.model.cfg.d_model
    return {**describe(view), "sizes": sizes, "seed": 0, "notes": []}


def _by_hand(model: Model, edges: Any, nodes: Any) -> Selection:
    with borrowed(model):
        view = checked_view(model)
        graph, meta = checked_graph(view), meta_of_the_model(view)
    if nodes is not None:
        return among(graph, nodes_in(graph, nodes), meta)
    if isinstance(edges, pd.DataFrame):
        table = edges.rename(columns=lambda name: str(name).strip().lower()).dropna(how="all")
        if not {"sender", "receiver"} <= set(table):
            raise InputError("A table of edges needs the columns sender, receiver and input.")
        edges = table.reindex(columns=["sender", "receiver", "input", "score"]).to_numpy().tolist()
    return listed(graph, as_list(edges), meta)


def _head_names(heads: list[Head]) -> str:
    more = f" and {len(heads) - _ROWS_SHOWN} more" if len(heads) > _ROWS_SHOWN else ""
    return " ".join(map(str, heads[:_ROWS_SHOWN])) + more
