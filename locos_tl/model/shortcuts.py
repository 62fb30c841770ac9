"""Two ways to skip work. Both lean on library internals, so the self-check tries them first."""

import re
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import cache
from typing import Any

import torch
from jaxtyping import Bool, Float
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from locos_tl.model.network import Network, swapped

_BLOCK = 192
# The CPU kernel behind SDPA, which also returns each row's log-sum-exp.
_FLASH = getattr(torch.ops.aten, "_scaled_dot_product_flash_attention_for_cpu", None)
_SURVIVES_FUSION = re.compile(r"\.attn\.[qkvo]\.hook_(in|out)$")


def fusable(net: Network) -> bool:
    """Whether fused attention is verified on this model and would bypass none of its hooks."""
    return net.wiring.can_fuse and not any(
        point._forward_hooks and ".attn." in point.name and not _SURVIVES_FUSION.search(point.name)
        for point in net.points.values()
    )


def _only_causal(mask: Bool[Tensor, "batch 1 query key"]) -> bool:
    """A window or padding would hide some key from the last query."""
    return mask.shape[2] < mask.shape[3] and bool(mask[:, :, -1].all())


def _after_prefix(
    q: Float[Tensor, "batch head query d"],
    k: Float[Tensor, "batch kv_head key d"],
    v: Float[Tensor, "batch kv_head key d"],
    scale: float | None,
) -> Float[Tensor, "batch query head d"]:
    """Attend to the prefix with no mask and to the new tokens causally, then weigh the two."""
    assert _FLASH is not None
    old, group = k.shape[2] - q.shape[2], q.shape[1] // k.shape[1]
    together = q.reshape(len(q), k.shape[1], -1, q.shape[3])  # a group's queries, as one head's
    far, far_weight = _FLASH(together, k[:, :, :old], v[:, :, :old], scale=scale)
    new = (x[:, :, old:].repeat_interleave(group, dim=1) for x in (k, v))
    near, near_weight = _FLASH(q, *new, is_causal=True, scale=scale)
    share = (far_weight.reshape(near_weight.shape) - near_weight).sigmoid()[..., None]
    return near.lerp(far.reshape(near.shape), share.to(near)).transpose(1, 2).contiguous()


@cache
def _registered() -> str:
    """The name under which `transformers` knows our variant of its SDPA attention."""
    from transformers import AttentionInterface, AttentionMaskInterface

    name, usual = "locos_tl_sdpa", AttentionInterface()["sdpa"]

    def attend(
        module: Any, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, **options: Any
    ) -> Any:
        if mask is None or q.shape[2] == 1 or q.device.type != "cpu":
            return usual(module, q, k, v, mask, **options)
        if (
            _FLASH
            and mask.dtype == torch.bool
            and _only_causal(mask)
            and not torch.is_grad_enabled()
        ):
            return _after_prefix(q, k, v, options.get("scaling")), None
        # Given a mask, as for a window or padding, the CPU kernel computes masked cells too. So
        # each block of queries is shown only the keys up to its end, grouped and not copied.
        blocks, end = [], k.shape[2] - q.shape[2]
        for rows, allowed in zip(q.split(_BLOCK, 2), mask.split(_BLOCK, 2), strict=True):
            end += rows.shape[2]
            seen = k[:, :, :end], v[:, :, :end], allowed[..., :end]
            z = scaled_dot_product_attention(
                rows, *seen, scale=options.get("scaling"), enable_gqa=True
            )
            blocks.append(z.transpose(1, 2))
        return torch.cat(blocks, dim=1), None

    AttentionInterface.register(name, attend)
    AttentionMaskInterface.register(name, AttentionMaskInterface()["sdpa"])
    return name


@contextmanager
def fused_attention(net: Network) -> Iterator[None]:
    """Run the checkpoint's own attention under SDPA. Hooks on q, k, v and z still fire."""
    with ExitStack() as stack:
        stack.enter_context(swapped(net.config, "_attn_implementation_internal", _registered()))
        for block in net.model.blocks:
            attention = block.attn
            stack.enter_context(swapped(attention, "forward", attention.original_component.forward))
        yield


@contextmanager
def starting_at(
    net: Network, layer: int, residual: Float[Tensor, "batch pos d_model"]
) -> Iterator[None]:
    """Make the blocks below `layer` hand on a known residual instead of running.

    The bridge's own `start_at_layer` runs those blocks and discards their output.
    """
    residual = residual.clone()  # a hook may edit it in place
    with ExitStack() as stack:
        for below in range(layer):
            block = net.model.blocks[below]
            stack.enter_context(swapped(block, "forward", lambda *_, **__: residual))
        yield
