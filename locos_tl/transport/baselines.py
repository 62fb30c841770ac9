"""Other spectral detectors of hallucination, each as features of one layer."""

import math

import torch
from jaxtyping import Float
from torch import Tensor
from torch.nn.functional import pad

Patterns = Float[Tensor, "head token token"]
Hidden = Float[Tensor, "token d_model"]

_TOP = 5  # Laplacian eigenvalues a head
_WINDOW = 16
_WINDOWS = 16


def llm_check_attention(A: Patterns) -> Float[Tensor, " 1"]:
    """Σ over heads of the mean log A_ii. An underflowed weight counts as the least float."""
    diagonal = A.diagonal(dim1=-2, dim2=-1).clamp(min=torch.finfo(torch.float32).tiny)
    return diagonal.log().mean(-1).sum()[None]


def llm_check_hidden(Z: Hidden) -> Float[Tensor, " 1"]:
    """The mean log eigenvalue of ZZᵀ + 0.001 I, each token centred over its features."""
    Z = Z - Z.mean(-1, keepdim=True)
    values = torch.linalg.eigvalsh(Z @ Z.T if len(Z) <= Z.shape[1] else Z.T @ Z).clamp(min=0)
    return (pad(values, (len(Z) - len(values), 0)) + 1e-3).log().mean()[None]


def lap_eigvals(A: Patterns) -> Float[Tensor, " feature"]:
    """Each head's largest λ_j = Σ_i A_ij / (n − j) − A_jj; zeros make up for a very short text."""
    n = A.shape[-1]
    values = A.sum(-2) / torch.arange(n, 0, -1) - A.diagonal(dim1=-2, dim2=-1)
    return pad(values.topk(min(_TOP, n)).values, (0, max(0, _TOP - n))).flatten()


def eigentrack(Z: Hidden, response: int) -> Float[Tensor, " 12"]:
    """Of covariances over windows that end in the response: three leading log eigenvalues, their
    two gaps and the spectrum's entropy. Each gives its mean and its deviation over the windows."""
    rows = []
    stride = max(1, math.ceil(response / _WINDOWS))
    for end in range(len(Z), len(Z) - response, -stride):
        window = Z[max(0, end - _WINDOW) : end]
        values = torch.linalg.svdvals(window - window.mean(0)).square() / len(window)
        values = pad(values, (0, 3)).clamp(min=1e-12)
        leading = values[:3].log()
        entropy = torch.special.entr(values / values.sum()).sum()
        rows.append(torch.cat([leading, -leading.diff(), entropy[None]]))
    deviation, mean = torch.std_mean(torch.stack(rows), dim=0, correction=0)
    return torch.cat([mean, deviation])
