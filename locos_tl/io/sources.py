"""Open whatever a user names or passes as rows."""

import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

import pandas as pd

from locos_tl.errors import InputError
from locos_tl.io import hub
from locos_tl.io.containers import file_rows
from locos_tl.io.rows import Expected, Row, frame_rows, mapping_rows


@dataclass(frozen=True)
class ReadOptions:
    """A text file's `encoding`; a data set's `subset` and `split`, which is a workbook's sheet."""

    encoding: str | None = None
    subset: str | None = None
    split: str | None = None


class Opened(NamedTuple):
    name: str
    rows: Iterable[Row]
    file: Path | None


def open_rows(source: Any, expected: Expected, options: ReadOptions) -> Opened:
    """A file, a data set's folder, "hf:owner/name", a DataFrame, or mappings."""
    if isinstance(source, (str, os.PathLike)):
        return _open_named(str(source), expected, options)
    name = f"The {type(source).__name__}"
    if options.subset or options.split:
        raise InputError(f"{name} is not a data set's folder or hf:name, so it has no splits.")
    if isinstance(source, pd.DataFrame):
        return Opened(name, frame_rows(source, name), None)
    if isinstance(source, Mapping):
        source = [source]
    if not isinstance(source, Iterable):
        raise InputError(
            f"Cannot read rows from {source!r:.40}: give a path, a DataFrame or a list of dicts."
        )
    return Opened(name, mapping_rows(source, name), None)


def _open_named(name: str, expected: Expected, options: ReadOptions) -> Opened:
    """`NAME::SPLIT` and `NAME::SUBSET/SPLIT` choose a part where no option could."""
    if "::" in name and not Path(name).exists():
        name, _, part = name.rpartition("::")
        subset, _, split = part.rpartition("/")
        options = replace(options, subset=subset or options.subset, split=split or options.split)
    path = Path(name).expanduser()
    if name.startswith(hub.PREFIX):
        found = hub.open_dataset(name, options.subset, options.split)
    elif path.is_dir():
        found = hub.open_dataset(path, options.subset, options.split)
    elif options.subset:
        raise InputError(f"{name} is not a data set's folder or hf:name, so it has no subsets.")
    else:
        return Opened(name, file_rows(path, expected, options.encoding, options.split), path)
    if not isinstance(found, list):
        return Opened(name, mapping_rows(found, name), None)
    rows = chain.from_iterable(file_rows(file, expected, options.encoding) for file in found)
    return Opened(name, rows, found[0])


def read_options(options: Any) -> ReadOptions:
    """The `ReadOptions` among a command's options."""
    return ReadOptions(options.encoding, options.subset, options.split)
