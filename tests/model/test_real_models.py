"""Pretrained models: the authors' own numbers, and parity between the two kinds of model."""

import json

import pytest
from cases import FIT, SAMPLES, assert_close
from conftest import BACKENDS

import locos_tl as lt

pytestmark = pytest.mark.download


@pytest.mark.parametrize("case", [0, 1])
@pytest.mark.parametrize("teacher_force", [False, True])
def test_scores_match_the_authors_detector(smol, case, teacher_force):
    want = json.loads((SAMPLES / "authors_scores.json").read_text(encoding="utf-8"))["cases"][case]
    trial = lt.Trial(want["prompt"], want["needle"], want["answer"])
    scores = lt.score_heads(smol, [trial], teacher_force=teacher_force)["locos"]
    assert_close(scores.values, want["scores"], tolerance=1e-4)
    assert scores.trials.loc[0, ["steps", "prompt_tokens"]].tolist() == [
        want["answer_steps"],
        want["prompt_tokens"],
    ]
    assert len(scores.meta["revision"]) == 40


@pytest.mark.skipif("hooked" not in BACKENDS, reason="needs TransformerLens 3.9")
def test_a_pretrained_hooked_transformer_agrees_with_the_bridge():
    from transformer_lens import HookedTransformer

    name = "EleutherAI/pythia-70m"
    raw = HookedTransformer.from_pretrained_no_processing(
        name, default_prepend_bos=False, device="cpu"
    )
    got, want = (lt.score_heads(model, FIT, teacher_force=True) for model in (raw, lt.load(name)))
    for method in ("locos", "locos_logit", "attention"):
        assert_close(got[method].values, want[method].values, tolerance=1e-2)
    with pytest.warns(UserWarning, match="processed"):
        lt.score_heads(HookedTransformer.from_pretrained(name), FIT, teacher_force=True)
