"""Puzzles with one solution: making them, reading them, and turning them into training traces."""

import hashlib
import math
import os
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from math import isqrt

import torch
from jaxtyping import Int
from torch import Generator, Tensor

from locos_tl.errors import InputError, counted, excerpt, whole_number
from locos_tl.io.files import PathLike, read_text
from locos_tl.maths.statistics import seeded
from locos_tl.sudoku.board import BOXES, Board, as_text, board_of
from locos_tl.sudoku.solver import search, singles_solve, write_teacher_traces, write_traces

_PROOF_STEPS = 40  # a clue stays if proving that it can go takes longer
_VARIANTS = 8  # traces from each dug puzzle, each under another symmetry
_DUG_AT_ONCE = 1024
_TRACES_PER_MINIMAL_PUZZLE = 12
_GUESSING_SHARE = 0.6  # of the traces of minimal puzzles; in nature it is about 0.05

CLUES = {4: (5, 9), 6: (12, 20), 9: (24, 36)}
SEARCH_STEPS = 20_000
MAX_PUZZLES = 1_000_000  # that one call makes
_RULING = re.compile(r"[\s|+\-=]")
_BATCH = 4096

Located = tuple[str, str]  # where a puzzle is from, and its text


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
    """At least `count` puzzles. They lean toward few clues, where most is to be learnt."""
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
            traces, fits = write_teacher_traces(board, clues, generator, max_tokens, slips=slips)
        room = (0, max_tokens - traces.shape[1])
        kept.append(torch.nn.functional.pad(traces[fits], room, value=board.pad))
        dropped += int((~fits).sum())
    traces = torch.cat(kept)
    return traces[torch.randperm(len(traces), generator=generator)[:count]], dropped


def make_puzzles(
    n: int,
    *,
    size: int = 6,
    clues: tuple[int, int] | None = None,
    backtracking: bool = False,
    needs_guess: bool = False,
    seed: int = 0,
) -> list[str]:
    """Random puzzles with one solution, from other random streams than training draws on.

    Args:
        clues: The range that each puzzle's aim is drawn from: 12 to 20 on a 6×6 board. A puzzle
            keeps more where no further clue can go.
        backtracking: Allow puzzles that naked and hidden singles alone do not solve.
        needs_guess: Make only those. Unless `clues` is given, they are minimal.
    """
    board = board_of(size)
    source = stream("puzzles", whole_number("seed", seed))
    fewest, most = _clue_range(board, clues)
    n = whole_number("n", n, 1, MAX_PUZZLES)
    if needs_guess:
        return as_text(dig_for_guesses(board, n, source, (fewest, most) if clues else (0, 0)))
    wanted = torch.randint(fewest, most + 1, (n,), generator=source)
    puzzles = []
    for part in wanted.split(_BATCH):
        puzzles += as_text(dig(board, part, backtracking, source))
    return puzzles


def _clue_range(board: Board, clues: tuple[int, int] | None) -> tuple[int, int]:
    if clues is None:
        return CLUES[board.size]
    given = clues if isinstance(clues, Sequence) else (clues, clues)
    bounds = [whole_number("clues", bound) for bound in given]
    if len(bounds) != 2 or not bounds[0] <= bounds[1] <= board.n_cells:
        raise InputError(f"clues must be (fewest, most), at most {board.n_cells}, not {clues!r}.")
    return bounds[0], bounds[1]


def _digits(where: str, text: object, size: int | None) -> list[int]:
    if not isinstance(text, str):
        raise InputError(f"{where} must be text, row by row, but is {text!r:.40}.")
    cells = _RULING.sub("", text)
    if odd := re.search(r"[^0-9.]", cells):
        raise InputError(
            f"{where} holds {odd[0]!r} in {excerpt(text, 40)}: write digits, and . or 0 for a "
            "blank."
        )
    n = isqrt(len(cells))
    if n not in BOXES or n * n != len(cells):
        raise InputError(f"{where} has {len(cells)} cells: a board has 16, 36 or 81.")
    if size not in (None, n):
        raise InputError(
            f"{where} is {n}×{n}, where {size}×{size} is needed: a model plays one size, and a "
            "file holds one."
        )
    digits = [int(cell) for cell in cells.replace(".", "0")]
    if max(digits) > n:
        raise InputError(
            f"{where} holds a {max(digits)}, and a {n}×{n} board has the digits 1 to {n}."
        )
    return digits


def checked(
    puzzles: Iterable[Located], size: int | None
) -> tuple[Board, Int[Tensor, "batch cell"], Int[Tensor, "batch cell"]]:
    """The board, the puzzles and a solution of each. There must be at least one puzzle."""
    places = []
    rows = []
    for where, text in puzzles:
        rows.append(_digits(where, text, size))
        places.append(where)
        size = isqrt(len(rows[0]))
    if not rows or size is None:
        raise InputError("There are no puzzles: give at least one.")
    board = board_of(size)
    grids = torch.tensor(rows)
    solutions = []
    for first in range(0, len(grids), _BATCH):
        batch = slice(first, first + _BATCH)
        solutions.append(_solutions(board, grids[batch], places[batch]))
    return board, grids, torch.cat(solutions)


