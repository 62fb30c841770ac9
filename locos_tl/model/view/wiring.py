"""What differs between architectures: their norms, their rotary embeddings, and safe shortcuts.

The self-check finds the norms by trial, and verifies each shortcut before it is used on a model.
Nothing here or elsewhere names an architecture.

LongRoPE and dynamic RoPE take their frequencies from the longest position of each pass, so a
sequence that is read in pieces would get several sets of them. We pin them to those of one pass
over the whole sequence.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import cache, partial
from typing import Any, NamedTuple

import torch
from jaxtyping import Bool, Float
from torch import Tensor
from torch.nn.functional import linear, scaled_dot_product_attention

from locos_tl.model import Model
from locos_tl.model.view import internals
from locos_tl.model.view.internals import onednn_linear, swapped, unbridged
from locos_tl.model.view.undo import undone

_QUERY_BLOCK = {"cpu": 192}  # queries at a time under a mask; 1,024 on any other device
_MANY_QUERIES = 32  # from here on, a CPU kernel is faster when it groups the heads itself
_SMALL_WEIGHT = 1024  # numbers, below which a call to oneDNN costs more than it saves


@dataclass(frozen=True)
class Norm:
    """Where a norm is and which form it has."""

    path: str
    centres: bool
    gain_offset: float  # Gemma stores its gain less one


@dataclass(frozen=True)
class Shortcuts:
    """Which of the ways to skip work give this model's own numbers."""

    skip_layers: bool = False
    fuse_attention: bool = False
    onednn_products: bool = False
    carry_states: bool = False  # of mixers, from one piece to the next


@dataclass(frozen=True)
class Wiring:
    attention_norms: tuple[Norm | None, ...] = ()  # after each layer's attention, as in Gemma
    write_scale: float = 1.0  # on each layer's output, as in Granite
    final_norm: Norm | None = None
    logit_scale: float = 1.0
    takes_score_edits: bool = False  # at hook_attn_scores
    shortcuts: Shortcuts = Shortcuts()


class Rotary:
    """A rotary embedding that changes past `plain_up_to` tokens, and reaches up to `limit`."""

    def __init__(self, module: Any, parameters: dict[str, Any], n_ctx: int) -> None:
        self.module = module
        self._kind = parameters["rope_type"]
        self._length = 1
        self.is_dynamic = self._kind == "dynamic"
        if self.is_dynamic:
            self.plain_up_to = n_ctx
            self.limit = int(n_ctx * parameters["factor"])
        else:
            self.plain_up_to = parameters["original_max_position_embeddings"]
            self.limit = n_ctx

    def pin_for(self, length: int) -> int:
        """One number for all lengths that have the same frequencies."""
        if length <= self.plain_up_to:
            return 1
        return length if self.is_dynamic else self.limit

    @contextmanager
    def pinned(self, length: int) -> Iterator[None]:
        with undone(partial(self._choose_frequencies, self._length)):
            self._choose_frequencies(length)
            with internals.swapped(self.module, "rope_type", "default"):
                yield

    def _choose_frequencies(self, length: int) -> None:
        """Dynamic RoPE remembers a longer sequence until it has seen a short one."""
        like = self.module.inv_freq
        with internals.swapped(self.module, "rope_type", self._kind):
            for last_position in (0, length - 1):
                self.module(like, torch.tensor([[last_position]], device=like.device))
        self._length = length


def length_dependent(root: torch.nn.Module, config: Any, n_ctx: int) -> Rotary | None:
    """The model's rotary embedding, if its frequencies depend on the length."""
    parameters = getattr(config, "rope_parameters", None) or {}
    if parameters.get("rope_type") not in ("longrope", "dynamic"):
        return None
    [module] = {x for x in root.modules() if "rope_type" in vars(x) and hasattr(x, "inv_freq")}
    return Rotary(module, parameters, n_ctx)


