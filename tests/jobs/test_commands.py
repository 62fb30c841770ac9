"""The command, called in this process."""

import csv
import shutil
from pathlib import Path

import pandas as pd
import pytest
import tiny
from cases import SAMPLES, assert_close, ending
from filelock import FileLock

import locos_tl as lt
from locos_tl.jobs import job, stages

METHODS = ["attention", "dla", "headkv", "locos", "locos_logit", "wu"]
SAMPLE_RUN = SAMPLES / "run_v1"


RUN = "run --model model --trials trials.jsonl --k 0,2 --out out"


def contents(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


def test_run(command, scripted):
    status, out, _ = command(RUN)
    assert status == 0
    assert sorted(path.stem for path in Path("out").glob("*.json")) == METHODS
    fit, held_out = lt.read_trials("trials.jsonl").split()
    with pytest.warns(UserWarning, match="Only 2 of 3"):
        want = lt.score_heads(scripted, fit)["locos"]
    assert_close(lt.HeadScores.load("out/locos.json").values, want.values)
    assert f"{want.top(1)[0]}" in out
    assert "layer_matched 0.89" in out  # (2/3 + 1 + 1) / 3
    assert lt.read_trials("out/trials/held_out.jsonl") == held_out
    assert len(pd.read_csv("out/ablation.csv")) == 5 * 2


def test_score_then_ablate_is_run(command):
    built_in = "--n 4 --lengths 200 --max-new-tokens 2"
    assert command(f"run --model model --teacher-force --k 3 --rankings locos {built_in}")[0] == 0
    assert command(f"score --model model --teacher-force {built_in}")[0] == 0
    status, _, err = command(f"ablate locos-scores/locos.json --k 3 {built_in}")
    assert (status, "not held out" in err) == (0, False)
    assert (
        Path("locos-ablation/ablation.csv").read_text()
        == Path("locos-results/ablation.csv").read_text()
    )
    assert all(Path(f"locos-{name}/report.html").exists() for name in ("scores", "ablation"))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda: RUN + " --seed 1", "seed: 0 there, 1 now"),
        (lambda: RUN.replace("0,2", "0,3"), "k: [0, 2] there, [0, 3] now"),
        (lambda: lt.read_trials("trials.jsonl")[1:].save("trials.jsonl") or RUN, "trials: "),
        (lambda: lt.Trials([ending("A")]).save("out/trials/fit.jsonl") or RUN, "fit: "),
        (lambda: tiny.save(Path("model"), "llama") and RUN, "weights: "),
    ],
)
def test_a_folder_is_never_mixed_with_other_settings(command, change, message):
    command(RUN)
    line = change()
    before = contents("out")
    status, _, err = command(line)
    assert (status, err.count("\n"), contents("out")) == (1, 1, before)
    assert "holds a run with other settings" in err
    assert message in err


def test_a_folder_of_the_users_own_or_in_use_is_left_alone(command):
    Path("out").mkdir()
    Path("out/locos.json").write_text("mine")
    assert "holds locos.json, which is from no run of ours" in command(RUN)[2]
    Path("out/locos.json").unlink()
    with FileLock("out/state/lock.0"):
        assert "Another run is using out" in command(RUN)[2]


def test_an_interrupt_keeps_the_scores_and_resumes(command, monkeypatch):
    def interrupt(*_, **__):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(stages, "ablation_curve", interrupt)
        status, _, err = command(RUN)
    assert (status, err.splitlines()[-1][:12]) == (130, "Interrupted.")
    before = Path("out/locos.json").read_text()
    monkeypatch.setattr("locos_tl.scoring.score_heads.checked_scores", interrupt)
    assert command(RUN + " --batch-size 1")[0] == 0
    assert Path("out/locos.json").read_text() == before


