"""The commands about retrieval heads: a request is checked, and then its stages are run."""

from collections.abc import Mapping
from dataclasses import asdict, replace
from functools import partial
from hashlib import sha256
from pathlib import Path
from typing import Any

from locos_tl.causal.calibration import check_options
from locos_tl.causal.head_patching import POSITIONS
from locos_tl.causal.rankings import checked_counts, counts_for, named, ties_behind
from locos_tl.circuits.finding import MAX_STEPS
from locos_tl.data.corruption import KINDS
from locos_tl.errors import InputError, checked_seed, one_of, whole_number
from locos_tl.io.files import digest
from locos_tl.jobs.job import Job, Stage, load_chosen, stored_sets
from locos_tl.jobs.migrations import Earlier
from locos_tl.jobs.options import RetrievalOptions
from locos_tl.jobs.presets import Preset, limits_of
from locos_tl.jobs.score_stage import StageInputs, describe_scores
from locos_tl.jobs.stages import STAGES
from locos_tl.jobs.trial_inputs import TRANSFER, TrialInputs, Use
from locos_tl.model.running.batch import Batching
from locos_tl.model.view.model_view import ModelView
from locos_tl.rankings.head_scores import HeadScores, load_several, require_fit
from locos_tl.runs.folder import Report
from locos_tl.scoring.detectors import Detector, resolve
from locos_tl.scoring.lens import TunedLens, require_lens_fit
from locos_tl.scoring.score_heads import Scores
from locos_tl.scoring.tracing import NEEDLES
from locos_tl.uses.compression import KEEP, checked_shares
from locos_tl.uses.steering_curve import STRENGTHS, checked_strengths

EXTRAS = [x for x in STAGES if x.name not in ("score", "ablate", "transfer")]  # for `--also`
_ON_SCORING_TRIALS = ("score", "direct-path", "patch")  # commands that hold nothing out
_CHANGE_NO_RESULT = ("device", "device_map", "quiet", "batch_size", "chunk_size", "also")

_LEAD = (
    "Which attention heads carry an answer out of the prompt? The needle is the part of a prompt "
    "that holds the answer, and φ is what one head writes toward the answer from one token. LOCOS "
    "scores a head by its φ from the needle, less that from as many other tokens. It sees only a "
    "head's direct path to the logit, which favours late layers. Layers and heads count from 0: "
    "L23H4 is head 4 of layer 23."
)


