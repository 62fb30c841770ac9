"""Every analysis of one model, and its headline figures beside an untrained model's."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import pandas as pd

from locos_tl.model import Model
from locos_tl.sudoku.heads import HeadRoles, analyse_heads
from locos_tl.sudoku.naked_singles import Lens, Neurons, find_neurons, logit_lens
from locos_tl.sudoku.patching import UnitPatching, patch_units
from locos_tl.sudoku.probes import BoardProbes
from locos_tl.sudoku.solving import Accuracy, evaluate

Keeper = Callable[[str, Any], Any]  # is shown each result by name as it comes, and returns it


@dataclass(frozen=True)
class Analyses:
    accuracy: Accuracy
    probes: BoardProbes
    patching: UnitPatching
    heads: HeadRoles
    lens: Lens
    neurons: Neurons

    def headlines(self) -> pd.Series:
        probes = self.probes.to_frame().query("model == 'trained'")
        exact = probes.groupby("kind")["exact_match"].max()
        patching = self.patching.to_frame().query("patch == 'units'")
        heads = self.heads.to_frame()
        return pd.Series(
            {
                "Grids solved": self.accuracy.puzzles["solved"].mean(),
                "Unit probes: best exact match": exact["unit"],
                "Candidate probes: best exact match": exact["candidates"],
                "Cell probes: best exact match": exact["cell"],
                "Patching: largest fall in the logit": -patching["change"].min(),
                "Heads: greatest focus on a unit": heads["focus"].max(),
                "Heads: strongest write against a digit seen": -heads["same_digit"].min(),
                "Lens: right digit first before the last MLP": self.lens.to_frame()["first"].iloc[
                    -2
                ],
                "Neurons: best margin": float(self.neurons.margins.nan_to_num().max()),
                "Neurons: median d′ of each cell's best": self.neurons.best()["d_prime"].median(),
            }
        )


def analyse(
    probes: BoardProbes, puzzles: list[str], keep: Keeper, *, margin: float, n: int, seed: int
) -> Analyses:
    """Run every analysis on the model that the probes were fitted to."""
    model: Model = probes.model
    return Analyses(
        keep("accuracy", evaluate(model, puzzles)),
        keep("probes", probes),
        keep("patching", patch_units(model, probes, n=n, seed=seed)),
        keep("heads", analyse_heads(model, n=n, seed=seed)),
        keep("lens", logit_lens(model, n=n, seed=seed)),
        keep("neurons", find_neurons(model, margin=margin, n=n, seed=seed)),
    )
