"""The work that is measured. Each function loads what it needs and returns the part to time."""

import atexit
import shutil
import sys
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import pandas as pd
import torch
import transformers

import locos_tl as lt
from locos_tl.maths.spectra import transport_operator
from locos_tl.model.text import Encoded
from locos_tl.sudoku import training
from locos_tl.sudoku.board import board_of
from locos_tl.sudoku.generator import stream
from locos_tl.sudoku.presets import PRESETS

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
    config = model.config
    W_U = model.lm_head.weight.detach()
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
            ids = torch.tensor([text["input_ids"]])
            stops = {tokenizer.eos_token_id}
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


_K = [2, 4, 6, 8, 10]
_REPLY = 8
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


def patching() -> Timed:
    """Exact patching of every head at the answer."""
    model = lt.load(MODEL, device="cpu")
    return lambda trials: lt.patch_heads(model, trials, progress=False)


def forward_per_head() -> Timed:
    """The floor's pass, the fastest there is, for every 15th head: `SCALED` makes up the rest."""
    run = floor()
    return lambda trials: [run(trials) for _ in range(270 // SCALED["forward_per_head"])]


def _on_patterns(work: Callable[[torch.Tensor], object]) -> Timed:
    """Every head's pattern on 512 tokens of prose, captured before the clock starts."""
    model = lt.load(MODEL, device="cpu")
    tokens = model.to_tokens(lt.make_trials(model, n=1, lengths=[600])[0].prompt)[:, :512]
    names = [f"blocks.{i}.attn.hook_pattern" for i in range(model.cfg.n_layers)]
    seen = lt.circuits.record(model, tokens, names)
    patterns = torch.cat([seen[name][0] for name in names])
    return lambda trials: work(patterns if len(trials[0].prompt) > 1000 else patterns[:2])


def svd() -> Timed:
    return _on_patterns(lambda A: [torch.linalg.svd(M) for M in transport_operator(A)])


def singular_values() -> Timed:
    return _on_patterns(lambda A: torch.linalg.svdvals(transport_operator(A)))


def transport() -> Timed:
    return _on_patterns(lt.transport.measure)


def _training(preset: str, generate: bool) -> Timed:
    """The traces for a round of steps, or some of that round's steps."""
    recipe = PRESETS[preset]
    board = board_of(recipe.size)
    count = {"small": 96, "paper": 16}[preset]
    if generate:
        return lambda _: training.round_of_traces(recipe, board, training.ROUND * count, stream(0))
    model = recipe.untrained()
    [traces, _] = training.round_of_traces(recipe, board, count, stream(0))
    optimisers = training.make_optimisers(recipe, model)
    return lambda _: training.take_step(recipe, board, model, optimisers, traces, 0)


small_steps, small_traces, paper_steps, paper_traces = (
    partial(_training, preset, generate)
    for preset in ("small", "paper")
    for generate in (False, True)
)


def _reading(count: int) -> Timed:
    """`count` rows of CSV with prompts of 96 tokens."""
    path = Path(tempfile.mkdtemp(), "trials.csv")
    atexit.register(shutil.rmtree, path.parent)
    rows = [
        (f"{'The road was quiet. ' * 18}Code {i} is red. It is", f"Code {i} is red.", "red")
        for i in range(count)
    ]
    pd.DataFrame(rows, columns=["prompt", "needle", "answer"]).to_csv(path, index=False)
    return lambda _: lt.read_trials(path)


read_10_000 = partial(_reading, 10_000)
read_100_000 = partial(_reading, 100_000)

# These do one part in so many of their work, all parts being alike, and their time is multiplied.
SCALED = {"forward_per_head": 15, "small_steps": training.ROUND, "paper_steps": training.ROUND}
