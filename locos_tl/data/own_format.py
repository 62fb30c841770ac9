"""Our own layout of a trial in a table, and what the readers of all formats share."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

from locos_tl.data.haystack import Needle
from locos_tl.data.matching import find_needle
from locos_tl.data.trial import Trial, is_span, locate, marked
from locos_tl.data.trials import FORMAT_VERSION
from locos_tl.errors import InputError, excerpt
from locos_tl.io.containers import WindowsText
from locos_tl.io.files import Written, with_newlines
from locos_tl.io.rows import (
    Fields,
    Remarks,
    as_text,
    as_texts,
    is_blank,
    list_in,
    require_in_prompt,
    required,
    structured,
    text_of,
)
from locos_tl.io.text import Span, asking, assemble, shifted

_ALIAS_FIELDS = ("aliases", "answer_aliases", "answers")


@dataclass(frozen=True)
class NeedleChoice:
    """One reading of one file."""

    seed: int = 0
    first_name: bool = False  # of NoLiMa's characters, in place of a drawn one
    remarks: Remarks = field(default_factory=Remarks)


class Format(NamedTuple):
    name: str
    fields: tuple[str, ...]  # those that it is recognised by
    read: Callable[[Fields, NeedleChoice], Iterator[Trial] | Iterator[Needle]]


def id_of(fields: Fields) -> str | None:
    if is_blank(fields.get("id")):
        return None
    return str(getattr(fields["id"], "text", fields["id"]))


def one_or_several(aliases: list[str]) -> str | list[str]:
    """The answers without repeats: a list, or plain text if there is only one."""
    unique = list(dict.fromkeys(aliases))
    return unique[0] if len(unique) == 1 else unique


def read_ours(fields: Fields, reading: NeedleChoice) -> Iterator[Trial]:
    version = fields.get("version")
    saved = isinstance(version, int) and "meta" in fields  # by `Trials.save`
    if saved and fields["version"] > FORMAT_VERSION:
        raise InputError(
            f"Trial format version {version} is newer than this release: upgrade locos_tl."
        )
    if fields.get("prompt") or "context" not in fields:
        body = required(fields, "prompt")
        prompt = str(body) if isinstance(body, str) else body
        context = _context_in(str(prompt), fields)
        shift = 0
    else:
        body = required(fields, "context")
        passage = as_text(body, "context")
        prompt, span = assemble(passage, asking(text_of(fields, "question")))
        context = marked(prompt, span) if passage.strip() else None
        shift = span[0]
    needle = _needle(fields, str(prompt))
    if isinstance(body, WindowsText):
        needle = _with_spans(needle, partial(_recounted, text=body))
    if shift:
        needle = _after_the_lead_in(needle, prompt, shift)
    if saved and isinstance(fields.get("answer"), (str, list)):
        answer = fields["answer"]
    else:
        answer = _answer(fields, reading.remarks)
    meta = _meta(fields, reading.remarks)
    yield Trial(prompt, needle, answer, id=id_of(fields), meta=meta, context=context)


def _context_in(prompt: str, fields: Fields) -> str | Span | None:
    require_in_prompt(fields, "question", prompt)
    context = fields.get("context")
    if is_blank(context):
        return None
    if is_span(structured(context)):
        return marked(prompt, locate(prompt, tuple(structured(context)), "context"))
    if found := find_needle(str(context), prompt):
        return marked(prompt, found[0])
    require_in_prompt(fields, "context", prompt)
    return None


def _needle(fields: Fields, prompt: str) -> Any:
    # Only a file that we wrote may say that a trial has no needle; elsewhere it is an oversight.
    if fields.get("version") and "needle" in fields:
        needle = fields["needle"]
    else:
        needle = required(fields, "needle")
    if isinstance(needle, (int, Written)):
        needle = as_text(needle, "needle")
    if isinstance(needle, str):
        return str(needle) if needle.strip() in prompt else structured(str(needle))
    return needle


def _with_spans(needle: Any, change: Callable[[Span], Span]) -> Any:
    if is_span(needle):
        return change(needle)
    if isinstance(needle, (list, tuple)):
        return [change(part) if is_span(part) else part for part in needle]
    return needle


def _after_the_lead_in(needle: Any, prompt: str, shift: int) -> Any:
    """A row's spans count from the start of its context, and its texts are not in our words."""

    def moved(part: Any) -> str | Span:
        return marked(prompt, shifted(locate(prompt[shift:], part, "needle"), shift))

    if isinstance(needle, (list, tuple)) and needle and not is_span(needle):
        return [moved(part) for part in needle]
    return None if needle is None else moved(needle)


def _recounted(span: Span, text: WindowsText) -> Span:
    """The span, counted so that it marks whole words. In a cell with CRLF, a span counts each line
    end as two characters, unless the line ends were changed after it was counted.
    """
    start, end = span
    as_written = (
        len(with_newlines(text.as_written[:start])),
        len(with_newlines(text.as_written[:end])),
    )
    if as_written == (start, end):
        return as_written
    readings = [x for x in (as_written, (start, end)) if _marks_whole_words(text, *x)]
    if len(readings) != 1:
        raise InputError(
            f"The needle span {list(span)} is {excerpt(text[slice(*as_written)], 30)} if a CRLF "
            f"counts as two characters, and {excerpt(text[start:end], 30)} if as one: give the "
            "needle as text."
        )
    return readings[0]


def _marks_whole_words(text: str, start: int, end: int) -> bool:
    part = text[start:end]
    if not part or end > len(text) or part != part.strip():
        return False
    edges = (text[max(0, start - 1) : start] + part[0], part[-1] + text[end : end + 1])
    return not any(len(edge) == 2 and edge.isalnum() for edge in edges)


def _answer(fields: Fields, remarks: Remarks) -> str | list[str]:
    aliases = as_texts(required(fields, "answer"), "answer")
    for name in _ALIAS_FIELDS:
        cell = fields.get(name)
        if isinstance(structured(cell), Mapping):
            remarks.note(f"the {name} are not a list of texts, and are not used.")
            continue
        more = list_in(cell, name)
        if more == [str(cell).strip()] and any(mark in more[0] for mark in ",;"):
            remarks.note(f"the {name} were read as one alias. Put | between several.")
        aliases += more
    return one_or_several(aliases)


def _meta(fields: Fields, remarks: Remarks) -> dict[str, Any]:
    given = structured(fields.get("meta"))
    meta = dict(given) if isinstance(given, Mapping) else {}
    if not isinstance(given, Mapping) and not is_blank(given):
        remarks.note('the meta is not a mapping such as {"groups": ["a"]}, and is not used.')
    groups = list_in(fields.get("groups"), "groups")
    if not is_blank(fields.get("group")):
        groups.append(str(fields["group"]).strip())
    if groups:
        meta.setdefault("groups", groups)
    return meta
