"""The gap between a task's clean and corrupted prompts, of which every effect is a share."""

from collections.abc import Sequence
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor

from locos_tl.data.pair import Pair
from locos_tl.data.task import Task
from locos_tl.errors import NoGapError, excerpt, first_few
from locos_tl.io.versions import library_versions
from locos_tl.maths.statistics import interval, numbered_groups, resampled_means
from locos_tl.model.view.identity import describe
from locos_tl.model.view.model_view import ModelView

_COLUMNS = 512  # that are resampled at a time

PerPair = Float[Tensor, " pair"]


def require_a_gap(pairs: Sequence[Pair], gaps: PerPair) -> list[str]:
    """Refuse a task whose gap is not positive. Gives a note on single pairs that have none."""
    without = [pair.prompt.label for pair, gap in zip(pairs, gaps, strict=True) if gap <= 0]
    if gaps.mean() <= 0:
        worst = pairs[int(gaps.argmin())].prompt
        raise NoGapError(
            f"The gap is {float(gaps.mean()):.3g}, and must be positive: the metric is no higher "
            f"on the clean prompts than on the corrupted ones. Pair {worst.label} has "
            f"{float(gaps.min()):.3g}: {excerpt(worst.text)}. Check that the answer and the rival "
            "are the right way round, and that the model can do the task."
        )
    if not without:
        return []
    return [f"{len(without)} of {len(pairs)} pairs have no positive gap: {first_few(without)}."]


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


def about(view: ModelView, task: Task, seed: int, notes: list[str]) -> dict[str, Any]:
    """The `meta` of a result on a task."""
    made_by = {"seed": seed, "versions": library_versions()}
    return {**describe(view), "data": task.data_name, **made_by, "notes": notes + task.notes}
