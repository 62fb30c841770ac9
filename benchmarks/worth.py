"""What each of our ways round PyTorch's defaults earns: the same work with it and without."""

import time
from contextlib import nullcontext
from dataclasses import replace
from statistics import median
from unittest.mock import patch

from common import MODEL
from held_memory import LiveBytes

import locos_tl as lt
from locos_tl.model.checking import self_check
from locos_tl.model.view import backends

_ROUNDS = 3


def report() -> None:
    model = lt.load(MODEL, device="cpu")
    trials = lt.make_trials(model, "literal", n=1, lengths=[2048], depths=[0.5])
    passed = vars(self_check)["_passed"]
    state, wiring = passed[model]

    def seconds(**without: bool) -> float:
        passed[model] = state, replace(wiring, shortcuts=replace(wiring.shortcuts, **without))
        start = time.perf_counter()
        lt.score_heads(model, trials, teacher_force=True, progress=False)
        return time.perf_counter() - start

    seconds()
    ratio = median(seconds(onednn_products=False) / seconds() for _ in range(_ROUNDS))
    print(f"Scoring 2,048 tokens without oneDNN's products: {ratio:.2f} times as long")

    keep_copies = patch.object(vars(backends)["_Joiner"], "pack", lambda _, x: x.detach())
    for name, context in (("with", nullcontext()), ("without", keep_copies)):
        with context, LiveBytes() as live:
            lt.score_heads(model, trials, methods="locos_total", teacher_force=True, progress=False)
        print(f"locos_total {name} rebuilding saved keys: {live.peak / 1e6:.0f} MB of tensors")
