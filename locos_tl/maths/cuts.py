"""Conductance in the two-sided graph of queries and keys that a pattern weighs."""

import torch
from jaxtyping import Float, Int
from torch import Tensor


def sweep(
    A: Float[Tensor, "batch query key"], order: Int[Tensor, "#batch vertex"]
) -> Float[Tensor, "batch cut"]:
    """cut(S) / min(vol S, vol S̄) for the first 1, 2, … vertices of `order`; ∞ if a side weighs 0.

    Vertices are the queries, then the keys. Each cut is summed from its lighter side, since a
    side can weigh less than the rounding error of the other.
    """
    query_rank, key_rank = order.argsort(-1).int().split(list(A.shape[1:]), dim=-1)
    backward = torch.where(query_rank[:, :, None] > key_rank[:, None], A, 0)
    query_degree = A.sum(-1)
    key_degree = A.sum(-2)
    # What a vertex adds to the cut as it joins S: its weight to later ones, less that to earlier.
    gain = torch.cat([query_degree - 2 * backward.sum(-1), 2 * backward.sum(-2) - key_degree], -1)
    both = torch.stack([gain, torch.cat([query_degree, key_degree], -1)]).double()
    both = both.gather(-1, order.expand_as(both))
    cut, volume = both.cumsum(-1)[..., :-1]
    minus_cut, other_volume = both.flip(-1).cumsum(-1).flip(-1)[..., 1:]
    ratio = torch.where(volume <= other_volume, cut / volume, -minus_cut / other_volume)
    return ratio.clamp(0, 1).nan_to_num(nan=torch.inf)


def prefix_landscape(A: Float[Tensor, "batch query key"]) -> Float[Tensor, "batch t"]:
    """The conductance of the first t queries with the first t keys, from t = 1."""
    n_queries, n_keys = A.shape[1:]
    positions = torch.cat([torch.arange(n_queries), torch.arange(n_keys)]).to(A.device)
    t = torch.arange(1, max(n_queries, n_keys), device=A.device)
    sizes = t.clamp(max=n_queries) + t.clamp(max=n_keys)
    return sweep(A, positions.argsort(stable=True)[None])[:, sizes - 1]


def window_landscape(n: int, window: int) -> Float[Tensor, " t"]:
    """The same in closed form, for uniform attention over the last `window` of n tokens.

    Query i ≥ t sends max(0, t − i + seen − 1) / seen across the cut, where seen = min(i + 1,
    window). For window = n these add up to c = t (H_n − H_t).
    """
    t = torch.arange(1.0, n).double()
    i = torch.arange(n).double()
    seen = (i + 1).clamp(max=window)
    c = torch.stack([((x - i + seen - 1).clamp(min=0) / seen)[int(x) :].sum() for x in t])
    return c / torch.minimum(2 * t + c, 2 * (n - t) - c)
