"""The hallucination data sets that have evidence. They give trials, and labelled responses."""

from typing import NamedTuple

from locos_tl.io.assembly import asking
from locos_tl.io.fields import Fields, as_texts, required, text_of

_QUESTION = asking("{}")


class Grounded(NamedTuple):
    """A format with one passage of evidence, a right response and a hallucinated one."""

    name: str
    evidence: str
    request: str | None
    form: str  # of the text after the evidence
    right: str
    wrong: str

    @property
    def fields(self) -> tuple[str, ...]:
        """Those that it is recognised by."""
        return tuple(name for name in (self.evidence, self.request, self.right) if name)

    def parts(self, fields: Fields) -> tuple[str, str]:
        """The evidence, and what is asked about it."""
        passage = " ".join(as_texts(required(fields, self.evidence), self.evidence))
        request = text_of(fields, self.request) if self.request else ""
        return passage, self.form.format(request)


HALUEVAL_QA = Grounded(
    "halueval", "knowledge", "question", _QUESTION, "right_answer", "hallucinated_answer"
)
GROUNDED = (
    HALUEVAL_QA,
    Grounded(
        "halueval",
        "knowledge",
        "dialogue_history",
        "{}\nResponse:",
        "right_response",
        "hallucinated_response",
    ),
    Grounded("halueval", "document", None, "Summary:", "right_summary", "hallucinated_summary"),
    Grounded("medhallu", "knowledge", "question", _QUESTION, "ground_truth", "hallucinated_answer"),
)
