"""φ under the user's own hooks: it is the true write, or it is refused.

φ splits a head's write by position: pattern · v gives z, and z · W_O goes into the residual
stream. A hook before that, on q, k, v or the pattern, changes φ as it changes the write. A hook
after it could change the write and leave φ as it was, so each step is checked against the pass.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any, NamedTuple
from weakref import WeakSet

import torch
from jaxtyping import Float
from torch import Tensor

from locos_tl.errors import ModelError, warn
from locos_tl.maths.contribution import head_output
from locos_tl.model import internals
from locos_tl.model.hooks import block_hook
from locos_tl.model.network import Network
from locos_tl.model.protocol import Hook

_warned_of_processing: WeakSet[Any] = WeakSet()
_warned_of_the_path: WeakSet[Network] = WeakSet()
_warned_of_positions: WeakSet[Network] = WeakSet()


class Observed(NamedTuple):
    """One layer of one sequence. The pattern's rows are the positions `at` of z and the output."""

    pattern: Float[Tensor, "head row key"]
    v: Float[Tensor, "key kv_head d_head"]
    at: Sequence[int]
    z: Float[Tensor, "pos head d_head"] | None
    output: Float[Tensor, "pos d_model"] | None
    gate: Float[Tensor, "row head d_head"] | None


def has_hooks(net: Network) -> bool:
    return any(map(internals.is_hooked, net.modules))


def write_factors(net: Network, layer: int, seen: Observed) -> Float[Tensor, " head"]:
    """What hooks have multiplied each head's write by: 1 if nothing, and 0 if they replaced it by
    a constant, which comes from no position. Any other edit of a write has no φ."""
    z = head_output(seen.pattern, seen.v)
    if seen.gate is not None:
        z = z * seen.gate
    factors = torch.ones(net.n_heads, device=z.device)
    if seen.z is not None:
        given = seen.z[seen.at].float()
        # Rounding grows with the size of the terms, also where they cancel.
        rounding = net.tolerance * head_output(seen.pattern.abs(), seen.v.abs()).norm(dim=(0, 2))
        edited = (given - z).norm(dim=(0, 2)) > rounding
        multiple = (given * z).sum((0, 2)) / z.square().sum((0, 2)).clamp(min=1e-30)
        is_scaled = (given - multiple[:, None] * z).norm(dim=(0, 2)) <= rounding * multiple.abs()
        varies = (seen.z != seen.z[0]).any(-1).any(0)
        if unexplained := (edited & varies & ~is_scaled).nonzero().flatten().tolist():
            _refuse(f"hook_z of L{layer}H{unexplained[0]}")
        factors[edited] = multiple.where(is_scaled, 0)[edited]
        z = given
    if seen.output is not None:
        with net.hooks.set_aside(), net.inference():
            rebuilt = net.written(layer, net.attention_output(layer, z)[None])[0]
        error = (seen.output[seen.at] - rebuilt).norm(dim=-1)
        if (error > net.tolerance * rebuilt.norm(dim=-1)).any():
            if (seen.output != seen.output[0]).any():
                _refuse(f"the output of layer {layer}'s attention, after hook_z")
            factors[:] = 0
    return factors


def _refuse(what: str) -> None:
    raise ModelError(
        f"A hook edits {what}, so that write no longer splits by position: edit hook_v or "
        "hook_pattern instead, ablate with locos_tl.ablate, or remove the hook."
    )


def watching_the_direct_path(net: Network) -> AbstractContextManager[None]:
    """Warn of a hook that changes the writes after they are made, on their way to the logits.

    Adding one vector at every position, as steering does, leaves the writes as they are.
    """

    def look(name: str, before: Tensor, after: Tensor) -> None:
        change = (after - before).float()
        uneven = (change - change[:1, :1]).norm() > net.tolerance * after.float().norm()
        if uneven and net not in _warned_of_the_path:
            _warned_of_the_path.add(net)
            warn(
                f"A hook edits {name}, between the heads and the logits. φ is what the heads "
                "wrote before that edit, so it no longer adds up to the logit."
            )

    return _around_their_hooks(net, _hooked_on_the_direct_path(net), look)


def watching_for_positions(net: Network) -> AbstractContextManager[None]:
    """Warn of a hook that picks out positions, as `x[:, -1]` does. It sees a piece at a time."""

    def look(name: str, before: Tensor, after: Tensor) -> None:
        if before.ndim < 3 or before.shape != after.shape:
            return
        position_axis = 2 if name.endswith(("pattern", "attn_scores")) else 1
        edited = (before != after).movedim(position_axis, 0).flatten(1).any(1)
        if 0 < edited.sum() < len(edited) / 2 and net not in _warned_of_positions:
            _warned_of_positions.add(net)
            warn(
                f"A hook at {name} edits only some positions. Prompts are read in pieces and in "
                "batches, so an index such as x[:, -1] picks a position of every piece. For an "
                "edit by position, use model.run_with_cache and locos_tl.phi_from_cache."
            )

    return _around_their_hooks(net, net.hooks.with_temporary_hooks(), look)


@contextmanager
def _around_their_hooks(
    net: Network, names: list[str], look: Callable[[str, Tensor, Tensor], None]
) -> Iterator[None]:
    """Show `look` each of those activations before and after the user's hooks."""
    before: dict[str, Tensor] = {}

    def remember(name: str) -> Hook:
        return name, lambda x, hook: before.update({name: x.clone()})

    def compare(name: str) -> Hook:
        return name, lambda x, hook: look(name, before.pop(name), x)

    with (
        net.hooks.attached(map(remember, names), first=True),
        net.hooks.attached(map(compare, names)),
    ):
        yield


def _hooked_on_the_direct_path(net: Network) -> list[str]:
    path = [
        block_hook(layer, name)
        for layer in range(net.n_layers)
        for name in ("resid_pre", "resid_mid", "resid_post")
    ]
    path += [name for name in net.hooks.points if name.startswith(("ln_final.", "unembed."))]
    # Nothing is written before the first block, and φ follows an edited scale.
    path = [name for name in path[1:] if name in net.hooks and not name.endswith("hook_scale")]
    return [name for name in path if net.hooks.points[name].fwd_hooks]


def warn_if_processed(net: Network) -> None:
    """Once for each model."""
    if net.processed and net.model not in _warned_of_processing:
        _warned_of_processing.add(net.model)
        warn(
            f"{net.name} has processed (folded or centred) weights, which change φ and the locos "
            "ranking. For the paper's score, load raw weights: locos_tl.load, or "
            "from_pretrained_no_processing."
        )
