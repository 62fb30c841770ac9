"""Contenders in citing and steering."""

from itertools import pairwise
from unittest.mock import patch

import torch
from common import MODEL, Timed, floor, plain

import locos_tl as lt
from locos_tl.model.text.tokenizer import Tokenizer

_REPLY = " The gate was shut, and the road was quiet that morning too. It rained all day." * 10
_NEW_TOKENS = 48
_HEADS = [(layer, head) for layer in range(10, 30) for head in (0, 4)]

STEERINGS = {
    "plain": {"strength": 0},
    "attend": {"heads": _HEADS},
    "adacad": {},
}


def floor_with_the_reply() -> Timed:
    run = floor()
    return lambda trials: run([lt.Trial(x.prompt + _REPLY, None, x.answer) for x in trials])


def citing(n_sources: int | None = None) -> Timed:
    """A given reply of 200 tokens, with support. The sources are sentences, or so many pieces."""
    model = lt.load(MODEL, device="cpu")

    def run(trials: lt.Trials) -> None:
        prompt = trials[0].prompt
        context = trials[0].context
        if n_sources:
            letters = [at for at, letter in enumerate(prompt) if letter.strip()]
            starts = letters[:: max(1, len(letters) // n_sources)][:n_sources]
            context = list(pairwise([*starts, len(prompt)]))
        lt.cite(model, prompt, _REPLY, context=context)

    return run


def plain_decoding() -> Timed:
    model, tokenizer = plain("sdpa")

    @torch.inference_mode()
    def run(trials: lt.Trials) -> None:
        encoded = tokenizer(trials[0].prompt, return_tensors="pt")
        lengths = {"min_new_tokens": _NEW_TOKENS, "max_new_tokens": _NEW_TOKENS}
        model.generate(**encoded, do_sample=False, **lengths)

    return run


def generating(name: str) -> Timed:
    """No token stops the reply, so that all are equally long."""
    model = lt.load(MODEL, device="cpu")
    patch.object(Tokenizer, "stop_tokens", frozenset()).start()
    options = {"max_new_tokens": _NEW_TOKENS, **STEERINGS[name]}
    return lambda trials: lt.generate(model, trials[0].prompt, context=trials[0].context, **options)
