"""The result of an ablation sweep: its table, intervals and figure."""

from collections.abc import Sequence

import pandas as pd
import torch
from plotly.graph_objects import Figure

from locos_tl.errors import counted, one_of
from locos_tl.io.display import Shown, Summary, with_interval
from locos_tl.maths.statistics import Groups, bootstrap_interval, numbered_groups, share_interval
from locos_tl.model.identity import ModelInfo
from locos_tl.plots import figures
from locos_tl.retrieval.causal.differences import in_words, paired_tests
from locos_tl.retrieval.data.judge import unanswered
from locos_tl.retrieval.data.trial import Trial, meta_of

METRICS = {
    "score": "ROUGE-L F1",
    "accuracy": "accuracy",
    "logprob": "log-probability of the answer",
}
_UNABLATED = ("none", "no_needle")


class CurveMeta(ModelInfo, total=False):
    k: list[int]
    site: str
    mode: str
    controls: list[str]
    reference: str  # the ranking that the layer_matched and bottom controls refer to
    metric: str  # the one that the data set is judged by
    seed: int
    max_new_tokens: int
    thinking_budget: int
    end_at: str
    positions: str  # of a sufficiency curve
    from_layer: int
    sink: int  # of a limited cache
    recent: int
    kv_groups: int
    notes: list[str]


def own_metric(trials: Sequence[Trial]) -> str:
    """Accuracy for a data set that is judged by it, and else the paper's ROUGE-L."""
    metrics = {meta_of(trial).get("metric") for trial in trials}
    return "score" if metrics & {None, "ROUGE-1 recall"} else "accuracy"


def rows_of(trials: pd.DataFrame, method: str) -> pd.DataFrame:
    return trials[trials["method"] == method]


def groups_of(rows: pd.DataFrame) -> Groups | None:
    """The rows are one condition's, a trial each."""
    return numbered_groups(rows["group"].tolist())


def resampling_note(rows: pd.DataFrame) -> list[str]:
    count = rows["group"].nunique()
    if count == len(rows):
        return []
    if count == 1:
        return ["All trials share a needle or a passage, so the intervals hold for that one alone."]
    return [f"Intervals resample {count} groups of trials that share a needle or a passage."]


def mean_and_interval(
    values: pd.Series, rows: pd.DataFrame, seed: int, limits: tuple[float, float] | None
) -> tuple[float, float, float]:
    """Of one value a trial. `limits` are the least and the most that a value can be."""
    per_trial = torch.tensor(values.to_numpy(), dtype=torch.float64)
    if limits is None:
        bounds = bootstrap_interval(per_trial, None, seed, groups_of(rows))
    else:
        bounds = share_interval(per_trial, seed, groups=groups_of(rows), limits=limits)
    mean = float(values.mean())
    low, high = bounds.tolist()
    return mean, min(low, mean), max(high, mean)  # rounding must not put the mean outside


