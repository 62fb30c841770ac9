"""What cannot be done stops at once, with its cause, and loses nothing."""

from pathlib import Path

import pytest
from cases import MILL

import locos_tl as lt
from locos_tl.jobs import stages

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


def test_a_bug_keeps_its_traceback_and_the_report_so_far_stands(command, monkeypatch, capsys):
    monkeypatch.setattr(stages, "ablation_curve", failing(ValueError("a bug of ours")))
    with pytest.raises(ValueError, match="a bug of ours"):
        command(RUN)
    top = lt.HeadScores.load("out/locos.json").top(1)[0]
    assert str(top) in capsys.readouterr().out
    report = Path("out/report.html").read_text(encoding="utf-8")
    assert "Still to come" in report
