"""Random puzzles with one solution, and training traces made from them, all as tensors."""

import hashlib
import math
from collections.abc import Callable

import torch
from jaxtyping import Int
from torch import Generator, Tensor

from locos_tl.errors import InputError
from locos_tl.maths.statistics import seeded
from locos_tl.sudoku import teacher
from locos_tl.sudoku.board import Board
from locos_tl.sudoku.solver import search, singles_solve, write_traces

_PROOF_STEPS = 40  # a clue stays if proving that it can go takes longer
_VARIANTS = 8  # traces from each dug puzzle, each under another symmetry
_DUG_AT_ONCE = 1024
_TRACES_PER_MINIMAL_PUZZLE = 12
_GUESSING_SHARE = 0.6  # of the traces of minimal puzzles; in nature it is about 0.05


def stream(*name: object) -> Generator:
    """A random stream of its own for each name: training never draws what a study draws."""
    return seeded(int.from_bytes(hashlib.sha256(repr(name).encode()).digest()[:7], "big"))


def dig(
    board: Board, clues: Int[Tensor, " batch"], backtracking: bool, generator: Generator
) -> Int[Tensor, "batch cell"]:
    """Blank the cells of random solutions in random order, down to `clues` if that can be done.

    A cell is blanked only if singles still solve the puzzle or, with `backtracking`, if a short
    search proves that no other digit could go there.
    """
    clues = clues.to(board.device)
    empty = torch.zeros(len(clues), board.n_placements, dtype=torch.bool, device=board.device)
    grids = board.grids(search(board, empty, generator, 10**6, hurry=True).placed)
    order = torch.rand(grids.shape, generator=generator).argsort(-1).to(board.device)
    for cells in order.T:
        rows = (grids.count_nonzero(-1) > clues).nonzero()[:, 0]
        if not len(rows):
            break
        fewer = grids[rows].scatter(1, cells[rows, None], 0)
        placed = board.placed(fewer)
        if backtracking:
            removed = board.placed(grids[rows]) & ~placed
            other = search(board, placed, generator, _PROOF_STEPS, banned=removed, hurry=True)
            can_go = other.impossible
        else:
            can_go = singles_solve(board, placed)
        grids[rows[can_go]] = fewer[can_go]
    return grids


def dig_for_guesses(
    board: Board, count: int, generator: Generator, clues: tuple[int, int] = (0, 0)
) -> Int[Tensor, "batch cell"]:
    """Puzzles that singles do not solve. By default they are minimal: no further clue can go."""
    found: list[Tensor] = []
    while sum(map(len, found)) < count:
        wanted = torch.randint(clues[0], clues[1] + 1, (_DUG_AT_ONCE,), generator=generator)
        grids = dig(board, wanted, True, generator)
        found.append(grids[~singles_solve(board, board.placed(grids))])
        if not any(map(len, found)):
            raise InputError(
                f"None of {_DUG_AT_ONCE:,} such puzzles needs a guess: ask for fewer clues, or a "
                "larger board."
            )
    return torch.cat(found)[:count]


def reshuffle(
    board: Board, grids: Int[Tensor, "batch cell"], generator: Generator
) -> Int[Tensor, "batch cell"]:
    """Permute the digits, the bands and stacks, and the lines within each."""
    n = board.size
    count = len(grids)

    def lines(width: int) -> Int[Tensor, "batch line"]:
        groups = torch.rand(count, n // width, 1, generator=generator).argsort(1)
        within = torch.rand(count, n // width, width, generator=generator).argsort(2)
        return (groups * width + within).flatten(1).to(grids.device)

    rows = lines(board.box[0])
    columns = lines(board.box[1])
    digits = lines(n) + 1
    moved = grids.gather(1, (rows[:, :, None] * n + columns[:, None]).flatten(1))
    return digits.gather(1, (moved - 1).clamp(min=0)).masked_fill(moved == 0, 0)


def puzzles_in_range(
    board: Board, count: int, generator: Generator, *, clues: tuple[int, int], backtracking: bool
) -> Int[Tensor, "batch cell"]:
    """At least `count`. Their clues lean toward the fewest, where most is to be learnt."""
    lean = torch.rand(math.ceil(count / _VARIANTS), generator=generator) ** 2.5
    wanted = clues[0] + (lean * (clues[1] - clues[0] + 1)).long()
    return dig(board, wanted, backtracking, generator).repeat(_VARIANTS, 1)


def minimal_puzzles(board: Board, count: int, generator: Generator) -> Int[Tensor, "batch cell"]:
    """`count` puzzles from which no clue can go. The few that need a guess come many times."""
    no_clues = torch.zeros(math.ceil(count / _TRACES_PER_MINIMAL_PUZZLE), dtype=torch.long)
    grids = dig(board, no_clues, True, generator)
    needs_guess = ~singles_solve(board, board.placed(grids)).cpu()
    weights = torch.where(
        needs_guess,
        _GUESSING_SHARE / needs_guess.sum(),
        (1 - _GUESSING_SHARE) / (~needs_guess).sum(),
    )
    return grids[torch.multinomial(weights, count, replacement=True, generator=generator)]


def training_traces(
    board: Board,
    count: int,
    puzzles: Callable[[Board, int, Generator], Int[Tensor, "batch cell"]],
    generator: Generator,
    *,
    max_tokens: int,
    slips: float | None,
) -> tuple[Int[Tensor, "batch pos"], int]:
    """`count` traces in random order, and how many others were dropped for their length.

    They are the solver's, or with `slips` the teacher's.
    """
    kept: list[Tensor] = []
    dropped = 0
    while (missing := count - sum(map(len, kept))) > 0:
        clues = board.placed(reshuffle(board, puzzles(board, missing, generator), generator))
        if slips is None:
            traces, found = write_traces(board, clues, generator, max_tokens)
            fits = found.solved
        else:
            traces, fits = teacher.write_traces(board, clues, generator, max_tokens, slips=slips)
        room = (0, max_tokens - traces.shape[1])
        kept.append(torch.nn.functional.pad(traces[fits], room, value=board.pad))
        dropped += int((~fits).sum())
    traces = torch.cat(kept)
    return traces[torch.randperm(len(traces), generator=generator)[:count]], dropped
