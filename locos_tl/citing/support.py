"""How well a statement is supported: by a probe that was fitted to labels, or without one."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any, cast

import pandas as pd
import regex
import torch
from jaxtyping import Float
from plotly.graph_objects import Figure
from torch import Tensor

from locos_tl.errors import InputError
from locos_tl.io.display import Result, Summary, model_name, with_origin
from locos_tl.io.files import PathLike, read_tensors, write_tensors
from locos_tl.io.text import Span
from locos_tl.model.text.tokenizer import Encoded
from locos_tl.model.view.identity import ModelInfo, changed_parts, describe
from locos_tl.model.view.model_view import ModelView
from locos_tl.plots import figures
from locos_tl.scoring.tracing import ReplyWrites, sum_by_span

LEAST_SHARE = 0.1  # of a statement's logits, below which the sources do not support it
# A probe learns that small talk is no fault. It still has no source, and gets next to nothing.
NEXT_TO_NOTHING = 0.03
CAVEAT = (
    "A citation shows what a statement was drawn from, and not that it is true: a contradiction in "
    "a source's own words can score as high as a truth."
)

_FORMAT = "locos_tl.support"
_VERSION = 1
_BUNDLED = Path(__file__).with_name("smollm2_135m_instruct.safetensors")
_WORD = regex.compile(r"[\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}]|[\w--\p{Han}]+", regex.V1)


def words_of(text: str) -> list[str]:
    """The words of a text. In a script without spaces, each character is a word."""
    return _WORD.findall(text.casefold())


@dataclass(frozen=True)
class Evidence:
    """What is known of each token of a reply. `known` are the words of the sources."""

    reply: Encoded
    reading: ReplyWrites
    known: frozenset[str]

    def share(self, spans: list[Span]) -> Float[Tensor, " statement"]:
        """What all heads write from the sources, as a share of the model's strongest logits."""
        written = sum_by_span(self.reading.from_sources.sum((1, 2)), self.reply, spans)
        return written / sum_by_span(self.reading.lead, self.reply, spans).clamp(min=1e-12)

    def features(self, spans: list[Span]) -> Float[Tensor, "statement feature"]:
        """Means over each statement's tokens: φ by head, the lookback ratio by head, and the
        log-probability. The last is the share of its words that the sources lack."""
        reading = self.reading
        by_head = [reading.from_sources.flatten(1), reading.lookback.flatten(1)]
        by_step = torch.cat([*by_head, reading.logprob[:, None]], dim=1)
        n_tokens = sum_by_span(torch.ones(len(by_step)), self.reply, spans).clamp(min=1)
        means = sum_by_span(by_step.T, self.reply, spans) / n_tokens
        new_words = torch.tensor([self._new_words(span) for span in spans])
        return torch.cat([means, new_words[None]]).T

    def _new_words(self, span: Span) -> float:
        words = words_of(self.reply.text[slice(*span)])
        return sum(word not in self.known for word in words) / max(len(words), 1)


class SupportProbe(Result):
    """A logistic regression from how one model reads its sources to whether they support a
    statement. `fit_support` makes one, and `cite(support=)` uses it.

    Attributes:
        threshold: The probability of support below which a statement is marked.
        meta: The model, the data, and the `auroc`, `precision` and `recall` on held-out sources.
    """

    def __init__(
        self,
        weights: Float[Tensor, " feature"],
        spread: Float[Tensor, " feature"],
        bias: float,
        threshold: float,
        meta: dict[str, Any],
    ) -> None:
        """A probe. `spread` is each feature's standard deviation, to compare weights by."""
        self.weights = weights
        self.spread = spread
        self.bias = bias
        self.threshold = threshold
        self.meta = meta

    def __call__(self, features: Float[Tensor, "statement feature"]) -> Float[Tensor, " statement"]:
        return (features @ self.weights + self.bias).sigmoid()

    def fits(self, view: ModelView) -> bool:
        """Whether the model has the very weights that the probe was fitted to."""
        if list(view.shape) != self.meta["shape"]:
            return False
        then = cast(ModelInfo, self.meta)
        now = describe(view)
        same_signs = then["fingerprint"] == now["fingerprint"]
        return same_signs and "weights" not in changed_parts(then, now)

    def save(self, path: PathLike) -> None:
        notes = {"bias": self.bias, "threshold": self.threshold, "meta": self.meta}
        tensors = {"weights": self.weights, "spread": self.spread}
        write_tensors(path, _FORMAT, _VERSION, tensors, notes)

    @staticmethod
    def load(path: PathLike) -> SupportProbe:
        tensors, notes = read_tensors(path, _FORMAT, _VERSION)
        return SupportProbe(
            tensors["weights"], tensors["spread"], notes["bias"], notes["threshold"], notes["meta"]
        )

    def to_frame(self) -> pd.DataFrame:
        """A table of `layer, head, phi, lookback`: the log-odds of support that a standard
        deviation adds.
        """
        n_layers, n_heads = self.meta["shape"]
        phi, lookback = (self.weights * self.spread)[:-2].view(2, -1).tolist()
        heads = pd.MultiIndex.from_product(
            [range(n_layers), range(n_heads)], names=["layer", "head"]
        )
        return pd.DataFrame({"phi": phi, "lookback": lookback}, index=heads).reset_index()

    @with_origin
    def plot(self) -> Figure:
        """A map of the heads whose writes speak for a statement's support, or against it."""
        table = self.to_frame().pivot(index="head", columns="layer", values="phi")
        title = "The probe's weight on what each head writes from the sources"
        return figures.matrix(table, title, "", "log-odds", signed=True)

    def _summary(self) -> Summary:
        row = {name: self.meta[name] for name in ("statements", "unsupported", "auroc")}
        row |= {"threshold": self.threshold}
        row |= {name: self.meta[name] for name in ("precision", "recall")}
        note = (
            "The AUROC is on sources that were not fitted on. The threshold is the one with the "
            "best F1 there, so its precision and recall are a little too high."
        )
        return Summary("A probe for support", pd.DataFrame([row]), [note, CAVEAT])


@cache
def _bundled() -> SupportProbe:
    return SupportProbe.load(_BUNDLED)


def probe_for(view: ModelView, support: SupportProbe | PathLike | None) -> SupportProbe | None:
    """The given probe, or else the bundled one if it is this model's."""
    if support is None:
        return _bundled() if _bundled().fits(view) else None
    if isinstance(support, (str, Path)):
        support = SupportProbe.load(support)
    if not isinstance(support, SupportProbe):
        raise InputError(
            f"support must be a probe from fit_support, or its file, not {support!r:.40}."
        )
    if not support.fits(view):
        raise InputError(
            f"This probe is from another model: it was fitted to {model_name(support.meta)}, "
            f"whose weights are not those of {view.name}. Fit one, or leave it out."
        )
    return support
