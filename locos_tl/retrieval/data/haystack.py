"""Putting a needle into filler, at a length and a depth."""

import random
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import accumulate
from numbers import Real
from typing import Any

from locos_tl.errors import InputError, warn, whole_number
from locos_tl.model.text import Codec
from locos_tl.retrieval.data.matching import find_answer
from locos_tl.retrieval.data.trials import Trial

DEPTHS = (0.1, 0.3, 0.5, 0.7, 0.9)

_NEARBY = 2  # sentences between the needle and a distractor, at most


@dataclass(frozen=True)
class Needle:
    """All of a trial but its haystack, which goes between `before` and `after`."""

    text: str
    answers: tuple[str, ...]
    before: str = ""
    after: str = ""
    distractors: tuple[str, ...] = ()
    id: str | None = None
    meta: Mapping[str, Any] = field(default_factory=dict)


def check_grid(
    lengths: Any, depths: Any, usual_lengths: Sequence[int]
) -> tuple[list[int], list[float]]:
    """The lengths and the depths, with defaults filled in."""

    def listed(values: Any, default: Sequence[Any]) -> list[Any]:
        values = default if values is None else values
        return list(values) if isinstance(values, Iterable) else [values]

    lengths, depths = listed(lengths, usual_lengths), listed(depths, DEPTHS)
    if not (lengths and depths and all(isinstance(d, Real) and 0 <= float(d) <= 1 for d in depths)):
        raise InputError(
            f"Give at least one length, and depths from 0 to 1, not {lengths} and {depths}."
        )
    return [whole_number("A length", x, 1) for x in lengths], [float(x) for x in depths]


class Haystack:
    """Every trial fills from the same first sentence, so that prompts share their prefixes.

    Lengths count the codec's tokens, or words where there is no codec.
    """

    def __init__(self, codec: Codec | None, source: Iterator[str], lengths: Sequence[int]) -> None:
        if codec and max(lengths) >= codec.net.n_ctx:
            raise InputError(
                f"Prompts of {max(lengths)} tokens leave no room for an answer in the model's "
                f"context of {codec.net.n_ctx}: choose smaller lengths."
            )
        self._codec, self._source = codec, source
        self._sentences: list[str] = []
        self._sizes: list[int] = []
        self._too_long: list[bool] = []

    def _size(self, text: str, prompt: bool = True) -> int:
        if self._codec is None:
            return len(text.split())
        return len((self._codec.encode if prompt else self._codec.plain)(text).tokens)

    def place(
        self,
        needle: Needle,
        length: int,
        depth: float,
        rng: random.Random,
        finish: Callable[[Trial], Trial] = lambda trial: trial,
    ) -> Trial:
        """The trial with as many whole sentences as fit, once `finish` has been applied to it."""
        shifts = [
            rng.randint(-_NEARBY, _NEARBY) + rng.uniform(-0.4, 0.4) for _ in needle.distractors
        ]
        answer = needle.answers if len(needle.answers) > 1 else needle.answers[0]

        def made_of(chosen: list[int]) -> Trial:
            first, rest = self._arrange(chosen, needle, depth, shifts)
            prompt, start = (
                f"{needle.before}{first}{rest}{needle.after}",
                len(needle.before + first),
            )
            where = (
                needle.text if prompt.count(needle.text) == 1 else (start, start + len(needle.text))
            )
            return finish(Trial(prompt, where, answer, id=needle.id, meta=needle.meta))

        least = self._size(made_of([]).prompt)
        self._too_long.append(least > length)
        chosen = self._take(length - least, needle.answers)
        # Tokens can merge differently once the sentences are joined.
        while self._size((trial := made_of(chosen)).prompt) > length and chosen:
            chosen.pop()
        unit = {} if self._codec else {"length_unit": "words"}
        return replace(trial, meta={**trial.meta, "length": length, "depth": depth, **unit})

    def warn_if_short(self) -> None:
        if any(self._too_long):
            warn(
                f"{sum(self._too_long)} of {len(self._too_long)} prompts exceed their length with "
                f"no "
                "filler at all, and have none: choose larger lengths or fewer distractors."
            )

    def _take(self, room: int, answers: Sequence[str]) -> list[int]:
        """The first sentences that fit in `room` and do not give the answer away."""
        chosen, used, index = list[int](), 0, 0
        while room > 0:
            if index == len(self._sentences):
                if (sentence := next(self._source, None)) is None:
                    raise InputError(
                        f"The haystack runs out after {used} tokens, and {room} are needed: give "
                        "a longer text (or the path of a file that exists), or smaller lengths."
                    )
                self._sentences.append(sentence)
                self._sizes.append(self._size(" " + sentence.removesuffix(" "), prompt=False))
            if not _gives_away(self._sentences[index], answers):
                if (used := used + self._sizes[index]) > room:
                    break
                chosen.append(index)
            index += 1
        return chosen

    def _arrange(
        self, chosen: list[int], needle: Needle, depth: float, shifts: list[float]
    ) -> tuple[str, str]:
        """The text before the needle, and from it on. It is at the boundary nearest its depth.

        Distractors lie close on either side: they are then no more or less recent than the
        needle, and spare the shared prefix.
        """
        bounds = [0, *accumulate(self._sizes[index] for index in chosen)]
        target = depth * bounds[-1]
        around = (bisect_right(bounds, target) - 1, bisect_left(bounds, target))
        at = min(around, key=lambda boundary: abs(bounds[boundary] - target))
        placed = [(place + 0.5, self._sentences[index]) for place, index in enumerate(chosen)]
        placed += [(at + s, text + " ") for s, text in zip(shifts, needle.distractors, strict=True)]
        first = "".join(text for place, text in sorted(placed) if place < at)
        last = "".join(text for place, text in sorted(placed) if place >= at)
        return first, f"{needle.text} {last}".rstrip()


def _gives_away(sentence: str, answers: Sequence[str]) -> bool:
    words = " ".join(sentence.lower().split())  # a quick look first: most sentences are ASCII
    suspect = not words.isascii() or any(answer.lower() in words for answer in answers)
    return suspect and find_answer(answers, sentence) is not None
