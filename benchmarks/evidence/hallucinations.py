"""The transport paper's claims, on replies that people have labelled."""

from pathlib import Path
from typing import Any

import pandas as pd
import torch
from jaxtyping import Float
from torch import Tensor

from evidence import plan
from evidence.findings import Findings
from evidence.lab import Lab
from locos_tl import transport
from locos_tl.citing.fitting import read_labelled
from locos_tl.curves.design import Estimate
from locos_tl.maths.statistics import interval
from locos_tl.transport.auroc import controlled_auroc, resamples

FILES = {
    "HaluEval QA": "halueval_qa_100.json",
    "HaluEval general": "halueval_general_400.json",
    "MedHallu": "medhallu_labeled_300.csv",
    "RAGTruth QA": "ragtruth_qa_100.jsonl",
}
RIVALS = (
    "transport, fitted",
    "LLM-Check, attention",
    "LLM-Check, hidden",
    "LapEigvals",
    "EigenTrack-style",
)
SIGNED = ("conductance, mean", "conductance, sd", "asymmetry, mean", "asymmetry, sd")


def detection(lab: Lab) -> Findings:
    return {name: _on_one_set(lab, name) for name in FILES}


def _on_one_set(lab: Lab, name: str) -> Findings:
    path = lab.data / FILES[name]
    if name == "RAGTruth QA":
        found = transport.evaluate(lab.model, _rows(path), n=plan.RAGTRUTH_SOURCES, seed=plan.SEED)
    else:
        found = transport.evaluate(lab.model, path, seed=plan.SEED)
    table = found.to_frame().set_index("method")
    joint = table[["lc_auroc", "lc_joint_low", "lc_joint_high"]]
    best = table.loc[table.index.str.endswith((", mean", ", sd")), "lc_auroc"].idxmax()
    signed = {column: _signed(found.examples, column) for column in SIGNED}
    lead = (signed["conductance, sd"] - 0.5).abs() - (signed["conductance, mean"] - 0.5).abs()
    return {
        "responses": len(found.examples),
        "hallucinated": found.examples["hallucinated"].sum(),
        "pairs": found.pairs,
        "length alone": table.loc["length alone", "auroc"],
        "best measure": best,
        "best": Estimate(*joint.loc[best]),
        "joint": {method: Estimate(*joint.loc[method]) for method in RIVALS},
        "signed": {column: _estimate(values) for column, values in signed.items()},
        "lead of sd": _estimate(lead),
    }


def _rows(ragtruth: Path) -> list[dict[str, Any]]:
    """A reply is hallucinated if any span of it is marked."""
    _, replies = read_labelled(ragtruth)
    return [
        {
            "context": x.context,
            "question": x.question,
            "response": x.reply,
            "label": bool(x.verdict),
        }
        for x in replies
    ]


def _signed(examples: pd.DataFrame, column: str) -> Float[Tensor, " 1+resample"]:
    """The LC-AUROC and its resamples, never flipped: below 0.5, hallucinations score lower."""
    scores, labels, lengths = (
        torch.tensor(examples[name].to_numpy()) for name in (column, "hallucinated", "length")
    )
    weights = resamples(examples["question"], plan.SEED)
    return controlled_auroc(scores, labels, lengths.double(), weights)


def _estimate(values: Float[Tensor, " 1+resample"]) -> Estimate:
    return Estimate(float(values[0]), *interval(values[1:]).tolist())
