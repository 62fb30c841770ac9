"""The `--out` folder. It belongs to one set of settings, and refuses any other."""

import json
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from locos_tl.errors import InputError
from locos_tl.io.files import parse_json, read_text, require_version, write_text
from locos_tl.runs.journal import Journal

_FORMAT, _VERSION = "locos_tl.run", 1


def require_same(folder: Path, there: Mapping[str, Any], here: Mapping[str, Any]) -> None:
    """A setting that an older run does not record counts as None."""
    here = json.loads(json.dumps(here))
    changes = [f"{k}: {there.get(k)} there, {here[k]} now" for k in here if there.get(k) != here[k]]
    if changes:
        raise InputError(
            f"{folder} holds a run with other settings ({'; '.join(changes[:6])}). Repeat its "
            "settings to resume it, or choose another --out."
        )


class RunFolder:
    """Checks the folder on creation, and writes nothing until `claimed`."""

    def __init__(
        self, path: Path, settings: Mapping[str, Any], outputs: Iterable[str], rank: int
    ) -> None:
        self.path, self.settings, self.rank = path, settings, rank
        self.journal = Journal(path / "state" / "progress", rank)
        self._file = path / "state" / "run.json"
        if path.exists() and not path.is_dir():
            raise InputError(f"{path} is a file: give --out a folder.")
        taken = [x for x in ("report.html", "state/progress", *outputs) if (path / x).exists()]
        if not self.inputs() and taken:
            raise InputError(
                f"{path} holds {taken[0]}, which is from no run of ours: choose another --out."
            )

    def inputs(self) -> dict[str, str]:
        """The digests that the run in this folder was claimed with, if there is one."""
        if not self._file.exists():
            return {}
        saved = parse_json(read_text(self._file), str(self._file))
        require_version(saved, _FORMAT, _VERSION, str(self._file))
        if not all(isinstance(saved.get(part), dict) for part in ("settings", "inputs")):
            raise InputError(f"{self._file} is damaged: restore it, or choose another --out.")
        require_same(self.path, saved["settings"], self.settings)
        return saved["inputs"]

    @contextmanager
    def claimed(self, inputs: Mapping[str, str]) -> Iterator[None]:
        """Hold the folder. `inputs` are digests of what is known only once the model is loaded."""
        self._file.parent.mkdir(parents=True, exist_ok=True)
        try:
            lock = FileLock(self._file.with_name(f"lock.{self.rank}")).acquire(timeout=0)
        except Timeout:
            raise InputError(
                f"Another run is using {self.path}: wait, or choose another --out."
            ) from None
        with lock:
            if saved := self.inputs():  # again: another run may have come and gone meanwhile
                require_same(self.path, saved, inputs)
            else:
                state = {"format": _FORMAT, "version": _VERSION, "settings": self.settings}
                write_text(self._file, json.dumps(state | {"inputs": inputs}, indent=1) + "\n")
            yield
