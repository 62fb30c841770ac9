"""Built-in trials: a question's needle in a haystack, over a grid of lengths and depths."""

import random
from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import accumulate, islice, product
from numbers import Real
from typing import Any

from locos_tl.errors import InputError, one_of, warn, whole_number
from locos_tl.files import PathLike
from locos_tl.model.network import Network
from locos_tl.model.text import Codec
from locos_tl.retrieval import filler
from locos_tl.retrieval.facts import MAX_DISTRACTORS, TASKS, Question, questions
from locos_tl.retrieval.matching import find_answer
from locos_tl.retrieval.trials import Trial, Trials

N = 100
LENGTHS = (96, 160)
DEPTHS = (0.1, 0.3, 0.5, 0.7, 0.9)

_NEARBY = 2  # sentences between the needle and a distractor, at most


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
    lengths, depths = check_options(task, n, lengths, depths, seed, distractors, rival)
    codec = Codec(Network(model))
    if max(lengths) >= codec.net.n_ctx:
        raise InputError(
            f"Prompts of {max(lengths)} tokens leave no room for an answer in the model's context "
            f"of {codec.net.n_ctx}: choose smaller lengths."
        )
    hay = _Haystack(codec, filler.sentences(haystack, seed))
    grid = [(length, depth) for depth, length in product(depths, lengths)]
    rng, trials, too_short = random.Random(f"places {seed}"), [], 0
    for index, question in enumerate(islice(questions(task, distractors, rival, seed), n)):
        # The two pools take turns, so each walks the whole grid, half a grid apart.
        length, depth = grid[(index // 2 + index % 2 * ((len(grid) + 1) // 2)) % len(grid)]
        shifts = [
            rng.randint(-_NEARBY, _NEARBY) + rng.uniform(-0.4, 0.4) for _ in range(distractors)
        ]
        meta = {"task": task, "relation": question.fact.relation, "fact": question.fact.cue}
        meta |= {"name": question.name, "template": "plain"}
        about = {**meta, "length": length, "depth": depth, "seed": seed, "groups": question.groups}
        bare = _render(model, question, hay.arrange([], question, depth, shifts), chat, thinking)
        least = len(codec.encode(bare.prompt).tokens)
        too_short += least > length
        chosen = hay.take(length - least, question.answers)
        while True:  # tokens can merge differently once the sentences are joined
            context = hay.arrange(chosen, question, depth, shifts)
            trial = _render(model, question, context, chat, thinking)
            if not chosen or len(codec.encode(trial.prompt).tokens) <= length:
                break
            chosen.pop()
        trials.append(replace(trial, id=f"{task}-{index}", meta=about | dict(trial.meta)))
    if too_short:
        warn(
            f"{too_short} of {n} prompts exceed their length with no filler at all, and have none: "
            "choose larger lengths or fewer distractors."
        )
    return Trials(trials)


def check_options(
    task: str, n: int, lengths: Any, depths: Any, seed: int, distractors: int, rival: bool
) -> tuple[list[int], list[float]]:
    """Refuse what is wrong whatever the model. Returns the lengths and the depths."""

    def listed(values: Any, default: Sequence[Any]) -> list[Any]:
        values = default if values is None else values
        return list(values) if isinstance(values, Iterable) else [values]

    one_of("task", task, TASKS)
    whole_number("n", n, 1)
    whole_number("seed", seed)
    if whole_number("distractors", distractors) > MAX_DISTRACTORS:
        raise InputError(f"distractors must be at most {MAX_DISTRACTORS}, not {distractors}.")
    if rival and not distractors:
        raise InputError("A rival is one of the distractors: ask for at least one.")
    lengths, depths = listed(lengths, LENGTHS), listed(depths, DEPTHS)
    if (
        not lengths
        or not depths
        or not all(isinstance(d, Real) and 0 <= float(d) <= 1 for d in depths)
    ):
        raise InputError(
            f"Give at least one length, and depths from 0 to 1, not {lengths} and {depths}."
        )
    return [whole_number("A length", x, 1) for x in lengths], [float(x) for x in depths]


def _render(model: Any, question: Question, context: str, chat: bool, thinking: bool) -> Trial:
    asked = f"{context}\n\nQuestion: {question.question}"
    answer = question.answers if len(question.answers) > 1 else question.answers[0]
    if not (chat or thinking):
        return Trial(f"{asked}\nAnswer: {question.answer_prefix}", question.needle, answer)
    prefix = "" if thinking else question.answer_prefix
    plain = Trials([Trial(asked, question.needle, answer)])
    return plain.as_chat(model, thinking=thinking, answer_prefix=prefix)[0]


class _Haystack:
    """Every trial fills from the same first sentence, so that prompts share their prefixes."""

    def __init__(self, codec: Codec, source: Iterator[str]) -> None:
        self.codec, self.source = codec, source
        self.sentences: list[str] = []
        self.sizes: list[int] = []  # in tokens

    def take(self, room: int, answers: Sequence[str]) -> list[int]:
        """The first sentences that fit in `room` tokens and do not give the answer away."""
        chosen, used, index = list[int](), 0, 0
        while True:
            if index == len(self.sentences):
                if (sentence := next(self.source, None)) is None:
                    raise InputError(
                        f"The haystack runs out after {used} tokens, and {room} are needed: give "
                        "a longer text (or the path of a file that exists), or smaller lengths."
                    )
                self.sentences.append(sentence)
                self.sizes.append(len(self.codec.plain(" " + sentence.removesuffix(" ")).tokens))
            text = self.sentences[index]
            suspect = not text.isascii() or any(a.lower() in text.lower() for a in answers)
            if not (suspect and find_answer(answers, text)):
                if (used := used + self.sizes[index]) > room:
                    return chosen
                chosen.append(index)
            index += 1

    def arrange(
        self, chosen: list[int], question: Question, depth: float, shifts: list[float]
    ) -> str:
        """The needle at the boundary nearest its depth, with distractors on either side of it.

        Kept near, they are no more or less recent than the needle, and spare the shared prefix.
        """
        bounds = [0, *accumulate(self.sizes[index] for index in chosen)]
        target = depth * bounds[-1]
        around = (bisect_right(bounds, target) - 1, bisect_left(bounds, target))
        at = min(around, key=lambda boundary: abs(bounds[boundary] - target))
        placed = [(place + 0.5, self.sentences[index]) for place, index in enumerate(chosen)]
        placed += [(at, question.needle + " ")]
        placed += [
            (at + s, text + " ") for s, text in zip(shifts, question.distractors, strict=True)
        ]
        return "".join(text for _, text in sorted(placed)).rstrip()
