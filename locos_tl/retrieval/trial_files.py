"""Reading trials from JSONL."""

from typing import Any

from locos_tl.errors import InputError
from locos_tl.files import PathLike, parse_json, read_text
from locos_tl.retrieval.trials import FORMAT_VERSION, Trial, Trials


class _Written(float):
    """A JSON number that remembers its spelling: the answer 1.50 is not the answer 1.5."""

    text: str

    def __new__(cls, text: str) -> "_Written":
        number = super().__new__(cls, text)
        number.text = text
        return number


def read_trials(path: PathLike) -> Trials:
    """Read a JSONL file, in order: `prompt` (or `context` and `question`), `needle`, `answer`."""
    trials = []
    for number, line in enumerate(read_text(path).split("\n"), 1):
        if not line.strip():
            continue
        where = f"{path}, line {number}"
        row = parse_json(line, where, parse_float=_Written)
        try:
            trials.append(_trial(row))
        except InputError as error:
            raise InputError(f"{where}: {error}") from None
    if not trials:
        raise InputError(f"{path} holds no trials: write one JSON object a line.")
    return Trials(trials)


def _trial(row: Any) -> Trial:
    if not isinstance(row, dict):
        raise InputError("Expected one JSON object a line, with prompt, needle and answer.")
    fields = {key.strip().lower(): value for key, value in row.items()}
    if len(fields) < len(row):
        raise InputError("Two fields differ only in case or spacing: keep one.")
    version = fields.get("version")
    if isinstance(version, int) and version > FORMAT_VERSION:
        raise InputError(
            f"Trial format version {version} is newer than this release: upgrade locos_tl."
        )
    context, question = fields.get("context"), fields.get("question")
    if "prompt" not in fields and isinstance(context, str) and isinstance(question, str):
        fields["prompt"] = f"{context}\n\nQuestion: {question.strip()}\nAnswer:"
    if missing := [name for name in ("prompt", "needle", "answer") if name not in fields]:
        raise InputError(
            f"No {missing[0]!r} field: a trial needs prompt (or context and question), needle "
            "and answer."
        )
    meta = fields.get("meta") or {}
    return Trial(
        fields["prompt"],
        fields["needle"],
        _text(fields["answer"]),
        id=_text(fields.get("id")),
        meta=meta,
    )


def _text(value: Any) -> Any:
    """Numbers as they were written. Anything else is for `Trial` to accept or refuse."""
    if isinstance(value, list):
        return [_text(item) for item in value]
    if isinstance(value, _Written):
        return value.text
    return str(value) if type(value) is int else value
