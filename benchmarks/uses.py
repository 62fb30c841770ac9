"""Contenders in citing and steering."""

from unittest.mock import patch

import torch
from common import MODEL, Timed, floor, plain

import locos_tl as lt
from locos_tl.model.text.tokenizer import Tokenizer

_REPLY = " The gate was shut, and the road was quiet that morning too. It rained all day." * 10
_NEW_TOKENS = 48
_HEADS = ["L23H2", "L23H0", "L18H6", "L23H7", "L18H7"]

STEERINGS = {
    "plain": {},
    "boost": {"heads": _HEADS},
    "cad": {"method": "cad"},
    "decore": {"method": "decore", "heads": _HEADS},
}


def floor_with_the_reply() -> Timed:
    run = floor()
    return lambda trials: run([lt.Trial(x.prompt + _REPLY, None, x.answer) for x in trials])


def citing() -> Timed:
    """A given reply of 200 tokens."""
    model = lt.load(MODEL, device="cpu")
    return lambda trials: lt.cite(model, trials[0].prompt, _REPLY, context=trials[0].context)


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
