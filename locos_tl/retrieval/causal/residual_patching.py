"""Residual patching: at which layer does the needle's content move to the answer's position?"""

import math
from collections.abc import Iterable
from typing import Any

import pandas as pd
from plotly.graph_objects import Figure

from locos_tl.circuits.gap import shares
from locos_tl.circuits.restoring import Restored, Restoring
from locos_tl.data.corruption import Corruption, pairs
from locos_tl.data.pair import Pair
from locos_tl.data.prompts import forcing_note
from locos_tl.data.trial import Trial
from locos_tl.data.trials import some_trials
from locos_tl.errors import checked_seed
from locos_tl.io.display import Result, Summary, with_origin
from locos_tl.model.checking.self_check import checked_view
from locos_tl.model.text.tokenizer import Tokenizer
from locos_tl.model.view.protocol import Model
from locos_tl.model.view.undo import borrows_model
from locos_tl.plots import figures
from locos_tl.rankings.sample import TrialRecord
from locos_tl.retrieval.causal.pairs import (
    corruption_records,
)
from locos_tl.retrieval.scoring.gathering import provenance
from locos_tl.runs.runner import Runner

_SITES = ("needle", "answer")
_ROWS_SHOWN = 10


class ResidualPatching(Result):
    """Where the needle's content is, layer by layer.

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
        """`site, layer, recovered, low, high`: the share of the mean gap that returns when the
        layer's input is restored at the needle or at the answer, with a 95% interval. That
        `gap` is in logits."""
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
        """Where the two lines cross, the content has moved from the needle to the answer."""
        return figures.curves(
            self.to_frame().drop(columns="gap"),
            "Residual patching",
            "Bands: 95% intervals over trials",
            "input of layer",
            "share recovered",
        )

    def reading(self) -> str:
        """Where the content moves, in a sentence."""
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
    runner = Runner(batch_size, chunk_size, progress, in_float32=True)
    seed = checked_seed(seed)
    trials = some_trials(trials)
    tokenizer = Tokenizer(checked_view(model))
    both = pairs(tokenizer, trials, corruption, seed)
    places = [[pair.named[site] for site in _SITES] for pair in both]
    restoring = Restoring("resid", True, Pair.before_the_cap)
    restored = restoring.run("residual_patching", tokenizer.view, runner, both, places)
    notes = restored.notes + forcing_note([pair.prompt for pair in both])
    records = corruption_records(tokenizer, trials, both, restored)
    return ResidualPatching(restored, records, provenance(tokenizer.view, trials, seed, notes))
