"""Rows from a file, whichever container it is: JSON, a table, a workbook or Parquet."""

import io
import re
import zipfile
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from locos_tl.errors import InputError, first_line
from locos_tl.io.files import decode, read_bytes, require_size, with_newlines
from locos_tl.io.json_text import looks_like_json
from locos_tl.io.rows import Expected, Row, json_rows, make_row
from locos_tl.io.tables import TITLE_LINES, table_rows

SUFFIXES = (".json", ".jsonl", ".csv", ".tsv", ".xlsx", ".parquet", ".gz")
_ZIP = b"PK\3\4"
_PARQUET = b"PAR1"
_FIXED_DIGITS = re.compile(r"0+(\.0+)?")  # a cell's number format, such as 000 or 0.00


def file_rows(
    path: Path, expected: Expected, encoding: str | None = None, sheet: str | None = None
) -> Iterable[Row]:
    """The content decides the container, and not the file's name."""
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
