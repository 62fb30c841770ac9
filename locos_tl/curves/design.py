"""The parts of a curve: the axis that it varies, its metrics, and their means with intervals."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import pandas as pd
import torch

from locos_tl.data.trial import Trial, meta_of
from locos_tl.maths import statistics

Bounds = tuple[float, float] | None  # the least and the most that a value can be, if it has any


class Estimate(NamedTuple):
    mean: float
    low: float
    high: float


class Difference(NamedTuple):
    difference: float
    low: float
    high: float
    p: float


def groups_of(rows: pd.DataFrame) -> statistics.Groups | None:
    """The group of each row. The rows are those of one condition, one for each trial."""
    return statistics.numbered_groups(rows["group"].tolist())


def estimate(values: pd.Series, rows: pd.DataFrame, seed: int, limits: Bounds) -> Estimate:
    """The mean of one value for each trial, with its interval. Trials with none are left out."""
    known = values.notna().to_numpy()
    if not known.any():
        return Estimate(torch.nan, torch.nan, torch.nan)
    per_trial = torch.tensor(values.to_numpy(float)[known])
    groups = groups_of(rows[known])
    if limits is None:
        bounds = statistics.bootstrap_interval(per_trial, None, seed, groups)
    else:
        bounds = statistics.share_interval(per_trial, seed, groups=groups, limits=limits)
    mean = float(values.mean())
    low, high = bounds.tolist()
    return Estimate(mean, min(low, mean), max(high, mean))  # rounding must not put it outside


def is_one_run(first: pd.DataFrame, second: pd.DataFrame) -> bool:
    """Whether two conditions did the very same to every trial, as all do at k=0."""
    return first["run"].tolist() == second["run"].tolist()


def difference(
    first: pd.DataFrame, second: pd.DataFrame, metric: str, seed: int, limits: Bounds
) -> Difference:
    """The paired difference of two conditions, whose rows have the trials in one order."""
    if is_one_run(first, second):
        return Difference(0.0, 0.0, 0.0, 1.0)
    known = first[metric].notna().to_numpy()
    changes = torch.tensor((first[metric].to_numpy(float) - second[metric].to_numpy(float))[known])
    groups = groups_of(first[known])
    mean = changes.mean()
    low, high, p = statistics.paired_test(changes, seed, groups)
    if limits is not None:
        n_groups = statistics.count_groups(len(changes), groups)
        bounds = statistics.allow_for_unseen(torch.tensor([low, high]), mean, n_groups, (-1, 1))
        low, high = bounds.clamp(-1, 1).tolist()
    return Difference(float(mean), min(low, float(mean)), max(high, float(mean)), p)


def resampling_note(rows: pd.DataFrame) -> list[str]:
    count = rows["group"].nunique()
    if count == len(rows):
        return []
    if count == 1:
        return ["All trials share a needle or a passage, so the intervals hold for that one alone."]
    return [f"Intervals resample {count} groups of trials that share a needle or a passage."]


class Share(NamedTuple):
    """The columns of a metric that is a share: (`value` − `none`) / (`whole` − `none`)."""

    value: str = "score"
    none: str = "corrupted"
    whole: str | None = "clean"  # None if the whole is 0

    def by_pair(self, rows: pd.DataFrame) -> pd.Series:
        """A value for each pair, whose mean is the mean effect over the mean gap.

        They vary as that ratio does, to first order (the delta method), so that any interval or
        test of a mean serves for it too.
        """
        effects = rows[self.value] - rows[self.none]
        gaps = (rows[self.whole] if self.whole else 0) - rows[self.none]
        share = effects.mean() / gaps.mean()
        return share + (effects - share * gaps) / gaps.mean()


class CurveMetric(NamedTuple):
    name: str  # in a table or a sentence
    label: str  # on a figure's axis
    limits: Bounds = (0, 1)
    share: Share | None = None


METRICS = {
    "score": CurveMetric("ROUGE-L", "ROUGE-L F1"),
    "accuracy": CurveMetric("accuracy", "accuracy"),
    "logprob": CurveMetric("log-probability", "log-probability of the answer", None),
    "memory": CurveMetric("memory", "replies that follow memory"),
    "repeated": CurveMetric("repeated", "share of a reply that is repeated"),
    "pasted": CurveMetric("pasted", "share of a reply that is pasted"),
}
# Of a task, whose rows also have the metric of the `clean` and of the `corrupted` prompt.
TASK_METRICS = {
    "score": CurveMetric("metric", "the task's metric", None),
    "share": CurveMetric("share of the gap", "share of the gap that is left", None, Share()),
    "faithfulness": CurveMetric("faithfulness", "faithfulness", None, Share()),
    "kl_removed": CurveMetric(
        "KL removed", "share of the KL divergence removed", None, Share("kl", "corrupted_kl", None)
    ),
    "complement": CurveMetric(
        "the complement", "faithfulness of the other edges", None, Share("complement_score")
    ),
}


@dataclass(frozen=True)
class Axis:
    """What a curve varies.

    Attributes:
        column: Its column in the frames, and `label` its name in a figure.
        untouched: The point at which the model is left as it is, if no line "none" has that.
        drawn_as: The column that a figure shows in its place, if any.
    """

    column: str
    label: str
    untouched: float | None = None
    drawn_as: str | None = None


@dataclass(frozen=True)
class Design:
    """The layout of an experiment's curve: its axis and its metrics.

    Attributes:
        metrics: Keys of `METRICS`. The first leads the frame, and `printed` are in the table.
        means: Other columns of the trials, of which the frame has the plain mean.
        settings: Keys of `meta`, which the frame repeats in every row.
        rival: The line that the findings set the leading ranking against first.
        subject: How a sentence names a ranking's line, which goes in place of the braces.
        lines_by: Columns whose values give a method several lines, such as "k" in steering.
    """

    title: str
    axis: Axis
    metrics: tuple[str, ...]
    printed: tuple[str, ...]
    rival: str
    means: tuple[str, ...] = ()
    settings: tuple[str, ...] = ()
    of_a_task: bool = False
    subject: str = "{}"
    lines_by: tuple[str, ...] = ()

    @property
    def columns(self) -> tuple[str, ...]:
        """The columns that, with a method's name, say which point a row belongs to."""
        return *self.lines_by, self.axis.column

    def metric(self, key: str) -> CurveMetric:
        return (TASK_METRICS if self.of_a_task else METRICS)[key]


def own_metric(trials: Sequence[Trial]) -> str:
    """The metric that the data is judged by: accuracy, or else the paper's ROUGE-L."""
    metrics = {meta_of(trial).get("metric") for trial in trials}
    return "score" if metrics & {None, "ROUGE-1 recall"} else "accuracy"
