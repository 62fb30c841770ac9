"""The one way in which we put a prompt together."""

from typing import NamedTuple

from locos_tl.io.spans import Span

# Most heads rest their attention on a prompt's first token, so that token must never be evidence.
LEAD_IN = "Read the text.\n\n"
BRIEF_LEAD_IN = "Read the text, then answer the question in a few words.\n\n"
INSTRUCTION_LEAD_IN = "Follow the instruction.\n\n"


class Assembled(NamedTuple):
    text: str
    context: Span


def asking(question: str) -> str:
    return f"Question: {question}\nAnswer:"


def assemble(context: str, request: str, lead_in: str = LEAD_IN) -> Assembled:
    """A lead-in, the context, and what is asked about it."""
    text = f"{lead_in}{context}\n\n{request}"
    return Assembled(text, (len(lead_in), len(lead_in) + len(context)))
