"""Built-in data: `make_trials` hides facts in a haystack, and `make_task` makes prompt pairs."""

import json
import random
from collections import defaultdict
from collections.abc import Iterable, Sequence
from functools import partial
from importlib.resources import files
from itertools import islice, product
from typing import Any, NamedTuple

from locos_tl.data import corruption
from locos_tl.data.facts import (
    MAX_DISTRACTORS,
    TRIAL_TASKS,
    Question,
    built_in,
    questions,
    read_facts,
    task_of_facts,
)
from locos_tl.data.haystack import Filler, Haystack, Needle, check_grid, filler_sentences
from locos_tl.data.task import Task, as_task
from locos_tl.data.trial import Trial, TrialMeta
from locos_tl.data.trials import MAX_TRIALS, Trials, in_chat, some_trials
from locos_tl.errors import InputError, checked_seed, one_of, whole_number
from locos_tl.io.files import PathLike
from locos_tl.io.text import LEAD_IN
from locos_tl.model import Model
from locos_tl.model.checking.self_check import checked_view
from locos_tl.model.text.tokenizer import Tokenizer
from locos_tl.model.view.model_view import ModelView
from locos_tl.model.view.undo import borrows_model

N_TRIALS = 100
LENGTHS = (96, 160)

TASKS = ("ioi", "induction", "inference")
_N_PAIRS = 32
_LIST_LENGTH = 12  # words, in the induction task
_TRIES = 50  # facts that are looked at for each pair that is wanted


