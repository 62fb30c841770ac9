"""AUROC, raw and length-controlled, with its intervals.

Weights stand for bootstrap resamples.
"""

from collections.abc import Iterator
from typing import Any

import numpy as np
import pandas as pd
import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor
from torch.nn.functional import pad

from locos_tl.errors import InputError, first_line, warn, whole_number
from locos_tl.maths.statistics import allow_for_unseen, interval, resample_counts

Column = Float[Tensor, " item"]
Weights = Float[Tensor, "resample item"]


def _wins(
    scores: Float[Tensor, "#resample item"], labels: Bool[Tensor, " item"], weights: Weights
) -> Float[Tensor, "2 resample"]:
    """The weight of the pairs in which the positive scores higher, ties as ½; and of all pairs."""
    ordered, order = scores.sort(-1)
    negative = weights.masked_fill(labels, 0)
    positive = weights.masked_fill(~labels, 0)
    below = pad(negative.gather(-1, order.expand_as(weights)).cumsum(-1), (1, 0))
    first_tie = torch.searchsorted(ordered, scores.contiguous()).expand_as(weights)
    after_ties = torch.searchsorted(ordered, scores.contiguous(), right=True).expand_as(weights)
    beaten = (below.gather(-1, first_tie) + below.gather(-1, after_ties)) / 2
    return torch.stack([(positive * beaten).sum(-1), positive.sum(-1) * negative.sum(-1)])


def raw_auroc(
    scores: Column, labels: Bool[Tensor, " item"], weights: Weights
) -> Float[Tensor, " resample"]:
    wins, pairs = _wins(scores[None], labels, weights)
    return wins / pairs


def length_bins(lengths: Column) -> Iterator[Int[Tensor, " member"]]:
    """Bins of length, up to and including each distinct decile, so equal lengths stay together."""
    edges = torch.from_numpy(
        np.unique(np.quantile(lengths.numpy(), np.arange(1, 10) / 10).round(9))
    )
    bins = torch.searchsorted(edges, lengths.contiguous())
    return ((bins == index).nonzero()[:, 0] for index in bins.unique())


def _residuals(scores: Column, lengths: Column, weights: Weights, rounding: float) -> Weights:
    """What a line through length leaves of the scores. What rounding can explain becomes a tie."""
    shares = weights / weights.sum(-1, keepdim=True).clamp(min=1e-300)

    def centred(column: Column) -> Weights:
        small = column - column[0]  # so that the mean loses no digits
        return small - (shares @ small)[:, None]

    x = centred(lengths)
    y = centred(scores)
    spread = (shares * x * x).sum(-1, keepdim=True)
    slope = (shares * x * y).sum(-1, keepdim=True) / spread.masked_fill(spread < 1e-18, torch.inf)
    left = (y - slope * x) / scores.abs().max().clamp(min=1e-300)
    nothing = left.masked_fill(weights == 0, 0).abs().amax(-1, keepdim=True) <= rounding
    return (left * 2**42).round().masked_fill(nothing, 0)


def controlled_auroc(
    scores: Column,
    labels: Bool[Tensor, " item"],
    lengths: Column,
    weights: Weights,
    signs: Column | None = None,
) -> Float[Tensor, " resample"]:
    """Each bin's AUROC of the residuals, weighted by its pairs. `signs` turn the residuals."""
    were_float32 = (scores == scores.float()).all() and not (scores == scores.round()).all()
    rounding = 3e-7 if were_float32 else 1e-12
    total = weights.new_zeros(2, len(weights))
    for members in length_bins(lengths):
        part = weights[:, members]
        left = _residuals(scores[members], lengths[members], part, rounding)
        if signs is not None:
            left = left * signs[members]
        total += _wins(left, labels[members], part)
    return total[0] / total[1]


def resamples(groups: Any, seed: int) -> Weights:
    """A row of ones, then bootstrap weights in which a group's items go together."""
    codes, names = pd.factorize(pd.Series(list(groups), dtype=object), use_na_sentinel=False)
    weights = resample_counts(len(names), seed)[:, codes]
    if len(names) < 2:
        weights = torch.full_like(weights, torch.nan)
    return torch.cat([torch.ones_like(weights[:1]), weights])


