"""Load a trained model, and let it solve puzzles by its own greedy output."""

from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

import pandas as pd
import torch
from jaxtyping import Int
from scipy.stats import binomtest
from torch import Tensor

from locos_tl.errors import InputError
from locos_tl.heads import Marks
from locos_tl.io.display import Result, Summary
from locos_tl.io.files import PathLike, parse_json, read_text, require_version
from locos_tl.maths.statistics import share_interval
from locos_tl.model import Model
from locos_tl.model.checking.self_check import checked_view
from locos_tl.model.loading.load import load
from locos_tl.model.running.batch import Batching
from locos_tl.model.running.decode import decode, new_batch
from locos_tl.model.view.model_view import ModelView
from locos_tl.model.view.undo import borrows_model
from locos_tl.sudoku.board import BOXES, Board, as_text, board_of
from locos_tl.sudoku.presets import BUNDLED, FORMAT, VERSION, Recipe, bundled_folder, recipe_of
from locos_tl.sudoku.puzzles import checked, is_solution, numbered, stream
from locos_tl.sudoku.solver import replay

_BATCH = 256


def _folder(path: PathLike | None) -> Path:
    """A model's folder. The user's own, whole or half trained, comes before a bundled one."""
    if path is None:
        return bundled_folder("small")
    folder = Path(path).expanduser()
    is_theirs = any((folder / name).exists() for name in ("config.json", "checkpoint.safetensors"))
    return bundled_folder(str(path)) if path in BUNDLED and not is_theirs else folder


def recipe_in(path: PathLike | None) -> Recipe:
    """The recipe of the model in a folder, without loading it."""
    config = _folder(path) / "config.json"
    if not config.is_file():
        raise FileNotFoundError(
            f"No model at {config.parent}: it has no config.json. Train one there first."
        )
    data = parse_json(read_text(config, "utf-8"), str(config))
    notes = data.get("sudoku", {}) if isinstance(data, dict) else {}
    require_version(notes, FORMAT, VERSION, str(config))
    return recipe_of(notes)


def load_model(path: PathLike | None = None, *, device: str | None = None) -> Model:
    """Load a Sudoku model, bundled or from a folder, as a `TransformerBridge`.

    Args:
        path: A folder from `train`, or a bundled 6×6 model: "small" (the default), which places
            singles, or "search", which also guesses and backtracks.
    """
    recipe_in(path)
    return load(_folder(path), device=device)


def board_for(view: ModelView) -> Board:
    """The board whose vocabulary the model has."""
    for size in BOXES:
        if board_of(size).d_vocab == view.model.cfg.d_vocab:
            return board_of(size)
    raise InputError(
        f"{view.name} is not a Sudoku model: get one from sudoku.load_model or sudoku.train."
    )


def _complete(view: ModelView, board: Board, grids: Int[Tensor, "batch cell"]) -> list[str]:
    """The grid that the model leaves for each puzzle. Those with as many clues decode together."""
    prompts = [_prompt(board, grid) for grid in grids]
    lengths = grids.count_nonzero(-1)
    finished = torch.zeros_like(grids)
    for length in lengths.unique():
        for rows in (lengths == length).nonzero()[:, 0].split(_BATCH):
            traces = _greedy(view, board, [prompts[row] for row in rows])
            finished[rows] = torch.tensor([replay(board, trace) for trace in traces])
    return as_text(finished)


def _prompt(board: Board, grid: Int[Tensor, " cell"]) -> list[int]:
    """A puzzle's clues as tokens, shuffled as in training. Its own text is the seed."""
    clues = board.placed(grid).nonzero()[:, 0]
    [text] = as_text(grid[None])
    order = torch.randperm(len(clues), generator=stream(text))
    return [*clues[order].tolist(), board.clues_end]


@dataclass
class _WrittenTrace:
    """The clues and the moves so far. It ends at `success`, or with the model's context."""

    tokens: list[int]
    success: int
    limit: int

    @property
    def last_token(self) -> int:
        return self.tokens[-1]

    @property
    def done(self) -> bool:
        return self.last_token == self.success or len(self.tokens) >= self.limit

    def add(self, token: int) -> None:
        self.tokens.append(token)


def _greedy(view: ModelView, board: Board, prompts: list[list[int]]) -> list[list[int]]:
    traces = [_WrittenTrace(list(prompt), board.success, view.n_ctx) for prompt in prompts]
    batch = new_batch(view, Batching(), [Marks(len(prompt)) for prompt in prompts])
    batch.feed([prompt[:-1] for prompt in prompts])
    decode(batch, traces)
    return [trace.tokens for trace in traces]


@borrows_model
def solve(model: Model, puzzles: str | Iterable[str]) -> list[str]:
    """The grid that the model's greedy tokens leave for each puzzle, right or wrong.

    No solver or legality mask is behind it. A cell that the model never filled is `.`.
    """
    view = checked_view(model)
    board = board_for(view)
    located = numbered(puzzles)
    if not located:
        return []
    _, grids, _ = checked(located, board.size)
    return _complete(view, board, grids)


class Accuracy(Result):
    """How well a model solves puzzles.

    Attributes:
        puzzles: A row each: `puzzle, grid, solved`, and how many `blanks` it had and got `right`.
    """

    def __init__(self, puzzles: pd.DataFrame) -> None:
        self.puzzles = puzzles

    def to_frame(self) -> pd.DataFrame:
        """A table of `measure, accuracy, low, high`, for "grids" and for blank "cells": 95%
        intervals.
        """
        solved = torch.tensor(self.puzzles["solved"].tolist()).double()
        blanks = torch.tensor(self.puzzles["blanks"].tolist()).double()
        right = torch.tensor(self.puzzles["right"].tolist()).double()
        grids = binomtest(int(solved.sum()), len(solved)).proportion_ci(method="wilson")
        cells = share_interval(right / blanks.clamp(min=1), 0, weights=blanks).tolist()
        rows = [
            ("grids", float(solved.mean()), *grids),
            ("cells", float(right.sum() / blanks.sum()), *cells),
        ]
        return pd.DataFrame(rows, columns=["measure", "accuracy", "low", "high"])

    def _summary(self) -> Summary:
        return Summary(f"Greedy accuracy on {len(self.puzzles):,} puzzles", self.to_frame())


@borrows_model
def evaluate(model: Model, puzzles: str | Iterable[str]) -> Accuracy:
    """The share of grids that `solve` completes, and of blank cells that it gets right."""
    view = checked_view(model)
    board, grids, solutions = checked(numbered(puzzles), board_for(view).size)
    rows = []
    for puzzle, grid, solution in zip(
        as_text(grids), _complete(view, board, grids), as_text(solutions), strict=True
    ):
        solved = is_solution(puzzle, grid)  # a puzzle may have other solutions than ours
        right = sum(
            clue == "." and (solved or a == b)
            for clue, a, b in zip(puzzle, grid, solution, strict=True)
        )
        rows.append((puzzle, grid, solved, puzzle.count("."), right))
    return Accuracy(pd.DataFrame(rows, columns=["puzzle", "grid", "solved", "blanks", "right"]))
