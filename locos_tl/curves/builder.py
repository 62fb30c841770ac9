"""`CurveBuilder`: the one way from an experiment's conditions to a `Curve`.

An experiment says what is done to each trial at each *point* of the curve, such as which heads are
ablated at ("locos", 5), and how to measure a trial under such a *condition*. The builder runs
conditions that are alike only once, saves their results, and makes the table.
"""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from typing import Any, Protocol

import pandas as pd
import torch
from jaxtyping import Float
from torch import Tensor

from locos_tl.curves.curve import Curve
from locos_tl.curves.design import Design
from locos_tl.data.task import Task
from locos_tl.data.trials import Trials, group_names
from locos_tl.errors import NoGapError, excerpt, first_few
from locos_tl.io.files import digest
from locos_tl.maths.statistics import interval, numbered_groups, resampled_means
from locos_tl.model.running.batch import Batching
from locos_tl.model.text.prompt import Prompt
from locos_tl.runs.ledger import Cell
from locos_tl.runs.runner import Runner

_COLUMNS = 512  # that are resampled at a time

PerPair = Float[Tensor, " pair"]

Point = tuple[Any, ...]  # a method's name, and a value for each of the design's `columns`
Run = tuple[int, Any]  # a trial's index, and a hashable condition
Measured = dict[str, Any]  # by column of the table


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


class Experiment(Protocol):
    """A way to measure trials under conditions."""

    @property
    def prompts(self) -> Sequence[Prompt]:
        """One prompt for each trial or pair."""

    def inputs(self, index: int, condition: Any) -> Any:
        """Everything but the prompt that a result depends on. Equal runs are made once."""

    def measure(self, runs: list[Run], batching: Batching) -> Iterator[dict[Run, Measured]]:
        """The results of some runs, as they are ready."""


class CurveBuilder:
    """A curve's table, to which an experiment adds a row for each point and trial.

    Args:
        held_out: For each trial, whether the rankings were made without it.
    """

    def __init__(
        self, runner: Runner, design: Design, data: Trials | Task, held_out: Sequence[bool]
    ) -> None:
        self._runner = runner
        self._design = design
        self._data = data
        self._held_out = held_out
        self._groups = data.groups if isinstance(data, Task) else group_names(data)
        self._rows: list[tuple[int, Measured]] = []
        self._kept = set(range(len(data)))  # the trials that memory could hold in every experiment

    def add(
        self,
        name: str,
        experiment: Experiment,
        conditions: Mapping[Point, Sequence[Hashable]],
        labels: Callable[[Any], Measured] = lambda condition: {},
    ) -> None:
        """Measure every trial at every point.

        Args:
            name: What the progress bar and a run's folder call this work.
            conditions: For each point, each trial's condition.
            labels: More columns, which describe a condition.
        """
        results = self._results(name, experiment, conditions)
        self._kept &= set(results)
        for point, own in conditions.items():
            for index, by_point in results.items():
                row = dict(zip(("method", *self._design.columns), point, strict=True))
                row["id"] = experiment.prompts[index].label
                if not isinstance(self._data, Task):
                    row["answer"] = self._data[index].answers[0]
                row |= by_point[_name_of(point)] | labels(own[index])
                row["group"] = self._groups[index]
                row["held_out"] = self._held_out[index]
                row["run"] = digest(repr([name, experiment.inputs(index, own[index])]))
                self._rows.append((index, row))

        if isinstance(self._data, Task):
            firsts = [next(iter(by_point.values())) for by_point in results.values()]
            gaps = torch.tensor([first["clean"] - first["corrupted"] for first in firsts])
            self._runner.notes += require_a_gap([experiment.prompts[i] for i in results], gaps)

    def _results(
        self, name: str, experiment: Experiment, conditions: Mapping[Point, Sequence[Hashable]]
    ) -> dict[int, dict[str, Measured]]:
        by_name = {_name_of(point): own for point, own in conditions.items()}

        def run_of(cell: Cell) -> Run:
            index, point_name = cell
            return index, by_name[point_name][index]

        def inputs(cell: Cell) -> Any:
            return experiment.inputs(*run_of(cell))

        def compute(cells: list[Cell], batching: Batching) -> Iterator[dict[Cell, Measured]]:
            alike = defaultdict(list)
            for cell in cells:
                alike[cell[0], repr(inputs(cell))].append(cell)
            served = {run_of(same[0]): same for same in alike.values()}
            for results in experiment.measure(list(served), batching):
                yield {cell: result for run, result in results.items() for cell in served[run]}

        return self._runner.map_cells(name, experiment.prompts, list(by_name), compute, inputs)

    def curve(self, reference: str, controls: list[str], **settings: Any) -> Curve:
        """The curve. `reference` is its leading line, and `controls` are those of no ranking.

        A trial that memory could not hold once is left out everywhere, to keep the lines paired.
        """
        table = pd.DataFrame([row for index, row in self._rows if index in self._kept])
        meta = self._runner.meta(self._data) | {"reference": reference, "controls": controls}
        meta["metric"] = self._design.metrics[0]
        return Curve(table, meta | settings, self._design)


def _name_of(point: Point) -> str:
    return "/".join(f"{x:g}" if isinstance(x, float) else str(x) for x in point)


def by_trial(runs: Sequence[Run]) -> dict[int, list[Any]]:
    """The conditions of those runs, for each trial's index."""
    conditions = defaultdict(list)
    for index, condition in runs:
        conditions[index].append(condition)
    return conditions
