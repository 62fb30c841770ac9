"""The subcommands about retrieval heads."""

from pathlib import Path
from typing import Annotated, Any

import typer

from locos_tl.cli import options
from locos_tl.cli.common import command, output_to, running, show
from locos_tl.cli.options import COMMON, Also, CalibrateOn, Out, Rankings, ScoreFiles

_FIND = "Find heads"
_TEST = "Test them"
_FILES = "Head files"


def start_job(out: Path, command: str, **options: Any) -> None:
    with running(options["quiet"]) as progress:
        from locos_tl.jobs.retrieval.job import run_stages
        from locos_tl.runs.runner import BatchOptions, Runner

        batch_options = BatchOptions(
            batch_size=options["batch_size"], chunk_size=options["chunk_size"], progress=progress
        )
        Runner(**batch_options)  # refuses bad sizes before a model is loaded
        run_stages(command, options, output_to(out), batch_options)


@command(*options.EVERYTHING, panel=_FIND)
def run(
    out: Out = Path("locos-results"), rankings: Rankings = None, also: Also = None, **shared: Any
) -> None:
    """Score heads on half of the trials, ablate them on the other half, and write a report."""
    start_job(out, "run", rankings=rankings, also=also, **shared)


@command(*COMMON, options.scoring, panel=_FIND)
def score(out: Out = Path("locos-scores"), **shared: Any) -> None:
    """Score heads on all of your trials, or on the first half of the built-in ones."""
    start_job(out, "score", **shared)


@command(*options.EVERYTHING, panel=_FIND)
def paper(
    out: Out = Path("locos-paper"), rankings: Rankings = None, also: Also = None, **shared: Any
) -> None:
    """Run the paper's whole protocol on NoLiMa's files, from --trials or from the Hub.

    The defaults become those of the authors' code: 200 one-hop trials of up to 50,000 tokens are
    scored by every method, and up to 100 heads are ablated on the same needles. Then come the
    checks.
    """
    shared["trials"] = shared["trials"] or "hf:amodaresi/NoLiMa"
    start_job(out, "paper", rankings=rankings, also=also, **shared)


@command(*COMMON, options.ablation, panel=_TEST)
def ablate(
    scores: ScoreFiles,
    out: Out = Path("locos-ablation"),
    calibrate_on: CalibrateOn = None,
    **shared: Any,
) -> None:
    """Ablate the top heads of saved scores on held-out trials."""
    start_job(out, "ablate", scores=scores, calibrate_on=calibrate_on, **shared)


@command(*COMMON, options.checks, options.paths, panel=_TEST)
def direct_path(out: Out = Path("locos-direct-path"), **shared: Any) -> None:
    """Set each head's direct effect against its total effect, and trace one head's paths."""
    start_job(out, "direct-path", **shared)


@command(*COMMON, options.checks, options.patching, panel=_TEST)
def patch(out: Out = Path("locos-patching"), **shared: Any) -> None:
    """Corrupt the needle, and patch every head and every layer's input."""
    start_job(out, "patch", **shared)


@command(options.model, options.files, options.circuit, panel=_TEST)
def circuit(
    out: Out = Path("locos-circuit"),
    task: Annotated[
        str | None, typer.Option(help="ioi, induction or inference.", show_default="inference")
    ] = None,
    pairs: Annotated[
        str | None, typer.Option(help="Your own: a table of clean, corrupted, answer and rival.")
    ] = None,
    trials: Annotated[str | None, typer.Option(help="Trials, whose needle is corrupted.")] = None,
    chat: Annotated[
        bool, typer.Option("--chat", help="Put --trials in the chat template.")
    ] = False,
    n: Annotated[
        int | None,
        typer.Option(
            "--n-pairs", "--n", help="Half are held out.", show_default="32, or all --pairs"
        ),
    ] = None,
    seed: Annotated[int, typer.Option(help="For pairs, controls and intervals.")] = 0,
    batch_size: Annotated[int | None, typer.Option(help="Pairs at a time.")] = None,
    **shared: Any,
) -> None:
    """Find the edges that carry a task, and test them on held-out pairs."""
    with running(shared["quiet"]) as progress:
        from locos_tl.jobs.circuit import run_circuit_job
        from locos_tl.runs.runner import BatchOptions

        source = {
            "task": task,
            "pairs": pairs,
            "trials": trials,
            "chat": chat,
            "n": n,
            "seed": seed,
        }
        batch_options = BatchOptions(batch_size=batch_size, chunk_size=None, progress=progress)
        run_circuit_job(source | shared, output_to(out), batch_options)


@command(*COMMON, options.ablation, panel=_TEST)
def specificity(
    scores: ScoreFiles,
    out: Out = Path("locos-specificity"),
    calibrate_on: CalibrateOn = None,
    **shared: Any,
) -> None:
    """Ablate the same heads on literal retrieval, recall and arithmetic."""
    start_job(out, "specificity", scores=scores, calibrate_on=calibrate_on, **shared)


@command(*COMMON, options.ablation, options.transfer, panel=_TEST)
def transfer(
    scores: ScoreFiles,
    out: Out = Path("locos-transfer"),
    calibrate_on: CalibrateOn = None,
    **shared: Any,
) -> None:
    """Ablate the same heads on MuSiQue, BABILong or PopQA files."""
    start_job(out, "transfer", scores=scores, calibrate_on=calibrate_on, **shared)


@command(*COMMON, options.cache, panel=_TEST)
def cache(scores: ScoreFiles, out: Out = Path("locos-cache"), **shared: Any) -> None:
    """Measure accuracy with a smaller KV cache, beside SnapKV and recent tokens alone."""
    start_job(out, "cache", scores=scores, **shared)


@command(panel=_FILES)
def compare(
    scores: ScoreFiles,
    k: Annotated[int | None, typer.Option(help="How many top heads.", show_default="20")] = None,
) -> None:
    """Print how far two or more rankings agree, in any of the formats."""
    from locos_tl.rankings import comparison
    from locos_tl.rankings.head_scores import load_several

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
    from locos_tl.rankings.head_scores import HeadScores

    if out.exists() and scores.exists() and out.samefile(scores):
        raise InputError(f"That would overwrite {scores}: choose another name for the export.")
    sizes = {"kv_heads": kv_heads, "n_heads": n_heads, "sink": sink, "recent": recent}
    changes = HeadScores.load(scores).export(out, format, **sizes)
    print(f"Wrote {out}.", *(changes or ["Nothing had to change."]), sep="\n")
