"""What it costs to start, and to start again after a kill."""

import subprocess
import sys
import tempfile
import time
from pathlib import Path
from unittest.mock import patch

import numpy as np
from common import MODEL
from rounds import with_range

from locos_tl.cli import main
from locos_tl.runs.ledger import Journal

_ROUNDS = 3
_THEIRS = "from transformer_lens.model_bridge import TransformerBridge as B; B.boot_transformers"
_OURS = "import locos_tl; locos_tl.load"


def _seconds(call: str) -> float:
    start = time.perf_counter()
    program = f"{call}({MODEL!r}, device='cpu')"
    subprocess.run([sys.executable, "-c", program], check=True, capture_output=True)
    return time.perf_counter() - start


def _saves(folder: Path, most: int | None = None) -> list[float]:
    """When a run began, and saved. It is killed just before a save, which loses the most."""
    times = [time.perf_counter()]
    append = Journal.append

    def noted(*given: object) -> None:
        times.append(time.perf_counter())
        if len(times) - 1 == most:
            raise KeyboardInterrupt
        append(*given)

    with patch.object(Journal, "append", noted):
        main(["run", "--n", "24", "--quiet", "--out", str(folder)])
    return times


def report() -> None:
    theirs, ours = np.array([[_seconds(_THEIRS), _seconds(_OURS)] for _ in range(_ROUNDS)]).T
    print(f"\nImport and load: {np.median(ours):.1f} s, {with_range(ours / theirs)} times theirs")
    with tempfile.TemporaryDirectory() as folder:
        whole = np.array(_saves(Path(folder, "whole")))
        halfway = int(np.searchsorted(whole, (whole[0] + whole[-1]) / 2))
        parts = [_saves(Path(folder, "killed"), most) for most in (halfway, None)]
    together = sum(part[-1] - part[0] for part in parts)
    print(
        f"A run on 24 trials: {whole[-1] - whole[0]:.0f} s, at most {np.diff(whole[1:]).max():.0f} "
        f"s between two saves. Killed halfway and resumed, with its second load: {together:.0f} s"
    )