@contextmanager
def starting_at(
    model: Model, layer: int, residual: Float[Tensor, "batch pos d_model"]
) -> Iterator[None]:
    """Make the blocks below `layer` hand on a known residual instead of running.

    The bridge's own `start_at_layer` runs those blocks and discards their output.
    """
    residual = residual.clone()  # a hook may edit it in place
    with ExitStack() as stack:
        for below in range(layer):
            stack.enter_context(swapped(model.blocks[below], "forward", lambda *_, **__: residual))
        yield


def onednn_is_faster(weight: Tensor) -> bool:
    """Whether oneDNN beats PyTorch's default, MKL, which runs at half speed on AMD's CPUs."""
    if weight.device.type != "cpu" or weight.dtype != torch.float32:
        return False
    if not hasattr(torch.cpu, "get_capabilities"):  # an older PyTorch
        return False
    cpu = torch.cpu.get_capabilities().get("cpu_name", "")
    backends = torch.backends
    return "AMD" in cpu and backends.mkl.is_available() and backends.mkldnn.is_available()


@contextmanager
def onednn_products(layers: Iterable[torch.nn.Linear]) -> Iterator[None]:
    """Run linear layers through oneDNN, still in float32. It has no backward pass."""

    def product(layer: torch.nn.Linear, x: Tensor) -> Tensor:
        if layer.weight.numel() < _SMALL_WEIGHT or not x.numel():
            return linear(x, layer.weight, layer.bias)
        return onednn_linear(x, layer.weight, layer.bias)

    with ExitStack() as stack:
        for layer in layers:
            is_wrapped = "forward" in vars(layer)  # as it is under accelerate's own hooks
            # Given a slice of a weight, such as GPT-2's W_Q, oneDNN is a hundred times slower.
            if layer.weight.is_contiguous() and not is_wrapped:
                stack.enter_context(swapped(layer, "forward", partial(product, layer)))
        yield


class ScoreEdits(NamedTuple):
    """What fused attention does in one layer, in place of hooks on its scores."""

    added: Float[Tensor, "batch head key"] | None = None  # to a single query's scores
    knock_outs: Sequence[Any] = ()  # each a `KnockOut`


@contextmanager
def fused_attention(layers: Mapping[Any, ScoreEdits], config: Any) -> Iterator[None]:
    """Run the checkpoint's own attention under SDPA. Hooks on q, k, v and z still fire.

    Each attention module comes with the edits of its scores.
    """
    with ExitStack() as stack:
        stack.enter_context(swapped(config, "_attn_implementation_internal", _registered()))
        for attention, edits in layers.items():
            stack.enter_context(unbridged(attention))
            if edits.added is not None or edits.knock_outs:
                stack.enter_context(swapped(attention.original_component, "score_edits", edits))
        yield


@cache
def _registered() -> str:
    """The name under which `transformers` knows our attention."""
    from transformers import AttentionInterface, AttentionMaskInterface

    name = "locos_tl_sdpa"
    AttentionInterface.register(name, attend)
    AttentionMaskInterface.register(name, partial(_mask, AttentionMaskInterface()["sdpa"]))
    return name


def _mask(make: Callable[..., Tensor | None], **options: Any) -> Tensor | None:
    """The attention mask. A single token gets one too, as asking a GPU if it needs one is
    slower.
    """
    padding = options.get("attention_mask")
    if options.get("q_length") == 1 and padding is not None and not padding.is_cpu:
        options["allow_is_causal_skip"] = False
    return make(**options)


