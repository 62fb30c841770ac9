"""Text to tokens and back, with character positions. Nothing is ever truncated."""

from dataclasses import dataclass
from functools import cached_property
from os.path import commonprefix

from locos_tl.errors import InputError, ModelError
from locos_tl.model import internals
from locos_tl.model.network import Network
from locos_tl.model.stream import Tokens

Span = tuple[int, int]

THINK_OPEN = "<think>"
THINK_CLOSE = "</think>"
_END_OF_TURN = ("<|im_end|>", "<|eot_id|>", "<|end|>", "<end_of_turn>", "<|endoftext|>")


def opens_thinking(prompt: str) -> bool:
    """Whether what follows the prompt is inside a thinking block."""
    return prompt.rstrip().endswith(THINK_OPEN)


@dataclass(frozen=True)
class Encoded:
    """A text, its tokens, and the characters that each covers."""

    text: str
    tokens: list[int]
    offsets: list[Span]

    def overlapping(self, *spans: Span) -> list[int]:
        """The indices of the tokens that overlap any of the spans."""
        return [
            index
            for index, (start, end) in enumerate(self.offsets)
            if any(start < high and end > low for low, high in spans)
        ]

    def pieces(self) -> list[str]:
        """The text, cut into a piece for each token. A character goes to the last of its bytes."""
        cuts = [0]
        for (_, end), (next_start, _) in zip(self.offsets, self.offsets[1:], strict=False):
            cuts.append(max(cuts[-1], min(end, next_start)))
        cuts.append(len(self.text))
        return [self.text[cuts[i] : cuts[i + 1]] for i in range(len(self.tokens))]


class Codec:
    """The model's tokenizer, used in one way throughout."""

    def __init__(self, net: Network) -> None:
        self.net = net
        self.tokenizer = net.model.tokenizer
        if not getattr(self.tokenizer, "is_fast", False):
            raise ModelError(
                f"{net.name} needs a fast Hugging Face tokenizer, to find the needle's tokens: "
                "load the model with one."
            )
        self.bos = self.tokenizer.bos_token_id if net.model.cfg.default_prepend_bos else None

    def plain(self, text: str) -> Encoded:
        """The text's own tokens, with no BOS or EOS added."""
        encoded = self.tokenizer(
            text, add_special_tokens=False, return_offsets_mapping=True, verbose=False
        )
        tokens = encoded["input_ids"]
        if tokens and max(tokens) >= self.net.d_vocab:
            raise InputError(
                f"The token {self.decode([max(tokens)])!r} has the id {max(tokens)}, and "
                f"{self.net.name} has embeddings for {self.net.d_vocab}: leave it out of the text, "
                "or resize the model's embeddings."
            )
        return Encoded(text, tokens, encoded["offset_mapping"])

    def encode(self, text: str) -> Encoded:
        """A prompt, by the model's BOS convention. Text that brings its BOS gets no second."""
        encoded = self.plain(text)
        if self.bos is None or encoded.tokens[:1] == [self.bos]:
            return encoded
        return Encoded(text, [self.bos, *encoded.tokens], [(0, 0), *encoded.offsets])

    def continuation(self, prompt: str, text: str) -> list[int]:
        """The tokens of `text` as it would be generated after the prompt's own tokens.

        Encoded alone, it could gain the space that some tokenizers put first.
        """
        return self.encode_reply(prompt, text).tokens

    def encode_reply(self, prompt: str, text: str) -> Encoded:
        """`continuation`, with the characters of `text` that each token covers."""
        for context in (prompt[-200:], "\n"):
            before = self.plain(context).tokens
            joined = self.plain(context + text)
            if joined.tokens[: len(before)] == before and len(joined.tokens) > len(before):
                shift = len(context)
                offsets = [(a - shift, b - shift) for a, b in joined.offsets[len(before) :]]
                return Encoded(text, joined.tokens[len(before) :], offsets)
        return self.plain(text)

    def require_fit(self, what: str, prompt: int, answer: int = 0) -> None:
        if prompt + answer > self.net.n_ctx:
            more = f" and its answer {answer} more" if answer else ""
            raise InputError(
                f"{what} has {prompt} tokens{more}, but the context of {self.net.name} holds "
                f"{self.net.n_ctx}. Nothing is truncated: shorten it, or use another model."
            )

    def decode(self, tokens: Tokens) -> str:
        return self.tokenizer.decode(list(tokens), clean_up_tokenization_spaces=False)

    def decode_reply(self, tokens: Tokens) -> str:
        """Tokens that follow other text. Decoded alone, they could lose their first space."""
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
        return Encoded(text, list(tokens), offsets)

    @cached_property
    def stop_tokens(self) -> frozenset[int]:
        added = self.tokenizer.get_added_vocab()
        stops = [self.tokenizer.eos_token_id, *self.net.backend.stop_tokens()]
        stops += [added.get(token) for token in _END_OF_TURN]
        return frozenset(token for token in stops if token is not None)

    @cached_property
    def can_think(self) -> bool:
        """Whether the model knows thinking blocks."""
        in_template = THINK_OPEN in str(self.tokenizer.chat_template)
        return in_template or THINK_OPEN in self.tokenizer.get_added_vocab()

    def chat(self, message: str, thinking: bool) -> str:
        """A user's message in the chat template, up to where the assistant starts."""
        if not self.tokenizer.chat_template:
            raise InputError(f"{self.net.name} has no chat template: use plain prompts with it.")
        options = {} if internals.has_own_bos(self.tokenizer) else {"bos_token": ""}
        text = self.tokenizer.apply_chat_template(
            [{"role": "user", "content": message}],
            tokenize=False,
            add_generation_prompt=True,
            enable_thinking=thinking,
            **options,
        )
        # `model.generate(text)` adds the BOS too, and would not notice that it is there already.
        return text if self.bos is None else text.removeprefix(self.tokenizer.bos_token)
