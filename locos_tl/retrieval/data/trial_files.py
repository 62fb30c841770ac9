"""`read_trials`: from a file, a table or a data set, in whichever format, to trials."""

import random
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import chain, product
from pathlib import Path
from typing import Any

from locos_tl.errors import InputError, one_of, warn, whole_number
from locos_tl.io import hub
from locos_tl.io.files import PathLike
from locos_tl.io.sources import open_rows
from locos_tl.io.tables import Row
from locos_tl.model.network import Network
from locos_tl.model.text import Codec
from locos_tl.retrieval.data import filler
from locos_tl.retrieval.data.haystack import Haystack, Needle, check_grid
from locos_tl.retrieval.data.trial_formats import FORMATS, Format
from locos_tl.retrieval.data.trials import Trial, Trials

_LENGTHS = (512,)
_OURS = "prompt (or context and question), needle and answer"


def read_trials(
    path: PathLike | Iterable[Any],
    *,
    format: str | None = None,
    encoding: str | None = None,
    subset: str | None = None,
    split: str | None = None,
    n: int | None = None,
    seed: int = 0,
    model: Any = None,
    haystack: PathLike | None = None,
    lengths: Sequence[int] | None = None,
    depths: Sequence[float] | None = None,
) -> Trials:
    """Read trials, in order. The format is recognised from the fields.

    Args:
        path: A JSONL, JSON, CSV or TSV file; a DataFrame or a list of dicts; a data set's folder;
            or "hf:owner/name" for one on the Hub, with its `subset` and `split`.
        format: Forces one of ours, nolima, wu, musique, babilong, popqa, halueval and medhallu.
        encoding: For a file that is not Unicode or Western Windows text, such as "shift_jis".
        n: Keep a seeded sample of at most this many.
        seed: For that sample, NoLiMa's names and the filler.

    NoLiMa's and Wu et al.'s files hold needles, which go into `haystack` at all `lengths` and
    `depths`, as in `make_trials`. Lengths count `model`'s tokens; with no model, 512 words.
    """
    source = read_source(path, format, encoding, subset, split, seed)
    return source.trials(model, Placement(haystack, lengths, depths, n, seed))


@dataclass(frozen=True)
class Placement:
    """Which trials to make of a source."""

    haystack: PathLike | None
    lengths: Sequence[int] | None
    depths: Sequence[float] | None
    n: int | None
    seed: int

    def sample(self, items: Sequence[Any]) -> Sequence[Any]:
        if self.n is None or whole_number("n", self.n, 1) >= len(items):
            return items
        return [
            items[i] for i in sorted(random.Random(self.seed).sample(range(len(items)), self.n))
        ]


@dataclass(frozen=True)
class Source:
    """What can be read and checked with no model: whole trials, or needles."""

    name: str
    whole: list[Trial]
    needles: list[Needle]
    books: list[Path]  # haystacks that come with the needles

    def trials(self, model: Any, placement: Placement) -> Trials:
        if self.needles:
            return Trials(self._placed(model, placement))
        for option in ("haystack", "lengths", "depths"):
            if getattr(placement, option) is not None:
                raise InputError(
                    f"{self.name} holds whole prompts, so it has no use for {option}: drop it."
                )
        return Trials(placement.sample(self.whole))

    def _placed(self, model: Any, placement: Placement) -> Iterator[Trial]:
        if model is None and placement.lengths is not None:
            raise InputError("Lengths count a model's tokens: give model= too.")
        codec = None if model is None else Codec(Network(model))
        lengths, depths = check_grid(placement.lengths, placement.depths, _LENGTHS)
        texts: Sequence[Any] = (
            [placement.haystack] if placement.haystack is not None else self.books or [None]
        )
        stacks = [
            Haystack(codec, filler.sentences(text, placement.seed), lengths) for text in texts
        ]
        cells = list(product(range(len(self.needles)), lengths, depths))
        for index, length, depth in placement.sample(cells):
            needle = self.needles[index]
            trial = stacks[index % len(stacks)].place(
                needle, length, depth, random.Random(f"{placement.seed} {index} {depth}")
            )
            yield replace(trial, id=f"{needle.id or index}-{length}-{depth:g}")
        for stack in stacks:
            stack.warn_if_short()


def read_source(
    source: Any,
    format: str | None = None,
    encoding: str | None = None,
    subset: str | None = None,
    split: str | None = None,
    seed: int = 0,
) -> Source:
    if format is not None:
        one_of("format", format, dict.fromkeys(f.name for f in FORMATS))
    formats, seed = [f for f in FORMATS if format in (None, f.name)], whole_number("seed", seed)

    def is_header(fields: set[str]) -> bool:
        return any(_shared(f, fields) > 1 for f in formats)

    name, rows, file = open_rows(source, encoding, subset, split, is_header, _OURS)
    items = list(_items(rows, formats, seed, name))
    if not items:
        raise InputError(f"{name} holds no trials: each row needs {_OURS}.")
    whole = [item for item in items if isinstance(item, Trial)]
    needles = [item for item in items if isinstance(item, Needle)]
    books = hub.haystacks_beside(file) if file else []
    return Source(name, whole, needles, books)


def _shared(format: Format, fields: Iterable[str]) -> int:
    return len(set(format.fields.split()).intersection(fields))


def _recognise(row: Row, formats: list[Format]) -> Format:
    fitting = [f for f in formats if _shared(f, row.fields) == len(f.fields.split())]
    if len(names := dict.fromkeys(f.name for f in fitting)) > 1:
        raise InputError(
            f"{row.where} has the fields of {' and of '.join(names)}: choose with format= "
            f"(--format)."
        )
    if fitting:
        return fitting[0]
    nearest = max(formats, key=lambda f: _shared(f, row.fields) / len(f.fields.split()))
    missing = next(field for field in nearest.fields.split() if field not in row.fields)
    raise InputError(
        f"{row.where}: No {missing!r} field among {', '.join(list(row.fields)[:8])}. The nearest "
        f"format ({nearest.name}) needs {nearest.fields.replace(' ', ', ')}."
    )


def _items(
    rows: Iterator[Row], formats: list[Format], seed: int, name: str
) -> Iterator[Trial | Needle]:
    if (first := next(rows, None)) is None:
        return
    format, skipped = _recognise(first, formats), 0
    for where, fields in chain([first], rows):
        try:
            items: list[Trial | Needle] = list(format.read(fields, seed))
        except InputError as error:
            raise InputError(f"{where}: {error}") from None
        except (KeyError, TypeError, AttributeError) as error:  # inside a nested field
            raise InputError(
                f"{where} is not laid out as {format.name} is ({error!r}): repair or remove it."
            ) from None
        skipped += not items
        yield from items
    if skipped:
        warn(f"{name}: left out {skipped} row(s) with no answerable question.")
