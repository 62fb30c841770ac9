"""Finding a model's wiring: where its norms and its multipliers are.

Nothing here names an architecture. Each candidate is tried against the model's own activations.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import partial
from itertools import product
from typing import Any, NamedTuple

import torch
from jaxtyping import Float
from torch import Tensor

from locos_tl.errors import warn
from locos_tl.heads import Marks
from locos_tl.maths.contribution import head_output
from locos_tl.maths.statistics import relative_error, seeded
from locos_tl.model import Hook
from locos_tl.model.checking.check_shortcuts import verified_shortcuts
from locos_tl.model.intervening.head_edits import (
    SITES,
    HeadSet,
    Replacement,
    score_hooks,
    without_gates,
)
from locos_tl.model.running.batch import Batching, stacked
from locos_tl.model.running.decode import new_batch, prefill
from locos_tl.model.view.hook_points import attention_hook, block_hook, joined, savers
from locos_tl.model.view.model_view import ModelView
from locos_tl.model.view.wiring import Norm, Shortcuts, Wiring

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


class CheckFailed(Exception):
    """One of the checks did not hold."""


def require_hooks(view: ModelView) -> None:
    if not view.attention_layers:
        raise CheckFailed("it has no attention heads")
    for layer in range(view.n_layers):
        needed = _RESIDUAL if layer in view.mixers else (*_ATTENTION, "hook_attn_out", *_RESIDUAL)
        for hook in needed:
            if f"blocks.{layer}.{hook}" not in view.hooks:
                raise CheckFailed(f"it has no blocks.{layer}.{hook}")


def stirred(x: Tensor, hook: Any) -> Tensor:
    """A hook that adds noise in every direction. Hand-set weights may ignore the probe's tokens, or
    have no keys, and would then fit every form of norm and no ablation.
    """
    size = float(x.float().square().mean().sqrt()) or 1.0
    return x + size / 4 * torch.randn(x.shape, generator=seeded(1)).to(x)


def _write_hooks(view: ModelView, layer: int) -> list[str]:
    """The outputs of a block's parts."""
    if layer in view.mixers:
        return [f"{view.mixers[layer]}.hook_out", *view.mlp_hooks(layer)]
    return [block_hook(layer, "attn_out"), *view.mlp_hooks(layer)]


class _BothSites(NamedTuple):
    """An intervention that replaces some heads' queries, and the output of each one's neighbour."""

    query: Replacement
    output: Replacement

    def hooks(self, rows: Sequence[HeadSet]) -> list[Hook]:
        n_heads = self.output.values.shape[1]
        neighbours = [[(layer, (head + 1) % n_heads) for layer, head in heads] for heads in rows]
        return self.query.hooks(rows) + self.output.hooks(neighbours)

    def emphasis(self, rows: Sequence[HeadSet]) -> None:
        """No score is changed."""


class _Ablated(NamedTuple):
    """A mild ablation, and the logits of a plain pass under it."""

    replacement: _BothSites
    heads: list[tuple[int, int]]
    logits: Float[Tensor, "1 pos d_vocab"]


