"""LongRoPE and dynamic RoPE give the numbers of one full pass, however a prompt is cut up."""

import pytest
import tiny
from cases import MILL, ROME, assert_close
from oracle import Plain

import locos_tl as lt

LONG_ROPE = {"rope_type": "longrope", "short_factor": [1.0] * 4, "long_factor": [4.0] * 4}
DYNAMIC = {"rope_type": "dynamic", "factor": 4.0}
KINDS = {
    "phi3": {"original_max_position_embeddings": 96, "rope_parameters": LONG_ROPE},
    "llama": {"max_position_embeddings": 96, "rope_parameters": DYNAMIC},
}
# They share their start, and lie on both sides of 96 tokens.
TRIALS = [lt.Trial(f"{MILL * count}{ROME} It is", ROME, "Italian") for count in (14, 5, 20, 17)]


@pytest.mark.parametrize("family", KINDS)
def test_scores_and_ablation_on_both_sides_of_the_original_length(tmp_path, family):
    folder = tiny.save(tmp_path, family, **KINDS[family])
    model = lt.load(folder, device="cpu")
    lengths = sorted(len(model.tokenizer.encode(trial.prompt)) for trial in TRIALS)
    assert lengths[0] < 90 < 96 < lengths[1]
    scores = lt.score_heads(model, TRIALS, teacher_force=True, chunk_size=16)["locos"]
    options = {"k": [1], "mode": "zero", "controls": [], "max_new_tokens": 1}
    curve = lt.ablation_curve(model, TRIALS, {"x": ["L1H1"]}, chunk_size=16, **options)
    logprobs = curve.trials.query("method == 'x'")["logprob"]
    for trial, got, logprob in zip(TRIALS, scores.per_trial, logprobs, strict=True):
        plain = Plain(folder)  # anew, as dynamic RoPE remembers the longest pass
        assert_close(got, plain.scores(trial)["locos"].mean(0))
        with plain.ablated([(1, 1)], "query", "zero"):
            assert logprob == pytest.approx(plain.logprob(trial), abs=1e-3)
    view = lt.attribute(model, TRIALS[0], teacher_force=True, max_new_tokens=1)
    assert_close(view.phi.sum(-1).permute(2, 0, 1), Plain(folder).scores(TRIALS[0])["dla"])
    tokens = model.to_tokens(TRIALS[1].prompt)
    assert_close(model(tokens)[0].detach(), Plain(folder).logits(tokens[0].tolist()))


def test_dynamic_rope_reaches_as_far_as_its_factor(tmp_path):
    model = lt.load(tiny.save(tmp_path, "llama", **KINDS["llama"]), device="cpu")
    with pytest.raises(ValueError, match="holds 384"):
        lt.score_heads(model, [lt.Trial(MILL * 60 + ROME, ROME, "x")], teacher_force=True)


def test_a_reply_goes_on_past_the_original_length(tmp_path, monkeypatch):
    folder = tiny.save(tmp_path, "phi3", **KINDS["phi3"])
    model = lt.load(folder, device="cpu")
    monkeypatch.setattr("locos_tl.model.text.tokenizer.Tokenizer.stop_tokens", frozenset())
    prompt = MILL * 5 + ROME
    tokens = model.tokenizer.encode(prompt)
    start = len(tokens)
    assert 70 < start < 96
    plain = Plain(folder)
    while len(tokens) < 104:
        tokens.append(int(plain.logits(tokens)[-1].argmax()))
    want = model.tokenizer.decode(tokens[start:])
    assert lt.generate(model, prompt, max_new_tokens=104 - start) == want
    assert lt.cite(model, prompt, max_new_tokens=104 - start).reply == want
