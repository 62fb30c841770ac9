"""The self-check: a model is trusted only after it has shown that our equations describe it.

Nothing here names an architecture. Where the norms are, and which form they have, is found by
trying the candidates against the model's own activations.
"""

import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import replace
from functools import partial
from itertools import product
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch
from jaxtyping import Float
from torch import Tensor

from locos_tl.errors import ModelError, first_line, warn
from locos_tl.maths.contribution import head_output
from locos_tl.maths.statistics import relative_error, seeded
from locos_tl.model import internals
from locos_tl.model.check_shortcuts import verified_shortcuts
from locos_tl.model.hooks import attention_hook, block_hook, savers
from locos_tl.model.intervene import SITES, Replacement, Window, without_gates
from locos_tl.model.memory import out_of_memory
from locos_tl.model.network import Network
from locos_tl.model.prefill import prefill
from locos_tl.model.protocol import Hook, Model
from locos_tl.model.stream import Batching, Stream
from locos_tl.model.undo import undone
from locos_tl.model.wiring import Norm, Shortcuts, Wiring

_ATTENTION = ("attn.hook_q", "attn.hook_v", "attn.hook_pattern", "attn.hook_z")
_RESIDUAL = ("hook_resid_pre", "hook_resid_post")
_OTHERS = (
    "hook_attn_out",
    "attn.hook_attn_scores",
    "attn.hook_q_gate",
    "ln1.hook_scale",
    "ln1_post.hook_scale",
)
_PROBE_TOKENS = 12
PROBE_WINDOW = 5

# For each model that has passed: the state that it passed in, and what was found.
_passed: WeakKeyDictionary[Model, tuple[tuple[Any, ...], Wiring]] = WeakKeyDictionary()


class _Failed(Exception):
    """One of the checks did not hold."""


def connect(model: Model) -> Network:
    """The model's `Network`. It is checked again if its dtype, device or make-up has changed."""
    net = Network(model)
    try:
        _require_hooks(net)
        state = (net.dtype, net.device, net.processed, net.n_kv_heads, len(net.modules))
        if model not in _passed or _passed[model][0] != state:
            _passed[model] = state, _checked_wiring(net)
    except (ModelError, Warning):
        raise
    except Exception as error:  # an architecture that we do not know can fail anywhere
        if out_of_memory(error):
            raise
        kind = "" if isinstance(error, _Failed) else f"{type(error).__name__}: "
        raise ModelError(
            f"{net.architecture} ({net.name}) fails the self-check, so we cannot vouch for its "
            f"numbers: {kind}{first_line(error)}. docs/models.md lists the models that work."
        ) from error
    net.wiring = _passed[model][1]
    net.note_hooks()
    if net.reads_whole:  # the other shortcuts would pass a hook by
        faster_products = net.wiring.shortcuts.onednn_products
        net.wiring = replace(net.wiring, shortcuts=Shortcuts(onednn_products=faster_products))
    return net


def _checked_wiring(net: Network) -> Wiring:
    with (
        internals.hooks_set_aside(net.modules),
        exact_products(),
        small_windows(net.backend.config),
        net.inference(),
        net.pinned(1),
        warnings.catch_warnings(),
    ):
        warnings.simplefilter("ignore")
        check = _Check(net)
        wiring = check.run()
    check.warn_of_rounding()
    for trouble in check.troubles:
        warn(f"{net.name}: {trouble}. It is not used, which costs time and changes no result.")
    return wiring


@contextmanager
def exact_products() -> Iterator[None]:
    """With TF32's rounding to allow for, a check in float32 would pass real errors."""
    with undone(partial(torch.set_float32_matmul_precision, torch.get_float32_matmul_precision())):
        torch.set_float32_matmul_precision("highest")
        yield


def small_windows(config: Any) -> AbstractContextManager[None]:
    """A sliding window that a short probe runs past."""
    if getattr(config, "sliding_window", None):
        return internals.swapped(config, "sliding_window", PROBE_WINDOW)
    return nullcontext()


def _require_hooks(net: Network) -> None:
    if not net.attention_layers:
        raise _Failed("it has no attention heads")
    for layer in range(net.n_layers):
        needed = _RESIDUAL if layer in net.mixers else (*_ATTENTION, "hook_attn_out", *_RESIDUAL)
        for hook in needed:
            if f"blocks.{layer}.{hook}" not in net.hooks:
                raise _Failed(f"it has no blocks.{layer}.{hook}")


