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


@pytest.mark.download
def test_the_published_circuit_of_ioi():
    """The heads are those of Wang et al. (2022)."""
    model = lt.load("openai-community/gpt2", device="cpu")
    fit, held_out = lt.make_task(model, "ioi", n=16).split()
    main = {0: [1], 3: [0], 5: [5], 6: [9], 7: [3, 9], 8: [6, 10], 9: [6, 9], 10: [0, 7], 11: [10]}
    more = {0: [10], 2: [2], 4: [11], 5: [8, 9], 9: [0, 7], 10: [1, 2, 6, 10], 11: [2, 9]}
    main, more = ([(i, head) for i, own in x.items() for head in own] for x in (main, more))
    circuit = lt.find_circuit(model, fit, edges=200)
    assert len(set(main) & set(circuit.heads)) >= 12
    assert circuit.curve(held_out, edges=[400]).to_frame()["faithfulness"][0] >= 0.85
    kept = lt.sufficiency_curve(model, held_out, {"x": main + more}, keep=[26]).to_frame().iloc[0]
    assert kept["score"] >= 0.75 * (kept["score"] - kept["change"])
    senders = lt.inspect_head(model, "9.9", fit[:4], verify=0).senders()
    assert set(senders.nlargest(4, "q")["sender"]) == {"L8H6", "L8H10", "L7H9", "L7H3"}
