"""The paper's three sets of trials, all from the same needles."""

from dataclasses import replace

import numpy as np

from locos_tl.data.placement import Placement, Source, trials_from
from locos_tl.data.trials import Trials
from locos_tl.jobs.options import AskingOptions
from locos_tl.jobs.retrieval.presets import TrialGrid, TrialGrids
from locos_tl.model.checking.self_check import checked_view
from locos_tl.model.view.protocol import Model

_TEMPLATE_AND_REPLY = 228  # tokens that are left free in the model's context


def sets_on_grids(
    source: Source, model: Model, asked: Placement, grids: TrialGrids, options: AskingOptions
) -> dict[str, Trials]:
    """Whatever the user `asked` for replaces that part of both grids."""
    room = checked_view(model).n_ctx - _TEMPLATE_AND_REPLY
    if options.thinking:
        room -= options.thinking_budget
    ablation = _on_grid(asked, grids.ablation, room)
    shortened = [min(length, grids.calibration_tokens) for length in ablation.lengths or ()]
    n = min(grids.calibration_trials, asked.n or grids.calibration_trials)
    placements = {
        "fit": _on_grid(asked, grids.scoring, room),
        "held_out": ablation,
        "calibration": replace(ablation, lengths=shortened, n=n, stratified=False),
    }
    return {name: trials_from(source, model, placement) for name, placement in placements.items()}


def _on_grid(asked: Placement, grid: TrialGrid, room: int) -> Placement:
    longest = max(1, min(grid.longest, room))
    lengths = np.linspace(min(grid.shortest, longest), longest, grid.n_lengths).round()
    depths = np.linspace(0, 1, grid.n_depths).round(2)
    return replace(
        asked,
        lengths=asked.lengths or sorted(set(lengths.astype(int).tolist())),
        depths=asked.depths or depths.tolist(),
        n=grid.n if asked.n is None else asked.n,
        stratified=True,
    )
