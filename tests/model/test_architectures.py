"""Every family against the oracle; any other is right, or refused by name."""

import pytest
import tiny
import torch
from cases import FIT, HELD_OUT, assert_close
from conftest import BACKENDS
from oracle import Plain

import locos_tl as lt

families = pytest.mark.parametrize("family", tiny.FAMILIES)


@families
def test_scores_match_plain_transformers(models, checkpoint, family):
    want = Plain(checkpoint(family)).pooled(FIT)
    for method, scores in lt.score_heads(models(family), FIT, teacher_force=True).items():
        assert_close(scores.values, want[method])
    assert want["locos"].abs().max() > 0.01


@families
def test_writes_in_logit_units_rebuild_the_logit(models, checkpoint, family):
    plain = Plain(checkpoint(family))
    trial = FIT[1]
    view = lt.attribute(models(family), trial, teacher_force=True)
    (prompt, _) = plain.encode(trial)
    (reply, steps) = plain.forced(trial)
    for column, step in enumerate(steps):
        logit, rest = plain.logit_without_heads(prompt + reply, len(prompt) + step - 1, reply[step])
        assert float(view.phi_logit[:, :, column].sum() + rest) == pytest.approx(
            float(logit), abs=1e-4
        )


@families
@pytest.mark.parametrize("site", ["query", "output"])
@pytest.mark.parametrize("mode", ["mean", "zero"])
def test_ablation_matches_plain_hooks(models, checkpoint, family, site, mode):
    model = models(family)
    plain = Plain(checkpoint(family))
    heads = [(0, 1), (2, 0), (2, 3)]
    ids = plain.tokenizer.encode(HELD_OUT[0].prompt)
    with plain.ablated(heads, site, mode, [trial.prompt for trial in FIT]):
        want = plain.logits(ids)
    with lt.ablate(model, heads, site=site, mode=mode, calibrate_on=FIT):
        assert_close(model(torch.tensor([ids]))[0], want)
    assert (want - plain.logits(ids)).abs().max() > 0.1


@families
def test_bfloat16_accumulates_in_float32(checkpoint, family):
    if family == "olmo3" and "hooked" in BACKENDS:
        pytest.skip("the bridge of TransformerLens 3.9 cannot run OLMo in half precision")
    model = lt.load(checkpoint(family), dtype="bfloat16", device="cpu")
    scores = lt.score_heads(model, FIT, teacher_force=True)["locos"]
    assert (scores.values.dtype, scores.meta["dtype"]) == (torch.float32, "bfloat16")
    assert_close(scores.values, Plain(checkpoint(family)).pooled(FIT)["locos"], tolerance=0.15)

    # From the same activations, φ is far more exact than a product in bfloat16 would be.
    seen = {}
    names = ("blocks.1.attn.hook_pattern", "blocks.1.attn.hook_v")
    hooks = [(name, lambda x, hook, name=name: seen.update({name: x[0]})) for name in names]
    trial = lt.Trial(FIT[0].prompt, FIT[0].needle, "the")
    with model.hooks(hooks):
        phi = lt.attribute(model, trial, teacher_force=True).phi[1, :, 0]
        model(trial.prompt)
    pattern, v = (seen[name].double() for name in names)
    v = v.repeat_interleave(model.cfg.n_heads // v.shape[1], dim=1)
    [target] = model.tokenizer.encode(" the", add_special_tokens=False)
    readout = model.blocks[1].attn.W_O.double() @ model.W_U[:, target].double()
    want = pattern[:, -1] * torch.einsum("khd,hd->hk", v, readout)
    assert_close(phi[:, : len(v)], want.detach(), tolerance=1e-5)


@pytest.mark.parametrize(
    "family", ["qwen2", "qwen3_moe", "gemma2", "olmo2", "phi3", "gpt_oss", "bloom"]
)
def test_other_families_are_right(checkpoint, family):
    want = Plain(checkpoint(family)).pooled(FIT)
    for method, scores in lt.score_heads(
        lt.load(checkpoint(family)), FIT, teacher_force=True
    ).items():
        assert_close(scores.values, want[method])


@pytest.mark.parametrize(
    ("family", "message"),
    [
        ("olmo", "OlmoForCausalLM.*does not rebuild hook_z"),
        ("mamba", "MambaForCausalLM.*has no attention heads"),
    ],
)
def test_other_families_are_refused_by_name(checkpoint, family, message):
    with pytest.raises(ValueError, match=message):
        lt.load(checkpoint(family))


@pytest.mark.parametrize("family", ["llama", "gemma3_text", "gpt2"])
def test_phi_from_the_users_own_cache(models, checkpoint, family):
    model = models(family)
    plain = Plain(checkpoint(family))
    trial = FIT[1]
    (prompt, needle) = plain.encode(trial)
    (reply, steps) = plain.forced(trial)
    _, cache = model.run_with_cache(torch.tensor([prompt + reply[:-1]] * 2))
    phi = lt.phi_from_cache(model, cache, [reply[step] for step in steps])
    keys = torch.arange(phi.shape[-1])
    visible = keys < len(prompt) + torch.tensor(steps)[:, None]
    got = lt.maths.spatial_contrast(phi[1], torch.isin(keys, torch.tensor(needle)), visible)
    assert_close(got.permute(2, 0, 1), plain.scores(trial)["locos"])

    _, cache = model.run_with_cache(torch.tensor([prompt + reply]))
    unbatched = {name: x[0] for name, x in cache.items() if ".attn." in name}
    one = lt.phi_from_cache(model, unbatched, reply[-1], positions=-2)
    assert_close(one[:, :, 0, :-1], phi[0, :, :, -1])


def test_phi_from_cache_refuses_what_it_cannot_use(llama):
    tokens = torch.arange(10, 30)[None]
    _, cache = llama.run_with_cache(tokens)
    _, no_values = llama.run_with_cache(tokens, names_filter=lambda name: "pattern" in name)
    _, sliced = llama.run_with_cache(tokens, pos_slice=(10, 20))
    for arguments, options, message in [
        ((no_values, 5), {}, r"no blocks\.0\.attn\.hook_v"),
        ((sliced, 5), {}, "pos_slice"),
        ((cache, 9999), {}, "ids below 352"),
        ((cache, " a"), {}, "ids below 352"),
        ((cache, [5, 6]), {"positions": 3}, "1 positions for 2 tokens"),
        ((cache, 5), {"positions": 20}, "20 tokens"),
    ]:
        with pytest.raises(ValueError, match=message):
            lt.phi_from_cache(llama, *arguments, **options)
