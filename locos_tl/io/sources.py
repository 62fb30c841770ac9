"""Open whatever a user names or passes as rows."""

import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from locos_tl.errors import InputError
from locos_tl.io import hub
from locos_tl.io.files import read_text
from locos_tl.io.tables import Row, object_rows, text_rows


class Opened(NamedTuple):
    name: str
    rows: Iterator[Row]
    file: Path | None


def open_rows(
    source: Any,
    encoding: str | None,
    subset: str | None,
    split: str | None,
    is_header: Callable[[set[str]], bool],
    expected: str,
) -> Opened:
    """A file, a data set's folder, "hf:owner/name", a DataFrame, or mappings."""
    named = isinstance(source, (str, os.PathLike))
    name = str(source) if named else f"The {type(source).__name__}"
    if named and not name.startswith(hub.PREFIX):
        source = Path(source).expanduser()
    if isinstance(source, str) or (named and source.is_dir()):
        source = hub.open_dataset(source, subset, split)
    elif subset or split:
        raise InputError(
            f"{name} is not a data set's folder or hf:name, so it has no subset or split."
        )
    if isinstance(source, Path):
        return Opened(
            name, text_rows(read_text(source, encoding), name, is_header, expected), source
        )
    if not isinstance(source, Iterable):
        raise InputError(
            f"Cannot read rows from {source!r:.40}: give a path, a DataFrame or a list of dicts."
        )
    return Opened(
        name, object_rows([source] if isinstance(source, Mapping) else source, name), None
    )
