"""`Session`: what the user has chosen in the explorer, and the steps that work out what to show.

A choice costs nothing. Each *step* computes one result, and keeps it under a key that says what it
depends on. So a result of an earlier choice is never shown, and the page can ask for one short
step at a time, between which it passes on the latest click.
"""

import weakref
from collections import defaultdict
from collections.abc import Callable, Hashable
from contextlib import AbstractContextManager, nullcontext
from math import ceil
from typing import Any, NamedTuple

import numpy as np

from locos_tl.causal.ablation import ablate
from locos_tl.causal.calibration import calibrate
from locos_tl.causal.sweep import AblatedMetric
from locos_tl.circuits.attending import REMAINDERS, Attending
from locos_tl.circuits.finding import find_circuit
from locos_tl.circuits.selection import Selection
from locos_tl.data.task import Task
from locos_tl.data.trial import Trial
from locos_tl.data.trials import Trials
from locos_tl.errors import InputError, ModelError, excerpt
from locos_tl.explorer.case import (
    Case,
    Edges,
    Link,
    answer_probability,
    head_at,
    mlp_at,
    strongest,
    with_input,
)
from locos_tl.heads import MLP, Head, Node, as_node
from locos_tl.model import Model
from locos_tl.model.checking.check_graph import checked_graph
from locos_tl.model.view.identity import describe_briefly
from locos_tl.model.view.undo import borrowed
from locos_tl.plots.figures import Grid
from locos_tl.runs.ledger import Journal, resumable
from locos_tl.runs.runner import Runner
from locos_tl.scoring.score_heads import score_heads
from locos_tl.uses.steering import generate

REPLY_TOKENS = 16
CIRCUIT_PAIRS = 16  # the first of a task, on which its circuit is found
_PAIRS_A_STEP = 2


class Colours(NamedTuple):
    """The map of all heads: layer × head, with a last column for the MLPs. NaN has no colour."""

    values: Grid
    caption: str


class Step(NamedTuple):
    doing: str  # what the page says meanwhile
    key: Hashable
    compute: Callable[[Runner], Any]


class Paused(Exception):
    """Ends a step that has more to do."""


class _PausingJournal(Journal):
    """A journal in memory, which pauses `find_circuit` after each block of pairs."""

    def __init__(self) -> None:
        self.saved: dict[str, dict[str, Any]] = defaultdict(dict)

    def read(self, name: str) -> dict[str, Any]:
        return self.saved[name]

    def append(self, name: str, results: dict[str, Any]) -> None:
        self.saved[name] |= results
        if name == "edges":
            raise Paused


