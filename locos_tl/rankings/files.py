"""Head files: ours, CSV, and those of the LOCOS authors, Wu et al., HeadKV and DuoAttention.

Each writer for another tool returns notes on what it had to change.
"""

import json
import math
import re
from collections.abc import Iterable, Mapping, Sequence
from itertools import product
from pathlib import Path
from statistics import fmean
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor

from locos_tl.errors import InputError, counted, first_line, located, warn, whole_number
from locos_tl.heads import Head, as_head
from locos_tl.io.containers import table_rows
from locos_tl.io.files import (
    PathLike,
    looks_like_json,
    parse_json,
    read_text,
    require_suffix,
    require_version,
    write_text,
)
from locos_tl.io.rows import Expected
from locos_tl.rankings.ranking import KV_GROUP, Ranking, Sample, ScoresMeta, TrialRecord, finite

DUO_FILE = "full_attention_heads.tsv"
_NUMBER = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)(e[-+]?\d+)?", re.IGNORECASE | re.ASCII)
_ANY_MODEL = (2**31, 2**31)


Lists = list[list[list[float]]]  # by layer and head: each trial's value, or a single one

FORMATS = ("csv", "locos", "wu", "headkv", "duo")
_DUO_SINK = 128  # DuoAttention's own defaults
_DUO_RECENT = 256

Grid = Float[Tensor, "layer head"]

_FORMAT = "locos_tl.head_scores"
_VERSION = 1


def _ranking(
    lists: Lists,
    method: str,
    meta: ScoresMeta,
    ids: Sequence[str] = (),
    steps: Sequence[int] = (),
) -> Ranking:
    """The scores, with their trials if every head has a value for each of several or named ones."""
    [count, *other_counts] = {len(values) for layer in lists for values in layer}
    if other_counts or (count == 1 and not ids):
        means = [[fmean(values or [0]) for values in layer] for layer in lists]
        return Ranking(torch.tensor(means), method=method, meta=meta)
    names = ids if len(ids) == count else map(str, range(count))
    has_steps = len(steps) == count
    records: list[TrialRecord] = [
        {"id": name, "verdict": "imported", "steps": n}
        for name, n in zip(names, steps if has_steps else [1] * count, strict=True)
    ]
    per_trial = torch.tensor(lists, dtype=torch.float32).permute(2, 0, 1)
    sample = Sample(per_trial, records, "steps" if has_steps else "trials")
    return Ranking(sample.mean, method=method, meta=meta, sample=sample)


def from_json(data: Any, path: Path) -> Ranking:
    if not isinstance(data, dict) or not data:
        raise InputError(f'{path} is not a head file: expected an object such as {{"0-0": [0.1]}}.')
    if not isinstance(data.get("scores"), dict):
        lists = _grid(data.items(), path)
        return _ranking(lists, path.stem, _unscored_layers(lists, path))
    theirs = data["meta"] if isinstance(data.get("meta"), dict) else {}
    method = str(theirs.get("method") or path.stem).replace("logit_contribution", "locos")
    meta: ScoresMeta = {"source": theirs}
    if isinstance(theirs.get("model"), str):
        meta["model"] = theirs["model"]
    ids = [str(x) for x in data["trial_ids"]] if isinstance(data.get("trial_ids"), list) else []
    steps: Any = theirs.get("answer_steps")
    usable = isinstance(steps, list) and all(type(x) is int and x > 0 for x in steps)
    lists = _grid(data["scores"].items(), path)
    return _ranking(
        lists, method, meta | _unscored_layers(lists, path), ids, steps if usable else []
    )