def require_same_logits(net: Network, tokens: Tensor, want: Tensor) -> None:
    """The bridge computes attention itself, and so can differ from the checkpoint that it wraps."""
    with net.inference(), exact_products():
        got = net.model(tokens, attention_mask=torch.ones_like(tokens)).float().cpu()
    centre = want.float().mean(-1, keepdim=True)
    if relative_error(got - centre, want - centre) > 10 * net.tolerance:
        raise ModelError(
            f"{net.architecture} ({net.name}) gives other logits in TransformerLens than in "
            "transformers, so we cannot vouch for its numbers: try the newest TransformerLens."
        )


def require_window(net: Network) -> None:
    """Refuse a model whose attention ignores a mask that we put on its scores."""
    layers = net.attention_layers
    beyond_the_window: list[float] = []

    def look(pattern: Tensor, hook: Any) -> None:
        beyond_the_window.append(float(pattern.tril(-1).max()))

    if all(attention_hook(layer, "attn_scores") in net.hooks for layer in layers):
        stream = Stream.empty(net, Batching(), Window(0, 1, net.n_heads), [net.heads])
        observers = [(attention_hook(layer, "pattern"), look) for layer in layers]
        with net.hooks_set_aside(), net.hooks.attached(observers):
            stream.feed([[1, 2, 3]], [2])
    if len(beyond_the_window) < len(layers) or max(beyond_the_window) > 0:
        raise ModelError(
            f"{net.architecture} ({net.name}) ignores edits of hook_attn_scores, so its cache "
            "cannot be limited."
        )


def _stirred(x: Tensor, hook: Any) -> Tensor:
    """Noise in every direction. Hand-set weights may ignore the probe's tokens, or have no keys,
    and would then fit every form of norm and no ablation."""
    size = float(x.float().square().mean().sqrt()) or 1.0
    return x + size / 4 * torch.randn(x.shape, generator=seeded(1)).to(x)


def _write_hooks(net: Network, layer: int) -> list[str]:
    """The outputs of a block's parts."""
    if layer in net.mixers:
        return [f"{net.mixers[layer]}.hook_out", *net.mlp_hooks(layer)]
    return [block_hook(layer, "attn_out"), *net.mlp_hooks(layer)]


class _Ablated(NamedTuple):
    """A mild ablation, and the logits of a plain pass under it."""

    replacement: Replacement
    heads: list[tuple[int, int]]
    logits: Float[Tensor, "1 pos d_vocab"]


