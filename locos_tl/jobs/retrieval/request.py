"""What a command was asked for, checked as far as it can be without a model."""

from collections.abc import Mapping
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from locos_tl.errors import InputError, one_of
from locos_tl.io.files import digest
from locos_tl.jobs.configs import defaults_of, from_options
from locos_tl.jobs.retrieval import stages
from locos_tl.jobs.retrieval.inputs import TrialInputs, Use
from locos_tl.jobs.retrieval.presets import Preset
from locos_tl.jobs.retrieval.stage import Stage
from locos_tl.jobs.retrieval.stages.score import ScoreConfig
from locos_tl.model.view.model_view import ModelView
from locos_tl.rankings.fit import require_fit
from locos_tl.rankings.head_scores import HeadScores, load_several
from locos_tl.retrieval.causal.rankings import named, ties_behind
from locos_tl.runs.model_choice import ModelChoice

_ON_SCORING_TRIALS = ("score", "direct-path", "patch")  # commands that hold nothing out
_NOT_EXTRAS = ("score", "ablate", "transfer")


class Request:
    def __init__(self, command: str, options: Mapping[str, Any], preset: Preset) -> None:
        self.command = command
        self.preset = preset
        self.known = {stage.name: stage for stage in stages.STAGES}
        self.stages = self._stages(options)
        self.configs: dict[str, Any] = {
            name: from_options(x.config, options) for name, x in self.known.items()
        }
        paths: list[Path] = options.get("scores") or []
        self.given: dict[str, HeadScores] = named(load_several(paths)) if paths else {}
        scoring: ScoreConfig = self.configs["score"]
        self.methods = list(scoring.detectors(preset)) if "score" in preset.stages else []
        self.rankings = self._rankings(options.get("rankings"))
        self.model = from_options(ModelChoice, options)
        if self.model.model is None:
            theirs = (scores.meta.get("model") for scores in self.given.values())
            self.model = replace(self.model, model=next(filter(None, theirs), None))
        self.inputs = TrialInputs(
            options, preset, self._use(options), ties_behind(self.given.values())
        )

    @property
    def extras(self) -> list[Stage]:
        """The stages that `--also` can add."""
        return [stage for name, stage in self.known.items() if name not in _NOT_EXTRAS]

    def _stages(self, options: Mapping[str, Any]) -> list[Stage]:
        names = list(self.preset.stages)
        for name in options.get("also") or ():
            one_of("experiment", name, [stage.name for stage in self.extras])
            names.append(name)
        if options.get("transfer"):
            names.append("transfer")
        elif "transfer" in names:
            raise InputError(
                "Give --transfer a MuSiQue, BABILong or PopQA file, or any other trials."
            )
        return [self.known[name] for name in dict.fromkeys(names)]

    def _rankings(self, asked: list[str] | None) -> list[str]:
        if self.given:
            return list(self.given)
        for name in asked or []:
            one_of("ranking", name, self.methods)
        usual: list[str] = [name for name in ("locos", "attention") if name in self.methods]
        if self.preset.rank_every_method or not usual:
            usual += [name for name in self.methods if name not in usual]
        return asked or usual

    def _use(self, options: Mapping[str, Any]) -> Use:
        if self.command in _ON_SCORING_TRIALS:
            return "fit"
        has_means = options.get("calibrate_on") or options.get("mode") == "zero"
        if self.given and (has_means or self.command in ("cache", "steer")):
            return "held_out"
        return "both"

    def recorded(self) -> dict[str, Any]:
        """The settings with defaults filled in, and files by their content.

        Every stage's config is among them, so that `--also` may add a stage to a finished run.
        """
        asking = self.inputs.asking
        settings: dict[str, Any] = {"command": self.command, **self.model.recorded()}
        settings |= self.inputs.recorded | asdict(asking)
        settings["max_new_tokens"] = asking.limits().max_new_tokens
        settings["ablation_tokens"] = None
        if self.preset.ablation_tokens:
            settings["ablation_tokens"] = asking.limits(self.preset.ablation_tokens).max_new_tokens
        for config in self.configs.values():
            settings |= config.recorded() if hasattr(config, "recorded") else asdict(config)
        settings["methods"] = self.methods
        settings["rankings"] = self.rankings
        settings["scores"] = [digest(repr(x.values.tolist())) for x in self.given.values()]
        return settings

    def defaults(self) -> dict[str, Any]:
        """Of every stage's config, for a folder from before that stage existed."""
        every = [defaults_of(stage.config) for stage in self.known.values()]
        return {name: value for defaults in every for name, value in defaults.items()}

    def check_against(self, view: ModelView) -> None:
        """Refuse what only the model shows to be wrong, before any work is done."""
        for config in self.configs.values():
            if hasattr(config, "check_against"):
                config.check_against(view)
        for name, scores in self.given.items():
            require_fit(view, name, scores)
