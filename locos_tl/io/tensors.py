"""Tensors on disk: safetensors, with our format's name, its version and JSON notes."""

import json
from collections.abc import Mapping
from typing import Any

from safetensors import SafetensorError, safe_open
from safetensors.torch import save
from torch import Tensor

from locos_tl.errors import InputError, first_line
from locos_tl.io.files import PathLike, write_bytes
from locos_tl.io.json_text import parse_json, require_version


def write_tensors(
    path: PathLike, kind: str, version: int, tensors: Mapping[str, Tensor], notes: Mapping[str, Any]
) -> None:
    header = json.dumps({"format": kind, "version": version, **notes})
    plain = {name: x.cpu().contiguous() for name, x in tensors.items()}
    write_bytes(path, save(plain, {"locos_tl": header}))


def read_tensors(
    path: PathLike, kind: str, newest: int
) -> tuple[dict[str, Tensor], dict[str, Any]]:
    try:
        with safe_open(path, "pt") as file:
            notes = parse_json((file.metadata() or {}).get("locos_tl", "{}"), str(path))
            require_version(notes, kind, newest, str(path))
            return {name: file.get_tensor(name).clone() for name in list(file.keys())}, notes
    except SafetensorError as error:
        raise InputError(
            f"{path} is damaged ({first_line(error)}): restore or delete it."
        ) from None
