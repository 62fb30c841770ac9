"""Patching on trials: corrupt the needle, restore one clean activation, and see what returns."""

import math
from collections.abc import Iterable, Sequence
from typing import Any

import pandas as pd
from plotly.graph_objects import Figure

from locos_tl.circuits.patching import Restored, Restoring
from locos_tl.curves.builder import shares
from locos_tl.data.corruption import Corruption, pairs
from locos_tl.data.pair import Pair
from locos_tl.data.prompts import forcing_note
from locos_tl.data.trial import Trial
from locos_tl.data.trials import Trials, some_trials
from locos_tl.errors import one_of
from locos_tl.io.display import Result, Summary, with_origin
from locos_tl.model import Model
from locos_tl.model.view.undo import borrows_model
from locos_tl.plots import figures
from locos_tl.rankings.head_scores import HeadScores, from_sample
from locos_tl.rankings.ranking import Sample, TrialRecord
from locos_tl.runs.runner import Runner
from locos_tl.scoring.score_heads import unscored_records

POSITIONS = ("answer", "all")
_SITES = ("needle", "answer")
_ROWS_SHOWN = 10


@borrows_model
def patch_heads(
    model: Model,
    trials: Iterable[Trial],
    *,
    positions: str = "answer",
    exact: bool = True,
    corruption: Corruption = "fact",
    seed: int = 0,
    batch_size: int | None = None,
    chunk_size: int | None = None,
    progress: bool = True,
) -> HeadScores:
    """The logit difference that each head's clean output recovers in a corrupted run.

    Every trial counts, with its expected answer teacher-forced. `.trials` shows each corruption,
    and the `gap` between the clean and the corrupted run.

    Args:
        positions: Restore the head at the "answer" positions, or at "all".
        exact: If False, estimate all heads at once, as `patch` does.
        corruption: "fact" puts another fact of the same token length into a built-in needle, and
            sets the two answers against each other. Where there is none, and with "filler", prose
            overwrites the needle and the answer is set against the mean logit. Or give trials of
            your own that differ from `trials` in the needle alone.
    """
    one_of("positions", positions, POSITIONS)
    trials = some_trials(trials)
    runner = Runner(model, seed, batch_size, chunk_size, progress, in_float32=True)
    method = "patching" if exact else "attribution_patching"
    if positions == "all":
        method += "_all"

    both = pairs(runner.tokenizer, trials, corruption, runner.seed)
    restored, records = _restore(
        runner, method, Restoring("heads", exact), trials, both, [positions]
    )
    kinds = ", ".join(sorted({pair.kind for pair in both}))
    meta = runner.meta(trials) | {"positions": positions, "corruption": kinds}
    return from_sample(Sample(restored.effects[:, 0], records, "trials"), method, meta)


class ResidualPatching(Result):
    """The result of `patch_residual`: where the needle's content is, layer by layer.

    Attributes:
        trials: Each trial's corruption, and the `gap` that it opened.
    """

    def __init__(
        self, restored: Restored, records: list[TrialRecord], meta: dict[str, Any]
    ) -> None:
        self.trials = pd.DataFrame(records).drop(columns=["ties", "group", "generation"])
        self._restored = restored
        self._groups = [records[index]["group"] for index in restored.indices]
        self.meta = meta
        self._gap = float(self.trials["gap"].mean())

    def to_frame(self) -> pd.DataFrame:
        """A table of `site, layer, recovered, low, high`: the share of the mean gap that returns
        when the layer's input is restored at the needle or at the answer, with a 95% interval. That
        `gap` is in logits.
        """
        effects = self._restored.effects[..., 0]  # trial × site × layer
        table = shares(effects, self._restored.gaps, self._groups, self.meta["seed"])
        rows = [
            (site, layer, *table[:, i, layer].tolist())
            for i, site in enumerate(_SITES)
            for layer in range(table.shape[2])
        ]
        frame = pd.DataFrame(rows, columns=["site", "layer", "recovered", "low", "high"])
        return frame.assign(gap=self._gap)

    @with_origin
    def plot(self) -> Figure:
        """A line for each site. Where they cross, the content has moved to the answer."""
        return figures.curves(
            self.to_frame().drop(columns="gap"),
            "Residual patching",
            "Bands: 95% intervals over trials",
            "input of layer",
            "share recovered",
        )

    def reading(self) -> str:
        """A sentence on the layers in which the content moves."""
        table = self.to_frame().pivot(index="layer", columns="site", values="recovered")
        ahead = table.index[table["answer"] > table["needle"]]
        if not len(ahead):
            return "The needle recovers more than the answer position at every layer's input."
        return (
            "The answer position first recovers more than the needle at the input of layer "
            f"{ahead[0]}."
        )

    def _summary(self) -> Summary:
        table = self.to_frame().pivot(index="layer", columns="site", values="recovered")
        shown = table[list(_SITES)].rename_axis(columns=None).reset_index()
        every = math.ceil(len(shown) / _ROWS_SHOWN)
        title = "Share of the logit difference that a layer's input recovers (teacher-forced)"
        notes = list(dict.fromkeys([self.reading(), *self.meta["notes"]]))
        return Summary(title, shown[::every], notes)


@borrows_model
def patch_residual(
    model: Model,
    trials: Iterable[Trial],
    *,
    corruption: Corruption = "fact",
    seed: int = 0,
    batch_size: int | None = None,
    chunk_size: int | None = None,
    progress: bool = True,
) -> ResidualPatching:
    """Restore each layer's input at the needle, and at the answer. Options as in `patch_heads`."""
    trials = some_trials(trials)
    runner = Runner(model, seed, batch_size, chunk_size, progress, in_float32=True)
    both = pairs(runner.tokenizer, trials, corruption, runner.seed)
    restored, records = _restore(
        runner, "residual_patching", Restoring("resid"), trials, both, _SITES
    )
    return ResidualPatching(restored, records, runner.meta(trials))


def _restore(
    runner: Runner,
    name: str,
    restoring: Restoring,
    trials: Trials,
    pairs: list[Pair],
    positions: Sequence[str],
) -> tuple[Restored, list[TrialRecord]]:
    """The effects at each of the positions, and a record of each trial's corruption and gap."""
    tokenizer = runner.tokenizer
    places = [[pair.positions(position) for position in positions] for pair in pairs]
    restored = restoring._replace(readout=Pair.before_the_cap).run(name, runner, pairs, places)
    runner.notes += forcing_note([pair.prompt for pair in pairs])

    gaps = dict(zip(restored.indices, restored.gaps.tolist(), strict=True))
    records = unscored_records(trials, [pair.prompt for pair in pairs])
    for index, (record, pair) in enumerate(zip(records, pairs, strict=True)):
        needle = [pair.corrupted[position] for position in pair.named["needle"]]
        record["corrupted"] = tokenizer.decode(needle).strip()
        record["against"] = "the mean logit"
        if pair.rival is not None:
            record["against"] = tokenizer.decode([pair.rival])
        record["corruption"] = pair.kind
        record["gap"] = gaps.get(index)
        if index in gaps:
            record["verdict"] = "forced"
            record["steps"] = len(pair.steps)
    return restored, records
