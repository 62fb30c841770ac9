"""φ from a cache that the user made with `model.run_with_cache`."""

from collections.abc import Mapping, Sequence

import torch
from jaxtyping import Float, Int
from torch import Tensor

from locos_tl.errors import InputError, as_list
from locos_tl.maths.contribution import phi
from locos_tl.model.checking.self_check import checked_view
from locos_tl.model.observing.write_factors import apparent_factors, write_of
from locos_tl.model.view import internals
from locos_tl.model.view.hook_points import attention_hook, block_hook
from locos_tl.model.view.identity import warn_if_processed
from locos_tl.model.view.model_view import ModelView
from locos_tl.model.view.protocol import Model
from locos_tl.model.view.undo import borrows_model

Cache = Mapping[str, Tensor]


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
