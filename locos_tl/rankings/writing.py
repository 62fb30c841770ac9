"""Write head scores for other tools. Each writer returns what it had to change."""

import json
from pathlib import Path

import torch
from jaxtyping import Float
from torch import Tensor

from locos_tl.errors import InputError, counted, whole_number
from locos_tl.io.files import write_text
from locos_tl.rankings.ranking import Ranking
from locos_tl.rankings.reading import DUO_FILE, duo_config

FORMATS = ("csv", "locos", "wu", "headkv", "duo")
_DUO_SINK = 128  # DuoAttention's own defaults
_DUO_RECENT = 256

Grid = Float[Tensor, "layer head"]


def _by_head(lists: Float[Tensor, "item layer head"]) -> dict[str, list[float]]:
    layers = lists.permute(1, 2, 0).tolist()
    return {f"{i}-{j}": values for i, layer in enumerate(layers) for j, values in enumerate(layer)}


def _clipped(values: Grid) -> tuple[Grid, list[str]]:
    if values.max() <= 0:
        raise InputError("No score is positive, so this format would hold only zeros: export CSV.")
    negative = int((values < 0).sum())
    if not negative:
        return values, []
    note = f"Clipped {counted(negative, 'negative score')} of {values.numel()} to 0."
    return values.clamp(min=0), [note]


def _per_trial(
    scores: Ranking,
) -> tuple[Float[Tensor, "trial layer head"], Float[Tensor, " trial"]]:
    """Scores with no trials count as one trial."""
    if scores.sample is None:
        return scores.values[None], torch.ones(1)
    return scores.sample.per_trial, scores.sample.weights


def authors(path: Path, scores: Ranking, bounds: Float[Tensor, "2 layer head"]) -> list[str]:
    per_trial, weights = _per_trial(scores)
    ids = [record["id"] for record in scores.sample.scored] if scores.sample else []
    meta: dict[str, object] = {
        "method": "logit_contribution" if scores.method == "locos" else scores.method,
        "model": scores.meta.get("model"),
        "num_trials_passed": len(ids),
    }
    if "hooks" in scores.meta:
        meta["hooks"] = scores.meta["hooks"]
    notes = []
    if weights.min() < weights.max():
        meta["answer_steps"] = weights.long().tolist()
        notes.append(
            "The authors' code ranks by the plain mean over trials, as reweight('trials') does; "
            "these scores pool answer steps, whose counts are kept in the file's meta."
        )
    data = {
        "meta": meta,
        "scores": _by_head(per_trial),
        "trial_ids": ids,
        "confidence_intervals": _by_head(bounds) if bounds.isfinite().all() else {},
    }
    write_text(path, json.dumps(data) + "\n")
    return notes


def wu(path: Path, scores: Ranking) -> list[str]:
    per_trial, weights = _per_trial(scores)
    scaled = per_trial * (weights / weights.mean())[:, None, None]
    write_text(path, json.dumps(_by_head(scaled)) + "\n")
    if weights.min() == weights.max():
        return []
    return [
        "Weighted each trial's values by its answer steps, so that their plain mean is the score."
    ]


def headkv(path: Path, scores: Ranking) -> list[str]:
    """One line, layer-major and complete: HeadKV reshapes by the order of the keys."""
    clipped, notes = _clipped(scores.values)
    write_text(path, json.dumps(_by_head(clipped[None])) + "\n")
    n_trials = len(_per_trial(scores)[0])
    if n_trials > 1:
        notes.insert(0, f"Pooled {n_trials} trials into one value a head.")
    return notes


def _as_gates(values: Grid) -> tuple[Grid, list[str]]:
    """From 0 to 1, in the same order: DuoAttention keeps the groups above a quantile."""
    if values.min() < 0:
        _, ranks = values.unique(return_inverse=True)
        note = "Wrote ranks from 0 to 1, as the format has no negative scores."
        return ranks / ranks.max().clamp(min=1), [note]
    if values.max() > 1:
        note = f"Divided the scores by the largest, {values.max():.4g}, to fit [0, 1]."
        return values / values.max(), [note]
    return values, []


def duo(path: Path, groups: Ranking, sink: int | None, recent: int | None) -> list[str]:
    meta = groups.meta
    sink = meta.get("sink_size", _DUO_SINK) if sink is None else sink
    recent = meta.get("recent_size", _DUO_RECENT) if recent is None else recent
    settings = {
        "model_name": meta.get("model"),
        "sink_size": whole_number("sink", sink),
        "recent_size": whole_number("recent", recent, 1),
    }
    table = path if path.suffix == ".tsv" else path / DUO_FILE
    config = table.with_name("config.json")
    if config.exists() and duo_config(config) is None:
        raise InputError(
            f"{config} is not DuoAttention's, and would be overwritten: choose another folder."
        )
    gates, notes = _as_gates(groups.values)
    rows = gates.tolist()
    write_text(table, "".join("\t".join(map(repr, row)) + "\n" for row in rows))
    write_text(config, json.dumps(settings) + "\n")
    return notes
