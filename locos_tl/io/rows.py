"""Rows of named fields, and their values as text, lists or truth values, however spelled."""

import ast
import io
import re
import warnings
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import pandas as pd

from locos_tl.errors import InputError, counted, warn
from locos_tl.io.files import Written, parse_json

MAX_LINE = 2**27  # characters in one row; a prompt of ten million tokens is a third of it

Fields = Mapping[str, Any]

_TOKEN = re.compile(
    r"""
      '(?:[^'\\]|\\.)*'? | "(?:[^"\\]|\\.)*"?   # a string
    | array\( | ,\s*dtype=[^)]*\)               # what NumPy puts around an array inside a dict
    | [\[\]{}(),:]
    | [^\s\[\]{}(),:'"]+                        # a number, True, None
    """,
    re.VERBOSE | re.DOTALL,
)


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
    """A field's name evened out: `Ground Truth` and ` ground-truth ` are `ground_truth`."""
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
    """The rows of a JSON object: itself, or rows by column, by index or under some key."""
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


def is_blank(value: Any) -> bool:
    return value is None or (isinstance(value, str) and not value.strip())


def required(fields: Fields, name: str) -> Any:
    if fields.get(name) is None:
        raise InputError(f"No {name!r} field, or an empty one: fill it in, or remove the row.")
    return fields[name]


def as_text(value: Any, name: str) -> str:
    """A field as text. A number keeps the spelling that it had in the file."""
    if isinstance(value, Written):
        return value.text
    if isinstance(value, str) or type(value) is int:
        return str(value)
    raise InputError(
        f"The {name} must be text, but is {value!r:.40}: quote it, format its column as text, or "
        "read the table with dtype=str and keep_default_na=False."
    )


def text_of(fields: Fields, name: str) -> str:
    text = as_text(required(fields, name), name).strip()
    if not text:
        raise InputError(f"The {name} is empty: fill it in, or remove the row.")
    return text


def as_texts(value: Any, name: str) -> list[str]:
    """One text or a list of them. In a table, `["a", "b"]` is a list and `[1, 2]` is text."""
    items = structured(value)
    if not isinstance(items, (list, tuple)):
        return [as_text(value, name).strip()]
    if isinstance(value, str) and not all(isinstance(item, str) for item in items):
        return [value.strip()]
    return [as_text(item, name).strip() for item in items]


def list_in(value: Any, name: str) -> list[str]:
    """A field that is a list by its name. A table may also write it as `a|b`, or leave it empty."""
    if is_blank(value):
        return []
    if isinstance(value, str) and not isinstance(structured(value), list):
        return [part.strip() for part in value.split("|") if part.strip()]
    return as_texts(value, name)


def is_true(value: Any) -> bool:
    return str(value).strip().lower() in ("true", "yes", "1", "1.0")


def require_in_prompt(fields: Fields, name: str, prompt: str) -> None:
    """Refuse a part that a whole prompt lacks: the model would never see it."""
    value = fields.get(name)
    parts = structured(value) if isinstance(structured(value), list) else [value]
    words = " ".join(prompt.casefold().split())
    if not is_blank(value) and not all(" ".join(str(x).casefold().split()) in words for x in parts):
        raise InputError(
            f"The {name} is not in the prompt, so the model would not see it. Put it there, or "
            "remove that field; or give the fields context and question, and no prompt."
        )


def structured(cell: Any) -> Any:
    """A list or a mapping that a table holds as text, as JSON, Python or NumPy spell it.

    Any other cell stays as it is.
    """
    if not isinstance(cell, str) or not cell.lstrip().startswith(("[", "(", "{")):
        return cell
    for parse in (_from_json, _from_python):
        try:
            value = parse(cell)
        except (ValueError, SyntaxError, TypeError, MemoryError, RecursionError):
            continue
        if isinstance(value, (list, tuple)):
            return list(value)
        if isinstance(value, dict):
            return value
    return cell


def _from_json(text: str) -> Any:
    return parse_json(text, "", parse_float=Written)


def _from_python(text: str) -> Any:
    """A value as Python or NumPy prints it. NumPy's `['a' 'b']` gets its commas back."""
    tokens: list[str] = []
    for token in _TOKEN.findall(text):
        if token == "array(":
            token = "("
        elif token.startswith(",") and "dtype" in token:
            token = ")"
        after_a_value = tokens and tokens[-1] not in ("[", "(", "{", ",", ":")
        if after_a_value and token not in ("]", ")", "}", ",", ":"):
            tokens.append(",")
        tokens.append(token)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # of backslashes in the text
        return ast.literal_eval("".join(tokens))


class Remarks:
    """What a reader has to say about some rows. Each remark is said once, with its count."""

    def __init__(self) -> None:
        self._left_out = Counter[str]()
        self._noted = Counter[str]()

    def leave_out(self, reason: str) -> None:
        """Note a row that is left out. `reason` completes "left out 3 rows …"."""
        self._left_out[reason] += 1

    def note(self, remark: str) -> None:
        self._noted[remark] += 1

    @property
    def left_out(self) -> str:
        return "; ".join(f"{counted(n, 'row')} {reason}" for reason, n in self._left_out.items())

    def say(self, name: str) -> list[str]:
        """Warn of them all, and return the warnings."""
        said = [f"{name}: in {counted(n, 'row')}, {remark}" for remark, n in self._noted.items()]
        if self._left_out:
            said.append(f"{name}: left out {self.left_out}.")
        for remark in said:
            warn(remark)
        return said
