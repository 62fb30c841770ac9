"""`make_task`: pairs of prompts from a built-in task, from trials, or from a file."""

import json
import os
import random
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cache
from importlib.resources import files
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

import pandas as pd

from locos_tl.data.built_in import needle_of
from locos_tl.data.corruption import KINDS, pairs, with_other_questions
from locos_tl.data.facts import built_in, catalogue, questions
from locos_tl.data.pair import Metric
from locos_tl.data.pair_files import PairTable, read_pairs
from locos_tl.data.task import Task, as_task, checked_metric, task_of
from locos_tl.data.trial import Trial
from locos_tl.data.trials import MAX_TRIALS, some_trials
from locos_tl.errors import InputError, as_list, checked_seed, one_of, whole_number
from locos_tl.io.files import PathLike
from locos_tl.io.sources import ReadOptions
from locos_tl.io.text import LEAD_IN
from locos_tl.model import Model
from locos_tl.model.text.tokenizer import Tokenizer
from locos_tl.model.view.model_view import ModelView
from locos_tl.model.view.undo import borrows_model

_N_PAIRS = 32
_LIST_LENGTH = 12  # words, in the induction task
_TRIES = 50  # facts or years that are looked at for each pair that is wanted


@borrows_model
def make_task(
    model: Model,
    name_or_trials: PathLike | pd.DataFrame | PairTable | Iterable[Trial],
    *,
    n: int | None = None,
    seed: int = 0,
    corruption: str | None = None,
    metric: Metric | None = None,
    encoding: str | None = None,
) -> Task:
    """A task of `n` pairs whose prompts have equally many of this model's tokens.

    Args:
        name_or_trials: "ioi", "induction", "greater_than", "agreement", "inference" or "lookup",
            which docs/circuits.md describes; a file or a DataFrame of pairs; or trials.
        corruption: For trials. "fact", the default, and "filler" change the needle, as in
            `patch_heads`. "question" keeps the text, and asks another question of as many tokens.
        n: 32 by default. Of a file or of trials, it takes a seeded sample; by default, all.
        metric: As in `Task`. A function's parameters may name other columns of the file.
        encoding: For a text file whose encoding is told wrongly, such as "cp1250".
    """
    seed = checked_seed(seed)
    n = n if n is None else whole_number("n", n, 1, MAX_TRIALS)
    metric = checked_metric(metric)
    tokenizer = Tokenizer(ModelView(model))
    given: Any = name_or_trials
    if corruption is not None:
        one_of("corruption", corruption, [*KINDS, "question"])
        if isinstance(given, (str, os.PathLike, pd.DataFrame)):
            raise InputError("corruption is for trials: these pairs bring their own.")
    if isinstance(given, str) and not (Path(given).suffix or ":" in given or "/" in given):
        task = _built_in(tokenizer, given.lower(), n or _N_PAIRS, seed)
    elif isinstance(given, (str, os.PathLike, pd.DataFrame, PairTable)):
        if not isinstance(given, PairTable):
            given = read_pairs(given, ReadOptions(encoding), metric)
        task = given.task(tokenizer, metric)
        task = task[sample_of(len(task), n, seed)]
    else:
        trials = some_trials(given)
        chosen = trials[sample_of(len(trials), n, seed)]
        if corruption == "question":
            made = with_other_questions(tokenizer, chosen, trials, seed)
        else:
            made = pairs(tokenizer, chosen, corruption or "fact", seed)
        task = task_of(tokenizer, chosen, made)
    task.metric = metric or task.metric
    return task


def sample_of(count: int, n: int | None, seed: int) -> list[int]:
    """The indices of `n` among that many items, in order; or of all."""
    return sorted(random.Random(seed).sample(range(count), min(count, n or count)))


class _Texts(NamedTuple):
    """One pair of a built-in task."""

    clean: str
    corrupted: str
    answer: str | list[str]
    rival: str | list[str]
    positions: Mapping[str, Any]
    values: Mapping[str, Any] = {}


class _Turn(NamedTuple):
    """What a pair is written from."""

    tokenizer: Tokenizer
    pool: int  # 0 or 1. A split keeps the two apart
    words: list[str]  # those of that pool
    number: int  # among the pairs of that pool
    rng: random.Random


