"""What a curve is of: the axis that it varies, and the metrics that it measures."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from locos_tl.curves import estimates
from locos_tl.data.trial import Trial, meta_of


class CurveMetric(NamedTuple):
    name: str  # in a table or a sentence
    label: str  # on a figure's axis
    limits: estimates.Bounds = (0, 1)
    of_the_gap: bool = False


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
    "share": CurveMetric(
        "share of the gap", "share of the gap that is left", None, of_the_gap=True
    ),
    "faithfulness": CurveMetric("faithfulness", "faithfulness", None, of_the_gap=True),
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
    """What an experiment's curve is of.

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
    """Accuracy for a data set that is judged by it, and else the paper's ROUGE-L."""
    metrics = {meta_of(trial).get("metric") for trial in trials}
    return "score" if metrics & {None, "ROUGE-1 recall"} else "accuracy"
