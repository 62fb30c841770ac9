"""Reading a user's data: trials in any known format (`read_trials`), and tables of prompt pairs."""

import os
import random
import re
from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from locos_tl.data.haystack import Needle
from locos_tl.data.own_format import Format, NeedleChoice, read_ours
from locos_tl.data.placement import Placement, Source, read_nolima, read_wu, trials_from
from locos_tl.data.public_formats import (
    GROUNDED,
    read_babilong,
    read_grounded,
    read_hotpotqa,
    read_longbench,
    read_memotrap,
    read_musique,
    read_nq_open,
    read_nq_swap,
    read_popqa,
    read_squad,
    read_squad_article,
    refuse_halueval_general,
)
from locos_tl.data.task import Task
from locos_tl.data.trial import Trial
from locos_tl.data.trials import Trials, from_source
from locos_tl.errors import InputError, checked_seed, excerpt, located, one_of
from locos_tl.io.files import PathLike
from locos_tl.io.rows import Expected, Fields, Row, as_text, is_blank, structured
from locos_tl.io.sources import ReadOptions, books_beside, open_rows
from locos_tl.model import Model
from locos_tl.model.text.prompt import lacks_a_space

OUR_FIELDS = "prompt (or context and question), needle and answer"

# A row that fits a format of an earlier tier is not tried against the later ones. So a table of
# ours may keep the columns of the data set that it was made from.
_TIERS = (
    (
        Format("ours", ("prompt", "needle", "answer"), read_ours),
        Format("ours", ("context", "question", "needle", "answer"), read_ours),
        Format("nolima", ("needle", "questions", "tests"), read_nolima),
        Format("wu", ("needle", "real_needle", "question"), read_wu),
        Format("musique", ("question", "answer", "paragraphs"), read_musique),
        Format("babilong", ("input", "question", "target"), read_babilong),
        Format("popqa", ("question", "possible_answers"), read_popqa),
        *(Format(x.name, x.fields, partial(read_grounded, x)) for x in GROUNDED),
    ),
    (
        Format("squad", ("context", "question", "answers"), read_squad),
        Format("nq_open", ("question", "answers", "ctxs"), read_nq_open),
        Format("nq_swap", ("question", "sub_context", "sub_answer"), read_nq_swap),
        Format("memotrap", ("prompt", "classes", "answer_index"), read_memotrap),
        Format(
            "hotpotqa",
            ("question", "answer", "context", "supporting_facts"),
            read_hotpotqa,
        ),
        Format("longbench", ("input", "context", "answers"), read_longbench),
        Format("halueval", ("user_query", "chatgpt_response"), refuse_halueval_general),
    ),
    (Format("squad", ("paragraphs",), read_squad_article),),
)
_FORMAT_NAMES = tuple(dict.fromkeys(format.name for tier in _TIERS for format in tier))

# The names that each column may have.
_PAIR_COLUMNS = {
    "clean": ("clean", "clean_prompt", "clean_prefix"),
    "corrupted": ("corrupted", "corrupt", "corrupted_prompt", "corrupt_prompt", "patch_prefix"),
    "answer": ("answer", "answers", "clean_answer", "correct_answer", "correct"),
    "rival": (
        *("rival", "rivals", "wrong_answer", "wrong_answers", "wrong", "incorrect_answer"),
        *("incorrect", "corrupted_answer", "corrupt_answer", "patch_answer"),
    ),
}
_LIKE_A_RIVAL = re.compile(r"rival|wrong|incorrect|distractor|foil|counterfactual|_answer|answer_")
_PAIR_HEADER = Expected(
    lambda names: all(
        names.intersection(_PAIR_COLUMNS[column]) for column in ("clean", "corrupted")
    ),
    "clean, corrupted and answer; and optionally rival",
)


def _tiers(name: str | None) -> list[list[Format]]:
    if name is not None:
        one_of("format", name, _FORMAT_NAMES)
    return [[format for format in tier if name in (None, format.name)] for tier in _TIERS]


def expected_header(name: str | None) -> Expected:
    """The test for a header: a line that names two fields of one format."""
    formats = [format for tier in _tiers(name) for format in tier]

    def is_header(names: set[str]) -> bool:
        return any(len(names.intersection(f.fields)) >= min(2, len(f.fields)) for f in formats)

    return Expected(is_header, OUR_FIELDS)


def recognise(row: Row, name: str | None) -> Format:
    tiers = _tiers(name)
    for tier in tiers:
        fitting = [format for format in tier if set(format.fields) <= set(row.fields)]
        names = dict.fromkeys(format.name for format in fitting)
        if len(names) > 1:
            raise InputError(
                f"{row.where} has the fields of {' and of '.join(names)}: choose with format= "
                "(--format)."
            )
        if fitting:
            return fitting[0]

    def share_present(format: Format) -> float:
        return len(set(format.fields) & set(row.fields)) / len(format.fields)

    nearest = max((format for tier in tiers for format in tier), key=share_present)
    missing = next(field for field in nearest.fields if field not in row.fields)
    raise InputError(
        f"{row.where}: No {missing!r} field among {', '.join(list(row.fields)[:8])}. The nearest "
        f"format ({nearest.name}) needs {', '.join(nearest.fields)}."
    )


