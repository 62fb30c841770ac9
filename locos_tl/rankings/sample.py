"""What stands behind a method's scores: each trial's own, and where they came from."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, TypedDict

import torch
from jaxtyping import Float, Int
from torch import Tensor

from locos_tl.errors import InputError, first_line, one_of
from locos_tl.maths.contribution import pool
from locos_tl.maths.statistics import Groups, numbered_groups
from locos_tl.model.view.identity import ModelInfo

KV_GROUP = "KV group"
DELTANET_HEAD = "DeltaNet head"


class ScoresMeta(ModelInfo, total=False):
    """The keys of `HeadScores.meta` that mean something to us."""

    data: str
    seed: int
    template: str
    versions: dict[str, str]
    notes: list[str]
    teacher_force: bool
    max_new_tokens: int
    thinking_budget: int
    end_at: str
    positions: str  # of patching
    corruption: str
    unit: str  # "head", "KV group" or "DeltaNet head"
    n_heads: int
    sink_size: int  # of a DuoAttention file
    recent_size: int
    source: dict[str, Any]  # what another tool's file said of itself


class TrialRecord(TypedDict, total=False):
    """One trial, scored or not."""

    id: str
    answer: str
    generation: str
    verdict: str
    steps: int  # 0 if it was not scored
    prompt_tokens: int
    ties: list[str]  # digests of what it must not share with a held-out trial
    group: str  # the trials that it is resampled with
    corrupted: str  # in patching: what replaced the needle, the rival answer, and the damage
    corruption: str  # "fact", "filler" or "given"
    against: str
    gap: float | None


@dataclass(frozen=True, eq=False)
class Sample:
    """`records` covers every trial; `per_trial` those whose record has answer steps."""

    per_trial: Float[Tensor, "trial layer head"]
    records: Sequence[TrialRecord]
    weighting: str  # "steps" pools all answer steps; "trials" counts every trial once

    def __post_init__(self) -> None:
        one_of("weighting", self.weighting, ("steps", "trials"))
        if len(self.scored) != len(self.per_trial):
            raise InputError(
                f"{len(self.per_trial)} rows of scores for {len(self.scored)} scored trials."
            )

    @cached_property
    def scored(self) -> list[TrialRecord]:
        return [record for record in self.records if record["steps"] > 0]

    @cached_property
    def steps(self) -> Int[Tensor, " trial"]:
        return torch.tensor([record["steps"] for record in self.scored])

    @property
    def weights(self) -> Float[Tensor, " trial"]:
        return self.steps.float() if self.weighting == "steps" else torch.ones(len(self.steps))

    @property
    def mean(self) -> Float[Tensor, "layer head"]:
        return pool(self.per_trial, self.weights)

    @cached_property
    def groups(self) -> Groups | None:
        """Where a file records no groups, a trial's first tie, its needle, stands in for one."""
        names = [record.get("group") or record.get("ties", [""])[0] for record in self.scored]
        return numbered_groups(names)


def finite(values: Any, what: str, layout: str) -> Tensor:
    """Numbers as a float32 tensor on the CPU, with the dimensions that `layout` names."""
    try:
        tensor = torch.as_tensor(values).detach().to("cpu", torch.float32, copy=True)
    except (TypeError, ValueError, RuntimeError) as error:
        raise InputError(f"{what} must be numbers, {layout}: {first_line(error)}.") from error
    if tensor.ndim != len(layout.split("×")) or not tensor.numel():
        raise InputError(f"{what} must be {layout}, not of shape {tuple(tensor.shape)}.")
    if not tensor.isfinite().all():
        raise InputError(f"{what} hold NaN or infinity.")
    return tensor
