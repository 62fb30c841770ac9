"""The two kinds of TransformerLens model behind one protocol, and how each writes its KV cache."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache, partial
from typing import Any, Literal, NamedTuple, Protocol
from weakref import proxy

import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from locos_tl.errors import ModelError
from locos_tl.model import KeysOrValues, Model, Past
from locos_tl.model.view import internals
from locos_tl.model.view.internals import Widened

# "in place" needs each tensor to be a view with room after its end. "discard" is for a last pass.
Writing = Literal["copy", "in place", "discard"]

# Settings that say where and how a model was loaded, and change none of its numbers.
_INCIDENTAL = {
    "architectures",
    "attn_implementation",
    "device",
    "dtype",
    "model_name",
    "n_devices",
    "output_attentions",
    "output_hidden_states",
    "return_dict",
    "seed",
    "tokenizer_name",
    "transformers_version",
    "use_cache",
}


@contextmanager
def writing(cache: Any, how: Writing) -> Iterator[None]:
    """Replace the `update` of each layer of a `transformers` cache."""
    if how == "in place":
        for layer in cache.layers:
            layer.update = partial(_write_in_place, proxy(layer))
    if how != "discard":
        yield
        return
    joiner = _Joiner()
    for layer in cache.layers:
        layer.update = partial(joiner.update, layer.keys, layer.values)
    try:
        with torch.autograd.graph.saved_tensors_hooks(joiner.pack, _unpack):
            yield
    finally:
        joiner.latest.clear()  # the graph holds the joiner, in a cycle that Python cannot see


def _write_in_place(layer: Any, keys: Tensor, values: Tensor, *_: Any, **__: Any) -> Any:
    def extended(old: KeysOrValues, new: KeysOrValues) -> KeysOrValues:
        batch, n_kv_heads, length, d_head = old.shape
        both = old.as_strided((batch, n_kv_heads, length + new.shape[2], d_head), old.stride())
        both[:, :, length:] = new
        return both

    layer.keys = extended(layer.keys, keys)
    layer.values = extended(layer.values, values)
    return layer.keys, layer.values


class _CacheLayerKind(NamedTuple):
    """How to make a view of joined keys or values again."""

    old: KeysOrValues
    new: KeysOrValues
    view: tuple[Any, Any, int]  # size, stride and offset


class _Joiner:
    """Joins old and new for one layer at a time, and keeps neither result.

    A backward pass would keep every layer's, which is a second KV cache. It is given their parts
    instead, and joins them again when it reaches that layer.
    """

    def __init__(self) -> None:
        self.latest: list[tuple[Tensor, Tensor, Tensor]] = []  # joined, old, new

    def update(
        self, old_keys: Tensor, old_values: Tensor, keys: Tensor, values: Tensor, *_: Any, **__: Any
    ) -> tuple[KeysOrValues, KeysOrValues]:
        self.latest.clear()
        for old, new in ((old_keys, keys), (old_values, values)):
            self.latest.append((torch.cat([old, new], dim=2), old, new.detach()))
        return self.latest[0][0], self.latest[1][0]

    def pack(self, saved: Tensor) -> Tensor | _CacheLayerKind:
        for joined, old, new in [] if isinstance(saved, Widened) else self.latest:
            same = saved.untyped_storage().data_ptr() == joined.untyped_storage().data_ptr()
            if same and joined.numel() and joined.is_contiguous():
                return _CacheLayerKind(
                    old, new, (saved.shape, saved.stride(), int(saved.storage_offset()))
                )
        return saved.detach()


def _unpack(packed: Tensor | _CacheLayerKind) -> Tensor:
    if isinstance(packed, Tensor):
        return packed
    return torch.cat([packed.old, packed.new], dim=2).as_strided(*packed.view)


class Backend(Protocol):
    """All that differs between a bridge and a `HookedTransformer`."""

    kind: str
    name: str
    architecture: str
    config: Any  # the checkpoint's own, or None
    root: torch.nn.Module  # holds every weight
    gain_name: str  # of a norm's two weights
    bias_name: str
    writes_in_place: bool  # whether `run` can

    def is_processed(self) -> bool:
        """Whether TransformerLens has folded or centred the weights."""

    def windows(self) -> list[int | None]:
        """How many keys a query sees in each layer; None for all."""

    def settings(self) -> dict[str, Any]:
        """The configuration, as far as it can change a number."""

    def stop_tokens(self) -> list[int]:
        """The stop tokens that the checkpoint's generation config names."""

    def run(
        self,
        tokens: Int[Tensor, "batch new"],
        real: Bool[Tensor, "batch pos"],
        past: Past,
        how: Writing,
    ) -> Float[Tensor, "batch new d_vocab"]:
        """Read new tokens, and extend the list `past`, also if a hook ends the pass early."""


def is_encoder_decoder(model: Model) -> bool:
    """Whether the model is a bridge around an encoder-decoder."""
    config = getattr(getattr(model, "original_model", None), "config", None)
    return bool(getattr(config, "is_encoder_decoder", False))


def backend_of(model: Model) -> Backend:
    if is_encoder_decoder(model):
        raise ModelError(
            "This model is an encoder-decoder, which only transport.diagnose takes. LOCOS sets a "
            "needle's positions against the others, and an encoder has mixed them all before the "
            "decoder reads any: use a decoder-only model."
        )
    # By name, as TransformerLens 4 has no `HookedTransformer` to import.
    classes = {cls.__name__ for cls in type(model).__mro__}
    if "TransformerBridge" in classes:
        return BridgeBackend(model)
    if "HookedTransformer" in classes:
        return HookedBackend(model)
    raise ModelError(
        f"Expected a TransformerBridge or a HookedTransformer, not {type(model).__name__}: "
        "get one from locos_tl.load(name_or_path)."
    )


