"""A training run's state in one safetensors file: weights, optimisers, recipe and losses."""

from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

from torch.nn import Module
from torch.optim import Optimizer

from locos_tl.io.tensors import read_tensors, write_tensors
from locos_tl.runs.folder import require_same
from locos_tl.sudoku.presets import Recipe

_FORMAT = "locos_tl.sudoku_checkpoint"
_VERSION = 1
Log = list[dict[str, float]]  # a row a round: step, loss, dropped


def save_checkpoint(
    path: Path, recipe: Recipe, model: Module, optimisers: Sequence[Optimizer], log: Log
) -> None:
    tensors = {f"model/{name}": x for name, x in model.state_dict().items()}
    for number, optimiser in enumerate(optimisers):
        for index, state in optimiser.state_dict()["state"].items():
            tensors |= {f"{number}/{index}/{name}": x for name, x in state.items()}
    write_tensors(path, _FORMAT, _VERSION, tensors, {"recipe": asdict(recipe), "log": log})


def restore(path: Path, recipe: Recipe, model: Module, optimisers: Sequence[Optimizer]) -> Log:
    """Load the checkpoint into the model and the optimisers, if there is one."""
    if not path.exists():
        return []
    named, notes = read_tensors(path, _FORMAT, _VERSION)
    tensors = {tuple(name.split("/")): x for name, x in named.items()}
    stored = {"cooling": Recipe.cooling} | notes["recipe"]  # an older checkpoint has none
    require_same(path.parent, stored, asdict(recipe))
    model.load_state_dict({key[1]: x for key, x in tensors.items() if key[0] == "model"})
    for number, optimiser in enumerate(optimisers):
        state: dict[int, dict[str, Any]] = {}
        for key, x in tensors.items():
            if key[0] == str(number):
                state.setdefault(int(key[1]), {})[key[2]] = x
        optimiser.load_state_dict(optimiser.state_dict() | {"state": state})
    return notes["log"]
