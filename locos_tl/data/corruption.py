"""Altered trials: a corrupted needle or question for patching, or a wrong question as a control."""

import random
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import islice
from typing import Any

from locos_tl.data.facts import catalogue
from locos_tl.data.haystack import filler_sentences, gives_away
from locos_tl.data.matching import find_answer
from locos_tl.data.pair import Pair, measured_at, paired
from locos_tl.data.prompts import TrialPrompt, question_span, tokenise
from locos_tl.data.trial import Trial, meta_of, own_seed
from locos_tl.data.trials import require_needles, some_trials
from locos_tl.errors import InputError, one_of
from locos_tl.model.text.tokenizer import Tokenizer

KINDS = ("fact", "filler")
Corruption = str | Sequence[Trial]


def pairs(
    tokenizer: Tokenizer, trials: Sequence[Trial], corruption: Corruption, seed: int
) -> list[Pair]:
    """Each trial with a corrupted needle. It follows from the trial's text and the seed alone."""
    require_needles(trials)
    prompts = tokenise(tokenizer, trials)
    if not isinstance(corruption, str):
        return _given(prompts, tokenise(tokenizer, some_trials(corruption, "corruption")))
    one_of("corruption", corruption, KINDS)
    result = []
    for trial, prompt in zip(trials, prompts, strict=True):
        rng = random.Random(own_seed(trial, seed))
        others = _other_facts(trial, rng) if corruption == "fact" else iter(())
        other = next((p for p in _tokenised(tokenizer, others) if _aligned(prompt, p)), None)
        if other is None:
            result.append(_pair(prompt, _filled(tokenizer, prompt, rng), "filler"))
        else:
            result.append(_pair(prompt, other, "fact"))
    return result


def _tokenised(tokenizer: Tokenizer, trials: Iterator[Trial]) -> Iterator[TrialPrompt]:
    for trial in trials:
        try:
            yield from tokenise(tokenizer, [trial])
        except InputError:  # too long for the context, so not of the same length either
            continue


def _given(prompts: list[TrialPrompt], others: list[TrialPrompt]) -> list[Pair]:
    if len(others) != len(prompts):
        raise InputError(
            f"Got {len(others)} corrupted trials for {len(prompts)}: give one for each."
        )
    for prompt, other in zip(prompts, others, strict=True):
        if not _aligned(prompt, other):
            raise InputError(
                f"Trial {prompt.label} has {len(prompt.tokens)} tokens and its corruption "
                f"{len(other.tokens)}: they must be as many, and differ in the needle and only "
                "there."
            )
    return [_pair(*both, "given") for both in zip(prompts, others, strict=True)]


def _aligned(prompt: TrialPrompt, other: TrialPrompt) -> bool:
    if len(prompt.tokens) != len(other.tokens):
        return False
    changed = {i for i, token in enumerate(prompt.tokens) if token != other.tokens[i]}
    return bool(changed) and changed <= set(prompt.needle)


def _pair(prompt: TrialPrompt, other: TrialPrompt, kind: str) -> Pair:
    pair = paired(prompt, other.tokens, *measured_at(prompt, other), kind)
    return around_the_needle(pair, prompt.needle)


def around_the_needle(pair: Pair, needle: list[int]) -> Pair:
    """The pair with names for its needle, for what comes after that, and for its answer."""
    named = {
        "needle": needle,
        "after": list(range(needle[-1] + 1, pair.steps[0])),
        "answer": list(range(pair.steps[0], len(pair.clean))),
    }
    if pair.kind == "question":
        named["question"] = list(range(pair.changed[0], pair.changed[-1] + 1))
    return replace(pair, named=named)


def _other_facts(trial: Trial, rng: random.Random) -> Iterator[Trial]:
    """A built-in trial with another fact, code or person in its needle. Its own phrasing first."""
    meta = meta_of(trial)
    task = meta.get("task")
    cue = meta.get("fact")
    name = meta.get("name")
    known = catalogue()
    start, end = trial.spans[0]
    needle = trial.prompt[start:end]
    if not (isinstance(cue, str) and isinstance(name, str) and cue in needle and name in needle):
        return
    options: list[tuple[str, str | list[str]]] = []
    if task == "association":
        options = [(needle.replace(name, other), other) for other in known["names"]]
    elif task == "literal":
        codes = [*known["literal"]["words"], *map(str, rng.sample(range(1000, 10000), 20))]
        options = [(code.join(needle.rsplit(cue, 1)), code) for code in codes]
    elif task == "inference" and (entry := known["relations"].get(meta.get("relation"))):
        options = [
            (phrasing.format(name=name, cue=other), answer)
            for phrasing in entry["needles"]
            for other, answer in entry["facts"].items()
        ]
    rng.shuffle(options)
    before, _, after = needle.partition(cue)
    options.sort(key=lambda x: not (x[0].startswith(before) and x[0].endswith(after)))
    for text, answer in options:
        answers = [answer] if isinstance(answer, str) else answer
        if set(answers).isdisjoint(trial.answers) and not any(x in trial.prompt for x in answers):
            prompt = trial.prompt[:start] + text + trial.prompt[end:]
            yield Trial(prompt, (start, start + len(text)), answer, meta=trial.meta)


