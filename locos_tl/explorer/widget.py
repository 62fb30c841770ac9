"""The explorer's state. The page shows the traits, and asks for every change by a message."""

from base64 import b64encode
from collections.abc import Iterable
from importlib.resources import files
from typing import Any

import anywidget
import pandas as pd
import traitlets
from IPython.display import display

from locos_tl.causal.ablation import ablate
from locos_tl.causal.calibration import calibrate
from locos_tl.circuits.circuit import Circuit
from locos_tl.circuits.finding import find_circuit
from locos_tl.circuits.patching import patch
from locos_tl.data.pair import Pair
from locos_tl.data.task import Task, TaskLike, as_task
from locos_tl.data.trial import Trial, needle_text
from locos_tl.data.trials import require_needles, some_trials
from locos_tl.errors import InputError, ModelError, excerpt, whole_number
from locos_tl.explorer.case import (
    REPLY_TOKENS,
    Case,
    answer_probability,
    draw_circuit,
    draw_head_map,
)
from locos_tl.heads import Head, HeadLike, as_head
from locos_tl.io.display import origin_of
from locos_tl.model import Model
from locos_tl.model.checking.self_check import checked_view
from locos_tl.model.text.prompt import joint
from locos_tl.model.text.tokenizer import Tokenizer
from locos_tl.model.view.undo import borrowed, borrows_model
from locos_tl.plots.figures import Grid
from locos_tl.plots.views import token_view_script
from locos_tl.rankings.head_scores import HeadScores, origins_of, require_fit
from locos_tl.runs.runner import Runner
from locos_tl.scoring.score_heads import score_heads
from locos_tl.uses.steering import generate


def _own_file(name: str) -> str:
    return files(__package__).joinpath(name).read_text(encoding="utf-8")


