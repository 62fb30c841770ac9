"""The haystack: sentences that say nothing about any needle."""

import os
import random
import re
from collections.abc import Iterator
from itertools import chain, pairwise
from pathlib import Path

from locos_tl.errors import InputError
from locos_tl.io.files import PathLike, read_text
from locos_tl.io.sentences import sentences_in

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


def sentences(haystack: PathLike | None, seed: int, encoding: str | None = None) -> Iterator[str]:
    """Sentences with their trailing space: of a text, a file, a folder, or our own prose."""
    if haystack is None:
        return _own_prose(seed)
    if not isinstance(haystack, (str, os.PathLike)):
        raise InputError(f"haystack must be text or a path, not {type(haystack).__name__}.")
    if not isinstance(haystack, str) or os.path.exists(haystack):  # noqa: PTH110 (takes any text)
        haystack = read_haystack(haystack, encoding)
    return split(haystack)


def read_haystack(path: PathLike, encoding: str | None = None) -> str:
    """A text file; or all of a folder's, in the order of their names."""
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


def split(text: str) -> Iterator[str]:
    """A text as filler. It is read only as far as it is needed, and no piece is very long."""
    text = text.strip() + "\n\n"
    starts = chain((start for start, _ in sentences_in(text)), [len(text)])
    for start, end in pairwise(starts):
        yield from _PIECE.findall(text[start:end])