class _Check:
    def __init__(self, net: Network) -> None:
        self.net = net
        d_vocab = net.model.cfg.d_vocab
        length = min(_PROBE_TOKENS, net.n_ctx)
        self.tokens = torch.randint(d_vocab, (1, length), generator=seeded(0))
        bos = getattr(net.model.tokenizer, "bos_token_id", None)
        if bos is not None and bos < d_vocab:
            self.tokens[0, 0] = bos
        self.seen: dict[str, Tensor] = {}
        self.troubles: list[str] = []  # with shortcuts
        self.write_scale = float(getattr(net.backend.config, "residual_multiplier", 1))

    def run(self) -> Wiring:
        net = self.net
        logits = self._observe()
        if getattr(net.model.cfg, "use_dynamic_ntk_rope", False):
            raise _Failed("its rotary frequencies change with the length")
        norms = {layer: self._attention(layer) for layer in net.attention_layers}
        for layer in range(net.n_layers):
            self._residual(layer)
        attention_norms = tuple(norms.get(layer) for layer in range(net.n_layers))
        wiring = Wiring(attention_norms, self.write_scale, *self._to_the_logits(logits))
        ablations = [self._ablation(site) for site in SITES]

        def gives_the_same(shortcuts: Shortcuts) -> bool:
            net.wiring = replace(wiring, shortcuts=shortcuts)
            return all(map(self._reads_in_pieces, ablations))

        if not gives_the_same(Shortcuts()):
            raise _Failed(
                "reading with a KV cache differs from one full pass "
                "(TransformerLens 3.9 needs transformers<5.24: install that, or TransformerLens 4)"
            )
        shortcuts, self.troubles = verified_shortcuts(
            net, lambda shortcuts: gives_the_same(shortcuts) and self._layers_agree()
        )
        return replace(wiring, shortcuts=shortcuts)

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

    def _observe(self) -> Float[Tensor, "1 pos d_vocab"]:
        """Fill `seen` from one pass."""
        names = ["ln_final.hook_scale"]
        for layer in range(self.net.n_layers):
            names += [f"blocks.{layer}.{hook}" for hook in _ATTENTION + _RESIDUAL + _OTHERS]
            names += _write_hooks(self.net, layer)
        present = [name for name in dict.fromkeys(names) if name in self.net.hooks]
        hooks = savers(present, self.seen, self._copy)
        logits = self._logits([(block_hook(0, "resid_pre"), _stirred), *hooks])
        self.net.require_finite(logits, "logits")
        return logits

    def _copy(self, x: Tensor) -> Tensor:
        return x.to(self.net.device, torch.float32, copy=True)

    def _layers_agree(self) -> bool:
        """Whether each layer's heads, read in pieces, give what they did in the plain pass.

        Each layer gets that pass's input, so no rounding adds up, and a small error shows.
        """
        net = self.net
        names = [attention_hook(layer, "z") for layer in net.attention_layers]
        stream = Stream.empty(net, Batching())
        pieces = []
        for piece in self.tokens[0].tensor_split([len(self.tokens[0]) // 2, -1]):
            at = slice(stream.width, stream.width + len(piece))
            pieces.append(dict[str, Tensor]())
            hooks = [
                self._as_seen(block_hook(layer, "resid_pre"), at) for layer in range(net.n_layers)
            ]
            with net.hooks.attached(hooks + savers(names, pieces[-1], self._copy)):
                stream.feed([piece.tolist()])
        for name in names:
            got = torch.cat([piece[name] for piece in pieces], dim=1)
            if relative_error(got, self.seen[name]) > 2 * net.tolerance:
                return False
        return True

    def _as_seen(self, name: str, at: slice) -> Hook:
        return name, lambda x, hook: self.seen[name][:, at].to(x, copy=True)

    def _logits(self, hooks: Iterable[Hook]) -> Float[Tensor, "1 pos d_vocab"]:
        """One plain pass, with nothing of ours but the hooks."""
        tokens = self.tokens.to(self.net.device)
        with self.net.hooks.attached(hooks):
            return self.net.model(tokens, attention_mask=torch.ones_like(tokens)).float()

    def _attention(self, layer: int) -> Norm | None:
        """Follow a layer's write from the pattern to its output; return the norm on the way."""
        net = self.net
        block = f"blocks.{layer}"
        q, v, pattern, z = (self.seen[f"{block}.{name}"] for name in _ATTENTION)
        rebuilt = head_output(pattern, v)
        if net.is_gated:
            gate = self.seen[attention_hook(layer, "q_gate")].reshape(z.shape)
            if relative_error(q[:, :, 1::2], gate) > 0:
                raise _Failed(f"{attention_hook(layer, 'q')} does not pair each query with a gate")
            rebuilt = rebuilt * gate.sigmoid()
        elif q.shape[2:] != (net.n_heads, net.d_head):
            raise _Failed(f"{attention_hook(layer, 'q')} does not hold one query a head")
        if pattern.triu(1).any():
            raise _Failed("its attention is not causal")
        if relative_error(rebuilt, z) > net.tolerance:
            raise _Failed(f"pattern · v does not rebuild hook_z in layer {layer}")
        written = self.seen[block_hook(layer, "attn_out")]
        error, norm = self._best_norm(
            [f"{block}.ln1_post", f"{block}.ln1"],
            net.attention_output(layer, z),
            lambda normed: relative_error(normed * self.write_scale, written),
        )
        if error > net.tolerance:
            raise _Failed(f"z · W_O is not what layer {layer} adds to the residual stream")
        return norm

    def _residual(self, layer: int) -> None:
        """A block must hand on its input and its parts' writes, unchanged."""
        total = self.seen[block_hook(layer, "resid_pre")]
        for name in _write_hooks(self.net, layer):
            is_scaled = name.endswith(("hook_attn_out", "hook_mlp_out"))
            total = total + self.seen[name] * (1 if is_scaled else self.write_scale)
        if relative_error(total, self.seen[block_hook(layer, "resid_post")]) > self.net.tolerance:
            raise _Failed(f"its parts' writes are not what layer {layer} adds to the residual")

    def _to_the_logits(self, logits: Tensor) -> tuple[Norm | None, float]:
        """The final norm, and the scale on the logits."""
        net = self.net
        some = slice(0, 2048)  # of the vocabulary
        W_U = net.model.unembed.W_U[:, some]
        b_U = net.model.unembed.b_U[some]

        def distance(scale: float, normed: Tensor) -> float:
            rebuilt = (normed @ W_U.to(normed) + b_U.to(normed)) * scale
            return relative_error(net.soft_capped(rebuilt), logits[..., some])

        config = net.backend.config
        named = (getattr(config, "logit_scale", None) or 1) / getattr(config, "logits_scaling", 1)
        residual = self.seen[block_hook(net.n_layers - 1, "resid_post")]
        for scale in (named, 1.0):  # processing may have folded it into W_U
            error, norm = self._best_norm(["ln_final"], residual, partial(distance, scale))
            if error <= net.tolerance:
                return norm, scale
        raise _Failed("the final norm and W_U do not rebuild the logits")

    def _best_norm(
        self, paths: list[str], x: Tensor, distance: Callable[[Tensor], float]
    ) -> tuple[float, Norm | None]:
        """Of no norm and every form of the norms at `paths`, the one that explains the output."""
        best: tuple[float, Norm | None] = (distance(x), None)
        for path, centres, offset in product(paths, (False, True), (0.0, 1.0)):
            scale = self.seen.get(f"{path}.hook_scale")
            if scale is None or scale.ndim != x.ndim:
                continue
            norm = Norm(path, centres, offset)
            centred = x - x.mean(-1, keepdim=True) if centres else x
            normed = centred / scale * self.net.gain(norm).to(x)
            bias = getattr(self.net.module(path), self.net.backend.bias_name, None)
            if bias is not None:
                normed = normed + bias.to(normed)
            error = distance(normed)
            if error < best[0]:
                best = (error, norm)
        return best

    def _ablation(self, site: str) -> _Ablated:
        """Check that an ablation takes effect, and return a milder one."""
        net = self.net
        layers = net.attention_layers
        seen = [self.seen[attention_hook(layer, SITES[site])] for layer in layers]
        typical = net.by_layer(without_gates(x, net.n_heads)[0, -1] for x in seen)
        noise = Replacement(site, torch.randn(typical.shape, generator=seeded(0)))
        everywhere = noise.hooks([net.heads])
        stirred = [block_hook(0, "resid_pre"), *(attention_hook(i, "k") for i in layers)]
        stirs: list[Hook] = [(name, _stirred) for name in stirred if name in net.hooks]
        if relative_error(self._logits(stirs + everywhere), self._logits(stirs)) < 1e-6:
            raise _Failed(f"ablating every head's {site} has no effect on the logits")
        replacement = Replacement(site, typical)
        heads = [(layer, 0) for layer in layers if layer > 0 or net.n_layers == 1]
        return _Ablated(replacement, heads, self._logits(replacement.hooks([heads])))

    def _reads_in_pieces(self, ablated: _Ablated) -> bool:
        """Whether cached and ablated reads give the logits of the plain pass: one of a row alone,
        which may take the shortcut for a shared prefix, and one of a padded batch."""
        net = self.net
        tokens = self.tokens[0].tolist()
        prefix = [tokens[:-2]]
        below = None
        if net.wiring.shortcuts.skip_layers and net.n_layers > 1:
            below = (1, prefill(net, Batching(), prefix, keep_residuals=[1]))
        [read] = prefill(
            net,
            Batching(),
            prefix,
            intervention=ablated.replacement,
            ablated=[ablated.heads],
            below=below,
        )
        half = len(tokens) // 2
        middle = tokens[half : half + 2]
        alone = read.row(0, half).feed([middle], [0, 1])
        batch = Stream.stack([read, read.row(0, half)], room=2)
        padded = batch.feed([tokens[-2:], middle], [0, 1])
        decoding = read.row(0)
        singly = torch.cat([decoding.feed([[token]], [0]) for token in tokens[-2:]], dim=1)
        at_middle = ablated.logits[:, half : half + 2]
        want = torch.cat([at_middle, ablated.logits[:, -2:], at_middle, ablated.logits[:, -2:]])
        centre = want.mean(-1, keepdim=True)
        return (
            relative_error(torch.cat([alone, padded, singly]) - centre, want - centre)
            <= 10 * net.tolerance
        )