class RunRequest:
    """A command's stages, methods, rankings and trials, as its options and its preset give them."""

    def __init__(self, command: str, options: RetrievalOptions, preset: Preset) -> None:
        self.command = command
        self.preset = preset
        self.stages = _stages(options, preset)
        _check(options)
        self.given: dict[str, HeadScores] = (
            named(load_several(options.scores)) if options.scores else {}
        )
        theirs = [scores.meta.get("model") for scores in self.given.values()]
        self.options = replace(options, model=next(filter(None, [options.model, *theirs]), None))

        self._lens = TunedLens.load(options.lens) if options.lens else None
        self.detectors = self._detectors() if "score" in preset.stages else {}
        self.methods = list(self.detectors)
        self.rankings = self._rankings()
        self.inputs = TrialInputs(options, preset, self._use(), ties_behind(self.given.values()))

    def _detectors(self) -> dict[str, Detector]:
        options, preset = self.options, self.preset
        usual = [x for x in preset.methods if not (options.teacher_force and x == "contrastive")]
        chosen = resolve(
            usual if options.methods is None else options.methods, options.teacher_force
        )
        chosen |= {name: variant for name, variant in preset.variants.items() if name in chosen}
        if self._lens:
            chosen[self._lens.__name__] = Detector(partial(preset.lens_score, self._lens))
        return chosen

    def _rankings(self) -> list[str]:
        if self.given:
            return list(self.given)
        for name in self.options.rankings or []:
            one_of("ranking", name, self.methods)
        usual: list[str] = [name for name in ("locos", "attention") if name in self.methods]
        if self.preset.rank_every_method or not usual:
            usual += [name for name in self.methods if name not in usual]
        return self.options.rankings or usual

    def _use(self) -> Use:
        if self.command in _ON_SCORING_TRIALS:
            return "fit"
        has_means = self.options.calibrate_on or self.options.mode != "mean"
        if self.command in ("cache", "steer") or (self.given and has_means):
            return "held_out"
        return "both"

    def recorded(self) -> dict[str, Any]:
        """The settings with defaults filled in, and files by their content.

        Every stage's options are among them, so that `--also` may add a stage to a finished run.
        """
        options = self.options
        settings: dict[str, Any] = {"command": self.command}
        settings |= {
            name: x for name, x in asdict(options).items() if name not in _CHANGE_NO_RESULT
        }
        settings |= options.model_settings() | self.inputs.recorded
        settings["max_new_tokens"] = limits_of(options).max_new_tokens
        usual_tokens = self.preset.ablation_tokens
        settings["ablation_tokens"] = (
            usual_tokens and limits_of(options, usual_tokens).max_new_tokens
        )
        settings["k"] = options.k and checked_counts(options.k)
        if self._lens:
            settings["lens"] = sha256(self._lens.weights.numpy().tobytes()).hexdigest()[:12]
        settings["methods"] = self.methods
        settings["rankings"] = self.rankings
        settings["scores"] = [digest(repr(x.values.tolist())) for x in self.given.values()]
        return settings

    def check_against(self, view: ModelView) -> None:
        """Refuse what only the model shows to be wrong, before any work is done."""
        if self._lens:
            require_lens_fit(view, self._lens)
        counts_for(view, self.options.k)
        if self.options.sender:
            view.checked_heads(self.options.sender)
        for name, scores in self.given.items():
            require_fit(view, name, scores)


def _stages(options: RetrievalOptions, preset: Preset) -> list[Stage]:
    names = list(preset.stages)
    for name in options.also or ():
        one_of("experiment", name, [stage.name for stage in EXTRAS])
        names.append(name)
    if options.transfer:
        names.append("transfer")
    elif "transfer" in names:
        raise InputError("Give --transfer a MuSiQue, BABILong or PopQA file, or any other trials.")
    known = {stage.name: stage for stage in STAGES}
    return [known[name] for name in dict.fromkeys(names)]


def _check(options: RetrievalOptions) -> None:
    """Refuse a bad option now, and not after the stages before its own have run."""
    Batching(options.batch_size, options.chunk_size)
    checked_seed(options.seed)
    limits_of(options)
    one_of("needles", options.needles, NEEDLES)
    check_options(options.site, options.mode)
    whole_number("--check-trials", options.check_trials, 1)
    one_of("positions", options.positions, POSITIONS)
    one_of("corruption", options.corruption, KINDS)
    whole_number("--edges", options.edges, 1)
    whole_number("--steps", options.steps, 1, MAX_STEPS)
    whole_number("--transfer-trials", options.transfer_trials, 1)
    checked_shares(options.keep or KEEP, options.sink, options.recent)
    if options.steer_heads is not None:
        whole_number("--steer-heads", options.steer_heads, 1)
    checked_strengths(options.strength or STRENGTHS)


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
    """The stages that an earlier `--also` added, which the report keeps."""
    if len(request.preset.stages) == 1:
        return []
    others = [stage for stage in EXTRAS if stage not in request.stages]
    return [stage for stage in others if (folder / stage.files[-1]).exists()]


def _shown_settings(settings: Mapping[str, Any], options: RetrievalOptions) -> dict[str, Any]:
    """The settings for the report, with files by their names and not their digests."""
    shown = {name: value for name, value in settings.items() if name not in ("scores", "others")}
    for name in ("trials", "facts", "haystack", "lens"):
        if path := getattr(options, name):
            shown[name] = Path(path).name
    return shown
