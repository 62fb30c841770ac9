"""Reading users' files, and writing ours so that a crash leaves the old file whole."""

import csv
import gzip
import io
import os
import re
import uuid
import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from hashlib import sha256
from pathlib import Path
from typing import Any

import chardet
import pandas as pd

from locos_tl.errors import InputError, excerpt, first_line, warn

PathLike = str | os.PathLike[str]

MAX_FILE_BYTES = 2**31  # as stored, and once unpacked
_GZIP = b"\x1f\x8b"
_BLOCK = 2**24
_SURE_ENOUGH = 0.07  # chardet's confidence. Its wrong guesses on short files have 0.06 or less
_SUFFIXES = ".csv .tsv .xlsx .parquet .json .jsonl .html .htm .pdf .png .svg .tex .pt .pkl .npy .gz"


def require_size(path: Path, size: int) -> None:
    if size > MAX_FILE_BYTES:
        raise InputError(
            f"{path} holds {size:,} bytes or more; the limit is {MAX_FILE_BYTES:,}. Split it."
        )


def read_bytes(path: PathLike) -> bytes:
    """A file's content, unpacked if it is gzip."""
    path = Path(path).expanduser()
    require_size(path, path.stat().st_size)
    data = path.read_bytes()
    if not data.startswith(_GZIP):
        return data
    try:
        with gzip.GzipFile(fileobj=io.BytesIO(data)) as packed:
            while packed.read(_BLOCK):  # measure it first, without holding it
                require_size(path, packed.tell())
        return gzip.decompress(data)
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise InputError(
            f"{path} is a damaged gzip file ({first_line(error)}): download it again."
        ) from None


def decode(data: bytes, path: PathLike, encoding: str | None = None) -> str:
    """Bytes as text, with their line ends as they are."""
    name = encoding or _detected(data, path)
    try:
        text = data.decode(name or "utf-8")
    except LookupError:
        raise InputError(f"Unknown encoding {encoding!r}: give one such as 'cp1251'.") from None
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise InputError(
            f"{path}, line {line}: not {name or 'plain'} text. Save it as UTF-8, or name its "
            "encoding (encoding=, --encoding)."
        ) from None
    if "\0" in text:
        raise InputError(f"{path} is binary, or holds a NUL character: save it as UTF-8 text.")
    if name and not encoding and not name.lower().startswith(("utf", "ascii")):
        _warn_of_code_page(path, name, text)
    return text.removeprefix("\ufeff")


def _detected(data: bytes, path: PathLike) -> str | None:
    era = chardet.EncodingEra.MODERN_WEB
    found = chardet.detect(data, encoding_era=era, max_bytes=len(data) + 1)
    if data and found["encoding"] and found["confidence"] < _SURE_ENOUGH:
        raise InputError(
            f"{path} is not Unicode, and has too few accented letters to tell its code page. Save "
            "it as UTF-8, or name its encoding (encoding=, --encoding), such as cp1252."
        )
    return found["encoding"]


def _warn_of_code_page(path: PathLike, name: str, text: str) -> None:
    """A few accented letters do not prove a code page, so show how the first of them was read."""
    first = re.search(r"[^\x00-\x7f]", text)
    at = first.start() if first else 0
    warn(
        f"{path} is not Unicode, and was read as {name}: {excerpt(text[max(0, at - 15) : at + 20])}"
        ". If that is wrong, save it as UTF-8, or name its encoding (encoding=, --encoding)."
    )


def with_newlines(text: str) -> str:
    """Every line end as `\\n`."""
    return text.replace("\r\n", "\n").replace("\r", "\n")


def read_text(path: PathLike, encoding: str | None = None) -> str:
    """A text file, with its line ends as `\\n`."""
    return with_newlines(decode(read_bytes(path), path, encoding))


def digest(text: str) -> str:
    """A short name for a text's content."""
    return sha256(text.encode()).hexdigest()[:12]


@contextmanager
def writing_to(path: Path) -> Iterator[None]:
    """Makes a failed write, such as on a full disk, name the file that the user asked for."""
    try:
        yield
    except OSError as error:
        raise OSError(error.errno, error.strerror or str(error), str(path)) from error


def require_suffix(path: PathLike, content: str, suffixes: Sequence[str], instead: str) -> None:
    """Refuse a name that promises another format than the file would have."""
    suffix = Path(path).suffix.lower()
    if suffix in _SUFFIXES.split() and suffix not in suffixes:
        raise InputError(f"This writes {content}, not {suffix}: name it {suffixes[0]}; {instead}.")


def write_bytes(path: PathLike, data: bytes) -> None:
    """Write all of the data or leave the file as it was."""
    path = Path(path).expanduser()
    draft = path.parent / f".{path.name}.{uuid.uuid4().hex[:8]}.tmp"
    with writing_to(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            with draft.open("wb") as file:
                file.write(data)
                file.flush()
                os.fsync(file.fileno())
            draft.replace(path)
        finally:
            draft.unlink(missing_ok=True)


def write_text(path: PathLike, text: str) -> None:
    write_bytes(path, text.encode())


def write_csv(path: PathLike, frame: pd.DataFrame) -> None:
    """Text stays in its cell, and a spreadsheet does not run it."""
    safe = frame.map(_not_a_formula).rename(columns=_not_a_formula)
    text = safe.to_csv(index=False, lineterminator="\n")
    if "\r" in text:  # the csv module quotes only the line end that it writes itself
        text = safe.to_csv(index=False, lineterminator="\n", quoting=csv.QUOTE_NONNUMERIC)
    write_text(path, text)


def _not_a_formula(cell: Any) -> Any:
    if isinstance(cell, str) and cell.lstrip().startswith(("=", "+", "-", "@")):
        return "'" + cell
    return cell
