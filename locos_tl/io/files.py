"""Reading users' text files, and writing ours so that a crash leaves the old file whole."""

import codecs
import json
import os
import re
import uuid
from pathlib import Path
from typing import Any

import pandas as pd

from locos_tl.errors import InputError, first_line, warn

PathLike = str | os.PathLike[str]

MAX_FILE_BYTES = 2**31
MAX_NESTING = 32

_MARKS = (  # UTF-32's mark starts with UTF-16's
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)
# Three accented letters in a row, or a sign that is a common letter in some other code page.
_NOT_WESTERN = re.compile("[À-ÿ]{3}|[\ufffdƒ‚„†‡ˆ‰ŠšŽžŸ¤¥¦¨¬¯´¸¹¾ÐðÞþÝý]|[a-zA-Z][³£]|[a-z][À-Þ]")


def read_text(path: PathLike, encoding: str | None = None) -> str:
    """A text file, with its line ends as `\\n`."""
    path = Path(path).expanduser()
    if (size := path.stat().st_size) > MAX_FILE_BYTES:
        raise InputError(f"{path} has {size:,} bytes; the limit is {MAX_FILE_BYTES:,}. Split it.")
    data = path.read_bytes()
    if data.startswith((b"PK\3\4", b"\x1f\x8b", b"PAR1")):
        raise InputError(
            f"{path} is a workbook, an archive or Parquet: save it as CSV, or pass a DataFrame."
        )
    try:
        text = data.decode(encoding or _unicode_encoding(data))
    except LookupError:
        raise InputError(f"Unknown encoding {encoding!r}: give one such as 'cp1251'.") from None
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        if encoding or (western := _western(data)) is None:
            raise InputError(
                f"{path}, line {line}: not {encoding or 'UTF-8'} text, and its encoding cannot be "
                f"told. "
                "Save it as UTF-8, or name the encoding of a trials file (encoding=, --encoding)."
            ) from None
        text = western
        warn(f"{path} is not UTF-8, and was read as Windows-1252: check line {line}.")
    if "\0" in text:
        raise InputError(
            f"{path} is binary, or holds a NUL character: save it as plain UTF-8 text."
        )
    return text.removeprefix("\ufeff").replace("\r\n", "\n").replace("\r", "\n")


def _unicode_encoding(data: bytes) -> str:
    if marked := next((name for mark, name in _MARKS if data.startswith(mark)), None):
        return marked
    even, odd = (data[start:32:2] for start in (0, 1))  # with no mark, ASCII shows the byte order
    if any(even) != any(odd) and len(data) > 1:
        return "utf-16-le" if any(even) else "utf-16-be"
    return "utf-8"


def _western(data: bytes) -> str | None:
    """The text as Windows-1252, unless it looks like another code page or like damaged UTF-8."""
    text = data.decode("cp1252", errors="replace")
    return None if _NOT_WESTERN.search(text) or not data.decode(errors="ignore").isascii() else text


def parse_json(text: str, where: str, **options: Any) -> Any:
    """JSON with no repeated key and no deep nesting. Errors start with `where`."""

    def unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        if len(result := dict(pairs)) < len(pairs):
            keys = [key for key, _ in pairs]
            twice = next(key for key in result if keys.count(key) > 1)
            raise InputError(f"{where}: the key {twice!r} is given twice. Keep one.")
        return result

    try:
        value = json.loads(text, object_pairs_hook=unique, **options)
    except json.JSONDecodeError as error:
        line = f"line {error.lineno}, " * ("\n" in text.strip())
        raise InputError(
            f"{where}: not valid JSON ({error.msg}: {line}column {error.colno})."
        ) from None
    except InputError:
        raise
    except ValueError as error:  # an integer of thousands of digits
        raise InputError(f"{where}: {first_line(error)}") from None
    except RecursionError:
        pass
    else:
        level = [value]
        for _ in range(MAX_NESTING + 1):
            inner = (x.values() if isinstance(x, dict) else x for x in level if _nests(x))
            if not (level := [item for items in inner for item in items if _nests(item)]):
                return value
    raise InputError(f"{where}: nested more than {MAX_NESTING} levels deep. Flatten it.")


def _nests(value: Any) -> bool:
    return isinstance(value, (dict, list))


def require_version(data: Any, kind: str, newest: int, where: str) -> None:
    """Refuse what is not one of our files of this kind, or comes from a later release."""
    if not isinstance(data, dict) or data.get("format") != kind:
        raise InputError(f'{where} is not a {kind} file: it lacks "format": "{kind}".')
    if data.get("version") not in range(1, newest + 1):
        raise InputError(
            f"{where} has format version {data.get('version')!r}, and this release reads up to "
            f"{newest}: upgrade locos_tl."
        )


def write_text(path: PathLike, text: str) -> None:
    write_bytes(path, text.encode())


def write_bytes(path: PathLike, data: bytes) -> None:
    """Write all of the data or leave the file as it was."""
    path = Path(path).expanduser()
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}.tmp")
    try:
        with draft.open("wb") as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def write_csv(path: PathLike, frame: pd.DataFrame) -> None:
    """Text that a spreadsheet would run as a formula gets a leading apostrophe."""

    def as_text(cell: Any) -> Any:
        formula = isinstance(cell, str) and cell.lstrip().startswith(("=", "+", "-", "@"))
        return "'" + cell if formula else cell

    write_text(path, frame.map(as_text).to_csv(index=False, lineterminator="\n"))
