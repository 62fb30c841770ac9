"""A command, from its options to a folder of results."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from locos_tl.io.files import digest
from locos_tl.model.check import connect
from locos_tl.model.identity import describe
from locos_tl.retrieval.data.trial_files import read_trials
from locos_tl.retrieval.data.trials import Trials, as_jsonl
from locos_tl.retrieval.job import upgrade
from locos_tl.retrieval.job.inputs import TRANSFER
from locos_tl.retrieval.job.presets import preset_for
from locos_tl.retrieval.job.request import Request
from locos_tl.retrieval.job.stage import Materials, Stage
from locos_tl.retrieval.job.stages.score import describe_scores
from locos_tl.retrieval.score.scores import Scores
from locos_tl.runs.folder import VERSION, RunFolder, SavedRun, saved_run
from locos_tl.runs.ledger import resumable
from locos_tl.runs.migrations import inheritance
from locos_tl.runs.output import Output
from locos_tl.runs.report import Report
from locos_tl.runs.runner import Pace

_LEAD = (
    "Which attention heads carry an answer out of the prompt? The needle is the part of a prompt "
    "that holds the answer, and φ is what one head writes toward the answer from one token. LOCOS "
    "scores a head by its φ from the needle, less that from as many other tokens. It sees only a "
    "head's direct path to the logit, which favours late layers. Layers and heads count from 0: "
    "L23H4 is head 4 of layer 23."
)


def run_job(command: str, options: Mapping[str, Any], output: Output, pace: Pace) -> None:
    """Run or resume. Each result is shown, and joins the report, as soon as it is on disk."""
    saved = saved_run(output.folder)
    request = Request(command, options, preset_for(command, saved.version if saved else None))
    stored = _stored_sets(output.folder, saved)
    settings = request.recorded()
    is_earlier = saved is not None and saved.version < VERSION
    if saved and is_earlier and upgrade.has_the_same_trials(stored, request.inputs):
        settings |= {name: saved.settings.get(name) for name in ("trials", "others")}
    outputs = ["trials", *(f"{method}.json" for method in request.methods)]
    outputs += [name for stage in request.stages for name in stage.files]
    folder = RunFolder(output.folder, settings, outputs, request.defaults())
    stages = request.stages + (_added_earlier(request, output.folder) if saved else [])

    model = request.model.load()
    net = connect(model)
    request.check_against(net)
    sets = stored or request.inputs.sets(model)
    to_keep = sets
    if is_earlier:
        sets = request.inputs.without_the_scored(upgrade.with_todays_needles(sets, request.inputs))
    sets = request.inputs.named(sets)
    transfer_names = enumerate(request.inputs.transfer_names())
    materials = Materials(
        model=model,
        sets=sets,
        transfer={name: sets[f"{TRANSFER}{index}"] for index, name in transfer_names},
        scores=Scores(request.given),
        chosen=request.rankings,
        asking=request.inputs.asking,
        preset=request.preset,
        pace=pace,
    )
    digests = {name: digest(as_jsonl(trials)) for name, trials in to_keep.items()}

    title = f"Retrieval heads of {request.model.name}"
    lead = " ".join([_LEAD, *request.inputs.described(sets)])
    shown = _shown_settings(settings, options) | {"stages": [stage.name for stage in stages]}
    with folder.claimed(describe(net), digests) as journal:
        for name, trials in to_keep.items():
            output.keep(f"trials/{name}.jsonl", trials)
        for note in request.inputs.held_out_note():
            output.show(note)
        sections = describe_scores(materials) if request.given else []
        sentences: list[str] = []
        for place, stage in enumerate(stages):
            inherit = inheritance(output.folder, saved, stage.name, upgrade.places_in(stored))
            with resumable(journal, inherit):
                findings = stage.findings(materials, request.configs[stage.name])
            for name, result in findings.files.items():
                output.keep(name, result)
            for result in findings.printed:
                output.show(result)
            sections += findings.sections
            sentences += findings.sentences
            pending = [later.title for later in stages[place + 1 :]]
            about = {**shown, **describe(net)}
            output.publish(Report(title, lead, sections, about, pending, sentences))


def _stored_sets(folder: Path, saved: SavedRun | None) -> dict[str, Trials]:
    """The folder's own trials, which a later release might not make alike."""
    names = [name for name in saved.inputs if name != "weights"] if saved else []
    paths = {name: folder / "trials" / f"{name}.jsonl" for name in names}
    if not all(path.exists() for path in paths.values()):
        return {}
    return {name: read_trials(path, encoding="utf-8") for name, path in paths.items()}


def _added_earlier(request: Request, folder: Path) -> list[Stage]:
    """A run's report keeps what an earlier `--also` added to it."""
    if len(request.preset.stages) == 1:
        return []
    others = [stage for stage in request.extras if stage not in request.stages]
    return [stage for stage in others if (folder / stage.files[-1]).exists()]


def _shown_settings(settings: Mapping[str, Any], options: Mapping[str, Any]) -> dict[str, Any]:
    """Files by their names, which say more to a reader than their digests."""
    shown = {name: value for name, value in settings.items() if name not in ("scores", "others")}
    for name in ("trials", "facts", "haystack", "lens"):
        if options.get(name):
            shown[name] = Path(options[name]).name
    return shown
