"""Sweeps over sets of ablated heads: replies to trials, or the metric of a task.

Two ablations that are the same in the layers below some layer compute the same there. So a prompt
is read in full only once, and each further ablation takes its lower layers from an earlier reading,
its *donor*. The replies of all ablations are then decoded together.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any, NamedTuple

import torch
from torch import Tensor

from locos_tl.causal.calibration import tokenised
from locos_tl.curves.builder import Measured, Run, by_trial
from locos_tl.data.pair import Pair
from locos_tl.data.prompts import TrialPrompt
from locos_tl.data.task import Task
from locos_tl.errors import InputError, one_of
from locos_tl.model.intervening.head_edits import HeadSet, Intervention
from locos_tl.model.intervening.replay import Activations, Edit, replays, sites_of
from locos_tl.model.intervening.stand_ins import position_means
from locos_tl.model.running.batch import Batch, Batching, stacked
from locos_tl.model.running.decode import finish, prefill
from locos_tl.model.text.prompt import Prompt
from locos_tl.model.text.reply import Limits, Reply
from locos_tl.model.text.tokenizer import Tokenizer

_Edits = tuple[tuple[int, ...], ...]  # for each layer, the heads that are ablated in it

_MAX_ROWS = 256  # that are decoded together
_STRAGGLERS = 4  # once only one row in so many is unfinished, they wait for the next rows

TASK_MODES = ("resample", "mean", "zero")

MeanOver = tuple[Prompt, ...]  # the prompts that a mean is over


@dataclass
class _Attempt:
    """One trial under one set of ablated heads, from its prompt to its reply."""

    run: Run
    edits: _Edits
    prompt: TrialPrompt
    reply: Reply
    cached: Batch | None = None
    logprob: float = 0.0

    @property
    def index(self) -> int:
        return self.run[0]

    @property
    def heads(self) -> list[tuple[int, int]]:
        return [(layer, head) for layer, heads in enumerate(self.edits) for head in heads]


class _Step(NamedTuple):
    """Rows whose prompts are read together."""

    rows: list[_Attempt]
    start: int  # the first layer that is computed. Those below come from each row's donor
    become_donors: bool  # of the steps that follow


@dataclass(frozen=True)
class AblatedReplies:
    """The experiment of ablating heads in trials. A condition is a set of heads."""

    tokenizer: Tokenizer
    prompts: Sequence[TrialPrompt]
    limits: Limits
    intervention: Intervention
    at_answer: bool = False  # edit only from the prompt's last token on

    def inputs(self, index: int, heads: HeadSet) -> list[Any]:
        return [self.limits, self.intervention, self.at_answer, self._by_layer(heads)]

    def measure(self, runs: list[Run], batching: Batching) -> Iterator[dict[Run, Measured]]:
        rows = []
        for index, heads in runs:
            prompt = self.prompts[index]
            reply = prompt.reply(self.tokenizer, self.limits)
            rows.append(_Attempt((index, heads), self._by_layer(heads), prompt, reply))

        read = self._read_unedited if self.at_answer else self._read_edited
        for finished in self._decoded(read(rows, batching), batching):
            yield {x.run: x.prompt.judge.marks(x.reply, logprob=x.logprob) for x in finished}

    def _by_layer(self, heads: HeadSet) -> _Edits:
        layers: list[list[int]] = [[] for _ in range(self.tokenizer.view.n_layers)]
        for layer, head in sorted(heads):
            layers[layer].append(head)
        return tuple(map(tuple, layers))

    # Reading the prompts, all but their last tokens

    def _read_unedited(self, rows: list[_Attempt], batching: Batching) -> Iterator[_Attempt]:
        prompts = {row.index: row.prompt for row in rows}
        starts = [prompt.tokens[:-1] for prompt in prompts.values()]
        read = prefill(self.tokenizer.view, batching, starts, [x.marks for x in prompts.values()])
        by_index = dict(zip(prompts, read, strict=True))
        for row in rows:
            row.cached = by_index[row.index].row(0).under(self.intervention, [row.heads])
            yield row

    def _read_edited(self, rows: list[_Attempt], batching: Batching) -> Iterator[_Attempt]:
        steps = self._plan(rows, batching)
        donors: dict[int, Batch] = {}  # by trial
        for number, (some, start, become_donors) in enumerate(steps):
            later_starts = {step.start for step in steps[number + 1 :]}
            read = prefill(
                self.tokenizer.view,
                batching,
                [row.prompt.tokens[:-1] for row in some],
                [row.prompt.marks for row in some],
                intervention=self.intervention,
                per_row=[row.heads for row in some],
                below=(start, [donors[row.index] for row in some]) if start else None,
                keep_residuals=later_starts if become_donors else (),
            )
            for row in some:
                if become_donors:
                    donors[row.index] = read[0]
                row.cached = read.pop(0).repeat(1)  # a copy without the residuals
            yield from some

    def _plan(self, rows: list[_Attempt], batching: Batching) -> list[_Step]:
        """The order of reading, in which each step can skip the most layers.

        1. The unablated model comes first, as the donor of all that follows.
        2. Ablations that only some trials have, such as random draws, start at their first edit.
        3. Ablations that every trial has come in sorted order, such as a ranking's top 5 and its
           top 10. Each starts where it first differs from the one before, which is its donor.
        """
        can_skip = batching.share and self.tokenizer.view.wiring.shortcuts.skip_layers
        n_trials = len({row.index for row in rows})
        by_edits = defaultdict(list)
        for row in rows:
            by_edits[row.edits].append(row)

        common = sorted(edits for edits, some in by_edits.items() if len(some) == n_trials)
        steps = [_Step(by_edits[edits], 0, True) for edits in common[:1]]
        for before, edits in pairwise(common):
            start = _first_difference(before, edits) if can_skip else 0
            steps.append(_Step(by_edits[edits], start, True))

        has_unablated = bool(common) and not any(common[0])
        drawn = [row for row in rows if len(by_edits[row.edits]) < n_trials]
        return (
            steps[:1] + self._drawn_steps(drawn, can_skip and has_unablated, batching) + steps[1:]
        )

    def _drawn_steps(self, rows: list[_Attempt], can_skip: bool, batching: Batching) -> list[_Step]:
        """Rows with edits of their own, in batches that start at about the same layer."""

        def first_edit(row: _Attempt) -> int:
            return row.heads[0][0] if row.heads and can_skip else 0

        longest = max((len(row.prompt.tokens) for row in rows), default=1)
        size = batching.batch_size or max(1, self.tokenizer.view.batch_tokens // longest)
        ordered = sorted(rows, key=first_edit)
        batches = [ordered[first : first + size] for first in range(0, len(ordered), size)]
        return [_Step(batch, first_edit(batch[0]), False) for batch in batches]

    # Decoding the replies

    def _decoded(self, rows: Iterator[_Attempt], batching: Batching) -> Iterator[list[_Attempt]]:
        """Rows with finished replies. As many decode together as the KV cache budget holds."""
        view = self.tokenizer.view
        waiting: list[_Attempt] = []
        unfinished: list[_Attempt] = []
        for row in rows:
            waiting.append(row)
            held = waiting + unfinished
            longest = max(len(row.prompt.tokens) for row in held)
            n_logits = max(len(row.prompt.forced) + 1 for row in held)
            fits = min(view.cache_tokens // longest, view.logit_rows // n_logits)
            size = batching.batch_size or min(_MAX_ROWS, fits)
            if len(held) >= size or not batching.share:
                self._force(waiting)
                yield self._advance(held, len(held) // _STRAGGLERS)
                waiting = []
                unfinished = [row for row in held if not row.reply.done]
        if waiting:
            self._force(waiting)
        if waiting or unfinished:
            yield self._advance(waiting + unfinished, 0)

    def _force(self, rows: list[_Attempt]) -> None:
        """A forced pass gives the answer's log-probability, and the start of the greedy reply."""
        fed = [[row.prompt.tokens[-1], *row.prompt.forced] for row in rows]
        if self.tokenizer.view.reads_whole:  # a look past the answer is then a pass of its own
            fed = [tokens[:-1] for tokens in fed]
        width = max(map(len, fed))
        batch = stacked([_cached(row) for row in rows], room=width)
        for row in rows:
            row.cached = None  # frees the copy that the batch was made from
        logits = batch.feed(fed, range(width))
        for number, row in enumerate(rows):
            forced = row.prompt.forced
            row.reply.verify(forced, logits[number, : len(forced) + 1].argmax(-1).tolist())
            logprobs = logits[number, : len(forced)].log_softmax(-1)
            chosen = logprobs[torch.arange(len(forced)), forced]
            row.logprob = float(chosen[row.prompt.answer_start :].sum())
            row.cached = batch.row(number)

    def _advance(self, rows: list[_Attempt], leave: int) -> list[_Attempt]:
        """Decode until at most `leave` rows are unfinished, and return the others."""
        cached_rows = [_cached(row) for row in rows]
        for row in rows:
            row.cached = None
        left = finish(cached_rows, [row.reply for row in rows], leave)
        for number, cached in left.items():
            rows[number].cached = cached
        return [row for row in rows if row.reply.done]


