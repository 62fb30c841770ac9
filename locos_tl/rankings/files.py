"""Head files: our own format, and telling it from the others."""

import json
from pathlib import Path
from typing import Any

import torch

from locos_tl.errors import InputError, first_line
from locos_tl.io.files import PathLike, read_text, require_suffix, write_text
from locos_tl.io.json_text import looks_like_json, parse_json, require_version
from locos_tl.rankings import reading
from locos_tl.rankings.sample import Contents, Sample, TrialRecord, finite

_FORMAT = "locos_tl.head_scores"
_VERSION = 1


def save(contents: Contents, path: PathLike) -> None:
    require_suffix(path, "JSON", (".json",), "export() writes other formats")
    sample = contents.sample
    data = {
        "format": _FORMAT,
        "version": _VERSION,
        "method": contents.method,
        "meta": contents.meta,
        "weighting": sample.weighting if sample else "trials",
        "values": contents.values.tolist(),
        "trials": list(sample.records) if sample else [],
        "per_trial": sample.per_trial.tolist() if sample else None,
    }
    try:
        text = json.dumps(data, allow_nan=False)
    except (TypeError, ValueError) as error:
        raise InputError(f"Cannot save these scores as JSON: {first_line(error)}.") from error
    write_text(path, text + "\n")


def load(source: PathLike, encoding: str | None = None) -> Contents:
    path = Path(source).expanduser()
    if path.is_dir():
        path = path / reading.DUO_FILE
    text = read_text(path, encoding)
    if looks_like_json(text):
        data = parse_json(text, str(path))
        if isinstance(data, dict) and {"format", "per_trial"} & set(data):
            return _ours(data, path)
        return _imported(reading.from_json(data, path))
    if reading.is_duo(text):
        return _imported(reading.from_duo(text, path))
    return _imported(reading.from_table(text, path))


def _ours(data: dict[str, Any], path: Path) -> Contents:
    require_version(data, _FORMAT, _VERSION, str(path))
    try:
        values = finite(data["values"], "its values", "layer × head")
        sample = None
        if data["per_trial"] is not None:
            per_trial = finite(data["per_trial"], "its per-trial values", "trial × layer × head")
            sample = Sample(per_trial, data["trials"], data["weighting"])
            if not torch.allclose(sample.mean, values, atol=1e-6 * float(sample.mean.abs().max())):
                raise InputError("its values are not the mean of its per-trial values")
        return Contents(values, data["method"], {**(data["meta"] or {})}, sample)
    except (KeyError, TypeError, ValueError, RuntimeError) as error:
        cause = f"it lacks {error}" if isinstance(error, KeyError) else first_line(error)
        raise InputError(f"{path} is damaged ({cause}): restore it or score again.") from error


def _imported(found: reading.Found) -> Contents:
    count = found.n_trials
    if not count:
        return Contents(torch.tensor(found.means), found.method, found.meta, None)
    ids = found.ids if found.ids and len(found.ids) == count else map(str, range(count))
    steps = found.steps if found.steps and len(found.steps) == count else None
    records: list[TrialRecord] = [
        {"id": name, "verdict": "imported", "steps": n}
        for name, n in zip(ids, steps or [1] * count, strict=True)
    ]
    per_trial = torch.tensor(found.lists, dtype=torch.float32).permute(2, 0, 1)
    sample = Sample(per_trial, records, "steps" if steps else "trials")
    return Contents(sample.mean, found.method, found.meta, sample)
