"""Answer trials under many ablations, computing the layers that they have in common once."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import pairwise
from typing import Any

import pandas as pd
import torch

from locos_tl.heads import Head
from locos_tl.model.decode import Limits, finish
from locos_tl.model.intervene import Intervention
from locos_tl.model.prefill import prefill
from locos_tl.model.stream import Plan, Stream
from locos_tl.model.text import Codec
from locos_tl.retrieval.data.matching import rouge_l
from locos_tl.retrieval.data.prompts import Prompt
from locos_tl.runs.runner import Cell, Work, report_out_of_memory

Conditions = Mapping[str, Sequence[Sequence[Head]]]  # a name → the heads ablated in each trial


class Sweep:
    """A computation for `Work.run`: a cell is one trial under one condition."""

    def __init__(
        self,
        codec: Codec,
        limits: Limits,
        prompts: Sequence[Prompt],
        intervention: Intervention,
        conditions: Conditions,
    ) -> None:
        self.codec, self.net, self.limits, self.prompts = codec, codec.net, limits, prompts
        self.intervention, self.conditions = intervention, conditions

    def __call__(self, cells: list[Cell], plan: Plan) -> Iterator[dict[Cell, Any]]:
        indices = list(dict.fromkeys(index for index, _ in cells))
        prompts = [self.prompts[index] for index in indices]
        # Sorted by their edits from the first layer up, each condition has the most layers in
        # common with the one before it. Conditions with the same edits run once.
        alike: dict[tuple[Any, ...], list[str]] = {}
        for name in dict.fromkeys(name for _, name in cells):
            alike.setdefault(self._edits(name, indices), []).append(name)
        order = sorted(alike)
        skip = plan.share and self.net.wiring.can_skip_layers
        starts = [0] + [_first_difference(a, b) * skip for a, b in pairwise(order)]

        streams: list[Stream] = []
        for place, (edits, start) in enumerate(zip(order, starts, strict=True)):
            if not start:
                streams.clear()
            streams = prefill(
                self.net,
                plan,
                [prompt.tokens[:-1] for prompt in prompts],
                intervention=self.intervention,
                ablated=[self.conditions[alike[edits][0]][index] for index in indices],
                below=(start, streams),
                keep_residuals=set(starts[place + 1 :]),
            )
            results = dict(zip(indices, self._answer(prompts, Stream.stack(streams)), strict=True))
            yield {(index, name): results[index] for index, name in cells if name in alike[edits]}

    def _edits(self, name: str, indices: list[int]) -> tuple[Any, ...]:
        """For each layer, the (trial, head) pairs that are ablated in it."""
        layers: list[list[tuple[int, int]]] = [[] for _ in range(self.net.n_layers)]
        for index in indices:
            for layer, head in self.conditions[name][index]:
                layers[layer].append((index, head))
        return tuple(tuple(sorted(pairs)) for pairs in layers)

    def _answer(self, prompts: Sequence[Prompt], batch: Stream) -> list[dict[str, Any]]:
        """A forced pass gives the answer's log-probability, and the start of the greedy reply."""
        fed = [[prompt.tokens[-1], *prompt.forced] for prompt in prompts]
        logits = batch.feed(fed, range(max(map(len, fed))))
        replies, logprobs = [prompt.reply(self.codec, self.limits) for prompt in prompts], []
        for prompt, reply, row in zip(prompts, replies, logits, strict=True):
            reply.verify(prompt.forced, row[: len(prompt.forced) + 1].argmax(-1).tolist())
            chosen = row.log_softmax(-1)[torch.arange(len(prompt.forced)), prompt.forced]
            logprobs.append(float(chosen.sum()))
        finish(batch, replies)
        return [
            {
                "generation": reply.text.strip(),
                "score": rouge_l(prompt.answers, reply.text),
                "accuracy": float(prompt.is_right(reply.text)),
                "logprob": logprob,
            }
            for prompt, reply, logprob in zip(prompts, replies, logprobs, strict=True)
        ]


Stage = tuple[str, Sequence[Prompt], Mapping[tuple[str, int], Sequence[Sequence[Head]]]]


def sweep_table(
    codec: Codec, limits: Limits, intervention: Intervention, stages: Sequence[Stage], work: Work
) -> tuple[pd.DataFrame, list[str]]:
    """A row for each method, k and trial, and notes. The stages ask the same trials.

    A trial that memory could not hold under one condition leaves them all, to keep them paired.
    """
    rows, lost = [], {}
    for stage, prompts, conditions in stages:
        named = {f"{name}/{k}": chosen for (name, k), chosen in conditions.items()}
        sweep = Sweep(codec, limits, prompts, intervention, named)
        done = work.run(stage, codec.net, [prompt.tokens for prompt in prompts], sweep, list(named))
        for (name, k), chosen in conditions.items():
            for index, prompt in enumerate(prompts):
                if (result := done.get((index, f"{name}/{k}"))) is None:
                    lost[index] = prompt.label
                    continue
                row = {"method": name, "k": k, "id": prompt.label, "answer": prompt.answers[0]}
                rows.append((index, row | result | {"heads": " ".join(map(str, chosen[index]))}))
    notes = report_out_of_memory([lost[index] for index in sorted(lost)], len(stages[0][1]))
    return pd.DataFrame([row for index, row in rows if index not in lost]), notes


def _first_difference(a: Sequence[Any], b: Sequence[Any]) -> int:
    return next(layer for layer, (x, y) in enumerate(zip(a, b, strict=True)) if x != y)
