"""Two ways to write traces: an exact backtracking solver, and a teacher that forgives mistakes.

The teacher saves the board once, early, and then places singles and guesses. At a dead end it goes
back to that board and tries again, with other guesses. Whatever went wrong after the `push`, a
`pop` undoes it. Its traces hold mistakes, so that the model learns to notice its own.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from jaxtyping import Bool, Float, Int
from torch import Generator, Tensor
from torch.nn.functional import one_hot, pad

from locos_tl.sudoku.board import Board, BoardStates, Placed, Position

_NEVER = 255  # deeper than any search

# Each single weighs 1. So a greedy model pushes unless it is sure of a single, and pops as soon as
# it is fairly sure of a dead end.
_PUSH_WEIGHT = 1.0
_POP_WEIGHT = 2.0
_MISSES_A_DEAD_END = 0.5  # the chance, at each step, when it writes a trace


class Found(NamedTuple):
    """The result of a search. A board that is neither solved nor impossible ran out of steps."""

    placed: Placed
    solved: Bool[Tensor, " batch"]
    impossible: Bool[Tensor, " batch"]
    moves: Int[Tensor, "batch move"]  # `pad` once a board has ended


def draw(allowed: Bool[Tensor, "batch item"], generator: Generator) -> Int[Tensor, " batch"]:
    """One allowed item a row, uniformly; any index where none is."""
    seen = allowed.cumsum(-1, dtype=torch.float32)
    chance = torch.rand(len(seen), 1, generator=generator).to(seen.device)
    index = torch.searchsorted(seen, chance * seen[:, -1:], right=True)[:, 0]
    return index.clamp(max=seen.shape[1] - 1)


def guessable(board: Board, position: Position) -> Placed:
    """The candidates of the cells that have the fewest."""
    counts = position.options[:, : board.n_cells]
    counts = counts.masked_fill(counts == 0, torch.inf)
    fewest = (counts == counts.amin(-1, keepdim=True)).repeat_interleave(board.size, dim=1)
    return position.candidates & fewest


def search(
    board: Board,
    clues: Placed,
    generator: Generator,
    max_steps: int,
    *,
    banned: Placed | None = None,
    hurry: bool = False,
) -> Found:
    """Place a random single; with none, push and guess; at a dead end, pop and ban that guess.

    A step writes one token. In a `hurry` it places every single at once and writes nothing.
    """
    size = len(clues)
    device = clues.device
    placed = clues.clone()
    solved = torch.zeros(size, dtype=torch.bool, device=device)
    impossible = torch.zeros_like(solved)
    moves = []
    # Of the boards still going: the depth at which each placement was made, or was banned.
    rows = torch.arange(size, device=device)
    made = torch.where(clues, 0, _NEVER).to(torch.uint8)
    bans = torch.full_like(made, _NEVER)
    if banned is not None:
        bans = bans.masked_fill(banned, 0)
    depth = torch.zeros_like(rows)
    guesses = rows.new_zeros(size, board.n_cells + 1)
    pushed = torch.zeros_like(solved)

    for _ in range(max_steps):
        position = board.position(made < _NEVER, bans < _NEVER)
        done = position.solved
        dead = position.dead
        forced = position.singles.any(-1) & ~dead
        stuck = ~(done | dead | forced)
        pop = dead & (depth > 0)
        push = stuck & ~pushed
        guess = stuck
        if not hurry:  # `push` is written first, and the guess a step later
            guess = stuck & pushed
            pushed = push
        over = done | (dead & ~pop)

        depth += push
        move = torch.zeros_like(rows) if hurry else draw(position.singles, generator)
        if guess.any():
            move[guess] = draw(guessable(board, position)[guess], generator)
            guesses[guess, depth[guess]] = move[guess]
        level = depth.to(torch.uint8)
        if hurry:
            made = torch.where(position.singles & forced[:, None], level[:, None], made)
        one = guess if hurry else guess | forced
        made[one, move[one]] = level[one]
        if pop.any():
            limit = torch.where(pop, level, _NEVER)[:, None]
            made = made.masked_fill(made >= limit, _NEVER)
            bans = bans.masked_fill(bans >= limit, _NEVER)
            bans[pop, guesses[pop, depth[pop]]] = level[pop] - 1
            depth[pop] -= 1
        if not hurry:
            marks = (push, board.push), (dead, board.pad), (pop, board.pop), (done, board.success)
            for mask, token in marks:
                move = move.masked_fill(mask, token)
            moves.append(move.new_full((size,), board.pad).index_copy(0, rows, move))
        if over.any():
            solved[rows] = done
            impossible[rows] = over & ~done
            placed[rows[done]] = made[done] < _NEVER
            rows, made, bans, depth, guesses, pushed = (
                x[~over] for x in (rows, made, bans, depth, guesses, pushed)
            )
        if not len(rows):
            break
    return Found(placed, solved, impossible, torch.stack(moves, 1) if moves else rows[:0])


def singles_solve(board: Board, placed: Placed) -> Bool[Tensor, " batch"]:
    """Whether naked and hidden singles alone finish each board."""
    while (position := board.position(placed)).singles.any():
        placed = placed | position.singles
    return position.solved


def write_traces(
    board: Board, clues: Placed, generator: Generator, max_tokens: int
) -> tuple[Int[Tensor, "batch pos"], Found]:
    """The solver's traces. A board whose trace would pass `max_tokens` does not count as solved."""
    max_steps = max(max_tokens - 1 - int(clues.sum(-1).min()), 1)
    found = search(board, clues, generator, max_steps)
    tokens = with_clues(board, clues, found.moves, generator)
    lengths = (tokens != board.pad).sum(-1)
    found = found._replace(solved=found.solved & (lengths <= max_tokens))
    return tokens[:, : min(int(lengths.max()), max_tokens)], found


def with_clues(
    board: Board, clues: Placed, moves: Int[Tensor, "batch move"], generator: Generator
) -> Int[Tensor, "batch pos"]:
    """Shuffled clues, `clues_end` and the moves; padded at the end."""
    counts = clues.sum(-1, keepdim=True)
    chances = 1 + torch.rand(clues.shape, generator=generator).to(clues.device)
    order = chances.masked_fill(~clues, 0)
    shuffled = order.topk(int(counts.max())).indices
    shuffled = shuffled.masked_fill(~clues.gather(1, shuffled), board.pad)
    tokens = torch.cat([shuffled, torch.full_like(counts, board.clues_end), moves], dim=1)
    return tokens.gather(1, (tokens == board.pad).byte().argsort(dim=1, stable=True))


def replay(board: Board, trace: Sequence[int]) -> list[int]:
    """The grid at the end of a trace. No rule is checked: a placement overwrites its cell."""
    grid = [0] * board.n_cells
    stack = []
    for token in trace:
        if token < board.n_placements:
            grid[token // board.size] = token % board.size + 1
        elif token == board.push:
            stack.append(list(grid))
        elif token == board.pop and stack:
            grid = stack.pop()
        elif token == board.success:
            break
    return grid


def teacher_chances(board: Board, state: BoardStates) -> Float[Tensor, "state d_vocab"]:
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


def write_teacher_traces(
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
