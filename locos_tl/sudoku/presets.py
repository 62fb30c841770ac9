"""The training recipes, and what a trained model's config says of its own."""

import math
from dataclasses import asdict, dataclass, replace
from importlib.resources import files
from pathlib import Path
from typing import Any

from locos_tl.errors import InputError, one_of, whole_number
from locos_tl.sudoku.board import board_of
from locos_tl.sudoku.gpt2 import Shape, new_model

FORMAT = "locos_tl.sudoku_model"
VERSION = 1
BUNDLED = ("small", "search")


def bundled_folder(name: str) -> Path:
    return Path(str(files(__package__) / name))


@dataclass(frozen=True)
class Recipe:
    """All that decides a trained model.

    The target is every right move alike, and Muon trains the blocks' matrices at a rate that is
    flat, then falls. But with `backtracking` and no `slips`, training follows the paper: the
    target is the trace's next token, and AdamW follows a cosine.

    Attributes:
        backtracking: Puzzles may need guesses. Without it, singles solve them all.
        slips: If given, the traces and targets are those of `teacher`, which slips with this
            chance. The puzzles are then minimal, whatever `clues` says.
        grown_from: A bundled model that gives the embeddings and the last layers their start.
        cooling: The share of the steps over which Muon's rate falls to nothing.
    """

    size: int
    shape: Shape
    backtracking: bool
    clues: tuple[int, int]
    steps: int
    batch_size: int
    learning_rate: float
    weight_decay: float
    seed: int = 0
    slips: float | None = None
    grown_from: str | None = None
    cooling: float = 0.4

    @property
    def follows_paper(self) -> bool:
        return self.backtracking and self.slips is None

    def rate(self, step: int) -> float:
        progress = step / self.steps
        warm_up = min(1, (step + 1) / min(100, self.steps / 10))
        cosine = 0.01 + 0.99 * (1 + math.cos(math.pi * progress)) / 2
        decay = cosine if self.follows_paper else min(1, (1 - progress) / self.cooling)
        return self.learning_rate * warm_up * decay

    def untrained(self) -> Any:
        notes = {"sudoku": {"format": FORMAT, "version": VERSION, **asdict(self)}}
        return new_model(self.shape, board_of(self.size).d_vocab, self.seed, notes)


PRESETS = {
    "small": Recipe(
        size=6,
        shape=Shape(4, 3, 192, 384, n_ctx=48, positions=False, embedding_std=0.3),
        backtracking=False,
        clues=(9, 36),
        steps=4500,
        batch_size=96,
        learning_rate=0.01,
        weight_decay=0.03,
    ),
    "search": Recipe(
        size=6,
        shape=Shape(6, 3, 192, 384, n_ctx=192, positions=True, embedding_std=0.3),
        backtracking=True,
        clues=(0, 0),
        steps=6000,
        batch_size=64,
        learning_rate=0.005,
        weight_decay=0.03,
        slips=0.15,
        cooling=1.0,
        grown_from="small",
    ),
    "paper": Recipe(
        size=9,
        shape=Shape(8, 8, 576, 3456, n_ctx=300, positions=True, embedding_std=0.02),
        backtracking=True,
        clues=(17, 36),
        steps=20000,
        batch_size=512,
        learning_rate=1e-3,
        weight_decay=0.1,
    ),
}


def recipe_for(
    preset: str, size: int | None, steps: int | None, batch_size: int | None, seed: int
) -> Recipe:
    one_of("preset", preset, PRESETS)
    recipe = replace(PRESETS[preset], seed=whole_number("seed", seed))
    for name, value in (("steps", steps), ("batch_size", batch_size)):
        if value is not None:
            recipe = replace(recipe, **{name: whole_number(name, value, 1)})  # type: ignore[arg-type]
    if size is None or size == recipe.size:
        return recipe
    cells = board_of(size).n_cells
    low, high = (count * cells // recipe.size**2 for count in recipe.clues)
    shape = replace(recipe.shape, n_ctx=max(recipe.shape.n_ctx, cells + 12))
    return replace(recipe, size=size, shape=shape, clues=(low, high), grown_from=None)


def recipe_of(notes: dict[str, Any]) -> Recipe:
    """The recipe in a model's config."""
    try:
        known = {name: notes[name] for name in Recipe.__dataclass_fields__ if name in notes}
        known |= {"shape": Shape(**notes["shape"]), "clues": tuple(notes["clues"])}
        return Recipe(**known)
    except (KeyError, TypeError) as error:
        raise InputError(f"The model's config.json is damaged ({error!r}): restore it.") from None
