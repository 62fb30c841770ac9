"""Greedy decoding of one-line replies, in batches."""

from collections.abc import Sequence
from dataclasses import dataclass

from locos_tl.errors import whole_number
from locos_tl.model.stream import Stream, Tokens
from locos_tl.model.text import Codec

_OPEN, _CLOSE = "<think>", "</think>"


@dataclass(frozen=True)
class Limits:
    """How many tokens a reply may take, and how many the thinking block before it."""

    max_new_tokens: int = 50
    thinking_budget: int = 1024

    def __post_init__(self) -> None:
        whole_number("max_new_tokens", self.max_new_tokens, 1)
        whole_number("thinking_budget", self.thinking_budget)


class Reply:
    """Generated tokens, up to a newline, a stop token, a limit or the end of the context."""

    def __init__(self, codec: Codec, limits: Limits, prompt: str, prompt_length: int) -> None:
        self.codec, self.limits = codec, limits
        self.tokens: list[int] = []  # with the thinking block, without the stop token
        self.start = 0  # the first token after the thinking block
        self.done = False
        self.stopped = False  # by a stop token
        self.thinking = prompt.rstrip().endswith(_OPEN)
        self.prompt_length = prompt_length
        self._recent = ""

    @property
    def text(self) -> str:
        return self.codec.decode(self.tokens[self.start :]).partition("\n")[0]

    def add(self, token: int) -> None:
        if token in self.codec.stop_tokens:
            self.done = self.stopped = True
            return
        self.tokens.append(token)
        self._recent += self.codec.decode([token])
        if not self.start and self._recent.lstrip().startswith(_OPEN):
            self.thinking = True
        if self.thinking:
            self.start = len(self.tokens)
            if _CLOSE in self._recent:
                self.thinking, self._recent = False, ""
            else:
                self.done = len(self.tokens) >= self.limits.thinking_budget
        elif self.start and not self._recent.strip():  # blank lines after the block
            self.start, self._recent = len(self.tokens), ""
            self.done = self.start > self.limits.thinking_budget + self.limits.max_new_tokens
        else:
            length = len(self.tokens) - self.start
            self.done = "\n" in self._recent or length >= self.limits.max_new_tokens
        self.done |= self.prompt_length + len(self.tokens) >= self.codec.net.n_ctx

    def verify(self, draft: Tokens, predicted: Tokens) -> None:
        """Take a forced pass's predictions for as long as greedy decoding would have made them.

        `predicted[i]` is the model's choice after `draft[:i]`.
        """
        for guess, token in zip([*draft, None], predicted, strict=True):
            self.add(token)
            if self.done or token != guess:
                return


def finish(batch: Stream, replies: Sequence[Reply]) -> None:
    """Decode until every reply is done, dropping rows as they end. `batch` is left as it was.

    Each row must have read its prompt and all but the last token of its reply; it may have read
    other tokens after those.
    """
    while active := [(row, reply) for row, reply in enumerate(replies) if not reply.done]:
        batch = Stream.stack(
            [batch.row(row, r.prompt_length + len(r.tokens) - 1) for row, r in active]
        )
        replies = [reply for _, reply in active]
        while not any(reply.done for reply in replies):
            logits = batch.feed([reply.tokens[-1:] for reply in replies], [0])
            for reply, token in zip(replies, logits[:, 0].argmax(-1).tolist(), strict=True):
                reply.add(token)