class Explorer(anywidget.AnyWidget):
    """A live view of a model's heads. Set `head`, `ablated`, `index` or `trial`, and it follows.

    Attributes:
        probability: That of the whole expected answer, with the `ablated` heads ablated.
        reply: The greedy reply under that ablation.
        circuit: For a task, the one that is drawn.
    """

    _esm = token_view_script() + _own_file("widget.js")
    _css = _own_file("widget.css")
    fixed = traitlets.Dict().tag(sync=True)  # the pictures, and the list of trials
    case = traitlets.Dict().tag(sync=True)
    reading = traitlets.Dict().tag(sync=True)  # of the chosen head
    outcome = traitlets.Dict().tag(sync=True)  # of the ablation
    code = traitlets.Unicode().tag(sync=True)

    def __init__(
        self, model: Model, given: Any, values: Grid, caption: str, runner: Runner
    ) -> None:
        super().__init__()
        self._model = model
        self._given = given
        self._values = values
        self._caption = caption
        self._head: Head | None = None
        self._ablated: list[Head] = []
        self._index = 0
        self._pictures: list[Any] = []
        self._view = runner.view
        self._means = calibrate(runner, "query", "mean", given)
        self.circuit: Circuit | None = None
        picture = ""
        if isinstance(given, Task):
            self.circuit = find_circuit(model, given, progress=runner.progress)
            picture = draw_circuit(self.circuit.selection.connected.frame())
            names = [f"{item.label}: {excerpt(item.clean)}" for item in given.items]
        else:
            names = [f"{x.id or i}: {excerpt(needle_text(x))}" for i, x in enumerate(given)]
        self.fixed = {
            "map": draw_head_map(values, caption),
            "graph": picture,
            "names": names,
            "picture": f"locos-picture-{self.model_id}",
        }
        self.index = 0
        self.on_msg(self._on_message)

    # What is selected

    @property
    def head(self) -> Head | None:
        """The chosen head."""
        return self._head

    @head.setter
    def head(self, head: HeadLike | None) -> None:
        view = self._view
        self._head = None if head is None else as_head(head, view.shape, view.headless_layers)
        self._show_the_head()
        self._update_the_pictures()

    @property
    def ablated(self) -> list[Head]:
        """The heads whose queries are replaced by their mean, as `ablate` does by default."""
        return list(self._ablated)

    @ablated.setter
    def ablated(self, heads: HeadLike | Iterable[HeadLike]) -> None:
        self._ablated = self._view.checked_heads(heads)
        self._show_the_outcome()

    @property
    def index(self) -> int:
        """The index of the trial or pair that was opened last."""
        return self._index

    @index.setter
    def index(self, index: int) -> None:
        index = whole_number("index", index, maximum=len(self._given) - 1)
        self._open(self._given[index], index)

    @property
    def trial(self) -> Trial:
        """The trial that is shown, with any edits. A pair's needle is where its prompts differ."""
        return self._case.trial

    @trial.setter
    def trial(self, trial: Trial) -> None:
        self._open(some_trials([trial])[0], self._index)

    def to_frame(self) -> pd.DataFrame:
        """The chosen head's φ and attention, a row a token."""
        return self._case.attribution.to_frame(heads=self._head)

    # Showing it

    def _open(self, given: Trial | Task, index: int) -> None:
        with borrowed(self._model):
            tokenizer = Tokenizer(checked_view(self._model))
            task = as_task(tokenizer, given if isinstance(given, Task) else [given], 0)
            [pair] = task.pairs(tokenizer)
            trial = task.items[0].trial or _as_trial(tokenizer, pair)
            self._case = Case(tokenizer, trial, pair)
            self._unablated = answer_probability(tokenizer, trial)
        self._index = index
        self._pairs = f"task[{index}]" if isinstance(given, Task) else "[trial]"
        self.case = {"index": index, "prompt": trial.prompt, "answer": trial.answers[0]}
        self._show_the_head()
        self._show_the_outcome()

    def _show_the_head(self) -> None:
        head = self._head
        reading: dict[str, Any] = {"tokens": self._case.attribution.embedded(head)}
        if head:
            reading["head"] = str(head)
            reading["writes"] = self._case.writes(head)
            reading["from_needle"] = self._case.has_needle
            reading["feeds"] = self._case.feeds(head).to_numpy().tolist()
            reading["no_edges"] = self._case.no_edges
        self.reading = reading
        self.code = self._code()

    def _show_the_outcome(self) -> None:
        """Show the answer's probability, and then the reply, which takes longer."""
        model = self._model
        self.code = self._code()
        with borrowed(model), ablate(model, self._ablated, calibrate_on=self._means):
            self.probability = self._unablated
            if self._ablated:
                self.probability = answer_probability(Tokenizer(checked_view(model)), self.trial)
            self.outcome = {
                "ablated": [str(head) for head in self._ablated],
                "probability": self.probability,
                "unablated": self._unablated,
            }
            self.reply = generate(model, self.trial.prompt, max_new_tokens=REPLY_TOKENS)
        self.outcome = self.outcome | {"reply": self.reply}
        self._update_the_pictures()

    def _code(self) -> str:
        given = "task" if isinstance(self._given, Task) else "trials"
        trial = self.trial
        meta = f", meta={dict(trial.meta)!r}" if trial.meta else ""
        lines = [
            f"# `model` and `{given}` are what you gave to explore.",
            f"prompt = {trial.prompt!r}",
            f"trial = lt.Trial(prompt, {trial.needle!r}, {trial.answer!r}{meta})",
            f"attribution = lt.attribute(model, trial, max_new_tokens={REPLY_TOKENS})",
        ]
        if self._head:
            lines.append(f'by_token = attribution.to_frame(heads="{self._head}")')
            options = f'edges="all", steps={self._case.steps}'
            lines.append(
                f"# Its edges are among those of lt.find_circuit(model, {self._pairs}, {options})"
            )
        heads = [str(head) for head in self._ablated]
        lines.append(f"with lt.ablate(model, {heads}, calibrate_on={given}):")
        lines.append(f"    reply = lt.generate(model, trial.prompt, max_new_tokens={REPLY_TOKENS})")
        return "\n".join(lines)

    # A picture, for wherever the notebook is read without its kernel

    def _picture(self) -> dict[str, str]:
        svg = draw_head_map(self._values, f"{self._caption}\n{self!r}", self._head, self._ablated)
        source = f"data:image/svg+xml;base64,{b64encode(svg.encode()).decode()}"
        html = f'<img class="{self.fixed["picture"]}" alt="The map of heads" src="{source}">'
        return {"text/html": html, "image/svg+xml": svg, "text/plain": repr(self)}

    def _ipython_display_(self) -> None:
        """The picture is an output of its own, which the live widget hides and keeps up to date."""
        live, _ = self._repr_mimebundle_() or ({}, {})
        display(live | {"text/plain": ""}, raw=True)
        self._pictures.append(display(self._picture(), raw=True, display_id=True))

    def _update_the_pictures(self) -> None:
        for handle in filter(None, self._pictures):
            handle.update(self._picture(), raw=True)

    def __repr__(self) -> str:
        ablated = ", ".join(map(str, self._ablated)) or "no head"
        answer = excerpt(self.trial.answers[0], 30)
        return f"With {ablated} ablated, {answer} has a probability of {self.probability:.3f}."

    # Messages from the page

    def _on_message(self, widget: Any, message: dict[str, Any], buffers: Any) -> None:
        error = ""
        try:
            if "head" in message:
                self.head = message["head"]
            elif "toggle" in message:
                [head] = self._view.checked_heads(message["toggle"])
                others = [other for other in self._ablated if other != head]
                self.ablated = others if head in self._ablated else [*others, head]
            elif "clear" in message:
                self.ablated = []
            elif "index" in message:
                self.index = message["index"]
            else:
                self.trial = self._edited(**message)
        except (InputError, ModelError) as problem:
            error = str(problem)
        finally:
            self.send({"error": error})

    def _edited(self, prompt: str, answer: str, needle: list[int] | None = None) -> Trial:
        old = self.trial
        marked: Any = needle and tuple(needle)
        if not marked:
            marked = old.spans if prompt == old.prompt else [old.prompt[a:b] for a, b in old.spans]
            if prompt != old.prompt and any(prompt.count(text) != 1 for text in marked):
                raise InputError("The needle has changed: select it in the prompt, and mark it.")
        answers = old.answer if answer == old.answers[0] else answer
        meta = {
            key: x for key, x in old.meta.items() if prompt == old.prompt or key == "as_written"
        }
        return Trial(prompt, marked, answers, meta=meta)


