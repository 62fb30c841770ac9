"""What stands in for an ablated head: zero, or its mean over some prompts."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from locos_tl.data.task import Task
from locos_tl.data.trial import Trial
from locos_tl.errors import InputError, one_of
from locos_tl.io.files import digest
from locos_tl.model.intervening.head_edits import SITES, Replacement
from locos_tl.model.intervening.stand_ins import token_means
from locos_tl.model.running.batch import Batching
from locos_tl.model.text.prompt import Prompt, encode_prompt
from locos_tl.model.text.tokenizer import Tokenizer
from locos_tl.runs.ledger import remembered
from locos_tl.runs.runner import Runner

MODES = ("mean", "zero")


@dataclass(frozen=True)
class Calibrated:
    """Means that were taken already. As `calibrate_on`, several experiments share them."""

    replacement: Replacement
    prompts: list[Trial | str]


Calibration = Sequence[Trial | str] | Calibrated


def check_options(site: str, mode: str) -> None:
    one_of("site", site, SITES)
    one_of("mode", mode, MODES)


def calibrate(
    runner: Runner, site: str, mode: str, calibrate_on: Calibration | None, *, bos: bool = True
) -> Calibrated:
    """The stand-in for every head: zero, or its mean over tokens and then over prompts.

    With `bos=False` no BOS token is added to the prompts.
    """
    view = runner.view
    check_options(site, mode)
    if mode == "zero":
        return Calibrated(Replacement(site, torch.zeros(*view.shape, view.d_head)), [])
    if isinstance(calibrate_on, Calibrated):
        return calibrate_on
    tokenizer = Tokenizer(view)
    if not bos:
        tokenizer.bos = None
    items = _items(calibrate_on)
    prompts = tokenised(tokenizer, items)

    def take_means(indices: list[int], batching: Batching) -> Iterator[tuple[int, Tensor]]:
        return token_means(view, batching, {i: prompts[i].tokens for i in indices}, site)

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
    mean = torch.as_tensor(remembered("means", [site, origin], take_the_mean))
    return Calibrated(Replacement(site, mean, origin), items)


def tokenised(
    tokenizer: Tokenizer, calibrate_on: Any, name: str = "Calibration prompt"
) -> list[Prompt]:
    texts = [item if isinstance(item, str) else item.prompt for item in _items(calibrate_on)]
    return [encode_prompt(tokenizer, f"{name} {index}", text) for index, text in enumerate(texts)]


def _items(calibrate_on: Any) -> list[Trial | str]:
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
