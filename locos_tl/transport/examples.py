"""Labelled responses, from HaluEval, MedHallu or a table of the user's."""

import random
from collections.abc import Iterator
from contextlib import suppress
from typing import Any, NamedTuple

from locos_tl.errors import InputError, whole_number
from locos_tl.io.fields import GROUNDED, Fields, as_text, asked, required, text_of
from locos_tl.io.sources import open_rows

FOLDS = 5
_LABEL_FIELDS = ("hallucinated", "hallucination", "label")
_LABELS = dict.fromkeys(["1", "true", "yes", "hallucinated", "hallucination"], True)
_LABELS |= dict.fromkeys(["0", "false", "no", "correct", "faithful", "right"], False)
_EXPECTED = "prompt (or question), response and label"


class Example(NamedTuple):
    where: str
    prompt: str
    response: str
    hallucinated: bool
    question: str  # examples that share it are never parted


def _own(where: str, fields: Fields) -> Example:
    given = [name for name in _LABEL_FIELDS if name in fields]
    if len(given) != 1 or "response" not in fields:
        raise InputError(
            f"The fields {', '.join(list(fields)[:8])} are not HaluEval's or MedHallu's, nor "
            f"{_EXPECTED} with one label column."
        )
    label = str(required(fields, given[0])).strip().lower()
    with suppress(ValueError):
        label = f"{float(label):.15g}"
    if label not in _LABELS:
        raise InputError(
            f"The label {label!r:.40} is unknown: write 1 for hallucinated and 0 for right."
        )
    if "prompt" in fields or "question" not in fields:
        prompt = text_of(fields, "prompt") and as_text(fields["prompt"], "prompt")
    else:
        context = as_text(fields.get("context") or fields.get("knowledge") or "", "context")
        prompt = asked(context.strip(), text_of(fields, "question"))
    group = next(
        (fields[x] for x in ("group", "question_id") if fields.get(x) not in (None, "")), prompt
    )
    return Example(where, prompt, text_of(fields, "response"), _LABELS[label], str(group))


def _examples(where: str, fields: Fields) -> Iterator[Example]:
    layout = next((x for x in GROUNDED if set(x.fields.split()) <= set(fields)), None)
    if layout is None:
        yield _own(where, fields)
        return
    prompt, _ = layout.prompt(fields)
    for name in (layout.right, layout.wrong):
        yield Example(where, prompt, text_of(fields, name), name == layout.wrong, prompt)


def read_examples(
    source: Any,
    encoding: str | None,
    subset: str | None,
    split: str | None,
    n: int | None,
    seed: int,
) -> list[Example]:
    """In order. `n` keeps a seeded sample of the questions."""

    def is_header(names: set[str]) -> bool:
        marks = {"response", *(layout.right for layout in GROUNDED)}
        return len(names) > 1 and bool(names & marks)

    name, rows, _ = open_rows(source, encoding, subset, split, is_header, _EXPECTED)
    examples: list[Example] = []
    for where, fields in rows:
        try:
            examples += _examples(where, fields)
        except InputError as error:
            raise InputError(f"{where}: {error}") from None
    questions = list(dict.fromkeys(example.question for example in examples))
    if n is not None and whole_number("n", n, 1) < len(questions):
        kept = set(random.Random(seed).sample(questions, n))
        examples = [example for example in examples if example.question in kept]
    require_both_classes(examples, name)
    return examples


def require_both_classes(examples: list[Example], name: str) -> None:
    counts = [
        len({x.question for x in examples if x.hallucinated == side}) for side in (False, True)
    ]
    if min(counts) < 2:
        raise InputError(
            f"{name} has right responses to {counts[0]} question(s) and hallucinated ones to "
            f"{counts[1]}: cross-validation needs both classes, each in at least two questions."
        )
