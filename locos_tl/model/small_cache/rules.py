"""What an entry of the cache is worth. The best of all layers and groups are kept together."""

from dataclasses import dataclass
from typing import ClassVar, NamedTuple

import torch
from jaxtyping import Float
from torch import Tensor
from torch.nn.functional import avg_pool1d, max_pool1d

from locos_tl.defaults import RECENT, SINK
from locos_tl.errors import InputError, finite_number, whole_number
from locos_tl.model.small_cache.group import NOWHERE, Group, Pattern

N_QUERIES = 32  # the last ones, by whose attention entries are judged
_NEIGHBOURS = 7  # on each side, with which an entry shares its worth
_SNAP_KV_NEIGHBOURS = 2

Worth = Float[Tensor, " slot"]
Grams = Float[Tensor, "head d_head d_head"]  # W_O W_Oᵀ, so that ‖v W_O‖² = v · gram · v


class TokenWeights(NamedTuple):
    """How a group's heads read it at the last positions before `end`."""

    group: Group
    end: int
    pattern: Pattern
    grams: Grams
    stream: Float[Tensor, " query"]  # the size of the residual stream that they write into


@dataclass(frozen=True)
class Rule:
    """Keeps the tokens that heads write most from, and a summary of the others.

    Attributes:
        keep: The share of the whole cache that may be held.
        sink: How many first tokens are always kept, and `recent` how many last ones.
    """

    keep: float
    sink: int = SINK
    recent: int = RECENT
    summarises: ClassVar[bool] = True

    def __post_init__(self) -> None:
        if not 0 <= finite_number("keep", self.keep) <= 1:
            raise InputError(f"keep must be a share of the cache, from 0 to 1, not {self.keep!r}.")
        whole_number("sink", self.sink)
        whole_number("recent", self.recent, 1)

    def worth(self, evidence: TokenWeights) -> Worth:
        """α · ‖v W_O‖ as a share of the stream: the most for any query, the mean over heads."""
        values = evidence.group.pairs[1].float()
        sizes = ((values @ evidence.grams) * values).sum(-1).clamp(min=0).sqrt()
        attention = (evidence.pattern / evidence.stream[:, None]).amax(1)
        in_place = _by_position((attention * sizes).mean(0), evidence)
        shared = max_pool1d(in_place, 2 * _NEIGHBOURS + 1, 1, _NEIGHBOURS)
        return shared[0, evidence.group.positions]

    def standing(self, evidence: TokenWeights, window: int | None) -> Worth:
        """The worth, but +∞ for what must stay and −∞ for what must go."""
        positions = evidence.group.positions
        is_protected = (positions < self.sink) | (positions >= evidence.end - self.recent)
        is_gone = positions == NOWHERE  # a summary is made anew
        if window:
            is_gone |= positions < evidence.end - window
        worth = self.worth(evidence).masked_fill(is_protected, torch.inf)
        return worth.masked_fill(is_gone, -torch.inf)


class SnapKV(Rule):
    """Every group keeps as many tokens: those that got the most attention (Li et al., 2024)."""

    summarises = False

    def worth(self, evidence: TokenWeights) -> Worth:
        in_place = _by_position(evidence.pattern.mean((0, 1)), evidence)
        smooth = avg_pool1d(in_place, 2 * _SNAP_KV_NEIGHBOURS + 1, 1, _SNAP_KV_NEIGHBOURS)
        positions = evidence.group.positions
        is_watching = positions >= evidence.end - N_QUERIES
        attention = smooth[0, positions].masked_fill(is_watching, torch.inf)
        return -attention.argsort(descending=True, stable=True).argsort().float()


class MostRecent(Rule):
    """Every group keeps the sink, and as many last tokens as fit."""

    summarises = False

    def worth(self, evidence: TokenWeights) -> Worth:
        return evidence.group.positions.float()


def _by_position(worth: Worth, evidence: TokenWeights) -> Float[Tensor, "1 pos"]:
    """With 0 for the tokens that are gone."""
    first = evidence.group.first_token
    positions = evidence.group.positions[first:].long()
    return worth.new_zeros(evidence.end).scatter(0, positions, worth[first:])[None]
