"""The rules as an exact cover: each placement meets four constraints, and each is met once.

The constraints are, in order: a cell is filled; a digit is in a row; in a column; in a box.
Rows, columns and boxes are the board's *units*. Everything counts from 0 but the digits.
"""

from functools import cache
from typing import NamedTuple

import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor
from torch.nn.functional import one_hot

from locos_tl.errors import InputError

BOXES = {4: (2, 2), 6: (2, 3), 9: (3, 3)}  # a box's rows and columns
UNITS = ("row", "column", "box")

Grids = Int[Tensor, "*batch cell"]  # digits, and 0 for a blank
Placed = Bool[Tensor, "*batch placement"]


class Position(NamedTuple):
    """What the rules say of a board."""

    met: Float[Tensor, "*batch constraint"]  # by how many placements
    candidates: Bool[Tensor, "*batch placement"]
    options: Float[Tensor, "*batch constraint"]  # how many candidates could meet it
    singles: Bool[Tensor, "*batch placement"]  # the only option of some constraint

    @property
    def dead(self) -> Bool[Tensor, "*batch"]:
        return (self.met.amax(-1) > 1) | ((self.met + self.options).amin(-1) == 0)

    @property
    def solved(self) -> Bool[Tensor, "*batch"]:
        return (self.met == 1).all(-1)


class Board:
    """One size of board, and its vocabulary: n² · row + n · column + digit − 1, then five more."""

    def __init__(self, size: int, device: torch.device | str) -> None:
        n = size
        self.size = size
        self.box = BOXES[size]
        self.device = torch.device(device)
        self.n_cells = n**2
        self.n_placements = n**3
        self.d_vocab = n**3 + 5
        self.clues_end, self.pad, self.push, self.pop, self.success = range(n**3, n**3 + 5)
        row, column, digit = torch.cartesian_prod(*[torch.arange(n, device=device)] * 3).T
        box = row // self.box[0] * self.box[0] + column // self.box[1]
        kinds = [row * n + column, row * n + digit, column * n + digit, box * n + digit]
        self.constraints: Int[Tensor, "placement 4"] = torch.stack(
            [kind * n**2 + index for kind, index in enumerate(kinds)], dim=1
        )
        self.cover: Float[Tensor, "placement constraint"] = one_hot(self.constraints).sum(1).float()
        units = torch.stack([row, n + column, 2 * n + box], dim=1)[::n]
        self.units: Bool[Tensor, "unit cell"] = one_hot(units).any(1).T

    def position(self, placed: Placed, banned: Placed | None = None) -> Position:
        met = placed.float() @ self.cover
        candidates = met @ self.cover.T == 0
        if banned is not None:
            candidates &= ~banned
        options = candidates.float() @ self.cover
        singles = candidates & ((options == 1).float() @ self.cover.T > 0)
        return Position(met, candidates, options, singles)

    def placed(self, grids: Grids) -> Placed:
        return (grids[..., None] == torch.arange(1, self.size + 1).to(grids)).flatten(-2)

    def grids(self, placed: Placed) -> Grids:
        digits = torch.arange(1, self.size + 1, device=placed.device)
        return (placed.unflatten(-1, (-1, self.size)) * digits).amax(-1)

    def placed_after(self, traces: Int[Tensor, "batch pos"]) -> Bool[Tensor, "batch pos placement"]:
        """The board after each token of traces that never backtrack."""
        made = traces[..., None] == torch.arange(self.n_placements, device=traces.device)
        return made.cumsum(1, dtype=torch.uint8) > 0

    @property
    def shared_units(self) -> Float[Tensor, "cell cell"]:
        """How many units each pair of cells has in common."""
        return self.units.float().T @ self.units.float()

    @property
    def cell_names(self) -> list[str]:
        return [f"r{row}c{column}" for row in range(self.size) for column in range(self.size)]

    @property
    def unit_names(self) -> list[str]:
        return [f"{kind} {index}" for kind in UNITS for index in range(self.size)]

    @property
    def words(self) -> list[str]:
        """Each token as text, such as `r0c2=5`."""
        digits = range(1, self.size + 1)
        placements = [f"{cell}={digit}" for cell in self.cell_names for digit in digits]
        return [*placements, "<clues_end>", "<pad>", "<push>", "<pop>", "<success>"]


@cache
def board_of(size: int, device: torch.device | str = "cpu") -> Board:
    if size not in BOXES:
        raise InputError(f"A board has size 4, 6 or 9, not {size!r}.")
    return Board(size, device)


def as_text(grids: Int[Tensor, "batch cell"]) -> list[str]:
    """Each grid as text, row by row, with `.` for a blank."""
    return ["".join(str(digit or ".") for digit in grid) for grid in grids.tolist()]


class BoardStates(NamedTuple):
    placed: Bool[Tensor, "*batch placement"]  # made, and not taken back since
    failures: Float[Tensor, "*batch placement"]  # how often it has been taken back
    depth: Int[Tensor, "*batch"]  # how many boards are on the stack

    def at(self, chosen: Bool[Tensor, "*batch"]) -> "BoardStates":
        return BoardStates(self.placed[chosen], self.failures[chosen], self.depth[chosen])


def states(board: Board, traces: Int[Tensor, "batch pos"]) -> BoardStates:
    """The board after each token of a trace that may backtrack. A placement stands until the stack
    falls below the depth at which it was made.
    """
    depth = (traces == board.push).cumsum(1) - (traces == board.pop).cumsum(1)
    positions = torch.arange(traces.shape[1], device=traces.device)
    has_come: Bool[Tensor, "now made"] = positions[:, None] >= positions
    depth_since = torch.where(has_come, depth[:, :, None], depth[:, None, :])
    taken_back: Bool[Tensor, "batch now made"] = depth_since.cummin(1).values < depth[:, None, :]
    stands = has_come & ~taken_back
    placements = one_hot(traces, board.d_vocab)[..., : board.n_placements].float()
    return BoardStates(stands.float() @ placements > 0, taken_back.float() @ placements, depth)
