"""The self-check: a model is trusted only after it has shown that our equations describe it.

Nothing here names an architecture. Where the norms are, and which form they have, is found by
trying the candidates against the model's own activations.
"""

import warnings
from collections.abc import Callable, Iterable
from dataclasses import replace
from itertools import product
from typing import Any
from weakref import WeakKeyDictionary

import torch
from einops import einsum
from jaxtyping import Float, Int
from torch import Tensor

from locos_tl.errors import ModelError, first_line, warn
from locos_tl.maths.contribution import head_output
from locos_tl.maths.statistics import seeded
from locos_tl.model.intervene import SITES, Replacement, Window
from locos_tl.model.network import Hook, Network, Norm, Wiring, attention_hook
from locos_tl.model.prefill import prefill
from locos_tl.model.stream import Plan, Stream, require_finite

_checked: WeakKeyDictionary[Any, tuple[tuple[Any, ...], Wiring]] = WeakKeyDictionary()
_ATTENTION = ("attn.hook_q", "attn.hook_v", "attn.hook_pattern", "attn.hook_z")
_RESIDUAL = ("hook_resid_pre", "hook_attn_out", "hook_resid_post")
_OPTIONAL = ("attn.hook_attn_scores", "hook_mlp_out", "ln1.hook_scale", "ln1_post.hook_scale")


class _Failed(Exception):
    """One of the checks did not hold."""


def connect(model: Any) -> Network:
    """The model's `Network`, checked once for each dtype, device and weight convention."""
    net = Network(model)
    try:
        missing = [
            name
            for layer, hook in product(range(net.n_layers), _ATTENTION + _RESIDUAL)
            if (name := f"blocks.{layer}.{hook}") not in net.points
        ]
        if missing:
            raise _Failed(f"it has no {missing[0]}")
        state = (net.dtype, net.device, net.processed, net.n_kv_heads)
        if model not in _checked or _checked[model][0] != state:
            with net.without_hooks(), net.inference(), warnings.catch_warnings():
                warnings.simplefilter("ignore")
                check = _Check(net)
                _checked[model] = state, check.run()
            check.warn_of_rounding()
    except (ModelError, Warning, torch.OutOfMemoryError):
        raise
    except Exception as error:  # an architecture that we do not know can fail anywhere
        kind = "" if isinstance(error, _Failed) else f"{type(error).__name__}: "
        raise ModelError(
            f"{net.architecture} ({net.name}) fails the self-check, so we cannot vouch for its "
            f"numbers: {kind}{first_line(error)}. docs/models.md lists the models that work."
        ) from error
    net.wiring = _checked[model][1]
    return net


def require_window(net: Network) -> None:
    """Refuse a model whose attention ignores a mask that we put on its scores."""
    layers, spill = range(net.n_layers), list[float]()
    if all(attention_hook(layer, "attn_scores") in net.points for layer in layers):
        everything = [list(product(layers, range(net.n_heads)))]
        stream = Stream.empty(net, Plan(), Window(0, 1, net.n_heads), everything)

        def look(pattern: Tensor, hook: Any) -> None:
            spill.append(float(pattern.tril(-1).max()))

        with net.without_hooks(), net.hooks((attention_hook(i, "pattern"), look) for i in layers):
            stream.feed([[1, 2, 3]])
    if len(spill) < net.n_layers or max(spill) > 0:
        raise ModelError(
            f"{net.architecture} ({net.name}) ignores edits of hook_attn_scores, so its cache "
            f"cannot be limited."
        )


def tolerance(net: Network) -> float:
    """The relative error that rounding can explain within one operation."""
    exact = net.dtype.itemsize >= 4 and torch.get_float32_matmul_precision() == "highest"
    return 2e-4 if exact else 2e-2


def _error(got: Tensor, want: Tensor) -> float:
    if got.shape != want.shape:
        return float("inf")
    difference = (got.to(want) - want).norm() / want.norm().clamp(min=1e-20)
    return float(difference.nan_to_num(nan=float("inf")))


def _stirred(x: Tensor, hook: Any) -> Tensor:
    """Noise in every direction. Hand-set weights may ignore the probe's tokens, or have no keys,
    and would then fit every form of norm and no ablation."""
    size = float(x.float().square().mean().sqrt()) or 1.0
    return x + size / 4 * torch.randn(x.shape, generator=seeded(1)).to(x)


