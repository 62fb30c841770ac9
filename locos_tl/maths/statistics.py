"""Uncertainty over trials, and rankings that do not depend on storage order.

Trials that share a needle or a passage are not independent. They form a *group*, numbered from 0,
and a group is drawn whole. Where no groups are given, every trial is its own.
"""

from collections.abc import Sequence

import numpy as np
import torch
from jaxtyping import Float, Int
from torch import Tensor

RESAMPLES = 2000
SPLITS = 50
SIGN_FLIPS = 9999
_TAILS = (0.025, 0.975)
_ROUNDING = 1e-12
_Z = 1.959964  # the normal quantile of a 95% interval

Groups = Int[Tensor, " trial"]


def seeded(seed: int) -> torch.Generator:
    """A generator of our own, so that the user's random state is left alone."""
    return torch.Generator().manual_seed(seed)


def resample_counts(n: int, seed: int) -> Float[Tensor, "resample item"]:
    """How often each of n items is drawn in each bootstrap resample."""
    draws = torch.randint(n, (RESAMPLES, n), generator=seeded(seed))
    return torch.zeros(RESAMPLES, n).scatter_add_(1, draws, torch.ones(RESAMPLES, n)).double()


def numbered_groups(names: Sequence[str]) -> Groups | None:
    """A number for each group, by sorted name, so the order of trials changes nothing.

    A single group leaves nothing to resample but its trials, each on its own.
    """
    numbers = {name: number for number, name in enumerate(sorted(set(names)))}
    if len(numbers) < 2:
        return None
    return torch.tensor([numbers[name] for name in names])


def count_groups(n_trials: int, groups: Groups | None) -> int:
    return n_trials if groups is None else int(groups.max()) + 1


def resampled_means(
    per_trial: Float[Tensor, "trial *shape"],
    seed: int,
    weights: Float[Tensor, " trial"] | None = None,
    groups: Groups | None = None,
) -> Float[Tensor, "resample *shape"]:
    """The weighted mean of each resample; NaN for fewer than two groups.

    Under one seed every column sees the same resamples of the trials, so comparisons are paired.
    """
    n_trials, *shape = per_trial.shape
    n_groups = count_groups(n_trials, groups)
    if n_groups < 2:
        return torch.full((RESAMPLES, *shape), torch.nan, dtype=torch.float64)
    shares = resample_counts(n_groups, seed)
    if groups is not None:
        shares = shares[:, groups]
    if weights is not None:
        shares = shares * weights.double()
    means = shares @ per_trial.reshape(n_trials, -1).double() / shares.sum(1, keepdim=True)
    return means.reshape(RESAMPLES, *shape)


def interval(samples: Float[Tensor, "resample *shape"]) -> Float[Tensor, "2 *shape"]:
    """The 95% percentile interval, over the resamples in which the statistic is defined."""
    flat = samples.reshape(len(samples), -1).double()
    by_statistic = flat.T.contiguous().numpy()
    is_defined = np.isfinite(by_statistic)
    bounds = np.full((2, len(by_statistic)), np.nan)
    always = is_defined.all(1)
    bounds[:, always] = np.quantile(np.sort(by_statistic[always]), _TAILS, axis=1)
    for index in np.flatnonzero(is_defined.any(1) & ~always):
        bounds[:, index] = np.quantile(by_statistic[index, is_defined[index]], _TAILS)
    return torch.from_numpy(bounds).reshape(2, *samples.shape[1:]).float()


def bootstrap_interval(
    per_trial: Float[Tensor, "trial *shape"],
    weights: Float[Tensor, " trial"] | None,
    seed: int,
    groups: Groups | None = None,
) -> Float[Tensor, "2 *shape"]:
    """The 95% interval of the weighted mean over trials."""
    return interval(resampled_means(per_trial, seed, weights, groups))


def unseen_share(n_groups: int) -> float:
    """How common an outcome can be and still not turn up in n groups: Wilson's bound for 0 of n."""
    return _Z**2 / (n_groups + _Z**2)


def allow_for_unseen(
    bounds: Float[Tensor, "2 *shape"],
    mean: Float[Tensor, "*shape"],
    n_groups: int,
    limits: tuple[float, float] = (0, 1),
) -> Float[Tensor, "2 *shape"]:
    """Widen the interval of a mean that lies within `limits`.

    A bootstrap draws only outcomes that were seen, so ten failures of ten would give [0, 0]. The
    interval must reach as far as an unseen share of the worst or the best outcome would move it.
    """
    share = unseen_share(n_groups)
    low = torch.minimum(bounds[0], mean + share * (limits[0] - mean))
    high = torch.maximum(bounds[1], mean + share * (limits[1] - mean))
    return torch.stack([low, high])


