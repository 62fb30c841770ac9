"""Two ways to skip work. Both lean on library internals, so the self-check tries them first."""

import re
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from jaxtyping import Float
from torch import Tensor

from locos_tl.model.network import Network, swapped

_SURVIVES_FUSION = re.compile(r"\.attn\.[qkvo]\.hook_(in|out)$")


def fusable(net: Network) -> bool:
    """Whether fused attention is verified on this model and would bypass none of its hooks."""
    return net.wiring.can_fuse and not any(
        point._forward_hooks and ".attn." in point.name and not _SURVIVES_FUSION.search(point.name)
        for point in net.points.values()
    )


@contextmanager
def fused_attention(net: Network) -> Iterator[None]:
    """Run the checkpoint's own attention under SDPA. Hooks on q, k, v and z still fire."""
    with ExitStack() as stack:
        stack.enter_context(swapped(net.config, "_attn_implementation_internal", "sdpa"))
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