@cache
def _known() -> dict[str, list[str]]:
    return json.loads(files(__package__).joinpath("task_words.json").read_text(encoding="utf-8"))


def _ioi(turn: _Turn) -> _Texts:
    """One IOI pair. Two names serve twice, in swapped roles, so that a liking for either
    cancels.
    """
    known, rng = _known(), turn.rng
    couple, is_swapped = divmod(turn.number, 2)
    order = random.Random(f"{couple} {turn.words}").sample(turn.words, 2)
    indirect, subject = reversed(order) if is_swapped else order
    opening = rng.choice(known["openings"]).format(*order, place=rng.choice(known["places"]))
    ending = rng.choice(known["endings"]).format(thing=rng.choice(known["things"]))

    def first(name: str) -> slice:
        start = opening.index(f" {name} ") + 1
        return slice(start, start + len(name))

    second = _after(opening, subject)
    positions = {"IO": first(indirect), "S1": first(subject), "S2": second, "END": -1}
    clean, corrupted = (opening + name + ending for name in (subject, indirect))
    return _Texts(clean, corrupted, f" {indirect}", f" {subject}", positions)


def _induction(turn: _Turn) -> _Texts:
    """One induction pair. Both lists have the same words, so mere copying opens no gap."""
    repeated = turn.rng.sample(turn.words, min(_LIST_LENGTH, len(turn.words)))
    others = repeated[::-1]
    stop = 2 * len(repeated) // 3
    clean, corrupted = (" ".join(["Words:", *x, *repeated[:stop]]) for x in (repeated, others))

    def word(index: int) -> slice:
        return _after(" ".join(["Words:", *repeated[:index], ""]), repeated[index])

    positions = {"cue": word(stop - 1), "next": word(stop), "END": -1}
    return _Texts(clean, corrupted, f" {repeated[stop]}", f" {repeated[stop - 2]}", positions)


