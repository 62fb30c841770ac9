"""A reply as it is generated: its thinking block, its text, and where it ends."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal, get_args

from locos_tl.defaults import MAX_NEW_TOKENS, THINKING_BUDGET
from locos_tl.errors import InputError, one_of, warn, whole_number
from locos_tl.model import Tokens
from locos_tl.model.text.template import Tags
from locos_tl.model.text.tokenizer import Encoded, Tokenizer

# A reply always ends at a stop token. It may also end with its first line of text, or, as in the
# LOCOS authors' code, at a token that is a newline and nothing else.
ReplyEnd = Literal["line", "newline token", "stop token"]


@dataclass(frozen=True)
class Limits:
    """How many tokens a reply may take, how many the thinking block before it, and its end."""

    max_new_tokens: int = MAX_NEW_TOKENS
    thinking_budget: int = THINKING_BUDGET
    end_at: ReplyEnd = "line"

    def __post_init__(self) -> None:
        whole_number("max_new_tokens", self.max_new_tokens, 1)
        whole_number("thinking_budget", self.thinking_budget)
        one_of("end_at", self.end_at, get_args(ReplyEnd))


class Reply:
    """Generated tokens, up to the reply's end, a limit or the end of the model's context."""

    def __init__(self, tokenizer: Tokenizer, limits: Limits, prompt: Encoded) -> None:
        self.tokenizer = tokenizer
        self.limits = limits
        self.prompt = prompt
        self.tokens: list[int] = []  # with the thinking block, without the stop token
        self.start = 0  # the first token after the thinking block
        self.done = False
        self.stopped = False  # by a stop token
        self.cut_off = False  # by a limit
        self.out_of_room = False  # that limit is the context, or the length that `pinned` allows
        self._block = tokenizer.template.open_block(prompt.text)  # that it is in
        self._recent = ""  # the text since the start of the thinking block, or since its end

    @property
    def thinking(self) -> bool:
        return self._block is not None

    @property
    def text(self) -> str:
        """The reply's text: without the thinking block, and with any leading blank lines."""
        text = self.tokenizer.decode_reply(self.tokens[self.start :])
        if self.limits.end_at != "line":
            return text
        blank = len(text) - len(text.lstrip())
        return text[:blank] + text[blank:].partition("\n")[0]

    @property
    def last_token(self) -> int:
        """The last token, which the model has yet to read."""
        return (self.tokens or self.prompt.tokens)[-1]

    @property
    def read(self) -> int:
        """How many tokens the model has read: all before the last."""
        return len(self.prompt.tokens) + len(self.tokens) - 1

    def add(self, token: int) -> None:
        if token in (self.tokenizer.end_tokens if self.thinking else self.tokenizer.stop_tokens):
            self.stopped = True
            self.done = True
            return
        self.tokens.append(token)
        piece = self.tokenizer.decode([token])
        self._recent += piece
        self._block = self._block or self._opened_block()
        if self._block:
            self._think(self._block)
        elif self.start and not self._recent.strip():
            self._skip_blank()
        elif self._ends_with(piece):
            self.done = True
            return
        else:
            self.cut_off = len(self.tokens) - self.start >= self.limits.max_new_tokens
        if not self.cut_off and self.read + 1 >= self.tokenizer.view.reply_limit:
            self.cut_off = self.out_of_room = True
        self.done = self.cut_off

    def reopened(self) -> bool:
        """Let the reply go on if it stopped only where the rotary frequencies change.

        The caller must then read all of it again, pinned to a greater length.
        """
        if not self.out_of_room or self.read + 1 >= self.tokenizer.view.n_ctx:
            return False
        self.done = self.cut_off = self.out_of_room = False
        return True

    def _opened_block(self) -> Tags | None:
        start = self._recent.lstrip()
        return next(
            (x for x in self.tokenizer.template.blocks if start.startswith(x.opening)), None
        )

    def _think(self, block: Tags) -> None:
        self.start = len(self.tokens)
        if block.closing in self._recent:
            self._block = None
            self._recent = ""
        else:
            self.cut_off = len(self.tokens) >= self.limits.thinking_budget

    def _skip_blank(self) -> None:
        """White space after the thinking block belongs to the block."""
        self.start = len(self.tokens)
        self._recent = ""
        self.cut_off = self.start > self.limits.thinking_budget + self.limits.max_new_tokens

    def _ends_with(self, piece: str) -> bool:
        if self.limits.end_at == "line":
            return "\n" in self._recent.lstrip()
        return self.limits.end_at == "newline token" and piece == "\n"

    def verify(self, draft: Tokens, predicted: Iterable[int]) -> None:
        """Take a forced pass's predictions for as long as greedy decoding would have made them.

        `predicted[i]` is the model's choice after `draft[:i]`.
        """
        for guess, token in zip([*draft, None], predicted, strict=False):
            self.add(token)
            if self.done or token != guess:
                return

    def require_answer(self) -> None:
        """Refuse a reply that has no answer, for a caller with no verdict to record that."""
        if self.out_of_room:
            warn(
                f"The reply was cut off after {len(self.tokens):,} tokens, where the model's "
                f"context of {self.tokenizer.view.n_ctx:,} ends."
            )
        if self.thinking and self.stopped:
            raise InputError("The model stopped inside its thinking block, and gave no reply.")
        if self.thinking:
            raise InputError(
                f"The model was still thinking after {len(self.tokens):,} tokens, and gave no "
                "reply: raise thinking_budget (--thinking-budget), as far as its context allows."
            )
