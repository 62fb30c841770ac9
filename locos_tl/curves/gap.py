"""The gap between a task's clean and corrupted prompts, of which every effect is a share."""

from collections.abc import Sequence

import torch
from jaxtyping import Float
from torch import Tensor

from locos_tl.errors import NoGapError, excerpt, first_few
from locos_tl.maths.statistics import interval, numbered_groups, resampled_means
from locos_tl.model.text.prompt import Prompt

_COLUMNS = 512  # that are resampled at a time

PerPair = Float[Tensor, " pair"]


def require_a_gap(prompts: Sequence[Prompt], gaps: PerPair) -> list[str]:
    """Refuse a task whose gap is not positive. Gives a note on single pairs that have none."""
    without = [prompt.label for prompt, gap in zip(prompts, gaps, strict=True) if gap <= 0]
    if gaps.mean() <= 0:
        worst = prompts[int(gaps.argmin())]
        raise NoGapError(
            f"The gap is {float(gaps.mean()):.3g}, and must be positive: the metric is no higher "
            f"on the clean prompts than on the corrupted ones. Pair {worst.label} has "
            f"{float(gaps.min()):.3g}: {excerpt(worst.text)}. Check that the answer and the rival "
            "are the right way round, and that the model can do the task."
        )
    if not without:
        return []
    return [f"{len(without)} of {len(prompts)} pairs have no positive gap: {first_few(without)}."]


def shares(
    effects: Float[Tensor, "pair *shape"], gaps: PerPair, groups: Sequence[str], seed: int
) -> Float[Tensor, "3 *shape"]:
    """The mean effect over the mean gap, and the two ends of its 95% interval."""
    numbers = numbered_groups(groups)
    resampled_gaps = resampled_means(gaps, seed, None, numbers)[:, None]
    columns = effects.reshape(len(effects), -1)
    found = torch.zeros(3, columns.shape[1])
    found[0] = columns.mean(0) / gaps.mean()
    for some in torch.arange(columns.shape[1]).split(_COLUMNS):
        resampled = resampled_means(columns[:, some], seed, None, numbers)
        found[1:, some] = interval(resampled / resampled_gaps)
    return found.reshape(3, *effects.shape[1:])
