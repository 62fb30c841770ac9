"""Give one `transformers` model the small cache, for the length of a block."""

import threading
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import torch
from jaxtyping import Bool, Float
from torch import Tensor
from transformers import Cache, DynamicCache

from locos_tl.errors import InputError
from locos_tl.model import KeysOrValues
from locos_tl.model.small_cache.group import Rule, Softmax
from locos_tl.model.small_cache.row import CacheRow, Conversations, LayerShape, SmallLayer
from locos_tl.model.view import internals
from locos_tl.model.view.devices import return_freed_memory

_LONG_PASS = 2048  # tokens
_in_python = torch.compiler.disable  # the bookkeeping cannot be compiled with the model


class CacheBlock(NamedTuple):
    """A layer of the model that has attention, and any norm on the attention's output."""

    module: torch.nn.Module
    output_norm: torch.nn.Module | None
    shape: LayerShape


@dataclass
class _Forward:
    conversations: Conversations
    columns: list[slice | Tensor | None]  # of each row's real tokens; None if it has none
    n_asked: int  # the last columns, which the caller gave. Any before them are read again
    gains: dict[int, Float[Tensor, "batch new"]] = field(default_factory=dict)  # of output norms


class _PassOfThread(threading.local):
    """The pass that a thread is making. A server makes several at a time."""

    current: _Forward | None = None


