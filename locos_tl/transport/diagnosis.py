"""The transport measures of attention: of any patterns, or of every head on one text."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, fields
from typing import Any

import pandas as pd
import torch
from jaxtyping import Bool, Float
from plotly.graph_objects import Figure
from scipy.stats import mannwhitneyu
from torch import Tensor
from torch.nn.functional import normalize, pad

from locos_tl.errors import InputError, ModelError, counted, first_line, one_of, whole_number
from locos_tl.heads import HeadLike, Marks, as_heads, head_mask
from locos_tl.io.display import Result, Summary, with_origin
from locos_tl.maths.spectra import (
    SMALL,
    inverse_root,
    prefix_landscape,
    second_pair,
    stretched_asymmetry,
    sweep,
    transport_operator,
    window_landscape,
)
from locos_tl.model import Hook, Model, Tokens
from locos_tl.model.checking.self_check import checked_view
from locos_tl.model.loading.encoder_decoder import ATTENTIONS, Seq2Seq
from locos_tl.model.running.batch import Batching
from locos_tl.model.running.decode import new_batch
from locos_tl.model.text.prompt import Prompt, encode_prompt
from locos_tl.model.text.tokenizer import Tokenizer
from locos_tl.model.view.backends import is_encoder_decoder
from locos_tl.model.view.devices import out_of_memory
from locos_tl.model.view.hook_points import attention_hook
from locos_tl.model.view.identity import describe
from locos_tl.model.view.model_view import ModelView
from locos_tl.model.view.undo import borrows_model
from locos_tl.plots import figures
from locos_tl.rankings.head_scores import HeadScores

NAMES = ("sigma2", "gap", "conductance", "prefix_conductance", "asymmetry", "kappa", "sink_mass")
_CELLS = 2**22  # of the patterns that are worked on at once, which then stay in a CPU's cache

Heads = HeadLike | Iterable[HeadLike]

MAX_TOKENS = 8192  # a pattern is tokens × tokens for every head of a layer: 2.4 GB for nine


@dataclass(frozen=True, repr=False, eq=False)
class Measures(Result):
    """The transport measures of a batch of patterns A. Every attribute has the batch's shape, on
    the CPU. M is D_Q^-½ A D_K^-½.

    Attributes:
        sigma2: M's second singular value.
        conductance: The best sweep cut along its vectors. Low is a bottleneck; high is diffuse
            attention, or a sink.
        landscape: The conductance of the first t queries and keys, for t = 1, 2, … along one more
            dimension. NaN where a side has no weight.
        prefix_conductance: The least of those.
        asymmetry: G = ‖(M − Mᵀ)/2‖ / ‖M‖. For a rectangular pattern, see `measure`.
        kappa: The largest key degree over the smallest that is not zero, in float64.
        sink_mass: The share of all attention that the first key receives.
        degenerate: σ₂ is zero or repeated. Its vectors are then arbitrary, and `conductance` is
            that of one valid cut among many.
    """

    sigma2: Float[Tensor, "*batch"]
    conductance: Float[Tensor, "*batch"]
    landscape: Float[Tensor, "*batch t"]
    prefix_conductance: Float[Tensor, "*batch"]
    asymmetry: Float[Tensor, "*batch"]
    kappa: Float[Tensor, "*batch"]
    sink_mass: Float[Tensor, "*batch"]
    degenerate: Bool[Tensor, "*batch"]

    @property
    def gap(self) -> Float[Tensor, "*batch"]:
        """The spectral gap, 1 − σ₂."""
        return 1 - self.sigma2

    @property
    def cheeger_low(self) -> Float[Tensor, "*batch"]:
        """Cheeger's lower bound: no cut has a conductance below gap / 2."""
        return self.gap / 2

    @property
    def cheeger_high(self) -> Float[Tensor, "*batch"]:
        """Cheeger's upper bound: the sweep cut's conductance is at most √(2 gap)."""
        return (2 * self.gap).sqrt()

    def to_frame(self) -> pd.DataFrame:
        """A table with a row for each pattern, in the order of the batch."""
        names = (*NAMES, "cheeger_low", "cheeger_high", "degenerate")
        return pd.DataFrame({name: getattr(self, name).flatten().tolist() for name in names})

    def _summary(self) -> Summary:
        table = self.to_frame()[list(NAMES)].agg(["min", "median", "max"]).T
        count = len(self.to_frame())
        notes = []
        if degenerate := int(self.degenerate.sum()):
            notes = [f"{degenerate} with a zero or repeated σ₂, and so an arbitrary sweep cut."]
        return Summary(
            f"Transport measures of {counted(count, 'pattern')}",
            table.reset_index(names="measure"),
            notes,
        )


