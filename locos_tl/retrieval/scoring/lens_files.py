"""A tuned lens on disk: our format, and the layouts that others have published."""

import pickle
from pathlib import Path
from typing import Any

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from locos_tl.errors import InputError, first_line
from locos_tl.io.files import PathLike
from locos_tl.io.tensors import read_tensors, write_tensors

_FORMAT = "locos_tl.tuned_lens"
_VERSION = 1
_THEIR_NAMES = ("params.pt", "translators.pt")

Weights = Float[Tensor, "layer d_model d_model"]
Biases = Float[Tensor, "layer d_model"]


def save(path: PathLike, weights: Weights, biases: Biases, meta: dict[str, Any]) -> None:
    write_tensors(path, _FORMAT, _VERSION, {"weights": weights, "biases": biases}, {"meta": meta})


def load(path: Path) -> tuple[Weights, Biases, dict[str, Any]]:
    if path.is_dir():
        present = [path / name for name in _THEIR_NAMES if (path / name).exists()]
        path = present[0] if present else path / _THEIR_NAMES[0]
    with path.open("rb") as file:
        is_safetensors = file.read(9)[8:] == b"{"
    unreadable = (pickle.UnpicklingError, EOFError, RuntimeError, OSError)
    misshapen = (LookupError, TypeError, ValueError, AttributeError)
    try:
        if is_safetensors:
            tensors, notes = read_tensors(path, _FORMAT, _VERSION)
            return tensors["weights"], tensors["biases"], notes["meta"]
        return *_translators(_tensors_only(path)), {}
    except InputError:
        raise
    except (*unreadable, *misshapen) as error:
        raise InputError(
            f"{path} is not a tuned lens, which holds the tensors 0.weight, 0.bias, 1.weight and "
            f"so on, or an A and a b for each layer ({type(error).__name__}: "
            f"{first_line(error)[:60]})."
        ) from None


def _tensors_only(path: Path) -> Any:
    """No code in the file can run. NumPy's numbers are allowed, as some files keep their losses."""
    numbers: list[Any] = [np.float64(0), np.float32(0), np.int64(0)]
    allowed: list[Any] = [np.dtype, *(type(number.dtype) for number in numbers)]
    scalar = numbers[0].__reduce__()[0]
    allowed += [(scalar, f"numpy.{core}.multiarray.scalar") for core in ("core", "_core")]
    with torch.serialization.safe_globals(allowed):
        return torch.load(path, map_location="cpu", weights_only=True)


def _translators(state: Any) -> tuple[Weights, Biases]:
    state = state.get("translators", state)
    named = {str(key).removeprefix("layer_translators."): value for key, value in state.items()}
    if "0" in named:
        # Here A is the whole map h → Ah + b, and not what is added to h.
        entries = [named[str(layer)] for layer in range(len(named))]
        maps = torch.stack([entry["A"] for entry in entries]).float()
        return maps - torch.eye(maps.shape[-1]), torch.stack([entry["b"] for entry in entries])
    layers = range(max(1, sum(key.endswith(".weight") and key[0].isdigit() for key in named)))
    weights = torch.stack([named[f"{layer}.weight"] for layer in layers])
    return weights, torch.stack([named[f"{layer}.bias"] for layer in layers])
