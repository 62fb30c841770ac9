"""The two kinds of model that can take the small cache, and the proof that one really can."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import cached_property
from itertools import product
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor
from transformers import PreTrainedModel

from locos_tl.errors import InputError, ModelError, first_line
from locos_tl.maths.statistics import relative_error
from locos_tl.model.checking.self_check import checked_view, small_windows
from locos_tl.model.small_cache.cache import CacheBlock, SmallCache
from locos_tl.model.small_cache.group import Rule
from locos_tl.model.small_cache.row import Conversations, LayerShape
from locos_tl.model.view import internals
from locos_tl.model.view.backends import sliding_windows
from locos_tl.model.view.devices import exact_products, refusing
from locos_tl.model.view.identity import ModelInfo, describe
from locos_tl.model.view.model_view import small_caches

_OUTPUT_PROJECTIONS = ("o_proj", "out_proj", "c_proj", "dense")
_PROBE_TOKENS = 12

# A layer's number, its block, any norm on its attention's output, and its W_O.
_Writer = tuple[int, Any, Any, Float[Tensor, "head d_head d_model"]]


class PlainTarget:
    """A plain `transformers` model."""

    def __init__(self, model: Any, root: Any) -> None:
        self.model = model  # as the user holds it
        self.root = root
        self.decoder = root.get_decoder()
        self.config = self.decoder.config
        self.name = internals.checkpoint_name(root.config) or type(root).__name__
        if self.config.is_encoder_decoder or not internals.takes_any_attention(root):
            raise self.cannot("it computes its attention in a way of its own")
        if "chunked_attention" in (getattr(self.config, "layer_types", None) or []):
            raise self.cannot("some of its layers attend in fixed chunks")
        self.n_layers: int = self.config.num_hidden_layers
        self.n_heads: int = self.config.num_attention_heads
        self.n_kv_heads: int = getattr(self.config, "num_key_value_heads", None) or self.n_heads

    def cannot(self, cause: str) -> ModelError:
        return ModelError(
            f"compress cannot serve {type(self.root).__name__} ({self.name}): {cause}."
        )

    def describe(self) -> ModelInfo:
        return {"model": self.name}

    def _parts(self) -> dict[int, tuple[torch.nn.Module, torch.nn.Module]]:
        """Each attention layer's block, and its output projection."""
        found = {}
        for block in self.decoder.modules():
            for module, name in product(block.children(), _OUTPUT_PROJECTIONS):
                if type(module).__name__.endswith("Attention") and hasattr(module, name):
                    found[module.layer_idx] = block, getattr(module, name)
        if not found:
            raise self.cannot("it has no attention layers that we know")
        return found

    def _writers(self) -> Iterator[_Writer]:
        """W_O is read off the projection's output, so an adapter or quantisation counts too."""
        d_head = getattr(self.config, "head_dim", None) or self.config.hidden_size // self.n_heads
        for layer, (block, projection) in self._parts().items():
            device = next(projection.parameters()).device
            size = getattr(projection, "in_features", self.n_heads * d_head)
            outputs = projection(torch.eye(size + 1, size, dtype=self.root.dtype, device=device))
            W_O = outputs[:-1].float() - outputs[-1]  # less the bias, which the row of zeros gives
            norm = getattr(block, "post_self_attn_layernorm", None)
            if hasattr(block, "post_feedforward_layernorm"):
                norm = block.post_attention_layernorm
            yield layer, block, norm, W_O.unflatten(0, (self.n_heads, -1))

    @cached_property
    def _blocks(self) -> dict[int, CacheBlock]:
        blocks = {}
        with self._undisturbed():
            for layer, module, norm, W_O in self._writers():
                blocks[layer] = CacheBlock(
                    module, norm, LayerShape(self.n_kv_heads, None, W_O @ W_O.mT)
                )
        return blocks

    @contextmanager
    def _undisturbed(self) -> Iterator[None]:
        modules = list(torch.nn.Module.modules(self.root))
        with (
            torch.no_grad(),
            internals.evaluating(modules),
            internals.hooks_set_aside(modules + self._hook_points()),
            exact_products(),
        ):
            yield

    def cache_for(self, rule: Rule, rereads: bool) -> SmallCache:
        windows = sliding_windows(self.config, self.n_layers)
        blocks = {
            layer: block._replace(shape=block.shape._replace(window=windows[layer]))
            for layer, block in self._blocks.items()
        }
        return SmallCache(self.decoder, blocks, rule, rereads)

    @contextmanager
    def using(self, cache: SmallCache) -> Iterator[None]:
        if self.root in small_caches:
            raise InputError("This model is in a compress block already: leave that one first.")
        with ExitStack() as stack:
            for settings in (self.config, getattr(self.root, "generation_config", None)):
                if settings is not None:  # a checkpoint from training may have its cache turned off
                    stack.enter_context(internals.swapped(settings, "use_cache", True))
            self._verify()
            stack.enter_context(internals.item_swapped(small_caches, self.root, cache))
            stack.enter_context(self._installed(cache))
            yield

    def _installed(self, cache: SmallCache) -> AbstractContextManager[None]:
        return cache.installed()

    def _hook_points(self) -> list[torch.nn.Module]:
        return []

    def _verify(self) -> None:
        """With everything kept, a prompt and one more token must give the model's own output."""
        tokens = torch.arange(_PROBE_TOKENS, device=self.root.device)[None] % self.config.vocab_size
        with self._undisturbed(), small_windows(self.config, self.root):
            cache = self.cache_for(Rule(keep=1), rereads=False)
            want = self._output(tokens, None)
            with refusing(self._failure), self._probing(cache):
                past = cache.new_cache(Conversations(self.decoder, []))
                pieces = [self._output(x, past) for x in tokens.split(_PROBE_TOKENS - 1, 1)]
        if not all(map(all, cache.held.values())):
            raise self.cannot("it computes its attention in a way of its own")
        tolerance = 2e-3 if self.root.dtype.itemsize >= 4 else 0.2
        if relative_error(torch.cat(pieces, dim=1), want) > tolerance:
            raise self.cannot("our attention does not give its own output")

    def _failure(self, error: Exception) -> str:
        kind = "" if isinstance(error, InputError) else f"{type(error).__name__}: "
        return str(self.cannot(kind + first_line(error)))

    def _probing(self, cache: SmallCache) -> AbstractContextManager[None]:
        return cache.installed()

    def _output(self, tokens: Tensor, past: Any) -> Float[Tensor, "1 pos d_out"]:
        return self.root(input_ids=tokens, past_key_values=past, use_cache=True)[0].float()


