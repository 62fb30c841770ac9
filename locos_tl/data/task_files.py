"""A task from a table of pairs."""

import random
from pathlib import Path

from locos_tl.data.task import Task
from locos_tl.errors import InputError
from locos_tl.io.fields import as_text, is_blank, text_of
from locos_tl.io.rows import Expected
from locos_tl.io.sources import ReadOptions, open_rows
from locos_tl.model.text.spacing import space_between

_EXPECTED = Expected(
    lambda names: {"clean", "corrupted", "answer"} <= names,
    "clean, corrupted and answer; and optionally rival",
)


def read_pairs(path: str, options: ReadOptions, n: int | None, seed: int) -> Task:
    """The spaces at a cell's ends cannot be trusted, so an answer gets one where it needs one."""
    name, rows, _ = open_rows(path, _EXPECTED, options)
    pairs: list[tuple[str | None, ...]] = []
    for where, fields in rows:
        try:
            _, _, answer = (text_of(fields, field) for field in ("clean", "corrupted", "answer"))
            rival = None if is_blank(fields.get("rival")) else text_of(fields, "rival")
        except InputError as error:
            raise InputError(f"{where}: {error}") from None
        clean, corrupted = (as_text(fields[x], x).strip(" \t") for x in ("clean", "corrupted"))
        spaced = [text and space_between(clean, text) + text for text in (answer, rival)]
        if pairs and (rival is None) != (pairs[0][3] is None):
            raise InputError(f"{where}: give every row a rival, or none.")
        pairs.append((clean, corrupted, *spaced))
    if not pairs:
        raise InputError(f"{name} holds no pairs: each row needs {_EXPECTED.fields}.")
    cleans, corrupteds, answers, rivals = zip(*pairs, strict=True)
    task = Task(cleans, corrupteds, answers, rivals if rivals[0] else None)
    task.name = Path(name).name
    if n is not None and n < len(task):
        task.items = [
            task.items[i] for i in sorted(random.Random(seed).sample(range(len(task)), n))
        ]
    return task
