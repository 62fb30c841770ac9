"""Rows from JSON, JSONL, CSV, TSV, a DataFrame or a list, however they were saved."""

import ast
import csv
import io
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import pandas as pd

from locos_tl.errors import InputError
from locos_tl.io.files import parse_json

MAX_LINE = 2**27  # characters; a prompt of ten million tokens is a third of it
_DELIMITERS = ",;\t|"
_TITLE_LINES = 20
_JSON_START = re.compile(r"\s*(\{|\[\s*[\[{\]])")
_TEXT_FORMULA = re.compile(r'="([^"]*)"')  # how spreadsheets are told to keep leading zeros


class Row(NamedTuple):
    where: str  # for messages, such as "trials.csv, line 3"
    fields: dict[str, Any]


class Written(float):
    """A JSON number that remembers its spelling: the answer 1.50 is not the answer 1.5."""

    text: str

    def __new__(cls, text: str) -> "Written":
        number = super().__new__(cls, text)
        number.text = text
        return number


def field_name(header: object) -> str:
    """`Ground Truth`, ` ground-truth ` and `ground_truth` are one name."""
    return re.sub(r"[\W_]+", "_", str(header).casefold()).strip("_")


def looks_like_json(text: str) -> bool:
    return bool(_JSON_START.match(text))


def text_rows(
    text: str, name: str, is_header: Callable[[set[str]], bool], expected: str
) -> Iterator[Row]:
    """The rows of a file. In a table, the header is the first line that `is_header` accepts."""
    if looks_like_json(text):
        return _json_rows(text, name)
    return _table_rows(text, name, is_header, expected)


def object_rows(items: Iterable[Any], name: str) -> Iterator[Row]:
    """The rows of a DataFrame, or of anything that yields mappings."""
    if isinstance(items, pd.DataFrame):
        columns, cells = list(items.columns), items.dropna(how="all").itertuples(name=None)
        for index, *values in cells:
            plain = (x.tolist() if hasattr(x, "tolist") else x for x in values)
            present = (None if pd.isna(x) is True else x for x in plain)
            yield _row(f"{name}, row {index}", zip(columns, present, strict=True))
        return
    for index, item in enumerate(items):
        yield _object_row(f"{name}, item {index}", item)


def _object_row(where: str, item: Any) -> Row:
    if not isinstance(item, Mapping):
        raise InputError(f"{where}: Expected one JSON object or mapping a row, not {item!r:.40}.")
    return _row(where, item.items())


def _row(where: str, pairs: Iterable[tuple[Any, Any]]) -> Row:
    fields: dict[str, Any] = {}
    for header, value in pairs:
        if (name := field_name(header)) and name in fields:
            raise InputError(
                f"{where}: two fields are named {name!r}, but for case or spacing. Keep one."
            )
        fields[name] = value
    return Row(where, fields)


def _lines(text: str, name: str) -> Iterator[str]:
    for number, line in enumerate(io.StringIO(text), 1):
        if len(line) > MAX_LINE:
            raise InputError(
                f"{name}, line {number} has {len(line):,} characters; the limit is {MAX_LINE:,}."
            )
        yield line


def _json_rows(text: str, name: str) -> Iterator[Row]:
    first = next(line.strip() for line in _lines(text, name) if line.strip())
    if first.startswith("{") and first.endswith("}") and first != text.strip():
        for number, line in enumerate(_lines(text, name), 1):
            if line.strip():
                where = f"{name}, line {number}"
                yield _object_row(where, parse_json(line, where, parse_float=Written))
        return
    data = parse_json(text, name, parse_float=Written)
    if isinstance(data, dict):  # one row, or a list of them under a single key
        only = next(iter(data.values())) if len(data) == 1 else None
        data = only if isinstance(only, list) else [data]
    yield from object_rows(data, name)


def _table_rows(
    text: str, name: str, is_header: Callable[[set[str]], bool], expected: str
) -> Iterator[Row]:
    lines = _lines(text, name)
    for skipped, line in zip(range(1, _TITLE_LINES + 1), lines, strict=False):
        splits = {d: line.rstrip("\n").split(d) for d in _DELIMITERS if len(line) < 10_000}
        found = [d for d, cells in splits.items() if is_header(set(map(field_name, cells)))]
        if found:
            yield from _body(lines, line, found[0], name, skipped)
            return
    if text.strip():
        raise InputError(
            f"{name} is not JSON, and none of its first {_TITLE_LINES} lines is a header with "
            f"{expected}."
        )


def _body(
    lines: Iterator[str], head: str, delimiter: str, name: str, skipped: int
) -> Iterator[Row]:
    csv.field_size_limit(max(csv.field_size_limit(), MAX_LINE))
    padded = f"{delimiter} " in head
    options: dict[str, Any] = {"delimiter": delimiter, "skipinitialspace": padded, "strict": True}
    start = skipped
    try:
        header = next(csv.reader([head], **options))
        reader, start = csv.reader(lines, **options), skipped + 1
        for cells in reader:
            where, start = f"{name}, line {start}", skipped + reader.line_num + 1
            if cells == header or not "".join(cells).strip():
                continue
            if len(cells) > len(header):
                raise InputError(
                    f"{where} has {len(cells)} cells under {len(header)} headers: put double "
                    f"quotes around text that holds {delimiter!r}."
                )
            values = (m[1] if (m := _TEXT_FORMULA.fullmatch(cell)) else cell for cell in cells)
            yield _row(where, zip(header, values, strict=False))
    except csv.Error as error:
        raise InputError(
            f"{name}, line {start}: {error}. Close each opening double quote, and write one that "
            f"is "
            'part of the text twice, inside a quoted cell: "a ""b"" c".'
        ) from None


def listed(cell: Any) -> Any:
    """A list that a table holds as text, in JSON's or Python's spelling. Other cells stay."""
    if isinstance(cell, str) and cell.lstrip().startswith(("[", "(")) and len(cell) < 10**6:
        for parse in (lambda text: parse_json(text, ""), ast.literal_eval):
            try:
                if isinstance(value := parse(cell.strip()), (list, tuple)):
                    return list(value)
            except (ValueError, SyntaxError, TypeError, MemoryError, RecursionError):
                continue
    return cell
