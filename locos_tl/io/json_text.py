"""JSON that is read strictly, and the version that each of our formats carries."""

import json
import re
from collections import Counter
from typing import Any

from locos_tl.errors import InputError, first_line

_START = re.compile(r"\s*(\{|\[\s*[\[{\]])")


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
