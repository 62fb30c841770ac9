"""The transport measures of any batch of attention patterns."""

from dataclasses import dataclass
from typing import Any

import pandas as pd
import torch
from jaxtyping import Bool, Float
from torch import Tensor
from torch.nn.functional import normalize, pad

from locos_tl.errors import InputError, counted, first_line
from locos_tl.io.display import Result, Summary
from locos_tl.maths.cuts import prefix_landscape, sweep
from locos_tl.maths.spectra import (
    SMALL,
    inverse_root,
    second_pair,
    stretched_asymmetry,
    transport_operator,
)

NAMES = ("sigma2", "gap", "conductance", "prefix_conductance", "asymmetry", "kappa", "sink_mass")
_CELLS = 2**22  # of the patterns that are worked on at once, which then stay in a CPU's cache


@dataclass(frozen=True, repr=False, eq=False)
class Measures(Result):
    """Every attribute has the shape of the batch, on the CPU. M is D_Q^-½ A D_K^-½.

    Attributes:
        sigma2: M's second singular value.
        conductance: The best sweep cut along its vectors. Low is a bottleneck; high is diffuse
            attention, or a sink.
        landscape: The conductance of the first t queries and keys, for t = 1, 2, … along one more
            dimension. NaN where a side has no weight.
        prefix_conductance: The least of those.
        asymmetry: G = ‖(M − Mᵀ)/2‖ / ‖M‖. For a rectangular pattern, see `measure`.
        kappa: The largest key degree over the smallest that is not zero, in float64.
        sink_mass: The share of all attention that the first key receives.
        degenerate: σ₂ is zero or repeated. Its vectors are then arbitrary, and `conductance` is
            that of one valid cut among many.
    """

    sigma2: Float[Tensor, "*batch"]
    conductance: Float[Tensor, "*batch"]
    landscape: Float[Tensor, "*batch t"]
    prefix_conductance: Float[Tensor, "*batch"]
    asymmetry: Float[Tensor, "*batch"]
    kappa: Float[Tensor, "*batch"]
    sink_mass: Float[Tensor, "*batch"]
    degenerate: Bool[Tensor, "*batch"]

    @property
    def gap(self) -> Float[Tensor, "*batch"]:
        """1 − σ₂."""
        return 1 - self.sigma2

    @property
    def cheeger_low(self) -> Float[Tensor, "*batch"]:
        """No cut has a conductance below gap / 2."""
        return self.gap / 2

    @property
    def cheeger_high(self) -> Float[Tensor, "*batch"]:
        """The sweep cut's is at most √(2 gap)."""
        return (2 * self.gap).sqrt()

    def to_frame(self) -> pd.DataFrame:
        """A row a pattern, in the order of the batch."""
        names = (*NAMES, "cheeger_low", "cheeger_high", "degenerate")
        return pd.DataFrame({name: getattr(self, name).flatten().tolist() for name in names})

    def _summary(self) -> Summary:
        table = self.to_frame()[list(NAMES)].agg(["min", "median", "max"]).T
        count = len(self.to_frame())
        notes = []
        if degenerate := int(self.degenerate.sum()):
            notes = [f"{degenerate} with a zero or repeated σ₂, and so an arbitrary sweep cut."]
        return Summary(
            f"Transport measures of {counted(count, 'pattern')}",
            table.reset_index(names="measure"),
            notes,
        )


@dataclass(frozen=True, repr=False, eq=False)
class PatternMeasures(Measures):
    """`Measures`, and the two parts of M, which are computed from the pattern on request."""

    _pattern: Tensor

    def _part(self, sign: int) -> Float[Tensor, "*batch query key"]:
        if self._pattern.shape[-1] != self._pattern.shape[-2]:
            raise InputError("Only a square pattern has symmetric and antisymmetric parts.")
        M = transport_operator(self._pattern.to(self.sigma2))
        return (M + sign * M.mT) / 2

    @property
    def symmetric(self) -> Float[Tensor, "*batch query key"]:
        """(M + Mᵀ) / 2."""
        return self._part(1)

    @property
    def antisymmetric(self) -> Float[Tensor, "*batch query key"]:
        """(M − Mᵀ) / 2: the only thing here that tells a pattern from its transpose."""
        return self._part(-1)