def share_interval(
    per_trial: Float[Tensor, "trial *shape"],
    seed: int,
    *,
    weights: Float[Tensor, " trial"] | None = None,
    groups: Groups | None = None,
    limits: tuple[float, float] = (0, 1),
) -> Float[Tensor, "2 *shape"]:
    """The 95% interval of a mean of bounded values, such as an accuracy."""
    counts = torch.ones(len(per_trial)) if weights is None else weights
    mean = torch.tensordot(counts.double(), per_trial.double(), dims=1) / counts.sum()
    bounds = bootstrap_interval(per_trial, weights, seed, groups)
    return allow_for_unseen(bounds, mean, count_groups(len(per_trial), groups), limits)


def paired_test(
    differences: Float[Tensor, " trial"], seed: int, groups: Groups | None = None
) -> tuple[float, float, float]:
    """The 95% interval of a mean difference, and the two-sided p that it is 0.

    If two methods are alike, each group's differences could as well have had the other sign. To
    flip some groups makes the mean no smaller exactly when their own mean is at most 0. So the
    means of random subsets of the groups give both p and the interval (Hartigan, 1969). With fewer
    than six groups no difference can be shown, and the interval has no end.
    """
    n_groups = count_groups(len(differences), groups)
    chosen = torch.randint(2, (SIGN_FLIPS, n_groups), generator=seeded(seed)).double()
    if groups is not None:
        chosen = chosen[:, groups]
    means = chosen @ differences.double() / chosen.sum(1)  # NaN for the empty subset
    from_below = means.masked_fill(means.isnan(), -torch.inf).sort().values
    from_above = means.masked_fill(means.isnan(), torch.inf).sort(descending=True).values
    as_extreme = min(int((from_below <= _ROUNDING).sum()), int((from_above >= -_ROUNDING).sum()))
    p = min(1.0, 2 * (as_extreme + 1) / (SIGN_FLIPS + 1))
    tail = (SIGN_FLIPS + 1) // 40 - 1
    return float(from_below[tail]), float(from_above[tail]), p


def spearman(a: Tensor, b: Tensor) -> float:
    """Rank correlation over all entries; NaN where either side is constant."""
    from scipy.stats import spearmanr

    if a.min() == a.max() or b.min() == b.max():
        return float("nan")
    return float(spearmanr(a.flatten(), b.flatten())[0])


def ranking(values: Float[Tensor, " item"], seed: int) -> Int[Tensor, " item"]:
    """Indices from the highest value down. A seeded draw breaks ties."""
    shuffle = torch.randperm(len(values), generator=seeded(seed))
    return shuffle[values[shuffle].argsort(descending=True, stable=True)]


def top_k_chances(values: Float[Tensor, " item"], k: int) -> Float[Tensor, " item"]:
    """Each item's chance of being in the top k, if a fair draw breaks ties."""
    last = values.topk(k).values[-1]
    above = values > last
    tied = values == last
    return above.double() + tied.double() * (k - int(above.sum())) / int(tied.sum())


def top_k_overlap(a: Float[Tensor, " item"], b: Float[Tensor, " item"], k: int) -> float:
    """The share of the top k that two rankings have in common, over all ways to break ties."""
    return float(top_k_chances(a, k) @ top_k_chances(b, k)) / k


def split_half_overlap(
    per_trial: Float[Tensor, "trial item"],
    weights: Float[Tensor, " trial"],
    k: int,
    seed: int,
    groups: Groups | None = None,
) -> float:
    """The share of the top k that two random halves of the groups agree on, over many splits."""
    n_groups = count_groups(len(per_trial), groups)
    if n_groups < 2:
        return float("nan")
    groups = torch.arange(n_groups) if groups is None else groups
    weighted = weights[:, None].double() * per_trial
    generator = seeded(seed)
    total = 0.0
    for _ in range(SPLITS):
        first_half = torch.randperm(n_groups, generator=generator).chunk(2)[0]
        chosen = torch.isin(groups, first_half)
        total += top_k_overlap(weighted[chosen].sum(0), weighted[~chosen].sum(0), k)
    return total / SPLITS


def relative_error(got: Tensor, want: Tensor) -> float:
    if got.shape != want.shape:
        return float("inf")
    difference = (got.to(want) - want).norm() / want.norm().clamp(min=1e-20)
    return float(difference.nan_to_num(nan=float("inf")))


def jensen_shannon(p: Float[Tensor, " outcome"], q: Float[Tensor, " outcome"]) -> Float[Tensor, ""]:
    """The Jensen-Shannon divergence in nats: from 0, to log 2 with no shared outcome."""
    entr = torch.special.entr
    return (entr((p + q) / 2) - (entr(p) + entr(q)) / 2).sum()
