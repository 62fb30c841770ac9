"""The facts behind generated trials, ours or a user's: what each states, asks and expects.

A user's subject-object facts become a task whose answer is implied by the needle. From "Pizza
originates from Italy", the needle is "Noor's favourite food is Pizza.", and the model must complete
"Noor's favourite food originates from". Some domains have wording of their own.
"""

import json
import os
import random
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache, partial
from importlib.resources import files
from itertools import chain, count, zip_longest
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from locos_tl.data.haystack import gives_away
from locos_tl.errors import InputError, counted, excerpt, warn
from locos_tl.io.containers import SUFFIXES
from locos_tl.io.rows import Expected, Fields, Row, as_texts, list_in, required, structured, text_of
from locos_tl.io.sources import ReadOptions, open_rows
from locos_tl.io.text import asking, assemble
from locos_tl.model.running.batch import Batching
from locos_tl.model.running.decode import finish, prefill
from locos_tl.model.text.prompt import encode_prompt
from locos_tl.model.text.reply import Limits, Reply
from locos_tl.model.text.tokenizer import Tokenizer

TRIAL_TASKS = ("inference", "association", "literal")
MAX_DISTRACTORS = 4

T = TypeVar("T")

_TEMPLATE_FIELDS = ("template", "templates", "prompt_template", "prompt_templates", "prompt")
_SLOT = re.compile(r"\{(subject)?\}", re.IGNORECASE)
_EXPECTED = Expected(
    lambda names: {"subject", "object"} <= names or "samples" in names,
    "subject, object and template",
)
_BATCH = 128
_SOMEONE = "Sam"
_SLACK = 3  # tokens that may come before the object, such as "the"
_BEFORE_THE_SLOT = re.compile(r"\b(?:an?|the) \{\}", re.IGNORECASE)

# By domain: the needle, and how the question then refers to its subject.
_FAVOURITE = ("{name}'s favourite {domain} is {cue}.", "{name}'s favourite {domain}")
_WORD = ('{name} wrote down the word "{cue}".', "the word that {name} wrote down")
_JOB = ("{name} works as {a} {cue}.", "someone with {name}'s job")
_HOME = ("{name} lives in {cue}.", "the {domain} where {name} lives")
_WORDING = {
    **dict.fromkeys(["word", "adjective", "adverb", "noun", "verb"], _WORD),
    **dict.fromkeys(["occupation", "profession", "job"], _JOB),
    **dict.fromkeys(["city", "country"], _HOME),
    "task": ("{name}'s task for today is {cue}.", "{name}'s task"),
    "object": ("{name} drew {a} {cue}.", "the thing that {name} drew"),
    "fruit": ("{name} bought some {cue}.", "the fruit that {name} bought"),
    "landmark": ("{name} visited {cue}.", "the landmark that {name} visited"),
    "product": ("{name} uses {cue}.", "the product that {name} uses"),
    "person": ("{name} admires {cue}.", "the person whom {name} admires"),
}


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
    """The facts in two pools. Each takes the relations in turn, so a small n covers them all."""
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


@dataclass(frozen=True)
class OwnFact(Fact):
    template: str  # with {} for the subject, and ending where the object comes

    def cloze(self, subject: str) -> str:
        return self.template.replace("{}", subject)


def read_facts(source: Any, encoding: str | None = None) -> list[OwnFact]:
    """Read a user's facts from a table, a relation file, or a folder of either."""
    if isinstance(source, list) and source and all(isinstance(x, OwnFact) for x in source):
        return source  # a command reads them before it loads the model
    sources = [source]
    if isinstance(source, (str, os.PathLike)) and Path(source).expanduser().is_dir():
        files = sorted(Path(source).expanduser().iterdir())
        sources = [file for file in files if file.suffix.lower() in SUFFIXES]
    opened = (open_rows(one, _EXPECTED, ReadOptions(encoding)) for one in sources)
    facts: list[OwnFact] = []
    for row in chain.from_iterable(one.rows for one in opened):
        try:
            facts += _facts_in(row)
        except InputError as error:
            raise InputError(f"{row.where}: {error}") from None
        except (LookupError, TypeError, AttributeError) as error:  # in a nested field
            raise InputError(f"{row.where} is not laid out as a relation is ({error!r}).") from None
    if not facts:
        raise InputError(f"{source!s:.200} holds no facts: each needs {_EXPECTED.fields}.")
    return list(dict.fromkeys(facts))


