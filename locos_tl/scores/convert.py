"""Between `HeadScores` and files: our own format, and the choice among the others."""

import json
from pathlib import Path
from typing import Any

import torch

from locos_tl.errors import InputError, first_line, one_of, whole_number
from locos_tl.io.files import (
    PathLike,
    parse_json,
    read_text,
    require_version,
    write_csv,
    write_text,
)
from locos_tl.io.tables import looks_like_json
from locos_tl.maths.statistics import bootstrap_interval
from locos_tl.scores import reading, writing
from locos_tl.scores.head_scores import HeadScores

_FORMAT, _VERSION = "locos_tl.head_scores", 1
EXPORTS = ("csv", "locos", "wu", "headkv", "duo")


def save(scores: HeadScores, path: PathLike) -> None:
    data = {
        "format": _FORMAT,
        "version": _VERSION,
        "method": scores.method,
        "meta": scores.meta,
        "weighting": scores.weighting,
        "values": scores.values.tolist(),
        "trials": list(scores._records),
        "per_trial": None if scores.per_trial is None else scores.per_trial.tolist(),
    }
    try:
        text = json.dumps(data, allow_nan=False)
    except (TypeError, ValueError) as error:
        raise InputError(f"Cannot save these scores as JSON: {first_line(error)}.") from error
    write_text(path, text + "\n")


def _ours(data: dict[str, Any], path: Path) -> HeadScores:
    require_version(data, _FORMAT, _VERSION, str(path))
    try:
        scores = HeadScores(data["values"], method=data["method"], meta=data["meta"])
        if data["per_trial"] is None:
            return scores
        full = HeadScores._from_trials(
            data["per_trial"], data["trials"], data["weighting"], scores.method, scores.meta
        )
        if not torch.allclose(
            full.values, scores.values, atol=1e-6 * float(full.values.abs().max())
        ):
            raise InputError("its values are not the mean of its per-trial values")
    except (KeyError, TypeError, ValueError, RuntimeError) as error:
        cause = f"it lacks {error}" if isinstance(error, KeyError) else first_line(error)
        raise InputError(f"{path} is damaged ({cause}): restore it or score again.") from error
    full.values = scores.values
    return full


def load(source: PathLike) -> HeadScores:
    path = Path(source).expanduser()
    path = path / reading.DUO_FILE if path.is_dir() else path
    text = read_text(path)
    if looks_like_json(text):
        data = parse_json(text, str(path))
        if isinstance(data, dict) and {"format", "per_trial"} & set(data):
            return _ours(data, path)
        found = reading.from_json(data, path)
    else:
        found = (reading.from_duo if reading.is_duo(text) else reading.from_table)(text, path)
    if not (count := found.n_trials):
        return HeadScores(torch.tensor(found.means), method=found.method, meta=found.meta)
    ids = found.ids if found.ids and len(found.ids) == count else map(str, range(count))
    steps = found.steps if found.steps and len(found.steps) == count else None
    records = [
        {"id": name, "verdict": "imported", "steps": n}
        for name, n in zip(ids, steps or [1] * count, strict=True)
    ]
    per_trial = torch.tensor(found.lists, dtype=torch.float32).permute(2, 0, 1)
    return HeadScores._from_trials(
        per_trial, records, "steps" if steps else "trials", found.method, found.meta
    )


def load_several(paths: list[Path]) -> dict[str, HeadScores]:
    """By method name, or by path where two files hold the same method."""
    loaded = [load(path) for path in paths]
    methods = [scores.method for scores in loaded]
    return {
        scores.method if methods.count(scores.method) == 1 else str(path): scores
        for path, scores in zip(paths, loaded, strict=True)
    }


def export(
    scores: HeadScores,
    target: PathLike,
    format: str,
    kv_heads: int | None,
    n_heads: int | None,
    sink: int | None,
    recent: int | None,
) -> list[str]:
    one_of("format", format, EXPORTS)
    path, meta, notes = Path(target).expanduser(), scores.meta, []
    if format == "csv":
        write_csv(path, scores.to_frame())
        return ["Kept each score and its interval, and no per-trial values."] * (
            scores.per_trial is not None
        )
    if format == "duo":
        groups = scores.by_kv_group(kv_heads).values
        if (size := scores.values.shape[1] // groups.shape[1]) > 1:
            notes.append(f"Pooled every {size} heads into their KV group, by the mean.")
        sink = whole_number("sink", meta.get("sink_size", 128) if sink is None else sink)
        recent = whole_number(
            "recent", meta.get("recent_size", 256) if recent is None else recent, 1
        )
        return notes + writing.duo(path, groups, meta.get("model"), sink, recent)
    notes += ["Gave every head its KV group's score."] * scores._grouped
    scores = scores.by_head(n_heads)
    per_trial, weights = scores._sample()
    if format == "headkv":
        return notes + writing.headkv(path, scores.values, len(per_trial))
    if format == "wu":
        return notes + writing.wu(path, per_trial, weights)
    ids = [record["id"] for record in scores._records if record["steps"]]
    method = "logit_contribution" if scores.method == "locos" else scores.method
    theirs = {"method": method, "model": meta.get("model"), "num_trials_passed": len(ids)}
    bounds = bootstrap_interval(per_trial, weights, scores._seed)
    return notes + writing.authors(path, per_trial, weights, ids, bounds, theirs)
