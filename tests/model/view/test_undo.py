"""The user's model goes back as it came, and we keep none of its memory."""

import gc
import random
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import torch
from cases import FIT, assert_close

import locos_tl as lt

TOKENS = torch.arange(10, 30)[None]


def scores_of(model):
    return lt.score_heads(model, FIT[:1], teacher_force=True)["locos"].values


def state_of(model):
    modules = torch.nn.Module.modules(model.original_model)
    names = ("_forward_hooks", "_forward_pre_hooks", "fwd_hooks")
    hooks = [
        ([len(vars(x).get(name, ())) for name in names], "forward" in vars(x)) for x in modules
    ]
    return hooks, vars(model.original_model.config).copy(), torch.is_grad_enabled()


def test_threads_take_turns(checkpoint):
    model = lt.load(checkpoint("llama"), device="cpu")
    want = scores_of(model)
    before = state_of(model)
    with ThreadPoolExecutor(3) as pool:
        for got in pool.map(scores_of, [model] * 12):
            assert_close(got, want)
    assert state_of(model) == before


def test_an_interrupt_anywhere_in_a_clean_up_leaves_nothing_behind(checkpoint):
    model = lt.load(checkpoint("llama"), device="cpu")
    scores_of(model)
    want = model(TOKENS).detach()
    before = state_of(model)
    lines = 0

    def interrupted(at):
        def trace(frame, event, argument):
            nonlocal lines
            if not any(x in frame.f_code.co_filename for x in ("locos_tl/model", "contextlib")):
                return None
            lines += event == "line"
            if event == "line" and lines == at:
                raise KeyboardInterrupt
            return trace

        sys.settrace(trace)
        try:
            scores_of(model)
        finally:
            sys.settrace(None)

    interrupted(at=0)
    for at in random.Random(0).sample(range(1, lines), 150):
        lines = 0
        try:
            interrupted(at)
        except KeyboardInterrupt:  # a notebook keeps the traceback, and so all that it refers to
            assert state_of(model) == before, at
    assert_close(model(TOKENS).detach(), want)


def test_a_gradient_pass_keeps_no_keys(checkpoint):
    def tensors_alive():
        gc.collect()
        count = 0
        for thing in gc.get_objects():
            with suppress(ReferenceError):
                count += type(thing) is torch.Tensor
        return count

    model = lt.load(checkpoint("llama"), device="cpu")
    lt.score_heads(model, FIT, methods="locos_total", teacher_force=True)
    before = tensors_alive()
    lt.score_heads(model, FIT, methods="locos_total", teacher_force=True)
    assert tensors_alive() <= before