def auroc_interval(values: Float[Tensor, " resample"], n_groups: int) -> tuple[float, float]:
    """The AUROC's interval. Classes that do not overlap leave a bootstrap no width."""
    bounds = interval(values[1:])
    if values[0] in (0, 1):
        bounds = allow_for_unseen(bounds, values[0], n_groups)
    low, high = bounds.tolist()
    return low, high


def joint_intervals(
    values: Float[Tensor, "method resample"], n_groups: int
) -> Float[Tensor, "method 2"]:
    """Intervals that hold for all the methods at once, 95 times in 100, so the best may be picked.

    Each reaches as many of its own deviations as the farthest method does in 95% of resamples.
    None is narrower than the method's own interval.
    """
    own = torch.tensor([auroc_interval(method, n_groups) for method in values], dtype=torch.float64)
    errors = values[:, 1:] - values[:, :1]
    deviations = errors.square().nanmean(-1).sqrt()
    farthest = (errors.abs() / deviations[:, None]).nan_to_num(0).amax(0)
    reach = farthest.quantile(0.95) * deviations
    low = torch.minimum(values[:, 0] - reach, own[:, 0])
    high = torch.maximum(values[:, 0] + reach, own[:, 1])
    return torch.stack([low, high], dim=1).clamp(0, 1)


def _columns(**named: Any) -> tuple[Column, Bool[Tensor, " item"], Column]:
    columns = {}
    for name, values in named.items():
        try:
            listed = values.tolist() if hasattr(values, "tolist") else list(values)
            x = torch.tensor(listed, dtype=torch.float64)
        except (TypeError, ValueError) as error:
            raise InputError(f"{name} must be a list of numbers: {first_line(error)}.") from None
        if x.ndim != 1 or not len(x) or not x.isfinite().all():
            raise InputError(
                f"{name} must be a flat list of numbers, not empty and with no NaN or infinity."
            )
        columns[name] = x
    scores, labels, lengths = columns.values()
    if not len(scores) == len(labels) == len(lengths):
        raise InputError(
            f"Got {len(scores)} scores, {len(labels)} labels and {len(lengths)} lengths: give as "
            "many of each."
        )
    if set(labels.tolist()) != {0, 1}:
        raise InputError(
            "labels must hold both classes, as 0 and 1, and nothing else, but hold "
            f"{sorted(set(labels.tolist()))[:5]}."
        )
    if (lengths < 0).any():
        raise InputError("lengths cannot be negative.")
    return scores, labels.bool(), lengths


def _warn_if_undefined(value: Tensor) -> None:
    if value.isnan():
        warn(
            "No length bin holds both classes, so LC-AUROC is undefined (NaN): length alone "
            "separates them."
        )


def lc_auroc(scores: Any, labels: Any, lengths: Any) -> float:
    """The length-controlled AUROC of `scores` for the class labelled 1. It is never flipped.

    Within each decile of length, the scores are regressed on length and the residuals ranked.
    The result is NaN, with a warning, if no decile holds both classes.
    """
    columns = _columns(scores=scores, labels=labels, lengths=lengths)
    [value] = controlled_auroc(*columns, torch.ones_like(columns[0])[None])
    _warn_if_undefined(value)
    return float(value)


def lc_auroc_interval(
    scores: Any, labels: Any, lengths: Any, *, groups: Any = None, seed: int = 0
) -> tuple[float, float]:
    """A 95% bootstrap interval for `lc_auroc`, with the bins held fixed.

    Args:
        groups: Each response's question. A question's responses are resampled together.
    """
    columns = _columns(scores=scores, labels=labels, lengths=lengths)
    groups = range(len(columns[0])) if groups is None else groups
    groups = groups.tolist() if hasattr(groups, "tolist") else list(groups)
    if len(groups) != len(columns[0]):
        raise InputError(
            f"Got {len(groups)} groups for {len(columns[0])} scores: give one for each."
        )
    values = controlled_auroc(*columns, resamples(groups, whole_number("seed", seed)))
    _warn_if_undefined(values[0])
    return auroc_interval(values, len(set(groups)))
