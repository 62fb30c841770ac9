"""The haystack: filler sentences, and a needle put among them at a length and a depth."""

import os
import random
import re
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache
from itertools import accumulate, chain, pairwise
from numbers import Real
from pathlib import Path
from typing import Any

from locos_tl.data.matching import find_answer
from locos_tl.data.trial import Trial, marked
from locos_tl.errors import InputError, warn, whole_number
from locos_tl.io.files import PathLike, read_text
from locos_tl.io.text import LEAD_IN, Span, sentences_in, shifted
from locos_tl.model.text.tokenizer import Tokenizer

_PARTS = {
    "someone": (
        "a neighbour|the caretaker|an old friend|a visitor|the postmaster|one of the lodgers|"
        "a passer-by|the clerk|a distant cousin|the landlord|a newcomer|the night porter|"
        "someone from the council|a tired traveller|the youngest apprentice|the gatekeeper"
    ),
    "did": (
        "counted the empty crates|swept the front steps|mended a loose hinge|"
        "folded the spare sheets|"
        "sorted the morning letters|wound the hall clock|stacked the benches|oiled the shutters|"
        "copied out a list|rinsed the jars|moved the ladder|aired the back room|"
        "looked for a missing glove|trimmed the lamps|labelled the boxes|checked the gutters|"
        "carried in the parcels|dusted the shelves|tied up the old curtains|propped the door open"
    ),
    "when": (
        "before breakfast|toward noon|late in the afternoon|after the rain|at dusk|on market day|"
        "early the next morning|a little later|in the middle of the week|once the wind dropped|"
        "around midnight|during a quiet hour|by the end of the month|soon after sunrise"
    ),
    "place": (
        "the mill|the lower bridge|the station yard|the village hall|the old warehouse|the square|"
        "the ferry landing|the corner shop|the long corridor|the toll house|the courtyard|"
        "the towpath|the waiting room|the clock tower|the boarding house|the narrow lane"
    ),
    "was": (
        "almost empty|busier than usual|cold and still|full of echoes|badly lit|newly swept|"
        "closed for repairs|damp underfoot|pleasantly warm|hard to find|strangely quiet|"
        "crowded with carts|half hidden by mist|much as it had always been"
    ),
    "happened": (
        "a door banged somewhere|the bell rang twice|a light drizzle began|the clouds thinned|"
        "a cart rattled past|the shadows grew longer|smoke rose from the chimneys|"
        "a window swung open|the puddles dried|leaves gathered by the wall|"
        "footsteps faded on the stairs|the lamps came on one by one|the river rose a little"
    ),
    "topic": (
        "the price of candles|the state of the roof|the new timetable|a delayed delivery|"
        "the coming winter|a broken railing|the noise at night|the shortage of string|"
        "an unpaid bill|the width of the road|a mislaid key|the size of the notice board"
    ),
}
_SENTENCES = (
    "{when}, {someone} {did}.",
    "{someone} {did} while {happened}.",
    "{when}, {place} was {was}.",
    "near {place}, {happened} {when}.",
    "{someone} stopped at {place} to ask about {topic}.",
    "there was some talk of {topic} {when}, but nothing was decided.",
    "{place} was {was}, so {someone} {did}.",
    "nobody at {place} noticed when {happened}.",
    "{someone} {did} and then walked back to {place}.",
    "{happened}, and {someone} forgot all about {topic}.",
    "it was said that {place} had been {was} {when}.",
    "{someone} left a note about {topic} and {did}.",
)
_PIECE = re.compile(r".{1,400}\Z|.{1,400}\s|.{400}", re.DOTALL)  # of a sentence with no end

DEPTHS = (0.1, 0.3, 0.5, 0.7, 0.9)

_NEARBY = 2  # sentences between the needle and a distractor, at most


class Filler:
    """Sentences that every trial takes from the first one on, so that prompts share prefixes."""

    def __init__(self, sentences: Iterator[str]) -> None:
        self._unread = sentences
        self._read: list[str] = []

    def __iter__(self) -> Iterator[str]:
        yield from self._read
        for sentence in self._unread:
            self._read.append(sentence)
            yield sentence


def filler_sentences(
    haystack: PathLike | None, seed: int, encoding: str | None = None
) -> Iterator[str]:
    """Sentences with their trailing space: of a text, a file, a folder, or our own prose."""
    if haystack is None:
        return _own_prose(seed)
    if not isinstance(haystack, (str, os.PathLike)):
        raise InputError(f"haystack must be text or a path, not {type(haystack).__name__}.")
    if not isinstance(haystack, str) or os.path.exists(haystack):  # noqa: PTH110 (takes any text)
        haystack = read_haystack(haystack, encoding)
    return split_filler(haystack)


def read_haystack(path: PathLike, encoding: str | None = None) -> str:
    """The text of a file, or of all files in a folder in the order of their names."""
    path = Path(path).expanduser()
    if not path.is_dir():
        return read_text(path, encoding)
    texts = sorted(file for file in path.rglob("*") if file.suffix.lower() in (".txt", ".md"))
    if not texts:
        raise InputError(f"{path} holds no .txt or .md file to use as the haystack.")
    return "\n\n".join(read_text(file, encoding).strip() for file in texts)


def _own_prose(seed: int) -> Iterator[str]:
    rng = random.Random(f"filler {seed}")
    seen: set[str] = set()
    parts = {name: options.split("|") for name, options in _PARTS.items()}
    while True:
        for _ in range(20):  # no sentence repeats until there are hardly any new ones left
            text = rng.choice(_SENTENCES).format(**{k: rng.choice(v) for k, v in parts.items()})
            if text not in seen:
                break
        seen.add(text)
        yield f"{text[0].upper()}{text[1:]} "


def split_filler(text: str) -> Iterator[str]:
    """A text as filler. It is read only as far as it is needed, and no piece is very long."""
    text = text.strip() + "\n\n"
    starts = chain((start for start, _ in sentences_in(text)), [len(text)])
    for start, end in pairwise(starts):
        yield from _PIECE.findall(text[start:end])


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
    """The trial of a needle in filler. A sentence runs on with it, and a passage stands apart."""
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
