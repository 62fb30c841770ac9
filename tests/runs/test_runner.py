"""Running out of memory loses no result silently."""

import pytest
import torch
from cases import FIT, HELD_OUT, MILL, ROAD, ROME, assert_close

import locos_tl as lt
from locos_tl.model.view.model_view import ModelView


def failing(error):
    def fail(*_, **__):
        raise error

    return fail


@pytest.mark.parametrize("words", ["Invalid buffer size: 40 GB", "can't allocate memory"])
def test_other_devices_words_for_running_out_of_memory(llama, monkeypatch, words):
    lt.ablate(llama, [], mode="zero")  # the self-check, if it is still to run
    monkeypatch.setattr(ModelView, "step", failing(RuntimeError(words)))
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


def at_depth(before, after, answer="Italian"):
    return lt.Trial(f"{(MILL + ROAD) * before}{ROME} {ROAD * after}Noor speaks", ROME, answer)


def limit_memory(monkeypatch, fits):
    step = ModelView.step

    def limited(view, tokens, real, *rest, **k):
        if not fits(tokens, real):
            raise torch.OutOfMemoryError("out of memory")
        return step(view, tokens, real, *rest, **k)

    monkeypatch.setattr(ModelView, "step", limited)


def test_out_of_memory_is_retried_smaller(llama, monkeypatch):
    want = lt.score_heads(llama, FIT, teacher_force=True)["locos"]
    limit_memory(monkeypatch, lambda tokens, real: tokens.numel() <= 32)
    assert_close(lt.score_heads(llama, FIT, teacher_force=True)["locos"].per_trial, want.per_trial)


def test_a_trial_that_never_fits_is_reported(llama, monkeypatch):
    trials = [*HELD_OUT, at_depth(9, 0)]
    options = {"k": [1], "mode": "zero", "max_new_tokens": 2}
    want = lt.ablation_curve(llama, HELD_OUT, {"x": ["L1H1"]}, **options).to_frame()
    limit_memory(monkeypatch, lambda tokens, real: real.shape[1] < 120)
    with pytest.warns(UserWarning, match=r"Out of memory on 1 of 4 trials.*: 3\."):
        scores = lt.score_heads(llama, trials, teacher_force=True)
        curve = lt.ablation_curve(llama, trials, {"x": ["L1H1"]}, **options)
    assert scores.trials["verdict"].tolist() == ["forced"] * 3 + ["out of memory"]
    assert "Out of memory" in repr(curve)
    assert_close(curve.to_frame()["logprob"].tolist(), want["logprob"].tolist())
    with pytest.raises(ValueError, match="Out of memory on 1 of 1"):
        lt.score_heads(llama, trials[-1:])