def _as_trial(tokenizer: Tokenizer, pair: Pair) -> Trial:
    prompt = pair.prompt
    changed = [i for i, token in enumerate(prompt.tokens) if token != pair.corrupted[i]]
    start, end = int(prompt.offsets[changed[0], 0]), int(prompt.offsets[changed[-1], 1])
    if len(changed) == len(prompt.tokens):  # a needle must leave some haystack
        start = int(prompt.offsets[-1, 0])
    answer = prompt.answer.text
    if "".join(joint(tokenizer, prompt.text, answer.strip())) + answer.strip() == answer:
        return Trial(prompt.text, (start, end), answer.strip())
    return Trial(prompt.text, (start, end), answer, meta={"as_written": True})


@borrows_model
def explore(
    model: Model,
    trials_or_task: TaskLike | Trial,
    *,
    scores: HeadScores | None = None,
    progress: bool = True,
) -> Explorer:
    """Explore the heads by clicking, in Jupyter: where each reads, what it writes, what feeds it.

    Args:
        scores: Colour the map. By default that is LOCOS on the trials, teacher-forced; or for a
            task, each head's share of the gap by attribution patching.
    """
    view = checked_view(model)
    given: Any = trials_or_task
    if not isinstance(given, Task):
        given = some_trials(given)
        require_needles(given)
    if scores is not None:
        if not isinstance(scores, HeadScores):
            raise InputError('scores must be one method\'s HeadScores, such as scores["locos"].')
        require_fit(view, scores.method, scores)
        values, what, origin = (
            scores.by_head(view.n_heads).values,
            scores.method,
            origins_of([scores]),
        )
    elif isinstance(given, Task):
        found = patch(model, given, over="heads", exact=False, progress=progress)
        shares = found.per_pair.mean(0) / found.gaps.mean()
        values, origin = view.by_layer(shares.reshape(-1, view.n_heads)), origin_of(found.meta)
        what = "The share of the gap that each head restores, estimated from gradients"
    else:
        locos = score_heads(model, given, methods="locos", teacher_force=True, progress=progress)
        values, what, origin = (
            locos["locos"].values,
            "LOCOS, teacher-forced",
            origins_of(locos.values()),
        )
    grid = values.cpu().numpy().copy()
    grid[view.headless_layers] = float("nan")
    caption = "\n".join(filter(None, [what, origin]))
    return Explorer(model, given, grid, caption, Runner(model, progress=progress))