def test_version_1_run_folder_resumes_and_computes_only_what_is_new(command, monkeypatch):
    shutil.copytree(SAMPLE_RUN, "out")
    describe = job.describe  # random weights need not be the same on every platform
    monkeypatch.setattr(job, "describe", lambda view: describe(view) | {"fingerprint": "sample"})
    before = contents("out/state/progress")
    assert (
        command(
            "run --model model --n 2 --lengths 200 --k 1 --methods locos --teacher-force --out out"
            " --also direct-path,patch,cache --keep 0.5"
        )[0]
        == 0
    )
    after = contents("out/state/progress")
    added = {path.name: after.pop(path) for path in set(after) - set(before)}
    assert after == before
    assert set(added) == {"cache.0.v3.jsonl", "means.0.v3.jsonl"}
    assert len(pd.read_csv("out/generations.csv")) == 6


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("run --trials absent.jsonl", "absent.jsonl: No such file"),
        ("run --trials model/config.json", "No 'prompt' field"),
        ("run --methods locus", "Unknown method 'locus'"),
        ("run --methods wu --rankings locos", "Unknown ranking 'locos'"),
        ("run --task riddle", "Unknown task"),
        ("run --k 1,two", "not a comma-separated list"),
        ("run --site key", "Unknown site"),
        ("run --trials trials.jsonl --rival", "--rival shapes the built-in tasks"),
        ("run --trials trials.jsonl --lengths 99", "no use for lengths"),
        ("run --format wu", "--format goes with --trials"),
        ("run --also dance", "Unknown experiment"),
        ("run --keep 2", "from 0 to 1"),
        ("run --transfer absent.jsonl", "No such file"),
        ("patch --positions some", "Unknown positions"),
        ("paper --trials trials.jsonl", "no NoLiMa questions"),
        ("transport trials.jsonl", "line 1: The fields"),
        ("sudoku solve 123", "123: No such file"),
        ("sudoku solve 1111............", "Puzzle 1 is 4×4, where 6×6 is needed"),
        ("sudoku study --model model", "not a locos_tl.sudoku_model file"),
        ("sudoku train --size 5", "size 4, 6 or 9"),
        ("run --trials trials.jsonl --answer-prefix It", "needs --chat"),
        ("run --out trials.jsonl", "is a file"),
        ("run --colour", "No such option"),
        ("ablate trials.jsonl", "not valid JSON"),
    ],
)
def test_bad_input_is_one_line_before_any_model_is_loaded(command, monkeypatch, line, message):
    monkeypatch.setattr(job, "load", lambda *_, **__: pytest.fail("loaded a model"))
    status, out, err = command(line)
    assert (status > 0, out, err.count("\n")) == (True, "", 1)
    assert message in err


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("run --model ./absent", "No model at"),
        (RUN.replace("0,2", "99"), "k=99 is more than the model's 12 heads"),
        (
            f"ablate {SAMPLE_RUN.parent}/head_scores_v1.json --model model --out out",
            "from another model",
        ),
    ],
)
def test_what_needs_the_model_is_refused_before_any_work(command, line, message):
    status, _, err = command(line)
    assert (status, err.count("\n"), Path("out").exists()) == (1, 1, False)
    assert message in err


def test_formulas_stay_text_in_csv(command):
    lt.Trials(ending("A", answer, needle=f"Fact {answer}") for answer in ("-1", "=1+1")).save(
        "trials.jsonl"
    )
    assert command(RUN + " --teacher-force --chat --answer-prefix A:")[0] == 0
    with Path("out/generations.csv").open() as file:
        row = next(csv.DictReader(file))
    assert (row["answer"], row["generation"], row["logprob"][0]) == ("'=1+1", "Italian.", "-")


