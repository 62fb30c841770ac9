"""One trial's φ, token by token."""

from collections.abc import Iterable

import pandas as pd
import torch
from jaxtyping import Bool, Float
from plotly.graph_objects import Figure
from torch import Tensor

from locos_tl.data.prompts import TrialPrompt, tokenise
from locos_tl.data.trial import Trial
from locos_tl.data.trials import Trials, require_needles
from locos_tl.defaults import MAX_NEW_TOKENS, THINKING_BUDGET
from locos_tl.errors import InputError, counted, excerpt, whole_number
from locos_tl.heads import Head, HeadLike, as_heads, head_mask
from locos_tl.io.display import Result, Summary, with_origin
from locos_tl.io.files import PathLike, require_suffix, write_text
from locos_tl.model import Model
from locos_tl.model.checking.self_check import checked_view
from locos_tl.model.running.batch import Batching
from locos_tl.model.text.reply import Limits
from locos_tl.model.text.tokenizer import Tokenizer, token_texts
from locos_tl.model.view.identity import describe_briefly, warn_if_processed
from locos_tl.model.view.undo import borrows_model
from locos_tl.plots import figures
from locos_tl.plots.views import Menus, page, token_view
from locos_tl.scoring.answering import AnswerRecorder, Outcome, StepsToCapture
from locos_tl.scoring.detectors import locos

Heads = HeadLike | Iterable[HeadLike] | None
_VIEW_VALUES = 600_000  # of each measure in one view
_OPENING_HEADS = 10
_LONGEST_LABEL = 40  # characters, in a menu


