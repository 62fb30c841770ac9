"""What a release offered still works, and what it stored still opens.

Everything in `samples/release_1` was written by the first release, commit a47bbe0.
"""

import json
import shutil
from pathlib import Path

import pandas as pd
import pytest
from cases import FIT, assert_close, write_nolima

import locos_tl as lt

RELEASE = Path(__file__).parent / "samples" / "release_1"
RUN = (
    "run --model model --trials trials.csv --teacher-force --methods locos,attention --k 0,2 "
    "--max-new-tokens 3 --also patch --out out"
)
PAPER = (
    "paper --model model --trials nolima --n 4 --lengths 200 --depths 0,1 --teacher-force "
    "--methods locos --max-new-tokens 1 --check-trials 1 --k 1 --out out"
)
TRANSPORT = "transport responses.csv --model model --out out"


@pytest.fixture
def as_released(command, checkpoint):
    """The model and the files that the released commands ran on."""
    shutil.rmtree("model")
    shutil.copytree(checkpoint("llama"), "model")
    shutil.copy(RELEASE / "trials.csv", ".")
    shutil.copy(RELEASE / "responses.csv", ".")
    write_nolima(Path("nolima"))
    return command


def saved_keys():
    keys = []
    for path in Path("out/state/progress").iterdir():
        stage = path.name.partition(".")[0]
        keys += [(stage, json.loads(line)[0]) for line in path.read_text().splitlines()]
    return keys


@pytest.mark.parametrize(
    ("name", "line"), [("run", RUN), ("paper", PAPER), ("transport", TRANSPORT)]
)
def test_a_half_finished_run_resumes_to_the_same_numbers(as_released, name, line):
    shutil.copytree(RELEASE / f"half_{name}", "out")
    status, _, err = as_released(line)
    assert status == 0, err
    assert len(saved_keys()) == len(set(saved_keys()))  # nothing was computed twice
    for path in (RELEASE / f"finished_{name}").iterdir():
        then = pd.read_csv(path)
        means = [column for column in then if not column.endswith(("low", "high"))]
        if name == "paper":  # its template ends in a tag, after which it had forced a space
            means.remove("logprob")
        now = pd.read_csv(Path("out", path.name))
        pd.testing.assert_frame_equal(now[means], then[means], rtol=1e-3, atol=1e-4)


def test_a_half_finished_run_still_refuses_other_trials(as_released):
    shutil.copytree(RELEASE / "half_run", "out")
    Path("trials.csv").write_text(Path("trials.csv").read_text().replace("Lyon", "Metz"))
    assert "other settings (trials" in as_released(RUN)[2]


def test_a_reply_that_the_first_release_cut_at_a_blank_line_is_asked_again(as_released):
    shutil.copytree(RELEASE / "half_run", "out")
    journal = Path("out/state/progress/ablation.0.jsonl")
    first, *rest = journal.read_text().splitlines(keepends=True)
    key, result = json.loads(first)
    emptied = json.dumps([key, result | {"generation": ""}]) + "\n"
    journal.write_text("".join([emptied, *rest]))
    assert as_released(RUN)[0] == 0
    assert key == "0/none/0"
    replies = pd.read_csv("out/generations.csv").query("method == 'none'")["generation"]
    assert replies.iloc[0] == result["generation"] != ""


def test_scores_trials_and_a_lens_open_whole(checkpoint):
    model = lt.load(checkpoint("llama"), device="cpu")
    fit = lt.read_trials(RELEASE / "half_run/trials/fit.jsonl")
    held_out = lt.read_trials(RELEASE / "half_run/trials/held_out.jsonl")
    scores = lt.HeadScores.load(RELEASE / "half_run/locos.json")
    again = lt.score_heads(model, fit, teacher_force=True)["locos"]
    assert_close(scores.per_trial, again.per_trial)
    curve = lt.ablation_curve(model, held_out, scores, k=[1], mode="zero", max_new_tokens=1)
    assert curve.trials.query("method == 'locos'")["heads"].iloc[0] == str(again.top(1)[0])

    lens = lt.TunedLens.load(RELEASE / "lens.safetensors")
    through = lt.score_heads(model, FIT, methods=[lens, "locos"], teacher_force=True)
    assert_close(through["locos_lens"].values[-1], through["locos"].values[-1])
