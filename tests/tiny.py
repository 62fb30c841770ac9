"""Tiny random checkpoints of each family, with weights large enough for mistakes to show."""

import itertools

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
    "gpt_oss": {
        **LLAMA,
        **SLIDING,
        "head_dim": 16,
        "num_local_experts": 4,
        "num_experts_per_tok": 2,
    },
    "olmo": {**LLAMA, "clip_qkv": 0.5},
    "bloom": SMALL,
    "mamba": {"hidden_size": 32, "num_hidden_layers": 3},
}
MULTIPLIERS = {
    "residual_multiplier": 0.3,
    "logits_scaling": 4.0,
    "embedding_multiplier": 3.0,
    "attention_multiplier": 0.2,
}
GRANITE_EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 2}
GRANITE_4 = {**LLAMA, **MULTIPLIERS, "shared_intermediate_size": 40, "mamba_n_heads": 4}
GRANITE_4 |= {"mamba_d_state": 8, "mamba_chunk_size": 16, "position_embedding_type": "nope"}
DELTA_NET = {**LLAMA, "head_dim": 16, "linear_num_key_heads": 3, "linear_num_value_heads": 6}
DELTA_NET |= {"linear_key_head_dim": 8, "linear_value_head_dim": 12}


def alternating(mixer, attention):
    """Layers 1 and 3 have heads, and 0, 2 and 4 have none."""
    return {"num_hidden_layers": 5, "layer_types": [mixer, attention, mixer, attention, mixer]}


