"""`read_trials`: a user's trials, in any known format."""

import os
from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from typing import Any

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
from locos_tl.data.trial import Trial
from locos_tl.data.trials import Trials, from_source
from locos_tl.errors import InputError, checked_seed, one_of
from locos_tl.io.files import PathLike
from locos_tl.io.rows import Expected, Row
from locos_tl.io.sources import ReadOptions, books_beside, open_rows
from locos_tl.model import Model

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
