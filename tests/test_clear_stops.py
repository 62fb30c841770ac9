"""What cannot be done stops at once, with its cause, and loses nothing."""

import json
from pathlib import Path

import pytest
import torch
from cases import FIT, MILL, assert_close

import locos_tl as lt
from locos_tl.model.network import Network
from locos_tl.retrieval.job.stages import ablate

RUN = "run --model model --trials trials.jsonl --k 0,2 --out out"


def failing(error):
    def fail(*_, **__):
        raise error

    return fail


def test_counts_past_a_limit(scripted):
    for call in (
        lambda: lt.make_trials(scripted, n=10**9),
        lambda: lt.sudoku.make_puzzles(10**9),
        lambda: lt.TunedLens.fit(scripted, MILL, steps=10**9),
    ):
        with pytest.raises(ValueError, match="1,000,000"):
            call()


def test_a_text_too_long_to_measure_whole(checkpoint):
    model = lt.load(checkpoint("llama", max_position_embeddings=20000), device="cpu")
    with pytest.raises(ValueError, match="tokens; the limit is 8,192"):
        lt.transport.diagnose(model, "#" * 10000, "Yes.")


def test_everything_that_needs_gradients_works_in_inference_mode(checkpoint):
    def results():
        model = lt.load(checkpoint("llama"), device="cpu")
        lens = lt.TunedLens.fit(model, MILL * 40, steps=2)
        total = lt.score_heads(model, FIT, methods="locos_total", teacher_force=True)
        return lens.weights, total["locos_total"].values

    want = results()
    with torch.inference_mode():
        got = results()
    for one, other in zip(got, want, strict=True):
        assert other.any()
        assert_close(one, other)


def test_a_failed_write_names_the_path(tmp_path):
    (tmp_path / "file").touch()
    lens = lt.TunedLens(torch.eye(2)[None], torch.zeros(1, 2))
    for result in (lt.Trials(FIT), lt.HeadScores(torch.eye(2)), lens):
        with pytest.raises(OSError, match=r"result\.json"):
            result.save(tmp_path / "file" / "result.json")


def test_a_full_disk_names_the_path_and_keeps_the_old_file(tmp_path, monkeypatch):
    path = tmp_path / "trials.jsonl"
    lt.Trials(FIT).save(path)
    monkeypatch.setattr("os.fsync", failing(OSError(28, "No space left on device")))
    with pytest.raises(OSError, match=r"No space left.*trials\.jsonl"):
        lt.Trials(FIT[:1]).save(path)
    assert lt.read_trials(path) == lt.Trials(FIT)
    assert list(tmp_path.iterdir()) == [path]


def test_one_duplicate_among_many_keys(tmp_path):
    keys = json.dumps({str(i): i for i in range(100_000)})  # minutes, if each key were searched
    (tmp_path / "scores.json").write_text(keys.replace('"99999":', '"99998":'))
    with pytest.raises(ValueError, match="99998"):
        lt.HeadScores.load(tmp_path / "scores.json")


@pytest.mark.parametrize("words", ["Invalid buffer size: 40 GB", "can't allocate memory"])
def test_other_devices_words_for_running_out_of_memory(llama, monkeypatch, words):
    lt.ablate(llama, [], mode="zero")  # the self-check, if it is still to run
    monkeypatch.setattr(Network, "step", failing(RuntimeError(words)))
    with pytest.raises(ValueError, match="Out of memory on 3 of 3"):
        lt.score_heads(llama, FIT)
    with pytest.raises(ValueError, match="Out of memory"):
        lt.transport.diagnose(llama, MILL, "Yes.")


def test_a_method_that_runs_out_of_memory_costs_no_other_its_scores(llama):
    def greedy(capture):
        if len(capture.targets) == len(llama.tokenizer.encode(" Italian")) - 1:
            raise torch.OutOfMemoryError
        return capture.phi.sum(-1)

    want = lt.score_heads(llama, FIT, methods=["locos", "dla"], teacher_force=True)
    with pytest.warns(UserWarning, match=r"greedy ran out of memory on 1 of 3.*--methods"):
        got = lt.score_heads(llama, FIT, methods=[greedy, "locos"], teacher_force=True)
    assert_close(got["locos"].values, want["locos"].values)
    assert_close(got["greedy"].per_trial, want["dla"].per_trial[1:])
    assert got["greedy"].trials["verdict"].tolist() == ["out of memory", "forced", "forced"]


def test_a_bug_keeps_its_traceback_and_the_report_so_far_stands(command, monkeypatch, capsys):
    monkeypatch.setattr(ablate, "ablation_curve", failing(ValueError("a bug of ours")))
    with pytest.raises(ValueError, match="a bug of ours"):
        command(RUN)
    top = lt.HeadScores.load("out/locos.json").top(1)[0]
    assert str(top) in capsys.readouterr().out
    report = Path("out/report.html").read_text(encoding="utf-8")
    assert "Still to come" in report
