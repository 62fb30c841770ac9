"""Ablating heads while you run the model yourself."""

from __future__ import annotations

from collections.abc import Iterable

import torch

from locos_tl.heads import Head, HeadLike, head_mask
from locos_tl.model.checking.self_check import checked_view
from locos_tl.model.intervening.head_edits import Replacement
from locos_tl.model.view.hook_points import EvenHook, HookSet
from locos_tl.model.view.protocol import Model
from locos_tl.model.view.undo import borrows_model
from locos_tl.retrieval.causal.calibration import Calibration, calibrate
from locos_tl.runs.runner import Runner


class Ablation(HookSet):
    """Hooks that ablate some heads: enter it, or pass its `fwd_hooks` to TransformerLens."""

    def __init__(
        self, model: Model, heads: list[Head], replacement: Replacement, mode: str
    ) -> None:
        factors = torch.ones(replacement.values.shape[:2])
        if replacement.site == "output":
            factors[head_mask(heads, factors.shape)] = 0
        layers = sorted({head.layer for head in heads})
        hooks = zip(layers, replacement.hooks([heads]), strict=True)
        super().__init__(model, [(name, EvenHook(x, i, factors[i])) for i, (name, x) in hooks])
        self.heads = heads
        self.site = replacement.site
        self.mode = mode

    def __repr__(self) -> str:
        return f"Ablation({self.mode} {self.site} of {self.heads})"


@borrows_model
def ablate(
    model: Model,
    heads: HeadLike | Iterable[HeadLike],
    *,
    site: str = "query",
    mode: str = "mean",
    calibrate_on: Calibration | None = None,
    batch_size: int | None = None,
    chunk_size: int | None = None,
    progress: bool = True,
) -> Ablation:
    """Ablate heads at every position, inside a `with` block or through `.fwd_hooks`.

    Args:
        site: "query", the paper's choice, edits `hook_q`: the head no longer chooses where to look,
            but still writes. "output" edits `hook_z`: the head writes a constant.
        mode: "mean" puts in the head's mean over `calibrate_on`; "zero" puts in zero.
        calibrate_on: Trials or plain prompts. The mean is over tokens, then over prompts.
    """
    runner = Runner(batch_size, chunk_size, progress)
    view = checked_view(model)
    chosen = view.checked_heads(heads)
    return Ablation(
        model, chosen, calibrate(view, site, mode, calibrate_on, runner).replacement, mode
    )
