"""No shortcut that gives other numbers is used, and none breaks without a word."""

import pytest
import torch
import transformers
from cases import FIT, assert_close
from torch.overrides import TorchFunctionMode

import locos_tl as lt

LONG = [lt.Trial(FIT[0].prompt * 3, (40, 60), "Italian")]


def locos(model):
    return lt.score_heads(model, LONG, teacher_force=True)["locos"].values


def from_one_pass(model):
    with model.hooks([("blocks.0.attn.hook_pattern", lambda x, hook: None)]):
        return locos(model)


class Kernel(TorchFunctionMode):
    """SDPA, with its result changed."""

    def __init__(self, change):
        super().__init__()
        self.change = change

    def __torch_function__(self, function, types, arguments=(), options=None):
        result = function(*arguments, **(options or {}))
        if function is torch.nn.functional.scaled_dot_product_attention:
            return self.change(result, arguments[1].shape[2])
        return result


@pytest.fixture
def tf32():
    torch.set_float32_matmul_precision("high")
    yield
    assert torch.get_float32_matmul_precision() == "high"
    torch.set_float32_matmul_precision("highest")


def test_learned_sinks_are_never_dropped(checkpoint, tf32, tmp_path):
    plain = transformers.AutoModelForCausalLM.from_pretrained(checkpoint("gpt_oss"))
    for layer in plain.model.layers:
        layer.self_attn.sinks.data.fill_(-1)
    plain.save_pretrained(tmp_path)
    transformers.AutoTokenizer.from_pretrained(checkpoint("gpt_oss")).save_pretrained(tmp_path)
    model = lt.load(tmp_path, device="cpu")
    assert_close(locos(model), from_one_pass(model))


@pytest.mark.parametrize(("dtype", "error"), [("float32", 1.01), ("bfloat16", 1.08)])
def test_a_small_error_shows_in_any_precision(checkpoint, tf32, dtype, error):
    calls = []
    with Kernel(lambda z, n_keys: calls.append(n_keys) or z * error):
        model = lt.load(checkpoint("llama"), device="cpu", dtype=dtype)
        calls.clear()
        locos(model)
    assert calls == []


def test_a_kernel_that_is_wrong_on_long_inputs_alone(checkpoint):
    with Kernel(lambda z, n_keys: z * 1.2 if n_keys >= 64 else z):
        with pytest.warns(UserWarning, match="fuse_attention is wrong on long inputs"):
            model = lt.load(checkpoint("llama"), device="cpu")
        assert_close(locos(model), from_one_pass(model))


def test_a_shortcut_that_raises_is_named(checkpoint):
    with Kernel(lambda z, n_keys: z.gone), pytest.warns(UserWarning, match="AttributeError.*gone"):
        lt.load(checkpoint("llama"), device="cpu")


def test_a_window_that_the_architecture_ignores_is_ignored(checkpoint):
    folder = checkpoint("llama", sliding_window=8)
    plain = transformers.AutoModelForCausalLM.from_pretrained(folder)
    tokens = torch.arange(10, 60)[None]
    want = plain(tokens).logits.detach()
    with lt.compress(plain, keep=1):
        assert_close(plain(tokens).logits.detach(), want)
