"""`compress` as a server uses it: threads, other kernels, compiled models and short prompts."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import tiny
import torch
import transformers
from cases import assert_close
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

import locos_tl as lt

TOKENS = torch.randint(5, 300, (2, 90), generator=torch.Generator().manual_seed(0))
GREEDY = {"do_sample": False, "max_new_tokens": 8, "min_new_tokens": 8}


def plain(folder):
    return transformers.AutoModelForCausalLM.from_pretrained(folder)


def logits(model, tokens):
    out = model.generate(tokens, **GREEDY, output_logits=True, return_dict_in_generate=True)
    return torch.stack(out.logits)


def test_threads_in_one_block_get_their_own_tokens(checkpoint):
    model = plain(checkpoint("llama"))
    prompts = [TOKENS[:1], TOKENS[1:, :70]]
    in_step = threading.Barrier(2, timeout=20)

    def meet(*_):
        in_step.wait()

    with lt.compress(model, keep=0.4):
        want = [logits(model, prompt) for prompt in prompts]
        with model.model.layers[1].register_forward_pre_hook(meet), ThreadPoolExecutor(2) as pool:
            got = list(pool.map(lambda prompt: logits(model, prompt), prompts))
    assert_close(torch.stack(got), torch.stack(want))


def test_a_checkpoint_with_its_cache_turned_off_is_compressed_too(checkpoint):
    off, on = plain(checkpoint("llama", use_cache=False)), plain(checkpoint("llama"))
    with lt.compress(off, keep=0.3), lt.compress(on, keep=0.3):
        assert_close(logits(off, TOKENS), logits(on, TOKENS))
        with pytest.raises(ValueError, match="use_cache=False there is no cache"):
            on.generate(TOKENS, use_cache=False, **GREEDY)
    assert (off.config.use_cache, off.generation_config.use_cache) == (False, False)


@pytest.mark.parametrize("family", ["gemma3_text", "olmo3"])
def test_a_kernel_that_takes_the_window_from_its_layer(checkpoint, family, monkeypatch):
    def flash(module, q, k, v, mask, scaling=None, sliding_window=None, **_):
        distance = torch.arange(k.shape[2])[-q.shape[2] :, None] - torch.arange(k.shape[2])
        allowed = (distance >= 0) & (distance < (sliding_window or k.shape[2]))
        attend = torch.nn.functional.scaled_dot_product_attention
        return attend(q, k, v, allowed, scale=scaling, enable_gqa=True).transpose(1, 2), None

    monkeypatch.setitem(ALL_ATTENTION_FUNCTIONS, "like_flash", flash)
    model, usual = plain(checkpoint(family)), plain(checkpoint(family))
    vars(model.config)["_attn_implementation_internal"] = "like_flash"
    with lt.compress(model, keep=0.5), lt.compress(usual, keep=0.5):
        assert_close(logits(model, TOKENS), logits(usual, TOKENS))


def test_a_compiled_model_is_served(checkpoint):
    model, usual = plain(checkpoint("llama")), plain(checkpoint("llama"))
    compiled = torch.compile(model, backend="eager")
    with lt.compress(compiled, keep=0.3) as small, lt.compress(usual, keep=0.3) as want:
        assert_close(logits(compiled, TOKENS), logits(usual, TOKENS))
    assert small.nbytes == want.nbytes > 0


def test_a_multimodal_model_that_makes_its_own_masks_is_refused_at_once():
    vision = {**tiny.SMALL, "intermediate_size": 16, "image_size": 8, "patch_size": 4}
    text = tiny.config("gemma3_text")
    config = transformers.Gemma3Config(
        text_config=text, vision_config=vision, mm_tokens_per_image=4
    )
    model = transformers.Gemma3ForConditionalGeneration(config)
    with pytest.raises(ValueError, match=r"multimodal.*locos_tl\.load"), lt.compress(model, keep=1):
        pass


@pytest.mark.parametrize("keep", [0.1, 0.4, 0.6])
@torch.no_grad()
def test_the_share_holds_at_every_step_of_a_short_prompt(checkpoint, keep):
    model = plain(checkpoint("llama"))
    always_kept = 4 + 16 + 1  # the sink, the recent tokens and the summary
    with lt.compress(model, keep=keep) as small:
        cache = model(TOKENS[:1, :25]).past_key_values
        for length in range(26, 80):
            model(TOKENS[:1, length, None], past_key_values=cache)
            assert small.to_frame()["entries"].mean() <= max(always_kept, keep * length)
