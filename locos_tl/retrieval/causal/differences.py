"""Is the gap between two lines of a curve real? A paired test, and its result in words."""

from typing import Any

import pandas as pd
import torch

from locos_tl.errors import one_of
from locos_tl.maths import statistics

_UNBOUNDED = ("logprob",)  # every other metric lies from 0 to 1
_WITH_NO_AXIS = ("none", "no_needle")  # these have one condition, which serves at every point


def paired_tests(
    trials: pd.DataFrame, a: str, b: str, *, axis: str, metric: str, seed: int
) -> pd.DataFrame:
    """`trials` has a row for each method, point of the axis and trial, in one order of trials."""
    methods = list(trials["method"].unique())
    one_of("method", a, methods)
    one_of("method", b, methods)

    def rows_at(method: str, point: Any) -> pd.DataFrame:
        rows = trials[trials["method"] == method]
        return rows if method in _WITH_NO_AXIS else rows[rows[axis] == point]

    table = []
    for point in sorted(set(trials.loc[trials["method"].isin([a, b]), axis])):
        first = rows_at(a, point)
        second = rows_at(b, point)
        if len(first) and len(second):
            table.append((point, *_tested(first, second, metric, seed)))
    return pd.DataFrame(table, columns=[axis, "difference", "low", "high", "p"])


def _tested(
    first: pd.DataFrame, second: pd.DataFrame, metric: str, seed: int
) -> tuple[float, float, float, float]:
    differences = torch.tensor(first[metric].to_numpy(float) - second[metric].to_numpy(float))
    groups = statistics.numbered_groups(first["group"].tolist())
    mean = differences.mean()
    low, high, p = statistics.paired_test(differences, seed, groups)
    if metric not in _UNBOUNDED:
        n_groups = statistics.count_groups(len(differences), groups)
        bounds = statistics.allow_for_unseen(torch.tensor([low, high]), mean, n_groups, (-1, 1))
        low, high = bounds.clamp(-1, 1).tolist()
    return float(mean), min(low, float(mean)), max(high, float(mean)), p


def in_words(test: pd.Series, metric: str, a: str, b: str) -> str:
    """One row of `paired_tests`, as the end of a sentence."""
    numbers = f"{test['difference']:+.2f}; 95% interval {test['low']:+.2f} to {test['high']:+.2f}"
    if test["high"] < 0:
        return f"{metric} is lower with {a} than with {b} ({numbers})."
    if test["low"] > 0:
        return f"{metric} is higher with {a} than with {b} ({numbers})."
    return f"it is unclear whether {metric} differs between {a} and {b} ({numbers})."
