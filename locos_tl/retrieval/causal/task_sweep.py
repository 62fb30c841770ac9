"""`AblatedMetric`: a task's metric under many sets of ablated heads."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from locos_tl.curves.builder import Measured, Run, by_trial
from locos_tl.data.pair import Pair
from locos_tl.data.task import Task
from locos_tl.errors import InputError, one_of
from locos_tl.model.intervening.head_edits import HeadSet
from locos_tl.model.intervening.means import position_means
from locos_tl.model.intervening.replay import Activations, Edit, replays
from locos_tl.model.running.batch import Batching
from locos_tl.model.text.tokenizer import Tokenizer
from locos_tl.model.view.hook_points import attention_hook
from locos_tl.retrieval.causal.calibration import tokenised

TASK_MODES = ("resample", "mean", "zero")

MeanOver = tuple[tuple[int, ...], ...]  # the tokens of the prompts that a mean is over


class AblatedMetric:
    """The experiment of ablating heads in a task's pairs. A condition is a set of heads.

    An ablated head's output is that of the corrupted run, its mean at that position, or zero.

    Args:
        at_answer: Edit only from the first measured position on.
    """

    def __init__(
        self, tokenizer: Tokenizer, task: Task, mode: str, calibrate_on: Any, at_answer: bool
    ) -> None:
        one_of("mode", mode, TASK_MODES)
        if calibrate_on is not None and mode != "mean":
            raise InputError(
                "calibrate_on is for mode='mean': on a task the default is 'resample'."
            )
        self._view = tokenizer.view
        self._mode = mode
        self._at_answer = at_answer
        self._pairs = task.pairs(tokenizer)
        self.prompts = [pair.prompt for pair in self._pairs]
        self._sources: list[MeanOver] = [()] * len(self._pairs)
        if mode == "mean":
            self._sources = _sources(tokenizer, self._pairs, calibrate_on)
        self._known_means: dict[Any, dict[str, Tensor]] = {}

    def inputs(self, index: int, heads: HeadSet) -> list[Any]:
        how = [self._mode, self._at_answer, hash(self._sources[index])]
        return [self._pairs[index].content, how, sorted(map(tuple, heads))]

    def measure(self, runs: list[Run], batching: Batching) -> Iterator[dict[Run, Measured]]:
        for index, variants in by_trial(runs).items():
            parts = self._pairs[index].by_pass(self._view)
            found = [self._metrics(x, batching, variants, self._sources[index]) for x in parts]
            clean, corrupted, *scores = torch.stack(found).mean(0).tolist()
            yield {
                (index, heads): {"score": score, "clean": clean, "corrupted": corrupted}
                for heads, score in zip(variants, scores, strict=True)
            }

    def _metrics(
        self, pair: Pair, batching: Batching, variants: Sequence[HeadSet], sources: MeanOver
    ) -> Tensor:
        """The metric of the clean run, of the corrupted one, and under each variant."""
        twins = pair.twins(self._view)
        first = pair.first_change if self._mode == "resample" else 0
        first = max(first, pair.steps[0] if self._at_answer else 0)
        start = min(first, twins.readout.columns[0])
        alike = min(start, pair.first_change)
        both = replays(self._view, batching, [twins], alike)
        clean, corrupted = (run.from_column(start - alike) for run in both)

        stand_ins = corrupted.record(["z"])
        if self._mode == "zero":
            stand_ins = {site: torch.zeros_like(z) for site, z in stand_ins.items()}
        elif self._mode == "mean":
            shared = tuple(pair.clean[len(pair.prompt.tokens) :])  # the start of the answer
            means = self._means(sources, shared, batching)
            stand_ins = {site: means[attention_hook(site[1], "z")][start:] for site in stand_ins}

        at = torch.arange(start, len(pair.clean)) >= first
        ablating = [heads for heads in variants if heads]
        edits = [_edits(heads, stand_ins, at) for heads in ablating]
        effects = clean.effects(edits).mean(-1).tolist() if edits else []
        effect_of = dict(zip(ablating, effects, strict=True))
        unedited = float(clean.metric.mean())
        found = [unedited + effect_of.get(heads, 0) for heads in variants]
        return torch.tensor([unedited, float(corrupted.metric.mean()), *found])

    def _means(
        self, sources: MeanOver, shared: tuple[int, ...], batching: Batching
    ) -> dict[str, Tensor]:
        if (sources, shared) not in self._known_means:
            view = self._view
            names = [attention_hook(layer, "z") for layer in view.attention_layers]
            sequences = [[*tokens, *shared] for tokens in sources]
            self._known_means.clear()  # one length at a time
            self._known_means[sources, shared] = position_means(view, batching, sequences, names)
        return self._known_means[sources, shared]


def _edits(heads: HeadSet, stand_ins: Activations, at: Tensor) -> list[Edit]:
    by_layer: dict[int, list[int]] = {}
    for layer, head in heads:
        by_layer.setdefault(layer, []).append(head)
    return [Edit(("z", i), stand_ins["z", i], own, at) for i, own in by_layer.items()]


def _sources(tokenizer: Tokenizer, pairs: Sequence[Pair], calibrate_on: Any) -> list[MeanOver]:
    """For each pair, the calibration prompts that have as many tokens."""
    if calibrate_on is None:
        prompts = [pair.corrupted[: len(pair.prompt.tokens)] for pair in pairs]
    else:
        prompts = [prompt.tokens for prompt in tokenised(tokenizer, calibrate_on)]

    sources = []
    for pair in pairs:
        length = len(pair.prompt.tokens)
        sources.append(tuple(tuple(tokens) for tokens in prompts if len(tokens) == length))
        if not sources[-1]:
            raise InputError(
                f"Pair {pair.prompt.label} has {length} tokens, and no prompt of calibrate_on "
                "has: a mean for each position needs prompts of the same length."
            )
    return sources
