"""Write head scores for other tools. Each writer returns what it had to change."""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor

from locos_tl.errors import InputError
from locos_tl.io.files import write_text
from locos_tl.scores.reading import DUO_FILE, duo_config

Grid = Float[Tensor, "layer head"]
PerTrial = Float[Tensor, "trial layer head"]


def _by_head(lists: Float[Tensor, "item layer head"]) -> dict[str, list[float]]:
    layers = lists.permute(1, 2, 0).tolist()
    return {f"{i}-{j}": values for i, layer in enumerate(layers) for j, values in enumerate(layer)}


def _clipped(values: Grid) -> tuple[Grid, list[str]]:
    if values.max() <= 0:
        raise InputError("No score is positive, so this format would hold only zeros: export CSV.")
    negative = int((values < 0).sum())
    note = f"Clipped {negative} negative score(s) of {values.numel()} to 0."
    return values.clamp(min=0), [note] * bool(negative)


def authors(
    path: Path,
    per_trial: PerTrial,
    weights: Float[Tensor, " trial"],
    ids: Sequence[str],
    bounds: Float[Tensor, "2 layer head"],
    meta: Mapping[str, Any],
) -> list[str]:
    steps = {"answer_steps": weights.long().tolist()} if weights.min() < weights.max() else {}
    data = {"meta": {**meta, **steps}, "scores": _by_head(per_trial), "trial_ids": list(ids)}
    data["confidence_intervals"] = _by_head(bounds) if bounds.isfinite().all() else {}
    write_text(path, json.dumps(data) + "\n")
    note = (
        "The authors' code ranks by the plain mean over trials, as reweight('trials') does; these "
        "scores pool answer steps, whose counts are kept in the file's meta."
    )
    return [note] * bool(steps)


def wu(path: Path, per_trial: PerTrial, weights: Float[Tensor, " trial"]) -> list[str]:
    scaled = per_trial * (weights / weights.mean())[:, None, None]
    write_text(path, json.dumps(_by_head(scaled)) + "\n")
    note = (
        "Weighted each trial's values by its answer steps, so that their plain mean is the score."
    )
    return [note] * bool(weights.min() < weights.max())


def headkv(path: Path, values: Grid, n_trials: int) -> list[str]:
    """One line, layer-major and complete: HeadKV reshapes by the order of the keys."""
    clipped, notes = _clipped(values)
    write_text(path, json.dumps(_by_head(clipped[None])) + "\n")
    return [f"Pooled {n_trials} trials into one value a head."] * (n_trials > 1) + notes


def duo(path: Path, groups: Grid, model: str | None, sink: int, recent: int) -> list[str]:
    table = path if path.suffix == ".tsv" else path / DUO_FILE
    config = table.with_name("config.json")
    if config.exists() and duo_config(config) is None:
        raise InputError(
            f"{config} is not DuoAttention's, and would be overwritten: choose another folder."
        )
    clipped, notes = _clipped(groups)
    if (top := float(clipped.max())) > 1:
        notes.append(f"Divided the scores by the largest, {top:.4g}, to fit [0, 1].")
    rows = (clipped / torch.tensor(max(top, 1))).tolist()
    write_text(table, "".join("\t".join(map(repr, row)) + "\n" for row in rows))
    settings = {"model_name": model, "sink_size": sink, "recent_size": recent}
    write_text(config, json.dumps(settings) + "\n")
    return notes
