"""An attention pattern as a graph of queries and keys: its second singular pair, and its cuts."""

from typing import NamedTuple

import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor
from torch.nn.functional import normalize

from locos_tl.maths.statistics import seeded

SMALL = 96  # up to this size a dense solver is as fast
_CHECKS = (12, 20, 32, 48, 72, 96)  # Lanczos steps after which converged matrices leave
_REPEATED = 1e-6  # σ₂ − σ₃, below which the vectors mean nothing

Matrices = Float[Tensor, "batch query key"]


class Second(NamedTuple):
    sigma: Float[Tensor, " batch"]
    left: Float[Tensor, "batch query"]
    right: Float[Tensor, "batch key"]
    degenerate: Bool[Tensor, " batch"]


def inverse_root(degrees: Float[Tensor, "*batch vertex"]) -> Float[Tensor, "*batch vertex"]:
    """1/√d, and 0 for a vertex with no weight. No epsilon: real degrees reach 1e-11."""
    return degrees.rsqrt().masked_fill(degrees == 0, 0)


def transport_operator(A: Float[Tensor, "*batch query key"]) -> Float[Tensor, "*batch query key"]:
    """M = D_Q^-½ A D_K^-½, whose largest singular value is 1, along the roots of the degrees."""
    return (A * inverse_root(A.sum(-1))[..., None]).mul_(inverse_root(A.sum(-2))[..., None, :])


def stretched_asymmetry(M: Matrices) -> Float[Tensor, " batch"]:
    """G = ‖(K − Kᵀ)/2‖ / ‖K‖, where K is M stretched over the unit square.

    Query i of n covers i/n to (i + 1)/n, and the keys likewise. For a square M this is G itself.
    """
    M = M.double()
    n_queries, n_keys = M.shape[1:]
    query_edges = torch.linspace(0, 1, n_queries + 1, dtype=M.dtype, device=M.device)[:, None]
    key_edges = torch.linspace(0, 1, n_keys + 1, dtype=M.dtype, device=M.device)
    ends = torch.minimum(query_edges[1:], key_edges[1:])
    starts = torch.maximum(query_edges[:-1], key_edges[:-1])
    overlap: Float[Tensor, "query key"] = (ends - starts).clamp(min=0)
    there_and_back = M @ overlap.T
    with_its_transpose = (there_and_back * there_and_back.mT).sum((1, 2))
    with_itself = M.square().mean((1, 2))
    return ((1 - with_its_transpose / with_itself) / 2).clamp(min=0).sqrt()


def second_pair(M: Matrices, first: Float[Tensor, "batch key"]) -> Second:
    """σ₂ and its vectors, given the first right vector. Lanczos where it proves its answer."""
    right = torch.zeros_like(first)
    degenerate = torch.zeros_like(first[:, 0], dtype=torch.bool)
    rest = torch.arange(len(M))
    if min(M.shape[1:]) > SMALL:
        rest = _lanczos(M, first, right)
    if len(rest):
        dense, degenerate[rest] = _dense(M[rest].double(), first[rest].double())
        right[rest] = dense.to(right)
    right = right - first * (first * right).sum(-1, keepdim=True)
    left = (right[:, None] @ M.mT)[:, 0]
    sigma = left.norm(dim=-1).clamp(max=1)
    left = normalize(left, dim=-1)
    # One more half step makes every entry accurate for its size, as dividing by √d needs.
    return Second(sigma, left, normalize((left[:, None] @ M)[:, 0], dim=-1), degenerate)


def _dense(M: Matrices, first: Float[Tensor, "batch key"]) -> tuple[Tensor, Tensor]:
    first = normalize(first, dim=-1)[..., None]
    deflated = M - (M @ first) @ first.mT
    wide = M.shape[1] < M.shape[2]
    if wide:  # the smaller of the two Gram matrices
        values, vectors = torch.linalg.eigh(deflated @ deflated.mT)
        right = normalize((vectors[..., -1:].mT @ deflated)[:, 0], dim=-1)
    else:
        values, vectors = torch.linalg.eigh(deflated.mT @ deflated)
        right = vectors[..., -1]
    sigmas = torch.nn.functional.pad(values.clamp(min=0).sqrt(), (1, 0))
    return right, sigmas[:, -1] - sigmas[:, -2] < _REPEATED


def _lanczos(M: Matrices, first: Float[Tensor, "batch key"], found: Tensor) -> Tensor:
    """Fill `found` with the top eigenvectors of MᵀM apart from `first`. Returns the rows left over.

    Two runs from different starts share each pass over M. One run cannot see a repeated value, and
    can settle on the wrong one of a close pair; two that agree, with small residuals, have not.
    """
    rows = torch.arange(len(M), device=M.device)
    width = M.shape[2]
    basis = M.new_zeros(len(M), 2, _CHECKS[-1] + 2, width)
    basis[:, :, 0] = first[:, None]
    diagonal = M.new_zeros(len(M), 2, _CHECKS[-1] + 1)
    lengths = torch.zeros_like(diagonal)
    w = torch.randn(2, width, generator=seeded(0)).to(M).expand(len(M), -1, -1)
    for step in range(_CHECKS[-1] + 1):
        known = basis[:, :, : step + 1]
        for _ in range(2):
            w = w - (w[:, :, None] @ known.mT @ known)[:, :, 0]
        length = w.norm(dim=-1)
        lengths[..., step] = length
        if step in _CHECKS:
            T = diagonal[..., :step].diag_embed() + lengths[..., 1:step].diag_embed(-1)
            values, vectors = torch.linalg.eigh(T.double())
            ritz = (vectors[..., -1:].mT.to(M) @ known[:, :, 1:])[:, :, 0]
            residual = length * vectors[..., -1, -1].abs()
            room = torch.minimum(1e-6 * values[..., -1], 1e-4 * (values[..., -1] - values[..., -2]))
            alike = (ritz[:, 0] * ritz[:, 1]).sum(-1).abs() > 1 - 1e-5
            done = (residual < room).all(-1) & alike
            found[rows[done]] = normalize(ritz[done, 0], dim=-1)
            if done.any():
                state = rows, M, basis, diagonal, lengths, w, length
                rows, M, basis, diagonal, lengths, w, length = (x[~done] for x in state)
            if not len(rows) or step == _CHECKS[-1]:
                break
        q = normalize(w, dim=-1).masked_fill(length[..., None] <= 1e-10, 0)
        basis[:, :, step + 1] = q
        w = q @ M.mT @ M
        diagonal[..., step] = (w * q).sum(-1)
    return rows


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
