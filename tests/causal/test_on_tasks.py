"""Resampling, MLPs and positions, in `ablate` and in the curves."""

import pytest
import torch
from cases import CLEAN_PROMPTS, CORRUPTED_PROMPTS, assert_close, hooks_on, task_for
from oracle import Plain, PlainPair

import locos_tl as lt

EVERYWHERE = slice(None)


def ids(model, *prompts):
    return torch.tensor([model.tokenizer.encode(prompt) for prompt in prompts])


@pytest.mark.parametrize("family", ["llama", "gemma3_text"])
@pytest.mark.parametrize("positions", [None, [-8, -1]])
def test_resampling_heads_and_mlps(models, checkpoint, family, positions):
    model = models(family)
    task = task_for(model, [0])
    pair = PlainPair(Plain(checkpoint(family)), task)
    at = positions or EVERYWHERE
    want = pair.restored("clean", "corrupted", [("heads", 1, 2, at), ("mlps", 0, None, at)])
    options = {"mode": "resample", "source": task.corrupted[0], "positions": positions}
    with lt.ablate(model, ["L1H2", "MLP0"], **options), torch.no_grad():
        a, b = model(ids(model, *task.clean))[0, -1, pair.tokens]
    assert float(a - b) == pytest.approx(want, abs=1e-4) != pair.metric("clean")
    assert hooks_on(model) == {}


def test_means_pooled_and_for_each_position(llama):
    name = "blocks.1.hook_mlp_out"
    sources = CORRUPTED_PROMPTS[::2]
    outputs = llama.run_with_cache(ids(llama, *sources))[1][name]
    for options, want in [
        ({"source": sources}, outputs.mean(0)),
        ({"calibrate_on": sources}, outputs.mean((0, 1))),
    ]:
        with lt.ablate(llama, "MLP1", **options):
            got = llama.run_with_cache(ids(llama, CLEAN_PROMPTS[0]))[1][name][0]
        assert_close(got, want.expand_as(got))


@pytest.mark.parametrize(
    "options", [{"mode": "zero"}, {"mode": "resample", "source": CORRUPTED_PROMPTS[0]}]
)
def test_positions_are_the_prompts_also_while_generating(llama, options):
    tokens = ids(llama, CLEAN_PROMPTS[0])
    replies = []
    for cached in (True, False):
        with lt.ablate(llama, ["MLP0", "MLP1"], positions=[0, 7, 8], **options):
            how = {"do_sample": False, "stop_at_eos": False, "verbose": False}
            replies.append(
                llama.generate(tokens, max_new_tokens=6, use_past_kv_cache=cached, **how)
            )
    assert replies[0].tolist() == replies[1].tolist()


def test_what_ablate_refuses(llama):
    for heads, options, message in [
        ("MLP3", {"mode": "zero"}, "no MLP3"),
        ("MLP0", {"mode": "zero", "site": "query"}, "An MLP has no query"),
        ("L0H0", {"mode": "resample"}, "needs a source"),
        ("L0H0", {"source": CORRUPTED_PROMPTS}, "Source 1 has .* same length"),
        ("L0H0", {"source": "Short", "positions": [50]}, "is not among"),
    ]:
        with pytest.raises(ValueError, match=message):
            lt.ablate(llama, heads, **options)
    for options, message in [
        ({"source": "Short"}, "same length"),
        ({"mode": "zero", "positions": 99}, "99 is not"),
    ]:
        with lt.ablate(llama, "L0H0", **options), pytest.raises(ValueError, match=message):
            llama(ids(llama, CLEAN_PROMPTS[0]))


def test_curves_resample(llama, checkpoint):
    task = task_for(llama)
    plain = Plain(checkpoint("llama"))
    pairs = [PlainPair(plain, task, index) for index in range(3)]
    ranked = [(1, 2), (2, 0)]
    others = [
        (layer, head) for layer in range(3) for head in range(4) if (layer, head) not in ranked
    ]
    curves = [
        (lt.ablation_curve(llama, task, {"x": ranked}, k=[2]), ranked),
        (lt.sufficiency_curve(llama, task, {"x": ranked}, keep=[2]), others),
    ]
    for curve, ablated in curves:
        edits = [("heads", *head, EVERYWHERE) for head in ablated]
        want = torch.tensor([pair.restored("clean", "corrupted", edits) for pair in pairs])
        left = want - torch.tensor([pair.metric("corrupted") for pair in pairs])
        row = curve.to_frame().iloc[0]
        assert row["score"] == pytest.approx(float(want.mean()), abs=1e-4)
        assert row["share"] == pytest.approx(
            float(left.sum()) / sum(x.gap for x in pairs), abs=1e-4
        )
        assert row["share_low"] < row["share"] < row["share_high"]
        assert "share of the gap" in str(curve)
        assert len(curve.plot("share").data) > 2
        assert len(curve.test("x", "random", metric="share")) == 1


def test_a_curves_mean_is_for_each_position(llama):
    task = task_for(llama, [0])
    sources = CORRUPTED_PROMPTS[::2]
    a, b = llama.tokenizer.convert_tokens_to_ids([*task.answer, *task.rival])
    name = "blocks.1.attn.hook_z"
    mean = llama.run_with_cache(ids(llama, *sources))[1][name].mean(0)

    def ablate(z, hook):
        z[:, :, 2] = mean[:, 2]

    with torch.no_grad():
        logits = llama.run_with_hooks(ids(llama, *task.clean), fwd_hooks=[(name, ablate)])[0, -1]
    options = {"k": [1], "mode": "mean", "controls": []}
    curve = lt.ablation_curve(
        llama, task, {"x": ["L1H2"]}, calibrate_on=CORRUPTED_PROMPTS, **options
    )
    assert curve.to_frame()["score"].item() == pytest.approx(float(logits[a] - logits[b]), abs=1e-4)
    with pytest.raises(ValueError, match=r"Pair 0 has .* same length"):
        lt.ablation_curve(llama, task, {"x": ["L1H2"]}, calibrate_on=["Short"], **options)
