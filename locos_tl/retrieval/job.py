"""The main job, from settings to files: score, ablate, report."""

from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass, fields
from pathlib import Path
from typing import Any

from locos_tl.errors import InputError, one_of
from locos_tl.files import read_text, write_csv, write_text
from locos_tl.head_scores import HeadScores
from locos_tl.model.check import connect
from locos_tl.model.decode import Limits
from locos_tl.model.loading import load
from locos_tl.model.stream import Plan
from locos_tl.model.text import Codec
from locos_tl.retrieval import detectors, tasks
from locos_tl.retrieval.ablation_study import Design, require_same_model, study
from locos_tl.retrieval.attribution import attribute
from locos_tl.retrieval.curve import AblationCurve
from locos_tl.retrieval.prompts import tokenise
from locos_tl.retrieval.report import render
from locos_tl.retrieval.run_folder import RunFolder
from locos_tl.retrieval.scoring import Scores, score
from locos_tl.retrieval.trial_files import read_trials
from locos_tl.retrieval.trials import Trials, as_jsonl, digest
from locos_tl.work import Work, out_of_memory, ranks

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
_BUILT_IN = {
    "task": "inference",
    "n": tasks.N,
    "lengths": None,
    "depths": None,
    "haystack": None,
    "distractors": 2,
    "rival": False,
}


@dataclass(frozen=True)
class Settings:
    """All that can change a result. None stands for a default that depends on the rest."""

    command: str
    model: str | None
    revision: str | None
    dtype: str
    trials: Path | None
    task: str | None
    n: int | None
    lengths: list[int] | None
    depths: list[float] | None
    haystack: Path | None
    distractors: int | None
    rival: bool | None
    chat: bool
    thinking: bool
    answer_prefix: str
    max_new_tokens: int
    thinking_budget: int
    seed: int
    methods: list[str] | None = None
    teacher_force: bool = False
    rankings: list[str] | None = None
    k: list[int] | None = None
    site: str = "query"
    mode: str = "mean"
    scores: list[Path] | None = None
    calibrate_on: Path | None = None


