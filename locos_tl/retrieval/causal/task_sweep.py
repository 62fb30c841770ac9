"""A task's metric under many ablations of heads."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

import pandas as pd
import torch
from torch import Tensor

from locos_tl.circuits.gap import require_a_gap
from locos_tl.circuits.restoring import replays
from locos_tl.data.groups import leak_note
from locos_tl.data.pair import Pair
from locos_tl.data.task import Task
from locos_tl.errors import InputError, one_of, warn
from locos_tl.heads import Head
from locos_tl.io.files import digest
from locos_tl.model.intervening.head_edits import HeadSet
from locos_tl.model.intervening.means import position_means
from locos_tl.model.intervening.replay import Activations, Edit
from locos_tl.model.running.cached_batch import Batching
from locos_tl.model.text.tokenizer import Tokenizer
from locos_tl.model.view.hook_points import attention_hook
from locos_tl.retrieval.causal.calibration import tokenised
from locos_tl.retrieval.causal.rankings import ties_behind
from locos_tl.retrieval.causal.sweep import Conditions
from locos_tl.runs.runner import Runner

MODES = ("resample", "mean", "zero")


@dataclass(frozen=True)
class TaskSweep:
    """An ablated head's output is that of the corrupted run, its mean at that position, or zero."""

    tokenizer: Tokenizer
    site: str
    mode: str
    calibrate_on: Any
    runner: Runner
    at_answer: bool = False  # edit only from the first step on
    _known_means: dict[Any, dict[str, Tensor]] = field(default_factory=dict)

    def __post_init__(self) -> None:
        one_of("mode", self.mode, MODES)
        if self.site != "output":
            raise InputError(f"On a task it is a head's output that is ablated, not {self.site!r}.")
        if self.calibrate_on is not None and self.mode != "mean":
            raise InputError(
                "calibrate_on is for mode='mean': on a task the default is 'resample'."
            )

    def run(
        self, task: Task, conditions: Conditions, rankings: Iterable[Any]
    ) -> tuple[pd.DataFrame, list[str]]:
        """A row for each method, k and pair, and notes."""
        view = self.tokenizer.view
        pairs = task.pairs(self.tokenizer)
        sources = self._sources(pairs)

        def measure(index: int, batching: Batching) -> Tensor:
            variants = [heads[index] for heads in conditions.values()]
            parts = pairs[index].by_pass(view)
            found = [self._metrics(x, batching, variants, sources[index]) for x in parts]
            return torch.stack(found).mean(0)

        results, notes = self.runner.map("ablation", view, [x.prompt for x in pairs], measure)
        metrics = torch.stack(list(results.values()))
        notes += require_a_gap([pairs[index] for index in results], metrics[:, 0] - metrics[:, 1])
        used = ties_behind(rankings)
        held_out = [used.isdisjoint(item.ties) for item in task.items]
        if not all(held_out):
            warn(leak_note(held_out.count(False), len(task)))

        groups = task.groups
        rows = []
        for column, ((method, k), heads) in enumerate(conditions.items()):
            for index, (clean, corrupted, *found) in zip(results, metrics.tolist(), strict=True):
                names = " ".join(str(Head(*head)) for head in heads[index])
                row = {"method": method, "k": k, "id": pairs[index].prompt.label}
                row |= {"score": found[column], "clean": clean, "corrupted": corrupted}
                row |= {"heads": names, "group": groups[index], "held_out": held_out[index]}
                rows.append(row | {"run": digest(repr(sorted(map(tuple, heads[index]))))})
        return pd.DataFrame(rows), notes

    def _sources(self, pairs: Sequence[Pair]) -> list[tuple[tuple[int, ...], ...]]:
        """For each pair, the prompts that its means are over: those with as many tokens."""
        if self.mode != "mean":
            return [()] * len(pairs)
        if self.calibrate_on is None:
            prompts = [pair.corrupted[: len(pair.prompt.tokens)] for pair in pairs]
        else:
            prompts = [prompt.tokens for prompt in tokenised(self.tokenizer, self.calibrate_on)]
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

    def _metrics(
        self, pair: Pair, batching: Batching, variants: Sequence[HeadSet], sources: Any
    ) -> Tensor:
        """Of the clean run, of the corrupted one, and under each variant."""
        view = self.tokenizer.view
        readout = pair.readout(view)
        first = pair.first_change if self.mode == "resample" else 0
        first = max(first, pair.steps[0] if self.at_answer else 0)
        start = min(first, readout.columns[0])
        alike = min(start, pair.first_change)
        both = replays(view, batching, pair, alike, readout)
        clean, corrupted = (run.from_column(start - alike) for run in both)
        stand_ins = corrupted.record(["z"])
        if self.mode == "zero":
            stand_ins = {site: torch.zeros_like(z) for site, z in stand_ins.items()}
        elif self.mode == "mean":
            shared = tuple(pair.clean[len(pair.prompt.tokens) :])  # the start of the answer
            means = self._means(sources, shared, batching)
            stand_ins = {site: means[attention_hook(site[1], "z")][start:] for site in stand_ins}

        at = torch.arange(start, len(pair.clean)) >= first
        distinct = list(dict.fromkeys(frozenset(heads) for heads in variants if heads))
        edits = [_edits(heads, stand_ins, at) for heads in distinct]
        effects = clean.effects(edits).mean(-1).tolist() if edits else []
        effect_of = dict(zip(distinct, effects, strict=True))
        unedited = float(clean.metric.mean())
        found = [unedited + effect_of.get(frozenset(heads), 0) for heads in variants]
        return torch.tensor([unedited, float(corrupted.metric.mean()), *found])

    def _means(
        self, sources: Any, shared: tuple[int, ...], batching: Batching
    ) -> dict[str, Tensor]:
        if (sources, shared) not in self._known_means:
            view = self.tokenizer.view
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
