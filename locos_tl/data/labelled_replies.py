"""Replies of which someone has said what their sources support: RAGTruth's, or a plain table."""

import json
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from locos_tl.data.trial import is_span
from locos_tl.errors import InputError, located
from locos_tl.io.fields import Fields, as_text, is_blank, structured
from locos_tl.io.rows import Expected, Row, make_row
from locos_tl.io.sources import ReadOptions, open_rows
from locos_tl.io.spans import Span

_SOURCES = ("source", "source_info", "context", "passages")
_REPLIES = ("response", "reply", "answer", "statement")
_LABELS = ("labels", "supported", "unsupported", "hallucinated", "label")
_VERDICTS = {"supported": True, "unsupported": False, "hallucinated": False}
_TRUTH = dict.fromkeys(["true", "yes", "1", "1.0"], True)
_TRUTH |= dict.fromkeys(["false", "no", "0", "0.0"], False)
_EXPECTED = Expected(
    lambda names: "source_id" in names or bool(names & set(_SOURCES) and len(names) > 1),
    "context, reply and supported, with an optional question; or RAGTruth's source and responses",
)
_SOURCE_FILE = "source_info.jsonl"
_RESPONSE_FILE = "response.jsonl"


class LabelledReply(NamedTuple):
    """`verdict` is whether the whole reply is supported, or else its unsupported spans."""

    where: str
    context: str
    question: str | None
    reply: str
    verdict: bool | list[Span]


def read_labelled(source: Any) -> tuple[str, list[LabelledReply]]:
    """The data's name, and its replies."""
    name, rows = _rows(source)
    replies = []
    for where, fields in rows:
        with located(where):
            replies += _replies_in(where, fields)
    if not replies:
        raise InputError(f"{name} holds no replies: each row needs {_EXPECTED.fields}.")
    return Path(name).name, replies


def _rows(source: Any) -> tuple[str, list[Row]]:
    """RAGTruth's own two files are named by their folder, or by either of them."""
    if isinstance(source, (str, Path)):
        path = Path(source).expanduser()
        folder = path.parent if path.name in (_SOURCE_FILE, _RESPONSE_FILE) else path
        if (folder / _SOURCE_FILE).is_file():
            return "RAGTruth", list(_joined(folder))
    name, rows, _ = open_rows(source, _EXPECTED, ReadOptions())
    return name, list(rows)


def _joined(folder: Path) -> Iterator[Row]:
    rows = open_rows(folder / _SOURCE_FILE, _EXPECTED, ReadOptions()).rows
    sources = {str(fields.get("source_id")): fields.get("source_info") for _, fields in rows}
    for where, fields in open_rows(folder / _RESPONSE_FILE, _EXPECTED, ReadOptions()).rows:
        key = str(fields.get("source_id"))
        if key not in sources:
            raise InputError(f"{where}: the source_id {key!r} is not in {_SOURCE_FILE}.")
        yield Row(where, fields | {"source_info": sources[key]})


def _first(fields: Fields, names: tuple[str, ...]) -> tuple[str, Any]:
    for name in names:
        if not is_blank(fields.get(name)):
            return name, fields[name]
    raise InputError(f"No {' or '.join(names)}: each row needs {_EXPECTED.fields}.")


def _replies_in(where: str, fields: Fields) -> list[LabelledReply]:
    context, question = _context_and_question(fields)
    several = structured(fields.get("responses"))
    if several is None:
        return [LabelledReply(where, context, question, *_reply_and_verdict(fields))]
    if not isinstance(several, list) or not all(isinstance(one, Mapping) for one in several):
        raise InputError("responses must be a list, each with a response and its labels.")
    replies = []
    for number, one in enumerate(several, 1):
        own = make_row(f"{where}, response {number}", one.items())
        replies.append(LabelledReply(own.where, context, question, *_reply_and_verdict(own.fields)))
    return replies


def _context_and_question(fields: Fields) -> tuple[str, str | None]:
    name, source = _first(fields, _SOURCES)
    parts = structured(source)
    if isinstance(parts, Mapping) and "passages" in parts:
        return _context_and_question(parts)
    if isinstance(parts, Mapping):  # a record, to be put into words
        source = json.dumps(parts, ensure_ascii=False)
    elif isinstance(parts, list) and all(isinstance(part, str) for part in parts):
        source = "\n\n".join(parts)
    question = fields.get("question")
    return as_text(source, name), None if is_blank(question) else as_text(question, "question")


def _reply_and_verdict(fields: Fields) -> tuple[str, bool | list[Span]]:
    reply = as_text(_first(fields, _REPLIES)[1], "reply")
    _first(fields, _LABELS)  # refuses a row with none
    names = [name for name in _LABELS if not is_blank(fields.get(name))]
    verdicts = [_verdict(name, fields[name], reply) for name in names]
    faults = [span for verdict in verdicts if isinstance(verdict, list) for span in verdict]
    of_the_whole = {verdict for verdict in verdicts if isinstance(verdict, bool)}
    if True in of_the_whole and (faults or False in of_the_whole):
        raise InputError(f"The fields {' and '.join(names)} contradict each other: mend one.")
    return reply, faults if faults or not of_the_whole else of_the_whole.pop()


def _verdict(name: str, label: Any, reply: str) -> bool | list[Span]:
    """Whether the whole reply is supported, or else its unsupported spans."""
    if isinstance(structured(label), list):
        return [_span(one, reply) for one in structured(label)]
    word = str(label).strip().lower()
    if word in _VERDICTS:
        return _VERDICTS[word]
    if word in _TRUTH and name in _VERDICTS:
        return _TRUTH[word] == _VERDICTS[name]
    raise InputError(
        f"The {name} {label!r:.40} does not say whether the reply is supported: name the column "
        "supported or hallucinated, and fill it with true and false."
    )


def _span(label: Any, reply: str) -> Span:
    ends: Any = [label.get("start"), label.get("end")] if isinstance(label, Mapping) else label
    if not is_span(ends) or not 0 <= ends[0] <= ends[1] <= len(reply):
        raise InputError(
            f"The label {label!r:.60} needs a start and an end inside its reply of {len(reply)} "
            "characters."
        )
    return int(ends[0]), int(ends[1])
