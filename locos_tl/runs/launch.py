"""What every command that runs a model needs: the model, a folder, and work that resumes."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pandas as pd

from locos_tl.errors import InputError
from locos_tl.io.files import write_csv
from locos_tl.model.loading import load
from locos_tl.model.stream import Plan
from locos_tl.runs.folder import RunFolder
from locos_tl.runs.report import Section, write_page
from locos_tl.runs.runner import Work, rank, ranks

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


@dataclass(frozen=True)
class Launch:
    """Where and how a job runs; none of it changes a result. Only the first process writes."""

    out: Path
    device: str | None
    device_map: str | None
    plan: Plan
    progress: bool
    printer: Callable[[object], None]

    def folder(self, settings: Mapping[str, Any], outputs: Iterable[str]) -> RunFolder:
        return RunFolder(self.out, settings, outputs, rank())

    def load(self, name: str, revision: str | None, dtype: str) -> Any:
        group = ranks()
        if group and (self.device_map or self.device not in (None, group.device.type)):
            raise InputError(
                "The launcher gives each process its device: drop --device and --device-map."
            )
        device = group.device.type if group else self.device
        return load(name, device=device, dtype=dtype, revision=revision, device_map=self.device_map)

    def work(self, folder: RunFolder) -> Work:
        return Work(self.plan, self.progress, folder.journal, ranks())

    def keep(self, name: str, result: Any) -> None:
        """Write a table as CSV, or whatever has a `save`."""
        if rank():
            return
        if isinstance(result, pd.DataFrame):
            write_csv(self.out / name, result)
        else:
            result.save(self.out / name)

    def show(self, result: object) -> None:
        if not rank():
            self.printer(result)

    def report(
        self, title: str, lead: str, sections: list[Section], settings: Mapping[str, Any]
    ) -> None:
        if not rank():
            write_page(self.out / "report.html", title, lead, sections, settings)
            self.show(f"Report: {self.out / 'report.html'}")
