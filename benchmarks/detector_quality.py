"""Which ranking does the most damage? `python benchmarks/detector_quality.py STUDY DATA_FOLDER`.

"all" ablates every detector's heads on XQuAD. "design" tries candidates against LOCOS in related
context, and "report" tries the same on MuSiQue's several hops. The aim: LOCOS's damage at k=10,
with k=5.
"""

import argparse
from pathlib import Path

import pandas as pd
import torch
from citation_quality import musique_in_five_paragraphs
from common import MODEL

import locos_tl as lt
from locos_tl.model.view.protocol import Model

_ALL = "locos locos_logit locos_total attention dla wu headkv headkv_r2 qrhead contrastive"


def against_the_best_rival(c: lt.Capture) -> torch.Tensor:
    """φ from the needle, less that from the strongest stretch of other tokens that is as long."""
    elsewhere = c.phi_logit.masked_fill(c.needle, 0)[..., 1:]
    stretches = elsewhere.unfold(-1, min(int(c.needle.sum()), elsewhere.shape[-1]), 8).sum(-1)
    return c.phi_logit[..., c.needle].sum(-1) - stretches.amax(-1)


def total_times_attention(c: lt.Capture) -> torch.Tensor:
    """Ablating a query harms only a head that chooses where to look, so weigh by that choice."""
    choosing = lt.maths.spatial_contrast(c.pattern, c.needle, c.visible).clamp(min=0)
    return choosing * lt.maths.spatial_contrast(c.phi_total, c.needle, c.visible)


def every_detector(model: Model, data: Path) -> None:
    fit, held_out = lt.read_trials(data / "xquad_en.json", n=100).as_chat(model).split()
    scores = lt.score_heads(model, fit, methods=_ALL.split())
    curve = lt.ablation_curve(
        model, held_out, scores, k=[10], calibrate_on=fit, controls=["random"]
    )
    print(curve, lt.compare(scores, k=10).to_frame().query("a == 'locos'"), sep="\n")
    tests = {name: curve.test(name, "locos") for name in [*scores, "random"]}
    print(pd.concat(tests).round(2))


def candidates(model: Model, trials: lt.Trials) -> None:
    fit, held_out = trials.split()
    methods = ["locos", "locos_total", against_the_best_rival, total_times_attention]
    scores = lt.score_heads(model, fit, methods=methods, teacher_force=True)
    rankings = {name: one.top(5) for name, one in scores.items()}
    how = {"calibrate_on": fit[:8], "controls": [], "max_new_tokens": 1}
    five = lt.ablation_curve(model, held_out, rankings, k=[5], **how)
    ten = lt.ablation_curve(model, held_out, scores["locos"], k=[10], **how)
    print(rankings, five.test("locos", "none", metric="logprob").round(2), sep="\n")
    print(ten.test("locos", "none", metric="logprob").round(2))
    print(pd.concat({x: five.test(x, "locos", metric="logprob") for x in rankings}).round(2))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("study", choices=["all", "design", "report"])
    parser.add_argument("data", type=Path)
    arguments = parser.parse_args()
    smol = lt.load(MODEL)
    if arguments.study == "all":
        every_detector(smol, arguments.data)
    elif arguments.study == "design":
        placing = {"model": smol, "lengths": [600], "haystack": "related"}
        candidates(smol, lt.read_trials(arguments.data / "xquad_en.json", n=40, **placing))
    else:
        candidates(smol, musique_in_five_paragraphs(arguments.data)[:40])
