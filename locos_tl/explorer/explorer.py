"""`explore`, and the `Explorer` that it gives: the widget as Python sees it."""

from collections.abc import Iterable
from typing import Any

import numpy as np
import pandas as pd

from locos_tl.circuits.circuit import Circuit
from locos_tl.data.task import Task, TaskLike
from locos_tl.data.trial import Trial
from locos_tl.data.trials import require_needles, some_trials
from locos_tl.errors import InputError, whole_number
from locos_tl.explorer.code import code_of
from locos_tl.explorer.session import REPLY_TOKENS, Colours, Session
from locos_tl.explorer.widget import ExplorerWidget
from locos_tl.heads import Head, HeadLike, Node
from locos_tl.model import Model
from locos_tl.model.view.undo import borrows_model
from locos_tl.rankings.head_scores import HeadScores, require_fit
from locos_tl.runs.runner import Runner
from locos_tl.scoring.attribution import attribute


class Explorer:
    """A live view of a model's heads. Set `head`, `ablated`, `index` or `trial`, and it follows.

    The numbers are computed when they are asked for, by the page or by you. Jupyter holds on to
    every widget, so it is this object that keeps the model alive, and not its `widget`.
    """

    def __init__(self, model: Model, session: Session, progress: bool) -> None:
        self._model = model
        self._session = session
        self._progress = progress
        self.widget = ExplorerWidget(session)

    def _result(self, name: str) -> Any:
        result = self._session.result(name, self._progress)
        self.widget.publish()
        return result

    @property
    def head(self) -> Head | Node | None:
        """The chosen head, or MLP."""
        node = self._session.node
        return Head(node.layer, node.index) if node and node.kind == "head" else node

    @head.setter
    def head(self, head: HeadLike | None) -> None:
        self._session.choose(self._session.runner(), head)
        self.widget.publish()

    @property
    def ablated(self) -> list[Head]:
        """The heads and MLPs that are taken out. On a trial, a head's query is replaced by its
        mean, as `ablate` does by default. On a pair, its output is that of the corrupted prompt.
        """
        return list(self._session.out)

    @ablated.setter
    def ablated(self, heads: HeadLike | Iterable[HeadLike]) -> None:
        self._session.out = self._session.runner().view.checked_parts(heads)
        self.widget.publish()

    @property
    def index(self) -> int:
        """The index of the trial or pair that was opened last."""
        return self._session.index

    @index.setter
    def index(self, index: int) -> None:
        index = whole_number("index", index, maximum=len(self._session.given) - 1)
        self._session.open(self._session.runner(), index)
        self.widget.publish()

    @property
    def trial(self) -> Trial:
        """The trial that is shown, with any edits. A pair's needle is where its prompts differ."""
        return self._session.case.trial

    @trial.setter
    def trial(self, trial: Trial) -> None:
        self._session.open(self._session.runner(), some_trials([trial])[0])
        self.widget.publish()

    @property
    def probability(self) -> float:
        """The probability of the whole expected answer, with the `ablated` heads taken out."""
        return self._result("probability")

    @property
    def reply(self) -> str:
        """The greedy reply under that ablation."""
        return self._result("reply")

    @property
    def circuit(self) -> Circuit | None:
        """The circuit that is drawn: that of a task's first 16 pairs, or of a typed pair."""
        return Circuit(self._model, self._result("circuit")) if self._session.task else None

    @property
    def code(self) -> str:
        """Code that prints the numbers on the page, in a fresh kernel."""
        if self._session.node and self._session.known("edges") is None:
            self._session.take_step("edges")  # which say at which token the node is shown
        return code_of(self._session)

    def to_frame(self) -> pd.DataFrame:
        """The chosen head's φ and attention at the answer, a row a token."""
        found = attribute(self._model, self.trial, max_new_tokens=REPLY_TOKENS)
        return found.to_frame(heads=self.head if isinstance(self.head, Head) else None)

    def close(self) -> None:
        """Take the widget off the page."""
        self.widget.close()

    def _ipython_display_(self) -> None:
        self.widget.show()

    def __repr__(self) -> str:
        self._result("probability")
        return self._session.sentence()


@borrows_model
def explore(
    model: Model,
    trials_or_task: TaskLike | Trial,
    *,
    scores: HeadScores | None = None,
    progress: bool = True,
) -> Explorer:
    """Explore a model by clicking, in Jupyter: where each head looks, who points it there, what it
    reads and writes, whom it feeds, and what is lost without it.

    Args:
        scores: Colour the map of all heads. By default it is of the open prompt alone: LOCOS on a
            trial, and on a pair the score of each head's edges.
    """
    runner = Runner(model, progress=False)
    given: Any = trials_or_task
    if not isinstance(given, Task):
        given = some_trials(given)
        require_needles(given)
    colours = None
    if scores is not None:
        if not isinstance(scores, HeadScores):
            raise InputError('scores must be one method\'s HeadScores, such as scores["locos"].')
        require_fit(runner.view, scores.method, scores)
        values = scores.by_head(runner.view.n_heads).values.cpu().numpy()
        no_mlps = np.pad(values, [(0, 0), (0, 1)], constant_values=np.nan)
        colours = Colours(no_mlps, f"The scores that you gave: {scores.method}.")
    session = Session(runner, given, colours)
    session.result("probability")
    return Explorer(model, session, progress)