@borrows_model
def make_trials(
    model: Model,
    task: str = "inference",
    *,
    n: int = N_TRIALS,
    lengths: Sequence[int] | None = None,
    depths: Sequence[float] | None = None,
    haystack: PathLike | None = None,
    seed: int = 0,
    distractors: int = 2,
    rival: bool = False,
    chat: bool = False,
    thinking: bool = False,
    facts: PathLike | Iterable[Any] | None = None,
) -> Trials:
    """Make `n` trials, spread evenly over lengths × depths.

    Args:
        task: "inference" (the answer is implied by the needle), "association" (it is the name in
            the needle, asked for in other words) or "literal" (a code, in the needle's words).
        lengths: Whole prompts, in tokens; 96 and 160 by default. Each is filled with as many
            whole sentences as fit.
        depths: Where the needle goes, from 0 (first) to 1 (last); five depths by default.
        haystack: Your own filler, as text, a file or a folder of texts. Sentences that hold the
            answer are left out.
        distractors: How many statements about other people surround the needle.
        rival: Make one distractor a fact of the same kind, so that only the name tells the two
            apart. Small models then often answer for the wrong person.
        chat: Use the model's chat template.
        thinking: Use the chat template and let the model think, with no answer prefix.
        facts: Your own facts for the "inference" task: a table of `subject, object, template`,
            a relation file, or a folder of them. Only those that the model knows are used.
    """
    check_trial_options(task, n, seed, distractors, rival, own_facts=facts is not None)
    lengths, depths = check_grid(lengths, depths, LENGTHS)
    tokenizer = Tokenizer(ModelView(model))
    hay = Haystack(tokenizer, lengths)
    prose = Filler(filler_sentences(haystack, seed))
    if facts is None:
        chosen = built_in(task)
    else:
        chosen = task_of_facts(Tokenizer(checked_view(model)), read_facts(facts))
    grid = [(length, depth) for depth, length in product(depths, lengths)]
    rng = random.Random(f"places {seed}")
    trials = []
    for index, question in enumerate(islice(questions(chosen, distractors, rival, seed), n)):
        # The two pools take turns, so each walks the whole grid, half a grid apart.
        turn, pool = divmod(index, 2)
        length, depth = grid[(turn + pool * ((len(grid) + 1) // 2)) % len(grid)]
        needle = needle_of(question, chosen.name, index, seed, plain=not (chat or thinking))
        finish = partial(_in_template, tokenizer, question, chat, thinking)
        trials.append(hay.place(needle, prose, length, depth, rng, finish))
    hay.warn_if_short()
    return Trials(trials)


def needle_of(question: Question, task: str, index: int, seed: int, plain: bool) -> Needle:
    after = f"\n\nQuestion: {question.question}"
    if plain:
        after += f"\nAnswer: {question.answer_prefix}"
    meta: TrialMeta = {
        "task": task,
        "relation": question.fact.relation,
        "fact": question.fact.cue,
        "name": question.name,
        "seed": seed,
        "groups": question.groups,
    }
    return Needle(
        question.needle,
        question.answers,
        after=after,
        distractors=tuple(question.distractors),
        id=f"{task}-{index}",
        meta=meta,
    )


def _in_template(
    tokenizer: Tokenizer, question: Question, chat: bool, thinking: bool, trial: Trial
) -> Trial:
    if not (chat or thinking):
        return trial
    prefix = "" if thinking else question.answer_prefix
    return in_chat(tokenizer, trial, str(trial.id), thinking, prefix)


def check_trial_options(
    task: str, n: int, seed: int, distractors: int, rival: bool, *, own_facts: bool
) -> None:
    """Refuse what is wrong whatever the model."""
    one_of("task", task, TRIAL_TASKS)
    whole_number("n", n, 1, MAX_TRIALS)
    checked_seed(seed)
    whole_number("distractors", distractors, 0, MAX_DISTRACTORS)
    if rival and not distractors:
        raise InputError("A rival is one of the distractors: ask for at least one.")
    if own_facts and task != "inference":
        raise InputError(f"Your own facts make an inference task, not {task!r}: drop the task.")


class _PairTexts(NamedTuple):
    clean: str
    corrupted: str
    answer: str
    rival: str
    positions: dict[str, Any]


def make_task(
    model: Model, name_or_trials: str | Iterable[Trial], *, n: int | None = None, seed: int = 0
) -> Task:
    """A task of `n` pairs whose prompts have equally many of this model's tokens.

    Args:
        name_or_trials: "ioi" is "When Mary and John went to the store, John gave a drink to", with
            the second John turned into Mary. "induction" is a list of random words that is repeated
            in part, with the first list reversed. "inference" is "Noor was born in Rome", and a
            question on her language, with another fact in the needle. Trials get their needle
            corrupted, as in `patch_heads`.
        n: 32 by default. Of trials, it takes a seeded sample; by default, all.
    """
    seed = checked_seed(seed)
    count = _N_PAIRS if n is None else whole_number("n", n, 1, MAX_TRIALS)
    tokenizer = Tokenizer(ModelView(model))
    rng = random.Random(seed)
    if not isinstance(name_or_trials, str):
        trials = list(some_trials(name_or_trials))
        if n is not None and count < len(trials):
            trials = [trials[i] for i in sorted(rng.sample(range(len(trials)), count))]
        return as_task(tokenizer, trials, seed)
    name = name_or_trials.lower()
    one_of("task", name, TASKS)
    if name == "inference":
        return as_task(tokenizer, _inferences(tokenizer, count, seed), seed)

    known = json.loads(files(__package__).joinpath("task_words.json").read_text(encoding="utf-8"))
    write, words = (_ioi, known["names"]) if name == "ioi" else (_induction, known["words"])
    pools = _two_pools(tokenizer, words, rng)
    made = [write(known, pools[index % 2], index // 2, rng) for index in range(count)]
    clean, corrupted, answer, rival, named = zip(*made, strict=True)
    positions = {key: [own[key] for own in named] for key in named[0]}
    task = Task(clean, corrupted, answer, rival, positions=positions)
    task.name = f"the {name} task"
    for index, item in enumerate(task.items):
        task.items[index] = item._replace(ties=[*item.ties, f"{name} {seed} pool {index % 2}"])
    return task


def _two_pools(tokenizer: Tokenizer, words: Sequence[str], rng: random.Random) -> list[list[str]]:
    """Two pools of words that all have equally many tokens, so that any can replace another."""
    by_length = defaultdict(list)
    for word in words:
        by_length[len(tokenizer.encode_reply("and", f" {word}").tokens)].append(word)
    alike = max(by_length.values(), key=len)
    rng.shuffle(alike)
    return [alike[::2], alike[1::2]]


def _ioi(known: dict[str, Any], names: list[str], turn: int, rng: random.Random) -> _PairTexts:
    """One IOI pair. Two names serve twice, in swapped roles, so that a liking for either
    cancels.
    """
    couple, is_swapped = divmod(turn, 2)
    order = random.Random(f"{couple} {names}").sample(names, 2)
    indirect, subject = reversed(order) if is_swapped else order
    opening = rng.choice(known["openings"]).format(*order, place=rng.choice(known["places"]))
    ending = rng.choice(known["endings"]).format(thing=rng.choice(known["things"]))

    def first(name: str) -> slice:
        start = opening.index(f" {name} ") + 1
        return slice(start, start + len(name))

    second = slice(len(opening), len(opening) + len(subject))
    positions = {"IO": first(indirect), "S1": first(subject), "S2": second, "END": -1}
    clean, corrupted = (opening + name + ending for name in (subject, indirect))
    return _PairTexts(clean, corrupted, f" {indirect}", f" {subject}", positions)


def _induction(
    known: dict[str, Any], words: list[str], turn: int, rng: random.Random
) -> _PairTexts:
    """One induction pair. Both lists have the same words, so mere copying opens no gap."""
    repeated = rng.sample(words, min(_LIST_LENGTH, len(words)))
    others = repeated[::-1]
    stop = 2 * len(repeated) // 3
    clean, corrupted = (" ".join(["Words:", *x, *repeated[:stop]]) for x in (repeated, others))

    def word(index: int) -> slice:
        start = len(" ".join(["Words:", *repeated[:index]])) + 1
        return slice(start, start + len(repeated[index]))

    positions = {"cue": word(stop - 1), "next": word(stop), "END": -1}
    return _PairTexts(clean, corrupted, f" {repeated[stop]}", f" {repeated[stop - 2]}", positions)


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
            [pair] = corruption.pairs(tokenizer, [trial], "fact", seed)
            if pair.rival is not None:
                wanted[index % 2] -= 1
                trials.append(trial)
        if not any(wanted):
            return trials
    raise InputError("Too few of our facts have equally many of this model's tokens: write a Task.")
