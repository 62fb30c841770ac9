"""Parts of a text, by their characters."""

from collections.abc import Iterable

Span = tuple[int, int]  # text[start:end]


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
