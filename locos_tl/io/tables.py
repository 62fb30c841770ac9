"""Rows from CSV and TSV, however they were saved."""

import csv
import re
from collections.abc import Iterator
from itertools import islice
from typing import Any

from locos_tl.errors import InputError
from locos_tl.io.files import with_newlines
from locos_tl.io.rows import MAX_LINE, Expected, Row, lines_of, make_row

TITLE_LINES = 20  # that may stand above the header
_DELIMITERS = ",;\t|"
_LONGEST_HEADER = 10_000
_TEXT_FORMULA = re.compile(r'="([^"]*)"')  # how spreadsheets are told to keep leading zeros


class WindowsText(str):
    """A cell whose CRLF line ends are `\\n` now. Character positions may count either."""

    as_written: str

    def __new__(cls, as_written: str) -> "WindowsText":
        text = super().__new__(cls, with_newlines(as_written))
        text.as_written = as_written
        return text


class _BadQuotes(InputError):
    """The double quotes do not follow the rules of CSV."""


def table_rows(text: str, name: str, expected: Expected) -> list[Row]:
    """The rows below the first line that is a header."""
    if not text.strip():
        return []
    header_line, delimiter = _find_header(text, name, expected)
    try:
        return list(_rows(text, name, header_line, delimiter, csv.QUOTE_MINIMAL))
    except _BadQuotes:
        if delimiter != "\t":
            raise
    # Plain TSV has no quoting: a double quote is part of the text.
    return list(_rows(text, name, header_line, delimiter, csv.QUOTE_NONE))


def _find_header(text: str, name: str, expected: Expected) -> tuple[int, str]:
    """The header's line, counted from 1, and its delimiter."""
    for number, line in enumerate(islice(lines_of(text, name), TITLE_LINES), 1):
        for delimiter in _DELIMITERS:
            if len(line) < _LONGEST_HEADER and expected.fits(line.split(delimiter)):
                return number, delimiter
    raise InputError(
        f"{name} is not JSON, and none of its first {TITLE_LINES} lines is a header with "
        f"{expected.fields}."
    )


def _rows(text: str, name: str, header_line: int, delimiter: str, quoting: Any) -> Iterator[Row]:
    csv.field_size_limit(max(csv.field_size_limit(), MAX_LINE))
    lines = islice(lines_of(text, name), header_line - 1, None)
    head = next(lines)
    padded = f"{delimiter} " in head
    options: dict[str, Any] = {"delimiter": delimiter, "skipinitialspace": padded, "strict": True}
    reader = csv.reader(lines, quoting=quoting, **options)
    line = header_line  # where the row that is being read starts
    try:
        header = next(csv.reader([head], **options))
        line += 1
        for cells in reader:
            where = f"{name}, line {line}"
            line = header_line + reader.line_num + 1
            if cells == header or not "".join(cells).strip():
                continue
            if len(cells) > len(header):
                raise InputError(
                    f"{where} has {len(cells)} cells under {len(header)} headers: put double "
                    f"quotes around text that holds {delimiter!r}."
                )
            yield make_row(where, zip(header, map(_cell, cells), strict=False))
    except csv.Error as error:
        raise _BadQuotes(
            f"{name}, line {line}: {error}. Close each opening double quote, and write one that "
            'is part of the text twice, inside a quoted cell: "a ""b"" c".'
        ) from None


def _cell(text: str) -> str:
    if formula := _TEXT_FORMULA.fullmatch(text):
        text = formula[1]
    return WindowsText(text) if "\r\n" in text else with_newlines(text)
