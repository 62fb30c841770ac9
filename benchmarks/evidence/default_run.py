"""What `locos-tl run` finds with no options, on our own facts."""

import subprocess
import sys

import pandas as pd

from evidence.findings import Findings
from evidence.lab import Lab
from locos_tl.curves.estimates import Estimate


def default_run(lab: Lab) -> Findings:
    out = lab.folder / "default run"
    subprocess.run([sys.executable, "-m", "locos_tl", "run", "--out", out], check=True)
    lines: Findings = {}
    for row in pd.read_csv(out / "ablation.csv").itertuples():
        accuracy = Estimate(row.accuracy, row.accuracy_low, row.accuracy_high)
        lines.setdefault(row.method, {})[f"k={row.k}"] = accuracy
    return {"lines": lines}
