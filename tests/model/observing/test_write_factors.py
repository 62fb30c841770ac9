"""Under the user's own hooks, φ is the true write or the call refuses."""

import itertools
import operator

import pytest
import torch
from cases import FIT, assert_close

import locos_tl as lt

BEFORE_THE_WRITE = ["attn.hook_q", "attn.hook_k", "attn.hook_v", "attn.hook_pattern"]
ON_THE_WRITE = ["attn.hook_z", "attn.hook_out", "attn.hook_result", "hook_attn_out"]
TOKENS = torch.arange(10, 30)[None]


def zero(x, hook):
    return torch.zeros_like(x)


def halve(x, hook):
    return x / 2


def halve_in_place(x, hook):
    x /= 2


def halve_one_dimension(x, hook):
    x = x.clone()
    x[..., 0] /= 2
    return x


def watch(x, hook):
    return None


@pytest.fixture
def with_results(llama):
    """`hook_result` runs only where it is asked for."""
    llama.set_use_attn_result(True)
    yield llama
    llama.set_use_attn_result(False)


def written(model, hooks, tokens, layer, token):
    """What the layer's attention adds to the residual at the last position, along a token."""
    with model.hooks(hooks):
        _, cache = model.run_with_cache(tokens)
    added = cache[f"blocks.{layer}.hook_resid_mid"] - cache[f"blocks.{layer}.hook_resid_pre"]
    return float(added[0, -1] @ model.W_U[:, token].detach())


def test_the_heads_writes_rebuild_the_layers_output_or_the_call_refuses(with_results):
    llama = with_results
    tokens = llama.to_tokens(FIT[0].prompt)
    trial = lt.Trial(FIT[0].prompt, FIT[0].needle, "the")
    [target] = llama.tokenizer.encode(" the", add_special_tokens=False)
    names = [
        name for name in BEFORE_THE_WRITE + ON_THE_WRITE if f"blocks.0.{name}" in llama.hook_dict
    ]
    edits = [zero, halve, halve_in_place, halve_one_dimension, watch]

    def by_attribute():
        return lt.attribute(llama, trial, teacher_force=True, max_new_tokens=1).phi

    def from_a_cache():
        return lt.phi_from_cache(llama, llama.run_with_cache(tokens)[1], target)[0]

    cases = itertools.product(names, edits, [by_attribute, from_a_cache])
    for number, (name, edit, phi_of) in enumerate(cases):
        layer = number % 3
        hooks = [(f"blocks.{layer}.{name}", edit)]
        does_not_split = name in ON_THE_WRITE and edit is halve_one_dimension
        # After z the heads are summed, and one cache cannot tell what each was multiplied by.
        is_hidden = name in ON_THE_WRITE[1:] and edit in (halve, halve_in_place)
        with llama.hooks(hooks):
            if does_not_split or (is_hidden and phi_of is from_a_cache):
                with pytest.raises(ValueError, match="no longer splits by position"):
                    phi_of()
                continue
            phi = phi_of()
        want = written(llama, hooks, tokens, layer, target)
        assert float(phi[layer].sum()) == pytest.approx(want, abs=1e-3), (name, edit, phi_of)


@pytest.mark.parametrize("name", ON_THE_WRITE)
def test_a_layer_whose_output_is_zeroed_scores_zero(with_results, name):
    if f"blocks.1.{name}" not in with_results.hook_dict:
        pytest.skip("a HookedTransformer has no such hook")
    plain = lt.score_heads(with_results, FIT, teacher_force=True)["locos"].values
    with with_results.hooks([(f"blocks.1.{name}", zero)]):
        edited = lt.score_heads(with_results, FIT, teacher_force=True)["locos"].values
    assert_close(edited[0], plain[0])
    assert plain[1].all()
    assert not edited[1].any()


def test_a_head_that_is_ablated_at_hook_result_scores_zero(with_results):
    def zero_head_two(x, hook):
        x[:, :, 2] = 0

    want = lt.score_heads(with_results, FIT, teacher_force=True)["locos"].values[1]
    with with_results.hooks([("blocks.1.attn.hook_result", zero_head_two)]):
        got = lt.score_heads(with_results, FIT, teacher_force=True)["locos"].values[1]
    assert_close(got, want * torch.tensor([1, 1, 0, 1]), 1e-3)


@pytest.mark.parametrize("part", ["attn.v", "attn.o", "attn"])
def test_a_pytorch_hook_is_followed_too(checkpoint, part):
    def halved(module, inputs, output):
        return (output[0] / 2, *output[1:]) if isinstance(output, tuple) else output / 2

    model = lt.load(checkpoint("llama"), device="cpu")
    want = lt.score_heads(model, FIT, teacher_force=True)["locos"].values[1] / 2
    operator.attrgetter(part)(model.blocks[1]).register_forward_hook(halved)
    assert_close(lt.score_heads(model, FIT, teacher_force=True)["locos"].values[1], want, 1e-3)


def test_an_edit_on_the_way_to_the_logits_is_warned_of(llama):
    with (
        llama.hooks([("blocks.2.hook_resid_post", halve)]),
        pytest.warns(UserWarning, match="between the heads and the logits"),
    ):
        lt.score_heads(llama, FIT, teacher_force=True)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("name", ["attn.hook_z", "hook_attn_out", "hook_resid_post"])
def test_a_vector_that_is_added_leaves_the_write_as_it_is(llama, name):
    def steer(x, hook):
        x[:, -1] += 3

    want = lt.score_heads(llama, FIT, teacher_force=True)["locos"].values
    with llama.hooks([(f"blocks.2.{name}", steer)]):
        assert_close(lt.score_heads(llama, FIT, teacher_force=True)["locos"].values, want, 1e-3)


def test_a_write_that_is_patched_in_comes_from_no_position(llama):
    trial = lt.Trial(FIT[0].prompt, FIT[0].needle, "the")
    _, cache = llama.run_with_cache(llama.to_tokens(trial.prompt).flip(1))

    def patch(z, hook):
        z[:, :, 1] = cache["blocks.2.attn.hook_z"][:, :, 1]

    want = lt.score_heads(llama, [trial], teacher_force=True)["locos"].values
    want[2, 1] = 0
    with llama.hooks([("blocks.2.attn.hook_z", patch)]):
        assert_close(lt.score_heads(llama, [trial], teacher_force=True)["locos"].values, want)


def test_a_fresh_model_has_no_hooks_so_patterns_and_values_are_enough(llama):
    _, whole = llama.run_with_cache(TOKENS)
    names = [f"blocks.{i}.attn.hook_{name}" for i in range(3) for name in ("pattern", "v")]
    got = lt.phi_from_cache(llama, {name: whole[name] for name in names}, 5)
    assert_close(got, lt.phi_from_cache(llama, whole, 5))


def test_a_cache_that_cannot_show_an_edit_is_refused(llama):
    with llama.hooks([("blocks.1.attn.hook_z", zero)]):
        _, whole = llama.run_with_cache(TOKENS)
        names = [f"blocks.{i}.attn.hook_{name}" for i in range(3) for name in ("pattern", "v")]
        cache = {name: whole[name] for name in names}
        with pytest.raises(ValueError, match="keep hook_z and hook_attn_out"):
            lt.phi_from_cache(llama, cache, 5)


def test_a_cache_of_processed_weights_is_warned_of(checkpoint):
    model = lt.load(checkpoint("llama"), device="cpu")
    model.enable_compatibility_mode(disable_warnings=True)
    with pytest.warns(UserWarning, match="processed"):
        lt.phi_from_cache(model, model.run_with_cache(TOKENS)[1], 5)
