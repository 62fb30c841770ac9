"""Where a command's results go. Under a launcher, only the first process writes and prints."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pandas as pd

from locos_tl.io.files import write_csv
from locos_tl.runs.ranks import rank
from locos_tl.runs.report import Report


@dataclass(frozen=True)
class Output:
    folder: Path
    printer: Callable[[object], None]

    def keep(self, name: str, result: Any) -> None:
        """Write a table as CSV, or whatever has a `save`."""
        if rank() > 0:
            return
        if isinstance(result, pd.DataFrame):
            write_csv(self.folder / name, result)
        else:
            result.save(self.folder / name)

    def show(self, result: object) -> None:
        if rank() == 0:
            self.printer(result)

    def publish(self, report: Report) -> None:
        """Write the report as it stands, and say where it is once it is complete."""
        path = self.folder / "report.html"
        self.keep(path.name, report)
        if not report.pending:
            self.show(f"Report: {path}")
