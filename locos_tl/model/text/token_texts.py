"""The text of each token of a prompt and its reply, for people to read."""

from collections import Counter
from typing import NamedTuple

from locos_tl.io.spans import Span
from locos_tl.model.text.tokenizer import Encoded, Tokenizer
from locos_tl.model.view.protocol import Tokens


class TokenText(NamedTuple):
    text: str  # all of them add up to the whole text
    span: Span  # the characters that the token covers
    label: str  # names it also where it is a few bytes of one character


def token_texts(tokenizer: Tokenizer, prompt: Encoded, reply: Tokens) -> list[TokenText]:
    """Spans count from the start of the prompt. A BOS that we added covers no character."""
    texts = _texts(prompt, 0) + _texts(tokenizer.locate(reply), len(prompt.text))
    if texts[0].span == (0, 0):
        bos = tokenizer.decode(prompt.tokens[:1])
        texts[0] = TokenText(bos, (0, 0), repr(bos))
    return texts


def _texts(encoded: Encoded, shift: int) -> list[TokenText]:
    offsets = [(start, end) for start, end in encoded.offsets.tolist()]
    parts = Counter(offsets)
    seen: Counter[Span] = Counter()
    texts = []
    for piece, (start, end) in zip(encoded.pieces(), offsets, strict=True):
        seen[start, end] += 1
        covered = encoded.text[start:end]
        if covered and parts[start, end] > 1:
            label = f"{covered!r}, part {seen[start, end]} of {parts[start, end]}"
        elif covered and not piece:
            label = f"part of {covered!r}"
        else:
            label = repr(piece)
        texts.append(TokenText(piece, (start + shift, end + shift), label))
    return texts
