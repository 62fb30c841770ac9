"""From each trial's result to each method's `HeadScores`."""

from collections.abc import Mapping, Sequence
from typing import Any, TypedDict

import torch

from locos_tl.data.groups import group_names, ties
from locos_tl.data.judge import unanswered
from locos_tl.data.prompts import TrialPrompt
from locos_tl.data.trial import Trial
from locos_tl.errors import InputError, ModelError, counted, excerpt, warn
from locos_tl.model.text.prompt import Prompt
from locos_tl.rankings.head_scores import from_sample
from locos_tl.rankings.sample import Sample, TrialRecord
from locos_tl.retrieval.scoring.by_method import Scores

_FEW = 10
_ANSWERED = ("correct", "forced")


class TrialResult(TypedDict):
    """What the journal keeps of one scored trial."""

    generation: str
    verdict: str
    steps: int
    scores: dict[str, Any]  # from method to a layer × head grid and its weighting


_LOST = TrialResult(generation="", verdict="out of memory", steps=0, scores={})


def unscored_records(trials: Sequence[Trial], prompts: Sequence[Prompt]) -> list[TrialRecord]:
    """A record of each trial as it would be if memory had not held it."""
    return [
        TrialRecord(
            id=prompt.label,
            answer=trial.answers[0],
            generation="",
            verdict="out of memory",
            steps=0,
            prompt_tokens=len(prompt.tokens),
            ties=ties(trial),
            group=group,
        )
        for trial, prompt, group in zip(trials, prompts, group_names(trials), strict=True)
    ]


def gather(
    methods: Sequence[str],
    trials: Sequence[Trial],
    prompts: Sequence[TrialPrompt],
    results: Mapping[int, TrialResult],
    meta: dict[str, Any],
) -> Scores:
    every = [results.get(index, _LOST) for index in range(len(trials))]
    records = unscored_records(trials, prompts)
    for record, result in zip(records, every, strict=True):
        record["generation"] = result["generation"]
        record["verdict"] = result["verdict"]
    _require_enough_correct(records)
    meta["notes"] += unanswered([record["verdict"] for record in records])
    samples = {method: _sample(method, records, every) for method in methods}
    meta["notes"] += _out_of_memory_notes(methods, every)
    by_method = {name: from_sample(x, name, meta) for name, x in samples.items() if x is not None}
    if not by_method:
        raise ModelError(meta["notes"][-1])
    return Scores(by_method)


def _sample(method: str, records: list[TrialRecord], results: list[TrialResult]) -> Sample | None:
    own_records = []
    grids = []
    for record, result in zip(records, results, strict=True):
        record = record.copy()
        if method in result["scores"]:
            grid, weighting = result["scores"][method]
            grids.append(torch.as_tensor(grid))
            record["steps"] = result["steps"]
        elif result["verdict"] in _ANSWERED:
            record["verdict"] = "out of memory"
        own_records.append(record)
    return Sample(torch.stack(grids), own_records, weighting) if grids else None


def _out_of_memory_notes(methods: Sequence[str], results: list[TrialResult]) -> list[str]:
    answered = [result for result in results if result["verdict"] in _ANSWERED]
    notes = []
    for method in methods:
        if lost := sum(method not in result["scores"] for result in answered):
            notes.append(
                f"{method} ran out of memory on {lost} of {counted(len(answered), 'trial')}, and "
                "has no score for those; the other methods keep theirs. Leave it out of methods "
                "(--methods), or use bfloat16 (--dtype) or a device_map (--device-map)."
            )
            warn(notes[-1])
    return notes


def _require_enough_correct(records: Sequence[TrialRecord]) -> None:
    verdicts = [record["verdict"] for record in records]
    correct = sum(verdict in _ANSWERED for verdict in verdicts)
    causes = "".join(f" {sentence}" for sentence in unanswered(verdicts))
    if not correct:
        examples = "; ".join(
            f"trial {r['id']} gave {excerpt(r['generation'], 40)} for {excerpt(r['answer'], 40)}"
            for r in records[:3]
        )
        raise InputError(
            f"No trial of {len(records)} was answered correctly: {examples}.{causes} Try the chat "
            "template (as_chat, --chat), an answer prefix at the end of the prompt, or teacher "
            "forcing (teacher_force=True, --teacher-force)."
        )
    if correct < len(records) and correct < max(_FEW, len(records) / 4):
        warn(
            f"Only {correct} of {len(records)} trials were answered correctly, and the scores rest "
            f"on those.{causes} See .trials for the generations; add trials or use teacher forcing."
        )
