"""Plain text: spans of characters, how a prompt is put together, and where its sentences are.

Sentences are found by sentencex, which knows abbreviations and every script's full stops. It does
not look at a text's layout, and it never splits between two quotation marks or two brackets,
however far apart. So we cut at the line breaks that are meant, and hide those marks from it. No
step changes the text's length.
"""

from collections.abc import Iterable, Iterator
from itertools import pairwise
from typing import NamedTuple

import regex
import sentencex

Span = tuple[int, int]  # text[start:end]


# Most heads rest their attention on a prompt's first token, so that token must never be evidence.
LEAD_IN = "Read the text.\n\n"
BRIEF_LEAD_IN = "Read the text, then answer the question in a few words.\n\n"
INSTRUCTION_LEAD_IN = "Follow the instruction.\n\n"


_LINE_BREAK = regex.compile(r"[\r\n\u2028\u2029]\s*")
_WRAPPED = 50  # characters, from which a line may have ended only because it was full
_LIST_ITEM = regex.compile(r"[-*•+>#|]+\s|\[\d+\]|\(?\d{1,3}[.)]\s")
_QUOTE = r"[\p{Pi}\p{Pf}\"'`„‚「」『』《》«»]"
_OPENING = regex.compile(r"[\p{Ps}<>]")
_CLOSING = regex.compile(r"\p{Pe}")
# An aside inside a sentence, such as "(born c. 1950)": no new sentence starts in it.
_IN_AN_ASIDE = r"(?:(?!\p{Sentence_Terminal}\W*[\p{Lu}\p{Lo}])[^()\[\]]){1,200}+"
_ASIDE = regex.compile(rf"(?<![:;]-?)(?:\({_IN_AN_ASIDE}\)|\[{_IN_AN_ASIDE}\])")
_QUOTED_END = regex.compile(rf"(\p{{Sentence_Terminal}})({_QUOTE}+)(?=(\s+\p{{Ll}})?)")
_QUOTES = regex.compile(rf"(?<!\p{{L}}){_QUOTE}|{_QUOTE}(?!\p{{Ll}})|»")  # but for "isn't"
_SPACES = regex.compile(r"\s")  # sentencex crashes on a no-break space after an initial
_BLANK = "_"

_IN_ONE_PIECE = regex.compile(
    r"""
      ^[ \t]* (?<fence>```+|~~~+) [^`\n]* \n (?<body>(?s:.*?)) (?: ^[ \t]* \g<fence> [`~]* | \Z )
    | ^[ \t]* \#{1,6} [ \t]+ (?<body>.*)
    | ^[ \t]* (?<body>\|.*\|)
    """,
    regex.MULTILINE | regex.VERBOSE,
)
_INLINE_CODE = regex.compile(r"`[^`\n]+`")
_EMPHASIS = regex.compile(r"(?<=\p{Sentence_Terminal})[*_]++|[*_]++(?=\w)")
_BODY = regex.compile(r"(?s)\s*+(?:(?:[-*•+>]|\d{1,3}[.)])\s+)*+((?=.*[\p{L}\p{N}]).*?)\s*")


def shifted(span: Span, by: int) -> Span:
    return span[0] + by, span[1] + by


def without(text: str, spans: Iterable[Span]) -> str:
    """The text with those spans cut out. They may overlap."""
    kept = ""
    at = 0
    for start, end in sorted(spans):
        kept += text[at:start]
        at = max(at, end)
    return kept + text[at:]


class Assembled(NamedTuple):
    text: str
    context: Span


def asking(question: str) -> str:
    return f"Question: {question}\nAnswer:"


def assemble(context: str, request: str, lead_in: str = LEAD_IN) -> Assembled:
    """A prompt made of a lead-in, the context, and what is asked about it."""
    text = f"{lead_in}{context}\n\n{request}"
    return Assembled(text, (len(lead_in), len(lead_in) + len(context)))


def sentence_spans(text: str, within: Span | None = None) -> list[Span]:
    """Each sentence's characters, without the white space around it."""
    return list(sentences_in(text, within))


def sentences_in(text: str, within: Span | None = None) -> Iterator[Span]:
    """The spans of `sentence_spans`, found only as far as they are asked for."""
    for start, end in _blocks(text, *(within or (0, len(text)))):
        found = sentencex.get_sentence_boundaries("en", _masked(text[start:end]))
        cuts = [start, *(start + sentence["start_index"] for sentence in found[1:]), end]
        for first, last in pairwise(cuts):
            sentence = text[first:last]
            if sentence.strip():
                yield last - len(sentence.lstrip()), first + len(sentence.rstrip())


def _blocks(text: str, start: int, end: int) -> Iterator[Span]:
    """Paragraphs, headings and list items. The lines of wrapped prose stay together."""
    line_start = start
    for gap in _LINE_BREAK.finditer(text, start, end):
        is_blank_line = len(f"{gap[0]}.".splitlines()) > 2
        is_short = gap.start() - line_start < _WRAPPED
        runs_on = text[gap.end() : gap.end() + 1].islower()
        if is_blank_line or _LIST_ITEM.match(text, gap.end()) or (is_short and not runs_on):
            yield start, gap.start()
            start = gap.end()
        line_start = gap.end()
    yield start, end


def _masked(block: str) -> str:
    def stop_after_the_quote(match: regex.Match[str]) -> str:
        stop, quotes, goes_on = match.groups()
        return _BLANK * len(quotes) + (_BLANK if goes_on else stop)

    if marker := _LIST_ITEM.match(block):  # the full stop of "1." ends no sentence
        block = marker[0].replace(".", ")") + block[marker.end() :]
    block = _QUOTED_END.sub(stop_after_the_quote, _without_brackets(block))
    return _SPACES.sub(" ", _QUOTES.sub(_BLANK, block))


def _without_brackets(block: str) -> str:
    """The block with no brackets but those of asides. A closing one acts as a closing quote."""
    characters = list(_CLOSING.sub("»", _OPENING.sub(_BLANK, block)))
    for aside in _ASIDE.finditer(block):
        start, end = aside.span()
        characters[start] = block[start]
        characters[end - 1] = block[end - 1]
    return "".join(characters)


def statement_spans(reply: str) -> list[Span]:
    """The sentences of a reply in Markdown, without the marks of lists, quotes and headings.

    A block of code is one statement, and so is a row of a table. A line of marks alone is none.
    """
    prose = _INLINE_CODE.sub(lambda code: "X" * len(code[0]), reply)
    prose = _EMPHASIS.sub(lambda marks: '"' * len(marks[0]), prose)
    spans = []
    start = 0
    for whole in _IN_ONE_PIECE.finditer(reply):
        spans += [*sentence_spans(prose, (start, whole.start())), whole.span("body")]
        start = whole.end()
    spans += sentence_spans(prose, (start, len(reply)))
    statements = []
    for first, end in spans:
        if body := _BODY.fullmatch(reply, first, end):
            statements.append(body.span(1))
    return statements or sentence_spans(reply)