class AblationCurve(Shown):
    """How well the model answers as more heads are ablated.

    Attributes:
        trials: A row for each method, k and trial: the heads ablated, the generation, the metrics
            and the verdict. It also holds the unablated model, as "none", and "no_needle".
        meta: The model and the settings, among them `site`, `mode`, and `reference`: the ranking
            that the layer_matched and bottom controls refer to.
    """

    axis = "k"
    _fate = "ablated"  # of the heads that the axis counts

    def __init__(self, trials: pd.DataFrame, meta: CurveMeta) -> None:
        self.trials = trials
        self.meta = meta

    @property
    def _label(self) -> str:
        return ablation_label(self.meta)

    @property
    def no_needle(self) -> dict[str, float] | None:
        """Each metric of the unablated model with the needle cut out: what guessing achieves."""
        rows = rows_of(self.trials, "no_needle")
        return rows[list(METRICS)].mean().to_dict() if len(rows) else None

    def to_frame(self) -> pd.DataFrame:
        """A row for each method and k, with 95% intervals from the same resamples of the trials.

        `score, low, high` is ROUGE-L F1, and `change` its paired difference from no ablation.
        `accuracy`, `logprob` and `change` each have a `_low` and a `_high`. `empty` and `cut_off`
        count the replies that gave no answer at all.
        """
        unablated = rows_of(self.trials, "none")["score"].to_numpy()
        swept = self.trials[~self.trials["method"].isin(_UNABLATED)]
        table = []
        for (method, k), rows in swept.groupby(["method", self.axis], sort=False):
            columns = {
                "score": (rows["score"], (0, 1)),
                "accuracy": (rows["accuracy"], (0, 1)),
                "logprob": (rows["logprob"], None),
                "change": (rows["score"] - unablated, (-1, 1) if any(rows["heads"]) else None),
            }
            row = {"method": method, self.axis: k}
            for name, (values, limits) in columns.items():
                estimate = mean_and_interval(values, rows, self.meta["seed"], limits)
                row |= dict(zip((name, *bound_names(name)), estimate, strict=True))
            row["site"] = self.meta["site"]
            row["mode"] = self.meta["mode"]
            row["empty"] = int((rows["verdict"] == "empty").sum())
            row["cut_off"] = int(rows["verdict"].isin(["cut off", "still thinking"]).sum())
            table.append(row)
        return pd.DataFrame(table)

    def test(self, a: str, b: str, *, metric: str | None = None) -> pd.DataFrame:
        """`k, difference, low, high, p`: method a less method b, paired over the trials.

        Trials that share a needle or a passage count as one. "none" is the unablated model. No p
        is corrected for the number of tests. The default metric is that of `plot`.
        """
        metric = metric or self.meta["metric"]
        one_of("metric", metric, METRICS)
        return paired_tests(
            self.trials, a, b, axis=self.axis, metric=metric, seed=self.meta["seed"]
        )

    def reading(self) -> list[str]:
        """Sentences on how the leading ranking differs from random heads and the other rankings."""
        meta = self.meta
        lead = meta["reference"]
        count = max(meta["k"])
        methods = self.trials["method"].unique()
        rankings = [x for x in methods if x not in (lead, *_UNABLATED, *meta["controls"])]
        draws = [name for name in meta["controls"] if name.startswith("random")]
        sentences = []
        for other in [*draws[:1], *rankings] if count else []:
            test = self.test(lead, other, metric="accuracy").iloc[-1]
            verdict = in_words(test, "accuracy", lead, other)
            sentences.append(f"With {counted(count, 'head')} {self._fate}, {verdict}")
        return sentences

    def plot(self, metric: str | None = None) -> Figure:
        """The curves with their bands, for "score" (ROUGE-L F1), "accuracy" or "logprob".

        The default is ROUGE-L, or accuracy for a data set that is judged by it.
        """
        metric = metric or self.meta["metric"]
        one_of("metric", metric, METRICS)
        guessing = self.no_needle
        return figures.curves(
            self.to_frame()[["method", self.axis, metric, *bound_names(metric)]],
            self._label.capitalize(),
            f"{counted(len(rows_of(self.trials, 'none')), 'trial')}. Bands: 95% intervals",
            f"heads {self._fate} ({self.axis})",
            METRICS[metric],
            controls=self.meta["controls"],
            levels={"no needle": guessing[metric]} if guessing else {},
        )

    def _summary(self) -> Summary:
        frame = self.to_frame()
        blocks = []
        for metric, name in (("score", "ROUGE-L"), ("accuracy", "accuracy")):
            estimates = frame[[metric, *bound_names(metric)]].itertuples(index=False)
            frame["cell"] = [with_interval(*estimate) for estimate in estimates]
            block = frame.pivot(index="method", columns=self.axis, values="cell")
            block = block.loc[frame["method"].unique()].rename(columns=f"{self.axis}={{}}".format)
            block = block.rename_axis(columns=None).reset_index()
            block.insert(0, "metric", [name] + [""] * (len(block) - 1))
            blocks.append(block)
        count = counted(len(rows_of(self.trials, "none")), "trial")
        title = f"ROUGE-L F1 and accuracy under {self._label}, {count} [95% interval]"
        return Summary(title, pd.concat(blocks), self._notes(frame))

    def _notes(self, frame: pd.DataFrame) -> list[str]:
        base = rows_of(self.trials, "none")
        levels = f"No ablation: ROUGE-L {base['score'].mean():.2f}, "
        levels += f"accuracy {base['accuracy'].mean():.2f}."
        if guessing := self.no_needle:
            levels += f" No needle: {guessing['score']:.2f} and {guessing['accuracy']:.2f}."
        notes = [" ".join([levels, *unanswered(base["verdict"].tolist())]), *self.reading()]
        ablated = frame[frame[self.axis] > 0]
        if ablated["empty"].any():
            notes.append(
                f"Under ablation, up to {ablated['empty'].max()} of a condition's replies were "
                "empty. They count as not correct."
            )
        if ablated["cut_off"].any():
            notes.append(
                f"Under ablation, up to {ablated['cut_off'].max()} of a condition's replies were "
                "cut off by max_new_tokens (--max-new-tokens). They count as not correct."
            )
        relative = [name for name in self.meta["controls"] if name in ("layer_matched", "bottom")]
        if relative:
            reference = self.meta["reference"]
            notes.append(f"Reference for {' and '.join(relative)}: the {reference} ranking.")
        return notes + resampling_note(base) + self.meta["notes"]


def bound_names(metric: str) -> tuple[str, str]:
    """The columns of a metric's interval."""
    return ("low", "high") if metric == "score" else (f"{metric}_low", f"{metric}_high")


def ablation_label(meta: CurveMeta) -> str:
    return f"{meta['mode']} ablation of the {meta['site']}"