def _grid(entries: Iterable[tuple[Any, Any]], path: Path) -> Lists:
    """The heads' values in the order of their keys. Every head must be there once."""
    found: dict[Head, list[float]] = {}
    for key, value in entries:
        with located(path):
            head = as_head(key, _ANY_MODEL)
        values = value if isinstance(value, list) else [value]
        if not all(type(x) in (int, float) and abs(x) < 3e38 for x in values):
            raise InputError(f"{path}: {head} has {value!r:.40}, not finite numbers. Repair it.")
        if found.setdefault(head, values) is not values:
            raise InputError(f"{path} gives {head} twice: keep one ranking in a file.")
    if not found:
        raise InputError(f"{path} holds no scores.")
    layers, heads = (max(part) + 1 for part in zip(*found, strict=True))
    if len(found) < layers * heads:
        some = product(range(min(layers, len(found) + 1)), range(min(heads, len(found) + 1)))
        missing = next(Head(*pair) for pair in some if pair not in found)
        raise InputError(
            f"{path} has no score for {missing}: list every head, counted from 0. A few heads can "
            "be passed as a plain list instead."
        )
    if not any(found.values()):
        raise InputError(f"{path} holds only empty lists: no trial was scored.")
    return [[found[Head(layer, head)] for head in range(heads)] for layer in range(layers)]


def _unscored_layers(lists: Lists, path: Path) -> ScoresMeta:
    """The `meta` that names the layers whose lists are all empty, as in a hybrid model."""
    for layer, heads in enumerate(lists):
        if any(heads) and not all(heads):
            raise InputError(
                f"{path} has an empty list for {Head(layer, heads.index([]))}, which then has no "
                "place in a ranking: give it a score, or pass the top heads as a plain list."
            )
    headless = [layer for layer, heads in enumerate(lists) if not any(heads)]
    return {"headless_layers": headless} if headless else {}


def _cells(line: str) -> list[str]:
    return [cell.strip(' "') for cell in line.split("\t" if "\t" in line else None)]


def is_duo(text: str) -> bool:
    first = _cells(text.lstrip().partition("\n")[0])
    return any(first) and all(_NUMBER.fullmatch(cell) for cell in first if cell)


def from_duo(text: str, path: Path) -> Ranking:
    """DuoAttention's table of layers × KV heads, clipped to [0, 1] as it uses them."""
    rows = [
        (number, _cells(line)) for number, line in enumerate(text.split("\n"), 1) if line.strip()
    ]
    for number, cells in rows:
        if len(cells) != len(rows[0][1]) or not all(map(_NUMBER.fullmatch, cells)):
            raise InputError(
                f"{path}, line {number} is not a row of {len(rows[0][1])} numbers: repair it."
            )
    meta: ScoresMeta = {"unit": KV_GROUP}
    if (config := duo_config(path.with_name("config.json"))) is not None:
        meta["sink_size"] = config["sink_size"]
        if "recent_size" in config:
            meta["recent_size"] = config["recent_size"]
        meta["source"] = config
    elif path.name != DUO_FILE:
        raise InputError(
            f"{path} is a bare table of numbers, which does not say what its rows and columns are. "
            f"Give it the columns layer, head and score; or, if it is DuoAttention's, name it "
            f"{DUO_FILE}."
        )
    raw = [[float(cell) for cell in cells] for _, cells in rows]
    if outside := sum(not 0 <= x <= 1 for row in raw for x in row):
        warn(f"{path}: clipped {counted(outside, 'value')} to [0, 1], as DuoAttention does.")
    return _ranking([[[min(max(x, 0), 1)] for x in row] for row in raw], "duo_attention", meta)


def duo_config(path: Path) -> dict[str, Any] | None:
    config = parse_json(read_text(path), str(path)) if path.is_file() else None
    return config if isinstance(config, dict) and "sink_size" in config else None