def _solutions(
    board: Board, grids: Int[Tensor, "batch cell"], places: Sequence[str]
) -> Int[Tensor, "batch cell"]:
    placed = board.placed(grids)
    clashes = (board.position(placed).met > 1).nonzero().tolist()
    if clashes:
        row, constraint = clashes[0]
        unit, digit = divmod(constraint - board.n_cells, board.size)
        raise InputError(
            f"{places[row]} has the digit {digit + 1} twice in {board.unit_names[unit]} "
            "(counted from 0): correct a clue."
        )
    found = search(board, placed, stream("check"), SEARCH_STEPS, hurry=True)
    if not found.solved.all():
        row = found.solved.tolist().index(False)
        reason = "none was found in a long search"
        if found.impossible[row]:
            reason = "its clues contradict each other"
        raise InputError(f"{places[row]} has no solution: {reason}. Correct a clue.")
    return board.grids(found.placed)


def numbered(puzzles: str | Iterable[str]) -> list[Located]:
    several = isinstance(puzzles, Iterable) and not isinstance(puzzles, str)
    items = list(puzzles) if several else [puzzles]
    return [(f"Puzzle {number}", text) for number, text in enumerate(items, 1)]  # type: ignore[misc]


def _in_file(path: PathLike) -> Iterator[Located]:
    rows: list[Located] = []
    for number, line in enumerate(read_text(path).split("\n"), 1):
        where = f"{path}, line {number}"
        fields = re.split(r"[,;]", line.partition("#")[0])
        one_cell_a_field = len(fields) > 3 and max(len(x.strip()) for x in fields) == 1
        text = "".join(x.strip() or "." for x in fields) if one_cell_a_field else fields[0]
        cells = _RULING.sub("", text).strip('"')
        if not cells or re.fullmatch(r"(?i)grid\d+|puzzles?|quizzes", cells):
            continue
        if rows and len(cells) != len(rows[0][1]):
            raise InputError(
                f"{where} has {len(cells)} cells, in a grid whose rows have {len(rows[0][1])}."
            )
        if len(cells) not in BOXES:
            yield where, cells
            continue
        rows.append((where, cells))
        if len(rows) == len(cells):
            yield rows[0][0], "".join(row for _, row in rows)
            rows = []
    if rows:
        raise InputError(
            f"{rows[0][0]} starts a grid that ends after {counted(len(rows), 'row')}: complete it."
        )


def read_puzzles(path: PathLike, *, size: int | None = None) -> list[str]:
    """Puzzles from a text file: one a line, or a line a row; `#` starts a comment.

    Args:
        size: Refuse any other size of board.
    """
    if not (puzzles := list(_in_file(path))):
        raise InputError(f"{path} holds no puzzles: write one a line, row by row.")
    return as_text(checked(puzzles, size)[1])


def read_arguments(arguments: Sequence[str], size: int) -> list[str]:
    """Puzzles from the command line. An argument is a file, or else written like a puzzle."""
    puzzles = []
    for where, text in numbered(arguments):
        inline = not os.path.exists(text) and re.match(r"[\d.]{4}[^/\\]*$", text)  # noqa: PTH110
        if inline:
            puzzles += as_text(checked([(where, text)], size)[1])
        else:
            puzzles += read_puzzles(text, size=size)
    return puzzles


def is_solution(puzzle: str, grid: str) -> bool:
    board = board_of(isqrt(len(grid)))
    kept = all(clue in (".", digit) for clue, digit in zip(puzzle, grid, strict=True))
    placed = board.placed(torch.tensor(_digits("", grid, None)))
    return kept and bool(board.position(placed).solved)


def trace(
    puzzles: str | Iterable[str], *, seed: int = 0, max_tokens: int = SEARCH_STEPS
) -> list[list[int]]:
    """The solver's trace of each puzzle, as tokens: shuffled clues, `clues_end`, placements with
    `push` and `pop`, and `success`. One that would pass `max_tokens` is an error, never cut."""
    located = numbered(puzzles)
    board, grids, _ = checked(located, None)
    source = stream("trace", whole_number("seed", seed))
    limit = whole_number("max_tokens", max_tokens, 1)
    tokens, found = write_traces(board, board.placed(grids), source, limit)
    if long := (~found.solved).nonzero()[:, 0].tolist():
        raise InputError(
            f"{len(long)} of {len(grids)} traces pass {limit} tokens, the first for "
            f"{located[long[0]][0]}: raise max_tokens."
        )
    return [row[row != board.pad].tolist() for row in tokens]
