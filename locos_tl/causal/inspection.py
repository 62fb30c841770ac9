"""`inspect_head`: one head or MLP, taken apart."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from functools import cached_property
from typing import Any

import pandas as pd
from plotly.graph_objects import Figure

from locos_tl.causal.node_inputs import PATH_NAMES, input_tables
from locos_tl.circuits.attending import REMAINDERS, Attending
from locos_tl.circuits.positions import Positions
from locos_tl.circuits.survey import scored
from locos_tl.data.prompts import forcing_note
from locos_tl.data.task import Task, TaskLike, as_task
from locos_tl.defaults import STEPS
from locos_tl.errors import InputError, ModelError, whole_number
from locos_tl.heads import Head, HeadLike, Node
from locos_tl.io.display import Result, Summary, with_origin
from locos_tl.model import Model
from locos_tl.model.checking.check_graph import checked_graph
from locos_tl.model.checking.self_check import checked_view
from locos_tl.model.view.undo import borrowed, borrows_model
from locos_tl.plots.head_figure import Panel, head_figure
from locos_tl.runs.runner import Runner

_STEPS_TO_PLACE = 2  # points of the integrated gradient that finds where a head acts


class Inspection(Result):
    """One head or MLP, taken apart. Each table is computed when it is first asked for.

    An *effect* is what the metric loses, through all later layers, when an edge into the node
    carries its sender's corrupted write. By default that is in logits. An MLP has one `input`
    where a head has `q`, `k` and `v`.
    """

    def __init__(self, runner: Runner, task: Task, node: Node, verify: int, position: Any) -> None:
        self.head = Head(node.layer, node.index) if node.kind == "head" else node
        self._runner = runner
        self._task = task
        self._node = node
        self._verify = verify
        self._graph = checked_graph(runner.view)
        self._pairs = task.pairs(runner.tokenizer)
        self._positions = Positions(runner.tokenizer, self._pairs)
        self._queries = [] if position is None else [x.positions(position)[-1] for x in self._pairs]
        runner.notes += forcing_note([pair.prompt for pair in self._pairs])
        self.meta = runner.meta(task)
        self._is_later = False
        if runner.view.hook_names:  # which may be gone by the time that a table is asked for
            self.plot()
        self._is_later = True

    @contextmanager
    def _as_it_was(self) -> Iterator[Runner]:
        """A runner for the model as it was inspected: with its weights, and with no later hook."""
        first = self._runner
        model = first.view.model
        with (
            borrowed(model),
            checked_view(model).hooks_set_aside() if self._is_later else nullcontext(),
        ):
            sizes = first.batching.batch_size, first.batching.chunk_size
            runner = Runner(model, first.seed, *sizes, first.progress, in_float32=True)
            if runner.meta(self._task)["identity"] != self.meta["identity"]:
                raise ModelError("The model has changed since inspect_head: call that again.")
            yield runner
        self.meta["notes"] += runner.notes

    # Where it looks

    @cached_property
    def _attending(self) -> Attending:
        if self._node.kind != "head":
            raise InputError(f"{self._node} has no attention: see senders() and receivers().")
        with self._as_it_was() as runner:
            about = self._graph, self._pairs, self._positions
            queries = dict(enumerate(self._queries))
            if not queries:
                found = scored(runner, *about, _STEPS_TO_PLACE)
                sender = self._graph.sender_nodes.index(self._node)
                for index in range(len(self._pairs)):
                    if (query := found.query(self._positions, index, sender)) is not None:
                        queries[index] = query
            return Attending(runner, *about, queries, self._node)

    @cached_property
    def _why(self) -> pd.DataFrame:
        attending = self._attending
        with self._as_it_was() as runner:
            return attending.why_table(runner)

    def looks(self) -> pd.DataFrame:
        """A table of `position, key, clean, corrupted`, the strongest row first: the head's
        attention in both prompts, from the position at which it acts. Sinks are left out.
        """
        return self._attending.looks_table()

    def why(self) -> pd.DataFrame:
        """A table of `sender, q, k`, the strongest first: who makes the head look where it does.

        The head's *preference* is its attention score for the first key of `looks`, less that for
        the key that it turns to in the corrupted prompt. All cells add up to what the preference
        loses under the corruption. So the last rows hold what no one sender explains: the
        "remainder", from the changed scale of a norm, and "q and k together".
        """
        return self._why.copy()

    # What feeds it, and what it feeds

    @cached_property
    def _inputs(self) -> dict[str, pd.DataFrame]:
        with self._as_it_was() as runner:
            return input_tables(runner, self._graph, self._task, self._node, self._verify)

    @cached_property
    def _receivers(self) -> pd.DataFrame:
        graph = self._graph
        with self._as_it_was() as runner:
            scores = scored(runner, graph, self._pairs, self._positions, STEPS).edges
        sender = graph.sender_nodes.index(self._node)
        frame = pd.DataFrame(graph.receiver_nodes, columns=["receiver", "input"]).astype(str)
        frame = frame.assign(score=scores[:, sender].double().numpy())[
            graph.edges[:, sender].numpy()
        ]
        return frame.sort_values(
            "score", key=abs, ascending=False, kind="stable", ignore_index=True
        )

    def writes(self) -> pd.DataFrame:
        """A table of `token, logit, trial, answer`, strongest first: for each pair, the five tokens
        that the clean output raises most above the mean token; on trials, a head's output from the
        needle.
        """
        return self._inputs["writes"].copy()

    def senders(self) -> pd.DataFrame:
        """A table of `sender, q, k, v`, a row for the embedding and each earlier head and MLP: the
        effect of its edge into the head's query, keys and values. An integrated gradient estimates
        it.
        """
        return self._inputs["senders"].copy()

    def receivers(self) -> pd.DataFrame:
        """A table of `receiver, input, score`, strongest first: the edges out of the node, scored
        as in `find_circuit`.
        """
        return self._receivers.copy()

    def totals(self) -> pd.DataFrame:
        """A table with a row for each `path`: the sums over `embed`, `MLPs` and `heads`; the exact
        `total` of swapping that whole input; and what is `left_over`, which the estimates miss.
        """
        return self._inputs["totals"].copy()

    def verified(self) -> pd.DataFrame:
        """A table of `sender, path, estimate, effect, low, high`: the strongest edges, each really
        swapped.
        """
        return self._inputs["verified"].copy()

    def to_frame(self) -> pd.DataFrame:
        """A table of `layer, head, q, k, v`: the rows of `senders` that are attention heads."""
        return self._inputs["heads"].copy()

    # Showing it

    @with_origin
    def plot(self) -> Figure:
        """A picture of where the head looks, who points it there, what it reads, what it writes,
        and whom it feeds.
        """
        senders = self.senders().set_index("sender")
        receivers = self.receivers()
        receivers.index = (receivers["receiver"] + " " + receivers["input"]).str.strip()
        written = self.writes()
        written = written[written["trial"] == written["trial"].min()]
        written.index = written["token"].map(repr)
        panels = [
            Panel("What it reads", "effect on the metric", senders.iloc[:, -1]),
            Panel(
                f"What it writes, in pair {written['trial'].iloc[0]}", "logits", written["logit"]
            ),
            Panel("Whom it feeds", "effect on the metric", receivers["score"]),
        ]
        if self._node.kind != "head":
            return head_figure(str(self._node), None, panels)
        why = self.why().set_index("sender").drop(list(REMAINDERS)).stack()
        why.index = [f"{sender} {path}" for sender, path in why.index]
        panels.insert(0, Panel("Who points it there", "attention score", why))
        looks = self.looks().set_index("key")
        in_order = [name for name in self._positions.names if name in looks.index]
        return head_figure(str(self._node), looks.loc[in_order], panels)

    def _summary(self) -> Summary:
        tokens = ", ".join(map(repr, list(dict.fromkeys(self.writes()["token"]))[:6]))
        notes = [
            "effect: what the metric loses, through all later layers, when one path gets the "
            "sender's corrupted write. estimate: the same from gradients."
        ]
        for row in self.totals().set_index("path").rename(PATH_NAMES).itertuples():
            parts = [f"{x.replace('_', ' ')} {getattr(row, x):.2f}" for x in row._fields[1:-1]]
            notes.append(f"All of its {row.Index}: {row.total:.2f}, of which {', '.join(parts)}.")
        for row in self.looks()[:1].itertuples() if self._node.kind == "head" else ():
            notes.append(
                f"At {row.position} it looks at {row.key}, with attention {row.clean:.2f}; "
                f"in the corrupted prompt, {row.corrupted:.2f}."
            )
        notes.append(f"Directly, it writes most toward {tokens}.")
        return Summary(f"What feeds {self.head}", self.verified(), notes + self.meta["notes"])


@borrows_model
def inspect_head(
    model: Model,
    head: HeadLike,
    trials: TaskLike,
    *,
    position: int | str | None = None,
    verify: int = 2,
    seed: int = 0,
    batch_size: int | None = None,
    chunk_size: int | None = None,
    progress: bool = True,
) -> Inspection:
    """Take a head or an MLP apart on a task, or on trials, whose needle is then corrupted.

    Only direct edges into it count: a sender that acts through an MLP shows as that MLP.

    Args:
        head: Such as "L9H9", or "MLP10".
        position: The token that `looks` and `why` are about, by index or name. By default it is
            where the head acts.
        verify: How many of the strongest senders of each path are checked by really swapping them.
    """
    verify = whole_number("verify", verify)
    runner = Runner(model, seed, batch_size, chunk_size, progress, in_float32=True)
    node = runner.view.checked_node(head)
    return Inspection(
        runner, as_task(runner.tokenizer, trials, runner.seed), node, verify, position
    )
