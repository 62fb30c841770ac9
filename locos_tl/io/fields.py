"""A row's fields as text, lists and truth values, however a table spelled them."""

import ast
import re
import warnings
from collections import Counter
from collections.abc import Mapping
from typing import Any

from locos_tl.errors import InputError, counted, warn
from locos_tl.io.json_text import Written, parse_json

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


def is_blank(value: Any) -> bool:
    return value is None or (isinstance(value, str) and not value.strip())


def required(fields: Fields, name: str) -> Any:
    if fields.get(name) is None:
        raise InputError(f"No {name!r} field, or an empty one: fill it in, or remove the row.")
    return fields[name]


def as_text(value: Any, name: str) -> str:
    """Numbers as they were written."""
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
    """A whole prompt is used as it is, so the model would never see a part that it lacks."""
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
    """NumPy prints `['a' 'b']`, which Python would read as one word: put the commas back."""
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
        """`reason` completes "left out 3 rows …"."""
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