def attend(
    module: Any,
    q: Float[Tensor, "batch head query d"],
    k: Float[Tensor, "batch kv_head key d"],
    v: Float[Tensor, "batch kv_head key d"],
    mask: Bool[Tensor, "batch 1 query key"] | None,
    **options: Any,
) -> tuple[Float[Tensor, "batch query head d"], None]:
    """An attention function of `transformers`. No mask means a causal one."""
    scale = options.get("scaling")
    added, knock_outs = vars(module).get("score_edits", ScoreEdits())
    if added is not None:
        by_group = added.to(q).unflatten(1, (k.shape[1], -1))
        with_mask = by_group if mask is None else by_group.masked_fill(~mask, -torch.inf)
        return _grouped(q, k, v, with_mask, scale), None
    if q.shape[2] == 1:
        z = _grouped(q, k, v, mask, scale)
    elif mask is None:
        z = _causal(q, k, v, scale)
    else:
        z = _in_blocks(q, k, v, mask, scale)
    if not knock_outs:
        return z, None

    # The heads that lose some keys attend once more, each under a mask of its own.
    heads = torch.cat([x.heads for x in knock_outs]).any(0).nonzero()[:, 0].tolist()
    groups = [head * k.shape[1] // q.shape[1] for head in heads]
    n_queries, n_keys = q.shape[2], k.shape[2]
    if mask is None:
        mask = q.new_ones(n_queries, n_keys, dtype=torch.bool).tril(n_keys - n_queries)
    for knock_out in knock_outs:
        mask = knock_out.left_open(mask, heads)
    again = scaled_dot_product_attention(q[:, heads], k[:, groups], v[:, groups], mask, scale=scale)
    return z.index_copy(2, torch.tensor(heads, device=z.device), again.transpose(1, 2)), None


def _causal(
    q: Float[Tensor, "batch head query d"],
    k: Float[Tensor, "batch kv_head key d"],
    v: Float[Tensor, "batch kv_head key d"],
    scale: float | None,
) -> Float[Tensor, "batch query head d"]:
    """Causal attention. On CUDA in float32 grouped heads are repeated, or memory is quadratic."""
    group = q.shape[1] // k.shape[1]
    if group > 1 and not q.is_cpu and q.dtype == torch.float32:
        k, v = (x.repeat_interleave(group, dim=1) for x in (k, v))
    grouped = k.shape[1] < q.shape[1]
    z = scaled_dot_product_attention(q, k, v, is_causal=True, scale=scale, enable_gqa=grouped)
    return z.transpose(1, 2).contiguous()


def _in_blocks(
    q: Float[Tensor, "batch head query d"],
    k: Float[Tensor, "batch kv_head key d"],
    v: Float[Tensor, "batch kv_head key d"],
    mask: Bool[Tensor, "batch 1 query key"],
    scale: float | None,
) -> Float[Tensor, "batch query head d"]:
    """Masked attention in blocks of queries. A kernel computes masked cells too, so each block is
    shown only the keys up to its end.
    """
    size = _QUERY_BLOCK.get(q.device.type, 1024)
    blocks = []
    end = k.shape[2] - q.shape[2]
    for rows, allowed in zip(q.split(size, 2), mask.split(size, 2), strict=True):
        end += rows.shape[2]
        blocks.append(_grouped(rows, k[:, :, :end], v[:, :, :end], allowed[..., :end], scale))
    return torch.cat(blocks, dim=1)


def _grouped(
    q: Float[Tensor, "batch head query d"],
    k: Float[Tensor, "batch kv_head key d"],
    v: Float[Tensor, "batch kv_head key d"],
    mask: Bool[Tensor, "batch 1 query key"] | None,
    scale: float | None,
) -> Float[Tensor, "batch query head d"]:
    """Attention that does not repeat K and V for each query head.

    It treats a group's queries as one head's, which repeats the mask. For many queries on a CPU
    that costs more than it saves, and the kernel's own grouping is used.
    """
    if q.is_cpu and q.shape[2] >= _MANY_QUERIES:
        z = scaled_dot_product_attention(q, k, v, mask, scale=scale, enable_gqa=True)
        return z.transpose(1, 2).contiguous()
    group = q.shape[1] // k.shape[1]
    together = q.reshape(len(q), k.shape[1], -1, q.shape[3])
    if mask is not None and q.shape[2] > 1:
        mask = mask.repeat(1, 1, group, 1)
    z = scaled_dot_product_attention(together, k, v, mask, scale=scale)
    return z.reshape(*q.shape[:3], -1).transpose(1, 2).contiguous()
