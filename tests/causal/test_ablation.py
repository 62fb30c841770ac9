"""`ablate`, and the curve against a plain loop."""

from collections import Counter

import pytest
import torch
from cases import FIT, HELD_OUT, assert_close, ending, hooks_on
from oracle import Plain

import locos_tl as lt
from locos_tl.causal.rankings import control_heads

TOKENS = torch.arange(10, 40)[None]
LATE = {"late": ["L2H1", "L1H0", "L2H3", "L0H2"]}


def parsed(text):
    return [tuple(map(int, name[1:].split("H"))) for name in text.split()]


@pytest.mark.parametrize("family", ["llama", "gemma3_text", "gpt2"])
@pytest.mark.parametrize("site", ["query", "output"])
def test_every_cell_of_a_sweep_matches_a_plain_loop(models, checkpoint, family, site):
    model = models(family)
    plain = Plain(checkpoint(family))
    scores = lt.score_heads(model, FIT, methods="locos", teacher_force=True)
    options = {"k": [0, 1, 3], "site": site, "calibrate_on": FIT[:2], "max_new_tokens": 4}
    curve = lt.ablation_curve(model, HELD_OUT, {**scores, **LATE}, **options)
    assert set(curve.trials["method"]) == {
        "none",
        "locos",
        "late",
        "random",
        "layer_matched",
        "bottom",
        "no_needle",
    }
    for row in curve.trials.query(
        "method != 'no_needle' and (k > 0 or method == 'none')"
    ).itertuples():
        trial = HELD_OUT[int(row.id)]
        heads = parsed(row.heads)
        assert len(set(heads)) == row.k
        with plain.ablated(heads, site, "mean", [t.prompt for t in FIT[:2]]):
            assert row.generation == plain.greedy(trial.prompt, 4)
            assert row.logprob == pytest.approx(plain.logprob(trial), abs=1e-3)
    at_three = curve.trials.query("k == 3").groupby("method")["heads"].first().map(parsed)
    assert at_three["locos"] == scores["locos"].top(3)
    assert at_three["bottom"] == scores["locos"].bottom(3)
    bare = curve.trials.query("method == 'no_needle'")["generation"].iloc[2]
    assert bare == plain.greedy("The mill stood by the river. Una is a", 4)


def test_the_curve_in_closed_form(scripted):
    trials = [ending("A"), ending("B"), ending("C"), ending("D")]  # F1: 1, 2/3, 0, 1
    curve = lt.ablation_curve(scripted, trials, LATE, k=[2, 0], mode="zero", site="output")
    frame = curve.to_frame()
    assert list(frame)[:5] == ["method", "k", "score", "low", "high"]
    assert frame[["method", "k"]].values.tolist() == [
        [method, k] for method in ("late", "random", "layer_matched") for k in (0, 2)
    ]
    assert frame["score"].tolist() == pytest.approx([2 / 3] * 6)
    assert frame["accuracy"].tolist() == [0.75] * 6
    assert (frame["low"] < 0.5).all()
    assert (frame["change"] == 0).all()  # it is paired, and this model ignores its heads
    assert curve.no_needle["accuracy"] == 0.75  # this model ignores its context
    assert "Zero ablation of the output" in repr(curve)
    assert "No bottom control" in repr(curve)
    assert curve.plot("logprob").layout.title.text == "Zero ablation of the output"


def test_the_change_is_paired_with_the_unablated_model(models):
    model = models("hand_set")  # which needs L0H1 or L2H2 to answer
    trials = [lt.Trial(f"{i} # is\n", "#", answer) for i, answer in enumerate("AAAB" * 10)]
    options = {"mode": "zero", "site": "output", "controls": [], "max_new_tokens": 1}
    frame = lt.ablation_curve(
        model, trials, {"x": ["L2H2", "L0H1"]}, k=[0, 2], **options
    ).to_frame()
    assert frame["score"].tolist() == [0.75, 0]
    assert frame["change"].tolist() == [0, -0.75]
    assert frame["change_low"][1] == pytest.approx(-frame["high"][0], abs=0.01)


def test_controls():
    every_head = [lt.Head(layer, head) for layer in range(8) for head in range(4)]
    ranking = [lt.Head(*pair) for pair in [(5, 0), (5, 1), (2, 3), (5, 2)]]
    matched = [control_heads("layer_matched", ranking, 3, every_head, str(i)) for i in range(50)]
    assert all(Counter(h.layer for h in heads) == {5: 2, 2: 1} for heads in matched)
    assert {h for heads in matched for h in heads} == {(5, 2), (5, 3), (2, 0), (2, 1), (2, 2)}

    spilled = control_heads(
        "layer_matched", ranking, 4, every_head, ""
    )  # layer 5 has one head left
    assert sorted(abs(h.layer - 5) for h in spilled) == [0, 1, 1, 3]
    assert not set(spilled) & set(ranking)

    drawn = Counter(
        h for i in range(800) for h in control_heads("random", ranking, 4, every_head, str(i))
    )
    assert len(drawn) == 32
    assert all(60 < count < 140 for count in drawn.values())


