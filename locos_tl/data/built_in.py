"""`make_trials`: built-in trials, each of which hides a fact in a haystack."""

import random
from collections.abc import Iterable, Sequence
from functools import partial
from itertools import islice, product
from typing import Any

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
from locos_tl.data.trial import Trial, TrialMeta
from locos_tl.data.trials import MAX_TRIALS, Trials, in_chat
from locos_tl.errors import InputError, checked_seed, one_of, whole_number
from locos_tl.io.files import PathLike
from locos_tl.model import Model
from locos_tl.model.checking.self_check import checked_view
from locos_tl.model.text.tokenizer import Tokenizer
from locos_tl.model.view.model_view import ModelView
from locos_tl.model.view.undo import borrows_model

N_TRIALS = 100
LENGTHS = (96, 160)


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
