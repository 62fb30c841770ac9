"""Detecting hallucination from features: AUROC on held-out questions, raw and length-controlled.

Weights stand for bootstrap resamples.
"""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
import torch
from jaxtyping import Bool, Float, Int
from plotly.graph_objects import Figure
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from torch import Tensor
from torch.nn.functional import pad

from locos_tl.errors import InputError, counted, first_line, warn, whole_number
from locos_tl.io.display import Result, Summary, with_interval, with_origin
from locos_tl.maths.statistics import allow_for_unseen, interval, resample_counts
from locos_tl.plots import figures
from locos_tl.transport.examples import FOLDS

Column = Float[Tensor, " item"]
Weights = Float[Tensor, "resample item"]

Features = Float[Tensor, "item feature"]
FITTED = ("transport, fitted", "LapEigvals", "EigenTrack-style")  # the rest use one column each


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


def folds(
    questions: Sequence[Any], labels: Bool[Tensor, " item"], seed: int
) -> list[Bool[Tensor, " item"]]:
    """Held-out sets. Questions are dealt out by class, so every training set has both."""
    shares = pd.Series(labels.tolist()).groupby(list(questions), sort=False).mean()
    order = shares.sample(frac=1, random_state=seed).sort_values(kind="stable").index
    fold_of = {question: place % FOLDS for place, question in enumerate(order)}
    dealt = torch.tensor([fold_of[question] for question in questions])
    return [dealt == fold for fold in dealt.unique()]


def _polarity(signs: Tensor) -> str:
    """How hallucinations score, if the folds agree on it."""
    if len(signs.unique()) > 1:
        return "mixed"
    return {1: "higher", -1: "lower", 0: "none"}[int(signs[0])]


