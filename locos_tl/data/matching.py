"""Finding one text in another, in any script."""

import unicodedata
from collections import Counter
from collections.abc import Iterator, Sequence
from functools import cache, cached_property, lru_cache
from typing import Any

import regex

from locos_tl.io.text import Span
from locos_tl.model.text.prompt import UNSPACED

_QUOTES = str.maketrans("‘’‚‛“”„‟", "''''\"\"\"\"")
# In these scripts a word need not end at a space, so each character counts as one.
_UNSPACED = UNSPACED + r"\p{scx=Hangul}"
_ALONE = rf"[[{_UNSPACED}]&&\p{{L}}]"
_LETTER = rf"[[\p{{L}}\p{{M}}\p{{N}}]--{_ALONE}]"
_WORD = regex.compile(rf"{_ALONE}\p{{M}}*|{_LETTER}+", regex.V1)
_HAN_DIGIT = "[〇零一二两兩三四五六七八九十百千万萬亿億]"
_STARTS_A_NUMBER = r"(?<![\p{L}\p{N}.\-]|[)\]%])"
# The places between two characters at which an answer can neither start nor end.
_INSIDE_WORD = regex.compile(
    rf"""
      (?<={_LETTER}) {_LETTER}
    | (?<=\d) [.,:/]\d  |  (?<=\d[.,:/]) \d                     # 3.5, 10:30, 3/4
    | (?<={_STARTS_A_NUMBER}[-.]) \p{{Sc}}?\.?\d                # -5, .5
    | (?<={_STARTS_A_NUMBER}-[\p{{Sc}}.]) \d                    # -$5
    | (?<={_HAN_DIGIT}) {_HAN_DIGIT}
    | (?<=\p{{L}}) (?:\+\+|\#(?!\w))                            # C++, C#
    """,
    regex.V1 | regex.VERBOSE,
)
_SIGNS = str.maketrans("‐‑‒–−⁄", "-----/")
# What a lenient match passes over. A sign or a point in a number stays.
_IGNORED = regex.compile(
    r"(?<=\d),(?=\d{3}(?!\d))|\p{Sc}|(?![-.,:/]\p{Sc}?\.?\d|(?<=\p{L})\#)\p{P}", regex.V1
)
_CURRENCY = regex.compile(r"\p{Sc}")
_ARTICLE_A = regex.compile(r"a\s+\p{L}|A\s+(?!(?:is|was|and|or|because)\b)\p{Ll}")
_ARTICLES = ("a", "an", "the")

Folded = tuple[str, list[Span]]  # a text evened out, and where each of its characters came from


def _fold(text: str, ignore_case: bool) -> Folded:
    """The text with its spacing, quotes and Unicode forms evened out."""
    pieces = []
    sources = []
    for match in regex.finditer(r"(\s+)|\X", text):
        if match[1]:
            piece = " "
        elif ignore_case:
            piece = unicodedata.normalize("NFKC", match[0]).casefold().translate(_SIGNS)
        else:
            piece = unicodedata.normalize("NFC", match[0])
        pieces.append(piece)
        sources += [match.span()] * len(piece)
    return "".join(pieces).translate(_QUOTES), sources


def _normalise(text: str) -> Folded:
    """The text as QA benchmarks compare it: with no punctuation and no English articles.

    The A of "vitamin A" is none: an article stands before a word, and is small inside a sentence.
    """
    folded, sources = _fold(text, ignore_case=True)
    ignored = {match.start() for match in _IGNORED.finditer(folded)}
    matches = list(regex.finditer(r"\S+", folded))
    words = []
    kept_sources = []
    for place, match in enumerate(matches):
        kept = [i for i in range(*match.span()) if i not in ignored]
        word = "".join(folded[i] for i in kept)
        if not word:
            continue
        is_a_letter = place > 0 and word == "a" and text[sources[kept[0]][0]] == "A"
        if word not in _ARTICLES or is_a_letter or place == len(matches) - 1:
            words.append(word)
            kept_sources += [sources[i] for i in [*kept, kept[-1]]]  # the last is for the space
    return " ".join(words), kept_sources


def _occurrences(part: str, text: str) -> Iterator[Span]:
    start = text.find(part) if part else -1
    while start >= 0:
        yield start, start + len(part)
        start = text.find(part, start + 1)


