"""Answer trials under many ablations, computing what they have in common once.

A condition is a set of heads for each trial. Below its first edited layer it computes the same as
another condition, so it starts there. Replies of all conditions are then decoded together.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any, NamedTuple

import pandas as pd
import torch

from locos_tl.data.groups import group_names
from locos_tl.data.prompts import TrialPrompt
from locos_tl.data.trial import Trial
from locos_tl.heads import Head
from locos_tl.io.files import digest
from locos_tl.model.intervening.head_edits import HeadSet, Intervention
from locos_tl.model.running.cached_batch import Batching, CachedBatch
from locos_tl.model.running.decode import finish
from locos_tl.model.running.prefill import prefill
from locos_tl.model.text.reply import Limits, Reply
from locos_tl.model.text.tokenizer import Tokenizer
from locos_tl.runs.runner import Cell, Done, Runner

Conditions = dict[tuple[str, int], Sequence[HeadSet]]  # (method, k) → the heads of each trial
_Edits = tuple[tuple[int, ...], ...]  # for each layer, the heads that are ablated in it

_MAX_ROWS = 256  # that are decoded together
_STRAGGLERS = 4  # once only one row in so many is unfinished, they wait for the next rows


class Swept(NamedTuple):
    prompts: Sequence[TrialPrompt]
    conditions: Conditions
    done: Done


@dataclass
class _Row:
    """One trial under one set of edits, which may serve several conditions."""

    index: int
    edits: _Edits
    cells: list[Cell]
    prompt: TrialPrompt
    reply: Reply
    cached: CachedBatch | None = None
    logprob: float = 0.0

    @property
    def heads(self) -> list[tuple[int, int]]:
        return [(layer, head) for layer, heads in enumerate(self.edits) for head in heads]


@dataclass(frozen=True)
class Sweep:
    tokenizer: Tokenizer
    limits: Limits
    intervention: Intervention
    runner: Runner
    at_answer: bool = False  # edit only from the prompt's last token on

    def run(self, name: str, prompts: Sequence[TrialPrompt], conditions: Conditions) -> Swept:
        heads = {f"{method}/{k}": chosen for (method, k), chosen in conditions.items()}

        def answer(cells: list[Cell], batching: Batching) -> Iterator[dict[Cell, Any]]:
            rows: dict[tuple[int, _Edits], _Row] = {}
            for index, condition in cells:
                edits = self._by_layer(heads[condition][index])
                if (index, edits) not in rows:
                    reply = prompts[index].reply(self.tokenizer, self.limits)
                    rows[index, edits] = _Row(index, edits, [], prompts[index], reply)
                rows[index, edits].cells.append((index, condition))
            read = self._read_unedited if self.at_answer else self._prefilled
            for finished in self._decoded(read(list(rows.values()), batching), batching):
                yield {cell: _result(row) for row in finished for cell in row.cells}

        def inputs(cell: Cell) -> list[Any]:
            edits = self._by_layer(heads[cell[1]][cell[0]])
            return [self.limits, self.intervention, self.at_answer, edits]

        done = self.runner.map_cells(
            name, self.tokenizer.view, prompts, list(heads), answer, inputs=inputs
        )
        return Swept(prompts, conditions, done)

    def _by_layer(self, heads: HeadSet) -> _Edits:
        layers: list[list[int]] = [[] for _ in range(self.tokenizer.view.n_layers)]
        for layer, head in sorted(heads):
            layers[layer].append(head)
        return tuple(map(tuple, layers))

    # Reading the prompts

    def _read_unedited(self, rows: list[_Row], batching: Batching) -> Iterator[_Row]:
        prompts = {row.index: row.prompt.tokens[:-1] for row in rows}
        cached_rows = dict(
            zip(
                prompts, prefill(self.tokenizer.view, batching, list(prompts.values())), strict=True
            )
        )
        for row in rows:
            row.cached = replace(
                cached_rows[row.index].row(0), intervention=self.intervention, ablated=[row.heads]
            )
            yield row

    def _prefilled(self, rows: list[_Row], batching: Batching) -> Iterator[_Row]:
        """Every row, once it has read all of its prompt but the last token."""
        can_skip = batching.share and self.tokenizer.view.wiring.shortcuts.skip_layers
        indices = {row.index for row in rows}
        by_edits: dict[_Edits, list[_Row]] = {}
        for row in rows:
            by_edits.setdefault(row.edits, []).append(row)
        # Edits that every trial has. In sorted order, each has the most layers in common with
        # the one before it, and no edits at all come first.
        common = sorted(edits for edits, some in by_edits.items() if len(some) == len(indices))
        starts = [0] + [_first_difference(a, b) if can_skip else 0 for a, b in pairwise(common)]
        has_unedited = bool(common) and not any(common[0])
        drawn = [row for row in rows if len(by_edits[row.edits]) < len(indices)]
        batches = list(self._by_first_edit(drawn, can_skip and has_unedited, batching))

        donors: dict[int, CachedBatch] = {}
        for place, edits in enumerate(common):
            later_starts = set(starts[place + 1 :])
            if place == 0:
                later_starts |= {start for start, _ in batches}
            donors = self._read(by_edits[edits], batching, starts[place], donors, later_starts)
            yield from by_edits[edits]
            while batches:  # while the donors are still the unedited rows
                start, batch = batches.pop()
                self._read(batch, batching, start, donors, set())
                yield from batch
        for start, batch in batches:
            self._read(batch, batching, start, donors, set())
            yield from batch

    def _by_first_edit(
        self, rows: list[_Row], can_skip: bool, batching: Batching
    ) -> Iterator[tuple[int, list[_Row]]]:
        """Rows with edits of their own, in batches that start at about the same layer."""

        def first_edit(row: _Row) -> int:
            return row.heads[0][0] if row.heads and can_skip else 0

        longest = max((len(row.prompt.tokens) for row in rows), default=1)
        size = batching.batch_size or max(1, self.tokenizer.view.batch_tokens // longest)
        ordered = sorted(rows, key=first_edit)
        for first in range(0, len(ordered), size):
            yield first_edit(ordered[first]), ordered[first : first + size]

    def _read(
        self,
        rows: list[_Row],
        batching: Batching,
        start: int,
        donors: dict[int, CachedBatch],
        keep_residuals: set[int],
    ) -> dict[int, CachedBatch]:
        """From layer `start` on, below which each row is its trial's donor."""
        cached_rows = prefill(
            self.tokenizer.view,
            batching,
            [row.prompt.tokens[:-1] for row in rows],
            intervention=self.intervention,
            ablated=[row.heads for row in rows],
            below=(start, [donors[row.index] for row in rows]) if start else None,
            keep_residuals=keep_residuals,
        )
        for row, cached in zip(rows, cached_rows, strict=True):
            row.cached = cached.row(0, keep_residuals=False)
        return {row.index: cached for row, cached in zip(rows, cached_rows, strict=True)}

    # Decoding the replies

    def _decoded(self, rows: Iterator[_Row], batching: Batching) -> Iterator[list[_Row]]:
        """Rows with finished replies. As many decode together as the KV cache budget holds."""
        view = self.tokenizer.view
        waiting: list[_Row] = []
        unfinished: list[_Row] = []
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

    def _force(self, rows: list[_Row]) -> None:
        """A forced pass gives the answer's log-probability, and the start of the greedy reply."""
        fed = [[row.prompt.tokens[-1], *row.prompt.forced] for row in rows]
        if self.tokenizer.view.reads_whole:  # a look past the answer is then a pass of its own
            fed = [tokens[:-1] for tokens in fed]
        width = max(map(len, fed))
        batch = CachedBatch.stack([_cached(row) for row in rows], room=width)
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

    def _advance(self, rows: list[_Row], leave: int) -> list[_Row]:
        """Decode until at most `leave` rows are unfinished, and return the others."""
        cached_rows = [_cached(row) for row in rows]
        for row in rows:
            row.cached = None
        left = finish(cached_rows, [row.reply for row in rows], leave)
        for number, cached in left.items():
            rows[number].cached = cached
        return [row for row in rows if row.reply.done]