def from_table(text: str, path: Path) -> Ranking:
    def is_header(names: set[str]) -> bool:
        return "score" in names and bool(names & {"head", "kv_group"})

    rows = table_rows(text, str(path), Expected(is_header, "layer, head and score"))
    cells = [str(row.fields.get("score") or "").strip().replace("−", "-") for row in rows]
    # 0,5 is a half. A column of nothing but numbers like 1,250 could be thousands, and is refused.
    commas = not any("." in x for x in cells) and any(
        "," in x and not re.fullmatch(r"-?[1-9]\d{0,2}(,\d{3})+", x) for x in cells
    )
    unit = "kv_group" if rows and "head" not in rows[0].fields else "head"
    names = [_head_name(fields, unit, where) for where, fields in rows]
    layers = [as_head(name, _ANY_MODEL).layer for name in names]
    scored = {layer for layer, cell in zip(layers, cells, strict=True) if cell}
    headless = sorted(set(layers) - scored) if scored else []  # all of their scores are blank
    entries = []
    for (where, _), name, layer, cell in zip(rows, names, layers, cells, strict=True):
        number = cell.replace(",", ".") if commas else cell
        if layer in headless:
            number = "0"
        if not _NUMBER.fullmatch(number) or not math.isfinite(float(number)):
            raise InputError(
                f"{where}: the score {cell!r:.40} is not a plain number, such as -0.25."
            )
        entries.append((name, float(number)))
    meta: ScoresMeta = {} if unit == "head" else {"unit": KV_GROUP}
    if headless:
        meta["headless_layers"] = headless
        warn(f"{path} has no scores in the layers {headless}, which count as having no heads.")
    return _ranking(_grid(entries, path), path.stem, meta)


def _head_name(fields: Mapping[str, Any], unit: str, where: str) -> str:
    layer, head = (str(fields.get(name, "")).strip().removesuffix(".0") for name in ("layer", unit))
    if layer and head.isdigit():
        return f"{layer}-{head}"
    # Not "2.10", which a spreadsheet makes 2.1.
    if not re.fullmatch(r"L\d+\.?H\d+|\d+-\d+", head, re.IGNORECASE):
        raise InputError(
            f"{where}: give a layer and a head as whole numbers, or a head such as L23H4."
        )
    return head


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
    """Each trial's scores. Scores with no trials count as one trial."""
    if scores.sample is None:
        return scores.values[None], torch.ones(1)
    return scores.sample.per_trial, scores.sample.weights


def write_authors(path: Path, scores: Ranking, bounds: Float[Tensor, "2 layer head"]) -> list[str]:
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


def write_wu(path: Path, scores: Ranking) -> list[str]:
    per_trial, weights = _per_trial(scores)
    scaled = per_trial * (weights / weights.mean())[:, None, None]
    write_text(path, json.dumps(_by_head(scaled)) + "\n")
    if weights.min() == weights.max():
        return []
    return [
        "Weighted each trial's values by its answer steps, so that their plain mean is the score."
    ]


def write_headkv(path: Path, scores: Ranking) -> list[str]:
    """Write one line, layer-major and complete: HeadKV reshapes by the order of the keys."""
    clipped, notes = _clipped(scores.values)
    write_text(path, json.dumps(_by_head(clipped[None])) + "\n")
    n_trials = len(_per_trial(scores)[0])
    if n_trials > 1:
        notes.insert(0, f"Pooled {n_trials} trials into one value a head.")
    return notes


def _as_gates(values: Grid) -> tuple[Grid, list[str]]:
    """The scores from 0 to 1, in the same order: DuoAttention keeps those above a quantile."""
    if values.min() < 0:
        _, ranks = values.unique(return_inverse=True)
        note = "Wrote ranks from 0 to 1, as the format has no negative scores."
        return ranks / ranks.max().clamp(min=1), [note]
    if values.max() > 1:
        note = f"Divided the scores by the largest, {values.max():.4g}, to fit [0, 1]."
        return values / values.max(), [note]
    return values, []


def write_duo(path: Path, groups: Ranking, sink: int | None, recent: int | None) -> list[str]:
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


def save_scores(scores: Ranking, path: PathLike) -> None:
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


def load_scores(source: PathLike, encoding: str | None = None) -> Ranking:
    path = Path(source).expanduser()
    if path.is_dir():
        path = path / DUO_FILE
    text = read_text(path, encoding)
    if looks_like_json(text):
        data = parse_json(text, str(path))
        if isinstance(data, dict) and {"format", "per_trial"} & set(data):
            return _ours(data, path)
        return from_json(data, path)
    if is_duo(text):
        return from_duo(text, path)
    return from_table(text, path)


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
