"""A command, from its options to a folder of results."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from locos_tl.data.trial_files import read_trials
from locos_tl.data.trials import Trials, as_jsonl
from locos_tl.errors import NoGapError
from locos_tl.io.files import digest
from locos_tl.jobs.migrations import Earlier
from locos_tl.jobs.retrieval.inputs import TRANSFER
from locos_tl.jobs.retrieval.request import Request
from locos_tl.jobs.retrieval.stage import Findings, Stage, StageInputs
from locos_tl.jobs.retrieval.stages.score import describe_scores
from locos_tl.model.view.protocol import Model
from locos_tl.retrieval.scoring.by_method import Scores
from locos_tl.runs.folder import saved_run
from locos_tl.runs.ledger import resumable
from locos_tl.runs.opening import Run
from locos_tl.runs.output import Output
from locos_tl.runs.report import Report, Section
from locos_tl.runs.runner import BatchOptions

_LEAD = (
    "Which attention heads carry an answer out of the prompt? The needle is the part of a prompt "
    "that holds the answer, and φ is what one head writes toward the answer from one token. LOCOS "
    "scores a head by its φ from the needle, less that from as many other tokens. It sees only a "
    "head's direct path to the logit, which favours late layers. Layers and heads count from 0: "
    "L23H4 is head 4 of layer 23."
)


def run_stages(
    command: str, options: Mapping[str, Any], output: Output, batch_options: BatchOptions
) -> None:
    """Run or resume. Each result is shown, and joins the report, as soon as it is on disk."""
    earlier = Earlier(output.folder)
    request = Request(command, earlier.with_its_defaults(options), earlier.preset(command))
    stored = stored_sets(output.folder)
    settings = earlier.with_its_trials(request.recorded(), stored, request.inputs)
    files = ["trials", *(f"{method}.json" for method in request.methods)]
    files += [name for stage in request.stages for name in stage.files]
    run = Run(output, request.model.load, settings, files, request.defaults())
    request.check_against(run.view)
    stages = request.stages + (_added_earlier(request, output.folder) if run.saved else [])

    sets = stored or request.inputs.sets(run.model)
    inputs = _stage_inputs(request, run.model, earlier.mended(sets, request.inputs), batch_options)
    title = f"Retrieval heads of {request.model.name}"
    lead = " ".join([_LEAD, *request.inputs.described(inputs.sets)])
    about = _shown_settings(settings, options) | {"stages": [x.name for x in stages]} | run.about
    with run.claimed({name: digest(as_jsonl(trials)) for name, trials in sets.items()}) as journal:
        for name, trials in sets.items():
            output.keep(f"trials/{name}.jsonl", trials)
        for note in request.inputs.held_out_note():
            output.show(note)
        sections = describe_scores(inputs) if request.given else []
        sentences: list[str] = []
        for place, stage in enumerate(stages):
            with resumable(journal, earlier.inheritance(stage.name, stored)):
                try:
                    findings = stage.run(inputs, request.configs[stage.name])
                except NoGapError as error:
                    if len(stages) == 1:
                        raise
                    refusal = f"{stage.title} could not be measured. {error}"  # the others go on
                    findings = Findings({}, [refusal], [Section(stage.title, [refusal])], [refusal])
            inputs = replace(inputs, **findings.handed_on)
            for name, result in findings.files.items():
                output.keep(name, result)
            for result in findings.printed:
                output.show(result)
            sections += findings.sections
            sentences = [*findings.doubts, *sentences, *findings.sentences]
            pending = [later.title for later in stages[place + 1 :]]
            output.publish(Report(title, lead, sections, about, pending, sentences))


def _stage_inputs(
    request: Request, model: Model, sets: dict[str, Trials], batch_options: BatchOptions
) -> StageInputs:
    sets = request.inputs.named(sets)
    transfer_names = enumerate(request.inputs.transfer_names())
    return StageInputs(
        model=model,
        sets=sets,
        transfer={name: sets[f"{TRANSFER}{index}"] for index, name in transfer_names},
        scores=Scores(request.given),
        chosen=request.rankings,
        asking=request.inputs.asking,
        preset=request.preset,
        batch_options=batch_options,
    )


def stored_sets(folder: Path) -> dict[str, Trials]:
    """The folder's own trials, which a later release might not make alike."""
    saved = saved_run(folder)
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
