"""Puzzles as text: making them, reading them, and refusing those that have no solution."""

import os
import re
from collections.abc import Iterable, Iterator, Sequence
from math import isqrt

import torch
from jaxtyping import Int
from torch import Tensor

from locos_tl.errors import InputError, counted, excerpt, whole_number
from locos_tl.io.files import PathLike, read_text
from locos_tl.sudoku.board import BOXES, Board, as_text, board_of
from locos_tl.sudoku.generator import dig, dig_for_guesses, stream
from locos_tl.sudoku.solver import search, write_traces

CLUES = {4: (5, 9), 6: (12, 20), 9: (24, 36)}
SEARCH_STEPS = 20_000
MAX_PUZZLES = 1_000_000  # that one call makes
_RULING = re.compile(r"[\s|+\-=]")
_BATCH = 4096

Located = tuple[str, str]  # where a puzzle is from, and its text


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
    """Each is a file, unless there is none of its name and it is written like a puzzle."""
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
