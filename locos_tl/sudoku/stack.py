"""Which placements stand after each token of a trace that may backtrack."""

from typing import NamedTuple

import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor
from torch.nn.functional import one_hot

from locos_tl.sudoku.board import Board


class BoardStates(NamedTuple):
    placed: Bool[Tensor, "*batch placement"]  # made, and not taken back since
    failures: Float[Tensor, "*batch placement"]  # how often it has been taken back
    depth: Int[Tensor, "*batch"]  # how many boards are on the stack

    def at(self, chosen: Bool[Tensor, "*batch"]) -> "BoardStates":
        return BoardStates(self.placed[chosen], self.failures[chosen], self.depth[chosen])


def states(board: Board, traces: Int[Tensor, "batch pos"]) -> BoardStates:
    """A placement stands until the stack falls below the depth at which it was made."""
    depth = (traces == board.push).cumsum(1) - (traces == board.pop).cumsum(1)
    positions = torch.arange(traces.shape[1], device=traces.device)
    has_come: Bool[Tensor, "now made"] = positions[:, None] >= positions
    depth_since = torch.where(has_come, depth[:, :, None], depth[:, None, :])
    taken_back: Bool[Tensor, "batch now made"] = depth_since.cummin(1).values < depth[:, None, :]
    stands = has_come & ~taken_back
    placements = one_hot(traces, board.d_vocab)[..., : board.n_placements].float()
    return BoardStates(stands.float() @ placements > 0, taken_back.float() @ placements, depth)
