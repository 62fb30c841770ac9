"""Labelled responses, from HaluEval, MedHallu or a table of the user's."""

import random
from collections.abc import Iterator
from contextlib import suppress
from typing import Any, NamedTuple

from locos_tl.data.public_formats import GROUNDED
from locos_tl.errors import InputError, counted, located, whole_number
from locos_tl.io.rows import (
    Expected,
    Fields,
    Remarks,
    as_text,
    as_texts,
    is_blank,
    require_in_prompt,
    required,
    text_of,
)
from locos_tl.io.sources import ReadOptions, open_rows
from locos_tl.io.text import asking, assemble

FOLDS = 5
_LABEL_FIELDS = ("hallucinated", "hallucination", "label")
_HALLUCINATED = ("1", "true", "yes", "hallucinated", "hallucination")
_RIGHT = ("0", "false", "no", "correct", "faithful", "right")
_EVIDENCE_FIELDS = ("context", "knowledge")
_RESPONSE_FIELDS = {"response", "chatgpt_response", *(layout.right for layout in GROUNDED)}
_EXPECTED = Expected(
    lambda names: len(names) > 1 and bool(names & _RESPONSE_FIELDS),
    "prompt (or question), response and label",
)


class Example(NamedTuple):
    where: str
    prompt: str
    response: str
    hallucinated: bool
    question: str  # examples that share it are never parted


def read_examples(source: Any, options: ReadOptions, n: int | None, seed: int) -> list[Example]:
    """Read labelled responses, in order. `n` keeps a seeded sample of the questions."""
    if isinstance(source, list) and source and all(isinstance(x, Example) for x in source):
        return source  # a command reads them before it loads the model
    name, rows, _ = open_rows(source, _EXPECTED, options)
    remarks = Remarks()
    examples: list[Example] = []
    for where, fields in rows:
        with located(where):
            examples += _examples(where, fields, remarks)
    remarks.say(name)
    questions = list(dict.fromkeys(example.question for example in examples))
    if n is not None and whole_number("n", n, 1) < len(questions):
        kept = set(random.Random(seed).sample(questions, n))
        examples = [example for example in examples if example.question in kept]
    require_both_classes(examples, name)
    return examples


def _examples(where: str, fields: Fields, remarks: Remarks) -> Iterator[Example]:
    for layout in GROUNDED:
        if set(layout.fields) <= set(fields):
            prompt = _prompt(*layout.parts(fields))
            yield Example(where, prompt, text_of(fields, layout.right), False, prompt)
            yield Example(where, prompt, text_of(fields, layout.wrong), True, prompt)
            return
    if "response" in fields or not {"user_query", "chatgpt_response"} <= set(fields):
        yield _own(where, fields)
    elif is_blank(fields["chatgpt_response"]):
        remarks.leave_out("with no response")
    else:  # HaluEval's general set
        prompt = asking(text_of(fields, "user_query"))
        response = text_of(fields, "chatgpt_response")
        yield Example(where, prompt, response, _label(fields, "hallucination"), prompt)


def _prompt(context: str, request: str) -> str:
    """A row's prompt. With no needle to keep out of the sink, it needs no lead-in."""
    return assemble(context, request, lead_in="").text if context else request


def _own(where: str, fields: Fields) -> Example:
    labels = [name for name in _LABEL_FIELDS if name in fields]
    if len(labels) != 1 or "response" not in fields:
        raise InputError(
            f"The fields {', '.join(list(fields)[:8])} are not HaluEval's or MedHallu's, nor "
            f"{_EXPECTED.fields} with one label column."
        )
    hallucinated = _label(fields, labels[0])
    if "prompt" in fields or "question" not in fields:
        text_of(fields, "prompt")  # refuses an empty one; a prompt is used with its white space
        prompt = as_text(fields["prompt"], "prompt")
    else:
        evidence = next(filter(None, map(fields.get, _EVIDENCE_FIELDS)), "")
        prompt = _prompt(
            " ".join(as_texts(evidence, "context")), asking(text_of(fields, "question"))
        )
    for name in ("question", *_EVIDENCE_FIELDS):
        require_in_prompt(fields, name, prompt)
    groups = [fields[name] for name in ("group", "question_id") if not is_blank(fields.get(name))]
    question = str(groups[0]) if groups else prompt
    return Example(where, prompt, text_of(fields, "response"), hallucinated, question)


def _label(fields: Fields, name: str) -> bool:
    label = str(required(fields, name)).strip().lower()
    with suppress(ValueError):
        label = f"{float(label):.15g}"
    if label not in _HALLUCINATED + _RIGHT:
        raise InputError(
            f"The label {label!r:.40} is unknown: write 1 for hallucinated and 0 for right."
        )
    return label in _HALLUCINATED


def require_both_classes(examples: list[Example], name: str) -> None:
    right = len({x.question for x in examples if not x.hallucinated})
    hallucinated = len({x.question for x in examples if x.hallucinated})
    if min(right, hallucinated) < 2:
        raise InputError(
            f"{name} has right responses to {counted(right, 'question')} and hallucinated ones to "
            f"{hallucinated}: cross-validation needs both classes, each in at least two questions."
        )
