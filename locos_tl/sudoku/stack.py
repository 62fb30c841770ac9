"""The board after each token of a trace that may backtrack, and the moves that are right there."""

from typing import NamedTuple

import torch
from jaxtyping import Bool, Int
from torch import Tensor
from torch.nn.functional import one_hot, pad

from locos_tl.sudoku.board import Board
from locos_tl.sudoku.solver import guessable


class States(NamedTuple):
    placed: Bool[Tensor, "batch pos placement"]  # made, and not taken back since
    banned: Bool[Tensor, "batch pos placement"]  # guesses that led to a dead end from this board


def states(board: Board, traces: Int[Tensor, "batch pos"]) -> States:
    """A placement stands until the stack falls below the depth at which it was made.

    A guess is banned while the stack has fallen by exactly one since.
    """
    pushes = traces == board.push
    depth = pushes.cumsum(1) - (traces == board.pop).cumsum(1)
    positions = torch.arange(traces.shape[1], device=traces.device)
    has_come: Bool[Tensor, "now made"] = positions[:, None] >= positions
    depth_since = torch.where(has_come, depth[:, :, None], depth[:, None, :])
    fallen: Int[Tensor, "batch now made"] = depth[:, None, :] - depth_since.cummin(1).values
    is_guess = pad(pushes[:, :-1], (1, 0))
    stands = has_come & (fallen == 0)
    failed = is_guess[:, None, :] & (fallen == 1)
    placements = one_hot(traces, board.d_vocab)[..., : board.n_placements].float()
    return States(stands.float() @ placements > 0, failed.float() @ placements > 0)


class Moves(NamedTuple):
    right: Bool[Tensor, "state d_vocab"]  # what the solver could write
    detours: Bool[Tensor, "state d_vocab"]  # what costs only time: see `solver.search`


def next_moves(
    board: Board, traces: Int[Tensor, "batch pos"], at: Bool[Tensor, "batch pos"]
) -> Moves:
    """The tokens that may come after those positions."""
    placed, banned = states(board, traces)
    position = board.position(placed[at], banned[at])
    guessing = traces[at] == board.push
    dead = position.dead
    placements = torch.where(guessing[:, None], guessable(board, position), position.singles)
    placements = pad(placements, (0, board.d_vocab - board.n_placements))

    right = placements & ~dead[:, None]
    right[:, board.success] = position.solved
    right[:, board.pop] = dead
    right[:, board.push] = ~right.any(-1)

    has_naked_single = (position.options[:, : board.n_cells] == 1).any(-1)
    detours = placements & dead[:, None]
    detours[:, board.push] = position.singles.any(-1) & ~(has_naked_single | dead | guessing)
    return Moves(right, detours)
