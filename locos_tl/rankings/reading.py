"""Read the head files of the LOCOS authors, Wu et al., HeadKV and DuoAttention, and CSV."""

import math
import re
from collections.abc import Iterable, Mapping, Sequence
from itertools import product
from pathlib import Path
from statistics import fmean
from typing import Any

import torch

from locos_tl.errors import InputError, counted, located, warn
from locos_tl.heads import Head, as_head
from locos_tl.io.files import read_text
from locos_tl.io.json_text import parse_json
from locos_tl.io.rows import Expected
from locos_tl.io.tables import table_rows
from locos_tl.rankings.ranking import Ranking
from locos_tl.rankings.sample import KV_GROUP, Sample, ScoresMeta, TrialRecord

DUO_FILE = "full_attention_heads.tsv"
_NUMBER = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)(e[-+]?\d+)?", re.IGNORECASE | re.ASCII)
_ANY_MODEL = (2**31, 2**31)


Lists = list[list[list[float]]]  # by layer and head: each trial's value, or a single one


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
    """By the keys, whatever their order. Every head must be there once."""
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
    """A whole layer of empty lists has no heads, as in a hybrid model."""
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
    """Layers × KV heads, clipped to [0, 1] as DuoAttention uses them."""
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
