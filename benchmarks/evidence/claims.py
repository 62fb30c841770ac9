"""The table that the results open with: each claim, what decides it, and the verdict."""

from collections.abc import Callable
from functools import partial, reduce
from operator import getitem
from typing import NamedTuple

from evidence import plan
from evidence.findings import Findings
from evidence.hallucinations import FILES
from evidence.markdown import cell, table
from locos_tl.curves.design import Estimate

_SIZES = {
    "Smaller model": {"lm": "135m", "pythia": "70m", "longest": "2048"},
    "Larger model": {"lm": "360m", "pythia": "160m", "longest": "1024"},
}


class Claim(NamedTuple):
    says: str
    data: str
    measure: str
    path: str  # to its estimate: the study, and then each key
    verdict: Callable[[Estimate], str]


_negative = partial(plan.below, bound=0)
_harmless = partial(plan.above, bound=plan.HARMLESS)
_INFERRED = "inferred-{lm}/pooled"
_CHECKS = "checks-{lm}"
_TRANSPORT = "transport-{pythia}"
_CENTRAL = "**Where the answer is inferred, LOCOS finds heads that matter more than attention's**"
_LONGEST = "lengths-{lm}/ablated/{longest}"
_IN_LONG_PROMPTS = "**In longer prompts too, LOCOS finds the heads that matter more**"
_OPEN = "**Open**: not run"
_LESS = "Accuracy without LOCOS's heads, less that without"

CLAIMS = [
    Claim(
        _CENTRAL,
        "Relations",
        f"{_LESS} attention's, at 2% of the heads",
        f"{_INFERRED}/attention/locos less it",
        _negative,
    ),
    Claim(
        _CENTRAL,
        "Relations",
        "The same at 4%, the paper's share",
        f"{_INFERRED}/twice k/attention/locos less it",
        _negative,
    ),
    Claim(
        _IN_LONG_PROMPTS,
        "Relations in prose",
        "Nats without LOCOS's heads, less those without attention's, at 2,048 and 1,024 tokens",
        f"{_LONGEST}/attention/locos less it, in nats",
        _negative,
    ),
    Claim(
        _IN_LONG_PROMPTS,
        "Relations in prose",
        "The same against random heads",
        f"{_LONGEST}/random/locos less it, in nats",
        _negative,
    ),
    Claim(
        "Short prompts find the heads of long ones",
        "Relations in prose",
        "The damage there of the heads of 64 tokens, over that of its own",
        f"{_LONGEST}/share of short",
        partial(plan.above, bound=plan.SAME_DAMAGE),
    ),
    Claim(
        "The damage is mostly to retrieval",
        "Relations in prose",
        "The damage there of losing only the needle, over that of ablation",
        f"{_LONGEST}/share of retrieval",
        partial(plan.above, bound=0.5),
    ),
    Claim(
        "Ablating them harms other tasks that need retrieval",
        "BABILong",
        "The change in accuracy",
        "transfer-{lm}/ablated/locos/change",
        _negative,
    ),
    Claim(
        "They matter more than Wu et al.'s",
        "Relations",
        f"{_LESS} `wu`'s",
        f"{_INFERRED}/wu/locos less it",
        _negative,
    ),
    Claim(
        "LOCOS's lead is greater there than where the answer is copied",
        "Relations",
        "The first row's measure, less the same with the answer stated",
        f"{_CHECKS}/lead, inferred less literal",
        _negative,
    ),
    Claim(
        "Inference suffers more than copying",
        "Relations",
        "The change in accuracy, less the same with the answer stated",
        f"{_CHECKS}/change, inferred less literal",
        _negative,
    ),
    Claim(
        "Random heads are harmless",
        "Relations",
        "The change in accuracy",
        f"{_INFERRED}/random/change",
        _harmless,
    ),
    Claim(
        "The bottom heads are harmless",
        "Relations",
        "The change in accuracy",
        f"{_INFERRED}/bottom/change",
        _harmless,
    ),
    Claim(
        "The heads are specific to retrieval",
        "Relations",
        "The change in recall of the same facts, with no context",
        f"{_CHECKS}/recall/locos/change",
        _harmless,
    ),
    Claim(
        "The heads are specific to retrieval",
        "None: our own sums",
        "The change in accuracy on sums",
        f"{_CHECKS}/arithmetic/locos/change",
        _harmless,
    ),
    Claim(
        "Retrieval lies in late layers",
        "Relations",
        "The mean depth of total effects, from 0 to 1",
        f"{_CHECKS}/depth/total",
        partial(plan.above, bound=0.5),
    ),
    *(
        Claim(
            "A transport measure detects hallucination, with length controlled",
            name,
            "The best measure's LC-AUROC",
            f"{_TRANSPORT}/{name}/best",
            plan.detects,
        )
        for name in FILES
    ),
    Claim(
        "Hallucinations have low conductance in HaluEval",
        "HaluEval general",
        "Its LC-AUROC, never flipped",
        f"{_TRANSPORT}/HaluEval general/signed/conductance, mean",
        partial(plan.below, bound=0.5),
    ),
    Claim(
        "They have high conductance in MedHallu",
        "MedHallu",
        "The same",
        f"{_TRANSPORT}/MedHallu/signed/conductance, mean",
        partial(plan.above, bound=0.5),
    ),
]
NOT_RUN = {
    "The heads carry NoLiMa's answers": "NoLiMa",
    "In large models, the signal of hallucination moves to the spread over heads": "HaluEval",
}


def claims(studies: Findings) -> str:
    rows = []
    for claim in CLAIMS:
        row = {"Claim": claim.says, "Public data": claim.data, "Measure": claim.measure}
        row |= {size: _decided(claim, studies, models) for size, models in _SIZES.items()}
        if claim.path.startswith(_INFERRED):  # the one study that Granite took
            row["Granite"] = _decided(claim, studies, {"lm": "granite"})
        rows.append(row)
    for says, data in NOT_RUN.items():
        rows.append({"Claim": says, "Public data": data} | dict.fromkeys(_SIZES, _OPEN))
    return table(rows)


def _decided(claim: Claim, studies: Findings, models: dict[str, str]) -> str:
    found = reduce(getitem, claim.path.format(**models).split("/"), studies)
    return f"**{claim.verdict(found)}**: {cell(found)}"