class WiringCheck:
    """One probe of a model. `run` raises `CheckFailed` at the first equation that does not hold."""

    def __init__(self, view: ModelView) -> None:
        self.view = view
        d_vocab = view.model.cfg.d_vocab
        length = min(_PROBE_TOKENS, view.n_ctx)
        self.tokens = torch.randint(d_vocab, (1, length), generator=seeded(0))
        bos = getattr(view.model.tokenizer, "bos_token_id", None)
        if bos is not None and bos < d_vocab:
            self.tokens[0, 0] = bos
        self.seen: dict[str, Tensor] = {}
        self.troubles: list[str] = []  # with shortcuts
        self.write_scale = float(getattr(view.backend.config, "residual_multiplier", 1))

    def run(self) -> Wiring:
        view = self.view
        logits = self._observe()
        if getattr(view.model.cfg, "use_dynamic_ntk_rope", False):
            raise CheckFailed("its rotary frequencies change with the length")
        norms = {layer: self._attention(layer) for layer in view.attention_layers}
        for layer in range(view.n_layers):
            self._residual(layer)
        attention_norms = tuple(norms.get(layer) for layer in range(view.n_layers))
        wiring = Wiring(attention_norms, self.write_scale, *self._to_the_logits(logits))
        wiring = replace(wiring, takes_score_edits=self._takes_score_edits())
        ablated = self._ablation()

        def gives_the_same(shortcuts: Shortcuts) -> bool:
            view.wiring = replace(wiring, shortcuts=shortcuts)
            return self._reads_in_pieces(ablated)

        if not gives_the_same(Shortcuts()):
            raise CheckFailed(
                "reading with a KV cache differs from one full pass "
                "(TransformerLens 3.9 needs transformers<5.24: install that, or TransformerLens 4)"
            )
        shortcuts, self.troubles = verified_shortcuts(
            view, lambda shortcuts: gives_the_same(shortcuts) and self._layers_agree()
        )
        return replace(wiring, shortcuts=shortcuts)

    def warn_of_rounding(self) -> None:
        """Warn if attention scores are so large, as in Pythia, that their differences lose
        digits.
        """
        scores = (x.amax(-1) for name, x in self.seen.items() if name.endswith("attn_scores"))
        largest = max((float(x.abs().max()) for x in scores), default=0.0)
        if largest * torch.finfo(self.view.dtype).eps > 4:
            warn(
                f"{self.view.name} has attention scores as large as {largest:,.0f}, where "
                f"{self.view.dtype} rounds away the differences between keys. Its head scores can "
                "be far from those in float32: load it in float32."
            )

    def _observe(self) -> Float[Tensor, "1 pos d_vocab"]:
        """Fill `seen` from one pass."""
        names = ["ln_final.hook_scale"]
        for layer in range(self.view.n_layers):
            names += [f"blocks.{layer}.{hook}" for hook in _ATTENTION + _RESIDUAL + _OTHERS]
            names += _write_hooks(self.view, layer)
        present = [name for name in dict.fromkeys(names) if name in self.view.hooks]
        seen: dict[str, list[Tensor]] = {}
        hooks = savers(present, seen, self._copy)
        logits = self._logits([(block_hook(0, "resid_pre"), stirred), *hooks])
        self.seen = {name: passes[-1] for name, passes in seen.items()}
        self.view.require_finite(logits, "logits")
        return logits

    def _copy(self, x: Tensor) -> Tensor:
        return x.to(self.view.device, torch.float32, copy=True)

    def _layers_agree(self) -> bool:
        """Whether each layer's heads, read in pieces, give what they did in the plain pass.

        Each layer gets that pass's input, so no rounding adds up, and a small error shows.
        """
        view = self.view
        names = [attention_hook(layer, "z") for layer in view.attention_layers]
        cached = new_batch(view, Batching(), [Marks(self.tokens.shape[1])])
        pieces: dict[str, list[Tensor]] = {}
        for piece in self.tokens[0].tensor_split([len(self.tokens[0]) // 2, -1]):
            at = slice(cached.width, cached.width + len(piece))

            hooks = [
                self._as_seen(block_hook(layer, "resid_pre"), at) for layer in range(view.n_layers)
            ]
            with view.hooks.attached(hooks + savers(names, pieces, self._copy)):
                cached.feed([piece.tolist()])
        errors = [relative_error(got, self.seen[name]) for name, got in joined(pieces, 1).items()]
        return len(errors) == len(names) and max(errors) <= 2 * view.tolerance

    def _as_seen(self, name: str, at: slice) -> Hook:
        return name, lambda x, hook: self.seen[name][:, at].to(x, copy=True)

    def _logits(self, hooks: Iterable[Hook]) -> Float[Tensor, "1 pos d_vocab"]:
        """One plain pass, with nothing of ours but the hooks."""
        tokens = self.tokens.to(self.view.device)
        with self.view.hooks.attached(hooks):
            return self.view.model(tokens, attention_mask=torch.ones_like(tokens)).float()

    def _attention(self, layer: int) -> Norm | None:
        """Follow a layer's write from the pattern to its output; return the norm on the way."""
        view = self.view
        block = f"blocks.{layer}"
        q, v, pattern, z = (self.seen[f"{block}.{name}"] for name in _ATTENTION)
        rebuilt = head_output(pattern, v)
        if view.is_gated:
            gate = self.seen[attention_hook(layer, "q_gate")].reshape(z.shape)
            if relative_error(q[:, :, 1::2], gate) > 0:
                raise CheckFailed(
                    f"{attention_hook(layer, 'q')} does not pair each query with a gate"
                )
            rebuilt = rebuilt * gate.sigmoid()
        elif q.shape[2:] != (view.n_heads, view.d_head):
            raise CheckFailed(f"{attention_hook(layer, 'q')} does not hold one query a head")
        if pattern.triu(1).any():
            raise CheckFailed("its attention is not causal")
        if relative_error(rebuilt, z) > view.tolerance:
            raise CheckFailed(f"pattern · v does not rebuild hook_z in layer {layer}")
        written = self.seen[block_hook(layer, "attn_out")]
        error, norm = self._best_norm(
            [f"{block}.ln1_post", f"{block}.ln1"],
            view.attention_output(layer, z),
            lambda normed: relative_error(normed * self.write_scale, written),
        )
        if error > view.tolerance:
            raise CheckFailed(f"z · W_O is not what layer {layer} adds to the residual stream")
        return norm

    def _residual(self, layer: int) -> None:
        """Check that a block hands on its input and its parts' writes, unchanged."""
        total = self.seen[block_hook(layer, "resid_pre")]
        for name in _write_hooks(self.view, layer):
            is_scaled = name.endswith(("hook_attn_out", "hook_mlp_out"))
            total = total + self.seen[name] * (1 if is_scaled else self.write_scale)
        if relative_error(total, self.seen[block_hook(layer, "resid_post")]) > self.view.tolerance:
            raise CheckFailed(f"its parts' writes are not what layer {layer} adds to the residual")

    def _to_the_logits(self, logits: Tensor) -> tuple[Norm | None, float]:
        """The final norm, and the scale on the logits."""
        view = self.view
        some = slice(0, 2048)  # of the vocabulary
        W_U = view.model.unembed.W_U[:, some]
        b_U = view.model.unembed.b_U[some]

        def distance(scale: float, normed: Tensor) -> float:
            rebuilt = (normed @ W_U.to(normed) + b_U.to(normed)) * scale
            return relative_error(view.soft_capped(rebuilt), logits[..., some])

        config = view.backend.config
        named = (getattr(config, "logit_scale", None) or 1) / getattr(config, "logits_scaling", 1)
        residual = self.seen[block_hook(view.n_layers - 1, "resid_post")]
        for scale in (named, 1.0):  # processing may have folded it into W_U
            error, norm = self._best_norm(["ln_final"], residual, partial(distance, scale))
            if error <= view.tolerance:
                return norm, scale
        raise CheckFailed("the final norm and W_U do not rebuild the logits")

    def _best_norm(
        self, paths: list[str], x: Tensor, distance: Callable[[Tensor], float]
    ) -> tuple[float, Norm | None]:
        """The norm that explains the output: any form of those at `paths`, or none."""
        best: tuple[float, Norm | None] = (distance(x), None)
        for path, centres, offset in product(paths, (False, True), (0.0, 1.0)):
            scale = self.seen.get(f"{path}.hook_scale")
            if scale is None or scale.ndim != x.ndim:
                continue
            norm = Norm(path, centres, offset)
            centred = x - x.mean(-1, keepdim=True) if centres else x
            normed = centred / scale * self.view.gain(norm).to(x)
            bias = getattr(self.view.module(path), self.view.backend.bias_name, None)
            if bias is not None:
                normed = normed + bias.to(normed)
            error = distance(normed)
            if error < best[0]:
                best = (error, norm)
        return best

    def _ablation(self) -> _Ablated:
        """Check that an ablation takes effect at each site, and return a milder one."""
        view = self.view
        layers = view.attention_layers
        names = [block_hook(0, "resid_pre"), *(attention_hook(i, "k") for i in layers)]
        stirs: list[Hook] = [(name, stirred) for name in names if name in view.hooks]
        unablated = self._logits(stirs)
        mild = {}
        for site, name in SITES.items():
            seen = [self.seen[attention_hook(layer, name)] for layer in layers]
            typical = view.by_layer(without_gates(x, view.n_heads)[0, -1] for x in seen)
            noise = Replacement(site, torch.randn(typical.shape, generator=seeded(0)))
            if relative_error(self._logits(stirs + noise.hooks([view.heads])), unablated) < 1e-6:
                raise CheckFailed(f"ablating every head's {site} has no effect on the logits")
            mild[site] = Replacement(site, typical)
        both = _BothSites(**mild)
        heads = [(layer, 0) for layer in layers if layer > 0 or view.n_layers == 1]
        return _Ablated(both, heads, self._logits(both.hooks([heads])))

    def _takes_score_edits(self) -> bool:
        """Whether a key whose score a hook lowers gets no attention."""
        layers = self.view.attention_layers
        if any(attention_hook(layer, "attn_scores") not in self.view.hooks for layer in layers):
            return False
        lowered = torch.zeros(1, 1, self.tokens.shape[1])
        lowered[..., -1] = -torch.inf
        patterns = [attention_hook(layer, "pattern") for layer in layers]
        seen: dict[str, list[Tensor]] = {}
        self._logits(score_hooks(dict.fromkeys(layers, lowered)) + savers(patterns, seen))
        return not any(passes[-1][..., -1].any() for passes in seen.values())

    def _reads_in_pieces(self, ablated: _Ablated) -> bool:
        """Whether cached and ablated reads give the logits of the plain pass: one of a row alone,
        which may take the shortcut for a shared prefix, and one of a padded batch."""
        view = self.view
        tokens = self.tokens[0].tolist()
        prefix = [tokens[:-2]]
        marks = [Marks(len(tokens))]
        below = None
        if view.wiring.shortcuts.skip_layers and view.n_layers > 1:
            below = (1, prefill(view, Batching(), prefix, marks, keep_residuals=[1]))
        [read] = prefill(
            view,
            Batching(),
            prefix,
            marks,
            intervention=ablated.replacement,
            per_row=[ablated.heads],
            below=below,
        )
        half = len(tokens) // 2
        middle = tokens[half : half + 2]
        alone = read.row(0, half).feed([middle], [0, 1])
        batch = stacked([read, read.row(0, half)], room=2)
        padded = batch.feed([tokens[-2:], middle], [0, 1])
        decoding = read.row(0)
        singly = torch.cat([decoding.feed([[token]], [0]) for token in tokens[-2:]], dim=1)
        at_middle = ablated.logits[:, half : half + 2]
        want = torch.cat([at_middle, ablated.logits[:, -2:], at_middle, ablated.logits[:, -2:]])
        centre = want.mean(-1, keepdim=True)
        return (
            relative_error(torch.cat([alone, padded, singly]) - centre, want - centre)
            <= 10 * view.tolerance
        )
