"""The gated delta rule as a weighted sum of values, like attention's."""

import torch
from einops import einsum
from jaxtyping import Float
from torch import Tensor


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
