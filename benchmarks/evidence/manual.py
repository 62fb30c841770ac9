"""Which table goes under which name, and writing them all."""

from pathlib import Path

from evidence import findings, tables
from evidence.claims import claims
from evidence.figure import central_claim, effect_against_length
from evidence.findings import Findings
from evidence.markdown import Writer, filled

ROOT = Path(__file__).resolve().parents[2]
MEASURED = ROOT / "docs" / "measured"
PAGES = [ROOT / "README.md", ROOT / "docs" / "results.md", ROOT / "docs" / "transport.md"]
PAGES.append(MEASURED / "README.md")
FIGURES = {"central_claim.png": central_claim, "by_length.png": effect_against_length}
WRITERS: dict[str, Writer] = {
    "headline": tables.headline,
    "claims": claims,
    "samples": tables.samples,
    "inferred": tables.inferred,
    "twice k": tables.twice_k,
    "heads": tables.heads,
    "families": tables.families,
    "detectors": tables.detectors,
    "lengths": tables.lengths,
    "accuracy by length": tables.accuracy_by_length,
    "rankings": tables.rankings,
    "knock outs": tables.knock_outs,
    "transfer": tables.transfer,
    "literal": tables.literal,
    "translated": tables.translated,
    "specificity": tables.specificity,
    "depth": tables.depth,
    "replies": tables.replies,
    "detection": tables.detection,
    "polarity": tables.polarity,
}


def all_findings() -> Findings:
    return {path.stem: findings.load(path) for path in sorted(MEASURED.glob("*.json"))}


def write_manual() -> None:
    studies = all_findings()
    for page in PAGES:
        text = filled(page.read_text(encoding="utf-8"), WRITERS, studies)
        page.write_text(text, encoding="utf-8")
    for name, draw in FIGURES.items():
        draw(studies).write_image(ROOT / "docs" / "img" / name, scale=2)
