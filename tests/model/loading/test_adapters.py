"""An adapter gives `PeftModel`'s logits, and no function writes to a plain model's weights."""

import copy

import peft
import pytest
import torch
import transformers
from cases import MILL, ROME, assert_close
from public_calls import LABELLED

import locos_tl as lt

TOKENS = torch.arange(5, 25)[None]
ADAPTERS = [
    {"target_modules": ["lm_head"]},
    {"target_modules": ["embed_tokens", "o_proj"]},
    {"target_modules": ["embed_tokens", "lm_head"]},
    {"target_modules": ["q_proj"], "modules_to_save": ["lm_head"]},
]
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")


def adapted(checkpoint, options):
    folder = checkpoint("llama", tie_word_embeddings=True)
    torch.manual_seed(0)
    base = transformers.AutoModelForCausalLM.from_pretrained(folder)
    model = peft.get_peft_model(base, peft.LoraConfig(**options)).eval()
    for weight in model.parameters():
        if weight.requires_grad:
            weight.data += 0.1 * torch.randn_like(weight)
    return model, transformers.AutoTokenizer.from_pretrained(folder)


@pytest.mark.parametrize("options", ADAPTERS, ids=str)
def test_an_adapter_on_tied_embeddings_is_the_peft_model(checkpoint, options, tmp_path):
    model, tokenizer = adapted(checkpoint, options)
    model.save_pretrained(tmp_path)
    loaded = lt.load(tmp_path, device="cpu")
    assert_close(loaded(TOKENS).detach(), model(TOKENS).logits.detach())
    found = lt.cite(model, MILL + ROME, " Rome.", tokenizer=tokenizer)
    assert_close(found.scores, lt.cite(loaded, MILL + ROME, " Rome.").scores)


@pytest.mark.parametrize("options", ADAPTERS[:2], ids=str)
def test_no_function_changes_a_plain_models_weights(checkpoint, options):
    model, tokenizer = adapted(checkpoint, options)
    before = copy.deepcopy(model.state_dict())
    lt.cite(model, MILL + ROME, " Rome.", tokenizer=tokenizer)
    lt.fit_support(model, LABELLED, tokenizer=tokenizer)
    with lt.compress(model, keep=0.5):
        model.generate(TOKENS, max_new_tokens=2)
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert model.config.tie_word_embeddings


def test_a_merge_that_changes_the_logits_is_refused(checkpoint, monkeypatch):
    model, tokenizer = adapted(checkpoint, ADAPTERS[0])
    monkeypatch.setattr(peft.tuners.lora.Linear, "merge", lambda *_, **__: None)
    with pytest.raises(ValueError, match="other logits once it is merged"):
        lt.cite(model, MILL + ROME, " Rome.", tokenizer=tokenizer)
