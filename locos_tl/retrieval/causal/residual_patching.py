"""Residual patching: at which layer does the needle's content move to the answer's position?"""

import math
from collections.abc import Iterable
from typing import Any

import pandas as pd
import torch
from plotly.graph_objects import Figure

from locos_tl.circuits.gap import shares
from locos_tl.data.corruption import Corruption, pairs
from locos_tl.data.pair import Pair
from locos_tl.data.trial import Trial
from locos_tl.data.trials import some_trials
from locos_tl.errors import checked_seed
from locos_tl.io.display import Result, Summary, with_origin
from locos_tl.model.checking.self_check import checked_view
from locos_tl.model.text.tokenizer import Tokenizer
from locos_tl.model.view.protocol import Model
from locos_tl.model.view.undo import borrows_model
from locos_tl.plots import figures
from locos_tl.retrieval.causal.pairs import NOTHING_TO_RECOVER, Measured, Measurement, measure_pairs
from locos_tl.retrieval.scoring.gathering import provenance
from locos_tl.runs.runner import Runner

_SITES = ("needle", "answer")
_ROWS_SHOWN = 10


class ResidualPatching(Result):
    """Where the needle's content is, layer by layer.

    Attributes:
        trials: Each trial's corruption, and the `gap` that it opened.
    """

    def __init__(self, measured: Measured, meta: dict[str, Any]) -> None:
        self.trials = pd.DataFrame(measured.records).drop(columns=["ties", "group", "generation"])
        self._measured = measured
        self.meta = meta
        self._gap = float(self.trials["gap"].mean())

    def to_frame(self) -> pd.DataFrame:
        """`site, layer, recovered, low, high`: the share of the mean gap that returns when the
        layer's input is restored at the needle or at the answer, with a 95% interval. That
        `gap` is in logits: unless it is positive, there is nothing to recover."""
        effects = self._measured.per_trial  # trial × site × layer
        records = [record for record in self._measured.records if record["steps"]]
        gaps = torch.tensor([record["gap"] for record in records])
        table = shares(effects, gaps, [record["group"] for record in records], self.meta["seed"])
        rows = [
            (site, layer, *table[:, i, layer].tolist())
            for i, site in enumerate(_SITES)
            for layer in range(table.shape[2])
        ]
        frame = pd.DataFrame(rows, columns=["site", "layer", "recovered", "low", "high"])
        return frame.assign(gap=self._gap)

    @with_origin
    def plot(self) -> Figure:
        """Where the two lines cross, the content has moved from the needle to the answer."""
        return figures.curves(
            self.to_frame().drop(columns="gap"),
            "Residual patching",
            "Bands: 95% intervals over trials" if self._gap > 0 else "There is nothing to recover",
            "input of layer",
            "share recovered",
        )

    def reading(self) -> str:
        """Where the content moves, in a sentence."""
        if self._gap <= 0:
            return NOTHING_TO_RECOVER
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
        if self._gap <= 0:
            return Summary("Residual patching: nothing to recover", shown[:0], notes)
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
    runner = Runner(batch_size, chunk_size, progress)
    seed = checked_seed(seed)
    trials = some_trials(trials)
    tokenizer = Tokenizer(checked_view(model))
    measurement = Measurement("residual_patching", "resid", True, _places, lambda effects: effects)
    both = pairs(tokenizer, trials, corruption, seed)
    measured = measure_pairs(tokenizer, trials, both, measurement, runner)
    return ResidualPatching(measured, provenance(tokenizer.view, trials, seed, measured.notes))


def _places(pair: Pair) -> list[list[int]]:
    return [pair.named[site] for site in _SITES]
