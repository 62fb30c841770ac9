"""The cache held, the peak, and the speed of decoding, with and without `compress`."""

import multiprocessing
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import nullcontext
from unittest.mock import patch

import numpy as np
import transformers
from common import MODEL, plain
from meters import watching_memory

import locos_tl as lt
from locos_tl.model.text.tokenizer import Tokenizer

_TOKENS = 8000
_NEW_TOKENS = 48
_KEEP = 0.25


def _measure(own_generate: bool, scores: lt.HeadScores | None, prompt: str) -> list[float]:
    """MB held, peak MB above the loaded model, seconds for the prompt, and ms a token."""
    transformers.logging.disable_progress_bar()
    if own_generate:
        model, tokenizer = plain("sdpa")
        embedding = model.get_input_embeddings()

        def run(text: str) -> None:
            lengths = {"min_new_tokens": _NEW_TOKENS, "max_new_tokens": _NEW_TOKENS}
            model.generate(**tokenizer(text, return_tensors="pt"), do_sample=False, **lengths)
    else:
        model = lt.load(MODEL, device="cpu")
        tokenizer = model.tokenizer
        embedding = model.embed
        patch.object(Tokenizer, "stop_tokens", frozenset()).start()

        def run(text: str) -> None:
            lt.generate(model, text, max_new_tokens=_NEW_TOKENS)

    run(prompt[:200])
    passes: list[float] = []  # when each began
    with lt.compress(model, scores, keep=_KEEP) if scores else nullcontext() as small:
        timer = embedding.register_forward_pre_hook(lambda *_: passes.append(time.perf_counter()))
        with timer, watching_memory() as peak:
            run(prompt)
    decoding = passes[1 - _NEW_TOKENS :]
    whole = (len(tokenizer.encode(prompt)) + _NEW_TOKENS - 1) * 2 * 30 * 3 * 64 * 4
    held = small.nbytes if small else whole
    return [held / 1e6, peak(), decoding[0] - passes[0], 1000 * np.median(np.diff(decoding))]


def report() -> None:
    model = lt.load(MODEL, device="cpu")
    fit = lt.make_trials(model, n=8, lengths=[128])
    scores = lt.score_heads(model, fit, methods="locos", teacher_force=True, progress=False)
    [trial] = lt.make_trials(model, "literal", n=1, lengths=[_TOKENS])
    print(
        f"\n| {_TOKENS:,} tokens | held MB | peak MB | prompt s | ms a token |\n" + "|---" * 5 + "|"
    )
    for name, own_generate in (("lt.generate", False), ("transformers", True)):
        for label, kept in (("whole", None), (f"keep={_KEEP}", scores["locos"])):
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
                found = pool.submit(_measure, own_generate, kept, trial.prompt).result()
            print(
                f"| {name}, {label} | " + " | ".join(f"{x:.0f}" for x in found) + " |", flush=True
            )
