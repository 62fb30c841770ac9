"""The built-in tasks: what each trial states, asks and expects, before any haystack."""

import json
import random
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache, partial
from importlib.resources import files
from itertools import count, zip_longest
from typing import Any, NamedTuple, TypeVar

from locos_tl.data.haystack import gives_away

TASKS = ("inference", "association", "literal")
MAX_DISTRACTORS = 4

T = TypeVar("T")


@dataclass(frozen=True)
class Fact:
    relation: str
    domain: str  # a fact about one place can answer a question about another
    cue: str
    answers: tuple[str, ...]


@dataclass(frozen=True)
class Question:
    """A needle, statements about other people, and what is asked."""

    needle: str
    distractors: list[str]
    question: str
    answer_prefix: str
    answers: tuple[str, ...]
    fact: Fact
    name: str
    groups: list[str]  # every fact and name in the prompt


class TrialKind(NamedTuple):
    """Two pools of facts with no answer in common, and how a fact is stated and asked for."""

    name: str
    pools: Callable[[random.Random], list[list[Fact]]]
    state: Callable[[Fact, str, random.Random], str]  # of a person
    ask: Callable[[Fact, str, random.Random], tuple[str, str]]  # a question, and an answer's start


@cache
def catalogue() -> dict[str, Any]:
    return json.loads(files(__package__).joinpath("facts.json").read_text(encoding="utf-8"))


def built_in(name: str) -> TrialKind:
    pools = _literal_pools if name == "literal" else _fact_pools
    return TrialKind(name, pools, _state, partial(_ask, name))


def questions(task: TrialKind, distractors: int, rival: bool, seed: int) -> Iterator[Question]:
    """Questions without end, drawn in turn from two pools that share no name, fact or answer."""
    rng = random.Random(f"{task.name} {seed}")
    names = _halves(catalogue()["names"], rng)
    pools = task.pools(rng)
    for index in count():
        side = index % 2
        fact = pools[side][index // 2 % len(pools[side])]
        facts = [fact, *_distractors(fact, pools[side], distractors, rival, rng)]
        people = rng.sample(names[side], len(facts))
        needle, *others = (task.state(f, name, rng) for f, name in zip(facts, people, strict=True))
        question, prefix = task.ask(fact, people[0], rng)
        groups = [f"{task.name} {seed} pool {side}", *people]
        groups += [f"{f.relation}: {f.cue}" for f in facts]
        answers = (people[0],) if task.name == "association" else fact.answers
        others = [other for other in others if not gives_away(other, answers)]
        yield Question(needle, others, question, prefix, answers, fact, people[0], groups)


def _halves(items: Sequence[T], rng: random.Random) -> tuple[list[T], list[T]]:
    shuffled = rng.sample(items, len(items))
    return shuffled[::2], shuffled[1::2]


def two_pools(relations: Iterable[list[Fact]], rng: random.Random) -> list[list[Fact]]:
    """Each pool takes the relations in turn, so that a small n covers them all."""
    sides: tuple[list[list[Fact]], list[list[Fact]]] = ([], [])
    for facts in relations:
        halves = _halves(sorted({fact.answers for fact in facts}), rng)
        for side, answers in zip(sides, halves, strict=True):
            mine = [fact for fact in facts if fact.answers in answers]
            side.append(rng.sample(mine, len(mine)))
    return [[fact for turn in zip_longest(*side) for fact in turn if fact] for side in sides]


def _fact_pools(rng: random.Random) -> list[list[Fact]]:
    relations = []
    for relation, entry in catalogue()["relations"].items():
        facts = []
        for cue, answer in entry["facts"].items():
            answers = (answer,) if isinstance(answer, str) else tuple(answer)
            facts.append(Fact(relation, entry["domain"], cue, answers))
        relations.append(facts)
    return two_pools(relations, rng)


def _literal_pools(rng: random.Random) -> list[list[Fact]]:
    literal = catalogue()["literal"]
    codes = [*literal["words"], *map(str, rng.sample(range(1000, 10000), len(literal["words"])))]
    return [[Fact("code", "code", code, (code,)) for code in half] for half in _halves(codes, rng)]


def _distractors(
    fact: Fact, pool: list[Fact], n: int, rival: bool, rng: random.Random
) -> list[Fact]:
    """Facts that could not answer the question, where there are any. A rival is one that could."""
    others = [other for other in rng.sample(pool, len(pool)) if other.answers != fact.answers]
    others.sort(key=lambda other: (other.domain == fact.domain, other.relation == fact.relation))
    return [others[-1], *others[: n - 1]] if rival and others else others[:n]


def _lock(fact: Fact) -> str:
    locks = catalogue()["literal"]["locks"]
    return locks[sum(fact.cue.encode()) % len(locks)]


def _state(fact: Fact, name: str, rng: random.Random) -> str:
    if fact.relation == "code":
        return f"The secret code of {name}'s {_lock(fact)} is {fact.cue}."
    phrasing = rng.choice(catalogue()["relations"][fact.relation]["needles"])
    return phrasing.format(name=name, cue=fact.cue)


def _ask(task: str, fact: Fact, name: str, rng: random.Random) -> tuple[str, str]:
    if task == "literal":
        subject = f"secret code of {name}'s {_lock(fact)}"
        return f"What is the {subject}?", f"The {subject} is"
    relation = catalogue()["relations"][fact.relation]
    pair = relation["who"] if task == "association" else rng.choice(relation["questions"])
    question, prefix = (text.format(name=name, answer=fact.answers[0]) for text in pair)
    return question, prefix
