"""A model, the public files, and the steps that several studies share."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import locos_tl as lt
from evidence import plan
from locos_tl.curves.curve import Curve
from locos_tl.model import Model


@dataclass
class Lab:
    subject: plan.Subject
    data: Path
    folder: Path  # for this model's work in progress
    max_new_tokens: int = 8

    @cached_property
    def model(self) -> Model:
        return lt.load(self.subject.checkpoint, dtype="float32")

    def kept(self, name: str, make: Callable[[], lt.Trials]) -> lt.Trials:
        """Trials that are slow to make are made once."""
        path = self.folder / f"{name}.jsonl"
        if not path.exists():
            make().save(path)
        return lt.read_trials(path)

    def score(
        self, trials: Iterable[lt.Trial], methods: Sequence[str] = plan.RANKINGS
    ) -> Mapping[str, lt.HeadScores]:
        return lt.score_heads(self.model, trials, methods=methods, **self.options)

    def ablate(
        self,
        fit: lt.Trials,
        held_out: lt.Trials,
        rankings: Mapping[str, lt.HeadScores],
        controls: Sequence[str] = ("random",),
        times: int = 1,
    ) -> Curve:
        """The model's k heads, or so many times as many."""
        return lt.ablation_curve(
            self.model,
            held_out,
            rankings,
            k=[times * self.subject.k],
            calibrate_on=fit[: plan.CALIBRATION],
            controls=controls,
            **self.options,
        )

    @property
    def options(self) -> dict[str, Any]:
        return {"max_new_tokens": self.max_new_tokens, "seed": plan.SEED}
