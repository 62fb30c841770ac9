"""The `--out` folder. It belongs to one model and one set of settings, and refuses any other."""

import json
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from locos_tl.errors import InputError
from locos_tl.io.files import read_text, write_text
from locos_tl.io.json_text import parse_json, require_version
from locos_tl.model.view.identity import ModelInfo, changed_parts
from locos_tl.runs.journal import Journal
from locos_tl.runs.ranks import rank

_FORMAT = "locos_tl.run"
VERSION = 3
BESIDE_EARLIER = ".v3.jsonl"  # ends the journals that we add to a folder of an earlier version


@dataclass(frozen=True)
class SavedRun:
    """What `state/run.json` holds."""

    version: int
    settings: dict[str, Any]
    inputs: dict[str, str]  # the model's fingerprint under "weights", and each trial set's digest
    model: ModelInfo | None  # a run of version 1 gets it when it is first resumed


def saved_run(folder: Path) -> SavedRun | None:
    file = folder / "state" / "run.json"
    if not file.is_file():
        return None
    data = parse_json(read_text(file, "utf-8"), str(file))
    require_version(data, _FORMAT, VERSION, str(file))
    if not all(isinstance(data.get(part), dict) for part in ("settings", "inputs")):
        raise InputError(f"{file} is damaged: restore it, or choose another --out.")
    return SavedRun(data["version"], data["settings"], data["inputs"], data.get("model"))


def require_same(folder: Path, there: Mapping[str, Any], here: Mapping[str, Any]) -> None:
    """A setting that an older run does not record counts as None."""
    here = json.loads(json.dumps(here))
    changed = [name for name in here if there.get(name) != here[name]]
    if changed:
        _refuse(folder, [f"{name}: {there.get(name)} there, {here[name]} now" for name in changed])


def _refuse(folder: Path, changes: list[str]) -> None:
    raise InputError(
        f"{folder} holds a run with other settings ({'; '.join(changes[:6])}). Repeat its "
        "settings to resume it, or choose another --out."
    )


class RunFolder:
    """Checks the folder on creation, and writes nothing until `claimed`.

    `defaults` stand in for settings that were added after the folder's run began.
    """

    def __init__(
        self,
        path: Path,
        settings: Mapping[str, Any],
        outputs: Iterable[str],
        defaults: Mapping[str, Any] | None = None,
    ) -> None:
        self.path = path
        self._settings = settings
        self._defaults = json.loads(json.dumps(defaults or {}))
        if path.exists() and not path.is_dir():
            raise InputError(f"{path} is a file: give --out a folder.")
        taken = [x for x in ("report.html", "state/progress", *outputs) if (path / x).exists()]
        self.saved = self._checked_run()
        if self.saved is None and taken:
            raise InputError(
                f"{path} holds {taken[0]}, which is from no run of ours: choose another --out."
            )

    def _checked_run(self) -> SavedRun | None:
        saved = saved_run(self.path)
        if saved:
            require_same(self.path, self._defaults | saved.settings, self._settings)
        return saved

    @contextmanager
    def claimed(
        self,
        model: ModelInfo,
        digests: Mapping[str, str] | None = None,
    ) -> Iterator[Journal]:
        """Hold the folder, with what is known only once the model is loaded."""
        state = self.path / "state"
        state.mkdir(parents=True, exist_ok=True)
        try:
            lock = FileLock(state / f"lock.{rank()}").acquire(timeout=0)
        except Timeout:
            raise InputError(
                f"Another run is using {self.path}: wait, or choose another --out."
            ) from None
        with lock:
            inputs = {"weights": model["fingerprint"], **(digests or {})}
            new = SavedRun(VERSION, dict(self._settings), inputs, None)
            run = self._checked_run() or new  # again: another run may have come and gone
            require_same(self.path, run.inputs, inputs)
            if run.model is None:
                data = {"format": _FORMAT, **vars(run), "model": model}
                write_text(state / "run.json", json.dumps(data, indent=1) + "\n")
            elif changed := changed_parts(run.model, model):
                _refuse(self.path, [f"{part}: not the model's of then" for part in changed])
            suffix = ".jsonl" if run.version == VERSION else BESIDE_EARLIER
            yield Journal(state / "progress", rank(), suffix)
