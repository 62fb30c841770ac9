"""Results appended to disk as they come, so that a killed run can pick up where it stopped."""

import json
import os
from pathlib import Path
from typing import Any

from locos_tl.errors import InputError


class Journal:
    """JSON lines of `[key, result]`, in one file for each stage and process."""

    def __init__(self, folder: Path, rank: int) -> None:
        self.folder, self.rank = folder, rank

    def read(self, stage: str) -> dict[str, Any]:
        """What any process has saved. A last line that a kill cut short is not a result."""
        results = {}
        for path in sorted(self.folder.glob(f"{stage}.*.jsonl")):
            for number, line in enumerate(path.read_bytes().split(b"\n")[:-1], 1):
                try:
                    key, result = json.loads(line)
                except (ValueError, TypeError):
                    raise InputError(
                        f"{path}, line {number} is damaged: delete that line to compute it again."
                    ) from None
                results[key] = result
        return results

    def append(self, stage: str, results: dict[str, Any]) -> None:
        lines = (json.dumps(pair, default=lambda x: x.tolist()) + "\n" for pair in results.items())
        self.folder.mkdir(parents=True, exist_ok=True)
        with (self.folder / f"{stage}.{self.rank}.jsonl").open("a+b") as file:
            if file.tell() and file.seek(-1, os.SEEK_END) >= 0 and file.read(1) != b"\n":
                file.seek(0)
                file.truncate(file.read().rfind(b"\n") + 1)
            file.write("".join(lines).encode())
            file.flush()
            os.fsync(file.fileno())
