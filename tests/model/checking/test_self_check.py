"""Loading, the self-check, and models that users bring."""

import pytest
import tiny
import torch
from cases import FIT, HELD_OUT, assert_close
from conftest import BACKENDS
from oracle import Plain
from transformer_lens.model_bridge import TransformerBridge

import locos_tl as lt


def locos(model, trials=FIT, method="locos"):
    return lt.score_heads(model, trials, methods=method, teacher_force=True)[method]


def test_a_bridge_booted_by_the_user_and_left_in_training_mode(checkpoint):
    model = TransformerBridge.boot_transformers(str(checkpoint("gpt2")), device="cpu")
    model.train()
    model.original_model.train()
    assert_close(locos(model).values, Plain(checkpoint("gpt2")).pooled(FIT)["locos"])
    assert model.original_model.training


@pytest.mark.parametrize("kind", BACKENDS)
@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_processed_weights_are_recorded_and_warned_of(checkpoint, kind, family):
    if kind == "hooked":
        model = tiny.hooked_transformer(
            checkpoint(family), family, fold_ln=True, center_unembed=True
        )
    else:
        model = lt.load(checkpoint(family), device="cpu")
        assert locos(model).meta["weights"] == "raw"
        model.enable_compatibility_mode(disable_warnings=True)
    with pytest.warns(UserWarning, match="processed"):
        assert locos(model).meta["weights"] == "processed"
    with pytest.warns(UserWarning, match="processed"):
        locos(model, method="dla")
    assert_close(
        locos(model, method="attention").values, Plain(checkpoint(family)).pooled(FIT)["attention"]
    )
    with lt.ablate(model, "L1H1", calibrate_on=FIT):
        assert locos(model).values.isfinite().all()


def test_the_users_hooks_are_no_fault_of_the_model_and_are_not_bypassed(checkpoint):
    model = TransformerBridge.boot_transformers(str(checkpoint("llama")), device="cpu")
    uniform = ("blocks.0.attn.hook_attn_scores", lambda x, hook: torch.where(x > -1e30, 0.0, x))
    with model.hooks([uniform]):
        got = locos(model).values
    with lt.ablate(model, [(0, head) for head in range(4)], mode="zero"):
        assert_close(got, locos(model).values)


def test_an_ablation_that_has_no_effect_is_caught(checkpoint):
    model = TransformerBridge.boot_transformers(str(checkpoint("llama")), device="cpu")
    for block in model.blocks:  # a query that is computed, hooked, and then not used
        vars(block.attn.q)["forward"] = lambda x, q=block.attn.q.forward: torch.zeros_like(q(x))
    with pytest.raises(ValueError, match=r"LlamaForCausalLM.*query has no effect"):
        lt.ablate(model, "L0H0", mode="zero")


def test_nan_is_an_error_before_and_after_the_self_check(checkpoint):
    checked = lt.load(checkpoint("llama"), device="cpu")
    fresh = TransformerBridge.boot_transformers(str(checkpoint("llama")), device="cpu")
    for model in (checked, fresh):
        model.blocks[1].attn.W_O.data[0, 0, 0] = torch.inf
        with pytest.raises(ValueError, match=r"LlamaForCausalLM.*NaN or overflow"):
            locos(model)
    with pytest.raises(ValueError, match="NaN or overflow"):
        lt.ablation_curve(checked, HELD_OUT, {"x": ["L0H0"]}, k=[1], mode="zero")


def test_attention_scores_too_large_for_bfloat16_are_warned_of(checkpoint):
    model = TransformerBridge.boot_transformers(str(checkpoint("llama")), dtype=torch.bfloat16)
    model.blocks[2].attn.q.weight.data *= 1024
    with pytest.warns(UserWarning, match="rounds away the differences"):
        locos(model)


def test_what_is_not_a_transformerlens_model(checkpoint):
    with pytest.raises(ValueError, match=r"not LlamaForCausalLM.*locos_tl\.load"):
        locos(Plain(checkpoint("llama")).model)
