"""Gradients work in any mode that the user is in."""

import torch
from cases import FIT, MILL, assert_close

import locos_tl as lt


def test_everything_that_needs_gradients_works_in_inference_mode(checkpoint):
    def results():
        model = lt.load(checkpoint("llama"), device="cpu")
        lens = lt.TunedLens.fit(model, MILL * 40, steps=2)
        total = lt.score_heads(model, FIT, methods="locos_total", teacher_force=True)
        return lens.weights, total["locos_total"].values

    want = results()
    with torch.inference_mode():
        got = results()
    for one, other in zip(got, want, strict=True):
        assert other.any()
        assert_close(one, other)