def test_the_hooks_as_a_list_and_under_generate(llama, checkpoint):
    plain = Plain(checkpoint("llama"))
    ablation = lt.ablate(llama, ["L0H1", "1.2"], calibrate_on=FIT)
    ids = plain.tokenizer.encode(HELD_OUT[0].prompt)
    with plain.ablated([(0, 1), (1, 2)], "query", "mean", [trial.prompt for trial in FIT]):
        assert_close(
            llama.run_with_hooks(TOKENS, fwd_hooks=ablation.fwd_hooks)[0],
            plain.logits(TOKENS[0].tolist()),
        )
        want = plain.model.generate(torch.tensor([ids]), do_sample=False, max_new_tokens=5)
    with ablation:
        got = llama.generate(torch.tensor([ids]), do_sample=False, max_new_tokens=5, verbose=False)
    assert got.tolist() == want.tolist()


def test_an_ablation_outlasts_the_users_own_hook_calls(llama):
    with lt.ablate(llama, (1, 1), mode="zero"):
        want = llama(TOKENS)
        _, cache = llama.run_with_cache(TOKENS)
        llama.run_with_hooks(TOKENS, fwd_hooks=[("blocks.1.attn.hook_q", lambda q, hook: q)])
        llama.reset_hooks()
        assert torch.equal(llama(TOKENS), want)
    assert not cache["blocks.1.attn.hook_q"][:, :, 1].any()
    assert not torch.equal(llama(TOKENS), want)


@pytest.mark.parametrize("fail_at", [1, 2, 4, 7])
def test_an_interrupt_leaves_the_model_with_its_own_hooks_and_none_of_ours(llama, fail_at):
    calls = []
    clean = llama(TOKENS)

    def theirs(x, hook):
        calls.append(hook)
        if len(calls) == fail_at:
            raise KeyboardInterrupt

    with llama.hooks([("blocks.2.attn.hook_q", theirs)]):
        before = hooks_on(llama)
        with pytest.raises(KeyboardInterrupt), lt.ablate(llama, "L2H0", mode="zero"):
            lt.score_heads(llama, FIT[:1], teacher_force=True)
            lt.ablation_curve(
                llama, HELD_OUT[:1], LATE, k=[1], calibrate_on=FIT[:1], max_new_tokens=1
            )
        assert hooks_on(llama) == before
        logits, cache = llama.run_with_cache(TOKENS)
    assert torch.equal(logits, clean)
    assert cache["blocks.0.attn.hook_pattern"].shape == (1, 4, 30, 30)


@pytest.mark.parametrize(
    ("heads", "options", "message"),
    [
        ("L3H0", {"mode": "zero"}, "L3H0 is out of range: the model has layers 0 to 2"),
        ([(0, -1)], {"mode": "zero"}, "out of range"),
        ("L0H0", {}, "needs calibrate_on"),
        ("L0H0", {"calibrate_on": []}, "needs calibrate_on"),
        ("L0H0", {"calibrate_on": ["x y " * 900]}, "Calibration prompt 0 has .* holds 1024"),
        ("L0H0", {"site": "key"}, "Unknown site 'key'"),
        ("L0H0", {"mode": "noise"}, "Unknown mode 'noise'"),
    ],
)
def test_bad_ablations(llama, heads, options, message):
    with pytest.raises(ValueError, match=message):
        lt.ablate(llama, heads, **options)


@pytest.mark.parametrize(
    ("rankings", "k", "message"),
    [
        ({"x": lt.HeadScores(torch.rand(3, 4))}, [13], "k=13 is more than the model's 12 heads"),
        ({"x": lt.HeadScores(torch.rand(4, 3))}, [1], "from another model"),
        (LATE, [5], "more than the 4 heads of 'late'"),
        (LATE, [-1], "k must be a whole number"),
        (LATE, [], "k is empty"),
        ({"random": ["L0H0"]}, [1], "cannot be named 'random'"),
        ({}, [1], "at least one name"),
    ],
)
def test_bad_curves(llama, rankings, k, message):
    with pytest.raises(ValueError, match=message):
        lt.ablation_curve(llama, HELD_OUT, rankings, k=k, mode="zero")


def test_scores_belong_to_weights_and_not_to_a_name_or_dtype(llama, checkpoint):
    options = {"k": [1], "mode": "zero", "controls": [], "max_new_tokens": 1}
    other = lt.score_heads(lt.load(checkpoint("llama", seed=1)), FIT, teacher_force=True)
    with pytest.raises(ValueError, match="'locos' scores are from another model"):
        lt.ablation_curve(llama, HELD_OUT, other, **options)
    copy = lt.load(checkpoint("llama", seed=0), dtype=torch.bfloat16)
    same = lt.score_heads(copy, FIT, teacher_force=True)["locos"]
    assert len(lt.ablation_curve(llama, HELD_OUT, same, **options).to_frame()) == 1


def test_trials_that_are_not_held_out_are_pointed_out(llama):
    scores = lt.score_heads(llama, FIT[:1], methods="locos", teacher_force=True)
    with pytest.warns(UserWarning, match="2 of 3 trials are not held out"):
        curve = lt.ablation_curve(
            llama, FIT, scores, k=[1], calibrate_on=FIT[1:2], max_new_tokens=1
        )
    assert "not held out" in repr(curve)
    assert curve.trials.query("method == 'locos'")["held_out"].tolist() == [False, False, True]