class Detection(Result):
    """The result of `evaluate`: every method's AUROC, raw and with length controlled.

    Attributes:
        examples: A row a response: `question, hallucinated, length` in tokens, and each method's
            score (for a fitted one, from the folds that did not see it).
        meta: The model and the settings.
    """

    def __init__(
        self, features: Mapping[str, Features], examples: pd.DataFrame, meta: Mapping[str, Any]
    ) -> None:
        self.examples = examples
        self.meta = dict(meta)
        self._labels = torch.tensor(examples["hallucinated"].tolist())
        self._lengths = torch.tensor(examples["length"].tolist()).double()
        self._folds = folds(examples["question"].tolist(), self._labels, meta["seed"])
        weights = resamples(examples["question"], meta["seed"])
        judged = [self._judge(name, x.double(), weights) for name, x in features.items()]
        self._frame = pd.DataFrame([row for row, _ in judged])
        resampled = torch.stack([values for _, values in judged])
        joint = joint_intervals(resampled, examples["question"].nunique())
        self._frame[["lc_joint_low", "lc_joint_high"]] = joint.numpy()

    def _auroc(self, controlled: bool, x: Tensor, signs: Tensor, weights: Tensor) -> Tensor:
        if controlled:
            return controlled_auroc(x, self._labels, self._lengths, weights, signs)
        return raw_auroc((x - x.median()) * signs, self._labels, weights)

    def _judge(self, name: str, x: Features, weights: Tensor) -> tuple[dict[str, Any], Tensor]:
        """A method's row, and its LC-AUROC followed by that of each resample."""
        row: dict[str, Any] = {"method": name}
        fitted = (self._fit(x), torch.ones(len(x))) if name in FITTED else None
        for prefix, controlled in (("", False), ("lc_", True)):
            scores, signs = fitted or self._choose(x, controlled)
            self.examples[name] = self.examples.get(name, scores.numpy())
            values = self._auroc(controlled, scores, signs, weights)
            low, high = auroc_interval(values, self.examples["question"].nunique())
            found = {
                "auroc": float(values[0]),
                "low": low,
                "high": high,
                "polarity": "fitted" if fitted else _polarity(signs),
            }
            row |= {prefix + key: value for key, value in found.items()}
        return row, values

    def _choose(self, x: Features, controlled: bool) -> tuple[Tensor, Tensor]:
        """For each fold, the column and the sign that do best on the other folds."""
        if x.shape[1] > 1:
            x = (x - x.mean(0)) / x.std(0).clamp(min=1e-12)
        scores = torch.zeros(len(x)).double()
        signs = torch.zeros_like(scores)
        training = (~torch.stack(self._folds)).double()
        unturned = torch.ones_like(scores)
        aurocs = [self._auroc(controlled, column, unturned, training) for column in x.T]
        edges = torch.stack(aurocs) - 0.5
        for held_out, edge in zip(self._folds, edges.nan_to_num().T, strict=True):
            best = edge.abs().argmax()
            scores[held_out] = x[held_out, best]
            signs[held_out] = edge[best].sign()
        return scores, signs

    def _fit(self, x: Features) -> Tensor:
        scores = np.zeros(len(x))
        for held_out in self._folds:
            regression = LogisticRegression(class_weight="balanced", max_iter=2000)
            classifier = make_pipeline(StandardScaler(), regression)
            classifier.fit(x[~held_out].numpy(), self._labels[~held_out].numpy())
            scores[held_out.numpy()] = classifier.decision_function(x[held_out].numpy())
        return torch.from_numpy(scores)

    def to_frame(self) -> pd.DataFrame:
        """A table with a row for each method: `auroc, low, high, polarity`, and the same with the
        prefix `lc_`.

        The polarity says whether hallucinations score "higher" or "lower" in the training folds,
        or that these disagree ("mixed"). The 95% intervals resample questions.
        `lc_joint_low` and `lc_joint_high` hold for all methods at once: quote them for a method
        that you picked because it did best.
        """
        return self._frame.copy()

    @property
    def pairs(self) -> dict[str, int]:
        """How many pairs of a right and a hallucinated response there are, in `all` and within a
        length bin (`controlled`); and for how many `questions` both lie in one bin."""
        questions = set()
        controlled = 0
        for members in length_bins(self._lengths):
            rows = self.examples.iloc[members.tolist()]
            right = rows.loc[~rows["hallucinated"], "question"]
            wrong = rows.loc[rows["hallucinated"], "question"]
            controlled += len(right) * len(wrong)
            questions |= set(right) & set(wrong)
        everything = int(self._labels.sum() * (~self._labels).sum())
        return {"all": everything, "controlled": controlled, "questions": len(questions)}

    @with_origin
    def plot(self) -> Figure:
        """Each method's AUROC before and after the length control."""
        rows = []
        for series, prefix in (("raw", ""), ("length-controlled", "lc_")):
            columns = ["method", f"{prefix}auroc", f"{prefix}low", f"{prefix}high"]
            rows += [(series, *row) for row in self._ranked()[columns].to_numpy().tolist()]
        subtitle = "Bars: 95% intervals over questions. The line is chance"
        return figures.dots(
            pd.DataFrame(rows), "Detecting hallucinations", subtitle, "AUROC", level=0.5
        )

    def reading(self) -> list[str]:
        """Sentences on which methods beat chance once length is controlled."""
        frame = self._ranked().set_index("method")
        sentences = []
        if "length alone" in frame.index:
            length = with_interval(*frame.loc["length alone", ["auroc", "low", "high"]])
            sentences.append(f"Length alone has an AUROC of {length}, where 0.5 is chance.")
        others = frame.drop("length alone", errors="ignore")
        better = others[others["lc_joint_low"] > 0.5]
        pairs = self.pairs
        controlled = (
            f"With length controlled, which leaves {pairs['controlled']:,} of {pairs['all']:,} "
            "pairs of a right and a hallucinated response,"
        )
        if not len(better):
            return [
                *sentences,
                f"{controlled} none of {len(others)} methods is clearly above chance.",
            ]
        verb = "is" if len(better) == 1 else "are"
        listed = [
            f"{name} {with_interval(x.lc_auroc, x.lc_joint_low, x.lc_joint_high)}"
            for name, x in better.iterrows()
        ]
        sentences.append(
            f"{controlled} {len(better)} of {len(others)} methods {verb} above chance: "
            f"{'; '.join(listed)}. These intervals allow for picking the best. For the other "
            "methods it is unclear, or they are below chance."
        )
        return sentences

    def _ranked(self) -> pd.DataFrame:
        return self._frame.sort_values("lc_auroc", ascending=False, kind="stable")

    def _summary(self) -> Summary:
        rows = [
            (
                r.method,
                with_interval(r.auroc, r.low, r.high),
                r.polarity,
                with_interval(r.lc_auroc, r.lc_low, r.lc_high),
                "" if pd.isna(r.lc_auroc) else f"[{r.lc_joint_low:.2f}, {r.lc_joint_high:.2f}]",
                r.lc_polarity,
            )
            for r in self._ranked().itertuples()
        ]
        pairs = self.pairs
        lengths = self.examples.groupby("hallucinated")["length"].mean()
        notes = [
            f"Right responses average {lengths[False]:.1f} tokens, and hallucinated ones "
            f"{lengths[True]:.1f}. The length control keeps {pairs['controlled']:,} of "
            f"{pairs['all']:,} pairs, and both responses of "
            f"{counted(pairs['questions'], 'question')} share a bin.",
            "polarity: how hallucinations score in the training folds. joint: an interval for the "
            "LC-AUROC that holds for all methods at once, and so allows for picking the best.",
        ]
        if not pairs["controlled"]:
            notes.append("No length bin holds both classes, so LC-AUROC is undefined.")
        title = f"Detecting hallucinations in {len(self.examples)} responses [95% interval]"
        columns = ["method", "AUROC", "polarity", "LC-AUROC", "joint", "LC polarity"]
        return Summary(title, pd.DataFrame(rows, columns=columns), notes + self.meta["notes"])
