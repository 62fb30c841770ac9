"""The cache held, the peak, and the speed of decoding, with and without `compress`."""

import time
from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from typing import Any
from unittest.mock import patch

import numpy as np
from common import MODEL, plain
from rounds import in_turn, print_row, with_range

import locos_tl as lt
from locos_tl.model.text.tokenizer import Tokenizer
from locos_tl.model.view.internals import swapped

_TOKENS = 8000
_NEW_TOKENS = 72  # past the first drop that a reply causes
_ROUNDS = 3


def _noting(times: list[float], forward: Callable[..., Any], *given: Any, **options: Any) -> Any:
    """Not as a hook, under which a bridge would read whole sequences."""
    times.append(time.perf_counter())
    return forward(*given, **options)


def _prepared(
    own_generate: bool, keep: float | None, prompt: str
) -> Callable[[], dict[str, float]]:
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

    def timed() -> dict[str, float]:
        passes: list[float] = []  # when each began
        with lt.compress(model, keep=keep) if keep else nullcontext() as small:
            with swapped(embedding, "forward", partial(_noting, passes, embedding.forward)):
                run(prompt)
            decoding = time.perf_counter() - passes[1 - _NEW_TOKENS]
        whole = (len(tokenizer.encode(prompt)) + _NEW_TOKENS - 1) * 2 * 30 * 3 * 64 * 4
        reading = passes[1 - _NEW_TOKENS] - passes[0]
        return {
            "held": (small.nbytes if small else whole) / 1e6,
            "prompt": reading,
            "reply": decoding,
        }

    return timed


def report() -> None:
    [trial] = lt.make_trials(lt.load(MODEL, device="cpu"), "literal", n=1, lengths=[_TOKENS])
    print(f"\nA quarter of the cache, against all of it, at {_TOKENS:,} tokens")
    print_row(
        "through", "held", "peak MB, whole", "peak MB", "time for the prompt", "decoding speed"
    )
    for name, own_generate in (("lt.generate", False), ("transformers", True)):
        contenders = [partial(_prepared, own_generate, keep, trial.prompt) for keep in (None, 0.25)]
        whole, small = in_turn(contenders, _ROUNDS)
        print_row(
            name,
            f"{small['held'][0]:.0f} of {whole['held'][0]:.0f} MB",
            *(f"{np.median(own['MB']):.0f}" for own in (whole, small)),
            with_range(small["prompt"] / whole["prompt"]),
            with_range(whole["reply"] / small["reply"]),
        )
