"""The two kinds of model that can take the small cache, and the proof that one really can."""

from collections.abc import Collection, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from itertools import product
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor
from transformers import PreTrainedModel

from locos_tl.errors import InputError, ModelError, first_line
from locos_tl.maths.statistics import relative_error
from locos_tl.model.checking.self_check import checked_view, exact_products, small_windows
from locos_tl.model.small_cache.cache import SmallCache
from locos_tl.model.small_cache.layout import Reach
from locos_tl.model.view import internals
from locos_tl.model.view.backends import sliding_windows
from locos_tl.model.view.identity import ModelInfo, describe, describe_plain
from locos_tl.model.view.memory import out_of_memory
from locos_tl.model.view.model_view import small_caches

_OUTPUT_PROJECTIONS = ("o_proj", "out_proj", "c_proj", "dense")
_PROBE_TOKENS = 12


class PlainTarget:
    """A plain `transformers` model."""

    def __init__(self, root: Any) -> None:
        self.model = root  # as the user holds it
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

    @property
    def attention_layers(self) -> list[int]:
        return list(self._output_projections())

    def describe(self) -> ModelInfo:
        first, *others = self._output_projections().values()
        return describe_plain(self.name, first, others[-1] if others else first)

    def _output_projections(self) -> dict[int, torch.nn.Module]:
        found = {}
        for module, name in product(self.decoder.modules(), _OUTPUT_PROJECTIONS):
            if type(module).__name__.endswith("Attention") and hasattr(module, name):
                found[module.layer_idx] = getattr(module, name)
        if not found:
            raise self.cannot("it has no attention layers that we know")
        return found

    def cache_for(self, whole: Collection[tuple[int, int]], sink: int, recent: int) -> SmallCache:
        """The `whole` groups, each a layer and a KV head, keep all that the model itself would."""
        windows = sliding_windows(self.config, self.n_layers)
        reaches: dict[int, list[Reach]] = {layer: [] for layer in self.attention_layers}
        for layer, kv_head in product(reaches, range(self.n_kv_heads)):
            if (layer, kv_head) in whole:
                reaches[layer].append(Reach(window=windows[layer]))
            else:
                reaches[layer].append(Reach(sink, recent, windows[layer]))
        return SmallCache(self.decoder, reaches)

    @contextmanager
    def using(self, cache: SmallCache) -> Iterator[None]:
        if self.root in small_caches:
            raise InputError("This model is in a compress block already: leave that one first.")
        self._verify()
        with internals.item_swapped(small_caches, self.root, cache), self._installed(cache):
            yield

    def _installed(self, cache: SmallCache) -> AbstractContextManager[None]:
        return cache.installed()

    def _hook_points(self) -> list[torch.nn.Module]:
        return []

    def _verify(self) -> None:
        """With every group whole, a prompt and one more token must give the model's own output."""
        everything = set(product(self.attention_layers, range(self.n_kv_heads)))
        tokens = torch.arange(_PROBE_TOKENS, device=self.root.device)[None] % self.config.vocab_size
        modules = list(torch.nn.Module.modules(self.root))
        with (
            torch.no_grad(),
            internals.evaluating(modules),
            internals.hooks_set_aside(modules + self._hook_points()),
            exact_products(),
            small_windows(self.config),
        ):
            cache = self.cache_for(everything, 0, 1)
            want = self._output(tokens, None)
            try:
                with self._probing(cache):
                    past = cache.new_cache()
                    pieces = [self._output(x, past) for x in tokens.split(_PROBE_TOKENS - 1, 1)]
            except Exception as error:  # an architecture that we do not know can fail anywhere
                if out_of_memory(error):
                    raise
                raise self.cannot(f"{type(error).__name__}: {first_line(error)}") from error
        if not all(cache.held.values()):
            raise self.cannot("it computes its attention in a way of its own")
        tolerance = 2e-3 if self.root.dtype.itemsize >= 4 else 0.2
        if relative_error(torch.cat(pieces, dim=1), want) > tolerance:
            raise self.cannot("our attention does not give its own output")

    def _probing(self, cache: SmallCache) -> AbstractContextManager[None]:
        return cache.installed()

    def _output(self, tokens: Tensor, past: Any) -> Float[Tensor, "1 pos d_model"]:
        output = self.decoder(input_ids=tokens, past_key_values=past, use_cache=True)
        return output.last_hidden_state.float()


class BridgedTarget(PlainTarget):
    """A bridge. It computes attention itself, so the checkpoint's own is put back for the block."""

    def __init__(self, model: Any) -> None:
        self.view = checked_view(model)
        if self.view.backend.kind != "bridge":
            raise ModelError(
                "compress cannot serve a HookedTransformer, whose cache has one length for all "
                "heads: get a bridge from locos_tl.load."
            )
        super().__init__(self.view.backend.root)
        self.model = model
        self._skipped: dict[str, Any] = {}  # hook points that the checkpoint's own code passes by

    @property
    def attention_layers(self) -> list[int]:
        return self.view.attention_layers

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
        attention = [f"blocks.{layer}.attn" for layer in self.attention_layers]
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
                    f"A hook at {name} cannot run inside a compress block, where the checkpoint's "
                    "own attention runs: use it outside the block, or with cache_curve's mask."
                )


def target_of(model: Any) -> PlainTarget:
    return PlainTarget(model) if isinstance(model, PreTrainedModel) else BridgedTarget(model)
