"""A way to search that forgives mistakes, for a model that is too small to make none.

The teacher saves the board once, early, and then places singles and guesses. At a dead end it goes
back to that board and tries again, with other guesses. Whatever went wrong after the `push`, a
`pop` undoes it. Its traces hold mistakes, so that the model learns to notice its own.
"""

import torch
from jaxtyping import Bool, Float, Int
from torch import Generator, Tensor
from torch.nn.functional import one_hot, pad

from locos_tl.sudoku.board import Board, Placed, Position
from locos_tl.sudoku.solver import guessable, with_clues
from locos_tl.sudoku.stack import BoardStates

# Each single weighs 1. So a greedy model pushes unless it is sure of a single, and pops as soon as
# it is fairly sure of a dead end.
_PUSH_WEIGHT = 1.0
_POP_WEIGHT = 2.0
_MISSES_A_DEAD_END = 0.5  # the chance, at each step, when it writes a trace


def chances(board: Board, state: BoardStates) -> Float[Tensor, "state d_vocab"]:
    """The teacher's chance of writing each token next, when it makes no mistake."""
    return _chances(board, board.position(state.placed), state)


def _chances(
    board: Board, position: Position, state: BoardStates
) -> Float[Tensor, "state d_vocab"]:
    is_saved = state.depth > 0
    has_just_popped = ~is_saved & state.failures.any(-1)
    breaks_a_rule = (position.met > 1).any(-1)
    must_guess = is_saved & ~position.dead & ~position.singles.any(-1)
    guesses = _best_guesses(board, position, state.failures)
    placements = torch.where(must_guess[:, None], guesses, position.singles)
    placements &= ~(has_just_popped | breaks_a_rule)[:, None]

    weights = _as_weights(board, placements)
    weights[:, board.push] = _PUSH_WEIGHT * (~is_saved & ~position.solved)
    weights[:, board.pop] = _POP_WEIGHT * position.dead
    weights[:, board.success] = position.solved
    return weights / weights.sum(-1, keepdim=True)


def _as_weights(board: Board, placements: Placed) -> Float[Tensor, "state d_vocab"]:
    return pad(placements.float(), (0, board.d_vocab - board.n_placements))


def _best_guesses(
    board: Board, position: Position, failures: Float[Tensor, "state placement"]
) -> Placed:
    """Of the solver's guesses, those whose rivals in the cell have failed most, against theirs."""
    by_cell = failures.unflatten(-1, (board.n_cells, board.size))
    of_rivals = by_cell.sum(-1, keepdim=True) - by_cell
    allowed = guessable(board, position)
    promise = (of_rivals - by_cell).flatten(-2).masked_fill(~allowed, -torch.inf)
    return allowed & (promise == promise.amax(-1, keepdim=True))


def _with_mistakes(
    board: Board, state: BoardStates, care: Float[Tensor, " state"], slips: float
) -> Float[Tensor, "state d_vocab"]:
    """Weights for the next token. With little `care`, it makes the mistakes that a model makes."""
    position = board.position(state.placed)
    weights = _chances(board, position, state)

    has_naked_single = (position.options[:, : board.n_cells] == 1).any(-1)
    guesses_early = (care < slips) & (state.depth > 0) & ~position.dead & ~has_naked_single
    guesses = _best_guesses(board, position, state.failures) & guesses_early[:, None]
    goes_on = (care < _MISSES_A_DEAD_END) & position.dead
    blunders = _least_wrong(board, position) & goes_on[:, None]
    mistakes = guesses | blunders
    return torch.where(mistakes.any(-1, keepdim=True), _as_weights(board, mistakes), weights)


def _least_wrong(board: Board, position: Position) -> Placed:
    """The singles, or else the placements in blank cells that break the fewest rules."""
    is_blank = (position.met[:, : board.n_cells] == 0).repeat_interleave(board.size, dim=1)
    broken = (position.met @ board.cover.T).masked_fill(~is_blank, torch.inf)
    fewest = is_blank & (broken == broken.amin(-1, keepdim=True))
    return torch.where(position.singles.any(-1, keepdim=True), position.singles, fewest)


def write_traces(
    board: Board, clues: Placed, generator: Generator, max_tokens: int, *, slips: float
) -> tuple[Int[Tensor, "batch pos"], Bool[Tensor, " batch"]]:
    """The traces, and which of them end within `max_tokens`.

    Args:
        slips: The chance of overlooking the hidden singles, as the model often will.
    """
    moves = torch.full((len(clues), max_tokens), board.pad, device=clues.device)
    rows = torch.arange(len(clues), device=clues.device)  # of the boards that are still going
    state = BoardStates(clues, torch.zeros_like(clues).float(), torch.zeros_like(rows))
    saved = clues
    for step in range(max_tokens):
        care, luck = torch.rand(2, len(rows), generator=generator).to(clues.device)
        summed = _with_mistakes(board, state, care, slips).cumsum(-1)
        move = (summed <= luck[:, None] * summed[:, -1:]).sum(-1)
        moves[rows, step] = move
        saved = torch.where((move == board.push)[:, None], state.placed, saved)
        going = move != board.success
        state = _after(board, state, saved, move).at(going)
        saved = saved[going]
        rows = rows[going]
        if not len(rows):
            break
    traces = with_clues(board, clues, moves, generator)[:, :max_tokens]
    return traces, (traces == board.success).any(-1)


def _after(
    board: Board, state: BoardStates, saved: Placed, move: Int[Tensor, " state"]
) -> BoardStates:
    pops = move == board.pop
    placed = state.placed | one_hot(move, board.d_vocab)[:, : board.n_placements].bool()
    taken_back = placed & ~saved & pops[:, None]
    depth = state.depth + (move == board.push).long() - pops.long()
    return BoardStates(placed & ~taken_back, state.failures + taken_back, depth)
