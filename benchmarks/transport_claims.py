"""The transport paper's claims, from finished runs: `python benchmarks/transport_claims.py RUNS`.

RUNS holds the folders of `locos-tl transport`, each named SET_MODEL.
"""

import argparse
from pathlib import Path

import pandas as pd
import torch
from torch import Tensor

from locos_tl.io.display import with_interval
from locos_tl.maths.statistics import interval
from locos_tl.transport.auroc import controlled_auroc, resamples

BASELINES = ["LLM-Check, attention", "LLM-Check, hidden", "LapEigvals", "EigenTrack-style"]


def signed(examples: pd.DataFrame, column: str) -> Tensor:
    """The LC-AUROC and its resamples, never flipped: below 0.5, hallucinations score lower."""
    scores, labels, lengths = (
        torch.tensor(examples[name].to_numpy()) for name in (column, "hallucinated", "length")
    )
    return controlled_auroc(scores, labels, lengths.double(), resamples(examples["question"], 0))


def shown(values: Tensor) -> str:
    return with_interval(float(values[0]), *interval(values[1:]).tolist())


def detection(table: pd.DataFrame) -> dict[str, str]:
    """The best single measure has the interval that allows for picking it."""
    single = table[table.index.str.endswith((", mean", ", sd"))]
    best = single.loc[single["lc_auroc"].idxmax()]
    row = {"length, raw": f"{table.loc['length alone', 'auroc']:.2f}", "best measure": best.name}
    joint = ["lc_auroc", "lc_joint_low", "lc_joint_high"]
    row["its LC-AUROC"] = with_interval(*best[joint])
    for name in ("transport, fitted", *BASELINES):
        mark = "*" if table.loc[name, "lc_joint_low"] > 0.5 else ""
        row[name] = f"{table.loc[name, 'lc_auroc']:.2f}{mark}"
    return row


def claims(examples: pd.DataFrame) -> dict[str, str]:
    mean = signed(examples, "conductance, mean")
    spread = signed(examples, "conductance, sd")
    return {
        "conductance, mean": shown(mean),
        "conductance, sd": shown(spread),
        "lead of sd over mean": shown((spread - 0.5).abs() - (mean - 0.5).abs()),
        "G, mean": shown(signed(examples, "asymmetry, mean")),
        "G, sd": shown(signed(examples, "asymmetry, sd")),
    }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("runs", type=Path)
    folders = sorted(path.parent for path in parser.parse_args().runs.glob("*/transport.csv"))
    tables = {x.name: pd.read_csv(x / "transport.csv", index_col="method") for x in folders}
    examples = {x.name: pd.read_csv(x / "examples.csv") for x in folders}
    print(pd.DataFrame({name: detection(x) for name, x in tables.items()}).T.to_string())
    print(pd.DataFrame({name: claims(x) for name, x in examples.items()}).T.to_string())
