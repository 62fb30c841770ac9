"""A command, from its options to a folder of results."""

from collections.abc import Mapping
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Any

from locos_tl.jobs.job import Job, Stage, load_chosen, stored_sets
from locos_tl.jobs.migrations import Earlier
from locos_tl.jobs.options import RetrievalOptions
from locos_tl.jobs.retrieval.inputs import TRANSFER
from locos_tl.jobs.retrieval.request import EXTRAS, RunRequest
from locos_tl.jobs.retrieval.score_stage import describe_scores
from locos_tl.jobs.retrieval.stage import StageInputs
from locos_tl.retrieval.scoring.by_method import Scores
from locos_tl.runs.report import Report

_LEAD = (
    "Which attention heads carry an answer out of the prompt? The needle is the part of a prompt "
    "that holds the answer, and φ is what one head writes toward the answer from one token. LOCOS "
    "scores a head by its φ from the needle, less that from as many other tokens. It sees only a "
    "head's direct path to the logit, which favours late layers. Layers and heads count from 0: "
    "L23H4 is head 4 of layer 23."
)


def run_stages(out: Path, command: str, options: RetrievalOptions) -> None:
    """Run or resume a command about retrieval heads."""
    earlier = Earlier(out)
    request = RunRequest(command, earlier.with_its_defaults(options), earlier.preset(command))
    options = request.options
    stored = stored_sets(out)
    settings = earlier.with_its_inputs(request.recorded(), stored, request.inputs)
    files = ["trials", *(f"{method}.json" for method in request.methods)]
    files += [name for stage in request.stages for name in stage.files]
    job = Job(out, partial(load_chosen, options), settings, files, asdict(RetrievalOptions()))
    request.check_against(job.view)

    stages = request.stages + (_added_earlier(request, out) if job.is_resumed else [])
    sets = stored or request.inputs.sets(job.model)
    used = request.inputs.named(earlier.mended(sets, request.inputs))
    transfer_names = enumerate(request.inputs.transfer_names())
    inputs = StageInputs(
        model=job.model,
        options=options,
        preset=request.preset,
        sets=used,
        transfer={name: used[f"{TRANSFER}{index}"] for index, name in transfer_names},
        scores=Scores(request.given),
        chosen=request.rankings,
        detectors=request.detectors,
    )
    for note in request.inputs.held_out_note():
        job.show(note)

    report = Report(
        f"Retrieval heads of {options.model_name}",
        " ".join([_LEAD, *request.inputs.described(used)]),
        describe_scores(inputs) if request.given else [],
        _shown_settings(settings, options) | {"stages": [x.name for x in stages]} | job.about,
    )
    job.run(stages, inputs, report=report, sets=sets)


def _added_earlier(request: RunRequest, folder: Path) -> list[Stage]:
    """A run's report keeps what an earlier `--also` added to it."""
    if len(request.preset.stages) == 1:
        return []
    others = [stage for stage in EXTRAS if stage not in request.stages]
    return [stage for stage in others if (folder / stage.files[-1]).exists()]


def _shown_settings(settings: Mapping[str, Any], options: RetrievalOptions) -> dict[str, Any]:
    """Files by their names, which say more to a reader than their digests."""
    shown = {name: value for name, value in settings.items() if name not in ("scores", "others")}
    for name in ("trials", "facts", "haystack", "lens"):
        if path := getattr(options, name):
            shown[name] = Path(path).name
    return shown