def _cached(row: _Attempt) -> Batch:
    assert row.cached is not None
    return row.cached


def _first_difference(a: _Edits, b: _Edits) -> int:
    return next(layer for layer, (x, y) in enumerate(zip(a, b, strict=True)) if x != y)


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
        how = [
            self._mode,
            self._at_answer,
            hash(tuple(tuple(x.tokens) for x in self._sources[index])),
        ]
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

        has_mlps = any(head < 0 for heads in variants for _, head in heads)
        stand_ins = corrupted.record(["z", "MLP", "experts"] if has_mlps else ["z"])
        names = {site: sites_of(self._view, site[1])[site[0]] for site in stand_ins}
        if self._mode == "zero":
            stand_ins = {site: torch.zeros_like(z) for site, z in stand_ins.items()}
        elif self._mode == "mean":
            shared = tuple(pair.clean[len(pair.prompt.tokens) :])  # the start of the answer
            means = self._means(sources, shared, tuple(names.values()), batching)
            stand_ins = {site: means[name][start:] for site, name in names.items()}

        at = torch.arange(start, len(pair.clean)) >= first
        ablating = [heads for heads in variants if heads]
        edits = [_edits(heads, stand_ins, at) for heads in ablating]
        effects = clean.effects(edits).mean(-1).tolist() if edits else []
        effect_of = dict(zip(ablating, effects, strict=True))
        unedited = float(clean.metric.mean())
        found = [unedited + effect_of.get(heads, 0) for heads in variants]
        return torch.tensor([unedited, float(corrupted.metric.mean()), *found])

    def _means(
        self, sources: MeanOver, shared: tuple[int, ...], names: tuple[str, ...], batching: Batching
    ) -> dict[str, Tensor]:
        key = sources, shared, names
        if key not in self._known_means:
            self._known_means.clear()  # one length at a time
            self._known_means[key] = position_means(self._view, batching, sources, names, shared)
        return self._known_means[key]


