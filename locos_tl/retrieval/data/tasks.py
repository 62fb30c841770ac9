"""Built-in trials: a question's needle in a haystack, over a grid of lengths and depths."""

import random
from collections.abc import Sequence
from itertools import islice, product
from typing import Any

from locos_tl.errors import InputError, one_of, whole_number
from locos_tl.io.files import PathLike
from locos_tl.model.network import Network
from locos_tl.model.text import Codec
from locos_tl.retrieval.data import filler
from locos_tl.retrieval.data.facts import MAX_DISTRACTORS, TASKS, questions
from locos_tl.retrieval.data.haystack import Haystack, Needle, check_grid
from locos_tl.retrieval.data.trials import Trial, Trials

N = 100
LENGTHS = (96, 160)


def make_trials(
    model: Any,
    task: str = "inference",
    *,
    n: int = N,
    lengths: Sequence[int] | None = None,
    depths: Sequence[float] | None = None,
    haystack: PathLike | None = None,
    seed: int = 0,
    distractors: int = 2,
    rival: bool = False,
    chat: bool = False,
    thinking: bool = False,
) -> Trials:
    """Make `n` trials, spread evenly over lengths × depths.

    Args:
        task: "inference" (the answer is implied by the needle), "association" (it is the name in
            the needle, asked for in other words) or "literal" (a code, in the needle's words).
        lengths: Whole prompts, in tokens; 96 and 160 by default. Each is filled with as many
            whole sentences as fit.
        depths: Where the needle goes, from 0 (first) to 1 (last); five depths by default.
        haystack: Your own filler, as text or a path. Sentences that hold the answer are left out.
        distractors: How many statements about other people surround the needle.
        rival: Make one distractor a fact of the same kind, so that only the name tells the two
            apart. Small models then often answer for the wrong person.
        chat: Use the model's chat template.
        thinking: Use the chat template and let the model think, with no answer prefix.
    """
    check_options(task, n, seed, distractors, rival)
    lengths, depths = check_grid(lengths, depths, LENGTHS)
    hay = Haystack(Codec(Network(model)), filler.sentences(haystack, seed), lengths)
    grid = [(length, depth) for depth, length in product(depths, lengths)]
    rng, trials = random.Random(f"places {seed}"), []
    for index, question in enumerate(islice(questions(task, distractors, rival, seed), n)):
        # The two pools take turns, so each walks the whole grid, half a grid apart.
        length, depth = grid[(index // 2 + index % 2 * ((len(grid) + 1) // 2)) % len(grid)]
        meta = {"task": task, "relation": question.fact.relation, "fact": question.fact.cue}
        needle = Needle(
            question.needle,
            question.answers,
            after=f"\n\nQuestion: {question.question}"
            + f"\nAnswer: {question.answer_prefix}" * (not (chat or thinking)),
            distractors=tuple(question.distractors),
            id=f"{task}-{index}",
            meta={**meta, "name": question.name, "seed": seed, "groups": question.groups},
        )

        def finish(trial: Trial, prefix: str = "" if thinking else question.answer_prefix) -> Trial:
            if not (chat or thinking):
                return trial
            return Trials([trial]).as_chat(model, thinking=thinking, answer_prefix=prefix)[0]

        trials.append(hay.place(needle, length, depth, rng, finish))
    hay.warn_if_short()
    return Trials(trials)


def check_options(task: str, n: int, seed: int, distractors: int, rival: bool) -> None:
    """Refuse what is wrong whatever the model."""
    one_of("task", task, TASKS)
    whole_number("n", n, 1)
    whole_number("seed", seed)
    if whole_number("distractors", distractors) > MAX_DISTRACTORS:
        raise InputError(f"distractors must be at most {MAX_DISTRACTORS}, not {distractors}.")
    if rival and not distractors:
        raise InputError("A rival is one of the distractors: ask for at least one.")
