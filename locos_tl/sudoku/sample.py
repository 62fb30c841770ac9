"""What the analyses share: traces that never backtrack, and the readout of placements' logits."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from locos_tl.circuits import record
from locos_tl.errors import whole_number
from locos_tl.maths.contribution import through_norm
from locos_tl.model import Hook, Model
from locos_tl.model.checking.self_check import checked_view
from locos_tl.model.view.model_view import ModelView
from locos_tl.sudoku.board import Board, Placed
from locos_tl.sudoku.puzzles import CLUES, MAX_PUZZLES, dig, stream
from locos_tl.sudoku.solver import write_traces
from locos_tl.sudoku.solving import board_for

_BATCH = 128

FINAL_SCALE = "ln_final.hook_scale"


@dataclass(frozen=True)
class PuzzleSample:
    """Traces of equal length: a token for each cell, and `clues_end`. `success` is left off."""

    board: Board
    traces: Int[Tensor, "batch pos"]
    reads_whole: bool = False  # under a hook of the user's: a pass for each trace and position

    @cached_property
    def start(self) -> Int[Tensor, " batch"]:
        """The position of `clues_end`."""
        return (self.traces == self.board.clues_end).byte().argmax(-1)

    def later(self, placements: int) -> Bool[Tensor, "batch pos"]:
        """The position that many placements after `clues_end`, in the traces that have one."""
        return torch.arange(self.traces.shape[1]) == self.start[:, None] + placements

    @cached_property
    def solving(self) -> Bool[Tensor, "batch pos"]:
        """The positions at which a placement is due."""
        positions = torch.arange(self.traces.shape[1])
        return (positions >= self.start[:, None]) & (positions < self.board.n_cells)

    def placed(self, at: Bool[Tensor, "batch pos"]) -> Placed:
        return self.board.placed_after(self.traces)[at]

    def batches(self) -> Iterator["PuzzleSample"]:
        return (
            replace(self, traces=x) for x in self.traces.split(1 if self.reads_whole else _BATCH)
        )

    def read(
        self,
        model: Model,
        names: Iterable[str],
        at: Bool[Tensor, "batch pos"],
        hooks: Sequence[Hook] = (),
    ) -> dict[str, Tensor]:
        """Activations and logits at those positions, a row each."""
        names = list(names)
        end = int(at.any(0).nonzero().max()) + 1
        passes = zip(self.traces[:, :end].split(_BATCH), at[:, :end].split(_BATCH), strict=True)
        parts = []
        for traces, wanted in self._one_by_one(at) if self.reads_whole else passes:
            seen = record(model, traces, names, fwd_hooks=hooks)
            parts.append({name: x[wanted] for name, x in seen.items()})
        return {name: torch.cat([part[name] for part in parts]) for name in parts[0]}

    def _one_by_one(self, at: Bool[Tensor, "batch pos"]) -> Iterator[tuple[Tensor, Tensor]]:
        for row, position in at.nonzero().tolist():
            yield (
                self.traces[None, row, : position + 1],
                torch.arange(position + 1)[None] == position,
            )

    def chances(self, model: Model, hooks: Sequence[Hook] = ()) -> Float[Tensor, "state placement"]:
        """Each placement's probability, wherever one is due."""
        logits = self.read(model, [], self.solving, hooks)["logits"]
        return logits.softmax(-1)[:, : self.board.n_placements]


def sample(model: Model, n: int, purpose: str, seed: int) -> PuzzleSample:
    """The traces of some new puzzles. Each purpose has puzzles of its own."""
    view = checked_view(model)
    board = board_for(view)
    source = stream(purpose, whole_number("seed", seed))
    low, high = CLUES[board.size]
    n = whole_number("n", n, 10, MAX_PUZZLES)
    wanted = torch.randint(low, high + 1, (n,), generator=source)
    clues = board.placed(dig(board, wanted, False, source))
    traces, _ = write_traces(board, clues, source, board.n_cells + 2)
    return PuzzleSample(board, traces[:, :-1], view.reads_whole)


def residual(layer: int) -> str:
    return f"blocks.{layer}.hook_resid_post"


def placement_directions(view: ModelView, board: Board) -> Float[Tensor, "placement d_model"]:
    """What each placement's logit reads before the final norm, at a scale of 1."""
    u = view.unembedding(torch.arange(board.n_placements))
    norm = view.wiring.final_norm
    if norm is not None:
        u = through_norm(u, view.gain(norm), u.new_ones(1), norm.centres)
    return u.cpu()


def naked_singles(board: Board, placed: Tensor) -> tuple[Tensor, Tensor]:
    """Each cell's number of candidates, and which placements are a cell's only one."""
    position = board.position(placed)
    counts = position.options[:, : board.n_cells].long()
    return counts, position.candidates & (counts == 1).repeat_interleave(board.size, dim=1)
