"""Finding one text in another, in any script, and judging a reply by it."""

import unicodedata
from collections.abc import Iterator, Sequence
from functools import cache
from typing import Any

import regex

Span = tuple[int, int]

_QUOTES = str.maketrans("‘’‚‛“”„‟", "''''\"\"\"\"")
# In these scripts a word need not end at a space, so each character counts as one.
_UNSPACED = "".join(
    rf"\p{{scx={script}}}"
    for script in ("Han", "Hiragana", "Katakana", "Hangul", "Thai", "Lao", "Khmer", "Myanmar")
)
_ALONE = rf"[[{_UNSPACED}]&&\p{{L}}]"
_LETTER = rf"[[\p{{L}}\p{{M}}\p{{N}}]--{_ALONE}]"
_WORD = regex.compile(rf"{_ALONE}\p{{M}}*|{_LETTER}+", regex.V1)
_INSIDE_WORD = regex.compile(rf"(?<={_LETTER}){_LETTER}|(?<=\d)[.,]\d|(?<=\d[.,])\d", regex.V1)


def _fold(text: str, ignore_case: bool) -> tuple[str, list[Span]]:
    """The text with spacing, quotes and Unicode forms evened out, and each character's source."""
    pieces, sources = [], []
    for match in regex.finditer(r"(\s+)|\X", text):
        piece = (
            " " if match[1] else unicodedata.normalize("NFKC" if ignore_case else "NFC", match[0])
        )
        pieces.append(piece.casefold() if ignore_case else piece)
        sources += [match.span()] * len(pieces[-1])
    return "".join(pieces).translate(_QUOTES), sources


def _occurrences(part: str, text: str) -> Iterator[Span]:
    start = text.find(part)
    while start >= 0:
        yield start, start + len(part)
        start = text.find(part, start + 1)


def find_needle(needle: str, prompt: str) -> list[Span]:
    """Where the needle is: as written, or else but for spacing, quotes and Unicode form."""
    if exact := list(_occurrences(needle, prompt)):
        return exact
    text, sources = _fold(prompt, ignore_case=False)
    found = _occurrences(_fold(needle, ignore_case=False)[0].strip(), text)
    return [(sources[start][0], sources[end - 1][1]) for start, end in found]


def find_answer(answers: Sequence[str], reply: str) -> Span | None:
    """The first whole-word occurrence of any alias, ignoring case; the longest, on a tie.

    An answer that is found has a ROUGE-1 recall of 1, so this is the paper's whole test.
    """
    text, sources = _fold(reply, ignore_case=True)
    found = [
        (sources[start][0], sources[end - 1][1])
        for answer in answers
        for start, end in _occurrences(_fold(answer, ignore_case=True)[0].strip(), text)
        if not _INSIDE_WORD.match(text, start) and not _INSIDE_WORD.match(text, end)
    ]
    return min(found, key=lambda span: (span[0], -span[1]), default=None)


def normalised(text: str) -> str:
    """As question-answering benchmarks compare text: no punctuation and no English articles.

    A sign or a point that is part of a number stays.
    """
    words = regex.sub(r"\p{P}(?!\d)", "", text).casefold().split()
    return " ".join(word for word in words if word not in ("a", "an", "the"))


def is_settled(answers: Sequence[str], reply: str) -> bool:
    """Whether an unfinished reply holds the answer in a place that no more text could change."""
    if (span := find_answer(answers, reply)) is None:
        return False
    found, rest = reply[slice(*span)], reply[span[1] :]
    may_grow = not rest.strip("\ufffd") or (found[-1].isdigit() and rest in (".", ","))
    inside_alias = any(len(a) > len(found) and find_answer([found], a) for a in answers)
    return not may_grow and not inside_alias


class _Words:
    """rouge-score's tokenizer, which drops all but ASCII, widened to every script."""

    def __init__(self) -> None:
        from nltk.stem.porter import PorterStemmer

        self.stem = PorterStemmer().stem

    def tokenize(self, text: str) -> list[str]:
        text = _fold(text, ignore_case=True)[0]
        words = _WORD.findall(text) or text.split()
        return [self.stem(word) if len(word) > 3 and word.isascii() else word for word in words]


@cache
def _scorer() -> Any:
    from rouge_score.rouge_scorer import RougeScorer

    return RougeScorer(["rougeL"], tokenizer=_Words())


def rouge_l(answers: Sequence[str], reply: str) -> float:
    """Stemmed ROUGE-L F1 against the alias that fits best."""
    return max(float(_scorer().score(answer, reply)["rougeL"].fmeasure) for answer in answers)
