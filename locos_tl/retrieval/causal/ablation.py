"""Ablating heads while you run the model yourself."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import replace
from typing import Any

import torch

from locos_tl.errors import InputError, ModelError, one_of
from locos_tl.heads import Head, HeadLike, as_heads
from locos_tl.model.calibrate import token_mean
from locos_tl.model.check import connect
from locos_tl.model.intervene import SITES, Replacement
from locos_tl.model.network import Hook, Network
from locos_tl.model.stream import Plan
from locos_tl.model.text import Codec
from locos_tl.retrieval.data.trials import Trial
from locos_tl.runs.runner import Cell, Work

MODES = ("mean", "zero")
Calibration = Sequence[Trial | str]


class Ablation:
    """Hooks that ablate some heads: enter it, or pass its `fwd_hooks` to TransformerLens."""

    def __init__(
        self, net: Network, heads: list[Head], replacement: Replacement, mode: str
    ) -> None:
        self.heads, self.site, self.mode = heads, replacement.site, mode
        self.fwd_hooks: list[Hook] = replacement.hooks([heads])
        self._net, self._entered = net, list[ExitStack]()

    def __enter__(self) -> Ablation:
        stack = ExitStack()
        stack.enter_context(Network(self._net.model).hooks(self.fwd_hooks))
        self._entered.append(stack)
        return self

    def __exit__(self, *error: object) -> None:
        self._entered.pop().close()

    def __repr__(self) -> str:
        return f"Ablation({self.mode} {self.site} of {self.heads})"


def ablate(
    model: Any,
    heads: HeadLike | Iterable[HeadLike],
    *,
    site: str = "query",
    mode: str = "mean",
    calibrate_on: Calibration | None = None,
    progress: bool = True,
) -> Ablation:
    """Ablate heads at every position, inside a `with` block or through `.fwd_hooks`.

    Args:
        site: "query", the paper's choice, edits `hook_q`: the head no longer chooses where to look,
            but still writes. "output" edits `hook_z`: the head writes a constant.
        mode: "mean" puts in the head's mean over `calibrate_on`; "zero" puts in zero.
        calibrate_on: Trials or plain prompts. The mean is over tokens, then over prompts.
    """
    net = connect(model)
    chosen = as_heads(heads, (net.n_layers, net.n_heads))
    replacement = calibrate(net, site, mode, calibrate_on, Work(progress=progress))
    return Ablation(net, chosen, replacement, mode)


def check_options(site: str, mode: str) -> None:
    one_of("site", site, SITES)
    one_of("mode", mode, MODES)


def calibration_items(calibrate_on: Any) -> list[Trial | str]:
    single = isinstance(calibrate_on, (str, Trial)) or not isinstance(calibrate_on, Iterable)
    items = [calibrate_on] if single else list(calibrate_on)
    if not items or not all(isinstance(x, (str, Trial)) and x != "" for x in items):
        raise InputError(
            "Mean ablation needs calibrate_on, a list of trials or prompts to take the mean over; "
            "or use mode='zero'."
        )
    return items


def calibrate(
    net: Network, site: str, mode: str, calibrate_on: Calibration | None, work: Work
) -> Replacement:
    """What stands in for any head of the model."""
    check_options(site, mode)
    if mode == "zero":
        return Replacement(site, torch.zeros(net.n_layers, net.n_heads, net.d_head))
    codec = Codec(net)
    texts = [x if isinstance(x, str) else x.prompt for x in calibration_items(calibrate_on)]
    prompts = [codec.encode(text).tokens for text in texts]
    for index, tokens in enumerate(prompts):
        codec.require_fit(f"Calibration prompt {index}", len(tokens))

    def compute(cells: list[Cell], plan: Plan) -> Iterator[dict[Cell, Any]]:
        for cell in cells:
            yield {cell: token_mean(net, plan, prompts[cell[0]], site)}

    # A mean is as large as 100 trials' scores and takes one pass, so it is not worth saving.
    means = replace(work, journal=None).run("calibration", net, prompts, compute)
    if lost := [index for index in range(len(prompts)) if (index, "") not in means]:
        raise ModelError(f"Out of memory on calibration prompts {lost}: calibrate on shorter ones.")
    total = sum(means[cell].double() for cell in sorted(means))
    return Replacement(site, (torch.as_tensor(total) / len(prompts)).float())
