"""`locos-tl circuit`, and `run --also circuit`."""

import shutil
from pathlib import Path

import pandas as pd
import pytest
from cases import open_report

import locos_tl as lt
from locos_tl.circuits import faithfulness, refining, survey

LINE = "circuit --model planted --pairs pairs.csv --edges 5 --steps 2"


@pytest.fixture
def planted(command, checkpoint):
    shutil.copytree(checkpoint("hand_set"), "planted")
    rows = [(f'{i}#<b> "', f'{i}%<b> "', "A", "B") for i in range(4)]
    frame = pd.DataFrame(rows, columns=["Clean", "Corrupted", "Answer", "Rival"])
    frame.to_csv("pairs.csv", sep=";", index=False)
    return command


@pytest.mark.process
def test_the_report_opens_with_its_findings(planted, page):
    status, _, err = planted(LINE)
    assert (status, err) == (0, "")
    assert open_report(page, "locos-circuit") == 4
    assert (
        "5 edges among 2 heads has a faithfulness of 1.0" in page.locator("li").first.inner_text()
    )
    assert "#<b>" in page.locator("table").first.inner_text()  # one pair comes first


@pytest.mark.parametrize("line", [LINE, f"{LINE} --refine --metric kl"])
def test_it_resumes_and_refuses_other_settings(planted, monkeypatch, line):
    assert planted(line)[0] == 0
    saved = lt.Circuit.load("locos-circuit/circuit.json", lt.load("planted"))
    assert (sorted(saved.heads), saved.meta["refined"]) == ([(0, 1), (2, 2)], line != LINE)
    before = pd.read_csv("locos-circuit/faithfulness.csv")
    Path("locos-circuit/faithfulness.csv").unlink()
    for module in (faithfulness, refining, survey):
        monkeypatch.setattr(module, "batches", lambda *_: pytest.fail("computed again"))
    assert planted(line)[0] == 0
    pd.testing.assert_frame_equal(pd.read_csv("locos-circuit/faithfulness.csv"), before)
    assert "other settings" in planted(f"{line} --seed 1")[2]


def test_it_joins_a_run(planted):
    trials = [lt.Trial(f"So {i}, the # of {i} is:\n", f"the # of {i}", "A") for i in range(4)]
    lt.Trials(trials).save("signs.jsonl")
    line = "run --model planted --trials signs.jsonl --k 0,1 --max-new-tokens 1 --teacher-force"
    assert planted(f"{line} --edges 5")[0] == 0
    status, _, err = planted(f"{line} --edges 5 --also circuit")
    assert status == 0, err
    assert "L2H2" in pd.read_csv("locos-results/circuit.csv")["sender"].tolist()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--task sums", "Unknown task"),
        ("--task ioi --pairs pairs.csv", "choose one"),
        ("--pairs trials.jsonl", "clean"),
        ("--metric loss", "Unknown metric"),
        ("--edges 0", "--edges must be"),
    ],
)
def test_what_is_refused(planted, options, message):
    status, _, err = planted(f"circuit --model planted {options}")
    assert (status, message in err, Path("locos-circuit").exists()) == (1, True, False)
