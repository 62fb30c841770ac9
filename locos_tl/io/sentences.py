"""Where the sentences of a text are, in any language."""

import re

import chardet
import sentencex

Span = tuple[int, int]

_OTHER_SPACES = re.compile(r"[^\S\n]")  # sentencex crashes on a no-break space after an initial


def sentence_spans(whole: str, within: Span | None = None) -> list[Span]:
    """Each sentence's characters, without the white space around it."""
    start, end = within or (0, len(whole))
    text = whole[start:end]
    language = chardet.detect(text.encode())["language"] or "en"
    spans = []
    for sentence in sentencex.segment(language, _OTHER_SPACES.sub(" ", text)):
        if sentence.strip():
            first = start + len(sentence) - len(sentence.lstrip())
            spans.append((first, start + len(sentence.rstrip())))
        start += len(sentence)
    return spans
