"""Putting a needle into filler, at a length and a depth."""

import random
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache
from itertools import accumulate
from numbers import Real
from typing import Any

from locos_tl.data.filler import Filler
from locos_tl.data.matching import find_answer
from locos_tl.data.trial import Trial, marked
from locos_tl.errors import InputError, warn, whole_number
from locos_tl.io.assembly import LEAD_IN
from locos_tl.io.spans import Span, shifted
from locos_tl.model.text.tokenizer import Tokenizer

DEPTHS = (0.1, 0.3, 0.5, 0.7, 0.9)

_NEARBY = 2  # sentences between the needle and a distractor, at most


@dataclass(frozen=True)
class Needle:
    """All of a trial but its haystack, which goes between `before` and `after`.

    With `marks`, the text is a whole passage, and those are the spans of the needles proper in
    `before + text + after`.
    """

    text: str
    answers: tuple[str, ...]
    before: str = ""
    after: str = ""
    distractors: tuple[str, ...] = ()
    id: str | None = None
    meta: Mapping[str, Any] = field(default_factory=dict)
    marks: tuple[Span, ...] | None = None
    rivals: tuple[str, ...] = ()  # further distractors, for a haystack that has no names of its own


def check_grid(
    lengths: Any, depths: Any, usual_lengths: Sequence[int]
) -> tuple[list[int], list[float]]:
    """The lengths and the depths, with defaults filled in."""

    def listed(values: Any, default: Sequence[Any]) -> list[Any]:
        values = default if values is None else values
        return list(values) if isinstance(values, Iterable) else [values]

    lengths = listed(lengths, usual_lengths)
    depths = listed(depths, DEPTHS)
    if not (lengths and depths and all(isinstance(d, Real) and 0 <= float(d) <= 1 for d in depths)):
        raise InputError(
            f"Give at least one length, and depths from 0 to 1, not {lengths} and {depths}."
        )
    return [whole_number("A length", x, 1) for x in lengths], [float(x) for x in depths]


class Haystack:
    """Fills prompts up to a length: in tokens, or in words where there is no tokenizer."""

    def __init__(self, tokenizer: Tokenizer | None, lengths: Sequence[int]) -> None:
        if tokenizer and max(lengths) >= tokenizer.view.n_ctx:
            raise InputError(
                f"Prompts of {max(lengths)} tokens leave no room for an answer in the model's "
                f"context of {tokenizer.view.n_ctx}: choose smaller lengths."
            )
        self._tokenizer = tokenizer
        self._sentence_size = cache(self._size_in_a_text)
        self._too_long: list[bool] = []

    def _size_in_a_text(self, sentence: str) -> int:
        if self._tokenizer is None:
            return len(sentence.split())
        return len(self._tokenizer.plain(" " + sentence.removesuffix(" ")).tokens)

    def _size(self, trial: Trial) -> int:
        if self._tokenizer is None:
            return len(trial.prompt.split())
        return len(self._tokenizer.encode(trial.prompt).tokens)

    def place(
        self,
        needle: Needle,
        filler: Filler,
        length: int,
        depth: float,
        rng: random.Random,
        finish: Callable[[Trial], Trial] = lambda trial: trial,
    ) -> Trial:
        """The trial with as many whole sentences as fit, once `finish` has been applied to it."""
        needle = _with_a_lead_in(needle)
        shifts = [
            rng.randint(-_NEARBY, _NEARBY) + rng.uniform(-0.4, 0.4) for _ in needle.distractors
        ]

        def made_of(sentences: list[str]) -> Trial:
            return finish(_trial(needle, *self._around(sentences, needle, depth, shifts)))

        least = self._size(made_of([]))
        self._too_long.append(least > length)
        sentences = self._take(filler, length - least, needle.answers)
        trial = made_of(sentences)
        while sentences and self._size(trial) > length:  # tokens can differ once they are joined
            sentences.pop()
            trial = made_of(sentences)
        meta = {**trial.meta, "length": length, "depth": depth}
        if self._tokenizer is None:
            meta["length_unit"] = "words"
        return replace(trial, meta=meta)

    def warn_if_short(self) -> None:
        if any(self._too_long):
            warn(
                f"{sum(self._too_long)} of {len(self._too_long)} prompts exceed their length with "
                "no filler at all, and have none: choose larger lengths or fewer distractors."
            )

    def _take(self, filler: Filler, room: int, answers: Sequence[str]) -> list[str]:
        """The first sentences that fit in `room` and do not give the answer away."""
        taken: list[str] = []
        used = 0
        if room <= 0:
            return taken
        for sentence in filler:
            if gives_away(sentence, answers):
                continue
            used += self._sentence_size(sentence)
            if used > room:
                return taken
            taken.append(sentence)
        raise InputError(
            f"The haystack runs out after {used} tokens, and {room} are needed: give a longer "
            "text (or the path of a file that exists), or smaller lengths."
        )

    def _around(
        self, sentences: list[str], needle: Needle, depth: float, shifts: list[float]
    ) -> tuple[str, str]:
        """The filler before and after the needle, which is at the boundary nearest its depth.

        Distractors lie close on either side: they are then no more or less recent than the
        needle, and spare the shared prefix.
        """
        bounds = [0, *accumulate(map(self._sentence_size, sentences))]
        target = depth * bounds[-1]
        neighbours = (bisect_right(bounds, target) - 1, bisect_left(bounds, target))
        at = min(neighbours, key=lambda boundary: abs(bounds[boundary] - target))
        placed = [(place + 0.5, sentence) for place, sentence in enumerate(sentences)]
        for shift, distractor in zip(shifts, needle.distractors, strict=True):
            placed.append((at + shift, distractor + " "))
        placed.sort()
        first = "".join(text for place, text in placed if place < at)
        last = "".join(text for place, text in placed if place >= at)
        return first, last.rstrip()


def _with_a_lead_in(needle: Needle) -> Needle:
    if needle.before.strip():
        return needle
    marks = needle.marks and tuple(shifted(mark, len(LEAD_IN)) for mark in needle.marks)
    return replace(needle, before=LEAD_IN + needle.before, marks=marks)


def _trial(needle: Needle, first: str, last: str) -> Trial:
    """A sentence runs on with the filler. A passage stands apart from it."""
    gap = " " if needle.marks is None else "\n\n"
    if first and needle.marks is not None:
        first = first.rstrip() + gap
    if last:
        last = gap + last
    prompt = needle.before + first + needle.text + last + needle.after
    start = len(needle.before)
    end = start + len(needle.text)

    def moved(span: Span) -> Span:
        filler_before = first if span[0] >= start else ""
        if span[0] >= end:
            filler_before += last
        return span[0] + len(filler_before), span[1] + len(filler_before)

    spans = [(start, end)] if needle.marks is None else needle.marks
    marks = [marked(prompt, moved(span)) for span in spans]
    return Trial(
        prompt,
        marks[0] if len(marks) == 1 else marks or None,
        needle.answers if len(needle.answers) > 1 else needle.answers[0],
        context=marked(prompt, (start, len(prompt) - len(needle.after))),
        id=needle.id,
        meta=needle.meta,
    )


def gives_away(sentence: str, answers: Sequence[str]) -> bool:
    words = " ".join(sentence.lower().split())  # a quick look first: most sentences are ASCII
    suspect = not words.isascii() or any(answer.lower() in words for answer in answers)
    return suspect and find_answer(answers, sentence) is not None