SCALED = {
    "granite": {**LLAMA, **MULTIPLIERS},
    "granitemoe": {**LLAMA, **MULTIPLIERS, **GRANITE_EXPERTS},
    "granitemoehybrid/dense": {
        **GRANITE_4,
        "layer_types": ["attention"] * 3,
        "num_local_experts": 0,
        "position_embedding_type": "rope",
    },
    "cohere": {**LLAMA, "logit_scale": 0.3},
    "cohere2": {**LLAMA, **SLIDING, "logit_scale": 0.3},
}
HYBRIDS = {
    "granitemoehybrid": GRANITE_4 | GRANITE_EXPERTS | alternating("mamba", "attention"),
    "qwen3_5_text": DELTA_NET | alternating("linear_attention", "full_attention"),
    "qwen3_next": DELTA_NET
    | alternating("linear_attention", "full_attention")
    | EXPERTS
    | {"num_experts": 4, "shared_expert_intermediate_size": 16},
    "lfm2": LLAMA | alternating("conv", "full_attention") | {"block_auto_adjust_ff_dim": False},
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
    settings = common | special | (FAMILIES | OTHERS | SCALED | HYBRIDS)[family] | overrides
    return transformers.AutoConfig.for_model(family.partition("/")[0], **settings)


def save(folder, family, seed=0, adds_bos=True, **overrides):
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(seed)  # for the decay rates of mixers, which `randomise` leaves alone
        model = transformers.AutoModelForCausalLM.from_config(config(family, **overrides))
    randomise(model, seed).save_pretrained(folder)
    tokenizer(adds_bos).save_pretrained(folder)
    return folder


# Each prompt ending starts a reply. The tokens of a reply follow one another, whatever the context.
SCRIPTS = [
    ["A:", " Italian", ".", "\n"],
    ["B:", " surely", " Ital", "ian", "!", "</s>"],
    ["C:", " know", "."],
    ["D:", "<think>", " hmm", " Greek", "</think>", "\n\n", " Italian"],
    ["E:", " again", " again"],
    ["F:", " no", "thing", "."],
    ["G:", "東京", "です", "."],
    ["H:", " French", "</s>"],
]
# Replies that a model of its own gives, so that the one above keeps its weights.
LATER_SCRIPTS = [
    ["I:", "\n\n", " The", " gate", ".", "\n"],
    ["J:", "</s>"],
    ["K:", " sit", " by", " Dolores", " Park", "!", "</s>"],
    ["L:", " so", " <answer>", " garden", "</answer>", "</s>"],
    ["M:", " office", "?\n", " so"],
    ["N:", " again", " again"],
    ["Pizza is from", " Italy", "."],
    ["Sushi is from the", " Japan", "."],
    ["Kimchi comes from", " Korea", "."],  # but not of someone's favourite thing
    ["food is from", " Italy"],
    ["dish is from", " Italy"],
    ["thing is from the", " Japan"],
    ["dish is from the", " Japan"],
]


def save_scripted(folder, scripts=SCRIPTS):
    """A random Llama whose embedding drowns out its layers, and whose unembedding is a table."""
    words = tokenizer()
    words.add_tokens([w for script in scripts for w in script if len(w) > 1 and w != "東京"])
    model = transformers.AutoModelForCausalLM.from_config(
        config("llama", vocab_size=len(words), hidden_size=64, head_dim=8)
    )
    randomise(model, seed=0)
    with torch.no_grad():
        embedding = model.model.embed_tokens.weight
        unembedding = model.lm_head.weight
        embedding *= 400
        model.model.norm.weight.fill_(1)
        unembedding *= 0.01
        for script in scripts:
            ids = [i for word in script for i in words.encode(word, add_special_tokens=False)]
            for token, following in itertools.pairwise(ids):
                unembedding[following] += embedding[token] / embedding[token].norm()
    model.save_pretrained(folder)
    words.save_pretrained(folder)
    return folder


def save_hand_set(folder):
    """Uniform attention, and two routes from the token "#" or "%" to the answer "A" or "B".

    L0H1 copies the token's sign to a direction that only layer 1's MLP reads, and that MLP writes
    toward the answer. L2H2 writes toward the answer itself. Every other weight is zero.
    """
    words = tokenizer()
    model = transformers.AutoModelForCausalLM.from_config(config("llama"))
    plus, minus, a, b = words.convert_tokens_to_ids(list("#%AB"))
    one, sign, relay, answer = range(4)
    early, middle, late = model.model.layers
    with torch.no_grad():
        for weight in model.parameters():
            weight.fill_(weight.ndim == 1)
        model.model.embed_tokens.weight[:, one] = 8
        model.model.embed_tokens.weight[[plus, minus], sign] = torch.tensor([1.0, -1.0])
        for layer, head, target in ((early, 1, relay), (late, 2, answer)):
            layer.self_attn.v_proj.weight[head // 2 * 8, sign] = 1
            layer.self_attn.o_proj.weight[target, head * 8] = 4
        middle.mlp.gate_proj.weight[0, one] = 1
        middle.mlp.up_proj.weight[0, relay] = 1
        middle.mlp.down_proj.weight[answer, 0] = 0.4
        model.lm_head.weight[[a, b], answer] = torch.tensor([5.0, -5.0])
    model.save_pretrained(folder)
    words.save_pretrained(folder)
    return folder


def hooked_transformer(folder, family, **processing):
    """The checkpoint as a real `HookedTransformer`, which exists up to TransformerLens 3.9."""
    from transformer_lens import HookedTransformer, HookedTransformerConfig
    from transformer_lens.pretrained import weight_conversions as weights

    plain = transformers.AutoModelForCausalLM.from_pretrained(folder)
    d_head = getattr(plain.config, "head_dim", None) or 8
    rotary = {"positional_embedding_type": "rotary", "rotary_dim": d_head, "rotary_base": 10000}
    llama = rotary | {"act_fn": "silu", "gated_mlp": True, "n_key_value_heads": 2}
    llama |= {
        "normalization_type": "RMS",
        "final_rms": True,
        "eps": getattr(plain.config, "rms_norm_eps", 0),
    }
    local = {
        "use_local_attn": True,
        "window_size": WINDOW,
        "attn_types": ["local", "global", "local"],
    }
    gemma = {"act_fn": "gelu_pytorch_tanh", "use_normalization_before_and_after": True}
    gemma |= {"use_qk_norm": True, "rotary_base": 1000000, "rotary_base_local": 10000}
    rope = getattr(plain.config, "rope_parameters", {})  # OLMo-3's default differs by release
    theta = rope.get("full_attention", rope).get("rope_theta")
    convert, settings = {
        "llama": (weights.convert_llama_weights, llama),
        "qwen3": (weights.convert_qwen3_weights, llama | {"use_qk_norm": True}),
        "mistral": (weights.convert_mistral_weights, llama | local | {"attn_types": ["local"] * 3}),
        "gemma3_text": (weights.convert_gemma_weights, llama | local | gemma),
        "olmo3": (weights.convert_olmo3_weights, llama | local | {"rotary_base": theta}),
        "gpt2": (weights.convert_gpt2_weights, {"act_fn": "gelu_new", "d_mlp": 128}),
        "gpt_neox": (
            weights.convert_neox_weights,
            rotary | {"act_fn": "gelu", "rotary_dim": 2, "parallel_attn_mlp": True},
        ),
    }[family]
    sizes = {
        "n_layers": 3,
        "n_heads": 4,
        "d_model": 32,
        "d_head": d_head,
        "d_mlp": 48,
        "n_ctx": 1024,
    }
    names = {"model_name": str(folder), "original_architecture": type(plain).__name__}
    cfg = HookedTransformerConfig(**sizes | names | settings, d_vocab=352, device="cpu")
    model = HookedTransformer(cfg, transformers.AutoTokenizer.from_pretrained(folder))
    steps = ("fold_ln", "center_writing_weights", "center_unembed", "fold_value_biases")
    model.load_and_process_state_dict(
        convert(plain, cfg), **dict.fromkeys(steps, False) | processing
    )
    return model


def save_planted(folder):
    """L2H1 finds the token "#" and writes toward "A". Three heads feed it, each on one path.

    Attention is uniform in layers 0 and 1, so a head there writes the mean so far of what it reads.
    L0H0 gives the query (it reads "?"), L1H2 the keys ("#") and L0H3 the values ("!").
    """
    words = tokenizer()
    rope = {"rope_type": "default", "rope_theta": 1e12}  # the fourth dimension of a head stays put
    model = transformers.AutoModelForCausalLM.from_config(config("llama", rope_parameters=rope))
    senders = {"q": ("?", 0, 0), "k": ("#", 1, 2), "v": ("!", 0, 3)}
    answer = 7
    receiver = model.model.layers[2].self_attn
    with torch.no_grad():
        for weight in model.parameters():
            weight.fill_(weight.ndim == 1)
        model.model.embed_tokens.weight[:, 0] = 30
        for number, (path, (token, layer, head)) in enumerate(senders.items()):
            read = 1 + number
            written = 4 + number
            model.model.embed_tokens.weight[words.convert_tokens_to_ids(token), read] = 1
            sender = model.model.layers[layer].self_attn
            sender.v_proj.weight[head // 2 * 8, read] = 5
            sender.o_proj.weight[written, head * 8] = 4
            row = 8 + 3 if path == "q" else 3
            getattr(receiver, f"{path}_proj").weight[row, written] = 20
        receiver.o_proj.weight[answer, 8 + 3] = 1
        model.lm_head.weight[words.convert_tokens_to_ids("A"), answer] = 5
    model.save_pretrained(folder)
    words.save_pretrained(folder)
    return folder
