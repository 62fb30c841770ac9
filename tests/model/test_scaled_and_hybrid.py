"""Families with multipliers, gates, and layers that have no heads, against plain `transformers`."""

import functools
from dataclasses import replace
from pathlib import Path

import pandas as pd
import pytest
import tiny
import torch
from cases import FIT, HELD_OUT, MILL, ROAD, ROME, assert_close
from oracle import Plain

import locos_tl as lt
from locos_tl.heads import Marks
from locos_tl.model.checking.self_check import checked_view
from locos_tl.model.running.batch import Batching, stacked
from locos_tl.model.running.cached_batch import CachedBatch

every_family = pytest.mark.parametrize("family", [*tiny.SCALED, *tiny.HYBRIDS])
hybrids = pytest.mark.parametrize("family", tiny.HYBRIDS)
delta_nets = pytest.mark.parametrize("family", ["qwen3_5_text", "qwen3_next"])
HEADLESS = [0, 2, 4]


@pytest.fixture(scope="module")
def pair(checkpoint):
    """Family → our model, and the oracle."""
    return functools.cache(lambda x: (lt.load(checkpoint(x), device="cpu"), Plain(checkpoint(x))))


@pytest.fixture(scope="module")
def hybrid(pair):
    model, _ = pair("lfm2")
    return model, lt.score_heads(model, FIT, teacher_force=True)


@every_family
def test_scores(pair, family):
    model, plain = pair(family)
    trials = [*FIT, lt.Trial(f"{MILL * 4}{ROME} It is", ROME, "x")]
    trials.append(lt.Trial(f"{MILL * 5}{ROME} {ROAD}It is", ROME, "x"))  # shares a prefix
    want = plain.pooled(trials)
    for method, scores in lt.score_heads(model, trials, teacher_force=True, chunk_size=29).items():
        assert_close(scores.values, want[method])


@every_family
@pytest.mark.parametrize("site", ["query", "output"])
def test_a_sweep(pair, family, site):
    model, plain = pair(family)
    last = plain.attention_layers[-1]
    heads = [(last, 3), (1, 0)]
    options = {"site": site, "calibrate_on": [MILL], "controls": ["random"], "max_new_tokens": 3}
    curve = lt.ablation_curve(model, HELD_OUT[1:], {"x": heads}, k=[1, 2], **options)
    for row in curve.trials.itertuples():
        trial = HELD_OUT[1 + int(row.id)]
        ablated = [tuple(map(int, name[1:].split("H"))) for name in row.heads.split()]
        with plain.ablated(ablated, site, "mean", [MILL]):
            assert row.logprob == pytest.approx(plain.logprob(trial), abs=1e-3)
            if row.k == 2:
                assert row.generation == plain.greedy(trial.prompt, 3)


@every_family
@pytest.mark.usefixtures("any_gap")
def test_patching_and_the_direct_path(pair, family):
    model, plain = pair(family)
    clean = lt.Trial(f"{MILL}The gate is red. It is", "The gate is red.", "the")
    corrupted = lt.Trial(f"{MILL}The gate is rod. It is", "The gate is rod.", "the")
    [token] = plain.forced(clean)[0]
    ids, needle = plain.encode(clean)
    out, seen = plain.run(ids)

    def metric(ids, change):
        """With `change` applied to the output of L1H2 at the last position."""

        def edit(_, x):
            z = x[0][0, -1].unflatten(-1, (4, -1))
            z[2] = change(z[2])

        with plain.output(1).register_forward_pre_hook(edit):
            logits = plain.logits(ids)[-1]
        return float(logits[token] - logits.mean())

    clean_z = seen[plain.output(1)][0][0, -1].unflatten(-1, (4, -1))[2]
    other = plain.encode(corrupted)[0]
    recovered = metric(other, lambda z: clean_z) - metric(other, lambda z: z)
    patched = lt.patch_heads(model, [clean], corruption=[corrupted])
    assert patched["L1H2"] == pytest.approx(recovered, abs=2e-5, rel=1e-2)

    module, part = plain.projection(1, "v")
    pattern = out.attentions[plain.attention_layers.index(1)][0, 2, -1, needle]
    from_needle = pattern @ part(seen[module][1])[needle, 1] * plain.gate(seen, 1, -1)[2]
    lost = metric(ids, lambda z: z) - metric(ids, lambda z: z - from_needle)
    slope = metric(ids, lambda z: z + from_needle / 50) - metric(
        ids, lambda z: z - from_needle / 50
    )
    check = lt.direct_path_check(model, [clean]).scores
    assert check["total"]["L1H2"] == pytest.approx(lost, abs=2e-5, rel=1e-2)
    assert check["linearized"]["L1H2"] == pytest.approx(25 * slope, abs=2e-4, rel=0.05)
    paths = lt.patch_paths(model, [clean], "L1H2").to_frame().set_index("receiver")["effect"]
    assert paths["direct"] == pytest.approx(check["direct"]["L1H2"], abs=2e-5, rel=1e-2)


