"""`Ranking`: an order of heads by their scores; and the sample of trials behind those scores."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import product
from typing import Any, TypedDict, cast

import torch
from jaxtyping import Float, Int
from torch import Tensor

from locos_tl.errors import InputError, checked_seed, first_line, one_of, whole_number
from locos_tl.heads import Head, KVGroup
from locos_tl.maths import statistics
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
    """The trials behind some scores. `records` has all, `per_trial` those with answer steps."""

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
        """Each scored trial's group. Where a file records none, a trial's needle stands in."""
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


class Ranking:
    """A score for each head, as a head file holds it. `HeadScores` adds tables and figures."""

    def __init__(
        self,
        values: Float[Tensor, "layer head"],
        *,
        method: str = "custom",
        meta: Mapping[str, Any] | None = None,
        sample: Sample | None = None,
    ) -> None:
        self.values = finite(values, f"The scores of {method!r}", "layer × head")
        self.method = method
        self.meta = cast(ScoresMeta, dict(meta or {}))
        self.sample = sample

    @property
    def unit(self) -> str:
        """What a column is: "head", "KV group" or "DeltaNet head"."""
        unit = self.meta.get("unit")
        return unit if unit in (KV_GROUP, DELTANET_HEAD) else "head"

    @property
    def layers(self) -> list[int]:
        """The layers that have heads."""
        headless = self.meta.get("headless_layers", [])
        return [layer for layer in range(len(self.values)) if layer not in headless]

    @property
    def ranked_values(self) -> Float[Tensor, " head"]:
        """The scores in the layers that have heads, in the model's order."""
        return self.values[self.layers].flatten()

    @property
    def blanked(self) -> Float[Tensor, "layer head"]:
        """The scores for a figure, with NaN in the layers that have no heads."""
        values = self.values.clone()
        values[self.meta.get("headless_layers", [])] = torch.nan
        return values

    @property
    def seed(self) -> int:
        return checked_seed(self.meta.get("seed", 0))

    @property
    def order(self) -> list[Head]:
        """Every head, best first. A seeded draw breaks ties."""
        kind = KVGroup if self.unit == KV_GROUP else Head
        heads = [kind(*pair) for pair in product(self.layers, range(self.values.shape[1]))]
        return [
            heads[index] for index in statistics.ranking(self.ranked_values, self.seed).tolist()
        ]

    @property
    def all_tied(self) -> bool:
        values = self.ranked_values
        return len(values) > 1 and bool(values.min() == values.max())

    def checked_k(self, k: int, minimum: int = 0) -> int:
        count = len(self.ranked_values)
        if whole_number("k", k, minimum) > count:
            raise InputError(f"k={k} is more than the model's {count} heads.")
        return int(k)

    def tie_notes(self, ks: list[int], *, bottom: bool = False) -> list[str]:
        """A sentence if the top k, for any of these k, owes some of its heads to a draw."""
        ks = [k for k in ks if k]
        if ks and self.all_tied:
            reason = (
                ", as it is when the answer is not in the needle" if self.method == "wu" else ""
            )
            return [
                f"{self.method} is {self.ranked_values[0]:g} for every head{reason}: its "
                "ranking is a seeded random draw."
            ]
        values = -self.ranked_values if bottom else self.ranked_values
        for k in sorted(ks, reverse=True):
            chances = statistics.top_k_chances(values, k)
            drawn = k - int((chances == 1).sum())
            if drawn:
                tied = int(((chances > 0) & (chances < 1)).sum())
                return [
                    f"{self.method} ties {tied} {self.unit}s at the edge of its "
                    f"{'bottom' if bottom else 'top'} {k}, so a seeded draw chose {drawn} of the "
                    f"{k}."
                ]
        return []
