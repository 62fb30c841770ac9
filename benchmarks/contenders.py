"""The work that is measured. Each function loads what it needs and returns the part to time."""

import sys
import tempfile
from collections.abc import Callable
from typing import Any

import torch
import transformers

import locos_tl as lt
from locos_tl.model.text import Encoded

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
Timed = Callable[[lt.Trials], object]


def plain(attention: str) -> tuple[Any, Any]:
    model = transformers.AutoModelForCausalLM.from_pretrained(
        MODEL, dtype=torch.float32, attn_implementation=attention
    )
    return model.eval(), transformers.AutoTokenizer.from_pretrained(MODEL)


def floor() -> Timed:
    """A plain `transformers` forward pass under SDPA, with the last logits only."""
    model, tokenizer = plain("sdpa")

    @torch.inference_mode()
    def run(trials: lt.Trials) -> None:
        for trial in trials:
            model(**tokenizer(trial.prompt, return_tensors="pt"), logits_to_keep=1, use_cache=False)

    return run


def _scoring(model: Any, **options: Any) -> Timed:
    return lambda trials: lt.score_heads(model, trials, progress=False, **options)


def ours() -> Timed:
    """All default methods, decoding where the model does not give the answer at once."""
    return _scoring(lt.load(MODEL, device="cpu"))


def ours_forced() -> Timed:
    return _scoring(lt.load(MODEL, device="cpu"), teacher_force=True)


def ours_tiny() -> Timed:
    """A random Mistral of four small layers with a sliding window, for lengths past SmolLM2's."""
    sizes = {"hidden_size": 128, "intermediate_size": 256, "num_hidden_layers": 4}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2, "sliding_window": 4096}
    config = transformers.MistralConfig(
        vocab_size=49152, max_position_embeddings=32768, **sizes, **heads
    )
    with tempfile.TemporaryDirectory() as folder:
        transformers.MistralForCausalLM(config).save_pretrained(folder)
        transformers.AutoTokenizer.from_pretrained(MODEL).save_pretrained(folder)
        return _scoring(lt.load(folder, device="cpu"), teacher_force=True)


def run_with_cache() -> Timed:
    """The usual TransformerLens way: cache every pattern and value, then take φ."""
    model = lt.load(MODEL, device="cpu")
    names = [
        f"blocks.{i}.attn.hook_{x}" for i in range(model.cfg.n_layers) for x in ("pattern", "v")
    ]

    @torch.no_grad()
    def run(trials: lt.Trials) -> None:
        for trial in trials:
            cache = model.run_with_cache(trial.prompt, names_filter=names)[1]
            lt.phi_from_cache(model, cache, int(model.to_tokens(f" {trial.answers[0]}")[0, 0]))

    return run


def authors(checkout: str) -> Timed:
    """The paper's detector, from your own checkout of github.com/aryopg/locos at 2f162f5."""
    sys.path.insert(0, checkout)
    from locos.detectors.logit_contrib import detect_single_trial_logit_contrib as detect

    model, tokenizer = plain("eager")
    config, W_U = model.config, model.lm_head.weight.detach()
    sizes = (
        config.num_hidden_layers,
        config.num_attention_heads,
        config.num_key_value_heads,
        config.head_dim,
    )
    W_O = [
        x.self_attn.o_proj.weight.detach().T.unflatten(0, (sizes[1], -1))
        for x in model.model.layers
    ]

    def run(trials: lt.Trials) -> None:
        for trial in trials:
            text = tokenizer(trial.prompt, return_offsets_mapping=True)
            needle = Encoded(text["input_ids"], text["offset_mapping"]).overlapping(*trial.spans)
            ids, stops = torch.tensor([text["input_ids"]]), {tokenizer.eos_token_id}
            detect(
                model,
                tokenizer,
                ids,
                needle[0],
                needle[-1] + 1,
                *sizes,
                trial.answers[0],
                "sdpa",
                W_O,
                W_U,
                stop_token_ids=stops,
            )

    return run


_K, _REPLY = [2, 4, 6, 8, 10], 8
_LATE = [(layer, head) for head in range(4) for layer in (23, 25, 27)]


def sweep() -> Timed:
    """Late heads and their layer-matched control at five values of k, and no ablation."""
    model = lt.load(MODEL, device="cpu")
    options = {
        "mode": "zero",
        "controls": ["layer_matched"],
        "max_new_tokens": _REPLY,
        "progress": False,
    }
    return lambda trials: lt.ablation_curve(model, trials, {"late": _LATE}, k=_K, **options)


def loop() -> Timed:
    """The same eleven conditions through `ablate` and `generate`, ending at a newline."""
    model = lt.load(MODEL, device="cpu")
    matched = [(layer, head + 4) for layer, head in _LATE]
    stops = [model.tokenizer.eos_token_id, model.to_single_token("\n")]
    options = {
        "do_sample": False,
        "max_new_tokens": _REPLY,
        "eos_token_id": stops,
        "verbose": False,
    }

    def run(trials: lt.Trials) -> None:
        for heads in [[], *(ranking[:k] for ranking in (_LATE, matched) for k in _K)]:
            with lt.ablate(model, heads, mode="zero"):
                for trial in trials:
                    model.generate(trial.prompt, **options)

    return run
