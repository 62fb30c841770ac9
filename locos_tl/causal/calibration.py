"""What stands in for an ablated head: zero, or its mean over some prompts."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from locos_tl.data.task import Task
from locos_tl.data.trial import Trial
from locos_tl.errors import InputError, one_of
from locos_tl.io.files import digest
from locos_tl.model.intervening.head_edits import SITES, Replacement
from locos_tl.model.intervening.stand_ins import position_means, token_means
from locos_tl.model.intervening.token_edits import NeedleKnockOut
from locos_tl.model.running.batch import Batching
from locos_tl.model.text.prompt import Prompt, encode_prompt
from locos_tl.model.text.tokenizer import Tokenizer
from locos_tl.runs.ledger import remembered
from locos_tl.runs.runner import Runner

MODES = ("mean", "zero", "knock_out")


@dataclass(frozen=True)
class Calibrated:
    """Means that were taken already. As `calibrate_on`, several experiments share them."""

    replacement: Replacement | NeedleKnockOut
    prompts: list[Trial | str]


Calibration = Sequence[Trial | str] | Calibrated


def check_options(site: str, mode: str) -> None:
    one_of("site", site, SITES)
    one_of("mode", mode, MODES)


def calibrate(
    runner: Runner, site: str, mode: str, calibrate_on: Calibration | None, *, bos: bool = True
) -> Calibrated:
    """The stand-in for every head: zero, or its mean over tokens and then over prompts. The
    mode "knock_out" has no stand-in, and takes the needle from the heads' sight.

    With `bos=False` no BOS token is added to the prompts.
    """
    view = runner.view
    check_options(site, mode)
    if mode == "knock_out":
        view.require_score_edits("use mode='mean'")
        return Calibrated(NeedleKnockOut(view.shape), [])
    if mode == "zero":
        return Calibrated(Replacement(site, torch.zeros(*view.shape, view.d_head)), [])
    if isinstance(calibrate_on, Calibrated):
        return calibrate_on
    tokenizer = Tokenizer(view)
    if not bos:
        tokenizer.bos = None
    items = _items(calibrate_on)
    prompts = tokenised(tokenizer, calibrate_on)

    def take_means(indices: list[int], batching: Batching) -> Iterator[tuple[int, Tensor]]:
        return token_means(view, batching, {i: prompts[i] for i in indices}, site)

    def take_the_mean() -> Tensor:
        """Each prompt's own is as large as 100 trials' scores, and so is not saved."""
        means = runner.map_batches(
            "calibration",
            prompts,
            take_means,
            lambda index: site,
            save=lambda mean: False,
            needs_all=True,
        )
        return torch.as_tensor(sum(mean.double() for mean in means.values()) / len(means)).float()

    origin = digest(repr([bos, [prompt.text for prompt in prompts]]))
    mean = torch.as_tensor(remembered("means", [site, origin, *view.hook_key], take_the_mean))
    return Calibrated(Replacement(site, mean, origin), items)


def mlp_stand_ins(
    runner: Runner, layers: Sequence[int], mode: str, calibrate_on: Any
) -> dict[int, dict[str, Tensor]]:
    """For each hook of those layers' MLPs: zero, or its mean over tokens and then over prompts."""
    view = runner.view
    names = [name for layer in layers for name in view.mlp_hooks(layer)]
    values = {name: torch.zeros(view.model.cfg.d_model) for name in names}
    if names and mode == "mean":
        prompts = tokenised(runner.tokenizer, calibrate_on)
        for prompt in prompts:
            for name, x in position_means(view, runner.batching, [prompt], names).items():
                values[name] += x.mean(0).cpu() / len(prompts)
    return {layer: {name: values[name] for name in view.mlp_hooks(layer)} for layer in layers}


def tokenised(
    tokenizer: Tokenizer, calibrate_on: Any, name: str = "Calibration prompt"
) -> list[Prompt]:
    """The prompts of trials or texts, or a task's corrupted ones, with their named positions."""
    prompts = []
    for index, item in enumerate(_items(calibrate_on)):
        text, spans = (item, ()) if isinstance(item, str) else (item.prompt, item.spans)
        prompt = encode_prompt(tokenizer, f"{name} {index}", text)
        prompts.append(replace(prompt, named={"needle": prompt.overlapping(*spans)}))
    if isinstance(calibrate_on, Task):
        both = zip(prompts, calibrate_on.pairs(tokenizer), strict=True)
        return [replace(prompt, named=pair.marks.named) for prompt, pair in both]
    return prompts


def _items(calibrate_on: Any) -> list[Trial | str]:
    if isinstance(calibrate_on, Calibrated):
        return calibrate_on.prompts
    if isinstance(calibrate_on, Task):
        return [*calibrate_on.corrupted]
    single = isinstance(calibrate_on, (str, Trial)) or not isinstance(calibrate_on, Iterable)
    items = [calibrate_on] if single else list(calibrate_on)
    if not items or not all(isinstance(x, (str, Trial)) and x != "" for x in items):
        raise InputError(
            "Mean ablation needs calibrate_on, a list of trials or prompts to take the mean over; "
            "or use mode='zero'."
        )
    return items
