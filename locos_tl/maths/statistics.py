"""Uncertainty over trials, and rankings that do not depend on storage order."""

import torch
from jaxtyping import Float, Int
from torch import Tensor

RESAMPLES = 2000
SPLITS = 50


def seeded(seed: int) -> torch.Generator:
    """A generator of our own, so that the user's random state is left alone."""
    return torch.Generator().manual_seed(seed)


def resample_counts(n: int, seed: int) -> Float[Tensor, "resample item"]:
    """How often each of n items is drawn in each bootstrap resample."""
    draws = torch.randint(n, (RESAMPLES, n), generator=seeded(seed))
    return torch.zeros(RESAMPLES, n).scatter_add_(1, draws, torch.ones(RESAMPLES, n)).double()


def resampled_means(
    per_trial: Float[Tensor, "trial *shape"], seed: int, weights: Tensor | None = None
) -> Float[Tensor, "resample *shape"]:
    """The weighted mean of each resample; NaN for fewer than two trials.

    Under one seed every column sees the same resamples of the trials, so comparisons are paired.
    """
    n, *shape = per_trial.shape
    shares = resample_counts(n, seed) * (1 if weights is None else weights.double())
    means = shares @ per_trial.reshape(n, -1).double() / shares.sum(1, keepdim=True)
    return means.reshape(RESAMPLES, *shape) * (1 if n > 1 else torch.nan)


def interval(samples: Float[Tensor, "resample *shape"]) -> Float[Tensor, "2 *shape"]:
    """The 95% percentile interval, over the resamples in which the statistic is defined."""
    flat = samples.reshape(len(samples), -1).double()
    flat = flat.masked_fill(flat.isinf(), torch.nan)
    tails = torch.tensor([0.025, 0.975], dtype=torch.float64)
    bounds = [part.nanquantile(tails, dim=0) for part in flat.split(4096, dim=1)]  # a size limit
    return torch.cat(bounds, dim=1).reshape(2, *samples.shape[1:]).float()


def bootstrap_interval(
    per_trial: Float[Tensor, "trial *shape"], weights: Tensor | None, seed: int
) -> Float[Tensor, "2 *shape"]:
    """The 95% interval of the weighted mean over trials."""
    return interval(resampled_means(per_trial, seed, weights))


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


def split_half_overlap(
    per_trial: Float[Tensor, "trial item"], weights: Float[Tensor, " trial"], k: int, seed: int
) -> float:
    """The share of the top k that two random halves of the trials agree on, over many splits.

    Each half breaks ties by its own draw, so tied values agree only by chance.
    """
    if len(per_trial) < 2:
        return float("nan")
    generator, shared = seeded(seed), 0
    for split in range(SPLITS):
        halves = torch.randperm(len(per_trial), generator=generator).chunk(2)
        first, second = (
            ranking(weights[half] @ per_trial[half], seed + 2 * split + side)[:k]
            for side, half in enumerate(halves)
        )
        shared += int(torch.isin(first, second).sum())
    return shared / (SPLITS * k)
