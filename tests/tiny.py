"""Tiny random checkpoints of each family, with weights large enough for mistakes to show."""

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers

WINDOW = 12  # shorter than every test prompt
CORPUS = [
    "The mill stood by the river. Noor was born and raised in Rome. The road was quiet.",
    "Question: What is Noor's native language? Answer: Noor's native language is Italian.",
    "The secret code of the vault is marmalade. Nobody came that morning, and the gate was shut.",
]
CHAT = (
    "{{ bos_token }}<user>{{ messages[0]['content'] | trim }}<|im_end|>\n<bot>"
    "{% if not enable_thinking %}<think></think>{% endif %}\n"
)
SMALL = {"hidden_size": 32, "num_hidden_layers": 3, "num_attention_heads": 4}
LLAMA = {**SMALL, "intermediate_size": 48, "num_key_value_heads": 2}
SLIDING = {
    "sliding_window": WINDOW,
    "layer_types": ["sliding_attention", "full_attention", "sliding_attention"],
}
FAMILIES = {
    "llama": LLAMA,
    "qwen3": {**LLAMA, "head_dim": 16},
    "gemma3_text": {**LLAMA, **SLIDING, "head_dim": 16, "query_pre_attn_scalar": 16},
    "olmo3": {**LLAMA, **SLIDING},
    "mistral": {**LLAMA, "sliding_window": WINDOW},
    "gpt2": SMALL,
    "gpt_neox": {**SMALL, "intermediate_size": 48},
}
EXPERTS = {"num_experts_per_tok": 2, "moe_intermediate_size": 16}
OTHERS = {
    "qwen2": LLAMA,
    "qwen3_moe": {**LLAMA, **EXPERTS, "num_experts": 4, "head_dim": 16},
    "gemma2": {**FAMILIES["gemma3_text"], "attn_logit_softcapping": 3.0},
    "olmo2": LLAMA,
    "phi3": {**LLAMA, "sliding_window": WINDOW},
    "granite": {**LLAMA, "residual_multiplier": 0.3, "logits_scaling": 4.0},
    "gpt_oss": {
        **LLAMA,
        **SLIDING,
        "head_dim": 16,
        "num_local_experts": 4,
        "num_experts_per_tok": 2,
    },
    "qwen3_5_text": {**LLAMA, "head_dim": 16, "layer_types": ["full_attention"] * 3},
    "cohere": LLAMA,
    "olmo": {**LLAMA, "clip_qkv": 0.5},
    "bloom": SMALL,
    "mamba": {"hidden_size": 32, "num_hidden_layers": 3},
}


def tokenizer(adds_bos=True):
    """Byte-level, so that any script can be written in it."""
    core = Tokenizer(models.BPE())
    core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=340,
        special_tokens=["<pad>", "<s>", "</s>", "<|im_end|>"],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    core.train_from_iterator(CORPUS, trainer)
    core.add_tokens(["<think>", "</think>"])
    if adds_bos:
        core.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=core,
        bos_token="<s>",
        eos_token="</s>",
        pad_token="<pad>",
        chat_template=CHAT,
    )


def randomise(model, seed):
    """Gains and biases start at values that would hide a forgotten one."""
    generator = torch.Generator().manual_seed(seed)
    with torch.no_grad():
        for weight in model.parameters():
            noise = torch.randn(weight.shape, generator=generator)
            weight.copy_(0.2 * noise + weight if weight.ndim == 1 else 0.25 * noise)
    return model.eval()


def config(family, **overrides):
    common = {"vocab_size": 352, "max_position_embeddings": 1024}
    special = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
    settings = common | special | (FAMILIES | OTHERS)[family] | overrides
    return transformers.AutoConfig.for_model(family, **settings)


def save(folder, family, seed=0, adds_bos=True, **overrides):
    model = transformers.AutoModelForCausalLM.from_config(config(family, **overrides))
    randomise(model, seed).save_pretrained(folder)
    tokenizer(adds_bos).save_pretrained(folder)
    return folder
