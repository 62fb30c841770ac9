"""A GPU gives the CPU's numbers. These skip where there is none."""

import pytest
import tiny
import torch
from cases import FIT, HELD_OUT, assert_close

import locos_tl as lt


def needs(available, name, **options):
    return pytest.param(
        options, id=name, marks=pytest.mark.skipif(not available, reason=f"needs {name}")
    )


TWO_GPUS = {"model.embed_tokens": 0, "model.rotary_emb": 0, "model.layers.0": 0}
TWO_GPUS |= {"model.layers.1": 1, "model.layers.2": 1, "model.norm": 1, "lm_head": 0}
PLACES = [
    needs(torch.cuda.is_available(), "CUDA", device="cuda"),
    needs(torch.backends.mps.is_available(), "MPS", device="mps"),
    needs(torch.cuda.device_count() > 1, "two GPUs", device_map=TWO_GPUS),
]


@pytest.mark.parametrize("place", PLACES)
@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 1e-3), ("bfloat16", 0.15)])
def test_scores_and_sweeps(checkpoint, place, dtype, tolerance):
    def results(model):
        scores = lt.score_heads(model, FIT, teacher_force=True, chunk_size=16)
        curve = lt.ablation_curve(
            model, HELD_OUT, {"x": ["L2H0", "L1H1"]}, k=[1, 2], calibrate_on=FIT
        )
        view = lt.attribute(model, FIT[0], teacher_force=True)
        return (
            scores["locos"].values,
            scores["locos_logit"].values,
            curve.trials["logprob"].tolist(),
            view.phi,
        )

    for family in tiny.FAMILIES if "device" in place else ["llama", "gemma3_text"]:
        there = lt.load(checkpoint(family), dtype=dtype, **place)
        here = lt.load(checkpoint(family), device="cpu")
        for got, want in zip(results(there), results(here), strict=True):
            assert_close(got, want, tolerance)
