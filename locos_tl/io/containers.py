"""Rows from a file in any container: CSV, TSV, JSON, a workbook or Parquet."""

import csv
import io
import re
import zipfile
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice
from pathlib import Path
from typing import Any

from locos_tl.errors import InputError, first_line
from locos_tl.io.files import decode, looks_like_json, read_bytes, require_size, with_newlines
from locos_tl.io.rows import MAX_LINE, Expected, Row, json_rows, lines_of, make_row

TITLE_LINES = 20  # that may stand above the header
_DELIMITERS = ",;\t|"
_LONGEST_HEADER = 10_000
_TEXT_FORMULA = re.compile(r'="([^"]*)"')  # how spreadsheets are told to keep leading zeros

SUFFIXES = (".json", ".jsonl", ".csv", ".tsv", ".xlsx", ".parquet", ".gz")
_ZIP = b"PK\3\4"
_PARQUET = b"PAR1"
_FIXED_DIGITS = re.compile(r"0+(\.0+)?")  # a cell's number format, such as 000 or 0.00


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


def file_rows(
    path: Path, expected: Expected, encoding: str | None = None, sheet: str | None = None
) -> Iterable[Row]:
    """The rows of a file. Its content decides the container, and not its name."""
    data = read_bytes(path)
    if data.startswith(_ZIP):
        return _workbook_rows(data, path, expected, sheet)
    if sheet:
        raise InputError(f"{path} is not a data set's folder or a workbook, so it has no splits.")
    if data.startswith(_PARQUET):
        return _parquet_rows(data, path)
    return text_rows(decode(data, path, encoding), str(path), expected)


def text_rows(text: str, name: str, expected: Expected) -> Iterable[Row]:
    if looks_like_json(text):
        return json_rows(with_newlines(text), name, expected)
    return table_rows(text, name, expected)


def _parquet_rows(data: bytes, path: Path) -> Iterator[Row]:
    import pyarrow
    import pyarrow.parquet

    try:
        file = pyarrow.parquet.ParquetFile(io.BytesIO(data))
        groups = [file.metadata.row_group(i) for i in range(file.num_row_groups)]
        require_size(path, sum(group.total_byte_size for group in groups))
        size = 0
        count = 0
        for batch in file.iter_batches(batch_size=64):
            size += batch.nbytes  # repeated values are stored once, so this can be far more
            require_size(path, size)
            for fields in batch.to_pylist():
                count += 1
                if any(value is not None for value in fields.values()):
                    yield make_row(f"{path}, row {count}", fields.items())
    except (pyarrow.ArrowException, OSError) as error:
        raise InputError(
            f"{path} is a damaged Parquet file ({first_line(error)}): download it again."
        ) from None


def _workbook_rows(data: bytes, path: Path, expected: Expected, sheet: str | None) -> list[Row]:
    tables = {}
    for title, cells in _sheets(data, path).items():
        if rows := list(_sheet_rows(cells, f"{path}, sheet {title!r}", expected)):
            tables[title] = rows
    if not tables:
        raise InputError(f"No sheet of {path} has rows under a header with {expected.fields}.")
    if sheet is None and len(tables) == 1:
        [sheet] = tables
    if sheet not in tables:
        raise InputError(
            f"{path} has rows in the sheets {', '.join(tables)}: choose one with split= (--split)."
        )
    return tables[sheet]


def _sheets(data: bytes, path: Path) -> dict[str, list[list[Any]]]:
    import openpyxl

    try:
        with zipfile.ZipFile(io.BytesIO(data)) as archive:
            require_size(path, sum(member.file_size for member in archive.infolist()))
        book = openpyxl.load_workbook(io.BytesIO(data), read_only=True, data_only=True)
        sheets = {}
        for sheet in book.worksheets:
            sheet.reset_dimensions()  # some programs record a wrong size
            sheets[sheet.title] = [[_as_shown(cell) for cell in row] for row in sheet.iter_rows()]
        return sheets
    except InputError:
        raise
    except Exception as error:  # zipfile, openpyxl and the XML parser share no base class
        raise InputError(
            f"{path} is an archive, but no .xlsx workbook ({first_line(error)}): unpack it, or "
            "save it as CSV."
        ) from None


def _as_shown(cell: Any) -> Any:
    """A number as the sheet shows it. A date, a percentage or money has no one spelling, and is
    left as a value that no reader takes for text."""
    from openpyxl.utils.escape import unescape

    value = cell.value
    if value is None:
        return ""
    if isinstance(value, str):
        return with_newlines(unescape(value))
    if type(value) not in (int, float):
        return value
    style = cell.number_format
    if style in ("General", "@"):
        return f"{value:.15g}"
    if _FIXED_DIGITS.fullmatch(style):
        decimals = len(style.partition(".")[2])
        return f"{value:0{len(style)}.{decimals}f}"
    return float(value)


def _sheet_rows(cells: Sequence[list[Any]], name: str, expected: Expected) -> Iterator[Row]:
    header = None
    for number, row in enumerate(cells, 1):
        if header is None:
            if number <= TITLE_LINES and expected.fits(row):
                header = row
        elif row != header and "".join(map(str, row)).strip():
            padded = row + [""] * len(header)
            yield make_row(f"{name}, row {number}", zip(header, padded, strict=False))
