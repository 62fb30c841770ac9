"""The result of an ablation sweep: its table, intervals and figure."""

from collections.abc import Mapping
from typing import Any

import pandas as pd
import torch
from plotly.graph_objects import Figure

from locos_tl.errors import one_of
from locos_tl.io.display import Shown, Summary, with_interval
from locos_tl.maths.statistics import bootstrap_interval
from locos_tl.plots import figures

METRICS = {
    "score": "ROUGE-L F1",
    "accuracy": "accuracy",
    "logprob": "log-probability of the answer",
}


class AblationCurve(Shown):
    """How well the model answers as more heads are ablated.

    Attributes:
        trials: A row for each method, k and trial: the heads ablated, the generation, the metrics.
            It also holds the unablated model, as "none", and "no_needle".
        meta: The model and the settings, among them `site`, `mode`, and `reference`: the ranking
            that the layer_matched and bottom controls refer to.
    """

    def __init__(self, trials: pd.DataFrame, meta: Mapping[str, Any]) -> None:
        self.trials, self.meta = trials, dict(meta)

    def _rows(self, method: str) -> pd.DataFrame:
        return self.trials[self.trials["method"] == method]

    @property
    def no_needle(self) -> dict[str, float] | None:
        """Each metric of the unablated model with the needle cut out: what guessing achieves."""
        rows = self._rows("no_needle")
        return rows[list(METRICS)].mean().to_dict() if len(rows) else None

    def to_frame(self) -> pd.DataFrame:
        """A row for each method and k, with 95% intervals from the same resamples of the trials.

        `score, low, high` is ROUGE-L F1, and `change` its paired difference from no ablation.
        `accuracy`, `logprob` and `change` each have a `_low` and a `_high`.
        """
        base, rows = self._rows("none")["score"].to_numpy(), []
        swept = self.trials[~self.trials["method"].isin(["none", "no_needle"])]
        for (method, k), group in swept.groupby(["method", "k"], sort=False):
            table = group[list(METRICS)].assign(change=group["score"].to_numpy() - base)
            values = torch.tensor(table.to_numpy())
            lows, highs = bootstrap_interval(
                values, torch.ones(len(values)), self.meta["seed"]
            ).tolist()
            row = {"method": method, "k": k}
            for name, low, high in zip(table, lows, highs, strict=True):
                prefix = "" if name == "score" else f"{name}_"
                mean = table[name].mean()
                # The interval is in float32: rounding must not put the mean outside it.
                row |= {
                    name: mean,
                    f"{prefix}low": min(low, mean),
                    f"{prefix}high": max(high, mean),
                }
            rows.append(row | {"site": self.meta["site"], "mode": self.meta["mode"]})
        return pd.DataFrame(rows)

    @property
    def _label(self) -> str:
        return f"{self.meta['mode']} ablation of the {self.meta['site']}"

    def _of(self, metric: str) -> pd.DataFrame:
        """`method, k, value, low, high` for one metric."""
        prefix = "" if metric == "score" else f"{metric}_"
        frame = self.to_frame()[["method", "k", metric, f"{prefix}low", f"{prefix}high"]]
        return frame.set_axis(["method", "k", "value", "low", "high"], axis=1)

    def plot(self, metric: str | None = None) -> Figure:
        """The curves with their bands, for "score" (ROUGE-L F1), "accuracy" or "logprob".

        The default is ROUGE-L, or accuracy for a data set that is judged by it.
        """
        metric, guessing = metric or self.meta["metric"], self.no_needle
        one_of("metric", metric, METRICS)
        return figures.curves(
            self._of(metric),
            self._label.capitalize(),
            f"{len(self._rows('none'))} trials. Bands: 95% intervals",
            "heads ablated (k)",
            METRICS[metric],
            controls=self.meta["controls"],
            levels={"no needle": guessing[metric]} if guessing else {},
        )

    def _summary(self) -> Summary:
        frame, base = self._of(self.meta["metric"]), self._rows("none")
        frame["cell"] = [with_interval(*row[2:]) for row in frame.itertuples(index=False)]
        table = frame.pivot(index="method", columns="k", values="cell").loc[
            frame["method"].unique()
        ]
        table = table.rename(columns="k={}".format).rename_axis(columns=None).reset_index()
        notes = [
            f"No ablation: ROUGE-L {base['score'].mean():.2f}, "
            f"accuracy {base['accuracy'].mean():.2f}."
        ]
        if guessing := self.no_needle:
            notes[0] += f" No needle: {guessing['score']:.2f} and {guessing['accuracy']:.2f}."
        if relative := [
            name for name in self.meta["controls"] if name in ("layer_matched", "bottom")
        ]:
            notes.append(
                f"Reference for {' and '.join(relative)}: the {self.meta['reference']} ranking."
            )
        title = (
            f"{METRICS[self.meta['metric']]} under {self._label}, {len(base)} trials [95% interval]"
        )
        return Summary(title, table, notes + self.meta["notes"])
