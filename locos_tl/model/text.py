"""Text to tokens and back, with character positions. Nothing is ever truncated."""

from dataclasses import dataclass
from functools import cached_property
from os.path import commonprefix

from locos_tl.errors import InputError, ModelError
from locos_tl.model.network import Network
from locos_tl.model.stream import Tokens

Span = tuple[int, int]

_END_OF_TURN = ("<|im_end|>", "<|eot_id|>", "<|end|>", "<end_of_turn>", "<|endoftext|>")


@dataclass(frozen=True)
class Encoded:
    """Tokens, and the characters that each covers."""

    tokens: list[int]
    offsets: list[Span]

    def overlapping(self, *spans: Span) -> list[int]:
        """The indices of the tokens that overlap any of the spans."""
        return [
            index
            for index, (start, end) in enumerate(self.offsets)
            if any(start < high and end > low for low, high in spans)
        ]


class Codec:
    """The model's tokenizer, used in one way throughout."""

    def __init__(self, net: Network) -> None:
        self.net, self.tokenizer = net, net.model.tokenizer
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
        return Encoded(encoded["input_ids"], encoded["offset_mapping"])

    def encode(self, text: str) -> Encoded:
        """A prompt, by the model's BOS convention. Text that brings its BOS gets no second."""
        encoded = self.plain(text)
        if self.bos is None or encoded.tokens[:1] == [self.bos]:
            return encoded
        return Encoded([self.bos, *encoded.tokens], [(0, 0), *encoded.offsets])

    def continuation(self, prompt: str, text: str) -> list[int]:
        """The tokens of `text` as it would be generated after the prompt's own tokens.

        Encoded alone, it could gain the space that some tokenizers put first.
        """
        for context in (prompt[-200:], "\n"):
            before, joined = self.plain(context).tokens, self.plain(context + text).tokens
            if joined[: len(before)] == before and len(joined) > len(before):
                return joined[len(before) :]
        return self.plain(text).tokens

    def require_fit(self, what: str, prompt: int, answer: int = 0) -> None:
        if prompt + answer > self.net.n_ctx:
            more = f" and its answer {answer} more" if answer else ""
            raise InputError(
                f"{what} has {prompt} tokens{more}, but the context of {self.net.name} holds "
                f"{self.net.n_ctx}. Nothing is truncated: shorten it, or use another model."
            )

    def decode(self, tokens: Tokens) -> str:
        return self.tokenizer.decode(list(tokens), clean_up_tokenization_spaces=False)

    def locate(self, tokens: Tokens) -> Encoded:
        """Where generated tokens lie in their decoded text. Bytes of a character all cover it."""
        text, start, offsets = self.decode(tokens), 0, []
        for count in range(1, len(tokens) + 1):
            so_far = self.decode(tokens[:count])
            whole = max(start, len(commonprefix([so_far, text])))
            offsets.append((start, whole + (not text.startswith(so_far))))
            start = whole
        return Encoded(list(tokens), offsets)

    def pieces(self, tokens: Tokens) -> list[str]:
        """Each token's text, in context. A character goes to the last of its bytes."""
        pieces, shown = [], 0
        for index in range(len(tokens)):
            context = max(0, shown - 1)
            before, text = (self.decode(tokens[context:end]) for end in (shown, index + 1))
            if text.endswith("\ufffd") and index - shown < 3:
                pieces.append("")
                continue
            pieces.append(
                text[len(before) :]
                if text.startswith(before)
                else self.decode(tokens[shown : index + 1])
            )
            shown = index + 1
        return pieces

    @cached_property
    def stop_tokens(self) -> frozenset[int]:
        configured = getattr(getattr(self.net.inner, "generation_config", None), "eos_token_id", [])
        added = self.tokenizer.get_added_vocab()
        stops = [self.tokenizer.eos_token_id, *(added.get(token) for token in _END_OF_TURN)]
        stops += configured if isinstance(configured, list) else [configured]
        return frozenset(token for token in stops if token is not None)

    def chat(self, message: str, thinking: bool) -> str:
        """A user's message in the chat template, up to where the assistant starts."""
        if not self.tokenizer.chat_template:
            raise InputError(f"{self.net.name} has no chat template: use plain prompts with it.")
        text = self.tokenizer.apply_chat_template(
            [{"role": "user", "content": message}],
            tokenize=False,
            add_generation_prompt=True,
            enable_thinking=thinking,
        )
        # `model.generate(text)` adds the BOS too, and would not notice that it is there already.
        return text if self.bos is None else text.removeprefix(self.tokenizer.bos_token)
