"""Uncertainty over trials, and rankings that do not depend on storage order."""

import torch
from jaxtyping import Float, Int
from torch import Tensor

RESAMPLES = 2000
SPLITS = 50


def seeded(seed: int) -> torch.Generator:
    """A generator of our own, so that the user's random state is left alone."""
    return torch.Generator().manual_seed(seed)


def bootstrap_interval(
    per_trial: Float[Tensor, "trial *shape"], weights: Float[Tensor, " trial"], seed: int
) -> Float[Tensor, "2 *shape"]:
    """The 95% percentile interval of the weighted mean; NaN for fewer than two trials.

    Every column sees the same resamples of the trials, so comparisons are paired.
    """
    n, *shape = per_trial.shape
    if n < 2:
        return torch.full((2, *shape), torch.nan)
    draws = torch.randint(n, (RESAMPLES, n), generator=seeded(seed))
    counts = torch.zeros(RESAMPLES, n).scatter_add_(1, draws, torch.ones(RESAMPLES, n))
    shares = counts.double() * weights.double()
    means = shares @ per_trial.reshape(n, -1).double() / shares.sum(1, keepdim=True)
    tails = torch.tensor([0.025, 0.975], dtype=torch.float64)
    bounds = [part.quantile(tails, dim=0) for part in means.split(4096, dim=1)]  # quantile's limit
    return torch.cat(bounds, dim=1).reshape(2, *shape).float()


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
