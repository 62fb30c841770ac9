"""One KV group's entries for one sequence: how its heads attend, and what each entry is worth."""

from __future__ import annotations

import math
from dataclasses import dataclass, field, replace
from typing import ClassVar, NamedTuple

import torch
from jaxtyping import Float, Int
from torch import Tensor
from torch.nn.functional import avg_pool1d, max_pool1d

from locos_tl.defaults import RECENT, SINK
from locos_tl.errors import InputError, finite_number, whole_number

Pairs = Float[Tensor, "2 slot d_head"]  # keys, and values
Queries = Float[Tensor, "head query d_head"]
Pattern = Float[Tensor, "head query slot"]

NOWHERE = -1  # the position of a summary

N_QUERIES = 32  # the last ones, by whose attention entries are judged
_NEIGHBOURS = 7  # on each side, with which an entry shares its worth
_SNAP_KV_NEIGHBOURS = 2

Worth = Float[Tensor, " slot"]
Grams = Float[Tensor, "head d_head d_head"]  # W_O W_Oᵀ, so that ‖v W_O‖² = v · gram · v


class Softmax(NamedTuple):
    """How a layer turns q · k into weights."""

    scale: float
    cap: float | None  # a soft-cap on the scores, as in Gemma-2
    window: int | None  # the model's own, in a sliding-window layer
    sinks: Float[Tensor, " head"] | None  # a score for no key at all, as in gpt-oss

    def of(self, heads: slice) -> Softmax:
        return self if self.sinks is None else self._replace(sinks=self.sinks[heads])


@dataclass
class _Filled:
    """How many slots of a tensor are in use by any of the groups that share it."""

    slots: int


@dataclass(frozen=True)
class Group:
    """An entry for each token that is kept. If any were dropped, slot 0 is their summary: the mean
    key and the mean value, which counts as many times as there were tokens.

    A group never changes, so beams and copies can share it. Its tensors have spare slots, and the
    first group to need one takes it.
    """

    _pairs: Pairs
    _positions: Int[Tensor, " slot"]  # a spare slot has that of the token to come
    length: int = 0
    n_summarised: int = 0
    _filled: _Filled = field(default_factory=lambda: _Filled(0))

    @classmethod
    def empty(cls, like: Tensor) -> Group:
        return cls(like.new_empty(2, 0, like.shape[-1]), like.new_empty(0, dtype=torch.int32))

    @property
    def pairs(self) -> Pairs:
        return self._pairs[:, : self.length]

    @property
    def positions(self) -> Int[Tensor, " slot"]:
        return self._positions[: self.length]

    @property
    def nbytes(self) -> int:
        return self.pairs.nbytes

    @property
    def first_token(self) -> int:
        """The slot of the first token, which comes after any summary."""
        return 1 if self.n_summarised else 0

    def without_last(self, count: int) -> Group:
        return replace(self, length=self.length - count) if count else self

    def extended(self, new: Pairs, start: int, room: int) -> Group:
        """The group with new tokens from position `start` on. A copy gets `room` spare slots."""
        end = self.length + new.shape[1]
        if self._has_room_for(new):
            self._pairs[:, self.length : end] = new
            self._filled.slots = end
            return Group(self._pairs, self._positions, end, self.n_summarised, self._filled)
        positions = self._counted(start, new.shape[1])
        return self._made_of(
            [self.pairs, new],
            [self.positions, positions],
            start + len(positions),
            room,
            self.n_summarised,
        )

    def _has_room_for(self, new: Pairs) -> bool:
        fits = self.length + new.shape[1] <= self._pairs.shape[1]
        is_free = self._filled.slots == self.length
        is_locked = self._pairs.is_inference() and not torch.is_inference_mode_enabled()
        return fits and is_free and not is_locked and not torch.is_grad_enabled()

    def keeping(
        self, slots: Int[Tensor, " kept"], summarise: bool, next_position: int, room: int
    ) -> Group:
        """The group with only the tokens in those slots, and maybe a summary of the others."""
        pairs = [self.pairs[:, slots]]
        positions = [self.positions[slots]]
        n_tokens = self.length + max(self.n_summarised - 1, 0)
        n_summarised = n_tokens - len(slots) if summarise else 0
        if n_summarised:
            counts = torch.ones(self.length, device=slots.device)
            counts[:1].fill_(self.n_summarised or 1)
            shares = counts.index_fill(0, slots, 0) / n_summarised
            pairs.insert(0, (shares[None] @ self.pairs.float()).to(self._pairs))
            positions.insert(0, self._counted(NOWHERE, 1))
        return self._made_of(pairs, positions, next_position, room, n_summarised)

    def _made_of(
        self,
        pairs: list[Pairs],
        positions: list[Tensor],
        next_position: int,
        room: int,
        n_summarised: int,
    ) -> Group:
        length = sum(map(len, positions))
        spare = self._pairs.new_empty(2, room, self._pairs.shape[2])
        to_come = self._counted(next_position, room)
        all_pairs = torch.cat([*pairs, spare], dim=1)
        return Group(
            all_pairs, torch.cat([*positions, to_come]), length, n_summarised, _Filled(length)
        )

    def _counted(self, start: int, count: int) -> Int[Tensor, " count"]:
        return torch.arange(start, start + count, dtype=torch.int32, device=self._pairs.device)

    def pattern(
        self,
        q: Queries,
        end: int,
        softmax: Softmax,
        added: Float[Tensor, "head slot"] | None = None,
    ) -> Pattern:
        """The attention of the queries at the last positions before `end`."""
        scores = (q @ self._pairs[0, : self.length].T).float() * softmax.scale
        if softmax.cap:
            scores = softmax.cap * torch.tanh(scores / softmax.cap)
        if self.n_summarised:
            scores[..., 0].add_(math.log(self.n_summarised))
        if added is not None:
            scores = scores + added[:, None]
        n_queries = q.shape[1]
        if n_queries > 1 or softmax.window:
            distance = self._counted(end - n_queries, n_queries)[:, None] - self.positions
            is_hidden = (distance < 0) | (distance >= (softmax.window or end + 1))
            scores = scores.masked_fill(is_hidden, torch.finfo(scores.dtype).min)
        if softmax.sinks is None:
            return scores.softmax(-1)
        sinks = softmax.sinks[:, None, None].to(scores).expand(-1, n_queries, 1)
        return torch.cat([scores, sinks], dim=-1).softmax(-1)[..., :-1]

    def weighted(self, pattern: Pattern) -> Queries:
        return pattern.to(self._pairs) @ self._pairs[1, : self.length]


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
    """The values by position, with 0 for the tokens that are gone."""
    first = evidence.group.first_token
    positions = evidence.group.positions[first:].long()
    return worth.new_zeros(evidence.end).scatter(0, positions, worth[first:])[None]
