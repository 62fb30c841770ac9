"""What the stages of a command about retrieval heads work on."""

import random
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from locos_tl.data.trials import Trials
from locos_tl.jobs.options import RetrievalOptions
from locos_tl.jobs.retrieval.presets import Preset, limits_of
from locos_tl.model.view.protocol import Model
from locos_tl.rankings.head_scores import HeadScores
from locos_tl.retrieval.causal.calibration import Calibrated, calibrate
from locos_tl.retrieval.scoring.by_method import Scores
from locos_tl.retrieval.scoring.detectors import Detector
from locos_tl.runs.runner import Runner


@dataclass
class StageInputs:
    """The model, the options, the trials and the scores. The scoring stage fills in the scores."""

    model: Model
    options: RetrievalOptions
    preset: Preset
    sets: dict[str, Trials]  # "fit" and "held_out", or the one that is needed
    transfer: Mapping[str, Trials]
    scores: Scores
    chosen: Sequence[str]  # the methods whose rankings are tested
    detectors: Mapping[str, Detector]
    _means: Calibrated | None = None

    @property
    def running(self) -> dict[str, Any]:
        """The keyword arguments that every experiment takes."""
        names = ("seed", "batch_size", "chunk_size", "progress")
        return {name: getattr(self.options, name) for name in names}

    def reply_limits(self, usual_tokens: int | None = None) -> dict[str, Any]:
        """The keyword arguments that limit a reply."""
        limits = limits_of(self.options, usual_tokens)
        return {"max_new_tokens": limits.max_new_tokens, "thinking_budget": limits.thinking_budget}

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

    def sample(self, count: int | None = None) -> Trials:
        """A seeded sample of the scoring trials, for costly checks. By default `--check-trials`."""
        fit = self.sets["fit"]
        count = min(count or self.options.check_trials, len(fit))
        chosen = random.Random(self.options.seed).sample(range(len(fit)), count)
        return Trials(fit[index] for index in sorted(chosen))

    def calibrated(self) -> Calibrated:
        """The stand-ins for ablated heads. Their means are taken once, for all stages."""
        if self._means is None:
            prompts = self.sets.get("calibration") or self.sets.get("fit")
            if self.preset.calibration_sample:
                prompts = self.sample(self.preset.calibration_sample)
            runner = Runner(self.model, **self.running)
            site, mode = self.options.site, self.options.mode
            self._means = calibrate(runner, site, mode, prompts, bos=self.preset.calibration_bos)
        return self._means
