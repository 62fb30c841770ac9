"""A row of named fields, and rows from JSON, a DataFrame or a list of mappings."""

import io
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import pandas as pd

from locos_tl.errors import InputError
from locos_tl.io.json_text import Written, parse_json

MAX_LINE = 2**27  # characters in one row; a prompt of ten million tokens is a third of it


class Row(NamedTuple):
    where: str  # for messages, such as "trials.csv, line 3"
    fields: dict[str, Any]


class Expected(NamedTuple):
    """What a reader looks for: a test of a header's names, and the same in words."""

    is_header: Callable[[set[str]], bool]
    fields: str

    def fits(self, headers: Iterable[object]) -> bool:
        return self.is_header({field_name(header) for header in headers})


_ANY_FIELDS = Expected(lambda names: True, "")


def field_name(header: object) -> str:
    """`Ground Truth`, ` ground-truth ` and `ground_truth` are one name."""
    return re.sub(r"[\W_]+", "_", str(header).casefold()).strip("_")


def make_row(where: str, pairs: Iterable[tuple[Any, Any]]) -> Row:
    fields: dict[str, Any] = {}
    for header, value in pairs:
        name = field_name(header)
        if name and name in fields:
            raise InputError(
                f"{where}: two fields are named {name!r}, but for case or spacing. Keep one."
            )
        fields[name] = value
    return Row(where, fields)


def lines_of(text: str, name: str) -> Iterator[str]:
    """The lines, each with its own line end."""
    for number, line in enumerate(io.StringIO(text, newline=""), 1):
        if len(line) > MAX_LINE:
            raise InputError(
                f"{name}, line {number} has {len(line):,} characters; the limit is {MAX_LINE:,}."
            )
        yield line


def frame_rows(frame: pd.DataFrame, name: str) -> Iterator[Row]:
    for index, *cells in frame.dropna(how="all").itertuples(name=None):
        values = [_plain(cell) for cell in cells]
        yield make_row(f"{name}, row {index}", zip(frame.columns, values, strict=True))


def _plain(cell: Any) -> Any:
    """NumPy's arrays and numbers as Python's, at any depth; a missing value as None."""
    if hasattr(cell, "tolist"):
        cell = cell.tolist()
    if isinstance(cell, list):
        return [_plain(item) for item in cell]
    if isinstance(cell, dict):
        return {key: _plain(item) for key, item in cell.items()}
    return None if pd.isna(cell) is True else cell


def mapping_rows(items: Iterable[Any], name: str) -> Iterator[Row]:
    for index, item in enumerate(items):
        where, fields = _mapping_row(f"{name}, item {index}", item)
        arrays = {key: x.tolist() for key, x in fields.items() if hasattr(x, "tolist")}
        yield Row(where, fields | arrays)


def _mapping_row(where: str, item: Any) -> Row:
    if not isinstance(item, Mapping):
        raise InputError(f"{where}: Expected one JSON object or mapping a row, not {item!r:.40}.")
    return make_row(where, item.items())


def json_rows(text: str, name: str, expected: Expected) -> Iterator[Row]:
    """The rows of JSON lines, or of one JSON document."""
    first_line, _, rest = text.strip().partition("\n")
    if first_line.startswith("{") and first_line.rstrip().endswith("}") and rest:
        return _json_lines(text, name)
    document = parse_json(text, name, parse_float=Written)
    if isinstance(document, dict):
        document = _rows_in(document, name, expected)
    return mapping_rows(document, name)


def _json_lines(text: str, name: str) -> Iterator[Row]:
    for number, line in enumerate(lines_of(text, name), 1):
        if line.strip():
            where = f"{name}, line {number}"
            yield _mapping_row(where, parse_json(line, where, parse_float=Written))


def _rows_in(document: dict[str, Any], name: str, expected: Expected) -> list[Any]:
    """An object is one row, or holds its rows by column, by index or under some key."""
    values = list(document.values())
    if expected.fits(document):
        return _by_column(document) or [document]
    if isinstance(document.get("columns"), list) and isinstance(document.get("data"), list):
        # pandas' orient="split"
        return [dict(zip(document["columns"], row, strict=False)) for row in document["data"]]
    if values and all(isinstance(value, dict) and expected.fits(value) for value in values):
        return values  # pandas' orient="index"
    if len(values) == 1 and isinstance(values[0], list):
        return values[0]
    holders = [key for key, value in document.items() if _holds_rows(value, expected)]
    if len(holders) > 1:
        raise InputError(
            f"{name} holds several lists of rows ({', '.join(holders)}): save one to a file."
        )
    # With the wrong fields, the only list of rows still gives the more useful error.
    lists = [key for key, value in document.items() if _holds_rows(value, _ANY_FIELDS)]
    if holders or len(lists) == 1:
        return document[(holders or lists)[0]]
    return [document]


def _holds_rows(value: Any, expected: Expected) -> bool:
    first = value[0] if isinstance(value, list) and value else None
    return isinstance(first, dict) and expected.fits(first)


def _by_column(columns: dict[str, Any]) -> list[dict[str, Any]]:
    """The rows of `{column: {index: value}}` or `{column: [value]}`; none for any other object."""
    cells = list(columns.values())
    if all(isinstance(column, dict) and column.keys() == cells[0].keys() for column in cells):
        indices = list(cells[0])
    elif all(isinstance(column, list) and len(column) == len(cells[0]) for column in cells):
        indices = list(range(len(cells[0])))
    else:
        return []
    return [{header: column[index] for header, column in columns.items()} for index in indices]
