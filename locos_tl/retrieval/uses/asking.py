"""A user's prompt and its context, as the model is to read them."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from locos_tl.errors import InputError
from locos_tl.model.text import Codec, Encoded, Span
from locos_tl.retrieval.data.trial import is_span, is_text, locate

Context = str | Span | Sequence[str | Span]


def checked_text(name: str, text: Any) -> str:
    if not isinstance(text, str) or not text.strip():
        raise InputError(f"The {name} must be text and not empty, but is {text!r:.60}.")
    if not is_text(text):
        raise InputError(f"The {name} holds a lone surrogate, which is no character: remove it.")
    return text


def is_one_part(context: Context) -> bool:
    return isinstance(context, str) or is_span(context) or not isinstance(context, Sequence)


def context_spans(prompt: str, context: Context, what: str = "context") -> list[Span]:
    """Each part must be in the prompt exactly once."""
    parts: Sequence[Any] = [context] if is_one_part(context) else context
    if not parts:
        raise InputError("context is an empty list: give at least one part of the prompt.")
    return [locate(prompt, part, what) for part in parts]


@dataclass(frozen=True)
class Asked:
    """`encoded` may have a chat template around the prompt, whose characters move by `shift`."""

    encoded: Encoded
    shift: int

    def moved(self, spans: Sequence[Span]) -> list[Span]:
        return [(start + self.shift, end + self.shift) for start, end in spans]


def asked(codec: Codec, prompt: str, chat: bool) -> Asked:
    text = prompt
    shift = 0
    if chat:
        text = codec.chat(prompt, thinking=False)
        body = prompt.strip()  # templates may trim it
        if body not in text:
            raise InputError(
                "The chat template rewrites this prompt: apply it yourself, and drop chat."
            )
        shift = text.rindex(body) - prompt.index(body)
    encoded = codec.encode(text)
    codec.require_fit("The prompt", len(encoded.tokens), 1)
    return Asked(encoded, shift)


def without(text: str, spans: Sequence[Span]) -> str:
    """The text with those spans cut out. They may overlap."""
    kept = ""
    at = 0
    for start, end in sorted(spans):
        kept += text[at:start]
        at = max(at, end)
    return kept + text[at:]
