"""`cache_curve`: what a smaller KV cache costs in accuracy."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import pandas as pd
import torch

from locos_tl.curves.curve import Curve
from locos_tl.curves.design import Axis, Design
from locos_tl.data.groups import group_names
from locos_tl.data.prompts import TrialPrompt, question_span, tokenise
from locos_tl.data.trial import Trial
from locos_tl.data.trials import data_name, some_trials
from locos_tl.defaults import MAX_NEW_TOKENS, RECENT, SINK, THINKING_BUDGET
from locos_tl.errors import InputError, checked_seed, one_of
from locos_tl.io.files import digest
from locos_tl.model.running.cached_batch import Batching
from locos_tl.model.running.decode import decode
from locos_tl.model.small_cache.batch import SmallBatch
from locos_tl.model.small_cache.row import FEWEST_SPARE, Row
from locos_tl.model.small_cache.rules import MostRecent, Rule, SnapKV
from locos_tl.model.small_cache.targets import BridgedTarget
from locos_tl.model.text.reply import Limits
from locos_tl.model.text.tokenizer import Tokenizer
from locos_tl.model.view.protocol import Model
from locos_tl.model.view.undo import borrows_model
from locos_tl.rankings.head_scores import HeadScores
from locos_tl.retrieval.causal.rankings import named
from locos_tl.retrieval.uses.compression import unused_scores
from locos_tl.runs.runner import Cell, Runner

KEEP = (0.1, 0.25, 0.5, 1.0)
_CONTROLS = {"snapkv": SnapKV, "recent": MostRecent}
_WHOLE = Rule(keep=1)

_DESIGN = Design(
    "Accuracy against the KV cache kept",
    Axis("keep", "cache kept", untouched=1, drawn_as="kept"),
    metrics=("accuracy", "score", "logprob"),
    printed=("accuracy",),
    rival="none",
    means=("kept", "nbytes"),
)


class _Condition(NamedTuple):
    rule: Rule
    is_later: bool  # whether the question comes after the cache was made


@borrows_model
def cache_curve(
    model: Model,
    trials: Iterable[Trial],
    rankings: HeadScores | Mapping[str, HeadScores] | None = None,
    *,
    keep: Sequence[float] = KEEP,
    controls: Sequence[str] = tuple(_CONTROLS),
    later: bool = False,
    sink: int = SINK,
    recent: int = RECENT,
    max_new_tokens: int = MAX_NEW_TOKENS,
    thinking_budget: int = THINKING_BUDGET,
    seed: int = 0,
    batch_size: int | None = None,
    chunk_size: int | None = None,
    progress: bool = True,
) -> Curve:
    """Answer each trial with the cache of `compress` at several sizes, and with rival rules.

    Args:
        rankings: Not needed, as in `compress`.
        keep: Shares of the whole cache.
        controls: "snapkv" keeps the tokens that got the most attention, and "recent" the last ones.
        later: Add a line for each rule in which the cache is made before the question's line is
            read, as with `compress(reread=False)`.
        batch_size: Conditions of one trial at a time. A prompt is always read in one piece.

    The frame's `nbytes` is the mean size of a prompt's cache, and `kept` its share of the whole.
    `logprob` is that of the answer, read in one piece from that cache.
    """
    runner = Runner(batch_size, chunk_size, progress)
    limits = Limits(max_new_tokens, thinking_budget)
    seed = checked_seed(seed)
    points = _points(checked_shares(keep, sink, recent), controls, later, sink, recent)
    trials = some_trials(trials)
    target = BridgedTarget(model)
    notes = unused_scores(target, {} if rankings is None else named(rankings))
    tokenizer = Tokenizer(target.view)
    prompts = tokenise(tokenizer, trials)
    starts = [_question_start(prompt) if later else 0 for prompt in prompts]
    conditions = {f"{name}/{share:g}": condition for (name, share), condition in points.items()}

    def answer(cells: list[Cell], batching: Batching) -> Iterator[dict[Cell, Any]]:
        for index in dict.fromkeys(index for index, _ in cells):
            wanted = {cell: conditions[cell[1]] for cell in cells if cell[0] == index}
            asking = _Asking(tokenizer, prompts[index], limits, batching)
            results = asking.results(list(dict.fromkeys(wanted.values())), starts[index])
            yield {cell: results[condition] for cell, condition in wanted.items()}

    def inputs(cell: Cell) -> list[Any]:
        index, name = cell
        row = Row(conditions[name].rule, target.view.small_cache.shapes)
        spare = row.spare(starts[index] or len(prompts[index].tokens))
        drops_early = [spare] if spare < FEWEST_SPARE else []
        return [limits, repr(conditions[name]), starts[index], *drops_early]

    with target.using(target.cache_for(_WHOLE, rereads=False)):
        results, lost = runner.map_cells(
            "cache", target.view, prompts, list(conditions), answer, inputs=inputs
        )
    groups = group_names(trials)
    rows = []
    for (name, share), key in zip(points, conditions, strict=True):
        for index, result in results.items():
            row = {"method": name, "keep": share, "id": prompts[index].label}
            row["answer"] = prompts[index].answers[0]
            row |= result[key] | {"group": groups[index], "held_out": True}
            rows.append(row | {"run": digest(repr(conditions[key]))})
    floor = f"Every KV group keeps at least the first {sink} and the last {recent} tokens."
    meta = {
        **target.describe(),
        "data": data_name(trials),
        "sink": sink,
        "recent": recent,
        "seed": seed,
        "reference": "compress",
        "controls": [name for name, _ in points if not name.startswith("compress")],
        "metric": "accuracy",
        "notes": [floor, *notes, *lost],
    }
    return Curve(pd.DataFrame(rows), meta, _DESIGN)


def checked_shares(keep: Sequence[float], sink: int, recent: int) -> list[float]:
    listed = list(keep) if isinstance(keep, Iterable) else [keep]
    if not listed:
        raise InputError("keep is empty: give some shares of the cache, such as [0.25, 1].")
    return sorted({float(Rule(share, sink, recent).keep) for share in listed})


def _points(
    shares: list[float], controls: Sequence[str], later: bool, sink: int, recent: int
) -> dict[tuple[str, float], _Condition]:
    """By line and share. With the whole cache, all lines are one condition."""
    rules: dict[str, type[Rule]] = {"compress": Rule}
    for name in [controls] if isinstance(controls, str) else controls:
        one_of("control", name, _CONTROLS)
        rules[name] = _CONTROLS[name]
    points = {}
    for is_later in (False, True) if later else (False,):
        for name, rule in rules.items():
            for share in shares:
                own = _Condition(rule(share, sink, recent), is_later)
                line = f"{name}, later" if is_later else name
                points[line, share] = _Condition(_WHOLE, False) if share == 1 else own
    return points


def _question_start(prompt: TrialPrompt) -> int:
    """The first token of the question's line; or of the question, if a needle is in that line."""
    question = question_span(prompt.trial)
    if question is not None:
        line = prompt.text.rfind("\n", 0, question[0]) + 1
        has_needle = any(end > line for _, end in prompt.trial.spans)
        start = question[0] if has_needle or not line else line
        if first := prompt.tokens_in((start, question[1])).start:
            return first
    raise InputError(
        f"Trial {prompt.label} has no question after its context, to be asked later: give its "
        "text as meta['question'], or leave out later=True."
    )


