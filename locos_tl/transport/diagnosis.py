"""Every head's transport measures on one prompt and response."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, fields
from typing import Any

import pandas as pd
import torch
from jaxtyping import Float
from plotly.graph_objects import Figure
from scipy.stats import mannwhitneyu
from torch import Tensor

from locos_tl.errors import InputError, ModelError, one_of, whole_number
from locos_tl.heads import HeadLike, as_heads, head_mask
from locos_tl.io.display import with_origin
from locos_tl.maths.cuts import window_landscape
from locos_tl.model.checking.self_check import checked_view
from locos_tl.model.loading.encoder_decoder import ATTENTIONS, Seq2Seq
from locos_tl.model.running.batch import Batching
from locos_tl.model.running.prefill import new_batch
from locos_tl.model.text.prompt import Prompt, encode_prompt
from locos_tl.model.text.tokenizer import Tokenizer
from locos_tl.model.view.backends import is_encoder_decoder
from locos_tl.model.view.hook_points import attention_hook
from locos_tl.model.view.identity import describe
from locos_tl.model.view.memory import out_of_memory
from locos_tl.model.view.model_view import ModelView
from locos_tl.model.view.protocol import Hook, Model, Tokens
from locos_tl.model.view.undo import borrows_model
from locos_tl.plots import figures
from locos_tl.rankings.head_scores import HeadScores
from locos_tl.transport.measures import NAMES, Measures, measure

Heads = HeadLike | Iterable[HeadLike]

MAX_TOKENS = 8192  # a pattern is tokens × tokens for every head of a layer: 2.4 GB for nine


@dataclass(frozen=True, repr=False, eq=False)
class Diagnosis(Measures):
    """`Measures` of shape layer × head, over the whole text. NaN in a layer with no heads."""

    meta: dict[str, Any]

    @property
    def _headless(self) -> list[int]:
        return self.meta.get("headless_layers", [])

    def scores(self, name: str = "conductance") -> HeadScores:
        """One measure as `HeadScores`, to rank, save, compare or ablate by."""
        one_of("measure", name, NAMES)
        values = getattr(self, name).clamp(max=torch.finfo(torch.float32).max)
        values[self._headless] = 0
        return HeadScores(values, method=name, meta=self.meta)

    def to_frame(self) -> pd.DataFrame:
        """A row a head: `layer, head`, and every measure."""
        layer, head = torch.cartesian_prod(*map(torch.arange, self.sigma2.shape)).T.tolist()
        frame = pd.DataFrame({"layer": layer, "head": head}).join(super().to_frame())
        return frame[~frame["layer"].isin(self._headless)].reset_index(drop=True)

    @with_origin
    def plot(self, name: str = "conductance") -> Figure:
        """The layer × head map of one measure. κ is drawn as its logarithm."""
        one_of("measure", name, NAMES)
        values = self.kappa.log10() if name == "kappa" else getattr(self, name)
        label = "log₁₀ κ" if name == "kappa" else name
        note = f"{self.meta['tokens']} tokens"
        if "queries" in self.meta:
            note = f"{self.meta['attention']} attention: {self.meta['queries']} × {note}"
        return figures.head_map(values.numpy(), label, note, signed=False)

    @with_origin
    def plot_landscape(self, heads: Heads, *, window: int = 8) -> Figure:
        """Some heads' conductance at each prefix cut, beside uniform attention over all earlier
        tokens and over the last `window`. Those two are causal, and are drawn only if the attention
        is."""
        n = self.meta["tokens"]
        window = whole_number("window", window, 1)
        chosen = as_heads(heads, self.sigma2.shape, self._headless)
        lines = {str(head): self.landscape[head] for head in chosen}
        forms = {
            "uniform": window_landscape(n, n),
            f"window of {window}": window_landscape(n, window),
        }
        if self.meta["attention"] != "decoder":
            forms = {}
        rows = [
            (name, t, value, None, None)
            for name, line in (lines | forms).items()
            for t, value in enumerate(line.tolist(), 1)
        ]
        return figures.curves(
            pd.DataFrame(rows),
            "Conductance landscape",
            "Grey: closed forms" if forms else f"{self.meta['attention']} attention",
            "tokens before the cut",
            "conductance",
            controls=forms,
        )

    def contrast(self, heads: Heads) -> pd.DataFrame:
        """Some heads, such as `scores["locos"].top(20)`, against the rest.

        A row a measure: the medians `chosen` and `rest`, and `higher`, the chance that a chosen
        head exceeds another. It describes this one text, and heads are not independent samples.
        """
        chosen = head_mask(as_heads(heads, self.sigma2.shape, self._headless), self.sigma2.shape)
        rest = ~chosen
        rest[self._headless] = False
        if not (chosen.any() and rest.any()):
            raise InputError("Choose some of the heads, and not all of them.")
        rows = []
        for name in NAMES:
            a = getattr(self, name)[chosen].double()
            b = getattr(self, name)[rest].double()
            higher = mannwhitneyu(a, b).statistic / (len(a) * len(b))
            rows.append((name, float(a.quantile(0.5)), float(b.quantile(0.5)), higher))
        return pd.DataFrame(rows, columns=["measure", "chosen", "rest", "higher"])


def _require_texts(prompt: Any, response: Any, where: str) -> None:
    if not all(isinstance(text, str) and text.strip() for text in (prompt, response)):
        raise InputError(f"{where}: the prompt and the response must be text, and not empty.")


def encode(tokenizer: Tokenizer, prompt: Any, response: Any, where: str) -> Prompt:
    _require_texts(prompt, response, where)
    encoded = encode_prompt(tokenizer, where, prompt, response)
    if encoded.length > MAX_TOKENS:
        raise InputError(
            f"{where} has {encoded.length:,} tokens; the limit is {MAX_TOKENS:,}, as whole "
            "patterns are measured. Shorten it, or pass patterns of your own to measure()."
        )
    return encoded


def observe(view: ModelView, tokens: Tokens, more: Iterable[Hook] = ()) -> dict[str, Tensor]:
    """`Measures`' fields in the attention layers. Each one's patterns are measured and let go."""
    layers: list[dict[str, Tensor]] = []

    def look(pattern: Tensor, hook: Callable[..., Any]) -> None:
        view.require_finite(pattern, "attention")
        layers.append(_measured(pattern[0]))

    with view.hooks.attached(
        [*((attention_hook(i, "pattern"), look) for i in view.attention_layers), *more]
    ):
        whole = Batching(chunk_size=len(tokens), fuse=False)
        new_batch(view, whole).feed([tokens], [0], unembed=False)
    return _stacked(layers)


def _measured(pattern: Float[Tensor, "head query key"]) -> dict[str, Tensor]:
    found = measure(pattern, stretch=True)
    return {field.name: getattr(found, field.name) for field in fields(Measures)}


def _stacked(layers: list[dict[str, Tensor]]) -> dict[str, Tensor]:
    return {name: torch.stack([layer[name] for layer in layers]) for name in layers[0]}


@borrows_model
def diagnose(
    model: Model, prompt: str, response: str, *, attention: str | None = None
) -> Diagnosis:
    """Teacher-force the response, and measure every head's pattern over the whole text.

    Args:
        attention: For an encoder-decoder: "cross" (the default), from the response to the prompt;
            "encoder", within the prompt; or "decoder", within the response.
    """
    if attention is not None:
        one_of("attention", attention, ATTENTIONS)
    if is_encoder_decoder(model):
        return _of_an_encoder_decoder(Seq2Seq(model), prompt, response, attention or "cross")
    if attention not in (None, "decoder"):
        raise InputError(f"Only an encoder-decoder has {attention} attention: leave attention out.")
    return _of_a_decoder(model, prompt, response)


def _of_an_encoder_decoder(model: Seq2Seq, prompt: str, response: str, attention: str) -> Diagnosis:
    _require_texts(prompt, response, "The text")
    inputs = model.encode(prompt, response)
    layers: list[dict[str, Tensor]] = []
    model.each_pattern(inputs, attention, lambda pattern: layers.append(_measured(pattern)))
    n_queries, n_keys = inputs.shape(attention)
    meta = {**model.describe(), "attention": attention, "queries": n_queries, "tokens": n_keys}
    return Diagnosis(**_stacked(layers), meta=meta)


def _of_a_decoder(model: Model, prompt: str, response: str) -> Diagnosis:
    view = checked_view(model)
    text = encode(Tokenizer(view), prompt, response, "The text")
    tokens = text.tokens + text.forced
    try:
        with view.pinned(len(tokens)):
            measures = observe(view, tokens)
    except (RuntimeError, MemoryError) as error:
        if not out_of_memory(error):
            raise
        raise ModelError(
            f"Out of memory: a layer's patterns are {view.n_heads} × {len(tokens):,} × "
            f"{len(tokens):,} numbers, and are measured whole. Shorten the text."
        ) from None
    for name, values in measures.items():
        nothing = torch.nan if values.is_floating_point() else False
        measures[name] = values.new_full((view.n_layers, *values.shape[1:]), nothing)
        measures[name][view.attention_layers] = values
    return Diagnosis(
        **measures, meta={**describe(view), "attention": "decoder", "tokens": len(tokens)}
    )