class Job:
    """Creating one checks everything that can be checked before a model is loaded."""

    def __init__(self, settings: Settings) -> None:
        s = self.settings = settings
        self.limits = Limits(s.max_new_tokens, s.thinking_budget)
        self.design = Design(s.k, s.site, s.mode, seed=s.seed)
        self.given = _read_scores(s.scores or [])
        self.methods = (
            [] if s.command == "ablate" else list(detectors.resolve(s.methods, s.teacher_force))
        )
        usual = [name for name in ("locos", "attention") if name in self.methods]
        self.rankings = list(self.given) or s.rankings or usual or self.methods
        for name in s.rankings or []:
            one_of("ranking", name, self.methods)
        named = (scores.meta.get("model") for scores in self.given.values())
        self.model_name = s.model or next(filter(None, named), DEFAULT_MODEL)
        chosen = {name: getattr(s, name) for name in _BUILT_IN if getattr(s, name) is not None}
        self.built_in: dict[str, Any] = {} if s.trials else _BUILT_IN | chosen
        self.own = self._read_own_trials(s.trials, chosen) if s.trials else self._check_built_in()

    def _check_built_in(self) -> dict[str, Trials]:
        s, b = self.settings, self.built_in
        if s.answer_prefix or s.calibrate_on:
            raise InputError(
                "--answer-prefix and --calibrate-on go with --trials: built-in tasks have theirs."
            )
        b["lengths"], b["depths"] = tasks.check_options(
            b["task"], b["n"], b["lengths"], b["depths"], s.seed, b["distractors"], b["rival"]
        )
        if b["n"] < 2:
            raise InputError("--n must be at least 2: half of the trials are held out.")
        b["haystack"] = s.haystack and read_text(s.haystack)
        return {}

    def _read_own_trials(self, path: Path, built_in: Mapping[str, Any]) -> dict[str, Trials]:
        s = self.settings
        if built_in:
            raise InputError(
                f"--{next(iter(built_in))} shapes the built-in tasks: drop it, or drop --trials."
            )
        if s.answer_prefix and (s.thinking or not s.chat):
            raise InputError(
                "--answer-prefix needs --chat and no --thinking; a plain prompt can end in it."
            )
        trials = read_trials(path)
        if s.command == "score":
            return {"fit": trials}
        if s.calibrate_on:
            return {"fit": read_trials(s.calibrate_on), "held_out": trials}
        if s.command == "ablate" and s.mode == "zero":  # nothing to calibrate
            return {"held_out": trials}
        return dict(zip(("fit", "held_out"), trials.split(), strict=True))

    def _identity(self) -> dict[str, Any]:
        """The settings with defaults filled in, and files by their content."""
        s, haystack = self.settings, self.built_in.get("haystack")
        return (
            asdict(s)
            | self.built_in
            | {
                "model": self.model_name,
                "trials": {name: digest(as_jsonl(trials)) for name, trials in self.own.items()}
                or None,
                "haystack": haystack and digest(haystack),
                "methods": self.methods,
                "rankings": self.rankings,
                "k": self.design.k,
                "scores": [digest(read_text(path)) for path in s.scores or []],
                "calibrate_on": bool(s.calibrate_on),
            }
        )

    def _trials(self, model: Any) -> dict[str, Trials]:
        s, sets = self.settings, self.own
        if not sets:
            made = tasks.make_trials(
                model, **self.built_in, seed=s.seed, chat=s.chat, thinking=s.thinking
            )
            sets = dict(zip(("fit", "held_out"), made.split(), strict=True))
        elif s.chat or s.thinking:
            options = {"thinking": s.thinking, "answer_prefix": s.answer_prefix}
            sets = {name: trials.as_chat(model, **options) for name, trials in sets.items()}  # type: ignore[arg-type]
        for (
            trials
        ) in sets.values():  # a held-out prompt that is too long should not wait for its turn
            tokenise(Codec(connect(model)), trials)
        return sets

    def run(
        self,
        out: Path,
        device: str | None,
        device_map: str | None,
        plan: Plan,
        progress: bool,
        show: Callable[[object], None],
    ) -> None:
        """Run or resume in `out`. `show` gets each result as soon as it is on disk."""
        s, group = self.settings, ranks()
        rank = group.process_index if group else 0
        if group and (device_map or device not in (None, group.device.type)):
            raise InputError(
                "The launcher gives each process its device: drop --device and --device-map."
            )
        folder = RunFolder(out, self._identity(), [f"{name}.json" for name in self.methods], rank)
        place = group.device.type if group else device
        model = load(
            self.model_name, device=place, dtype=s.dtype, revision=s.revision, device_map=device_map
        )
        net = connect(model)
        self.design.counts(net)
        for name, ranking in self.given.items():
            require_same_model(net, name, ranking)
        work = Work(plan, progress, folder.journal, group)

        with folder.claimed(net.describe()["fingerprint"], lambda: self._trials(model)) as sets:
            scores, curve = Scores(self.given), None
            if self.methods:
                scores = score(
                    model, sets["fit"], self.methods, s.teacher_force, self.limits, s.seed, work
                )
            lead = scores["locos" if "locos" in self.rankings else self.rankings[0]]
            if self.methods and not rank:
                for name, result in scores.items():
                    result.save(out / f"{name}.json")
                show(lead)
            if s.command != "score":
                ranked = {name: scores[name] for name in self.rankings}
                curve = study(
                    model, sets["held_out"], ranked, sets.get("fit"), self.design, self.limits, work
                )
            if rank:
                return
            if curve is not None:
                write_csv(out / "ablation.csv", curve.to_frame())
                write_csv(out / "generations.csv", curve.trials)
                show(curve)
            example = self._example(model, sets, lead, curve)
            write_text(
                out / "report.html",
                render(scores, lead, curve, example, net.describe() | self._shown()),
            )
            show(f"Report: {out / 'report.html'}")

    def _shown(self) -> dict[str, Any]:
        """The settings for the report, with files by name."""
        paths = {
            f.name: value.name
            for f in fields(self.settings)
            if isinstance(value := getattr(self.settings, f.name), Path)
        }
        unused = ("site", "mode", "rankings") if self.settings.command == "score" else ()
        return {k: v for k, v in (self._identity() | paths).items() if k not in ("scores", *unused)}

    def _example(
        self, model: Any, sets: Mapping[str, Trials], lead: HeadScores, curve: AblationCurve | None
    ) -> str | None:
        """The shortest prompt that was answered correctly, coloured by the top heads' φ."""
        if curve is None:
            trials, right = sets["fit"], set(lead.trials.query("steps > 0")["id"])
        else:
            trials, right = (
                sets["held_out"],
                set(curve.trials.query("method == 'none' and accuracy == 1")["id"]),
            )
        _, trial = min(
            enumerate(trials), key=lambda x: ((x[1].id or str(x[0])) not in right, len(x[1].prompt))
        )
        try:
            view = attribute(
                model, trial, teacher_force=self.settings.teacher_force, **asdict(self.limits)
            )
        except (RuntimeError, MemoryError) as error:
            if not out_of_memory(error):
                raise
            return None
        return view.to_html(heads=lead._ranking()[:10])


def _read_scores(paths: list[Path]) -> dict[str, HeadScores]:
    """By method name, or by path where two files hold the same method."""
    loaded = [HeadScores.load(path) for path in paths]
    methods = [scores.method for scores in loaded]
    return {
        scores.method if methods.count(scores.method) == 1 else str(path): scores
        for path, scores in zip(paths, loaded, strict=True)
    }