class SearchedText:
    """A text in which many others are looked for. It is evened out only once."""

    def __init__(self, text: str) -> None:
        self.text = text

    @cached_property
    def _folded(self) -> Folded:
        return _fold(self.text, ignore_case=False)

    def find(self, needle: str) -> list[Span]:
        """Where the needle is: as written, or else but for spacing, quotes and Unicode form."""
        if exact := list(_occurrences(needle, self.text)):
            return exact
        text, sources = self._folded
        found = _occurrences(_folded_needle(needle), text)
        return [(sources[start][0], sources[end - 1][1]) for start, end in found]


@lru_cache(maxsize=1)
def _folded_needle(needle: str) -> str:
    return _fold(needle, ignore_case=False)[0].strip()


def find_needle(needle: str, prompt: str) -> list[Span]:
    return SearchedText(prompt).find(needle)


def find_answers(answers: Sequence[str], text: str, *, lenient: bool = False) -> list[Span]:
    """Every whole-word occurrence of any alias, ignoring case: in order, the longest first.

    `lenient` also ignores punctuation and English articles.
    """

    def evened(text: str) -> Folded:
        return _normalise(text) if lenient else _fold(text, ignore_case=True)

    haystack, sources = evened(text)
    found = []
    for answer in answers:
        for start, end in _occurrences(evened(answer)[0].strip(), haystack):
            if _INSIDE_WORD.match(haystack, start) or _INSIDE_WORD.match(haystack, end):
                continue
            span = (sources[start][0], sources[end - 1][1])
            if not _is_another_thing(answer, text, span):
                found.append(span)
    return sorted(found, key=lambda span: (span[0], -span[1]))


def _is_another_thing(answer: str, text: str, span: Span) -> bool:
    """Whether a match means something else: "A cat" is not the answer A, nor £40 $40."""
    start, end = span
    if answer.strip() == "A":
        starts_a_sentence = text[:start].rstrip()[-1:] in ".!?"
        may_be_an_article = starts_a_sentence or text[start] == "a"
        return may_be_an_article and bool(_ARTICLE_A.match(text, start))
    asked = set(_CURRENCY.findall(answer))
    given = set(_CURRENCY.findall(text[max(0, start - 1) : end + 1]))
    return bool(asked and given and asked.isdisjoint(given))


def find_answer(answers: Sequence[str], reply: str) -> Span | None:
    """The answer's first occurrence. Its ROUGE-1 recall is 1, which is the paper's test."""
    return next(iter(find_answers(answers, reply)), None)


def is_settled(answers: Sequence[str], reply: str) -> bool:
    """Whether an unfinished reply holds the answer in a place that no more text could change."""
    span = find_answer(answers, reply)
    if span is None:
        return False
    found = reply[span[0] : span[1]]
    rest = reply[span[1] :]
    may_grow = not rest.strip("\ufffd") or (found[-1].isdigit() and rest in (".", ",", ":", "/"))
    may_grow |= rest == "+" or (found in "Aa" and len(rest.split()) < 2 and rest[:1].isspace())
    inside_alias = any(len(a) > len(found) and find_answer([found], a) for a in answers)
    return not may_grow and not inside_alias


@cache
def _stemmer() -> Any:
    from nltk.stem.porter import PorterStemmer

    return PorterStemmer()


def _stems(text: str) -> list[tuple[str, Span]]:
    """rouge-score's words, which are ASCII only, widened to every script; and where each is."""
    folded, sources = _fold(text, ignore_case=True)
    stems = []
    for match in list(_WORD.finditer(folded)) or regex.finditer(r"\S+", folded):
        word = match[0]
        if len(word) > 3 and word.isascii():
            word = _stemmer().stem(word)
        stems.append((word, (sources[match.start()][0], sources[match.end() - 1][1])))
    return stems


def recalled_words(answer: str, reply: str) -> tuple[float, list[Span]]:
    """Stemmed ROUGE-1 recall, and the words of the reply that count toward it."""
    missing = Counter(stem for stem, _ in _stems(answer))
    total = missing.total()
    spans = []
    for stem, span in _stems(reply):
        if missing[stem]:
            missing[stem] -= 1
            spans.append(span)
    return len(spans) / total, spans


class _Words:
    def tokenize(self, text: str) -> list[str]:
        return [stem for stem, _ in _stems(text)]


@cache
def _scorer() -> Any:
    from rouge_score.rouge_scorer import RougeScorer

    return RougeScorer(["rougeL"], tokenizer=_Words())


def rouge_l(answers: Sequence[str], reply: str) -> float:
    """Stemmed ROUGE-L F1 against the alias that fits best."""
    return max(float(_scorer().score(answer, reply)["rougeL"].fmeasure) for answer in answers)
