"""Ways to skip work. Each is used on a model only once `check_shortcuts.py` has verified it."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import cache, partial
from typing import Any

import torch
from jaxtyping import Bool, Float
from torch import Tensor
from torch.nn.functional import linear, scaled_dot_product_attention

from locos_tl.model.view.internals import onednn_linear, swapped, unbridged
from locos_tl.model.view.protocol import Model

_QUERY_BLOCK = {"cpu": 192}  # queries at a time under a mask; 1,024 on any other device
_SMALL_WEIGHT = 1024  # numbers, below which a call to oneDNN costs more than it saves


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
    """PyTorch gives float32 products to Intel's MKL, which runs at half speed on AMD's CPUs."""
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


@contextmanager
def fused_attention(
    layers: Mapping[Any, Float[Tensor, "batch head key"] | None], config: Any
) -> Iterator[None]:
    """Run the checkpoint's own attention under SDPA. Hooks on q, k, v and z still fire.

    Each attention module comes with what is to be added to a single query's scores, if anything.
    """
    with ExitStack() as stack:
        stack.enter_context(swapped(config, "_attn_implementation_internal", _registered()))
        for attention, added in layers.items():
            stack.enter_context(unbridged(attention))
            if added is not None:
                stack.enter_context(swapped(attention.original_component, "added_scores", added))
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
    """To ask a GPU whether one token needs no mask takes longer than to give it one."""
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
    if (added := vars(module).get("added_scores")) is not None:
        by_group = added.to(q).unflatten(1, (k.shape[1], -1))
        with_mask = by_group if mask is None else by_group.masked_fill(~mask, -torch.inf)
        return _grouped(q, k, v, with_mask, scale), None
    if q.shape[2] == 1:
        return _grouped(q, k, v, mask, scale), None
    if mask is None:
        return _causal(q, k, v, scale), None
    return _in_blocks(q, k, v, mask, scale), None


def _causal(
    q: Float[Tensor, "batch head query d"],
    k: Float[Tensor, "batch kv_head key d"],
    v: Float[Tensor, "batch kv_head key d"],
    scale: float | None,
) -> Float[Tensor, "batch query head d"]:
    """In float32, CUDA has only a quadratic kernel for grouped heads. So there we repeat them."""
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
    """Given a mask, a kernel computes masked cells too. So each block of queries is shown only
    the keys up to its end."""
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
    """A group's queries as one head's, so that K and V are not repeated for every query head."""
    group = q.shape[1] // k.shape[1]
    together = q.reshape(len(q), k.shape[1], -1, q.shape[3])
    if mask is not None and q.shape[2] > 1:
        mask = mask.repeat(1, 1, group, 1)
    z = scaled_dot_product_attention(together, k, v, mask, scale=scale)
    return z.reshape(*q.shape[:3], -1).transpose(1, 2).contiguous()