@cache
def _default_settings(kind: Any) -> dict[str, Any]:
    return kind().to_dict()


def sliding_windows(config: Any, n_layers: int) -> list[int | None]:
    """How many keys a query sees in each layer of a `transformers` model; None for all."""
    # A config.json may hold keys that its architecture does not have, and so ignores.
    known = _default_settings(config.__class__)
    size = config.sliding_window if "sliding_window" in known else None
    kinds = getattr(config, "layer_types", None) if "layer_types" in known else None
    kinds = kinds or ["sliding"] * n_layers
    return [size if "sliding" in kind else None for kind in kinds]


class BridgeBackend:
    """A `transformers` model that TransformerLens has wrapped in hook points."""

    kind = "bridge"
    gain_name = "weight"
    bias_name = "bias"
    writes_in_place = True

    def __init__(self, model: Any) -> None:
        self.model = model
        self.root = model.original_model
        self.config: Any = getattr(self.root, "config", None)
        self.name = internals.checkpoint_name(self.config) or str(model.cfg.model_name)
        self.architecture = type(self.root).__name__
        self._cache_argument = internals.cache_argument(self.root)

    def is_processed(self) -> bool:
        return internals.bridge_is_processed(self.model)

    def windows(self) -> list[int | None]:
        return sliding_windows(self.config, self.model.cfg.n_layers)

    def settings(self) -> dict[str, Any]:
        """The config, but for its defaults, to which a later `transformers` may add."""
        defaults = _default_settings(self.config.__class__)
        return {
            key: value
            for key, value in self.config.to_dict().items()
            if value != defaults.get(key) and key not in _INCIDENTAL and not key.startswith("_")
        }

    def stop_tokens(self) -> list[int]:
        named = getattr(getattr(self.root, "generation_config", None), "eos_token_id", None)
        return [named] if isinstance(named, int) else list(named or [])

    def run(self, tokens: Tensor, real: Tensor, past: Past, how: Writing) -> Tensor:
        from transformers import DynamicCache

        # Given no config, the cache keeps every position in sliding-window layers too. Patterns
        # and values then line up with absolute positions, and any prefix can be cut from it.
        cache = DynamicCache()
        cache.has_previous_state = lambda *_, **__: False  # mixers' states are kept elsewhere
        for layer, (keys, values) in enumerate(past):
            cache.update(keys[:, :, :0], values[:, :, :0], layer)
            cache.layers[layer].keys = keys
            cache.layers[layer].values = values
        past.clear()  # lets each old tensor go as soon as its layer has grown
        # Padding at the end cannot reach a real token, and attention is faster with no mask.
        begun = real.cumsum(-1)
        try:
            with writing(cache, how):
                return self.model(
                    tokens,
                    attention_mask=(begun > 0).long(),
                    position_ids=(begun - 1).clamp(min=0)[:, -tokens.shape[1] :],
                    use_cache=True,
                    output_attentions=False,
                    **{self._cache_argument: cache},
                )
        finally:
            past.extend((layer.keys, layer.values) for layer in cache.layers)


class HookedBackend:
    """TransformerLens's own implementation, which exists up to its version 3.9."""

    kind = "hooked"
    gain_name = "w"
    bias_name = "b"
    writes_in_place = False
    config = None

    def __init__(self, model: Any) -> None:
        self.model = model
        self.root = model
        self.name = str(model.cfg.model_name)
        self.architecture = str(model.cfg.original_architecture or "HookedTransformer")

    def is_processed(self) -> bool:
        samples = (self.model.unembed.W_U[:8], self.model.blocks[0].attn.W_O[0])
        for weights in samples:
            rows = weights.detach().float()
            if rows.mean(-1).abs().max() < 1e-4 * rows.abs().mean():  # centred
                return True
        return str(self.model.cfg.normalization_type).endswith("Pre")  # folded

    def windows(self) -> list[int | None]:
        cfg = self.model.cfg
        if not (cfg.use_local_attn and cfg.attn_types):
            return [None] * cfg.n_layers
        return [cfg.window_size if kind == "local" else None for kind in cfg.attn_types]

    def settings(self) -> dict[str, Any]:
        every = vars(self.model.cfg)
        return {key: value for key, value in every.items() if key not in _INCIDENTAL}

    def stop_tokens(self) -> list[int]:
        return []

    def run(self, tokens: Tensor, real: Tensor, past: Past, how: Writing) -> Tensor:
        from transformer_lens.cache.key_value_cache import TransformerLensKeyValueCache

        cache = TransformerLensKeyValueCache.init_cache(self.model.cfg, tokens.device, len(tokens))
        for entry, (keys, values) in zip(cache.entries, past, strict=True):
            entry.past_keys = keys.transpose(1, 2)
            entry.past_values = values.transpose(1, 2)
        past.clear()
        old, new = real.long().tensor_split([-tokens.shape[1]], dim=1)
        cache.previous_attention_mask = old
        try:  # without a mask it would take any end-of-text token at the edge for padding
            return self.model(tokens, attention_mask=new, past_kv_cache=cache)
        finally:
            for entry in cache.entries:
                past.append((entry.past_keys.transpose(1, 2), entry.past_values.transpose(1, 2)))