def _cached(row: _Row) -> CachedBatch:
    assert row.cached is not None
    return row.cached


def _first_difference(a: _Edits, b: _Edits) -> int:
    return next(layer for layer, (x, y) in enumerate(zip(a, b, strict=True)) if x != y)


def _result(row: _Row) -> dict[str, Any]:
    verdict = row.prompt.judge.verdict(row.reply)
    return {
        "generation": row.reply.text.strip(),
        "score": row.prompt.judge.rouge_l(row.reply.text),
        "accuracy": float(verdict == "correct"),
        "logprob": row.logprob,
        "verdict": verdict,
    }


def as_table(
    trials: Sequence[Trial], parts: Sequence[Swept], held_out: Sequence[bool]
) -> tuple[pd.DataFrame, list[str]]:
    """A row for each method, k and trial, and notes. The parts ask the same trials.

    A trial that memory could not hold in one part leaves them all, to keep them paired.
    """
    kept = kept_trials(parts)
    groups = group_names(trials)
    rows = []
    for part, (prompts, conditions, done) in enumerate(parts):
        for (method, k), heads in conditions.items():
            for index in kept:
                result = done.results[index][f"{method}/{k}"]
                row = {"method": method, "k": k, "id": prompts[index].label}
                row["answer"] = prompts[index].answers[0]
                row |= {key: result[key] for key in ("generation", "score", "accuracy", "logprob")}
                row["heads"] = " ".join(str(Head(*head)) for head in heads[index])
                row["verdict"] = result["verdict"]
                row["group"] = groups[index]
                row["held_out"] = held_out[index]
                row["run"] = digest(repr([part, sorted(map(tuple, heads[index]))]))
                rows.append(row)
    notes = list(dict.fromkeys(note for part in parts for note in part.done.notes))
    return pd.DataFrame(rows), notes


def kept_trials(parts: Sequence[Swept]) -> list[int]:
    return sorted(set.intersection(*(set(part.done.results) for part in parts)))
