"""The `--out` folder and its report. A folder belongs to one model and one set of settings."""

import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property
from importlib.resources import files
from pathlib import Path
from typing import Any

import pandas as pd
from filelock import FileLock, Timeout
from jinja2 import Environment, StrictUndefined
from markupsafe import Markup, escape
from plotly.graph_objects import Figure
from plotly.offline import get_plotlyjs

from locos_tl.defaults import library_versions
from locos_tl.errors import InputError, ModelError
from locos_tl.io.files import PathLike, digest, parse_json, read_text, require_version, write_text
from locos_tl.model.view.identity import ModelInfo, changed_parts
from locos_tl.runs.ledger import Journal, rank

_FORMAT = "locos_tl.run"
VERSION = 4
BESIDE_EARLIER = ".v3.jsonl"  # ends the journals that we add to a folder of version 1 or 2
_DATA = ("trials", "others", "pairs", "prompts", "examples")  # settings that stand for input files


@dataclass(frozen=True)
class SavedRun:
    """What `state/run.json` holds."""

    version: int
    settings: dict[str, Any]
    inputs: dict[str, str]  # the model's fingerprint under "weights", and each trial set's digest
    model: ModelInfo | None  # a run of version 1 gets it when it is first resumed
    journal: str = "progress"  # the folder in `state` that has its finished work
    failed: bool = False  # whether bad input ended it


def saved_run(folder: Path) -> SavedRun | None:
    """The run that a folder belongs to. A run that ended with no result does not count."""
    run = _last_run(folder)
    if run is None:
        return None
    has_results = any(path.name not in ("state", "trials") for path in folder.glob("[!.]*"))
    has_work = not run.failed and (folder / "state" / run.journal).exists()
    return run if has_results or has_work else None


def _last_run(folder: Path) -> SavedRun | None:
    file = folder / "state" / "run.json"
    if not file.is_file():
        return None
    data = parse_json(read_text(file, "utf-8"), str(file))
    require_version(data, _FORMAT, VERSION, str(file))
    if not all(isinstance(data.get(part), dict) for part in ("settings", "inputs")):
        raise InputError(f"{file} is damaged: restore it, or choose another --out.")
    optional = {name: data[name] for name in ("journal", "failed") if name in data}
    return SavedRun(
        data["version"], data["settings"], data["inputs"], data.get("model"), **optional
    )


def require_same(folder: Path, there: Mapping[str, Any], here: Mapping[str, Any]) -> None:
    """Refuse settings that differ from the folder's. One that it does not record is None."""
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
    """A command's `--out` folder. It is checked at once, and not written until `claimed`.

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
        if _last_run(path) is None and taken:
            raise InputError(
                f"{path} holds {taken[0]}, which is from no run of ours: choose another --out."
            )

    def _checked_run(self) -> SavedRun | None:
        saved = saved_run(self.path)
        if saved:
            settings = dict(self._settings)
            if saved.model and Path(settings["model"]).is_dir():  # its weights will tell
                del settings["model"]
            require_same(self.path, self._defaults | saved.settings, settings)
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
            # Checked again, as another run may have come and gone.
            run = self._checked_run() or self._new_run(inputs, model)
            require_same(self.path, run.inputs, inputs)
            if run.model is None:
                run = replace(run, model=model)
                self._record(run)
            elif changed := changed_parts(run.model, model):
                _refuse(self.path, [f"{part}: not the model's of then" for part in changed])
            suffix = ".jsonl" if run.version >= 3 else BESIDE_EARLIER
            try:
                yield Journal(state / run.journal, rank(), suffix)
            except (InputError, ModelError):
                if run.version == VERSION:
                    self._record(replace(run, failed=True))
                raise

    def _new_run(self, inputs: dict[str, str], model: ModelInfo) -> SavedRun:
        """The record of a new run. It takes over a failed run's work if only input files differ."""
        settings = json.loads(json.dumps(dict(self._settings)))
        run = SavedRun(VERSION, settings, inputs, None)
        last = _last_run(self.path)
        if last is None:
            return run
        fixed = {name: value for name, value in settings.items() if name not in _DATA}
        is_alike = all(last.settings.get(name) == value for name, value in fixed.items())
        if is_alike and last.model and not changed_parts(last.model, model):
            return replace(run, journal=last.journal)
        return replace(run, journal=f"progress_{digest(repr([fixed, model['identity']]))}")

    def _record(self, run: SavedRun) -> None:
        data = {"format": _FORMAT, **vars(run)}
        write_text(self.path / "state" / "run.json", json.dumps(data, indent=1) + "\n")


@dataclass(frozen=True)
class Section:
    """A part of a report. Items are paragraphs, results, figures, tables, `Markup`, or sections."""

    title: str
    items: Sequence[Any]
    appendix: bool = False  # it comes after the sections that are not

    @cached_property
    def body(self) -> Markup:
        return Markup("\n").join(map(_html, self.items))

    @property
    def folded(self) -> Markup:
        return Markup("<details><summary>{}</summary>{}</details>").format(self.title, self.body)


def _html(item: Any) -> Markup:
    if isinstance(item, Section):
        return item.folded
    if isinstance(item, Figure):
        config = {"displaylogo": False, "responsive": True, "showSendToCloud": False}
        height = item.layout.height
        return Markup(
            item.to_html(config, full_html=False, include_plotlyjs=False, default_height=height)
        )
    if isinstance(item, pd.DataFrame):
        table = item.to_html(
            index=False, border=0, classes="text", na_rep="", float_format="{:.3g}".format
        )
        return Markup(f'<div class="scroll">{table}</div>')
    if isinstance(item, Markup):
        return item
    if isinstance(item, str):
        return Markup(f"<p>{escape(item)}</p>")
    return Markup(item.__html__())


@dataclass(frozen=True)
class Report:
    title: str
    lead: str
    sections: Sequence[Section]
    settings: Mapping[str, Any]
    pending: Sequence[str] = ()  # the titles of sections that are still being computed
    findings: Sequence[str] = ()

    def save(self, path: PathLike) -> None:
        environment = Environment(autoescape=True, undefined=StrictUndefined, trim_blocks=True)
        template = files(__package__).joinpath("report.html.j2").read_text(encoding="utf-8")
        page = environment.from_string(template).render(
            title=self.title,
            lead=self.lead,
            pending=self.pending,
            findings=self.findings,
            sections=sorted(self.sections, key=lambda section: section.appendix),
            settings=Section("Settings", [self._settings_table()]),
            plotly=Markup(get_plotlyjs()),
        )
        write_text(path, page)

    def _settings_table(self) -> pd.DataFrame:
        rows = []
        for name, value in {**self.settings, **library_versions()}.items():
            if isinstance(value, Mapping):
                value = [f"{key} {part!s:.16}" for key, part in value.items()]
            if isinstance(value, (list, tuple)):
                value = ", ".join(map(str, value))
            if value not in (None, ""):
                rows.append((name, str(value)))
        return pd.DataFrame(rows, columns=["setting", "value"])
