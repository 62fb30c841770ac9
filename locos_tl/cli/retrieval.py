"""The subcommands about retrieval heads."""

from pathlib import Path
from typing import Annotated, Any

import typer

from locos_tl.cli import options
from locos_tl.cli.common import command, launched, show
from locos_tl.cli.options import COMMON, Also, CalibrateOn, Out, Rankings, ScoreFiles

_FIND, _TEST, _FILES = "Find heads", "Test them", "Head files"


def _job(out: Path, **settings: Any) -> None:
    with launched(out, settings) as launch:
        from locos_tl.retrieval.job.job import Job
        from locos_tl.retrieval.job.settings import Settings

        Job(Settings(**settings)).run(launch)


@command(*options.EVERYTHING, panel=_FIND)
def run(
    out: Out = Path("locos-results"), rankings: Rankings = None, also: Also = None, **shared: Any
) -> None:
    """Score heads on half of the trials, ablate them on the other half, and write a report."""
    _job(out, command="run", rankings=rankings, also=also, **shared)


@command(*COMMON, options.scoring, panel=_FIND)
def score(out: Out = Path("locos-scores"), **shared: Any) -> None:
    """Score heads on all of your trials, or on the first half of the built-in ones."""
    _job(out, command="score", **shared)


@command(*options.EVERYTHING, panel=_FIND)
def paper(
    out: Out = Path("locos-paper"), rankings: Rankings = None, also: Also = None, **shared: Any
) -> None:
    """Run the paper's whole protocol on NoLiMa's files, from --trials or from the Hub.

    The defaults become the paper's: 1,600 one-hop trials over 20 lengths up to 50,000 tokens and
    10 depths, the chat template, every method, k up to 100, and every check.
    """
    shared["trials"] = shared["trials"] or "hf:amodaresi/NoLiMa"
    _job(out, command="paper", rankings=rankings, also=also, **shared)


@command(*COMMON, options.ablation, panel=_TEST)
def ablate(
    scores: ScoreFiles,
    out: Out = Path("locos-ablation"),
    calibrate_on: CalibrateOn = None,
    **shared: Any,
) -> None:
    """Ablate the top heads of saved scores on held-out trials."""
    _job(out, command="ablate", scores=scores, calibrate_on=calibrate_on, **shared)


@command(*COMMON, options.checks, options.paths, panel=_TEST)
def direct_path(out: Out = Path("locos-direct-path"), **shared: Any) -> None:
    """Set each head's direct effect against its total effect, and trace one head's paths."""
    _job(out, command="direct-path", **shared)


@command(*COMMON, options.checks, options.patching, panel=_TEST)
def patch(out: Out = Path("locos-patching"), **shared: Any) -> None:
    """Corrupt the needle, and patch every head and every layer's input."""
    _job(out, command="patch", **shared)


@command(*COMMON, options.ablation, panel=_TEST)
def specificity(
    scores: ScoreFiles,
    out: Out = Path("locos-specificity"),
    calibrate_on: CalibrateOn = None,
    **shared: Any,
) -> None:
    """Ablate the same heads on literal retrieval, recall and arithmetic."""
    _job(out, command="specificity", scores=scores, calibrate_on=calibrate_on, **shared)


@command(*COMMON, options.ablation, options.transfer, panel=_TEST)
def transfer(
    scores: ScoreFiles,
    out: Out = Path("locos-transfer"),
    calibrate_on: CalibrateOn = None,
    **shared: Any,
) -> None:
    """Ablate the same heads on MuSiQue, BABILong or PopQA files."""
    _job(out, command="transfer", scores=scores, calibrate_on=calibrate_on, **shared)


@command(*COMMON, options.cache, panel=_TEST)
def cache(scores: ScoreFiles, out: Out = Path("locos-cache"), **shared: Any) -> None:
    """Measure accuracy when only the top KV groups keep the whole context."""
    _job(out, command="cache", scores=scores, **shared)


@command(panel=_FILES)
def compare(
    scores: ScoreFiles,
    k: Annotated[int | None, typer.Option(help="How many top heads.", show_default="20")] = None,
) -> None:
    """Print how far two or more rankings agree, in any of the formats."""
    from locos_tl.scores import comparison
    from locos_tl.scores.convert import load_several

    show(comparison.compare(load_several(scores), k=k))


@command(panel=_FILES)
def export(
    scores: Annotated[Path, typer.Argument(help="A head file in any of the formats.")],
    out: Annotated[Path, typer.Argument(help="The file to write; for duo, a folder.")],
    format: Annotated[str, typer.Option(help="csv, locos (the authors'), wu, headkv or duo.")],
    kv_heads: Annotated[int | None, typer.Option(help="If the file does not record it.")] = None,
    n_heads: Annotated[int | None, typer.Option(help="For scores that are by KV group.")] = None,
    sink: Annotated[int | None, typer.Option(help="For duo.", show_default="128")] = None,
    recent: Annotated[int | None, typer.Option(help="For duo.", show_default="256")] = None,
) -> None:
    """Write scores for another tool, and say what had to change."""
    from locos_tl.errors import InputError
    from locos_tl.scores.head_scores import HeadScores

    if out.exists() and scores.exists() and out.samefile(scores):
        raise InputError(f"That would overwrite {scores}: choose another name for the export.")
    sizes = {"kv_heads": kv_heads, "n_heads": n_heads, "sink": sink, "recent": recent}
    changes = HeadScores.load(scores).export(out, format, **sizes)
    print(f"Wrote {out}.", *changes or ["Nothing had to change."], sep="\n")
