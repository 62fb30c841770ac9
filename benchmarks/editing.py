"""Three experiments under an edit and under a knock-out, against the same with none."""

import time
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from statistics import median

import torch
from common import MODEL

import locos_tl as lt

_ROUNDS = 3
QUIET = {"progress": False}


def _seconds(work: Callable[[], object], edits: AbstractContextManager) -> float:
    start = time.perf_counter()
    with edits:
        work()
    return time.perf_counter() - start


def report() -> None:
    model = lt.load(MODEL, device="cpu")
    fit, held_out = lt.make_trials(model, n=16, lengths=[128]).split()
    task = lt.make_task(model, "inference", n=1)
    heads = ["L23H4", "L23H1", "L23H5", "L26H5", "L18H6"]
    sweep = {"k": [5], "mode": "zero", "controls": ["random"], "max_new_tokens": 4, **QUIET}
    experiments = {
        "Scoring": lambda: lt.score_heads(model, fit, teacher_force=True, **QUIET),
        "A curve": lambda: lt.ablation_curve(model, held_out, {"x": heads}, **sweep),
        "Exact patching": lambda: lt.patch(model, task, over="heads", positions="answer", **QUIET),
    }
    d = torch.nn.functional.normalize(model.unembed.W_U[:, 0].detach(), dim=0)

    def project(x: torch.Tensor) -> torch.Tensor:
        return x - (x @ d)[..., None] * d

    conditions = {
        "edit": lt.edit(model, "blocks.5.hook_mlp_out", project, positions="needle"),
        "knock_out": lt.knock_out(model, ["L23H0", "L20H3", "L15H2"]),
    }
    for name, work in experiments.items():
        work()
        ratios: dict[str, list[float]] = {label: [] for label in conditions}
        for _ in range(_ROUNDS):
            unit = _seconds(work, nullcontext())
            for label, edits in conditions.items():
                ratios[label].append(_seconds(work, edits) / unit)
        for label, own in ratios.items():
            print(f"{name} under {label}: {median(own):.2f}, from {min(own):.2f} to {max(own):.2f}")
