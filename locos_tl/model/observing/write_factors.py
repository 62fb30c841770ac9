"""φ under the user's own hooks, or from the user's own cache: the true write, or an error.

φ splits a head's write by position: pattern · v gives z, and z · W_O goes into the residual
stream. A hook before that, on q, k, v or the pattern, changes φ as it changes the write. A hook
after it has a *factor*: how much of a change in what the head reads still arrives. It is 1 if the
hook adds a vector, 0 if it puts something else in the write's place, and 2 if it doubles it.
"""

from collections.abc import Mapping, Sequence
from typing import NamedTuple, NoReturn

import torch
from einops import einsum
from jaxtyping import Bool, Float, Int
from torch import Tensor

from locos_tl.errors import InputError, ModelError, as_list
from locos_tl.maths.contribution import head_output, phi
from locos_tl.maths.statistics import seeded
from locos_tl.model import Model
from locos_tl.model.checking.self_check import checked_view
from locos_tl.model.intervening.places import Places
from locos_tl.model.intervening.token_edits import TokenEdit
from locos_tl.model.view import internals
from locos_tl.model.view.hook_points import attention_hook, block_hook
from locos_tl.model.view.identity import warn_if_processed
from locos_tl.model.view.model_view import ModelView
from locos_tl.model.view.undo import borrows_model

Z = Float[Tensor, "row head d_head"]
Output = Float[Tensor, "row d_model"]
Factors = Float[Tensor, "head row"]

Cache = Mapping[str, Tensor]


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
    """The hooks' factors up to z, and up to the residual stream. They are measured from two passes
    whose heads read different things.
    """
    factors, fits = _multiples(view, nudged.z - write.z, nudged.read - write.read, write.size)
    edited = _edited_heads(view, write)
    _require_heads_to_fit(layer, fits | ~edited)
    factors = factors.where(edited, 1).repeat(2, 1, 1)
    for row in _edited_outputs(view, layer, write).nonzero().flatten().tolist():
        factors[1, row] *= _output_factors(view, layer, write, nudged, row)
    nearest = factors.round()
    return nearest.where((factors - nearest).abs() < view.tolerance, factors).mT


def factors_of_edits(
    view: ModelView,
    layer: int,
    places: Places,
    pattern: Float[Tensor, "head row key"],
    v: Float[Tensor, "key kv_head d_head"],
    gate: Z | None,
) -> Float[Tensor, "2 head row"] | None:
    """The `measured_factors` of the edits on a layer's write, if it has any. An edit treats each
    token on its own, so it is tried on the recorded rows, with no further pass.
    """
    names = attention_hook(layer, "z"), block_hook(layer, "attn_out")
    on_z, on_output = ([x for x in view.hooks.on(name) if x.changes(places)] for name in names)
    if not (on_z or on_output):
        return None

    def edited(x: Tensor, edits: list[TokenEdit]) -> Tensor:
        for edit in edits:
            x = edit.applied(x[None].to(view.dtype) if edit.is_the_users else x[None], places)[0]
        return x.float()

    def write(weights: Tensor) -> Write:
        read = write_of(weights, v, gate, None, None)
        z = edited(read.read, on_z)
        return read._replace(z=z, output=edited(_written(view, layer, z), on_output))

    nudge = 1.5 + torch.rand(pattern.shape, generator=seeded(0))
    return measured_factors(view, layer, write(pattern), write(pattern * nudge.to(pattern)))


def apparent_factors(
    view: ModelView, layer: int, write: Write, all_z: Z | None, all_outputs: Output | None
) -> Factors:
    """The hooks' factors as one pass shows them, where it cannot be repeated. One pass can show a
    multiple, or one constant everywhere.
    """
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
    """A factor for each head; or one for all, where a norm after attention mixes their writes."""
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


@borrows_model
def phi_from_cache(
    model: Model,
    cache: Cache,
    tokens: int | Sequence[int] | Tensor,
    *,
    positions: int | Sequence[int] | None = None,
) -> Float[Tensor, "*batch layer head step key"]:
    """φ from a cache that you made with `model.run_with_cache`.

    Args:
        cache: Must hold `hook_pattern` and `hook_v` of every layer. If hooks of yours ran, keep
            `hook_z` and `hook_attn_out` too: only they show that a write was edited. The result
            has a batch dimension if the cache has one.
        tokens: The token to write toward at each step: an id, one id a step, or batch × step.
        positions: The query position of each step; by default the last ones. The step that
            predicts a token is at the position before that token.
    """
    view = checked_view(model)
    warn_if_processed(view)
    targets = _checked_targets(view, tokens)
    n_steps = targets.shape[-1]
    rows = torch.tensor(as_list(range(-n_steps, 0) if positions is None else positions))
    if rows.shape != (n_steps,):
        raise InputError(f"Got {rows.numel()} positions for {n_steps} tokens: give one for each.")
    u = view.unembedding(targets)
    layers = [_layer_phi(view, cache, layer, u, rows) for layer in view.attention_layers]
    result = view.by_layer(layers).movedim(0, -4)
    view.require_finite(result, "attention or values")
    return result