class SmallCache:
    """Puts its own layers into the model's cache, and its own attention into the model.

    Attributes:
        rereads: Whether a later turn makes the model read the conversation again, and choose anew.
        held: The entries of each layer's groups after the last pass, summed over the rows.
        nbytes: Their size.
    """

    def __init__(
        self, decoder: Any, blocks: Mapping[int, CacheBlock], rule: Rule, rereads: bool
    ) -> None:
        self.decoder = decoder
        self.rule = rule
        self.rereads = rereads
        self.shapes = {layer: block.shape for layer, block in blocks.items()}
        self.note([])
        self._blocks = blocks
        self._applies_cap = internals.attention_name(decoder.config) != "sdpa"  # which drops it
        self._thread = _PassOfThread()

    @property
    def _pass(self) -> _Forward | None:
        return self._thread.current

    @contextmanager
    def installed(self) -> Iterator[None]:
        decoder = self.decoder
        with ExitStack() as stack:
            stack.enter_context(internals.attending_with(decoder.config, _in_python(self._attend)))
            stack.enter_context(
                internals.before_module(decoder, _in_python(self._begin), with_kwargs=True)
            )
            stack.enter_context(
                internals.after_module(decoder, _in_python(self._end), always_call=True)
            )
            for layer, (module, norm, _) in self._blocks.items():
                settle = partial(_in_python(self._settle), layer)
                stack.enter_context(internals.after_module(module, settle, with_kwargs=True))
                if norm is not None:
                    stack.enter_context(
                        internals.after_module(norm, partial(_in_python(self._gain), layer))
                    )
            yield

    def new_cache(self, conversations: Conversations) -> Any:
        cache = DynamicCache()
        self._empty(cache, conversations)
        return cache

    def note(self, rows: list[CacheRow]) -> None:
        """Take note of what these rows hold."""
        entries = {layer: [0] * shape.n_groups for layer, shape in self.shapes.items()}
        for row in rows:
            for layer, held in row.layers.items():
                for number, group in enumerate(held.groups):
                    entries[layer][number] += group.length
        self.held = entries
        self.nbytes = sum(row.nbytes for row in rows)

    def _empty(self, cache: Any, conversations: Conversations) -> None:
        cache.layers = DynamicCache(config=self.decoder.config).layers
        for layer in self.shapes:
            cache.layers[layer] = SmallLayer(conversations, is_first=layer == min(self.shapes))

    # Before and after a pass

    def _begin(self, decoder: Any, args: tuple[Any, ...], options: dict[str, Any]) -> Any:
        if args:
            options = {"input_ids": args[0], **options}
        if len(args) > 1:
            raise InputError("Inside compress, name every argument of the decoder but its tokens.")
        if options.get("output_attentions"):
            raise InputError(
                "compress never forms whole attention patterns: leave out output_attentions, or "
                "ask for them outside the block."
            )
        cache = self._cache_in(options)
        conversations = self._conversations_in(cache)
        new = options["inputs_embeds"] if options.get("input_ids") is None else options["input_ids"]
        inputs = self._joined(conversations.inputs, new)
        real = _real(options, inputs.shape[:2], new.shape[1])
        rereads = self.rereads if conversations.rereads is None else conversations.rereads
        if rereads and 1 < new.shape[1] < inputs.shape[1]:
            conversations = Conversations(decoder, [])
            self._empty(cache, conversations)
            _ask_for_all(options, inputs, real)
        else:
            real = real[:, -new.shape[1] :]
        if not conversations.rows:
            conversations.rows = [CacheRow(self.rule, self.shapes) for _ in inputs]
        conversations.inputs = inputs
        conversations.is_being_read = True
        columns = [_columns(row, new.device) for row in real]
        self._thread.current = _Forward(conversations, columns, new.shape[1])
        return (), options

    def _end(self, decoder: Any, args: Any, output: Any) -> Any:
        """Only the caller may keep the cache alive, and it gets the positions that it asked for."""
        ended = self._pass
        self._thread.current = None
        if ended is None:
            return None
        ended.conversations.is_being_read = False
        self.note(ended.conversations.rows)
        return None if output is None else _last_columns(output, ended.n_asked)

    def _cache_in(self, options: dict[str, Any]) -> Any:
        """The cache among a pass's arguments, found by type: it has had two names."""
        cache = next((x for x in options.values() if isinstance(x, Cache)), None)
        if options.get("use_cache") is False:
            raise InputError(
                "With use_cache=False there is no cache to compress: leave it out, or make this "
                "call outside the block."
            )
        if cache is None:
            cache = DynamicCache()
            options[internals.cache_argument(self.decoder)] = cache
        if type(cache) is not DynamicCache or cache.offloading:
            raise InputError(
                "compress makes the cache itself, so it cannot serve a static, quantised or "
                "offloaded one: leave out cache_implementation."
            )
        return cache

    def _conversations_in(self, cache: Any) -> Conversations:
        """The layers of an empty cache are replaced by ours."""
        first = cache.layers[min(self.shapes)] if len(cache.layers) > min(self.shapes) else None
        if isinstance(first, SmallLayer):
            if first.conversations.decoder() is not self.decoder:
                raise InputError("This compressed cache was filled by another model.")
            return first.conversations
        if first is not None and first.get_seq_length():
            raise InputError(
                "This cache was filled outside the compress block: read the prompt inside it."
            )
        conversations = Conversations(self.decoder, [])
        self._empty(cache, conversations)
        return conversations

    def _joined(self, old: Tensor | None, new: Tensor) -> Tensor:
        if old is None:
            return new.detach().clone()
        if len(old) != len(new):
            raise InputError(f"The cache has {len(old)} rows, and the batch has {len(new)}.")
        parts = [old.clone(), new]
        if old.ndim != new.ndim:
            embed = self.decoder.get_input_embeddings()
            parts = [x if x.is_floating_point() else embed(x) for x in parts]
        return torch.cat(parts, dim=1).detach()

    # Inside a pass

    def _attend(
        self,
        module: Any,
        q: Float[Tensor, "batch head new d_head"],
        k: KeysOrValues,
        v: KeysOrValues,
        mask: None,
        **options: Any,
    ) -> tuple[Float[Tensor, "batch new head d_head"], None]:
        """An attention function of `transformers`, which makes no mask for one it does not know."""
        if self._pass is None:
            raise InputError(
                "This pass is not that of the compressed model, whose config it shares: run it "
                "outside the block."
            )
        layer = module.layer_idx
        softmax = Softmax(
            scale=options.get("scaling") or q.shape[-1] ** -0.5,
            cap=options.get("softcap") if self._applies_cap else None,
            window=self.shapes[layer].window,
            sinks=options.get("s_aux"),
        )
        _free_after_a_long_step(q[:, 0])
        batch, n_heads, n_new, d_head = q.shape
        z = q.new_zeros(batch, n_new, n_heads, d_head)
        for number, row, real in self._rows_with_tokens(q.device):
            pairs = torch.stack([k[number][:, real], v[number][:, real]], dim=1)
            for heads, own in row.attend(layer, q[number][:, real], pairs, softmax):
                z[number, real, heads] = own.transpose(0, 1)
        return z, None

    def _gain(self, layer: int, norm: Any, args: tuple[Tensor], output: Tensor) -> None:
        if self._pass is not None:
            self._pass.gains[layer] = _size(output) / _size(args[0])

    def _settle(self, layer: int, block: Any, args: Any, options: Any, output: Any) -> None:
        if self._pass is None:
            return
        stream = _size(args[0] if args else options["hidden_states"])
        if layer in self._pass.gains:  # which makes a write that much larger beside the stream
            stream = stream / self._pass.gains.pop(layer)
        device = self.shapes[layer].grams.device
        for number, row, real in self._rows_with_tokens(device):
            row.settle(layer, stream.to(device)[number, real])
        _free_after_a_long_step(stream)

    def _rows_with_tokens(
        self, device: torch.device
    ) -> Iterator[tuple[int, CacheRow, slice | Tensor]]:
        assert self._pass is not None
        for number, real in enumerate(self._pass.columns):
            if real is not None:
                row = self._pass.conversations.rows[number]
                yield number, row, real if isinstance(real, slice) else real.to(device)