def read_trials(
    path: PathLike | Iterable[Any],
    *,
    format: str | None = None,
    encoding: str | None = None,
    subset: str | None = None,
    split: str | None = None,
    n: int | None = None,
    seed: int = 0,
    model: Model | None = None,
    haystack: PathLike | None = None,
    lengths: Sequence[int] | None = None,
    depths: Sequence[float] | None = None,
) -> Trials:
    """Read trials, in order. The format is recognised from the fields.

    Args:
        path: A JSONL, JSON, CSV, TSV, xlsx or Parquet file, gzipped or not; a DataFrame or a list
            of dicts; a data set's folder; or "hf:owner/name", with its `subset` and `split`.
        format: Forces one of ours, squad, nq_open, nq_swap, memotrap, musique, hotpotqa,
            longbench, babilong, popqa, halueval, medhallu, nolima and wu.
        encoding: For a text file whose encoding is told wrongly, such as "cp1250".
        n: Keep a seeded sample of at most this many.
        seed: For that sample, NoLiMa's names and the filler.
        lengths: Put each trial's context into a haystack, so that the prompt has this many of
            `model`'s tokens, at each of the `depths`.
        haystack: A text, a file or a folder of texts; or "related" for the set's other passages.
            By default, prose of our own.

    NoLiMa's and Wu et al.'s files hold needles, which always go into a haystack: of 512 tokens by
    default, or of 512 words with no model.
    """
    reading = NeedleChoice(checked_seed(seed))
    source = read_source(path, format, ReadOptions(encoding, subset, split), reading)
    trials = trials_from(source, model, Placement(haystack, lengths, depths, n, seed))
    return from_source(trials, path if isinstance(path, (str, os.PathLike)) else None)


def read_source(
    path: Any, format: str | None, options: ReadOptions, reading: NeedleChoice
) -> Source:
    """A file's trials or needles, read and checked as far as that needs no model."""
    name, rows, file = open_rows(path, expected_header(format), options)
    items = list(_items(rows, format, reading))
    if not items:
        cause = f"each row needs {OUR_FIELDS}"
        if reading.remarks.left_out:
            cause = f"it has only {reading.remarks.left_out}"
        raise InputError(f"{name} holds no trials: {cause}.")
    return Source(
        name,
        whole=[item for item in items if isinstance(item, Trial)],
        needles=[item for item in items if isinstance(item, Needle)],
        books=books_beside(file) if file else [],
        remarks=reading.remarks.say(name),
    )


def _items(
    rows: Iterable[Row], name: str | None, reading: NeedleChoice
) -> Iterator[Trial | Needle]:
    """The trials or needles of all rows. The first row decides the format."""
    format = None
    for row in rows:
        format = format or recognise(row, name)
        try:
            yield from format.read(row.fields, reading)
        except InputError as error:
            raise InputError(f"{row.where}: {error}") from None
        except (LookupError, TypeError, AttributeError, ValueError, RecursionError) as error:
            raise InputError(
                f"{row.where} is not laid out as {format.name} is ({error!r:.80}): repair or "
                "remove it."
            ) from None


class _PairRow(NamedTuple):
    """One row, as it is written."""

    where: str
    clean: str
    corrupted: str
    answers: list[str]  # the answer, and any rival


def read_pairs(path: str, options: ReadOptions, n: int | None, seed: int) -> Task:
    """Read a task from a table of pairs. Prompts and answers are taken as written.

    Only in a file where no answer begins with a space does a new word get one.
    """
    name, rows, _ = open_rows(path, _PAIR_HEADER, options)
    pairs: list[_PairRow] = []
    for where, fields in rows:
        with located(where):
            pairs.append(_texts_in(where, fields))
        if len(pairs[-1].answers) != len(pairs[0].answers):
            raise InputError(f"{where}: give every row a rival, or none.")
    if not pairs:
        raise InputError(f"{name} holds no pairs: each row needs {_PAIR_HEADER.fields}.")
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
    clean, corrupted, answer, rival = (_cell(fields, column) for column in _PAIR_COLUMNS)
    for column, text in (("clean", clean), ("corrupted", corrupted), ("answer", answer)):
        if not text:
            raise InputError(
                f"No {column!r} field, or an empty one: each row needs {_PAIR_HEADER.fields}."
            )
    known = {name for names in _PAIR_COLUMNS.values() for name in names}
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
    given = [name for name in _PAIR_COLUMNS[column] if not is_blank(fields.get(name))]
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
    """Refuse large bare numbers as answers to prompts with no digits: they are token ids."""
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
