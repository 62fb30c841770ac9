"""From scores to an order of heads: which layers count, and what ties leave to chance."""

from itertools import product
from typing import Protocol

import torch
from jaxtyping import Float
from torch import Tensor

from locos_tl.errors import InputError, checked_seed, whole_number
from locos_tl.heads import Head, KVGroup
from locos_tl.maths import statistics
from locos_tl.rankings.sample import DELTANET_HEAD, KV_GROUP, ScoresMeta


class Scored(Protocol):
    """The part of `HeadScores` that a ranking needs."""

    values: Float[Tensor, "layer head"]
    method: str
    meta: ScoresMeta


def unit_of(scores: Scored) -> str:
    """What a column is: "head", "KV group" or "DeltaNet head"."""
    unit = scores.meta.get("unit")
    return unit if unit in (KV_GROUP, DELTANET_HEAD) else "head"


def layers_of(scores: Scored) -> list[int]:
    """The layers that have heads."""
    headless = scores.meta.get("headless_layers", [])
    return [layer for layer in range(len(scores.values)) if layer not in headless]


def ranked_values(scores: Scored) -> Float[Tensor, " head"]:
    """The scores of those layers, in the model's order."""
    return scores.values[layers_of(scores)].flatten()


def blanked(scores: Scored) -> Float[Tensor, "layer head"]:
    """For a figure: NaN in the other layers."""
    values = scores.values.clone()
    values[scores.meta.get("headless_layers", [])] = torch.nan
    return values


def seed_of(scores: Scored) -> int:
    return checked_seed(scores.meta.get("seed", 0))


def checked_k(scores: Scored, k: int, minimum: int = 0) -> int:
    count = len(ranked_values(scores))
    if whole_number("k", k, minimum) > count:
        raise InputError(f"k={k} is more than the model's {count} heads.")
    return int(k)


def ranking_of(scores: Scored) -> list[Head]:
    """Every head, best first. A seeded draw breaks ties."""
    kind = KVGroup if unit_of(scores) == KV_GROUP else Head
    heads = [kind(*pair) for pair in product(layers_of(scores), range(scores.values.shape[1]))]
    return [
        heads[index]
        for index in statistics.ranking(ranked_values(scores), seed_of(scores)).tolist()
    ]


def all_tied(scores: Scored) -> bool:
    values = ranked_values(scores)
    return len(values) > 1 and bool(values.min() == values.max())


def tie_notes(scores: Scored, ks: list[int], *, bottom: bool = False) -> list[str]:
    """A sentence if the top k, for any of these k, owes some of its heads to a draw."""
    ks = [k for k in ks if k]
    if ks and all_tied(scores):
        reason = ", as it is when the answer is not in the needle" if scores.method == "wu" else ""
        return [
            f"{scores.method} is {ranked_values(scores)[0]:g} for every head{reason}: its "
            "ranking is a seeded random draw."
        ]
    values = -ranked_values(scores) if bottom else ranked_values(scores)
    for k in sorted(ks, reverse=True):
        chances = statistics.top_k_chances(values, k)
        drawn = k - int((chances == 1).sum())
        if drawn:
            tied = int(((chances > 0) & (chances < 1)).sum())
            return [
                f"{scores.method} ties {tied} {unit_of(scores)}s at the edge of its "
                f"{'bottom' if bottom else 'top'} {k}, so a seeded draw chose {drawn} of the {k}."
            ]
    return []