def measure(
    pattern: Float[Tensor, "*batch query key"], *, stretch: bool = False
) -> PatternMeasures:
    """Measure non-negative patterns, square or rectangular. Rows need not sum to 1.

    Args:
        stretch: Give a rectangular pattern an asymmetry, by stretching its queries and keys to
            the same length. That definition is ours. Without it the asymmetry is NaN.
    """
    pattern = _checked(pattern)
    *batch, n_queries, n_keys = pattern.shape
    device = pattern.device if pattern.is_cuda else "cpu"  # MPS has no float64
    precise = pattern.dtype == torch.float64
    wide = precise or pattern.is_cuda or min(n_queries, n_keys) <= SMALL
    cells = _CELLS * 16 if pattern.is_cuda else _CELLS
    size = max(1, cells // (n_queries * n_keys))
    parts = [
        _measure(A.to(device).to(torch.float64 if wide else torch.float32), stretch)
        for A in pattern.reshape(-1, n_queries, n_keys).split(size)
    ]
    results = {}
    for name, first in parts[0].items():
        x = torch.cat([part[name] for part in parts]).reshape([*batch, *first.shape[1:]]).cpu()
        if name not in ("kappa", "degenerate"):
            x = x.to(torch.float64 if precise else torch.float32)
        results[name] = x
    return PatternMeasures(**results, _pattern=pattern)


def _checked(pattern: Any) -> Tensor:
    try:
        pattern = torch.as_tensor(pattern).detach()
    except (TypeError, ValueError, RuntimeError) as error:
        raise InputError(
            f"A pattern must be numbers, … × query × key: {first_line(error)}."
        ) from None
    if pattern.ndim < 2 or not pattern.numel() or pattern.is_complex():
        raise InputError(
            "A pattern must be real, … × query × key and not empty, but has shape "
            f"{tuple(pattern.shape)}."
        )
    return pattern


def _measure(A: Float[Tensor, "batch query key"], stretch: bool) -> dict[str, Tensor]:
    query_degree = A.sum(-1)
    key_degree = A.sum(-2)
    total = key_degree.sum(-1)
    if not total.isfinite().all():
        raise InputError("A pattern holds NaN or infinity: pass attention after the softmax.")
    if A.amin() < 0:
        raise InputError("A pattern has negative weights: pass hook_pattern, not hook_attn_scores.")
    if (total == 0).any():
        raise InputError("A pattern is empty: all of its weights are zero. Leave it out.")
    M = transport_operator(A)
    second = second_pair(M, normalize((key_degree / total[:, None]).sqrt(), dim=-1))
    along = torch.cat(
        [second.left * inverse_root(query_degree), second.right * inverse_root(key_degree)], -1
    )
    # With σ₂ = 0 the vectors are noise, and the order of the tokens is as good as any.
    positions = torch.cat([torch.linspace(0, 1, n) for n in A.shape[1:]]).to(along)
    along = torch.where(second.sigma[:, None] < 1e-6, positions, along)
    landscape = prefix_landscape(A)
    least = pad(landscape, (0, 1), value=torch.inf).amin(-1)
    degrees = key_degree.double()
    return {
        "sigma2": second.sigma,
        "conductance": sweep(A, along.argsort(dim=-1, stable=True)).amin(-1),
        "landscape": landscape.nan_to_num(posinf=torch.nan),
        "prefix_conductance": least.nan_to_num(posinf=torch.nan),
        "asymmetry": _asymmetry(M, stretch),
        "kappa": degrees.amax(-1) / degrees.masked_fill(degrees == 0, torch.inf).amin(-1),
        "sink_mass": key_degree[:, 0] / total,
        "degenerate": second.degenerate,
    }


def _asymmetry(M: Float[Tensor, "batch query key"], stretch: bool) -> Float[Tensor, " batch"]:
    if M.shape[1] == M.shape[2]:
        return _norm(M - M.mT) / 2 / _norm(M)
    return stretched_asymmetry(M) if stretch else M.new_full((len(M),), torch.nan)


def _norm(x: Float[Tensor, "batch query key"]) -> Float[Tensor, " batch"]:
    """Frobenius, by rows first: one long float32 sum would lose digits."""
    return x.norm(dim=-1).double().norm(dim=-1)