def _filled(tokenizer: Tokenizer, prompt: TrialPrompt, rng: random.Random) -> TrialPrompt:
    """The needle's tokens overwritten with prose that does not hold the answer."""
    words: list[int] = []
    for sentence in islice(filler_sentences(None, rng.randrange(2**32)), 100 + len(prompt.needle)):
        if find_answer(prompt.answers, sentence) is None:
            words += tokenizer.plain(" " + sentence.strip()).tokens
        if len(words) >= len(prompt.needle):
            break
    tokens = list(prompt.tokens)
    for position, word in zip(prompt.needle, words, strict=False):
        tokens[position] = word
    if len(words) < len(prompt.needle) or tokens == list(prompt.tokens):
        raise InputError(
            f"Trial {prompt.label}: filler cannot replace its needle. Pass corrupted trials of "
            "your own."
        )
    return replace(prompt, tokens=tokens)


def with_wrong_questions(trials: Sequence[Trial], seed: int) -> list[Trial] | None:
    """The trials, each with another trial's question and its own answer. None unless every trial
    has a question, and another to take.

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


def with_other_questions(
    tokenizer: Tokenizer, trials: Sequence[Trial], among: Sequence[Trial], seed: int
) -> list[Pair]:
    """Each trial beside the same text with another question of equally many tokens. The trials
    `among` which it is looked for may be more.
    """
    require_needles(trials)
    among = sorted(among, key=lambda trial: trial.prompt)
    pairs = []
    for trial, prompt in zip(trials, tokenise(tokenizer, trials), strict=True):
        for asked, has_its_answer in _other_questions(trial, among, seed):
            other = next(_tokenised(tokenizer, iter([asked])), prompt)
            if len(other.tokens) == len(prompt.tokens) and other.tokens != prompt.tokens:
                measured = measured_at(prompt, other if has_its_answer else None)
                pair = paired(prompt, other.tokens, *measured, "question")
                pairs.append(around_the_needle(pair, prompt.needle))
                break
        else:
            raise InputError(
                f"Trial {prompt.label}: there is no other question with as many tokens as its own. "
                "Leave it out, or write one yourself: Task(clean, corrupted, answer, rival)."
            )
    return pairs


def _other_questions(
    trial: Trial, trials: Sequence[Trial], seed: int
) -> Iterator[tuple[Trial, bool]]:
    """The trial with other questions, each with whether the text holds that question's answer.

    The best come first: another trial's question on the same text; for a built-in trial, the same
    question about someone else, at best in the text; and last, a question on another text.
    """
    span = question_span(trial)
    start = span[0] if span else max(end for _, end in trial.spans)
    text, ending = trial.prompt[:start], trial.prompt[start:]
    first = random.Random(own_seed(trial, seed)).randrange(len(trials))
    others = [*trials[first:], *trials[:first]]

    def asked(ending: str, answer: Any = trial.answer) -> Trial:
        return replace(trial, prompt=text + ending, needle=trial.spans, answer=answer, context=None)

    for other in others:
        shared = max([start, *(end for _, end in other.spans)])  # the text holds both needles
        is_same_text = other.prompt[:shared] == trial.prompt[:shared]
        if is_same_text and set(trial.answers).isdisjoint(other.answers):
            yield asked(other.prompt[start:], other.answer), True
    name = meta_of(trial).get("name")
    if isinstance(name, str) and name in ending:
        for person in sorted(catalogue()["names"], key=lambda person: person not in text):
            yield asked(ending.replace(name, person)), False
    for other in others if span else []:
        other_span = question_span(other)
        if other_span and _asks_otherwise(trial, start, other, other_span[0]):
            yield asked(other.prompt[other_span[0] :]), False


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
