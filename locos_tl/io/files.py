"""Files: reading a user's, and writing ours so that a crash leaves the old file whole.

Our own formats are JSON or safetensors, and each file carries its format's name and version.
"""

import csv
import gzip
import io
import json
import os
import re
import uuid
import zlib
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from hashlib import sha256
from pathlib import Path
from typing import Any

import chardet
import pandas as pd
from safetensors import SafetensorError, safe_open
from safetensors.torch import save
from torch import Tensor

from locos_tl.errors import InputError, excerpt, first_line, warn

PathLike = str | os.PathLike[str]

MAX_FILE_BYTES = 2**31  # as stored, and once unpacked
_GZIP = b"\x1f\x8b"
_BLOCK = 2**24
_SURE_ENOUGH = 0.07  # chardet's confidence. Its wrong guesses on short files have 0.06 or less
_SUFFIXES = ".csv .tsv .xlsx .parquet .json .jsonl .html .htm .pdf .png .svg .tex .pt .pkl .npy .gz"

_START = re.compile(r"\s*(\{|\[\s*[\[{\]])")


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
    """The text with every line end as `\n`."""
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
    """Write a table so that text stays in its cell, and a spreadsheet does not run it."""
    safe = frame.map(_not_a_formula).rename(columns=_not_a_formula)
    text = safe.to_csv(index=False, lineterminator="\n")
    if "\r" in text:  # the csv module quotes only the line end that it writes itself
        text = safe.to_csv(index=False, lineterminator="\n", quoting=csv.QUOTE_NONNUMERIC)
    write_text(path, text)


def _not_a_formula(cell: Any) -> Any:
    if isinstance(cell, str) and cell.lstrip().startswith(("=", "+", "-", "@")):
        return "'" + cell
    return cell


class Written(float):
    """A number that remembers its spelling: the answer 1.50 is not the answer 1.5."""

    text: str

    def __new__(cls, text: str) -> "Written":
        number = super().__new__(cls, text)
        number.text = text
        return number


def looks_like_json(text: str) -> bool:
    return bool(_START.match(text))


def parse_json(text: str, where: str, **options: Any) -> Any:
    """JSON with no repeated key. Errors start with `where`."""

    def with_unique_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        result = dict(pairs)
        if len(result) < len(pairs):
            [(twice, _)] = Counter(key for key, _ in pairs).most_common(1)
            raise InputError(f"{where}: the key {twice!r} is given twice. Keep one.")
        return result

    try:
        return json.loads(text, object_pairs_hook=with_unique_keys, **options)
    except json.JSONDecodeError as error:
        place = f"column {error.colno}"
        if "\n" in text.strip():
            place = f"line {error.lineno}, {place}"
        raise InputError(f"{where}: not valid JSON ({error.msg}: {place}).") from None
    except InputError:
        raise
    except ValueError as error:  # an integer of thousands of digits
        raise InputError(f"{where}: {first_line(error)}") from None
    except RecursionError:
        raise InputError(f"{where}: nested too deep to be read. Flatten it.") from None


def require_version(data: Any, kind: str, newest: int, where: str) -> None:
    """Refuse what is not one of our files of this kind, or comes from a later release."""
    if not isinstance(data, dict) or data.get("format") != kind:
        raise InputError(f'{where} is not a {kind} file: it lacks "format": "{kind}".')
    if data.get("version") not in range(1, newest + 1):
        raise InputError(
            f"{where} has format version {data.get('version')!r}, and this release reads up to "
            f"{newest}: upgrade locos_tl."
        )


def write_tensors(
    path: PathLike, kind: str, version: int, tensors: Mapping[str, Tensor], notes: Mapping[str, Any]
) -> None:
    header = json.dumps({"format": kind, "version": version, **notes})
    plain = {name: x.cpu().contiguous() for name, x in tensors.items()}
    write_bytes(path, save(plain, {"locos_tl": header}))


def read_tensors(
    path: PathLike, kind: str, newest: int
) -> tuple[dict[str, Tensor], dict[str, Any]]:
    try:
        with safe_open(path, "pt") as file:
            notes = parse_json((file.metadata() or {}).get("locos_tl", "{}"), str(path))
            require_version(notes, kind, newest, str(path))
            return {name: file.get_tensor(name).clone() for name in list(file.keys())}, notes
    except SafetensorError as error:
        raise InputError(
            f"{path} is damaged ({first_line(error)}): restore or delete it."
        ) from None
