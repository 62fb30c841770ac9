"""Text to tokens and back, with character positions. Nothing is ever truncated."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from os.path import commonprefix
from typing import NamedTuple

import numpy as np
from jaxtyping import Int

from locos_tl.errors import InputError, ModelError
from locos_tl.io.text import Span
from locos_tl.model import Tokens
from locos_tl.model.text.template import Template
from locos_tl.model.view.model_view import ModelView


@dataclass(frozen=True, eq=False)
class Encoded:
    """A text, its tokens, and the characters that each covers."""

    text: str
    tokens: list[int]
    offsets: Int[np.ndarray, "token 2"]

    def tokens_in(self, span: Span) -> range:
        """The indices of the tokens that overlap a span."""
        first = self.offsets[:, 1].searchsorted(span[0], side="right")
        stop = self.offsets[:, 0].searchsorted(span[1], side="left")
        return range(first, stop) if span[0] < span[1] else range(0)

    def overlapping(self, *spans: Span) -> list[int]:
        """The indices of the tokens that overlap any of several spans."""
        return sorted({index for span in spans for index in self.tokens_in(span)})

    def after(self, tokens: Tokens) -> "Encoded":
        """This text with tokens in front that cover no character, such as a BOS."""
        offsets = np.concatenate([_as_offsets([(0, 0)] * len(tokens)), self.offsets])
        return Encoded(self.text, [*tokens, *self.tokens], np.asfortranarray(offsets))

    def pieces(self) -> list[str]:
        """The text, cut into a piece for each token. A character goes to the last of its bytes."""
        cuts = [0]
        for (_, end), (next_start, _) in pairwise(self.offsets.tolist()):
            cuts.append(max(cuts[-1], min(end, next_start)))
        cuts.append(len(self.text))
        return [self.text[cuts[i] : cuts[i + 1]] for i in range(len(self.tokens))]


def _as_offsets(spans: Sequence[Span]) -> Int[np.ndarray, "token 2"]:
    """Column by column in memory, as each is searched on its own."""
    return np.asfortranarray(np.array(spans, dtype=np.int64).reshape(-1, 2))


class Tokenizer:
    """The model's tokenizer, used in one way throughout. `hf` is the one of `transformers`."""

    def __init__(self, view: ModelView) -> None:
        self.view = view
        self.hf = view.model.tokenizer
        if not getattr(self.hf, "is_fast", False):
            raise ModelError(
                f"{view.name} needs a fast Hugging Face tokenizer, to find the needle's tokens: "
                "load the model with one."
            )
        self.bos = self.hf.bos_token_id if view.model.cfg.default_prepend_bos else None
        self.template = Template(self.hf, view.name, adds_bos=self.bos is not None)

    def plain(self, text: str) -> Encoded:
        """The text's own tokens, with no BOS or EOS added."""
        encoded = self.hf(
            text, add_special_tokens=False, return_offsets_mapping=True, verbose=False
        )
        tokens = encoded["input_ids"]
        if tokens and max(tokens) >= self.view.d_vocab:
            raise InputError(
                f"The token {self.decode([max(tokens)])!r} has the id {max(tokens)}, and "
                f"{self.view.name} has embeddings for {self.view.d_vocab}: leave it out of the "
                "text, or resize the model's embeddings."
            )
        return Encoded(text, tokens, _as_offsets(encoded["offset_mapping"]))

    def encode(self, text: str) -> Encoded:
        """A prompt, by the model's BOS convention. Text that brings its BOS gets no second."""
        encoded = self.plain(text)
        if self.bos is None or encoded.tokens[:1] == [self.bos]:
            return encoded
        return encoded.after([self.bos])

    def encode_reply(self, prompt: str, text: str) -> Encoded:
        """`text` as it would be generated after the prompt's own tokens.

        Encoded alone, it could gain the space that some tokenizers put first.
        """
        for context in (prompt[-200:], "\n") if text else ():
            before = self.plain(context).tokens
            joined = self.plain(context + text)
            if joined.tokens[: len(before)] == before and len(joined.tokens) > len(before):
                offsets = (joined.offsets[len(before) :] - len(context)).clip(min=0)
                return Encoded(text, joined.tokens[len(before) :], offsets)
        return self.plain(text)

    def require_fit(self, what: str, prompt: int, answer: int = 0) -> None:
        if prompt + answer > self.view.n_ctx:
            more = f" and its answer {answer} more" if answer else ""
            raise InputError(
                f"{what} has {prompt} tokens{more}, but the context of {self.view.name} holds "
                f"{self.view.n_ctx}. Nothing is truncated: shorten it, or use another model."
            )

    def decode(self, tokens: Tokens) -> str:
        return self.hf.decode(list(tokens), clean_up_tokenization_spaces=False)

    def decode_reply(self, tokens: Tokens) -> str:
        """The text of tokens that follow other text. Alone, they could lose a first space."""
        before = self.decode(self._some_text)
        joined = self.decode([*self._some_text, *tokens])
        return joined[len(before) :] if joined.startswith(before) else self.decode(tokens)

    @cached_property
    def _some_text(self) -> list[int]:
        return self.plain("a").tokens

    def locate(self, tokens: Tokens) -> Encoded:
        """Where generated tokens lie in their text. The bytes of a character all cover it."""
        text = self.decode_reply(tokens)
        offsets = []
        start = 0
        for count in range(1, len(tokens) + 1):
            so_far = self.decode_reply(tokens[:count])
            complete = max(start, len(commonprefix([so_far, text])))
            mid_character = not text.startswith(so_far)
            offsets.append((start, complete + 1 if mid_character else complete))
            start = complete
        return Encoded(text, list(tokens), _as_offsets(offsets))

    @cached_property
    def end_tokens(self) -> frozenset[int]:
        """The tokens after which the checkpoint writes nothing."""
        return frozenset({self.hf.eos_token_id, *self.view.backend.stop_tokens()} - {None})

    @cached_property
    def stop_tokens(self) -> frozenset[int]:
        """The tokens that end an answer, with the one that the template puts there."""
        end_of_turn = self.template.end_of_turn
        return self.end_tokens if end_of_turn is None else self.end_tokens | {end_of_turn}


class TokenText(NamedTuple):
    text: str  # all of them add up to the whole text
    span: Span  # the characters that the token covers
    label: str  # names it also where it is a few bytes of one character


def token_texts(tokenizer: Tokenizer, prompt: Encoded, reply: Tokens) -> list[TokenText]:
    """The text of each token of a prompt and its reply, for people to read. Spans count from the
    start of the prompt. A BOS that we added covers no character.
    """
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
