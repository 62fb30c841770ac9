"""Contenders in scoring, ablation and patching."""

import sys
import tempfile

import numpy as np
import torch
import transformers
from common import MODEL, Timed, floor, plain

import locos_tl as lt
from locos_tl.model.text.tokenizer import Encoded

HEADS_SAMPLED = 15  # `forward_per_head` does one head in so many


def scoring(name: str = MODEL, **options: object) -> Timed:
    """All default methods, decoding where the model does not give the answer at once."""
    model = lt.load(name, device="cpu")
    return lambda trials: lt.score_heads(model, trials, progress=False, **options)


def scoring_a_tiny_model() -> Timed:
    """A random Mistral of four small layers with a sliding window, for lengths past SmolLM2's."""
    config = transformers.MistralConfig(
        vocab_size=49152,
        max_position_embeddings=32768,
        hidden_size=128,
        intermediate_size=256,
        num_hidden_layers=4,
        num_attention_heads=4,
        num_key_value_heads=2,
        sliding_window=4096,
    )
    with tempfile.TemporaryDirectory() as folder:
        transformers.MistralForCausalLM(config).save_pretrained(folder)
        transformers.AutoTokenizer.from_pretrained(MODEL).save_pretrained(folder)
        return scoring(folder, teacher_force=True)


def run_with_cache() -> Timed:
    """The usual TransformerLens way: cache every pattern and value, then take φ."""
    model = lt.load(MODEL, device="cpu")
    layers = range(model.cfg.n_layers)
    names = [f"blocks.{layer}.attn.hook_{name}" for layer in layers for name in ("pattern", "v")]

    @torch.no_grad()
    def run(trials: lt.Trials) -> None:
        for trial in trials:
            _, cache = model.run_with_cache(trial.prompt, names_filter=names)
            lt.phi_from_cache(model, cache, int(model.to_tokens(f" {trial.answers[0]}")[0, 0]))

    return run


def authors(checkout: str) -> Timed:
    """The paper's detector, from your own checkout of github.com/aryopg/locos at 2f162f5."""
    sys.path.insert(0, checkout)
    from locos.detectors.logit_contrib import detect_single_trial_logit_contrib as detect

    model, tokenizer = plain("eager")
    config = model.config
    n_heads = config.num_attention_heads
    sizes = (config.num_hidden_layers, n_heads, config.num_key_value_heads, config.head_dim)
    W_U = model.lm_head.weight.detach()
    outputs = [layer.self_attn.o_proj.weight.detach() for layer in model.model.layers]
    W_O = [weight.T.unflatten(0, (n_heads, -1)) for weight in outputs]

    def run(trials: lt.Trials) -> None:
        for trial in trials:
            encoded = tokenizer(trial.prompt, return_offsets_mapping=True)
            tokens = encoded["input_ids"]
            needle = Encoded(trial.prompt, tokens, np.array(encoded["offset_mapping"])).overlapping(
                *trial.spans
            )
            where = (torch.tensor([tokens]), needle[0], needle[-1] + 1)
            answer = trial.answers[0]
            stops = {tokenizer.eos_token_id}
            detect(model, tokenizer, *where, *sizes, answer, "sdpa", W_O, W_U, stop_token_ids=stops)

    return run


def default_sweep() -> Timed:
    """That of `locos-tl run`: two rankings and three controls at k = 5, 10 and 20, the unablated
    model, no needle, the wrong question and the pass for the means. It is divided by these 19."""
    model = lt.load(MODEL, device="cpu")
    fit, _ = lt.make_trials(model, n=48).split()
    scores = lt.score_heads(model, fit, methods=["locos", "attention"], progress=False)
    return lambda trials: lt.ablation_curve(
        model, trials, scores, calibrate_on=fit[: len(trials)], progress=False
    )


def patching() -> Timed:
    """Exact patching of every head at the answer."""
    model = lt.load(MODEL, device="cpu")
    return lambda trials: lt.patch_heads(model, trials, progress=False)


def forward_per_head() -> Timed:
    """The floor's pass, the fastest there is, once for each head in a sample."""
    run = floor()
    return lambda trials: [run(trials) for _ in range(270 // HEADS_SAMPLED)]