class _Asking(NamedTuple):
    """One prompt. It is read once, exactly, and each rule then drops from a copy of that cache."""

    tokenizer: Tokenizer
    prompt: TrialPrompt
    limits: Limits
    batching: Batching

    def results(self, conditions: list[_Condition], start: int) -> dict[_Condition, dict[str, Any]]:
        """`start` is where the question is, if any condition asks it later."""
        context = self.prompt.tokens[:start]
        rest = self.prompt.tokens[start:]
        whole = SmallBatch(self.tokenizer.view, _WHOLE)
        if context:
            whole.feed(context, [start - 1])
        before_the_question = whole.copied()
        exact = whole.feed(rest, [len(rest) - 1])[:, 0]
        results: dict[_Condition, dict[str, Any]] = {}
        for is_later in (False, True):
            own = [condition for condition in conditions if condition.is_later == is_later]
            size = self.batching.batch_size or max(1, len(own))
            for first in range(0, len(own), size):
                some = own[first : first + size]
                batch = (before_the_question if is_later else whole).under([x.rule for x in some])
                logits = exact.expand(len(some), -1)
                if is_later:
                    logits = batch.feed(rest, [len(rest) - 1])[:, 0]
                results |= zip(
                    some, self._answers(batch, logits, whole.rows[0].nbytes), strict=True
                )
        return results

    def _answers(self, batch: SmallBatch, logits: torch.Tensor, whole: int) -> list[dict[str, Any]]:
        """Of rows that have read the prompt, from their logits after it."""
        sizes = [row.nbytes for row in batch.rows]
        logprobs = self._logprobs(batch, logits)
        replies = [self.prompt.reply(self.tokenizer, self.limits) for _ in sizes]
        for reply, token in zip(replies, logits.argmax(-1).tolist(), strict=True):
            reply.add(token)
        going = batch.drop_rows([row for row, reply in enumerate(replies) if reply.done])
        decode(batch, [replies[row] for row in going])
        answers = []
        for reply, logprob, nbytes in zip(replies, logprobs, sizes, strict=True):
            verdict = self.prompt.judge.verdict(reply)
            answers.append(
                {
                    "generation": reply.text.strip(),
                    "score": self.prompt.judge.rouge_l(reply.text),
                    "accuracy": float(verdict == "correct"),
                    "logprob": logprob,
                    "verdict": verdict,
                    "kept": nbytes / whole,
                    "nbytes": nbytes,
                }
            )
        return answers

    def _logprobs(self, batch: SmallBatch, first: torch.Tensor) -> list[float]:
        forced = self.prompt.forced
        logits = first[:, None]
        if len(forced) > 1:
            others = batch.copied().feed(forced[:-1], list(range(len(forced) - 1)))
            logits = torch.cat([logits, others], dim=1)
        chosen = logits.log_softmax(-1)[:, range(len(forced)), forced]
        return chosen[:, self.prompt.answer_start :].sum(-1).tolist()
