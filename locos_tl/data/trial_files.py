"""`read_trials`: from a file, a table or a data set, in whichever format, to trials."""

import os
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from locos_tl.data.formats import recognition
from locos_tl.data.formats.reader import NeedleChoice
from locos_tl.data.haystack import Needle
from locos_tl.data.placement import Placement, Source, trials_from
from locos_tl.data.trial import Trial
from locos_tl.data.trials import Trials, from_source
from locos_tl.errors import InputError, checked_seed
from locos_tl.io import hub
from locos_tl.io.files import PathLike
from locos_tl.io.rows import Row
from locos_tl.io.sources import ReadOptions, open_rows
from locos_tl.model.view.protocol import Model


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
    """All that can be read and checked with no model."""
    name, rows, file = open_rows(path, recognition.expected(format), options)
    items = list(_items(rows, format, reading))
    if not items:
        cause = f"each row needs {recognition.OUR_FIELDS}"
        if reading.remarks.left_out:
            cause = f"it has only {reading.remarks.left_out}"
        raise InputError(f"{name} holds no trials: {cause}.")
    return Source(
        name,
        whole=[item for item in items if isinstance(item, Trial)],
        needles=[item for item in items if isinstance(item, Needle)],
        books=hub.books_beside(file) if file else [],
        remarks=reading.remarks.say(name),
    )


def _items(
    rows: Iterable[Row], name: str | None, reading: NeedleChoice
) -> Iterator[Trial | Needle]:
    """The first row decides the format."""
    format = None
    for row in rows:
        format = format or recognition.recognise(row, name)
        try:
            yield from format.read(row.fields, reading)
        except InputError as error:
            raise InputError(f"{row.where}: {error}") from None
        except (LookupError, TypeError, AttributeError, ValueError, RecursionError) as error:
            raise InputError(
                f"{row.where} is not laid out as {format.name} is ({error!r:.80}): repair or "
                "remove it."
            ) from None
