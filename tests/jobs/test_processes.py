"""Real processes: kills, ranks, and installs away from the checkout."""

import os
import signal
import socket
import subprocess
import sys

import pandas as pd
import pytest
from cases import ROOT, assert_close

import locos_tl as lt
from locos_tl.cli import main

pytestmark = pytest.mark.process

# The command, killed outright once a stage has saved three batches.
DIES = """
import os, signal, sys
from locos_tl.cli import main
from locos_tl.runs.ledger import Journal
append, saved = Journal.append, []
def dying(self, stage, results):
    append(self, stage, results)
    saved.append(stage)
    if saved.count(sys.argv[1]) == 3:
        os.kill(os.getpid(), signal.SIGKILL)
Journal.append = dying
main(sys.argv[2:])
"""


def python(*arguments, **options):
    return subprocess.run(
        [sys.executable, *map(str, arguments)],
        capture_output=True,
        text=True,
        timeout=300,
        **options,
    )


@pytest.fixture(scope="module")
def arguments(checkpoint):
    options = (
        "--teacher-force --n-trials 10 --lengths 300,400 --k 0,3 --max-new-tokens 3 --batch-size 2"
    )
    return [
        "run",
        "--model",
        str(checkpoint("gemma3_text")),
        "--device",
        "cpu",
        *options.split(),
        "--out",
    ]


@pytest.fixture(scope="module")
def assert_like_a_plain_run(arguments, tmp_path_factory):
    plain = tmp_path_factory.mktemp("plain")
    assert main([*arguments, str(plain)]) == 0

    def check(folder):
        for path in plain.glob("*.json"):
            assert_close(
                lt.HeadScores.load(folder / path.name).per_trial, lt.HeadScores.load(path).per_trial
            )
        for name in ("ablation.csv", "generations.csv"):
            pd.testing.assert_frame_equal(
                pd.read_csv(folder / name), pd.read_csv(plain / name), rtol=1e-4
            )
        assert saved_results(folder) == saved_results(plain)  # none was computed twice

    return check


def saved_results(folder, files="*"):
    return sum(path.read_text().count("\n") for path in (folder / "state/progress").glob(files))


def test_killed_twice_and_resumed(arguments, assert_like_a_plain_run, tmp_path):
    assert python("-c", DIES, "scoring", *arguments, tmp_path).returncode == -signal.SIGKILL
    assert saved_results(tmp_path) == 3
    assert python("-c", DIES, "ablation", *arguments, tmp_path).returncode == -signal.SIGKILL
    assert saved_results(tmp_path, "ablation.*") > 0
    assert "Still to come: Do they matter" in (tmp_path / "report.html").read_text()
    assert main([*arguments, str(tmp_path)]) == 0
    assert_like_a_plain_run(tmp_path)


def on_two_processes(*arguments):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    launch = (
        f"-m torch.distributed.run --nproc-per-node 2 --master-addr 127.0.0.1 --master-port {port}"
    )
    env = os.environ | {
        "ACCELERATE_USE_CPU": "true",
        "GLOO_SOCKET_IFNAME": socket.if_nameindex()[0][1],
    }
    return python(*launch.split(), "-m", "locos_tl", *arguments, env=env)


def test_sudoku_training_on_two_processes(tmp_path):
    done = on_two_processes(
        "sudoku", "train", "--size=4", "--steps=3", "--batch-size=4", "--out", tmp_path
    )
    assert (done.returncode, done.stdout.count("Model:")) == (0, 1), done.stderr
    assert pd.read_csv(tmp_path / "losses.csv")["step"].tolist() == [3]


def test_two_processes_over_loopback(arguments, assert_like_a_plain_run, tmp_path):
    done = on_two_processes(*arguments, tmp_path)
    assert done.returncode == 0, done.stderr
    assert done.stdout.count("Report:") == 1
    assert [saved_results(tmp_path, f"scoring.{rank}.jsonl") for rank in (0, 1)] == [3, 2]
    assert_like_a_plain_run(tmp_path)


def test_help_does_not_import_torch():
    done = python("-X", "importtime", "-m", "locos_tl", "run", "--help")
    assert (done.returncode, "--teacher-force" in done.stdout, "torch" in done.stderr) == (
        0,
        True,
        False,
    )


@pytest.mark.download
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_installed_away_from_the_checkout(arguments, tmp_path, source):
    if source == "wheel":
        assert python("-m", "pip", "wheel", "--no-deps", "-w", tmp_path, ROOT).returncode == 0
        [package] = tmp_path.glob("*.whl")
    elif (ROOT / ".git").exists():
        package = f"git+{ROOT.as_uri()}"
    else:
        pytest.skip("this is not a git checkout")
    done = python("-m", "pip", "install", "--no-deps", "--target", tmp_path / "site", package)
    assert done.returncode == 0, done.stderr
    env = os.environ | {"PYTHONPATH": str(tmp_path / "site")}
    where = python("-c", "import locos_tl; print(locos_tl.__file__)", cwd=tmp_path, env=env)
    assert where.stdout.startswith(str(tmp_path))
    done = python(tmp_path / "site/bin/locos-tl", *arguments, "out", cwd=tmp_path, env=env)
    assert done.returncode == 0, done.stderr
    assert (tmp_path / "out/report.html").exists()
    done = python("-m", "locos_tl", "sudoku", "solve", "1" + "." * 35, cwd=tmp_path, env=env)
    assert (done.returncode, len(done.stdout)) == (0, 37), done.stderr
