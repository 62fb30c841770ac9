"""A row's fields as text, and the layouts of the hallucination data sets."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from locos_tl.errors import InputError
from locos_tl.io.tables import Written, listed

Fields = Mapping[str, Any]


def required(fields: Fields, name: str) -> Any:
    if fields.get(name) is None:
        raise InputError(f"No {name!r} field, or an empty one: fill it in, or remove the row.")
    return fields[name]


def as_text(value: Any, name: str) -> str:
    """Numbers as they were written."""
    if isinstance(value, Written):
        return value.text
    if isinstance(value, str) or type(value) is int:
        return str(value)
    raise InputError(
        f"The {name} must be text, but is {value!r:.40}: quote it, or read the table with "
        "dtype=str and keep_default_na=False."
    )


def text_of(fields: Fields, name: str) -> str:
    if not (text := as_text(required(fields, name), name).strip()):
        raise InputError(f"The {name} is empty: fill it in, or remove the row.")
    return text


def as_texts(value: Any, name: str) -> list[str]:
    """One text or a list of them. In a table, `["a", "b"]` is a list and `[1, 2]` is text."""
    items = listed(value)
    if isinstance(value, str) and not (items and all(isinstance(item, str) for item in items)):
        items = [] if items == [] else value
    return [
        as_text(x, name).strip() for x in (items if isinstance(items, (list, tuple)) else [items])
    ]


def asked(context: str, question: str) -> str:
    return f"{context}\n\n" * bool(context) + f"Question: {question}\nAnswer:"


class Grounded(NamedTuple):
    """A format with one passage of evidence, a right response and a hallucinated one."""

    name: str
    evidence: str
    request: str | None
    form: str  # of the text after the evidence
    right: str
    wrong: str

    @property
    def fields(self) -> str:
        return " ".join(filter(None, (self.evidence, self.request, self.right)))

    def prompt(self, fields: Fields) -> tuple[str, str]:
        """The prompt, and the evidence that it starts with."""
        passage = " ".join(as_texts(required(fields, self.evidence), self.evidence))
        request = text_of(fields, self.request) if self.request else ""
        return f"{passage}\n\n{self.form.format(request)}", passage


GROUNDED = (
    Grounded(
        "halueval", "knowledge", "question", asked("", "{}"), "right_answer", "hallucinated_answer"
    ),
    Grounded(
        "halueval",
        "knowledge",
        "dialogue_history",
        "{}\nResponse:",
        "right_response",
        "hallucinated_response",
    ),
    Grounded("halueval", "document", None, "Summary:", "right_summary", "hallucinated_summary"),
    Grounded(
        "medhallu", "knowledge", "question", asked("", "{}"), "ground_truth", "hallucinated_answer"
    ),
)