@hybrids
def test_a_mixers_state_is_carried_and_changes_no_logit(pair, family):
    model, plain = pair(family)
    tokens = list(range(10, 60))
    want = plain.logits(tokens)
    view = checked_view(model)
    assert view.wiring.shortcuts.carry_states
    for carry in (True, False):
        shortcuts = replace(view.wiring.shortcuts, carry_states=carry)
        view.wiring = replace(view.wiring, shortcuts=shortcuts)
        cached = CachedBatch.empty(view, Batching(chunk_size=16), [Marks(1)])
        cached.feed([tokens[:40]])
        for _ in range(2):  # a copy leaves its source as it was
            assert_close(cached.repeat(2).feed([tokens[40:42]] * 2, [1])[1, 0], want[41])
        batch = stacked([cached.row(0, 2), cached.row(0, 20), cached], room=4)
        batch.feed([[tokens[2]], [tokens[20]], [tokens[40]]])
        assert batch.drop_rows([1]) == [0, 2]
        assert_close(batch.feed([[tokens[3]], [tokens[41]]], [0])[:, 0], want[[3, 41]])


@delta_nets
def test_phi_of_a_delta_net_layer_rebuilds_its_output(pair, family):
    model, plain = pair(family)
    captured = []

    def keep(capture):
        captured.append(capture.phi_deltanet())
        return capture.phi.sum(-1)

    found = lt.score_heads(model, FIT[1:2], methods=[keep, "locos_deltanet"], teacher_force=True)
    prompt, _ = plain.encode(FIT[1])
    reply, steps = plain.forced(FIT[1])
    _, seen = plain.run(prompt + reply)
    u = plain.model.lm_head.weight[[reply[step] for step in steps]]
    positions = [len(prompt) - 1 + step for step in steps]
    for layer in HEADLESS:
        out_proj = plain.layers[layer].linear_attn.out_proj
        by_head = (seen[out_proj][0][0, positions] * (u @ out_proj.weight)).unflatten(-1, (6, -1))
        assert_close(captured[0][layer].sum(-1), by_head.sum(-1).T)
    scores = found["locos_deltanet"]
    assert scores.values.shape == (5, 6)
    assert {head.layer for head in scores.top(18)} == set(HEADLESS)
    assert "Top DeltaNet heads" in repr(scores)
    with pytest.raises(ValueError, match="only attention heads can be edited"):
        lt.ablation_curve(model, HELD_OUT, scores, k=[1], mode="zero")


def test_a_model_with_no_delta_net_has_no_such_scores(hybrid):
    with pytest.raises(ValueError, match="has no Gated DeltaNet layer"):
        lt.score_heads(hybrid[0], FIT, methods="locos_deltanet")


