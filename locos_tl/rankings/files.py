"""Head files: our own format, and telling it from the others."""

import json
from pathlib import Path
from typing import Any

import torch

from locos_tl.errors import InputError, first_line
from locos_tl.io.files import PathLike, read_text, require_suffix, write_text
from locos_tl.io.json_text import looks_like_json, parse_json, require_version
from locos_tl.rankings import reading
from locos_tl.rankings.ranking import Ranking
from locos_tl.rankings.sample import Sample, finite

_FORMAT = "locos_tl.head_scores"
_VERSION = 1


def save(scores: Ranking, path: PathLike) -> None:
    require_suffix(path, "JSON", (".json",), "export() writes other formats")
    sample = scores.sample
    data = {
        "format": _FORMAT,
        "version": _VERSION,
        "method": scores.method,
        "meta": scores.meta,
        "weighting": sample.weighting if sample else "trials",
        "values": scores.values.tolist(),
        "trials": list(sample.records) if sample else [],
        "per_trial": sample.per_trial.tolist() if sample else None,
    }
    try:
        text = json.dumps(data, allow_nan=False)
    except (TypeError, ValueError) as error:
        raise InputError(f"Cannot save these scores as JSON: {first_line(error)}.") from error
    write_text(path, text + "\n")


def load(source: PathLike, encoding: str | None = None) -> Ranking:
    path = Path(source).expanduser()
    if path.is_dir():
        path = path / reading.DUO_FILE
    text = read_text(path, encoding)
    if looks_like_json(text):
        data = parse_json(text, str(path))
        if isinstance(data, dict) and {"format", "per_trial"} & set(data):
            return _ours(data, path)
        return reading.from_json(data, path)
    if reading.is_duo(text):
        return reading.from_duo(text, path)
    return reading.from_table(text, path)


def _ours(data: dict[str, Any], path: Path) -> Ranking:
    require_version(data, _FORMAT, _VERSION, str(path))
    try:
        values = finite(data["values"], "its values", "layer × head")
        sample = None
        if data["per_trial"] is not None:
            per_trial = finite(data["per_trial"], "its per-trial values", "trial × layer × head")
            sample = Sample(per_trial, data["trials"], data["weighting"])
            if not torch.allclose(sample.mean, values, atol=1e-6 * float(sample.mean.abs().max())):
                raise InputError("its values are not the mean of its per-trial values")
        return Ranking(values, method=data["method"], meta=data["meta"], sample=sample)
    except (KeyError, TypeError, ValueError, RuntimeError) as error:
        cause = f"it lacks {error}" if isinstance(error, KeyError) else first_line(error)
        raise InputError(f"{path} is damaged ({cause}): restore it or score again.") from error
