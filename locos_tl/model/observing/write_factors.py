"""φ under the user's own hooks: it is the true write, or it is refused.

φ splits a head's write by position: pattern · v gives z, and z · W_O goes into the residual
stream. A hook before that, on q, k, v or the pattern, changes φ as it changes the write. A hook
after it has a *factor*: how much of a change in what the head reads still arrives. It is 1 if the
hook adds a vector, 0 if it puts something else in the write's place, and 2 if it doubles it.
"""

from typing import NamedTuple, NoReturn

import torch
from einops import einsum
from jaxtyping import Bool, Float
from torch import Tensor

from locos_tl.errors import ModelError
from locos_tl.maths.contribution import head_output
from locos_tl.model.view.model_view import ModelView

Z = Float[Tensor, "row head d_head"]
Output = Float[Tensor, "row d_model"]
Factors = Float[Tensor, "head row"]


class Write(NamedTuple):
    """One layer's write at some positions, on its way past the hooks."""

    read: Z  # pattern · v
    size: Float[Tensor, "row head"]  # of its terms, with which rounding grows also if they cancel
    z: Z
    output: Output | None


def write_of(
    pattern: Float[Tensor, "head row key"],
    v: Float[Tensor, "key kv_head d_head"],
    gate: Z | None,
    z: Z | None,
    output: Output | None,
) -> Write:
    read = head_output(pattern, v)
    if gate is not None:
        read = read * gate
    size = head_output(pattern.abs(), v.abs()).norm(dim=-1)
    output = None if output is None else output.to(read)
    return Write(read, size, read if z is None else z.to(read), output)


def is_edited(view: ModelView, layer: int, write: Write) -> bool:
    return bool(_edited_heads(view, write).any() or _edited_outputs(view, layer, write).any())


def measured_factors(
    view: ModelView, layer: int, write: Write, nudged: Write
) -> Float[Tensor, "2 head row"]:
    """Up to z, and up to the residual stream: from two passes whose heads read different things."""
    factors, fits = _multiples(view, nudged.z - write.z, nudged.read - write.read, write.size)
    edited = _edited_heads(view, write)
    _require_heads_to_fit(layer, fits | ~edited)
    factors = factors.where(edited, 1).repeat(2, 1, 1)
    for row in _edited_outputs(view, layer, write).nonzero().flatten().tolist():
        factors[1, row] *= _output_factors(view, layer, write, nudged, row)
    nearest = factors.round()
    return nearest.where((factors - nearest).abs() < view.tolerance, factors).mT


def apparent_factors(
    view: ModelView, layer: int, write: Write, all_z: Z | None, all_outputs: Output | None
) -> Factors:
    """From one pass that cannot be repeated. It shows a multiple, or one constant everywhere."""
    factors, fits = _multiples(view, write.z, write.read, write.size)
    edited = _edited_heads(view, write)
    if all_z is not None and len(all_z) > 1:
        is_constant = (all_z == all_z[0]).all(-1).all(0).to(fits)
        _require_heads_to_fit(layer, fits | ~edited | is_constant)
    else:
        _require_heads_to_fit(layer, fits | ~edited)
    factors = factors.where(fits, 0).where(edited, 1)
    replaced = _edited_outputs(view, layer, write)
    if all_outputs is not None and replaced.any():
        if (all_outputs != all_outputs[0]).any():
            _refuse(f"the output of layer {layer}'s attention, after hook_z")
        factors[replaced] = 0
    return factors.T


def _edited_heads(view: ModelView, write: Write) -> Bool[Tensor, "row head"]:
    return (write.z - write.read).norm(dim=-1) > view.tolerance * write.size


def _edited_outputs(view: ModelView, layer: int, write: Write) -> Bool[Tensor, " row"]:
    if write.output is None:
        return torch.zeros(len(write.z), dtype=torch.bool)
    rebuilt = _written(view, layer, write.z)
    return (write.output - rebuilt).norm(dim=-1) > view.tolerance * rebuilt.norm(dim=-1)


def _written(view: ModelView, layer: int, z: Z) -> Output:
    output = view.attention_output(layer, z)
    if view.wiring.attention_norms[layer] is None:
        return output * view.wiring.write_scale
    with view.hooks_set_aside(), view.inference():
        return view.written(layer, output[None])[0]


def _multiples(
    view: ModelView, got: Z, of: Z, size: Float[Tensor, "row head"]
) -> tuple[Float[Tensor, "row head"], Bool[Tensor, "row head"]]:
    """The multiple of one vector that is nearest to another, and whether it is that vector."""
    multiple = (got * of).sum(-1) / of.square().sum(-1).clamp(min=1e-30)
    error = (got - multiple[..., None] * of).norm(dim=-1)
    return multiple, error <= view.tolerance * size * multiple.abs().clamp(min=1)


def _output_factors(
    view: ModelView, layer: int, write: Write, nudged: Write, row: int
) -> Float[Tensor, " head"]:
    """One for each head; but one for all where a norm after attention mixes their writes."""
    assert write.output is not None and nudged.output is not None
    change = (nudged.output - write.output)[row].cpu()
    if view.wiring.attention_norms[layer] is None:
        W_O = view.W_O(layer).float() * view.wiring.write_scale
        parts = einsum((nudged.z - write.z)[row], W_O, "head d, head d model -> model head").cpu()
    else:
        parts = (_written(view, layer, nudged.z) - _written(view, layer, write.z))[
            row, :, None
        ].cpu()
    factors = torch.linalg.pinv(parts.double()).float() @ change
    rounding = view.tolerance * (write.output[row].norm().cpu() + change.norm())
    if (parts @ factors - change).norm() > rounding:
        _refuse(f"the output of layer {layer}'s attention, after hook_z")
    return factors.to(write.z)


def _require_heads_to_fit(layer: int, fits: Bool[Tensor, "row head"]) -> None:
    if not fits.all():
        _refuse(f"hook_z of L{layer}H{int((~fits).any(0).nonzero()[0])}")


def _refuse(what: str) -> NoReturn:
    raise ModelError(
        f"A hook edits {what} in such a way that the write no longer splits by position, and so "
        "has no φ: edit hook_v or hook_pattern instead, or remove the hook."
    )