@pytest.mark.usefixtures("any_gap")
def test_experiments_join_a_finished_run_and_equal_their_own_commands(command):
    assert command(RUN)[0] == command(RUN + " --also direct-path,patch,cache")[0] == 0
    assert command(RUN)[0] == 0  # and they stay in the report
    assert all(
        x in Path("out/report.html").read_text() for x in ("Are late layers real", "KV-cache")
    )
    own = "--model model --trials out/trials"
    for line, table in (
        (f"direct-path {own}/fit.jsonl", "direct_path.csv"),
        (f"patch {own}/fit.jsonl", "residual_patching.csv"),
        (f"cache {own}/held_out.jsonl", "cache.csv"),
    ):
        assert command(f"{line} --out {table}.d")[0] == 0
        pd.testing.assert_frame_equal(
            pd.read_csv(f"{table}.d/{table}"), pd.read_csv(f"out/{table}")
        )


def test_specificity_and_transfer(command):
    command(RUN)
    rows = [
        {"input": "Ann is in the office.", "question": f"{i}? ", "target": "office"}
        for i in range(3)
    ]
    pd.DataFrame(rows).to_csv("babi.csv", index=False)
    common = "out/locos.json --trials trials.jsonl --k 2 --max-new-tokens 3"
    assert (
        command(f"specificity {common}")[0]
        == command(f"transfer {common} --transfer babi.csv")[0]
        == 0
    )
    tasks = [
        pd.read_csv(f"locos-{x}/{x}.csv")["task"].unique().tolist()
        for x in ("specificity", "transfer")
    ]
    assert tasks == [
        ["retrieval", "literal", "recall_in_domain", "recall_out_of_domain", "arithmetic"],
        ["retrieval", "babi"],
    ]
    assert "has no needle" in command("score --trials babi.csv")[2]
    printed = command("ablate out/locos.json --trials babi.csv --k 1 --mode zero")[1]
    assert "on 3 trials of babi.csv" in printed


def test_compare_and_export(command):
    command("score --model model --trials trials.jsonl --out out")
    status, out, _ = command("export out/locos.json duo --format duo")
    assert (status, "Pooled every 2 heads" in out, "Wrote ranks" in out) == (0, True, True)
    assert "by KV group" in command("export duo wu.json --format wu")[2]
    assert "would overwrite" in command("export out/locos.json out/locos.json --format wu")[2]
    assert "locos is pooled into KV groups" in command("compare out/locos.json duo --k 2")[1]
    assert command("ablate duo --trials trials.jsonl --model model --k 2")[0] == 0


@pytest.mark.parametrize(
    ("line", "table"),
    [("ablate --k 1", "generations.csv"), ("steer --strength 0", "steering_generations.csv")],
)
def test_scored_trials_are_left_out(command, line, table):
    lt.Trials(ending("A", needle=f"Fact {i}.") for i in range(6)).save("a.jsonl")
    assert command("score --model model --trials a.jsonl --n 2 --out some")[0] == 0
    status, out, err = command(f"{line} some/locos.json --trials a.jsonl --out out")
    assert (status, "2 trials that the scores rest on" in out, "held out" in err) == (
        0,
        True,
        False,
    )
    tested = lt.read_trials("out/trials/held_out.jsonl")
    assert {*tested, *lt.read_trials("some/trials/fit.jsonl")} == {*lt.read_trials("a.jsonl")}
    assert (len(tested), pd.read_csv(f"out/{table}")["held_out"].all()) == (4, True)

    assert command("score --model model --trials a.jsonl --out all")[0] == 0
    for name in ("ablate", "steer"):
        status, _, err = command(f"{name} all/locos.json --trials a.jsonl")
        assert (status, "All 6 trials were used for these scores" in err) == (1, True)


def test_a_warning_is_printed_once(command):
    lt.Trials(lt.Trial(f"Fact {i}. A:", f"Fact {i}.", "Italian") for i in range(4)).save("s.jsonl")
    Path("model/tokenizer.json").unlink()
    tiny.tokenizer(adds_bos=False).save_pretrained("model")
    _, out, err = command("run --model model --trials s.jsonl --k 1 --teacher-force")
    assert (out + err).count("the needle holds the first token") == 1
