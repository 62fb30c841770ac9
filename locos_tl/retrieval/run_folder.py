"""The `--out` folder. It belongs to one set of settings, and refuses any other."""

import json
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from locos_tl.errors import InputError
from locos_tl.files import parse_json, read_text, require_version, write_text
from locos_tl.journal import Journal
from locos_tl.retrieval.trial_files import read_trials
from locos_tl.retrieval.trials import Trials, as_jsonl, digest

_FORMAT, _VERSION = "locos_tl.run", 1
_OUTPUTS = ("report.html", "ablation.csv", "generations.csv", "trials", "state/progress")


class RunFolder:
    """Checks the folder on creation, and writes nothing until `claimed`."""

    def __init__(
        self, path: Path, settings: Mapping[str, Any], score_files: list[str], rank: int
    ) -> None:
        self.path, self.rank = path, rank
        self.settings = json.loads(json.dumps(settings))
        self.journal = Journal(path / "state" / "progress", rank)
        self._file = path / "state" / "run.json"
        if path.exists() and not path.is_dir():
            raise InputError(f"{path} is a file: give --out a folder.")
        taken = [name for name in (*_OUTPUTS, *score_files) if (path / name).exists()]
        if not self._saved() and taken:
            raise InputError(
                f"{path} holds {taken[0]}, which is from no run of ours: choose another --out."
            )

    def _saved(self) -> dict[str, Any] | None:
        if not self._file.exists():
            return None
        saved = parse_json(read_text(self._file), str(self._file))
        require_version(saved, _FORMAT, _VERSION, str(self._file))
        if not all(isinstance(saved.get(part), dict) for part in ("settings", "inputs")):
            raise InputError(f"{self._file} is damaged: restore it, or choose another --out.")
        self._require_same(saved["settings"], self.settings)
        return saved

    def _require_same(self, there: Mapping[str, Any], here: Mapping[str, Any]) -> None:
        changes = [
            f"{k}: {there.get(k)} there, {here[k]} now" for k in here if there.get(k) != here[k]
        ]
        if changes:
            raise InputError(
                f"{self.path} holds a run with other settings ({'; '.join(changes)}). Repeat its "
                "settings to resume it, or choose another --out."
            )

    @contextmanager
    def claimed(
        self, fingerprint: str, make: Callable[[], dict[str, Trials]]
    ) -> Iterator[dict[str, Trials]]:
        """Hold the folder, and give the run's trials: those stored in it, or else new ones."""
        saved = self._saved()
        stored = (
            {name: self._trials_file(name) for name in saved["inputs"] if name != "weights"}
            if saved
            else {}
        )
        whole = stored and all(path.exists() for path in stored.values())
        sets = {name: read_trials(path) for name, path in stored.items()} if whole else make()
        inputs = {"weights": fingerprint} | {name: digest(as_jsonl(sets[name])) for name in sets}
        self._file.parent.mkdir(parents=True, exist_ok=True)
        try:
            lock = FileLock(self._file.with_name(f"lock.{self.rank}")).acquire(timeout=0)
        except Timeout:
            raise InputError(
                f"Another run is using {self.path}: wait, or choose another --out."
            ) from None
        with lock:
            if saved := self._saved():  # again: another run may have come and gone meanwhile
                self._require_same(saved["inputs"], inputs)
            else:
                state = {"format": _FORMAT, "version": _VERSION, "settings": self.settings}
                write_text(self._file, json.dumps(state | {"inputs": inputs}, indent=1) + "\n")
            for name, trials in sets.items():
                if not self._trials_file(name).exists():
                    trials.save(self._trials_file(name))
            yield sets

    def _trials_file(self, name: str) -> Path:
        return self.path / "trials" / f"{name}.jsonl"