def _facts_in(row: Row) -> Iterator[OwnFact]:
    fields = row.fields
    template = _template(fields)
    properties = structured(fields.get("properties")) or fields
    domain = str(properties.get("domain_name") or fields.get("domain") or "thing").strip()
    relation = str(fields.get("relation") or template)
    samples = [fields]
    if "samples" in fields:
        samples = structured(fields["samples"])
        relation = str(fields.get("name") or relation)
    for sample in samples:
        objects = tuple(as_texts(required(sample, "object"), "object"))
        if not objects or not all(objects):
            raise InputError("The object is empty: fill it in, or remove the row.")
        yield OwnFact(relation, domain, text_of(sample, "subject"), objects, template)


def _template(fields: Fields) -> str:
    given = (list_in(fields.get(name), name) for name in _TEMPLATE_FIELDS)
    template = next(chain.from_iterable(given), None)
    if template is None:
        raise InputError(
            "No template: add one that ends where the object comes, such as "
            "'{} is in the country of'."
        )
    template = _SLOT.sub("{}", re.sub(r"\s*\{object\}\W*$", "", template))
    if template.count("{}") != 1 or "{object}" in template:
        raise InputError(
            f"The template {excerpt(template)} must hold {{}} once, for the subject, and end "
            "where the object comes."
        )
    return template


def task_of_facts(tokenizer: Tokenizer, facts: list[OwnFact]) -> TrialKind:
    """The task over those facts that the model knows. It warns if it leaves any out."""
    implied = [fact for fact in facts if not _is_literal(fact)]
    known = _completed(tokenizer, implied, lambda fact: fact.cloze(fact.cue))
    known = _completed(tokenizer, known, _with_its_needle_alone)
    count = f"{tokenizer.view.name} knows {len(known):,} of {counted(len(implied), 'fact')}"
    if len({fact.answers for fact in known}) < 2:
        raise InputError(
            f"{count}, and trials need known facts with at least two different objects: give "
            "better-known facts, other templates or a larger model."
        )
    remark = f"{count}, and only those are used."
    if literal := len(facts) - len(implied):
        remark += f" Left out {counted(literal, 'other')} whose own words give the answer away."
    if len(known) < len(facts):
        warn(remark)

    def pools(rng: random.Random) -> list[list[Fact]]:
        by_relation: dict[str, list[Fact]] = {}
        for fact in known:
            by_relation.setdefault(fact.relation, []).append(fact)
        sides = two_pools(by_relation.values(), rng)
        # A relation with a single object falls wholly to the first pool.
        return sides if all(sides) else two_pools([list(known)], rng)

    return TrialKind("facts", pools, _state_own, _ask_own)


def _is_literal(fact: OwnFact) -> bool:
    return gives_away(" ".join([*_worded(fact, _SOMEONE), fact.cloze(fact.cue)]), fact.answers)


def _with_its_needle_alone(fact: OwnFact) -> str:
    """A prompt that tests whether the model can apply the fact to a person."""
    question, answer_start = _ask_own(fact, _SOMEONE, random.Random())
    prompt = assemble(_state_own(fact, _SOMEONE, random.Random()), asking(question))
    return f"{prompt.text} {answer_start}"


def _completed(
    tokenizer: Tokenizer, facts: list[OwnFact], text_for: Callable[[OwnFact], str]
) -> list[OwnFact]:
    """The facts whose text the model completes with the object."""
    known = []
    for first in range(0, len(facts), _BATCH):
        batch = facts[first : first + _BATCH]
        prompts = []
        replies = []
        for fact in batch:
            label = f"The fact about {excerpt(fact.cue)}"
            prompt = encode_prompt(tokenizer, label, text_for(fact), fact.answers[0])
            prompts.append(prompt)
            replies.append(Reply(tokenizer, Limits(len(prompt.forced) + _SLACK), prompt))
        starts = [prompt.tokens[:-1] for prompt in prompts]
        finish(prefill(tokenizer.view, Batching(), starts, [x.marks for x in prompts]), replies)
        for fact, reply in zip(batch, replies, strict=True):
            if gives_away(reply.text, fact.answers):
                known.append(fact)
    return known


def _worded(fact: Fact, name: str) -> list[str]:
    article = "an" if fact.cue[0].lower() in "aeiou" else "a"
    forms = _WORDING.get(fact.domain.lower(), _FAVOURITE)
    return [form.format(name=name, domain=fact.domain, cue=fact.cue, a=article) for form in forms]


def _state_own(fact: Fact, name: str, rng: random.Random) -> str:
    return _worded(fact, name)[0]


def _ask_own(fact: Fact, name: str, rng: random.Random) -> tuple[str, str]:
    assert isinstance(fact, OwnFact)
    subject = _worded(fact, name)[1]
    start = _BEFORE_THE_SLOT.sub("{}", fact.template).replace("{}", subject)
    return f"What do we know about {subject}?", start[0].upper() + start[1:]
