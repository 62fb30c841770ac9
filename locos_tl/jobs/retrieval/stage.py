"""A stage is one experiment as the commands run it: a name, a config, outputs and a function."""

import random
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from locos_tl.data.trials import Trials
from locos_tl.jobs.configs import Asking
from locos_tl.jobs.retrieval.presets import Preset
from locos_tl.model.checking.self_check import checked_view
from locos_tl.model.view.protocol import Model
from locos_tl.rankings.head_scores import HeadScores
from locos_tl.retrieval.causal.calibration import Calibrated, calibrate
from locos_tl.retrieval.scoring.by_method import Scores
from locos_tl.runs.report import Section
from locos_tl.runs.runner import BatchOptions, Runner


@dataclass(frozen=True)
class StageInputs:
    """What a stage works on."""

    model: Model
    sets: Mapping[str, Trials]  # "fit" and "held_out", or the one that is needed
    transfer: Mapping[str, Trials]
    scores: Scores  # those that the user gave, until the scoring stage makes some
    chosen: Sequence[str]  # the methods whose rankings are tested
    asking: Asking
    preset: Preset
    batch_options: BatchOptions  # pass it on to an experiment, as `**batch_options`
    _means: dict[tuple[str, str], Calibrated] = field(default_factory=dict)

    @property
    def lead(self) -> HeadScores:
        """LOCOS, or else the first ranking."""
        rankings = self.rankings()
        return rankings.get("locos") or next(iter(rankings.values()))

    def rankings(self, most: int | None = None) -> dict[str, HeadScores]:
        """A costly experiment takes the first few of a run's, and all that the user gave."""
        names = [name for name in self.chosen if name in self.scores] or list(self.scores)
        if "score" in self.preset.stages:
            names = names[:most]
        return {name: self.scores[name] for name in names}

    def sample(self, count: int) -> Trials:
        """A seeded sample of the scoring trials, for what is too costly to run on them all."""
        fit = self.sets["fit"]
        chosen = random.Random(self.asking.seed).sample(range(len(fit)), min(count, len(fit)))
        return Trials(fit[index] for index in sorted(chosen))

    def calibrated(self, site: str, mode: str) -> Calibrated:
        """The means are taken once, for all stages."""
        if (site, mode) not in self._means:
            prompts = self.sets.get("calibration") or self.sets.get("fit")
            if self.preset.calibration_sample:
                prompts = self.sample(self.preset.calibration_sample)
            view = checked_view(self.model)
            bos = self.preset.calibration_bos
            runner = Runner(**self.batch_options)
            self._means[site, mode] = calibrate(view, site, mode, prompts, runner, bos=bos)
        return self._means[site, mode]


@dataclass(frozen=True)
class Findings:
    """What a stage has to show."""

    files: Mapping[str, Any]  # from a file's name to a DataFrame, or to a result that can `save`
    printed: Sequence[Any]
    sections: Sequence[Section]
    sentences: Sequence[str] = ()  # its answer, for the top of the report
    handed_on: Mapping[str, Any] = field(default_factory=dict)  # fields of the later stages' inputs
    doubts: Sequence[str] = ()  # that go before all other findings


@dataclass(frozen=True)
class Stage:
    """One experiment of a command. `run` gets its inputs and the stage's config.

    Attributes:
        config: A dataclass, filled in from the options of its fields' names. It may check them in
            `__post_init__`; have `check_against(view)`; and have `recorded()`, to say how its
            fields stand in `run.json`.
        outputs: The files that it writes, if not `<name>.csv`. The last shows that it has run.
    """

    name: str
    title: str
    run: Callable[[StageInputs, Any], Findings]
    config: type
    outputs: tuple[str, ...] = ()

    @property
    def files(self) -> tuple[str, ...]:
        return self.outputs or (f"{self.name}.csv",)
