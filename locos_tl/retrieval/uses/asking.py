"""A user's prompt and its context, as the model is to read them."""

from collections.abc import Iterable, Sequence
from typing import Any

from locos_tl.data.trial import is_span, is_text, locate
from locos_tl.errors import InputError, as_list
from locos_tl.io.spans import Span
from locos_tl.model.text.tokenizer import Tokenizer

Context = str | Span | Sequence[str | Span]


def checked_text(name: str, text: Any) -> str:
    if not isinstance(text, str) or not text.strip():
        raise InputError(f"The {name} must be text and not empty, but is {text!r:.60}.")
    if not is_text(text):
        raise InputError(f"The {name} holds a lone surrogate, which is no character: remove it.")
    return text


def is_one_part(context: Context) -> bool:
    """Whether it is one text or span, and not a list of them."""
    return (
        isinstance(context, str) or is_span(as_list(context)) or not isinstance(context, Iterable)
    )


def context_spans(prompt: str, context: Context, what: str = "context") -> list[Span]:
    """Each part must be in the prompt exactly once."""
    parts = as_list(context)
    if is_span(parts):
        parts = [parts]
    if not parts:
        raise InputError("context is an empty list: give at least one part of the prompt.")
    return [locate(prompt, part, what) for part in parts]


def as_asked(
    tokenizer: Tokenizer, prompt: str, spans: Sequence[Span], chat: bool
) -> tuple[str, list[Span]]:
    """The text that the model reads, and where those parts of the prompt are in it."""
    if not chat:
        return prompt, list(spans)
    in_template = tokenizer.template.chat(prompt)
    return in_template.text, [in_template.moved(span) for span in spans]
