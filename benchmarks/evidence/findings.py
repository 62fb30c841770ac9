"""A study's findings: nested dicts whose leaves are counts, texts and estimates."""

import json
import re
from pathlib import Path
from typing import Any

import pandas as pd

import locos_tl as lt
from locos_tl.curves.curve import Curve, rows_of
from locos_tl.curves.design import Estimate, estimate

Findings = dict[str, Any]


def accuracies(curve: Curve) -> Findings:
    """Of a curve with one k: each line's accuracy, and the paired tests of LOCOS against it."""
    untouched = rows_of(curve.trials, "none")
    found: Findings = {"trials": len(untouched), "groups": untouched["group"].nunique()}
    for line, rows in curve.trials.groupby("method", sort=False):
        found[line] = {
            "accuracy": estimate(rows["accuracy"], rows, curve.meta["seed"], (0, 1)),
            "change": difference(curve, line, "none"),
            "locos less it": difference(curve, "locos", line),
            "locos less it, in nats": difference(curve, "locos", line, "logprob"),
        }
    return found


def difference(curve: Curve, a: str, b: str, metric: str = "accuracy") -> Estimate:
    last = curve.test(a, b, metric=metric).iloc[-1]
    return Estimate(last["difference"], last["low"], last["high"])


def pooled(curves: list[Curve]) -> Curve:
    """The trials of several sets as one sample. Each set keeps its own rankings."""
    trials = pd.concat([curve.trials for curve in curves], ignore_index=True)
    return Curve(trials, curves[0].meta, curves[0].design)


def part_of(curve: Curve, trials: list[lt.Trial]) -> Curve:
    is_among = curve.trials["id"].isin([trial.id for trial in trials])
    return Curve(curve.trials[is_among], curve.meta, curve.design)


def save(findings: Findings, path: Path) -> None:
    """With each estimate on a line of its own."""
    exact = json.dumps({"locos_tl": lt.__version__, **findings}, default=lambda x: x.item())
    rounded = json.loads(exact, parse_float=lambda digits: round(float(digits), 6))
    text = json.dumps(rounded, indent=1, ensure_ascii=False)
    text = re.sub(r"\[\s+(\S+)\s+(\S+)\s+(\S+)\s+\]", r"[\1 \2 \3]", text)
    path.write_text(text + "\n", encoding="utf-8")


def load(path: Path) -> Findings:
    def with_estimates(fields: Findings) -> Findings:
        return {name: Estimate(*x) if isinstance(x, list) else x for name, x in fields.items()}

    return json.loads(path.read_text(encoding="utf-8"), object_hook=with_estimates)