class _Check:
    def __init__(self, net: Network) -> None:
        self.net = net
        self.tolerance = tolerance(net)
        cfg = net.model.cfg
        self.tokens = torch.randint(cfg.d_vocab, (1, min(12, net.n_ctx)), generator=seeded(0))
        bos = getattr(net.model.tokenizer, "bos_token_id", None)
        if bos is not None and bos < cfg.d_vocab:
            self.tokens[0, 0] = bos
        self.seen: dict[str, Tensor] = {}

    def run(self) -> Wiring:
        net = self.net
        names = [
            f"blocks.{layer}.{hook}"
            for layer, hook in product(range(net.n_layers), _ATTENTION + _RESIDUAL + _OPTIONAL)
        ]
        names = [name for name in [*names, "ln_final.hook_scale"] if name in net.points]
        stir = ("blocks.0.hook_resid_pre", _stirred)
        logits = self._logits(self.tokens, [stir, *((name, self._saver(name)) for name in names)])
        require_finite(net, logits, "logits")
        if getattr(net.model.cfg, "use_dynamic_ntk_rope", False):
            raise _Failed("its rotary frequencies change with the length")
        wiring = Wiring(
            attention_norms=tuple(self._layer(layer) for layer in range(net.n_layers)),
            final_norm=self._final_norm(logits),
        )
        ablations = [self._ablation(site) for site in SITES]

        def agrees(wiring: Wiring) -> bool:
            net.wiring = wiring
            return all(self._reads_in_pieces(*ablation) for ablation in ablations)

        if not agrees(wiring):
            raise _Failed(
                "reading with a KV cache differs from one full pass "
                "(on TransformerLens 3.9, install transformers<5.24)"
            )
        # SDPA drops a soft-cap, which a short probe need not reach.
        capped = getattr(net.config, "attn_logit_softcapping", None)
        for shortcut in ["can_skip_layers"] + ["can_fuse"] * bool(net.inner and not capped):
            faster = replace(wiring, **{shortcut: True})  # type: ignore[arg-type]
            try:
                wiring = faster if agrees(faster) else wiring
            except torch.OutOfMemoryError:
                raise
            except Exception:  # the plain path has just been verified
                continue
        return wiring

    def warn_of_rounding(self) -> None:
        """Large attention scores, such as Pythia's, leave too few digits for their differences."""
        scores = (x.amax(-1) for name, x in self.seen.items() if name.endswith("attn_scores"))
        largest = max((float(x.abs().max()) for x in scores), default=0.0)
        if largest * torch.finfo(self.net.dtype).eps > 4:
            warn(
                f"{self.net.name} has attention scores as large as {largest:,.0f}, where "
                f"{self.net.dtype} rounds away the differences between keys. Its head scores can "
                "be far from those in float32: load it in float32."
            )

    def _saver(self, name: str) -> Callable[..., None]:
        def save(x: Tensor, hook: Any) -> None:
            self.seen[name] = x.to(self.net.device, torch.float32, copy=True)

        return save

    def _logits(self, tokens: Int[Tensor, "1 pos"], hooks: Iterable[Hook]) -> Tensor:
        """One plain pass, with nothing of ours but the hooks."""
        tokens = tokens.to(self.net.device)
        with self.net.hooks(hooks):
            return self.net.model(tokens, attention_mask=torch.ones_like(tokens)).float()

    def _layer(self, layer: int) -> Norm | None:
        """Follow a layer's write from the pattern into the residual; return the norm on the way."""
        net, block = self.net, f"blocks.{layer}"
        q, v, pattern, z, before, written, after = (
            self.seen[f"{block}.{name}"] for name in _ATTENTION + _RESIDUAL
        )
        if q.shape[2:] != (net.n_heads, net.d_head):
            raise _Failed(f"{attention_hook(layer, 'q')} does not hold one query a head")
        if pattern.triu(1).any():
            raise _Failed("its attention is not causal")
        if _error(head_output(pattern, v), z) > self.tolerance:
            raise _Failed(f"pattern · v does not rebuild hook_z in layer {layer}")
        out = einsum(z, net.W_O(layer).to(z), "b pos head d, head d model -> b pos model")
        if (bias := getattr(net.model.blocks[layer].attn, "b_O", None)) is not None:
            out = out + bias.to(out)
        error, norm = self._best_norm(
            [f"{block}.ln1_post", f"{block}.ln1"], out, lambda y: _error(y, written)
        )
        total = before + written + self.seen.get(f"{block}.hook_mlp_out", 0)
        if max(error, _error(total, after)) > self.tolerance:
            raise _Failed(f"z · W_O is not what layer {layer} adds to the residual stream")
        return norm

    def _final_norm(self, logits: Tensor) -> Norm | None:
        unembed, cfg = self.net.model.unembed, self.net.model.cfg
        cap = getattr(cfg, "output_logits_soft_cap", None) or 0
        some = slice(0, 2048)  # of the vocabulary

        def distance(x: Tensor) -> float:
            rebuilt = x @ unembed.W_U[:, some].to(x) + unembed.b_U[some].to(x)
            rebuilt = cap * torch.tanh(rebuilt / cap) if cap > 0 else rebuilt
            return _error(rebuilt, logits[..., some])

        residual = self.seen[f"blocks.{self.net.n_layers - 1}.hook_resid_post"]
        error, norm = self._best_norm(["ln_final"], residual, distance)
        if error > self.tolerance:
            raise _Failed("the final norm and W_U do not rebuild the logits")
        return norm

    def _best_norm(
        self, paths: list[str], x: Tensor, distance: Callable[[Tensor], float]
    ) -> tuple[float, Norm | None]:
        """Of no norm and every form of the norms at `paths`, the one that explains the output."""
        best: tuple[float, Norm | None] = (distance(x), None)
        for path, centres, offset in product(paths, (False, True), (0.0, 1.0)):
            if (scale := self.seen.get(f"{path}.hook_scale")) is None or scale.ndim != x.ndim:
                continue
            norm, module = Norm(path, centres, offset), self.net.module(path)
            y = (x - centres * x.mean(-1, keepdim=True)) / scale * self.net.gain(norm).to(x)
            bias = getattr(module, "b" if self.net.inner is None else "bias", None)
            if (error := distance(y if bias is None else y + bias.to(y))) < best[0]:
                best = (error, norm)
        return best

    def _ablation(self, site: str) -> tuple[Replacement, list[tuple[int, int]], Tensor]:
        """Check that an ablation takes effect. Returns a milder one, and the logits under it."""
        net, layers = self.net, range(self.net.n_layers)
        typical = torch.stack([self.seen[attention_hook(i, SITES[site])][0, -1] for i in layers])
        noise = Replacement(site, torch.randn(typical.shape, generator=seeded(0)))
        everywhere = noise.hooks([list(product(layers, range(net.n_heads)))])
        stirs: list[Hook] = [("blocks.0.hook_resid_pre", _stirred)]
        stirs += [
            (attention_hook(i, "k"), _stirred)
            for i in layers
            if attention_hook(i, "k") in net.points
        ]
        if _error(*(self._logits(self.tokens, stirs + more) for more in (everywhere, []))) < 1e-6:
            raise _Failed(f"ablating every head's {site} has no effect on the logits")
        replacement, heads = Replacement(site, typical), [(i, 0) for i in layers[1:] or layers]
        return replacement, heads, self._logits(self.tokens, replacement.hooks([heads]))

    def _reads_in_pieces(
        self,
        replacement: Replacement,
        heads: list[tuple[int, int]],
        want: Float[Tensor, "1 pos d_vocab"],
    ) -> bool:
        """Whether a cached, padded and ablated read gives the logits of the plain pass."""
        net, plan, tokens = self.net, Plan(), self.tokens[0].tolist()
        prefix, below = [tokens[:-2]], None
        if net.wiring.can_skip_layers and net.n_layers > 1:
            below = (1, prefill(net, plan, prefix, keep_residuals=[1]))
        [read] = prefill(net, plan, prefix, intervention=replacement, ablated=[heads], below=below)
        half = len(tokens) // 2
        batch = Stream.stack([read, read.row(0, half)])
        got = batch.feed([tokens[-2:], tokens[half : half + 2]], [0, 1])
        want = torch.cat([want[:, -2:], want[:, half : half + 2]])
        centre = want.mean(-1, keepdim=True)
        return _error(got - centre, want - centre) <= 10 * self.tolerance
