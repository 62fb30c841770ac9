"""The result of `steering_curve`: its table, intervals and figure."""

from collections.abc import Mapping
from typing import Any

import pandas as pd
from plotly.graph_objects import Figure

from locos_tl.errors import counted, one_of
from locos_tl.io.display import Shown, Summary, with_interval
from locos_tl.plots import figures
from locos_tl.retrieval.causal.curve import mean_and_interval, resampling_note
from locos_tl.retrieval.causal.differences import in_words, paired_tests

METRICS = {
    "accuracy": "replies that follow the context",
    "memory": "replies that follow memory",
    "score": "ROUGE-L F1",
    "repeated": "share of a reply that is repeated",
    "pasted": "share of a reply that is pasted",
}


def _bound_names(metric: str) -> tuple[str, str]:
    return ("low", "high") if metric == "accuracy" else (f"{metric}_low", f"{metric}_high")


class SteeringCurve(Shown):
    """How replies change as they are steered harder.

    Attributes:
        trials: A row for each method, k, strength and trial, with its generation.
        meta: The model and the settings.
    """

    def __init__(self, trials: pd.DataFrame, meta: Mapping[str, Any]) -> None:
        self.trials = trials
        self.meta = dict(meta)

    def to_frame(self) -> pd.DataFrame:
        """A row for each method, k and strength. `accuracy, low, high`: the reply gives the
        context's answer. `memory`: it gives the remembered one instead, where trials name one.
        `score` is ROUGE-L F1. `repeated` is the share of its runs of four tokens that it has said
        before, and `pasted` the share of its tokens in runs of more than eight from the context.
        Each has a 95% interval. `tokens` is its mean length."""
        table = []
        for (method, k, strength), rows in self.trials.groupby(
            ["method", "k", "strength"], sort=False
        ):
            row = {"method": method, "k": k, "strength": strength}
            for metric in METRICS:
                known = rows[rows[metric].notna()]
                estimate = (float("nan"),) * 3
                if len(known):
                    estimate = mean_and_interval(known[metric], known, self.meta["seed"], (0, 1))
                row |= dict(zip((metric, *_bound_names(metric)), estimate, strict=True))
            table.append(row | {"tokens": rows["tokens"].mean()})
        return pd.DataFrame(table)

    def test(self, a: str, b: str, *, metric: str = "accuracy") -> pd.DataFrame:
        """`strength, difference, low, high, p`: method a less method b, paired over the trials.

        "none" is the plain reply, if 0 is among the strengths. With several k, a method is named as
        in the figure, such as "locos, k=5".
        """
        one_of("metric", metric, METRICS)
        trials = _by_line(self.trials).dropna(subset=metric)
        unsteered = trials[trials["strength"] == 0]
        plain = unsteered[unsteered["method"] == unsteered["method"].min()]
        trials = pd.concat([trials, plain.assign(method="none")])
        return paired_tests(trials, a, b, axis="strength", metric=metric, seed=self.meta["seed"])

    def reading(self) -> list[str]:
        """Sentences on whether the leading ranking's boost beats the plain reply."""
        if not (self.trials["strength"] == 0).any():
            return []
        lines = _by_line(self.trials)["method"]
        lead = lines[self.trials["method"] == self.meta["reference"]].iloc[-1]
        sentences = []
        for _, test in self.test(lead, "none").query("strength != 0").iterrows():
            verdict = in_words(test, "accuracy", lead, "no steering")
            sentences.append(f"At strength {test['strength']:g}, {verdict}")
        return sentences

    def plot(self, metric: str = "accuracy") -> Figure:
        """A curve for each method: of "accuracy", "memory", "score", "repeated" or "pasted"."""
        one_of("metric", metric, METRICS)
        frame = _by_line(self.to_frame())
        return figures.curves(
            frame[["method", "strength", metric, *_bound_names(metric)]],
            "Steering toward the context",
            f"{counted(len(self._one_condition), 'trial')}. Bands: 95% intervals",
            "strength",
            METRICS[metric],
            controls=[name for name in frame["method"] if name.split(",")[0] in ("random", "all")],
        )

    @property
    def _one_condition(self) -> pd.DataFrame:
        _, rows = next(iter(self.trials.groupby(["method", "k", "strength"])))
        return rows

    def _summary(self) -> Summary:
        frame = _by_line(self.to_frame())
        blocks = []
        for metric, name in (("accuracy", "context"), ("memory", "memory")):
            if frame[metric].notna().any():
                estimates = frame[[metric, *_bound_names(metric)]].itertuples(index=False)
                frame["cell"] = [with_interval(*estimate) for estimate in estimates]
                block = frame.pivot(index="method", columns="strength", values="cell")
                block = block.loc[frame["method"].unique()].rename(columns="strength {:g}".format)
                block = block.rename_axis(columns=None).reset_index()
                block.insert(0, "follows", [name] + [""] * (len(block) - 1))
                blocks.append(block)
        rows = self._one_condition
        title = f"Replies that follow the context, {counted(len(rows), 'trial')} [95% interval]"
        notes = [*self.reading(), *resampling_note(rows), *self.meta["notes"]]
        return Summary(title, pd.concat(blocks), notes)


def _by_line(frame: pd.DataFrame) -> pd.DataFrame:
    """A method that was run with several k is as many lines."""
    several = frame.groupby("method")["k"].transform("nunique") > 1
    named = frame["method"] + ", k=" + frame["k"].astype(str)
    return frame.assign(method=frame["method"].mask(several, named))
