"""Give one `transformers` model the small cache, for the length of a block."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor
from transformers import Cache, DynamicCache

from locos_tl.errors import InputError
from locos_tl.model.small_cache.groups import Softmax
from locos_tl.model.small_cache.layer import Attended, Heads, SplitLayer
from locos_tl.model.small_cache.layout import Layout, Reach
from locos_tl.model.view import internals
from locos_tl.model.view.protocol import KeysOrValues


class SmallCache:
    """Puts its own layers into the model's cache, and its own attention into the model.

    Attributes:
        held: The bytes of keys and values in each layer after the last pass.
        watched: For each layer that was watched, its last z and the watched positions' part.
    """

    def __init__(self, decoder: Any, reaches: Mapping[int, Sequence[Reach]]) -> None:
        """`reaches` has one for each KV head of each attention layer."""
        self.decoder = decoder
        self.reaches = reaches
        self.is_open = False
        self.held: dict[int, int] = {}
        self.watched: dict[int, Attended] = {}
        self._to_watch: dict[int, Int[Tensor, " position"]] = {}
        self._applies_cap = internals.attention_name(decoder.config) != "sdpa"  # which drops it
        self._layers: dict[int, SplitLayer] = {}
        self._layout: Layout | None = None

    def __deepcopy__(self, memo: Any) -> "SmallCache":
        """A copy of a cache belongs to the same block."""
        return self

    @contextmanager
    def installed(self) -> Iterator[None]:
        with ExitStack() as stack:
            stack.enter_context(internals.attending_with(self.decoder.config, self._attend))
            stack.enter_context(
                internals.before_module(self.decoder, self._begin, with_kwargs=True)
            )
            stack.enter_context(internals.after_module(self.decoder, self._end, always_call=True))
            stack.enter_context(internals.swapped(self, "is_open", True))
            yield

    @contextmanager
    def watching(
        self, layers: Collection[int], positions: Int[Tensor, " position"]
    ) -> Iterator[None]:
        with internals.swapped(self, "_to_watch", dict.fromkeys(layers, positions)):
            yield

    def new_cache(self) -> Any:
        return DynamicCache(config=self.decoder.config)

    def _begin(self, decoder: Any, args: tuple[Any, ...], options: dict[str, Any]) -> Any:
        """`transformers` has had two names for the cache, so we know it by its type."""
        cache = next((x for x in options.values() if isinstance(x, Cache)), None)
        use_cache = options.get("use_cache")
        if use_cache is None:
            use_cache = decoder.config.use_cache
        if cache is None and use_cache:
            cache = options[internals.cache_argument(decoder)] = self.new_cache()
        self._layers = self._split(self.new_cache() if cache is None else cache)
        self._layout = Layout(self._real(args, options))
        return args, options

    def _end(self, *_: Any) -> None:
        """Only the caller may keep the cache alive."""
        self.held = {number: layer.nbytes for number, layer in self._layers.items()}
        self._layers = {}
        self._layout = None

    def _split(self, cache: Any) -> dict[int, SplitLayer]:
        """The cache's attention layers. Those of an empty cache are replaced by ours."""
        if type(cache) is not DynamicCache or cache.offloading:
            raise InputError(
                "compress makes the cache itself, so it cannot serve a static, quantised or "
                "offloaded one: leave out cache_implementation."
            )
        if not cache.layers:
            cache.layers = self.new_cache().layers
        for number, reaches in self.reaches.items():
            layer = cache.layers[number]
            if isinstance(layer, SplitLayer) and layer.owner is self:
                continue
            if layer.get_seq_length():
                raise InputError(
                    "This cache was filled outside the compress block: read the prompt inside it."
                )
            cache.layers[number] = SplitLayer(reaches, self)
        return {number: cache.layers[number] for number in self.reaches}

    def _real(self, args: tuple[Any, ...], options: dict[str, Any]) -> Bool[Tensor, "batch pos"]:
        """Which of the old and the new columns are not padding."""
        given = [*args[:1], options.get("input_ids"), options.get("inputs_embeds")]
        n_rows, n_new = next(x for x in given if x is not None).shape[:2]
        shape = (n_rows, next(iter(self._layers.values())).length + n_new)
        mask = options.get("attention_mask")
        positions = options.get("position_ids")
        if mask is None and positions is not None and (positions.diff() != 1).any():
            raise InputError("compress cannot serve packed sequences: pad them, with a mask.")
        if mask is None:
            return torch.ones(shape, dtype=torch.bool)
        if not isinstance(mask, Tensor) or mask.shape != shape:
            raise InputError(
                f"compress needs an attention_mask of batch × all tokens so far, here {shape}."
            )
        return mask.bool().cpu()

    def _attend(
        self, module: Any, q: Heads, k: KeysOrValues, v: KeysOrValues, mask: None, **options: Any
    ) -> tuple[Float[Tensor, "batch query head d_head"], None]:
        """An attention function of `transformers`, which makes no mask for one it does not know."""
        if self._layout is None:
            raise InputError(
                "This pass is not that of the compressed model, whose config it shares: run it "
                "outside the block."
            )
        sinks = options.get("s_aux")
        softmax = Softmax(
            scale=options.get("scaling") or q.shape[-1] ** -0.5,
            cap=options.get("softcap") if self._applies_cap else None,
            sinks=None if sinks is None else sinks.unflatten(0, (k.shape[1], -1)),
        )
        number = module.layer_idx
        watched = self._to_watch.get(number)
        attended = self._layers[number].attend(self._layout, softmax, q, k, v, watched)
        if attended.from_watched is not None:
            self.watched[number] = attended
        return attended.z.transpose(1, 2), None