def _edits(heads: HeadSet, stand_ins: Activations, at: Tensor) -> list[Edit]:
    by_layer: dict[int, list[int]] = {}
    for layer, head in heads:
        by_layer.setdefault(layer, []).append(head)
    edits = []
    for (kind, layer), value in stand_ins.items():
        own = [head for head in by_layer.get(layer, []) if (head >= 0) == (kind == "z")]
        if own:
            edits.append(Edit((kind, layer), value, own if kind == "z" else None, at))
    return edits


def _sources(tokenizer: Tokenizer, pairs: Sequence[Pair], calibrate_on: Any) -> list[MeanOver]:
    """For each pair, the calibration prompts that have as many tokens."""
    if calibrate_on is None:
        prompts = [
            replace(x.prompt, tokens=x.corrupted[: len(x.prompt.tokens)], named=x.marks.named)
            for x in pairs
        ]
    else:
        prompts = tokenised(tokenizer, calibrate_on)

    sources = []
    for pair in pairs:
        length = len(pair.prompt.tokens)
        sources.append(tuple(prompt for prompt in prompts if len(prompt.tokens) == length))
        if not sources[-1]:
            raise InputError(
                f"Pair {pair.prompt.label} has {length} tokens, and no prompt of calibrate_on "
                "has: a mean for each position needs prompts of the same length."
            )
    return sources
