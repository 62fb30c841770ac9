"""One trial's φ, token by token."""

from collections.abc import Iterable
from typing import Any

import pandas as pd
import torch
from jaxtyping import Bool, Float
from plotly.graph_objects import Figure
from torch import Tensor

from locos_tl.errors import InputError, excerpt, whole_number
from locos_tl.heads import Head, HeadLike, as_heads, head_mask
from locos_tl.io.display import Shown, Summary
from locos_tl.model.check import connect
from locos_tl.model.decode import Limits
from locos_tl.model.stream import Plan
from locos_tl.model.text import Codec
from locos_tl.plots import figures
from locos_tl.plots.tokens import explorer
from locos_tl.retrieval.data.prompts import tokenise
from locos_tl.retrieval.data.trials import Trial, Trials, require_needles
from locos_tl.retrieval.score.answering import Answerer
from locos_tl.retrieval.score.detectors import Capture, locos
from locos_tl.retrieval.score.scoring import warn_if_processed

Heads = HeadLike | Iterable[HeadLike] | None
_VIEW_VALUES = 600_000  # of each measure in one view


class Attribution(Shown):
    """What every head writes toward the answer from every token. A notebook shows `to_html`.

    `to_frame`, `plot` and `to_html` sum over `heads` (all by default) and average over the
    answer's steps, unless given one `step`.

    Attributes:
        tokens: The text of each key position: the prompt, then the reply so far.
        answer_tokens: The text of the token that each step predicts.
        generation: What the model itself replied.
        forced: Whether that reply lacked the answer, so that the answer was teacher-forced.
    """

    def __init__(self, codec: Codec, capture: Capture, generation: str, forced: bool) -> None:
        self.phi: Float[Tensor, "layer head step key"] = capture.phi.cpu()
        self.phi_logit: Float[Tensor, "layer head step key"] = capture.phi_logit.cpu()
        self.pattern: Float[Tensor, "layer head step key"] = capture.pattern.cpu()
        self.needle: Bool[Tensor, " key"] = capture.needle.cpu()
        self.tokens = codec.pieces(capture.tokens.tolist())
        self.answer_tokens = codec.pieces(capture.targets.tolist())
        self.generation, self.forced = generation, forced
        self._scores = locos(capture).mean(-1).cpu()

    def _checked(self, heads: Heads, step: int | None) -> list[Head] | None:
        """`heads` as a list, since an iterator can be read only once."""
        if step is not None and whole_number("step", step) >= (count := self.phi.shape[2]):
            raise InputError(f"step={step} is out of range: the answer has {count} step(s).")
        return None if heads is None else as_heads(heads, self.phi.shape)

    def _summed(self, x: Tensor, heads: list[Head] | None) -> Float[Tensor, "step key"]:
        return (x.flatten(0, 1) if heads is None else x[head_mask(heads, x.shape)]).sum(0)

    def _per_token(self, x: Tensor, heads: list[Head] | None, step: int | None) -> list[float]:
        x = self._summed(x, heads)
        return (x.mean(0) if step is None else x[step]).tolist()

    @property
    def _forcing(self) -> str:
        return f"; teacher-forced, as the model said {excerpt(self.generation, 40)}" * self.forced

    def _caption(self, heads: list[Head] | None, step: int | None) -> str:
        named = "all heads" if heads is None else ", ".join(map(str, heads))
        target = "".join(self.answer_tokens) if step is None else self.answer_tokens[step]
        return f"φ toward {excerpt(target.strip(), 40)}, summed over {named}{self._forcing}"

    def to_frame(self, *, heads: Heads = None, step: int | None = None) -> pd.DataFrame:
        """A row a token: `position, token, needle, phi, attention`."""
        heads = self._checked(heads, step)
        return pd.DataFrame(
            {
                "position": range(len(self.tokens)),
                "token": self.tokens,
                "needle": self.needle.tolist(),
                "phi": self._per_token(self.phi, heads, step),
                "attention": self._per_token(self.pattern, heads, step),
            }
        )

    def plot(self, *, heads: Heads = None, step: int | None = None) -> Figure:
        """φ along the prompt."""
        heads = self._checked(heads, step)
        values = self._per_token(self.phi, heads, step)
        return figures.token_bars(
            self.tokens, values, self.needle.tolist(), self._caption(heads, step)
        )

    def to_html(self, *, heads: Heads = None, step: int | None = None) -> str:
        """The prompt coloured by φ or attention, with a choice of head and step. Works offline.

        It offers `heads`, then the others by their LOCOS score in this trial: all of them in a
        short prompt, and as many as a few megabytes hold in a long one.
        """
        heads = self._checked(heads, step)
        asked, n_heads = heads or [], self.phi.shape[1]
        order = self._scores.flatten().argsort(descending=True, stable=True).tolist()
        room = max(4, len(asked), _VIEW_VALUES // self.phi[0, 0].numel())
        offered = list(dict.fromkeys([*asked, *(Head(*divmod(i, n_heads)) for i in order)]))[:room]
        measures = {
            name: torch.stack([self._summed(x, heads), *(x[h] for h in offered)]).numpy()
            for name, x in (("φ", self.phi), ("attention", self.pattern))
        }
        together = "all" if heads is None else " + ".join(map(str, asked))
        choices = [f"sum of {together}", *(f"{h} (LOCOS {self._scores[h]:.3g})" for h in offered)]
        steps = [f"{index}: {token!r}" for index, token in enumerate(self.answer_tokens)]
        caption = f"Toward {excerpt(''.join(self.answer_tokens).strip(), 40)}{self._forcing}."
        if len(offered) < len(order):
            caption += (
                f" {len(offered)} of {len(order)} heads are listed; to_html(heads=…) adds others."
            )
        return explorer(self.tokens, self.needle.tolist(), measures, choices, steps, step, caption)

    def _repr_html_(self) -> str:
        return self.to_html()

    def _summary(self) -> Summary:
        table = self.to_frame().nlargest(8, "phi")
        return Summary(self._caption(None, None), table.assign(token=table["token"].map(repr)))


def attribute(
    model: Any,
    trial: Trial,
    *,
    teacher_force: bool = False,
    max_new_tokens: int = 50,
    thinking_budget: int = 1024,
) -> Attribution:
    """Per-token φ for one trial, at the steps that `score_heads` would score.

    If the model does not give the answer, the answer is teacher-forced and the result says so.
    """
    codec, limits = Codec(connect(model)), Limits(max_new_tokens, thinking_budget)
    warn_if_processed(codec.net)
    require_needles(trials := Trials([trial]))
    prompts = tokenise(codec, trials)
    [(_, own)] = Answerer(codec, limits, prompts, teacher_force=teacher_force).answer([0], Plan())
    if own.capture is not None:
        return Attribution(codec, own.capture, own.generation, forced=False)
    [(_, forced)] = Answerer(codec, limits, prompts, teacher_force=True).answer([0], Plan())
    assert forced.capture is not None
    return Attribution(codec, forced.capture, own.generation, forced=True)
