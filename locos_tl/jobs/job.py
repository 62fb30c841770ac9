"""`Job`: the one way to run a command, from its `--out` folder to its report.

A job checks the folder, loads the model, and only then claims the folder. It runs its stages in
turn, and each stage's results are saved, printed and added to the report as soon as they are ready.
Under a launcher, only the first process writes and prints.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import pandas as pd

from locos_tl.data.reading import read_trials
from locos_tl.data.trials import Trials, as_jsonl
from locos_tl.errors import InputError, NoGapError
from locos_tl.io import console
from locos_tl.io.files import digest, write_csv, write_text
from locos_tl.jobs.migrations import Earlier
from locos_tl.jobs.options import ModelOptions
from locos_tl.model import Model
from locos_tl.model.checking.self_check import checked_view
from locos_tl.model.loading.load import load
from locos_tl.model.text.tokenizer import Tokenizer
from locos_tl.model.view.identity import describe
from locos_tl.runs.folder import Report, RunFolder, Section, saved_run
from locos_tl.runs.ledger import rank, ranks, resumable


@dataclass(frozen=True)
class Findings:
    """What a stage has to show."""

    files: Mapping[str, Any]  # from a file's name to a DataFrame, a text, or what has a `save`
    printed: Sequence[Any]
    sections: Sequence[Section] = ()
    sentences: Sequence[str] = ()  # its answer, for the top of the report
    doubts: Sequence[str] = ()  # that go before all other findings


@dataclass(frozen=True)
class Stage:
    """One experiment of a command.

    Attributes:
        files: The files that it writes. The last shows that it has run.
    """

    name: str
    title: str
    run: Callable[..., Findings]
    files: tuple[str, ...]


class Job:
    """A command's folder and its model. Nothing is written before `run`.

    Args:
        load: Loads the model. If the settings have a "dtype", it is given that.
        settings: All that decides the results. A folder with other settings is refused, before the
            model is loaded.
        files: The files that the run will write, which must not be somebody else's.
        defaults: Stand in for settings that were added after the folder's run began.
    """

    def __init__(
        self,
        out: Path,
        load: Callable[..., Model],
        settings: Mapping[str, Any],
        files: Iterable[str],
        defaults: Mapping[str, Any] | None = None,
    ) -> None:
        self.out = out
        settings = dict(settings)
        chooses_dtype = settings.get("dtype", "") is None
        if chooses_dtype and (saved := saved_run(out)):  # a run goes on as it began, on any device
            settings["dtype"] = saved.settings.get("dtype")
        self._folder = RunFolder(out, settings, files, defaults)
        self.is_resumed = self._folder.saved is not None

        self.model = load(settings["dtype"]) if "dtype" in settings else load()
        self.view = checked_view(self.model)
        self.tokenizer = Tokenizer(self.view)
        self.about = describe(self.view)
        if chooses_dtype:
            settings["dtype"] = self.about["dtype"]  # which the folder then records
        self.show(f"{self.view.name} runs on {self.view.device}, in {self.about['dtype']}.")

    def run(
        self,
        stages: Sequence[Stage],
        *arguments: Any,
        report: Report | None = None,
        sets: Mapping[str, Trials] | None = None,
    ) -> None:
        """Run or resume the stages.

        Args:
            arguments: For each stage's `run`.
            report: What the report has before any stage has run.
            sets: Trials that the folder stores, as they were made for its model.
        """
        sets = sets or {}
        earlier = Earlier(self.out)
        stored = stored_sets(self.out)
        digests = {name: digest(as_jsonl(trials)) for name, trials in sets.items()}
        with self._folder.claimed(self.about, digests) as journal:
            for name, trials in sets.items():
                self.keep(f"trials/{name}.jsonl", trials)

            for place, stage in enumerate(stages):
                with resumable(journal, earlier.inheritance(stage.name, stored)):
                    findings = _findings_of(stage, arguments, is_alone=len(stages) == 1)
                for name, result in findings.files.items():
                    self.keep(name, result)
                for result in findings.printed:
                    self.show(result)
                if report:
                    report = replace(
                        report,
                        sections=[*report.sections, *findings.sections],
                        findings=[*findings.doubts, *report.findings, *findings.sentences],
                        pending=[later.title for later in stages[place + 1 :]],
                    )
                    self.keep("report.html", report)
        if report:
            self.show(f"Report: {self.out / 'report.html'}")

    def keep(self, name: str, result: Any) -> None:
        """Write a table as CSV, a text as it is, or whatever has a `save`."""
        if rank() > 0:
            return
        if isinstance(result, pd.DataFrame):
            write_csv(self.out / name, result)
        elif isinstance(result, str):
            write_text(self.out / name, result)
        else:
            result.save(self.out / name)

    def show(self, result: object) -> None:
        if rank() == 0:
            console.show(result)


def _findings_of(stage: Stage, arguments: Sequence[Any], is_alone: bool) -> Findings:
    """Run one stage. If it finds no gap to measure it says so, and the others go on."""
    try:
        return stage.run(*arguments)
    except NoGapError as error:
        if is_alone:
            raise
        refusal = f"{stage.title} could not be measured. {error}"
        return Findings({}, [refusal], [Section(stage.title, [refusal])], [refusal])


def load_chosen(options: ModelOptions, dtype: str | None) -> Model:
    """The model that the options ask for, on this process's device under a launcher."""
    device = options.device
    if group := ranks():
        if options.device_map or device not in (None, group.device.type):
            raise InputError(
                "The launcher gives each process its device: drop --device and --device-map."
            )
        device = group.device.type
    return load(
        options.model_name,
        device=device,
        dtype=dtype,
        revision=options.revision,
        device_map=options.device_map,
    )


def stored_sets(folder: Path) -> dict[str, Trials]:
    """The folder's own trials, which a later release might not make alike."""
    saved = saved_run(folder)
    names = [name for name in saved.inputs if name != "weights"] if saved else []
    paths = {name: folder / "trials" / f"{name}.jsonl" for name in names}
    if not all(path.exists() for path in paths.values()):
        return {}
    return {name: read_trials(path, encoding="utf-8") for name, path in paths.items()}