def _greater_than(turn: _Turn) -> _Texts:
    """One pair of Hanna et al.'s task. The corrupted year ends in 01, which nearly all follow."""

    def tokens(text: str) -> list[int]:
        return turn.tokenizer.encode_reply("the year", text).tokens

    for _ in range(_TRIES):
        century, year = turn.rng.randint(11, 17), turn.rng.randint(11, 88)
        start = tokens(f" {century}")
        clean, corrupted = tokens(f" {century}{year}"), tokens(f" {century}01")
        if len(clean) == len(corrupted) and clean[: len(start)] == start == corrupted[: len(start)]:
            break
    else:
        raise InputError("This model's tokens do not part a year's century from its last digits.")

    later = [f"{other:02}" for other in range(year + 1, 100)]
    others = [f"{other:02}" for other in range(year + 1)]
    if len(clean) > len(start) + 1:  # a digit is a token, and the year's own decade is undecided
        later = [str(digit) for digit in range(year // 10 + 1, 10)]
        others = [str(digit) for digit in range(year // 10)]
    opening = f"The {turn.rng.choice(turn.words)} lasted from the year {century}"
    prompts = [f"{opening}{digits} to the year {century}" for digits in (year, "01")]
    positions = {"year": _after(opening, str(year)), "END": -1}
    return _Texts(prompts[0], prompts[1], later, others, positions, {"year": year})


def _agreement(turn: _Turn) -> _Texts:
    """One pair of a subject and its verb. Singular and plural take turns in both nouns."""
    known, rng = _known(), turn.rng
    noun = rng.choice(turn.words)
    forms = [(f"{noun}s", " are"), (noun, " is")]
    (subject, answer), (other, rival) = forms[::-1] if turn.number % 2 else forms
    landmark = rng.choice(known["landmarks"]) + "s" * (turn.number // 2 % 2)
    ending = f" {rng.choice(known['prepositions'])} the {landmark}"
    positions = {"subject": _after("The ", subject), "END": -1}
    return _Texts(f"The {subject}{ending}", f"The {other}{ending}", answer, rival, positions)


def _lookup(turn: _Turn) -> _Texts:
    """One pair of two facts and a question on either. The first fact is asked for in every other
    pair, as small models lean on the order.
    """
    languages = catalogue()["relations"]["language"]["facts"]
    cities = turn.rng.sample(list(languages)[turn.pool :: 2], 2)
    names = turn.rng.sample(turn.words, 2)
    asked, other = (1, 0) if turn.number % 2 else (0, 1)

    text = "Read this. "
    positions: dict[str, Any] = {}
    for number, (name, city) in enumerate(zip(names, cities, strict=True)):
        whose = "" if number == asked else "other "
        positions[f"{whose}name"] = _after(text, name)
        positions[f"{whose}city"] = _after(f"{text}{name} was born in ", city)
        text += f"{name} was born in {city}. "
    text += "The native language of "
    positions |= {"asked": _after(text, names[asked]), "END": -1}
    clean, corrupted = (f"{text}{names[number]} is" for number in (asked, other))
    answer, rival = (f" {as_list(languages[cities[number]])[0]}" for number in (asked, other))
    return _Texts(clean, corrupted, answer, rival, positions)


def _after(before: str, word: str) -> slice:
    """The place of a word in a text that begins with `before` and goes on with the word."""
    return slice(len(before), len(before) + len(word))


# For each task: how a pair is written, the words that its pools hold, and their endings.
_WRITERS: dict[str, tuple[Callable[[_Turn], _Texts], str, Sequence[str]]] = {
    "ioi": (_ioi, "names", [""]),
    "induction": (_induction, "words", [""]),
    "greater_than": (_greater_than, "events", [""]),
    "agreement": (_agreement, "subjects", ["", "s"]),
    "lookup": (_lookup, "names", [""]),
}
TASKS = (*_WRITERS, "inference")


def _built_in(tokenizer: Tokenizer, name: str, count: int, seed: int) -> Task:
    one_of("task", name, TASKS)
    if name == "inference":
        return as_task(tokenizer, _inferences(tokenizer, count, seed), seed)

    write, kind, endings = _WRITERS[name]
    rng = random.Random(seed)
    pools = _two_pools(tokenizer, _known()[kind], endings, rng)
    made = [write(_Turn(tokenizer, i % 2, pools[i % 2], i // 2, rng)) for i in range(count)]
    clean, corrupted, answer, rival, named, values = zip(*made, strict=True)
    task = Task(
        clean,
        corrupted,
        answer,
        rival,
        positions={key: [own[key] for own in named] for key in named[0]},
        metric="probability" if name == "greater_than" else None,
        values={key: [own[key] for own in values] for key in values[0]},
    )
    task.name = f"the {name} task"
    for index, item in enumerate(task.items):
        task.items[index] = item._replace(ties=[*item.ties, f"{name} {seed} pool {index % 2}"])
    return task


def _two_pools(
    tokenizer: Tokenizer, words: Sequence[str], endings: Sequence[str], rng: random.Random
) -> list[list[str]]:
    """Two pools of words that all have equally many tokens, with any of the endings, so that any
    can replace another.
    """
    by_length = defaultdict(list)
    for word in words:
        lengths = {len(tokenizer.encode_reply("and", f" {word}{x}").tokens) for x in endings}
        if len(lengths) == 1:
            by_length[lengths.pop()].append(word)
    alike = max(by_length.values(), key=len, default=[])
    if len(alike) < 4:
        raise InputError(
            "Too few of our words have equally many of this model's tokens: write a Task."
        )
    rng.shuffle(alike)
    return [alike[::2], alike[1::2]]


def _inferences(tokenizer: Tokenizer, count: int, seed: int) -> list[Trial]:
    """Short trials, for each of which there is another fact of the same length."""
    wanted = [(count + 1) // 2, count // 2]  # from each of the two pools
    trials = []
    asked = questions(built_in("inference"), 1, False, seed)
    for index, question in enumerate(islice(asked, _TRIES * (count + 1))):
        needle = needle_of(question, "inference", index, seed, plain=True)
        before = LEAD_IN + "".join(f"{other} " for other in question.distractors)
        span = len(before), len(before) + len(question.needle)
        prompt = before + question.needle + needle.after
        trial = Trial(prompt, span, list(question.answers), id=needle.id, meta=needle.meta)
        if wanted[index % 2]:
            [pair] = pairs(tokenizer, [trial], "fact", seed)
            if pair.rival is not None:
                wanted[index % 2] -= 1
                trials.append(trial)
        if not any(wanted):
            return trials
    raise InputError("Too few of our facts have equally many of this model's tokens: write a Task.")
