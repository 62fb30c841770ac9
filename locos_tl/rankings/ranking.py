"""`Ranking`: an order of heads by their scores, with the layers that count and any ties."""

from collections.abc import Mapping
from itertools import product
from typing import Any, cast

import torch
from jaxtyping import Float
from torch import Tensor

from locos_tl.errors import InputError, checked_seed, whole_number
from locos_tl.heads import Head, KVGroup
from locos_tl.maths import statistics
from locos_tl.rankings.sample import DELTANET_HEAD, KV_GROUP, Sample, ScoresMeta, finite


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
