"""The equations of LOCOS: what a head writes toward a token, and from where."""

import torch
from einops import einsum, rearrange
from jaxtyping import Bool, Float
from torch import Tensor


def phi(
    pattern: Float[Tensor, "*batch head step key"],
    v: Float[Tensor, "*batch key kv_head d_head"],
    W_O: Float[Tensor, "head d_head d_model"],
    u: Float[Tensor, "*batch step d_model"],
    *,
    gate: Float[Tensor, "*batch step head d_head"] | None = None,
) -> Float[Tensor, "*batch head step key"]:
    """What each head writes toward the target from each key, in float32: φ[h, t, j] = α[h, t, j] ·
    u_tᵀ W_O[h] v[h, j].

    `u` goes back through `W_O` first, so no key × d_model tensor is formed. A `gate` that
    multiplies z, as in Qwen3.5, is the same for every key, so φ stays exact.
    """
    readout = einsum(W_O.float(), u.float(), "head d model, ... step model -> ... head step d")
    if gate is not None:
        readout = readout * gate.float().transpose(-3, -2)
    return weighted_values(pattern, v, readout)


def weighted_values(
    pattern: Float[Tensor, "*batch head step key"],
    v: Float[Tensor, "*batch key kv_head d_head"],
    readout: Float[Tensor, "*batch head step d_head"],
) -> Float[Tensor, "*batch head step key"]:
    """α[h, t, j] · readout[h, t]ᵀ v[h, j]. Heads that share a KV head read `v` without a copy."""
    readout = rearrange(readout, "... (kv group) step d -> ... kv group step d", kv=v.shape[-2])
    write = einsum(readout, v.float(), "... kv group step d, ... key kv d -> ... kv group step key")
    return pattern.float() * rearrange(write, "... kv group step key -> ... (kv group) step key")


def spatial_contrast(
    x: Float[Tensor, "*heads step key"],
    needle: Bool[Tensor, " key"],
    visible: Bool[Tensor, "step key"],
) -> Float[Tensor, "*heads step"]:
    """The LOCOS score of one step, Φ⁺ − Φ⁻: φ summed over the needle's n keys, less n/(N − n) times
    its sum over the other keys.

    `visible` marks the N keys that exist at each step.
    """
    inside = (visible & needle).float()
    outside = (visible & ~needle).float()
    weight = inside - outside * inside.sum(-1, keepdim=True) / outside.sum(-1, keepdim=True)
    return einsum(x.float(), weight, "... step key, step key -> ... step")


def pool(
    per_trial: Float[Tensor, "trial *heads"], weights: Float[Tensor, " trial"]
) -> Float[Tensor, "*heads"]:
    """S: the mean over all answer steps, given each trial's mean and its number of steps."""
    total = einsum(per_trial.double(), weights.double(), "trial ..., trial -> ...")
    return (total / weights.sum()).float()


def through_norm(
    u: Float[Tensor, "*step d_model"],
    gain: Float[Tensor, " d_model"],
    scale: Float[Tensor, "*step 1"],
    centres: bool,
) -> Float[Tensor, "*step d_model"]:
    """The direction that reads, before a norm with a frozen scale, what `u` reads after it."""
    u = u * gain / scale
    return u - u.mean(-1, keepdim=True) if centres else u


def head_output(
    pattern: Float[Tensor, "*batch head query key"], v: Float[Tensor, "*batch key kv_head d_head"]
) -> Float[Tensor, "*batch query head d_head"]:
    """z = pattern · v, in float32."""
    pattern = rearrange(pattern, "... (kv group) q key -> ... kv group q key", kv=v.shape[-2])
    z = einsum(pattern.float(), v.float(), "... kv group q key, ... key kv d -> ... q kv group d")
    return rearrange(z, "... q kv group d -> ... q (kv group) d")


def delta_pattern(
    q: Float[Tensor, "step head d"],
    k: Float[Tensor, "key head d"],
    beta: Float[Tensor, "key head"],
    log_decay: Float[Tensor, "key head"],
    positions: list[int],
) -> Float[Tensor, "head step key"]:
    """The α for which the read-out qᵀS at each of `positions` is Σ_j α_j v_j.

    The state follows S ← exp(g_j) (I − β_j k_j k_jᵀ) S + β_j k_j v_jᵀ. So the query is walked back
    through those updates: it meets v_j with the weight α_j = β_j (r · k_j), and goes on as
    r ← exp(g_j) (r − α_j k_j). Unlike attention's, these weights can be negative.
    """
    n_steps, n_heads, _ = q.shape
    pattern = q.new_zeros(n_heads, n_steps, len(k))
    r = torch.zeros_like(q)
    for j in reversed(range(max(positions) + 1)):
        if j in positions:
            r[positions.index(j)] = q[positions.index(j)]
        alpha = beta[j] * einsum(r, k[j], "step head d, head d -> step head")
        pattern[:, :, j] = alpha.T
        r = log_decay[j, :, None].exp() * (r - alpha[..., None] * k[j])
    return pattern