class Session:
    """The explorer's state. It does not keep its model alive.

    Attributes:
        index: Of the given trial or pair that was opened last.
        task: The task whose circuit is drawn, if any: the given one, or a pair that was typed.
        token: The token that was chosen, if not the one at which `node` acts.
        out: The heads and MLPs that are taken out.
    """

    def __init__(self, runner: Runner, given: Task | Trials, colours: Colours | None) -> None:
        view = runner.view
        self._model = weakref.ref(view.model)
        self._colours = colours
        self._kept: dict[str, tuple[Hashable, Any]] = {}  # a key, and the result or an exception
        self._journals: dict[Task, _PausingJournal] = defaultdict(_PausingJournal)
        self.about = describe_briefly(view)
        self.parts = {*view.heads, *(MLP(x, -1) for x in range(view.n_layers) if view.mlp_hooks(x))}
        self.shape = view.shape
        self.n_kv_heads = view.n_kv_heads
        self.given = given
        self.node: Node | None = None
        self.out: list[Head] = []
        self.open(runner, 0)

    @property
    def model(self) -> Model:
        if (model := self._model()) is None:
            raise ModelError("The model has been deleted: load it, and run this cell again.")
        return model

    def runner(self, progress: bool = False) -> Runner:
        return Runner(self.model, progress=progress)

    def open(self, runner: Runner, what: int | Task | Trial) -> None:
        """Open one of the given trials or pairs by its index, or one of the user's own."""
        own = self.given[what] if isinstance(what, int) else what
        self.case = Case.of(runner, own)
        self.is_own = not isinstance(what, int)
        self.index: int = what if isinstance(what, int) else self.index
        whole = own if self.is_own else self.given
        self.task = whole if isinstance(whole, Task) else None
        self.token: int | None = None

    def choose(self, runner: Runner, name: Any) -> None:
        """Choose a node, which is then shown at the token where it acts."""
        if str(name).startswith(("embed", "logits", "mixer")):
            self.node = as_node(name, checked_graph(runner.view).nodes)
        else:
            self.node = None if name is None else runner.view.checked_node(name)
        self.token = None

    def sentence(self) -> str:
        """The outcome in words."""
        out = ", ".join(map(str, self.out)) or "no head"
        known = self.known("probability")
        chance = f"a probability of {known:.3f}" if isinstance(known, float) else "yet to be run"
        return f"With {out} ablated, {excerpt(self.case.trial.answers[0], 30)} has {chance}."

    # Steps

    def steps(self) -> dict[str, Step]:
        """The steps that the present choices call for, the most urgent first."""
        case, node, out = self.case, self.node, tuple(self.out)
        steps = {}
        if out and case.is_a_trial:
            steps["means"] = Step("Averaging the queries of all prompts", None, self._means)
        steps["probability"] = Step("Running the model", (case, out), self._probability)
        if not case.is_a_trial:
            steps["gap"] = Step("Running both prompts", (case, out), self._gap)
        if case.is_a_trial:
            steps["colours"] = Step("Scoring every head", case, self._map)
        steps["edges"] = Step("Scoring every edge", case, lambda runner: Edges.of(runner, case))
        steps.setdefault("colours", Step("Scoring every head", case, self._map))
        if node and node.kind in ("head", "MLP"):
            steps["look"] = Step(f"Looking at {node}", (case, node, self.token), self._look)
        if node and node.kind == "head":
            steps["why"] = Step(f"Finding who points {node}", (case, node, self.token), self._why)
        steps["reply"] = Step("Writing the reply", (case, out), self._reply)
        if self.task:
            steps["circuit"] = Step("Finding the circuit", self.task, self._circuit)
        return steps

    def known(self, name: str) -> Any:
        """A step's result or exception for the present choices; or None, if it has neither yet."""
        step = self.steps().get(name)
        key, result = self._kept.get(name, (None, None))
        return result if step and key == step.key else None

    def next_step(self) -> str | None:
        return next((name for name in self.steps() if self.known(name) is None), None)

    def take_step(self, name: str, progress: bool = False) -> None:
        """Work on a step. An error is kept as its result, without the tensors of its traceback."""
        step = self.steps()[name]
        try:
            with borrowed(self.model):
                self._kept[name] = step.key, step.compute(self.runner(progress))
        except Paused:
            pass
        except Exception as error:
            kind = type(error) if isinstance(error, (InputError, ModelError)) else ModelError
            cause = (
                "" if kind is type(error) else f"{step.doing} failed with {type(error).__name__}: "
            )
            self._kept[name] = step.key, kind(f"{cause}{error}")

    def result(self, name: str, progress: bool = False) -> Any:
        """A step's result, which is computed now if need be."""
        while (result := self.known(name)) is None:
            self.take_step(name, progress)
        if isinstance(result, Exception):
            del self._kept[name]  # to try again the next time
            raise result
        return result

    def share_done(self, name: str) -> float | None:
        """How far a step that pauses has come."""
        if name != "circuit" or self.task is None:
            return None
        blocks = ceil(min(len(self.task), CIRCUIT_PAIRS) / _PAIRS_A_STEP)
        return len(self._journals[self.task].saved["edges"]) / (blocks + 1)

    # What each step computes

    def _means(self, runner: Runner) -> Any:
        prompts: Any = self.given
        return calibrate(runner, "query", "mean", prompts)

    def _taken_out(self) -> AbstractContextManager[Any]:
        """The ablation: on a trial the paper's, and on a pair that of `ablation_curve`."""
        if not self.out:
            return nullcontext()
        if self.case.is_a_trial:
            return ablate(self.model, self.out, calibrate_on=self.result("means"), progress=False)
        return ablate(self.model, self.out, mode="resample", source=self.case.task)

    def _probability(self, runner: Runner) -> float:
        with self._taken_out():
            return answer_probability(self.runner(), self.case)

    def _reply(self, runner: Runner) -> str:
        with self._taken_out():
            return generate(self.model, self.case.trial.prompt, max_new_tokens=REPLY_TOKENS)

    def _gap(self, runner: Runner) -> dict[str, float]:
        """The metric of the `clean` and the `corrupted` prompt, and the ablation's `score`."""
        experiment = AblatedMetric(runner.tokenizer, self.case.task, "resample", None, False)
        with runner.view.in_float32(), runner.view.pinned(self.case.pair.prompt.length):
            [found] = experiment.measure(
                [(0, tuple(self.out))], runner.batching.suited_to(runner.view)
            )
        return found[0, tuple(self.out)]

    def _map(self, runner: Runner) -> Colours:
        if self._colours and not self.is_own:
            return self._colours
        values = np.full((self.shape[0], self.shape[1] + 1), np.nan)
        if self.case.is_a_trial:
            how: dict[str, Any] = {"methods": "locos", "teacher_force": True, "progress": False}
            values[:, :-1] = score_heads(self.model, [self.case.trial], **how)["locos"].values.cpu()
            return Colours(values, "LOCOS: what a head writes toward the answer from the needle.")
        graph, found = self.result("edges")
        for node, score in zip(graph.sender_nodes, found.by_position.sum(1).tolist(), strict=True):
            if node.kind in ("head", "MLP"):
                values[node.layer, node.index if node.kind == "head" else -1] = score
        return Colours(values, "How much each part's change raises the metric, on this pair.")

    def shown_token(self) -> int:
        """The chosen token; or else that at which the node acts; or else the answer's."""
        edges = self.known("edges")
        acts_at = edges.acts_at(self.node) if isinstance(edges, Edges) and self.node else None
        return next(x for x in (self.token, acts_at, self.case.pair.steps[0]) if x is not None)

    def _look(self, runner: Runner) -> dict[str, Any]:
        assert self.node is not None
        if self.node.kind == "MLP":
            return mlp_at(runner, self.case, self.node.layer, self.shown_token())
        return head_at(
            runner, self.case, Head(self.node.layer, self.node.index), self.shown_token()
        )

    def _why(self, runner: Runner) -> dict[str, Any]:
        """The `links` that point the head at its `key`, and away from the `other`."""
        assert self.node is not None
        runner.in_float32 = True
        about = checked_graph(runner.view), [self.case.pair], self.case.positions
        attending = Attending(runner, *about, {0: self.shown_token()}, self.node)
        parts = attending.why_table(runner).set_index("sender").drop(list(REMAINDERS)).stack()
        links = [Link(x, with_input(x, path), part) for (x, path), part in parts.items()]
        _, key, other = attending.tokens(0)
        return {"links": strongest(links, parts.abs().sum()), "key": key, "other": other}

    def _circuit(self, runner: Runner) -> Selection:
        assert self.task is not None
        pairs = self.task[:CIRCUIT_PAIRS]
        with resumable(self._journals[self.task]):
            circuit = find_circuit(self.model, pairs, batch_size=_PAIRS_A_STEP, progress=False)
        return circuit.selection