@dataclass(frozen=True, repr=False, eq=False)
class PatternMeasures(Measures):
    """`Measures`, and the two parts of M, which are computed from the pattern on request."""

    _pattern: Tensor

    def _part(self, sign: int) -> Float[Tensor, "*batch query key"]:
        if self._pattern.shape[-1] != self._pattern.shape[-2]:
            raise InputError("Only a square pattern has symmetric and antisymmetric parts.")
        M = transport_operator(self._pattern.to(self.sigma2))
        return (M + sign * M.mT) / 2

    @property
    def symmetric(self) -> Float[Tensor, "*batch query key"]:
        """The symmetric part, (M + Mᵀ) / 2."""
        return self._part(1)

    @property
    def antisymmetric(self) -> Float[Tensor, "*batch query key"]:
        """The antisymmetric part, (M − Mᵀ) / 2. It alone tells a pattern from its transpose."""
        return self._part(-1)


def measure(
    pattern: Float[Tensor, "*batch query key"], *, stretch: bool = False
) -> PatternMeasures:
    """Measure non-negative patterns, square or rectangular. Rows need not sum to 1.

    Args:
        stretch: Give a rectangular pattern an asymmetry, by stretching its queries and keys to
            the same length. That definition is ours. Without it the asymmetry is NaN.
    """
    pattern = _checked(pattern)
    *batch, n_queries, n_keys = pattern.shape
    device = pattern.device if pattern.is_cuda else "cpu"  # MPS has no float64
    precise = pattern.dtype == torch.float64
    wide = precise or pattern.is_cuda or min(n_queries, n_keys) <= SMALL
    cells = _CELLS * 16 if pattern.is_cuda else _CELLS
    size = max(1, cells // (n_queries * n_keys))
    parts = [
        _measure(A.to(device).to(torch.float64 if wide else torch.float32), stretch)
        for A in pattern.reshape(-1, n_queries, n_keys).split(size)
    ]
    results = {}
    for name, first in parts[0].items():
        x = torch.cat([part[name] for part in parts]).reshape([*batch, *first.shape[1:]]).cpu()
        if name not in ("kappa", "degenerate"):
            x = x.to(torch.float64 if precise else torch.float32)
        results[name] = x
    return PatternMeasures(**results, _pattern=pattern)


def _checked(pattern: Any) -> Tensor:
    try:
        pattern = torch.as_tensor(pattern).detach()
    except (TypeError, ValueError, RuntimeError) as error:
        raise InputError(
            f"A pattern must be numbers, … × query × key: {first_line(error)}."
        ) from None
    if pattern.ndim < 2 or not pattern.numel() or pattern.is_complex():
        raise InputError(
            "A pattern must be real, … × query × key and not empty, but has shape "
            f"{tuple(pattern.shape)}."
        )
    return pattern


def _measure(A: Float[Tensor, "batch query key"], stretch: bool) -> dict[str, Tensor]:
    query_degree = A.sum(-1)
    key_degree = A.sum(-2)
    total = key_degree.sum(-1)
    if not total.isfinite().all():
        raise InputError("A pattern holds NaN or infinity: pass attention after the softmax.")
    if A.amin() < 0:
        raise InputError("A pattern has negative weights: pass hook_pattern, not hook_attn_scores.")
    if (total == 0).any():
        raise InputError("A pattern is empty: all of its weights are zero. Leave it out.")
    M = transport_operator(A)
    second = second_pair(M, normalize((key_degree / total[:, None]).sqrt(), dim=-1))
    along = torch.cat(
        [second.left * inverse_root(query_degree), second.right * inverse_root(key_degree)], -1
    )
    # With σ₂ = 0 the vectors are noise, and the order of the tokens is as good as any.
    positions = torch.cat([torch.linspace(0, 1, n) for n in A.shape[1:]]).to(along)
    along = torch.where(second.sigma[:, None] < 1e-6, positions, along)
    landscape = prefix_landscape(A)
    least = pad(landscape, (0, 1), value=torch.inf).amin(-1)
    degrees = key_degree.double()
    return {
        "sigma2": second.sigma,
        "conductance": sweep(A, along.argsort(dim=-1, stable=True)).amin(-1),
        "landscape": landscape.nan_to_num(posinf=torch.nan),
        "prefix_conductance": least.nan_to_num(posinf=torch.nan),
        "asymmetry": _asymmetry(M, stretch),
        "kappa": degrees.amax(-1) / degrees.masked_fill(degrees == 0, torch.inf).amin(-1),
        "sink_mass": key_degree[:, 0] / total,
        "degenerate": second.degenerate,
    }


def _asymmetry(M: Float[Tensor, "batch query key"], stretch: bool) -> Float[Tensor, " batch"]:
    if M.shape[1] == M.shape[2]:
        return _norm(M - M.mT) / 2 / _norm(M)
    return stretched_asymmetry(M) if stretch else M.new_full((len(M),), torch.nan)


def _norm(x: Float[Tensor, "batch query key"]) -> Float[Tensor, " batch"]:
    """The Frobenius norm, summed by rows first: one long float32 sum would lose digits."""
    return x.norm(dim=-1).double().norm(dim=-1)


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
        """A table with a row for each head: `layer, head`, and every measure."""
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
        """A table that sets some heads, such as `scores["locos"].top(20)`, against the rest.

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
        new_batch(view, whole, [Marks(len(tokens))]).feed([tokens], [0], unembed=False)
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
