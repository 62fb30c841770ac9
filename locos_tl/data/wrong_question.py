"""A control for shortcuts: each trial's context, with another trial's question."""

import random
from collections.abc import Sequence
from dataclasses import replace

from locos_tl.data.haystack import gives_away
from locos_tl.data.prompts import question_span
from locos_tl.data.trial import Trial, own_seed


def with_wrong_questions(trials: Sequence[Trial], seed: int) -> list[Trial] | None:
    """Each keeps its own answer. None unless every trial has a question, and another to take.

    All that follows the question goes with it, as the start of an answer may ask it again.
    """
    spans = [question_span(trial) for trial in trials]
    asked = [(trial, span[0]) for trial, span in zip(trials, spans, strict=True) if span]
    if len(asked) < len(trials):
        return None
    ordered = sorted(asked, key=lambda pair: pair[0].prompt)
    swapped = []
    for trial, start in asked:
        first = random.Random(own_seed(trial, seed)).randrange(len(ordered))
        others = (ordered[(first + step) % len(ordered)] for step in range(len(ordered)))
        endings = (x.prompt[at:] for x, at in others if _asks_otherwise(trial, start, x, at))
        if (ending := next(endings, None)) is None:
            return None
        prompt = trial.prompt[:start] + ending
        swapped.append(replace(trial, prompt=prompt, needle=trial.spans or None, context=None))
    return swapped


def _asks_otherwise(trial: Trial, start: int, other: Trial, other_start: int) -> bool:
    """Whether the other's question is about something else, and does not hint at our answer."""
    ending = other.prompt[other_start:]
    needles = {trial.prompt[slice(*span)] for span in trial.spans}
    if "question_type" in trial.meta:  # NoLiMa, whose answers are names that were drawn
        has_our_answer = trial.meta.get("pool") == other.meta.get("pool")
    else:
        has_our_answer = bool(set(trial.answers) & set(other.answers))
    has_our_needle = any(other.prompt[slice(*span)] in needles for span in other.spans)
    is_ours = ending == trial.prompt[start:] or has_our_answer or has_our_needle
    return not is_ours and not gives_away(ending, trial.answers)