def _checked_targets(view: ModelView, tokens: int | Sequence[int] | Tensor) -> Int[Tensor, "*step"]:
    n_vocab = view.model.unembed.W_U.shape[1]
    if not isinstance(tokens, str):
        targets = torch.atleast_1d(torch.as_tensor(tokens))
        if not targets.is_floating_point() and ((targets >= 0) & (targets < n_vocab)).all():
            return targets
    raise InputError(f"tokens must be ids below {n_vocab}, such as model.to_single_token(' a').")


def _layer_phi(
    view: ModelView,
    cache: Cache,
    layer: int,
    u: Float[Tensor, "*batch step d_model"],
    rows: Int[Tensor, " step"],
) -> Float[Tensor, "*batch head step key"]:
    pattern = _required(view, cache, attention_hook(layer, "pattern"))
    v = _required(view, cache, attention_hook(layer, "v"))
    n_queries, n_keys = pattern.shape[-2:]
    if pattern.shape[-3] != view.n_heads or v.shape[-3:] != (n_keys, view.n_kv_heads, view.d_head):
        raise InputError(
            "The cache's patterns and values do not fit this model or each other: make it "
            "with this model in one pass, with no pos_slice and no KV cache."
        )
    if not ((-n_queries <= rows) & (rows < n_queries)).all():
        raise InputError(f"Positions {rows.tolist()} do not all lie in {n_queries} tokens.")
    if u.shape[:-2] not in ((), (1,), pattern.shape[:-3]):
        raise InputError(f"tokens has shape {tuple(u.shape[:-1])}, which is not batch × step.")
    pattern = pattern[..., rows, :]
    gate = None
    if view.is_gated:
        logits = _required(view, cache, attention_hook(layer, "q_gate"))[..., rows, :]
        gate = logits.float().sigmoid().unflatten(-1, (view.n_heads, -1))
    result = phi(pattern, v, view.W_O(layer).to(v.device), u.to(v.device), gate=gate)

    z = _optional(view, cache, attention_hook(layer, "z"))
    output = _optional(view, cache, block_hook(layer, "attn_out"))
    if z is None and output is None:
        _require_no_hook_on_the_write(view, layer)
        return result.to(u.device)
    for index in range(len(pattern)) if pattern.ndim == 4 else [...]:
        own_gate, all_z, all_outputs = (None if x is None else x[index] for x in (gate, z, output))
        at_rows = [None if x is None else x[rows] for x in (all_z, all_outputs)]
        write = write_of(pattern[index], v[index], own_gate, *at_rows)
        result[index] *= apparent_factors(view, layer, write, all_z, all_outputs)[..., None]
    return result.to(u.device)


def _require_no_hook_on_the_write(view: ModelView, layer: int) -> None:
    attention = f"blocks.{layer}.attn"
    names = [f"{attention}.hook_{name}" for name in ("z", "result", "out")]
    names += [f"{attention}.o.hook_out", block_hook(layer, "attn_out")]
    modules = [view.hooks.points[name] for name in names if name in view.hooks]
    modules += [view.module(attention), view.module(f"{attention}.o")]
    if any(internals.added_hooks(module) for module in modules if module is not None):
        raise InputError(
            f"The model has a hook after layer {layer}'s pattern · v, and the cache cannot show "
            "whether it edits the write: let names_filter keep hook_z and hook_attn_out too."
        )


def _optional(view: ModelView, cache: Cache, name: str) -> Tensor | None:
    held = cache.keys()
    for key in (name, view.hooks.points[name].name):  # the bridge may use its canonical name
        if key in held:
            return cache[key]
    return None


def _required(view: ModelView, cache: Cache, name: str) -> Tensor:
    found = _optional(view, cache, name)
    if found is None:
        raise InputError(f"The cache has no {name}: let names_filter keep it in every layer.")
    return found
