"""A job, from settings to a folder of results."""

from dataclasses import asdict, replace
from hashlib import sha256
from pathlib import Path
from typing import Any

from locos_tl.errors import one_of
from locos_tl.heads import as_head
from locos_tl.model.check import connect
from locos_tl.model.decode import Limits
from locos_tl.model.network import Network
from locos_tl.retrieval.causal.ablation_study import Design, named, require_same_model
from locos_tl.retrieval.data.trial_files import read_trials
from locos_tl.retrieval.data.trials import Trials, as_jsonl, digest
from locos_tl.retrieval.job.inputs import Inputs
from locos_tl.retrieval.job.settings import EXTRAS, Settings
from locos_tl.retrieval.job.stages import STAGES, Run, describe_scores
from locos_tl.retrieval.score import detectors
from locos_tl.retrieval.score.lens import TunedLens
from locos_tl.retrieval.score.scoring import Scores
from locos_tl.runs.folder import RunFolder
from locos_tl.runs.launch import DEFAULT_MODEL, Launch
from locos_tl.scores.convert import load_several

_PAPER_K = (0, 1, 5, 10, 20, 50, 100)
_LEAD = (
    "LOCOS scores a head by what it writes toward the answer from the needle, less what it writes "
    "from as many other tokens. It sees only a head's direct path to the logit, which favours late "
    "layers. Layers and heads count from 0."
)


class Job:
    """Creating one checks everything that can be checked before a model is loaded."""

    def __init__(self, settings: Settings) -> None:
        s = self.settings = settings
        self.limits = Limits(s.max_new_tokens, s.thinking_budget)
        self.design = Design(s.k, s.site, s.mode, seed=s.seed)
        self.given = named(load_several(s.scores)) if s.scores else {}
        self.lens = TunedLens.load(s.lens) if s.lens else None
        self.methods = self._methods() if "score" in s.stages else {}
        for name in s.rankings or []:
            one_of("ranking", name, self.methods)
        usual: list[str] = [name for name in ("locos", "attention") if name in self.methods]
        usual += [name for name in self.methods if name not in usual and s.command == "paper"]
        self.rankings = list(self.given) or s.rankings or usual or list(self.methods)
        theirs = (scores.meta.get("model") for scores in self.given.values())
        self.model_name = s.model or next(filter(None, theirs), DEFAULT_MODEL)
        self.inputs = Inputs(s)

    def _methods(self) -> dict[str, detectors.Detector]:
        s, names = self.settings, self.settings.methods
        if s.command == "paper" and names is None:
            names = [x for x in detectors.DETECTORS if not (s.teacher_force and x == "contrastive")]
        methods = detectors.resolve(names, s.teacher_force)
        return methods | ({self.lens.__name__: self.lens} if self.lens else {})

    def _identity(self) -> dict[str, Any]:
        """The settings with defaults filled in, and files by their content.

        Experiments have files of their own, so `--also` may add one to a finished run.
        """
        lens = self.lens and sha256(self.lens.weights.numpy().tobytes()).hexdigest()[:12]
        return (
            asdict(self.settings)
            | self.inputs.identity
            | {
                "model": self.model_name,
                "methods": list(self.methods),
                "rankings": self.rankings,
                "k": self.design.k,
                "scores": [digest(repr(scores.values.tolist())) for scores in self.given.values()],
                "lens": lens,
                "also": None,
            }
        )

    def _check_against(self, net: Network) -> None:
        total = net.n_layers * net.n_heads
        if self.settings.command == "paper" and self.design.k is None:
            self.design = replace(self.design, k=[k for k in _PAPER_K if k <= total])
        self.design.counts(net)
        for name, ranking in self.given.items():
            require_same_model(net, name, ranking)
        if self.lens:
            self.lens._require_fit(net)
        if self.settings.sender:
            as_head(self.settings.sender, (net.n_layers, net.n_heads))

    def _sets(self, folder: RunFolder, model: Any) -> dict[str, Trials]:
        """The folder's stored trials, which a later release might not make alike; or new ones."""
        stored = {
            x: folder.path / "trials" / f"{x}.jsonl" for x in folder.inputs() if x != "weights"
        }
        if stored and all(path.exists() for path in stored.values()):
            return {name: read_trials(path) for name, path in stored.items()}
        return self.inputs.sets(model)

    def run(self, launch: Launch) -> None:
        """Run or resume. Each result is shown as soon as it is on disk."""
        s, identity, stages = self.settings, self._identity(), self.settings.stages
        outputs = [name for stage in stages for name in STAGES[stage][1].split()]
        folder = launch.folder(identity, ["trials", *(f"{x}.json" for x in self.methods), *outputs])
        if s.command in ("run", "paper"):  # the report keeps what was added earlier
            stages += [
                x
                for x in EXTRAS
                if x not in stages
                and folder.inputs()
                and (launch.out / STAGES[x][1].split()[-1]).exists()
            ]
        model = launch.load(self.model_name, s.revision, s.dtype)
        net = connect(model)
        self._check_against(net)
        sets, about = self._sets(folder, model), net.describe()
        digests = {name: digest(as_jsonl(trials)) for name, trials in sets.items()}
        with folder.claimed({"weights": about["fingerprint"]} | digests):
            for name, trials in sets.items():
                launch.keep(f"trials/{name}.jsonl", trials)
            run = Run(
                s,
                launch,
                launch.work(folder),
                model,
                sets,
                self.methods,
                Scores(self.given),
                self.rankings,
                self.inputs.transfer_names,
                self.design,
                self.limits,
            )
            sections = describe_scores(run) if self.given else []
            for stage in stages:
                sections += STAGES[stage][0](run)
            sections.sort(key=lambda section: section.title in ("One prompt", "Other methods"))
            files = {
                k: Path(v).name for k in ("trials", "haystack", "lens") if (v := getattr(s, k))
            }
            shown = identity | about | files | {"scores": None, "others": None, "also": stages}
            launch.report(f"Retrieval heads of {self.model_name}", _LEAD, sections, shown)
