"""Adapters and multimodal checkpoints load as the text model that they stand for."""

import json
import shutil
import sys

import huggingface_hub
import peft
import pytest
import tiny
import torch
import transformers
from cases import FIT, HELD_OUT, assert_close
from oracle import Plain

import locos_tl as lt

TOKENS = torch.arange(10, 50)[None]
VISION = {**tiny.SMALL, "intermediate_size": 32, "image_size": 16, "patch_size": 4}
QWEN_VISION = {"depth": 1, "hidden_size": 32, "intermediate_size": 32, "out_hidden_size": 32}
MULTIMODAL = {
    "gemma3": ("gemma3_text", {"vision_config": VISION, "mm_tokens_per_image": 4}),
    "llava": ("llama", {"vision_config": VISION}),
    "mistral3": ("mistral", {"vision_config": VISION}),
    "idefics3": ("llama", {"vision_config": VISION, "pad_token_id": 0}),
    "qwen3_5": ("qwen3_5_text", {"vision_config": QWEN_VISION | {"num_heads": 4}}),
}


@pytest.fixture
def adapter(checkpoint, tmp_path):
    """A LoRA's folder, and the logits of the base model with the LoRA unmerged."""
    torch.manual_seed(0)
    config = peft.LoraConfig(r=2, target_modules=["q_proj", "v_proj"], init_lora_weights=False)
    adapted = peft.get_peft_model(Plain(checkpoint("llama")).model, config)
    adapted.save_pretrained(tmp_path / "lora")
    return tmp_path / "lora", adapted(TOKENS).logits.detach()


@pytest.mark.parametrize("kind", MULTIMODAL)
def test_a_multimodal_checkpoint_loads_as_its_text_model(tmp_path, kind):
    """Also under an adapter that was trained with its vision tower."""
    family, others = MULTIMODAL[kind]
    text = tiny.config(family).to_dict()
    config = transformers.AutoConfig.for_model(kind, text_config=text, **others)
    whole = tiny.randomise(transformers.AutoModelForImageTextToText.from_config(config), seed=0)
    whole.save_pretrained(tmp_path)
    tiny.tokenizer().save_pretrained(tmp_path)
    assert_close(lt.load(tmp_path, device="cpu")(TOKENS).detach(), whole(TOKENS).logits.detach())
    whole = transformers.AutoModelForImageTextToText.from_pretrained(tmp_path)
    torch.manual_seed(0)
    config = peft.LoraConfig(r=2, target_modules=r".*\.(q|v)_proj", init_lora_weights=False)
    adapted = peft.get_peft_model(whole, config)
    adapted.save_pretrained(tmp_path / "lora")
    got = lt.load(tmp_path / "lora", device="cpu")(TOKENS).detach()
    assert_close(got, adapted(input_ids=TOKENS).logits.detach())


def test_an_adapter_is_merged_and_is_part_of_the_models_identity(adapter, checkpoint):
    folder, want = adapter
    model = lt.load(folder, device="cpu")
    base = lt.load(checkpoint("llama"), device="cpu")
    assert_close(model(TOKENS).detach(), want)
    assert (base(TOKENS) - want).abs().max() > 0.1
    scores = lt.score_heads(model, FIT, teacher_force=True)["locos"]
    assert scores.meta["model"] == str(folder)
    with pytest.warns(UserWarning, match="differs in its weights"):
        lt.ablation_curve(base, HELD_OUT, scores, k=[1], mode="zero", max_new_tokens=1)


def test_an_adapter_by_name(adapter, tmp_path, monkeypatch):
    folder, want = adapter
    repository = tmp_path / "models--org--lora"
    shutil.copytree(folder, repository / "snapshots" / ("1" * 40))
    (repository / "refs").mkdir()
    (repository / "refs" / "main").write_text("1" * 40)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")  # which peft reads
    assert_close(lt.load("org/lora", device="cpu")(TOKENS).detach(), want)


def test_an_adapter_whose_weights_would_be_left_out_is_refused(adapter):
    folder, _ = adapter
    config = json.loads((folder / "adapter_config.json").read_text())
    config["target_modules"].append("k_proj")
    (folder / "adapter_config.json").write_text(json.dumps(config))
    with pytest.raises(ValueError, match="do not fit LlamaForCausalLM"):
        lt.load(folder)


def test_without_peft_the_extra_is_named(adapter, monkeypatch):
    monkeypatch.setitem(sys.modules, "peft", None)
    with pytest.raises(ValueError, match="pip install peft"):
        lt.load(adapter[0])


def test_a_bridge_that_changes_the_checkpoints_logits_is_refused(checkpoint, monkeypatch):
    from transformer_lens.model_bridge import TransformerBridge

    boot = TransformerBridge.boot_transformers

    def with_other_keys(*arguments, **options):
        model = boot(*arguments, **options)
        model.blocks[0].attn.k.weight.data *= -1
        return model

    monkeypatch.setattr(TransformerBridge, "boot_transformers", with_other_keys)
    with pytest.raises(ValueError, match="other logits in TransformerLens than in transformers"):
        lt.load(checkpoint("llama"))
