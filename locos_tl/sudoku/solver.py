"""A backtracking solver over batches of boards, the traces it writes, and their replay."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from jaxtyping import Bool, Int
from torch import Generator, Tensor

from locos_tl.sudoku.board import Board, Placed, Position

_NEVER = 255  # deeper than any search


class Found(NamedTuple):
    """A board that is neither solved nor impossible ran out of steps."""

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
