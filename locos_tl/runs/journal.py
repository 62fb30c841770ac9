"""Results appended to disk as they come, so that a killed run can pick up where it stopped."""

import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO

from locos_tl.errors import InputError
from locos_tl.io.files import writing_to


class Journal:
    """JSON lines of `[key, result]`, in one file for each computation and process."""

    def __init__(self, folder: Path, rank: int, suffix: str = ".jsonl") -> None:
        self.folder = folder
        self.rank = rank
        self.suffix = suffix

    def read(self, name: str) -> dict[str, Any]:
        """What any process has saved."""
        paths = sorted(self.folder.glob(f"{name}.*{self.suffix}"))
        return {key: result for path in paths for key, result in entries(path)}

    def append(self, name: str, results: dict[str, Any]) -> None:
        lines = [json.dumps(pair, default=lambda x: x.tolist()) + "\n" for pair in results.items()]
        path = self.folder / f"{name}.{self.rank}{self.suffix}"
        with writing_to(path):
            self.folder.mkdir(parents=True, exist_ok=True)
            with path.open("a+b") as file:
                _drop_unfinished_line(file)
                file.write("".join(lines).encode())
                file.flush()
                os.fsync(file.fileno())


def entries(path: Path) -> Iterator[tuple[str, Any]]:
    """A last line that a kill cut short is not a result."""
    for number, line in enumerate(path.read_bytes().split(b"\n")[:-1], 1):
        try:
            key, result = json.loads(line)
        except (ValueError, TypeError):
            raise InputError(
                f"{path}, line {number} is damaged: delete that line to compute it again."
            ) from None
        yield key, result


def _drop_unfinished_line(file: BinaryIO) -> None:
    if file.tell() == 0:
        return
    file.seek(-1, os.SEEK_END)
    if file.read(1) != b"\n":
        file.seek(0)
        file.truncate(file.read().rfind(b"\n") + 1)