class Attribution(Result):
    """The result of `attribute`: what every head writes toward the answer from every token. A
    notebook shows `to_html`.

    `to_frame` and `plot` sum over `heads` (all by default) and average over the answer's steps,
    unless given one `step`.

    Attributes:
        tokens: The text of each key position: the prompt, then the reply so far. They add up to
            that text, so a character of several tokens is the text of the last of them.
        offsets: The characters that each covers, counted from the start of the prompt.
        answer_tokens: The text of the token that each step predicts.
        generation: What the model itself replied.
        forced: Whether the answer was teacher-forced: on request, or as that reply lacked it.
    """

    def __init__(
        self, tokenizer: Tokenizer, prompt: TrialPrompt, shown: Outcome, generation: str
    ) -> None:
        capture = shown.capture
        assert capture is not None
        self.phi: Float[Tensor, "layer head step key"] = capture.phi.cpu()
        self.phi_logit: Float[Tensor, "layer head step key"] = capture.phi_logit.cpu()
        self.pattern: Float[Tensor, "layer head step key"] = capture.pattern.cpu()
        self.needle: Bool[Tensor, " key"] = capture.needle.cpu()
        self.meta = describe_briefly(tokenizer.view)
        self.generation = generation
        self.forced = shown.verdict != "correct"
        texts = token_texts(tokenizer, prompt, shown.reply)
        keys = texts[: len(capture.tokens)]
        targets = [texts[len(prompt.tokens) + step] for step in shown.steps]
        self.tokens = [token.text for token in keys]
        self.offsets = [token.span for token in keys]
        self.answer_tokens = [token.text for token in targets]
        self._labels = [token.label for token in keys]
        self._step_labels = [token.label for token in targets]
        self._scores = locos(capture).mean(-1).cpu()
        self._heads = tokenizer.view.heads
        self._headless = tokenizer.view.headless_layers

    def _checked(self, heads: Heads, step: int | None) -> list[Head] | None:
        """`heads` as a list, since an iterator can be read only once."""
        n_steps = self.phi.shape[2]
        if step is not None and whole_number("step", step) >= n_steps:
            raise InputError(
                f"step={step} is out of range: the answer has {counted(n_steps, 'step')}."
            )
        return None if heads is None else as_heads(heads, self.phi.shape, self._headless)

    def _summed(self, x: Tensor, heads: list[Head] | None) -> Float[Tensor, "step key"]:
        chosen = x.flatten(0, 1) if heads is None else x[head_mask(heads, x.shape)]
        return chosen.sum(0)

    def _per_token(self, x: Tensor, heads: list[Head] | None, step: int | None) -> list[float]:
        by_step = self._summed(x, heads)
        return (by_step.mean(0) if step is None else by_step[step]).tolist()

    def _toward(self, step: int | None) -> str:
        if step is not None:
            return self._step_labels[step]
        return excerpt("".join(self.answer_tokens).strip(), 40)

    @property
    def _forcing(self) -> str:
        if not self.forced:
            return ""
        return f" (teacher-forced; the model said {excerpt(self.generation, 40)})"

    def _caption(self, heads: list[Head] | None, step: int | None) -> str:
        named = "all heads" if heads is None else ", ".join(map(str, heads))
        return f"φ toward {self._toward(step)}, summed over {named}{self._forcing}"

    def to_frame(self, *, heads: Heads = None, step: int | None = None) -> pd.DataFrame:
        """A table with a row for each token: `position, token, needle, phi, attention`, and its
        `start` and `end`.
        """
        heads = self._checked(heads, step)
        return pd.DataFrame(
            {
                "position": range(len(self.tokens)),
                "token": self.tokens,
                "needle": self.needle.tolist(),
                "phi": self._per_token(self.phi, heads, step),
                "attention": self._per_token(self.pattern, heads, step),
                "start": [start for start, _ in self.offsets],
                "end": [end for _, end in self.offsets],
            }
        )

    @with_origin
    def plot(self, *, heads: Heads = None, step: int | None = None) -> Figure:
        """A bar chart of φ along the prompt."""
        heads = self._checked(heads, step)
        values = self._per_token(self.phi, heads, step)
        caption = self._caption(heads, step)
        return figures.token_bars(self._labels, values, self.needle.tolist(), caption)

    def to_html(self, *, heads: Heads = None, step: int | None = None) -> str:
        """The prompt coloured by φ or attention, with a choice of head and step. Works offline.

        It opens on the sum of `heads`, by default this trial's ten best by LOCOS. It offers those,
        then the others: all in a short prompt, and as many as a few megabytes hold in a long one.
        """
        asked = self._checked(heads, step)
        ranked = sorted(self._heads, key=lambda head: -float(self._scores[head]))
        if asked is None:
            asked = ranked[:_OPENING_HEADS]
            opening = f"sum of this trial's top {len(asked)}"
        else:
            opening = "sum of " + " + ".join(map(str, asked))
        note = f"{self._origin()}{self._forcing}."
        if len(opening) > _LONGEST_LABEL:
            note += f" The chosen heads are {', '.join(map(str, asked))}."
            opening = f"sum of {len(asked)} chosen heads"
        room = max(len(asked), _VIEW_VALUES // self.phi[0, 0].numel())
        offered = list(dict.fromkeys([*asked, *ranked]))[:room]

        def choices(x: Tensor) -> Float[Tensor, "choice step key"]:
            singly = [x[head] for head in offered]
            return torch.stack([self._summed(x, asked), *singly, self._summed(x, None)])

        menus = Menus(
            measures={"φ": choices(self.phi).numpy(), "attention": choices(self.pattern).numpy()},
            heads=[
                opening,
                *(f"{h} (LOCOS on this prompt: {self._scores[h]:.3g})" for h in offered),
                "sum of all",
            ],
            steps=[f"{index}: {label}" for index, label in enumerate(self._step_labels)],
            answer=self._toward(None),
            step=step,
        )
        if len(offered) < len(ranked):
            note += (
                f" {len(offered)} of {len(ranked)} heads are listed; to_html(heads=…) adds others."
            )
        return token_view(self.tokens, self.needle.tolist(), menus, note)

    def save(self, path: PathLike, *, heads: Heads = None, step: int | None = None) -> None:
        """Write the view of `to_html` as a page of its own."""
        require_suffix(path, "a web page", (".html", ".htm"), "to_frame() gives a table")
        write_text(path, page("What heads write", [self.to_html(heads=heads, step=step)]))

    def _repr_html_(self) -> str:
        return self.to_html()

    def _summary(self) -> Summary:
        table = self.to_frame().drop(columns=["start", "end"]).assign(token=self._labels)
        return Summary(self._caption(None, None), table.nlargest(8, "phi"))


@borrows_model
def attribute(
    model: Model,
    trial: Trial,
    *,
    teacher_force: bool = False,
    max_new_tokens: int = MAX_NEW_TOKENS,
    thinking_budget: int = THINKING_BUDGET,
) -> Attribution:
    """Each head's φ from each token of one trial, at the steps that `score_heads` would score.

    If the model does not give the answer, the answer is teacher-forced and the result says so.
    """
    limits = Limits(max_new_tokens, thinking_budget)
    tokenizer = Tokenizer(checked_view(model))
    warn_if_processed(tokenizer.view)
    trials = Trials([trial])
    require_needles(trials)
    prompts = tokenise(tokenizer, trials)

    def outcome(wanted: StepsToCapture) -> Outcome:
        with tokenizer.view.pinned(prompts[0].length):
            [(_, found)] = AnswerRecorder(tokenizer, limits, prompts, wanted).answer(
                [0], Batching()
            )
        return found

    own = outcome(StepsToCapture(every_trial=True))
    shown = own
    if teacher_force and own.verdict == "correct":
        shown = outcome(StepsToCapture(teacher_force=True))
    assert shown.capture is not None
    return Attribution(tokenizer, prompts[0], shown, own.generation)
