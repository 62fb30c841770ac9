"""`Curve`: how replies change along an axis, such as the number of heads that are ablated."""

import math
from collections.abc import Iterator
from typing import Any

import pandas as pd
from plotly.graph_objects import Figure

from locos_tl.curves.design import (
    Design,
    Difference,
    difference,
    estimate,
    is_one_run,
    resampling_note,
)
from locos_tl.data.trial import unanswered
from locos_tl.data.trials import leak_note
from locos_tl.errors import one_of
from locos_tl.io.display import Result, Summary, origin_of, with_interval, with_origin
from locos_tl.plots import figures

# Lines with one condition, which serves at every point.
_LEVELS = ("none", "no_needle", "wrong_question")


def rows_of(trials: pd.DataFrame, method: str) -> pd.DataFrame:
    return trials[trials["method"] == method]


class Curve(Result):
    """The result of a sweep: a line for each method along an axis, such as k, in several metrics.

    Attributes:
        trials: A row for each method, point and trial, with its `generation`, its metrics and its
            `verdict`. `held_out` says that the rankings do not rest on that trial, and rows with
            the same `id` and `run` are one run of the model.
        meta: The model and the settings. `reference` is the leading ranking, `controls` are the
            lines that are not rankings, and `metric` is the one that `plot` shows.
    """

    def __init__(self, trials: pd.DataFrame, meta: dict[str, Any], design: Design) -> None:
        self.trials = trials
        self.meta = meta
        self.design = design
        self._axis = design.axis.column
        self._keys = ["method", *design.columns]

    # Lines and conditions

    def _line_names(self, frame: pd.DataFrame) -> pd.Series:
        """Each row's line. Where k is not the axis, each k of a method is its own line."""
        if self._axis == "k" or "k" not in frame:
            return frame["method"]
        several = frame.groupby("method")["k"].transform("nunique") > 1
        return frame["method"].mask(several, frame["method"] + ", k=" + frame["k"].astype(str))

    @property
    def _lines(self) -> dict[str, pd.DataFrame]:
        lines = dict(list(self.trials.groupby(self._line_names(self.trials), sort=False)))
        for rows in lines.values():
            untouched = rows[rows[self._axis] == self.design.axis.untouched]
            if len(untouched):
                return {"none": untouched} | lines
        return lines

    @property
    def _one_condition(self) -> pd.DataFrame:
        return next(iter(self.trials.groupby(self._keys, sort=False)))[1]

    def _pairs(self, a: str, b: str) -> Iterator[tuple[Any, pd.DataFrame, pd.DataFrame]]:
        """Each point that both lines have, and their rows there."""
        lines = self._lines
        one_of("method", a, lines)
        one_of("method", b, lines)
        for point in sorted({*lines[a][self._axis], *lines[b][self._axis]}):
            first, second = (
                lines[x] if x in _LEVELS else lines[x][lines[x][self._axis] == point]
                for x in (a, b)
            )
            if len(first) and len(second):
                yield point, first, second

    def _checked_metric(self, metric: str | None) -> str:
        metric = metric or self.meta["metric"]
        one_of("metric", metric, self.design.metrics)
        return metric

    def _with_shares(self, rows: pd.DataFrame) -> pd.DataFrame:
        """One condition's rows, with a value for each pair of any metric that is a ratio."""
        shares = {name: self.design.metric(name).share for name in self.design.metrics}
        return rows.assign(**{name: x.by_pair(rows) for name, x in shares.items() if x})

    # Numbers

    @property
    def no_needle(self) -> dict[str, float] | None:
        """Each metric of the untouched model with the needle cut out: what guessing achieves."""
        return self._level("no_needle")

    @property
    def wrong_question(self) -> dict[str, float] | None:
        """Each metric of the untouched model when it is asked another trial's question."""
        return self._level("wrong_question")

    def _level(self, name: str) -> dict[str, float] | None:
        rows = rows_of(self.trials, name)
        return rows[list(self.design.metrics)].mean().to_dict() if len(rows) else None

    def to_frame(self) -> pd.DataFrame:
        """A table with a row for each method and point. Every metric has a 95% interval, as
        `<metric>_low` and `<metric>_high`; `low` and `high` are the first metric's.

        `change` is the first metric's paired difference from the untouched model. `empty` and
        `cut_off` count the replies that gave no answer at all, and `not_held_out` the trials that
        the rankings rest on.
        """
        untouched = self._lines.get("none")
        swept = self.trials[~self.trials["method"].isin(_LEVELS)]
        table = []
        for keys, rows in swept.groupby(self._keys, sort=False):
            row = dict(zip(self._keys, keys, strict=True))
            row |= self._estimates(rows, untouched)
            row |= {name: rows[name].mean() for name in self.design.means}
            row |= {name: self.meta[name] for name in self.design.settings}
            if "verdict" in rows:
                row["empty"] = int((rows["verdict"] == "empty").sum())
                row["cut_off"] = int(rows["verdict"].isin(["cut off", "still thinking"]).sum())
            row["not_held_out"] = int((~rows["held_out"]).sum())
            table.append(row)
        return pd.DataFrame(table)

    def _estimates(self, rows: pd.DataFrame, untouched: pd.DataFrame | None) -> dict[str, float]:
        lead = self.design.metrics[0]
        rows = self._with_shares(rows)
        columns = {x: (rows[x], self.design.metric(x).limits) for x in self.design.metrics}
        if untouched is not None:
            can_vary = self.design.metric(lead).limits and not is_one_run(rows, untouched)
            columns["change"] = (
                rows[lead] - self._with_shares(untouched)[lead].to_numpy(),
                (-1, 1) if can_vary else None,
            )
        found = {}
        for name, (values, limits) in columns.items():
            found[name], low, high = estimate(values, rows, self.meta["seed"], limits)
            if name == lead:
                found |= {"low": low, "high": high}
            found |= {f"{name}_low": low, f"{name}_high": high}
        return found

    def test(self, a: str, b: str, *, metric: str | None = None) -> pd.DataFrame:
        """A paired test of line a against line b at each point: `difference, low, high, p`.

        Trials that share a needle or a passage count as one. "none" is the untouched model. No p
        is corrected for the number of tests. The default metric is that of `plot`.
        """
        metric = self._checked_metric(metric)
        table = [
            (point, *self._difference(first, second, metric))
            for point, first, second in self._pairs(a, b)
            if self._with_shares(first)[metric].notna().any()
        ]
        return pd.DataFrame(table, columns=[self._axis, *Difference._fields])

    def _difference(self, a: pd.DataFrame, b: pd.DataFrame, metric: str) -> Difference:
        a, b = self._with_shares(a), self._with_shares(b)
        return difference(a, b, metric, self.meta["seed"], self.design.metric(metric).limits)

    # Words

    def reading(self) -> list[str]:
        """A sentence for each line that the leading ranking is set against, over the whole axis."""
        lines = self._lines
        ranked = [
            x for x in lines if x not in _LEVELS and x.split(",")[0] not in self.meta["controls"]
        ]
        lead = [x for x in ranked if x.split(", k=")[0] == self.meta["reference"]][-1]
        rivals = [name for name in lines if name.startswith(self.design.rival)][:1]
        others = [other for other in rivals + ranked if other != lead]
        metric = "accuracy" if "accuracy" in self.design.metrics else self.design.metrics[0]
        sentences = []
        for other in others:
            claims = self._claims(lead, other, metric)
            if "unclear" in claims and "logprob" in self.design.metrics:  # which needs fewer trials
                finer = self._claims(lead, other, "logprob")
                claims |= {f"{x} logprob": claim for x, claim in finer.items() if x != "unclear"}
            if claims:
                subject = self.design.subject.format(lead)
                sentences.append(f"With {subject}, {'; '.join(claims.values())}.")
        return sentences

    def _claims(self, a: str, b: str, metric: str) -> dict[str, str]:
        """Clauses that say where line a is "lower" than b, "higher", or "unclear"."""
        points: dict[str, list[str]] = {"lower": [], "higher": [], "unclear": []}
        for point, first, second in self._pairs(a, b):
            if not is_one_run(first, second):
                first, second = self._with_shares(first), self._with_shares(second)
                test = self._difference(first, second, metric)
                verdict = "lower" if test.high < 0 else "higher" if test.low > 0 else "unclear"
                both = f"{first[metric].mean():.2f} against {second[metric].mean():.2f}"
                gap = f"{test.difference:+.2f}"
                if math.isfinite(test.high - test.low):
                    gap += f" [{test.low:+.2f}, {test.high:+.2f}]"
                points[verdict].append(f"{self._axis}={point:g} ({both}, by {gap})")
        name = self.design.metric(metric).name
        other = self._untouched if b == "none" else b
        if self.design.subject != "{}":
            other = "as many random heads" if b.startswith("random") else f"those of {b}"
        claims = {
            "lower": f"{name} is lower than with {other}",
            "higher": f"{name} is higher than with {other}",
            "unclear": f"it is unclear whether {name} differs from that with {other}",
        }
        return {x: f"{claims[x]} at {', '.join(at)}" for x, at in points.items() if at}

    @property
    def _untouched(self) -> str:
        return "the model under your hooks alone" if "hooks" in self.meta else "the untouched model"

    def levels(self) -> list[str]:
        """A sentence on the untouched model, and on guessing."""
        untouched = self._lines.get("none")
        if untouched is None:
            return []
        untouched = self._with_shares(untouched)
        shown = [name for name in self.design.printed if untouched[name].notna().any()]
        parts = [f"{self.design.metric(name).name} {untouched[name].mean():.2f}" for name in shown]
        sentence = f"{self._untouched.capitalize()} has {' and '.join(parts)}."
        for name, level in self._controls().items():
            sentence += f" With {name}: {' and '.join(f'{level[x]:.2f}' for x in shown)}."
        return [" ".join([sentence, *unanswered(list(untouched.get("verdict", [])))])]

    def _controls(self) -> dict[str, dict[str, float]]:
        levels = {"no needle": self.no_needle, "a wrong question": self.wrong_question}
        return {name: level for name, level in levels.items() if level}

    def shortcut(self) -> list[str]:
        """A sentence, if a wrong question keeps half of the accuracy, and is not clearly worse."""
        wrong, right = (rows_of(self.trials, name) for name in ("wrong_question", "none"))
        if not len(wrong) or not 0 < right["accuracy"].mean() <= 2 * wrong["accuracy"].mean():
            return []
        if self._difference(wrong, right, "accuracy").high < 0:
            return []
        return [
            "This task has a shortcut: asked another trial's question, the model still gives the "
            f"answer in {wrong['accuracy'].mean():.2f} of the trials, against "
            f"{right['accuracy'].mean():.2f} with their own. So it does not test what is asked."
        ]

    # Showing it

    def _origin(self) -> str:
        leaks = int((~self._one_condition["held_out"]).sum())
        return origin_of(self.meta) + (f", {leaks} of them not held out" if leaks else "")

    @with_origin
    def plot(self, metric: str | None = None) -> Figure:
        """The lines with their bands. The default metric is the one that the data is judged by."""
        metric = self._checked_metric(metric)
        axis = self.design.axis
        frame = self.to_frame()
        frame["line"] = self._line_names(frame)
        figure = figures.curves(
            frame[
                ["line", axis.drawn_as or axis.column, metric, f"{metric}_low", f"{metric}_high"]
            ],
            self.design.title,
            "Bands: 95% intervals",
            axis.label,
            self.design.metric(metric).label,
            controls=frame.loc[frame["method"].isin(self.meta["controls"]), "line"].tolist(),
            levels={name: level[metric] for name, level in self._controls().items()},
        )
        return figure.update_xaxes(tickformat=".0%") if axis.drawn_as else figure

    def _summary(self) -> Summary:
        frame = self.to_frame()
        frame["method"] = self._line_names(frame)
        cells = {}
        for metric in self.design.printed:
            found = frame[[metric, f"{metric}_low", f"{metric}_high"]].itertuples(index=False)
            cells[self.design.metric(metric).name] = [
                with_interval(*estimate) for estimate in found
            ]
        if drawn := self.design.axis.drawn_as:
            cells[self.design.axis.label] = frame[drawn].map("{:.0%}".format).tolist()
        blocks = [self._block(frame.assign(cell=x), name) for name, x in cells.items() if any(x)]
        return Summary(f"{self.design.title} [95% interval]", pd.concat(blocks), self._notes(frame))

    def _block(self, frame: pd.DataFrame, name: str) -> pd.DataFrame:
        frame = frame[frame["cell"].astype(bool).groupby(frame["method"]).transform("any")]
        block = frame.pivot(index="method", columns=self._axis, values="cell")
        block = block.loc[frame["method"].unique()].rename(columns=f"{self._axis}={{:g}}".format)
        block = block.rename_axis(columns=None).reset_index()
        block.insert(0, "metric", [name] + [""] * (len(block) - 1))
        return block

    def _notes(self, frame: pd.DataFrame) -> list[str]:
        notes = [*self.shortcut(), *self.levels(), *self.reading()]
        causes = {
            "empty": "empty",
            "cut_off": "cut off by max_new_tokens (--max-new-tokens) or the model's context",
        }
        for column, cause in causes.items():
            if column in frame and (most := frame[column].max()):
                notes.append(
                    f"Up to {most} of a condition's replies were {cause}, and so not correct."
                )
        rows = self._one_condition
        if leaks := int((~rows["held_out"]).sum()):
            notes.append(leak_note(leaks, len(rows)))
        return notes + resampling_note(rows) + self.meta["notes"]
