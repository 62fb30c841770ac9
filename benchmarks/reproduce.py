"""Run the studies behind docs/results.md, and write their tables and figure into the manual.

DATA is the folder of public files that the page names. Repeat the command, and it resumes. Without
DATA, the manual is written from the findings in docs/measured.
"""

import argparse
from functools import partial
from pathlib import Path

from evidence import findings, hallucinations, lengths, passages, plan, relations
from evidence.lab import Lab
from evidence.manual import MEASURED, write_manual

import locos_tl as lt
from locos_tl.runs.ledger import Journal, resumable

STUDIES = {
    "inferred-135m": (relations.inferred, plan.SMALL),
    "checks-135m": (relations.checks, plan.SMALL),
    "copied-135m": (passages.copied, plan.SMALL),
    "detectors-135m": (relations.detectors, plan.SMALL),
    "inferred-360m": (relations.inferred, plan.MEDIUM),
    "checks-360m": (relations.checks, plan.MEDIUM),
    "translated-360m": (passages.translated, plan.MEDIUM),
    "lengths-135m": (lengths.across_lengths, plan.SMALL),
    "lengths-360m": (lengths.across_lengths, plan.MEDIUM),
    "transfer-135m": (lengths.transfer, plan.SMALL),
    "transfer-360m": (lengths.transfer, plan.MEDIUM),
    "inferred-granite": (partial(relations.inferred, sets=relations.SETS[:1]), plan.GRANITE),
    "translated-granite": (passages.translated, plan.GRANITE),
    "transport-70m": (hallucinations.detection, plan.PYTHIA_70),
    "transport-160m": (hallucinations.detection, plan.PYTHIA_160),
}


def run(name: str, data: Path, work: Path) -> None:
    """A journal's keys name neither the model nor the code, so its folder does."""
    study, subject = STUDIES[name]
    folder = work / lt.__version__ / subject.name
    folder.mkdir(parents=True, exist_ok=True)
    print(f"== {name}", flush=True)
    with resumable(Journal(folder / "progress", 0)):
        findings.save(study(Lab(subject, data, folder)), MEASURED / f"{name}.json")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, nargs="?", metavar="DATA")
    parser.add_argument("--only", nargs="+", choices=STUDIES, default=list(STUDIES))
    parser.add_argument("--work", type=Path, default=Path("locos-evidence"))
    options = parser.parse_args()
    if options.data:
        for chosen in options.only:
            run(chosen, options.data, options.work)
    write_manual()
