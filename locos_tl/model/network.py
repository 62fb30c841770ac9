"""One view of a `TransformerBridge` or a `HookedTransformer`: sizes, weights, hooks, a step."""

import hashlib
from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from locos_tl.errors import ModelError

Hook = tuple[str, Callable[..., Tensor | None]]
KeysOrValues = Float[Tensor, "batch kv_head pos d_head"]
Past = list[tuple[KeysOrValues, KeysOrValues]]  # one pair a layer

_CPU_CACHE_BYTES = 2**28


@dataclass(frozen=True)
class Norm:
    """Where a norm is and which form it has."""

    path: str
    centres: bool
    gain_offset: float  # Gemma stores its gain less one


@dataclass(frozen=True)
class Wiring:
    """What the self-check found out about a model."""

    attention_norms: tuple[Norm | None, ...] = ()
    final_norm: Norm | None = None
    can_fuse: bool = False
    can_skip_layers: bool = False


def attention_hook(layer: int, name: str) -> str:
    """The full name of `hook_q`, `hook_v`, `hook_pattern` or `hook_z`."""
    return f"blocks.{layer}.attn.hook_{name}"


class Network:
    """Get one from `check.connect`, which verifies the model and fills in `wiring`."""

    def __init__(self, model: Any) -> None:
        classes = {cls.__name__ for cls in type(model).__mro__}
        if not classes & {"TransformerBridge", "HookedTransformer"}:
            raise ModelError(
                f"Expected a TransformerBridge or a HookedTransformer, not {type(model).__name__}: "
                "get one from locos_tl.load(name_or_path)."
            )
        cfg = model.cfg
        self.model = model
        self.inner = model.original_model if "TransformerBridge" in classes else None
        self.config = getattr(self.inner, "config", None)
        self.name = str(getattr(self.config, "_name_or_path", "") or cfg.model_name)
        self.architecture = str(
            (cfg.original_architecture or "HookedTransformer")
            if self.inner is None
            else type(self.inner).__name__
        )
        self.n_layers, self.n_heads, self.d_head = cfg.n_layers, cfg.n_heads, cfg.d_head
        ungrouped = getattr(cfg, "ungroup_grouped_query_attention", False)
        self.n_kv_heads = (not ungrouped and cfg.n_key_value_heads) or cfg.n_heads
        self.wiring = Wiring()

    # Weights

    def W_O(self, layer: int) -> Float[Tensor, "head d_head d_model"]:
        return self.model.blocks[layer].attn.W_O.detach()  # `model.W_O` would copy every layer

    def unembedding(self, tokens: Int[Tensor, "*shape"]) -> Float[Tensor, "*shape d_model"]:
        W_U = self.model.unembed.W_U.detach()
        return W_U.T[tokens.to(W_U.device)].float()

    @cached_property
    def mean_unembedding(self) -> Float[Tensor, " d_model"]:
        return self.model.unembed.W_U.detach().mean(-1, dtype=torch.float32)

    def module(self, path: str) -> Any:
        """The submodule at a dotted path, or None."""
        found = self.model
        for part in path.split("."):
            found = found[int(part)] if part.isdigit() else getattr(found, part, None)
        return found

    def normed(
        self, norm: Norm | None, x: Float[Tensor, "batch pos d_model"]
    ) -> Float[Tensor, "batch pos d_model"]:
        """`x` through one of the model's own norms, its scale computed afresh."""
        if norm is None:
            return x
        return self.module(norm.path)(x.to(self.gain(norm).device, self.dtype)).to(x)

    def gain(self, norm: Norm) -> Float[Tensor, " d_model"]:
        module = self.module(norm.path)
        weight = getattr(module, "w" if self.inner is None else "weight", None)
        if weight is None:  # folded away, or never there
            return torch.ones(self.model.cfg.d_model, device=self.device)
        return weight.detach().float() + norm.gain_offset

    @cached_property
    def device(self) -> torch.device:
        """Where tokens go in."""
        return self.model.embed.W_E.device

    @cached_property
    def dtype(self) -> torch.dtype:
        return self.W_O(0).dtype

    @cached_property
    def n_ctx(self) -> int:
        """The longest sequence that reads the same in pieces as it does whole.

        LongRoPE changes its frequencies once a sequence passes the original length, which
        leaves every cached key stale.
        """
        rope = getattr(self.config, "rope_parameters", None) or {}
        if rope.get("rope_type") == "longrope":
            return min(self.model.cfg.n_ctx, rope["original_max_position_embeddings"])
        return self.model.cfg.n_ctx

    @cached_property
    def windows(self) -> list[int | None]:
        """How many keys a query sees in each layer; None for all."""
        if self.inner is None:
            cfg = self.model.cfg
            kinds, size = cfg.attn_types if cfg.use_local_attn else None, cfg.window_size
            return [size if kinds and kinds[i] == "local" else None for i in range(self.n_layers)]
        size = getattr(self.config, "sliding_window", None)
        kinds = getattr(self.config, "layer_types", None) or ["sliding"] * self.n_layers
        return [size if "sliding" in kind else None for kind in kinds]

    @cached_property
    def cache_tokens(self) -> int:
        """How many tokens' keys and values a batch may hold."""
        budget = _CPU_CACHE_BYTES
        if self.device.type == "cuda":
            budget = torch.cuda.get_device_properties(self.device).total_memory // 24
        return budget // (2 * self.n_layers * self.n_kv_heads * self.d_head * self.dtype.itemsize)

    @property
    def batch_tokens(self) -> int:
        """About the size past which a forward pass gets no more efficient."""
        return 1024 if self.device.type == "cpu" else 16384

    @cached_property
    def processed(self) -> bool:
        """Whether TransformerLens has folded or centred the weights."""
        if self.inner is not None:
            return bool(getattr(self.model, "_weights_processed", False))
        rows = self.model.unembed.W_U[:8].detach().float(), self.W_O(0)[0].float()
        centred = any(w.mean(-1).abs().max() < 1e-4 * w.abs().mean() for w in rows)
        return centred or str(self.model.cfg.normalization_type).endswith("Pre")

    def describe(self) -> dict[str, Any]:
        """What a result records about the model that it came from."""
        # Signs survive a change of dtype, device or name, and do not survive fine-tuning.
        signs = (self.W_O(layer).signbit().cpu() for layer in (0, self.n_layers - 1))
        digest = hashlib.sha256(b"".join(s.contiguous().numpy().tobytes() for s in signs))
        return {
            "model": self.name,
            "revision": getattr(self.config, "_commit_hash", None),
            "architecture": self.architecture,
            "fingerprint": digest.hexdigest()[:16],
            "kv_heads": self.n_kv_heads,
            "weights": "processed" if self.processed else "raw",
            "dtype": str(self.dtype).removeprefix("torch."),
            "prepend_bos": bool(self.model.cfg.default_prepend_bos),
        }

    # Hooks

    @cached_property
    def points(self) -> dict[str, Any]:
        """Hook points by name, aliases included."""
        return dict(self.model.hook_dict)

    @contextmanager
    def hooks(self, hooks: Iterable[Hook]) -> Iterator[None]:
        """Add hooks for the length of a block, then remove those and no others.

        They are marked permanent so that a `reset_hooks()` inside the block cannot end an
        ablation without a word.
        """

        def remove(point: Any, handle: Any) -> None:
            handle.hook.remove()
            point.fwd_hooks[:] = [other for other in point.fwd_hooks if other is not handle]

        with ExitStack() as stack:
            for name, function in hooks:
                point = self.points[name]
                point.add_hook(function, is_permanent=True)
                stack.callback(remove, point, point.fwd_hooks[-1])
            yield

    @contextmanager
    def without_hooks(self) -> Iterator[None]:
        """Set the user's hooks aside for the length of a block."""
        with ExitStack() as stack:
            for point in {id(p): p for p in self.points.values() if p.fwd_hooks}.values():
                theirs = {handle.hook.id for handle in point.fwd_hooks}
                rest = OrderedDict(h for h in point._forward_hooks.items() if h[0] not in theirs)
                stack.enter_context(swapped(point, "_forward_hooks", rest))
                stack.enter_context(swapped(point, "fwd_hooks", []))
            yield

    # Running

    @cached_property
    def _modules(self) -> list[torch.nn.Module]:
        roots = [self.model] if self.inner is None else [self.model, self.inner]
        return [module for root in roots for module in torch.nn.Module.modules(root)]

    @contextmanager
    def inference(self, gradients: bool = False) -> Iterator[None]:
        """No dropout, and gradients only if asked for, whatever mode the user left things in."""
        with ExitStack() as stack, torch.set_grad_enabled(gradients):
            for module in self._modules:
                if module.training:
                    stack.enter_context(swapped(module, "training", False))
            yield

    def step(
        self,
        tokens: Int[Tensor, "batch new"],
        real: Bool[Tensor, "batch pos"],
        past: Past,
        columns: list[int],
        *,
        unembed: bool = True,
        gradients: bool = False,
    ) -> Float[Tensor, "batch column d_out"] | None:
        """Run new tokens and extend `past` in place. Logits are computed for `columns` alone.

        `real` covers old and new positions, and is False at padding. Without `unembed`, the
        result is the output of the final norm.
        """

        def select(module: Any, inputs: tuple[Tensor]) -> tuple[Tensor]:
            if not unembed:
                raise _Stop(inputs[0][:, columns].float() if columns else None)
            return (inputs[0][:, columns],)

        run = self._step_hooked_transformer if self.inner is None else self._step_bridge
        last_mlp = getattr(self.model.blocks[-1], "mlp", None)
        if columns or last_mlp is None:
            cut = self.model.unembed.register_forward_pre_hook(select)
        else:  # every key and value is known by then
            cut = last_mlp.register_forward_pre_hook(_stop)
        try:
            with cut, self.inference(gradients):
                return run(tokens.to(self.device), real.to(self.device), past).float()
        except _Stop as stop:
            return stop.args[0]

    def _step_bridge(self, tokens: Tensor, real: Tensor, past: Past) -> Tensor:
        from transformers import DynamicCache

        # Given no config, the cache keeps every position in sliding-window layers too. Patterns
        # and values then line up with absolute positions, and any prefix can be cut from it.
        cache = DynamicCache()
        for layer, (keys, values) in enumerate(past):
            cache.update(keys[:, :, :0], values[:, :, :0], layer)
            cache.layers[layer].keys, cache.layers[layer].values = keys, values
        past.clear()  # lets each old tensor go as soon as its layer has grown
        # Padding at the end cannot reach a real token, and attention is faster with no mask.
        begun = real.cumsum(-1)
        try:
            return self.model(
                tokens,
                attention_mask=(begun > 0).long(),
                position_ids=(begun - 1).clamp(min=0)[:, -tokens.shape[1] :],
                past_key_values=cache,
                use_cache=True,
                output_attentions=False,
            )
        finally:
            past.extend((layer.keys, layer.values) for layer in cache.layers)

    def _step_hooked_transformer(self, tokens: Tensor, real: Tensor, past: Past) -> Tensor:
        from transformer_lens.cache.key_value_cache import TransformerLensKeyValueCache

        cache = TransformerLensKeyValueCache.init_cache(self.model.cfg, self.device, len(tokens))
        for entry, (keys, values) in zip(cache.entries, past, strict=True):
            entry.past_keys, entry.past_values = keys.transpose(1, 2), values.transpose(1, 2)
        past.clear()
        old, new = real.long().tensor_split([-tokens.shape[1]], dim=1)
        cache.previous_attention_mask = old
        try:  # without a mask it would take any end-of-text token at the edge for padding
            return self.model(tokens, attention_mask=new, past_kv_cache=cache)
        finally:
            past.extend(
                (e.past_keys.transpose(1, 2), e.past_values.transpose(1, 2)) for e in cache.entries
            )


class _Stop(Exception):
    """Ends a forward pass whose logits nobody wants."""


def _stop(*_: Any) -> None:
    raise _Stop(None)


@contextmanager
def swapped(owner: Any, name: str, value: Any) -> Iterator[None]:
    """Set an instance attribute for a block, past the bridge's forwarding `__setattr__`."""
    attributes, missing = vars(owner), object()
    before = attributes.get(name, missing)
    attributes[name] = value
    try:
        yield
    finally:
        if before is missing:
            del attributes[name]
        else:
            attributes[name] = before