def test_a_gated_models_phi_from_a_cache_and_under_hooks(pair):
    model, _ = pair("qwen3_5_text")
    trial = lt.Trial(FIT[0].prompt, FIT[0].needle, "the")
    with model.hooks([("blocks.1.attn.hook_q_gate", lambda x, hook: x + 1)]):
        want = lt.attribute(model, trial, teacher_force=True, max_new_tokens=1).phi
        _, cache = model.run_with_cache(trial.prompt)
    assert_close(lt.phi_from_cache(model, cache, model.to_single_token(" the"))[0], want)
    with model.hooks([("blocks.0.linear_attn.hook_in", lambda x, hook: x + 1)]):
        inside = lt.attribute(model, trial, teacher_force=True, max_new_tokens=1).phi
        _, cache = model.run_with_cache(trial.prompt)
    assert_close(lt.phi_from_cache(model, cache, model.to_single_token(" the"))[0], inside)
    assert not torch.allclose(inside, lt.attribute(model, trial, max_new_tokens=1).phi, atol=1e-3)


def test_a_layer_with_no_heads_holds_zero_and_is_never_ranked(hybrid):
    _, found = hybrid
    for scores in found.values():
        assert not scores.values[HEADLESS].any()
        assert set(scores.to_frame()["layer"]) == set(scores.layer_profile()["layer"]) == {1, 3}
    scores = found["locos"]
    assert scores.values.min() < 0  # so that a zero would rank above some head
    assert {head.layer for head in scores.top(8) + scores.by_kv_group().bottom(4)} == {1, 3}
    with pytest.raises(ValueError, match="more than the model's 8 heads"):
        scores.top(9)
    assert pd.isna(scores.plot().data[0].z).all(axis=0).tolist() == [True, False] * 2 + [True]
    assert len(found.plot().data[0].x) == 8
    opposite = lt.compare({"a": scores, "b": lt.HeadScores(-scores.values)}, k=4).to_frame()
    assert [opposite["spearman"][0], opposite["overlap"][0]] == pytest.approx([-1, 0])


def test_it_is_never_ablated_or_drawn(hybrid, tmp_path):
    model, found = hybrid
    with pytest.raises(ValueError, match="no head L2H0: only the layers 1, 3 have heads"):
        lt.ablate(model, "L2H0", mode="zero")
    assert "no heads (0, 2, 4) hold 0" in found["locos"].export(tmp_path / "x.json", "wu")[0]
    assert "have blank scores" in found["locos"].export(tmp_path / "x.csv", "csv")[0]
    foreign = lt.HeadScores.load(tmp_path / "x.json")
    curve = lt.ablation_curve(model, HELD_OUT, foreign, k=[7], mode="zero", max_new_tokens=1)
    assert {name[:2] for name in " ".join(curve.trials["heads"]).split()} == {"L1", "L3"}
    assert lt.HeadScores.load(tmp_path / "x.csv").top(8) == found["locos"].top(8)
    assert lt.compress(model, keep=0.5).to_frame()["layer"].tolist() == [1, 1, 3, 3]


def test_transport_leaves_it_out(pair):
    model, plain = pair("lfm2")
    found = lt.transport.diagnose(model, MILL, "Yes.")
    out, _ = plain.run(plain.tokenizer.encode(f"{MILL}Yes."))
    want = lt.transport.measure(torch.cat(out.attentions))
    assert_close(found.sigma2[[1, 3]], want.sigma2)
    assert set(found.to_frame()["layer"]) == set(found.scores().to_frame()["layer"]) == {1, 3}


def test_the_whole_job_runs_on_a_hybrid(command, checkpoint):
    line = f"run --model {checkpoint('qwen3_5_text')} --trials trials.jsonl --teacher-force --k 2"
    line += " --max-new-tokens 2 --check-trials 1 --also direct-path,patch"
    status, _, err = command(f"{line} --methods locos,attention,locos_deltanet")
    assert status == 0, err
    assert "DeltaNet heads" in Path("locos-results/report.html").read_text(encoding="utf-8")
    assert "mixer4" in set(pd.read_csv("locos-results/paths.csv")["receiver"])
