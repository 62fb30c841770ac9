"""A task from a table of pairs."""

import random
import re
from pathlib import Path
from typing import NamedTuple

from locos_tl.data.task import Task
from locos_tl.errors import InputError, excerpt, located
from locos_tl.io.fields import Fields, as_text, is_blank, structured
from locos_tl.io.rows import Expected
from locos_tl.io.sources import ReadOptions, open_rows
from locos_tl.model.text.spacing import lacks_a_space

# The names that each column may have.
_NAMES = {
    "clean": ("clean", "clean_prompt", "clean_prefix"),
    "corrupted": ("corrupted", "corrupt", "corrupted_prompt", "corrupt_prompt", "patch_prefix"),
    "answer": ("answer", "answers", "clean_answer", "correct_answer", "correct"),
    "rival": (
        *("rival", "rivals", "wrong_answer", "wrong_answers", "wrong", "incorrect_answer"),
        *("incorrect", "corrupted_answer", "corrupt_answer", "patch_answer"),
    ),
}
_LIKE_A_RIVAL = re.compile(r"rival|wrong|incorrect|distractor|foil|counterfactual|_answer|answer_")
_EXPECTED = Expected(
    lambda names: all(names.intersection(_NAMES[column]) for column in ("clean", "corrupted")),
    "clean, corrupted and answer; and optionally rival",
)


class _PairRow(NamedTuple):
    """One row, as it is written."""

    where: str
    clean: str
    corrupted: str
    answers: list[str]  # the answer, and any rival


def read_pairs(path: str, options: ReadOptions, n: int | None, seed: int) -> Task:
    """Prompts and answers are taken as written.

    Only in a file where no answer begins with a space does a new word get one.
    """
    name, rows, _ = open_rows(path, _EXPECTED, options)
    pairs: list[_PairRow] = []
    for where, fields in rows:
        with located(where):
            pairs.append(_texts_in(where, fields))
        if len(pairs[-1].answers) != len(pairs[0].answers):
            raise InputError(f"{where}: give every row a rival, or none.")
    if not pairs:
        raise InputError(f"{name} holds no pairs: each row needs {_EXPECTED.fields}.")
    _refuse_token_ids(pairs)
    if not any(answer[0].isspace() for pair in pairs for answer in pair.answers):
        pairs = [_with_spaces(pair) for pair in pairs]

    answers = zip(*(pair.answers for pair in pairs), strict=True)
    task = Task([pair.clean for pair in pairs], [pair.corrupted for pair in pairs], *answers)
    task.name = Path(name).name
    for index, pair in enumerate(pairs):
        task.items[index] = task.items[index]._replace(label=f"at {pair.where.rpartition(', ')[2]}")
    if n is not None and n < len(task):
        return task[sorted(random.Random(seed).sample(range(len(task)), n))]
    return task


def _texts_in(where: str, fields: Fields) -> _PairRow:
    clean, corrupted, answer, rival = (_cell(fields, column) for column in _NAMES)
    for column, text in (("clean", clean), ("corrupted", corrupted), ("answer", answer)):
        if not text:
            raise InputError(
                f"No {column!r} field, or an empty one: each row needs {_EXPECTED.fields}."
            )
    known = {name for names in _NAMES.values() for name in names}
    unused = [name for name in fields if name not in known and _LIKE_A_RIVAL.search(name)]
    if unused and not rival:
        raise InputError(
            f"The field {unused[0]!r} may hold the rival: name it rival, or remove it."
        )
    if clean.endswith(" ") and (answer[0] == " " or answer[0].isalpha()):
        raise InputError(
            "The prompt ends with a space. That may be the cell's padding, and a model reads a "
            "word's space as part of the word: remove it."
        )
    answers = [text.rstrip(" \t") for text in (answer, rival) if text]
    return _PairRow(where, clean, corrupted, answers)


def _cell(fields: Fields, column: str) -> str:
    """The text in a column of any of its names; empty if there is none."""
    given = [name for name in _NAMES[column] if not is_blank(fields.get(name))]
    if column in given:
        given = [column]
    if len(given) > 1:
        raise InputError(f"Both {given[0]} and {given[1]} could be the {column}: keep one.")
    if not given:
        return ""
    value = fields[given[0]]
    if column in ("answer", "rival") and isinstance(listed := structured(value), list):
        if len(listed) != 1:
            raise InputError(
                f"The {given[0]} is a list, {listed!r:.40}, and a pair has one: keep one of them."
            )
        value = listed[0]
    return as_text(value, given[0])


def _refuse_token_ids(pairs: list[_PairRow]) -> None:
    """Large bare numbers after prompts without any are more likely token ids than text."""
    answers = [answer for pair in pairs for answer in pair.answers]
    if all(answer.isdecimal() for answer in answers) and max(map(len, answers)) > 2:
        for pair in pairs:
            if not re.search(r"\d", pair.clean):
                raise InputError(
                    f"{pair.where}: the answer {excerpt(pair.answers[0])} looks like a token id. "
                    "Give the token's text; or, if the number is meant, put a space before it."
                )


def _with_spaces(pair: _PairRow) -> _PairRow:
    spaced = [f" {x}" if lacks_a_space(pair.clean, x) else x for x in pair.answers]
    return pair._replace(answers=spaced)