class BridgedTarget(PlainTarget):
    """A bridge. It computes attention itself, so the checkpoint's own is put back for the block."""

    def __init__(self, model: Any) -> None:
        self.view = checked_view(model)
        if self.view.backend.kind != "bridge":
            raise ModelError(
                "The small cache cannot serve a HookedTransformer, whose cache has one length for "
                "all heads: get a bridge from locos_tl.load."
            )
        super().__init__(model, self.view.backend.root)
        self._skipped: dict[str, Any] = {}  # hook points that the checkpoint's own code passes by

    def _writers(self) -> Iterator[_Writer]:
        view = self.view
        for layer in view.attention_layers:
            norm = view.wiring.attention_norms[layer]
            module = None if norm is None else view.module(norm.path)
            yield layer, view.model.blocks[layer], module, view.W_O(layer).float()

    def describe(self) -> ModelInfo:
        return describe(self.view)

    def _hook_points(self) -> list[torch.nn.Module]:
        return list(self.view.hooks.points.values())

    @contextmanager
    def _own_code(self) -> Iterator[None]:
        with ExitStack() as stack:
            for path in self._replaced():
                stack.enter_context(internals.unbridged(self.view.module(path)))
            yield

    def _replaced(self) -> list[str]:
        attention = [f"blocks.{layer}.attn" for layer in self.view.attention_layers]
        return [*attention, *self.view.mixers.values()]

    @contextmanager
    def _probing(self, cache: SmallCache) -> Iterator[None]:
        """Also finds out which hook points the checkpoint's own code never reaches."""
        inside = tuple(f"{path}." for path in self._replaced())
        points = self.view.hooks.points.values()
        self._skipped = {point.name: point for point in points if point.name.startswith(inside)}

        def reached(x: Tensor, hook: Any) -> None:
            self._skipped.pop(hook.name, None)

        markers = [(name, reached) for name in self._skipped]
        with self.view.hooks.attached(markers), self._own_code(), cache.installed():
            yield

    @contextmanager
    def _installed(self, cache: SmallCache) -> Iterator[None]:
        guard = internals.before_module(self.decoder, self._refuse_skipped_hooks)
        with guard, self._own_code(), cache.installed():
            yield

    def _refuse_skipped_hooks(self, *_: Any) -> None:
        for name, point in self._skipped.items():
            if internals.is_hooked(point):
                raise ModelError(
                    f"A hook at {name} cannot run with the small cache, which never forms that "
                    "activation: use it with the whole cache."
                )


def target_of(model: Any) -> PlainTarget:
    model = internals.uncompiled(model)
    root = internals.without_peft(model)
    return PlainTarget(model, root) if isinstance(root, PreTrainedModel) else BridgedTarget(model)