def _free_after_a_long_step(x: Float[Tensor, "batch new *rest"]) -> None:
    if x.is_cpu and x.shape[0] * x.shape[1] > _LONG_PASS:
        return_freed_memory()


def _size(x: Float[Tensor, "batch new d_model"]) -> Float[Tensor, "batch new"]:
    size = torch.linalg.vector_norm(x.detach(), dim=-1, dtype=torch.float32)
    return size.clamp(min=1e-12)


def _real(options: dict[str, Any], shape: torch.Size, n_new: int) -> Bool[Tensor, "batch pos"]:
    """Which of the old and the new columns are not padding."""
    mask = options.get("attention_mask")
    positions = options.get("position_ids")
    if mask is None and positions is not None and n_new > 1 and (positions.diff() != 1).any():
        raise InputError("compress cannot serve packed sequences: pad them, with a mask.")
    if mask is None:
        return torch.ones(shape, dtype=torch.bool)
    if isinstance(mask, Mapping):
        raise InputError(
            "The model makes its own masks before its decoder runs, as multimodal ones do: use "
            "locos_tl.load, which takes the text model"
        )
    if not isinstance(mask, Tensor) or mask.shape != shape:
        raise InputError(
            f"compress needs an attention_mask of batch × all tokens so far, here {tuple(shape)}."
        )
    return mask.bool().cpu()


def _columns(real: Bool[Tensor, " new"], device: torch.device) -> slice | Tensor | None:
    """Those columns as an index: a slice if possible, which copies nothing."""
    columns = real.nonzero().flatten()
    if not len(columns):
        return None
    first, last = columns[[0, -1]].tolist()
    return slice(first, last + 1) if last - first + 1 == len(columns) else columns.to(device)


def _ask_for_all(options: dict[str, Any], inputs: Tensor, real: Bool[Tensor, "batch pos"]) -> None:
    """Turn the arguments of a pass over the new tokens into those of one over all."""
    are_embedded = inputs.is_floating_point()
    options["input_ids"] = None if are_embedded else inputs
    options["inputs_embeds"] = inputs if are_embedded else None
    options.pop("cache_position", None)
    if options.get("position_ids") is not None:
        options["position_ids"] = (real.cumsum(-1) - 1).clamp(min=0).to(inputs.device)


def _last_columns(output: Any, count: int) -> Any:
    """The last columns of a decoder's output, in whichever form it came."""
    if isinstance(output, Tensor) and output.ndim == 3:
        return output[:, -count:]
    if isinstance(output, tuple):
        return tuple(_last_columns(part, count) for part in output)
    for name in {"last_hidden_state", "hidden_states"} & set(getattr(output, "keys", list)()):
        output[name] = _last_columns(output[name], count)
    return output
