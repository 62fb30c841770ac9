"""Set up a private environment in this folder if there is none yet, then work in it.

    python3 do.py run [OPTIONS]     the main job: `locos-tl run`
    python3 do.py test [OPTIONS]    the tests: `pytest`, on every core
    python3 do.py test --all        also the slow ones: notebooks, browsers and real models
    python3 do.py lint              ruff and mypy
    python3 do.py docs              the manual as a site, in site/
    python3 do.py bench [OPTIONS]   the benchmarks
    python3 do.py results [DATA]    the studies behind docs/results.md, and its tables
    python3 do.py setup             only the environment

TRANSFORMER_LENS=3.9 in the environment picks that line, in an environment of its own, with the
lowest version of every dependency that pyproject.toml allows. PyTorch alone stays the same.
"""

import hashlib
import os
import re
import subprocess
import sys
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parent
TORCH = "torch==2.13.0"  # the release that the tests and the documented figures ran on
COMMANDS = {
    "run": [["-m", "locos_tl", "run"]],
    "test": [["-m", "pytest", "--numprocesses=auto", "--maxprocesses=8", "--dist=worksteal"]],
    "docs": [["-m", "mkdocs", "build", "--strict", "--quiet"]],
    "lint": [["-m", "ruff", "check"], ["-m", "ruff", "format", "--check"], ["-m", "mypy"]],
    "bench": [["benchmarks/run.py"]],
    "results": [[str(ROOT / "benchmarks" / "reproduce.py")]],
    "setup": [],
}


def lowest_versions() -> list[str]:
    project = (ROOT / "pyproject.toml").read_text(encoding="utf-8")
    bounds = re.findall(r'"([\w-]+)>=([\d.]+)', project.partition("[project]")[2])
    return [f"{name}=={version}" for name, version in bounds if name != "torch"]


def environment() -> Path:
    """The environment's Python. It is installed into again whenever pyproject.toml changes."""
    line = os.environ.get("TRANSFORMER_LENS", "4")
    folder = ROOT / f".venv-{line}"
    python = folder / ("Scripts/python.exe" if os.name == "nt" else "bin/python")
    wanted = hashlib.sha256((ROOT / "pyproject.toml").read_bytes() + f"{ROOT}{TORCH}".encode())
    stamp = folder / "installed"
    if not stamp.exists() or stamp.read_text() != wanted.hexdigest():
        print(f"Installing into {folder}. This takes a few minutes, once.", flush=True)
        venv.create(folder, with_pip=True, symlinks=os.name != "nt")
        packages = [TORCH, f"transformer-lens=={line}.*", "--editable", f"{ROOT}[test,lint,docs]"]
        if line == "3.9":
            packages += lowest_versions()
        subprocess.run([python, "-m", "pip", "install", "--quiet", *packages], check=True)
        stamp.write_text(wanted.hexdigest())
    return python


def main() -> None:
    if len(sys.argv) < 2 or sys.argv[1] not in COMMANDS:
        sys.exit(__doc__)
    try:
        python = environment()
        for command in COMMANDS[sys.argv[1]]:
            folder = None if sys.argv[1] in ("run", "results") else ROOT  # the user's own paths
            subprocess.run([python, *command, *sys.argv[2:]], cwd=folder, check=True)
    except subprocess.CalledProcessError as error:
        sys.exit(error.returncode)
    except KeyboardInterrupt:
        sys.exit(130)


if __name__ == "__main__":
    main()
