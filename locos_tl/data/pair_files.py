"""Files of prompt pairs: ours, and those of EAP-IG, feature-circuits and auto-circuit.

A file is read and checked with no model. It becomes a `Task` once there is a tokenizer.
"""

import re
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import pandas as pd

from locos_tl.data.pair import Metric
from locos_tl.data.task import Answer, Task, texts_of
from locos_tl.errors import InputError, counted, excerpt, first_few, located, warn
from locos_tl.heads import Marks
from locos_tl.io.files import parse_json, read_text
from locos_tl.io.rows import Expected, Fields, as_text, is_blank, structured
from locos_tl.io.sources import ReadOptions, open_rows
from locos_tl.model.checking.self_check import checked_view
from locos_tl.model.running.batch import Batching
from locos_tl.model.running.decode import new_batch
from locos_tl.model.text.prompt import lacks_a_space
from locos_tl.model.text.tokenizer import Tokenizer

# The names that each column may have.
_COLUMNS = {
    "clean": ("clean", "clean_prompt", "clean_prefix"),
    "corrupted": ("corrupted", "corrupt", "corrupted_prompt", "corrupt_prompt", "patch_prefix"),
    "answer": ("answer", "answers", "clean_answer", "correct_answer", "correct"),
    "rival": (
        *("rival", "rivals", "wrong_answer", "wrong_answers", "wrong", "incorrect_answer"),
        *("incorrect", "corrupted_answer", "corrupt_answer", "patch_answer"),
    ),
}
_IDS = ("correct_idx", "incorrect_idx")  # EAP-IG's answer and rival, as token ids
_KNOWN = {"", "unnamed_0", *_IDS}.union(*_COLUMNS.values())  # with pandas's index
_LIKE_A_RIVAL = re.compile(r"rival|wrong|incorrect|distractor|foil|counterfactual|_answer|answer_")
_HEADER = Expected(
    lambda names: all(names.intersection(_COLUMNS[column]) for column in ("clean", "corrupted")),
    "clean, corrupted and answer; and optionally rival",
)
_IDS_TRIED = 8  # pairs, on which the model must expect the answers that token ids stand for


class PairRow(NamedTuple):
    """One row, as it is written."""

    label: str
    clean: str
    corrupted: str
    answer: Answer | None
    rival: Answer | None
    ids: list[int]  # of the answer and any rival, in place of their texts
    values: dict[str, Any]  # its other columns


class PairTable(NamedTuple):
    """The content of a file of pairs."""

    name: str
    rows: list[PairRow]
    positions: dict[str, int]  # auto-circuit's named tokens, counted with no BOS
    is_for_any_model: bool  # as feature-circuits' files are, so that not every pair need fit

    def task(self, tokenizer: Tokenizer, metric: Metric | None) -> Task:
        rows = self.rows
        remarks = []
        if rows[0].ids:
            rows = _decoded(tokenizer, self.name, rows)
            texts = list(dict.fromkeys(repr(row.answer) for row in rows))
            remarks.append(f"The token ids of the answers stand for {first_few(texts)}.")
        fitting = [row for row in rows if _has_one_length(tokenizer, row)]
        if self.is_for_any_model and 0 < len(fitting) < len(rows):
            remarks.append(
                f"{self.name}: left out {counted(len(rows) - len(fitting), 'pair')} whose two "
                "prompts have unequally many of this model's tokens."
            )
            warn(remarks[-1])
            rows = fitting

        columns: Any = dict(zip(PairRow._fields, zip(*rows, strict=True), strict=True))
        answers, rivals = (columns[x] if columns[x][0] else None for x in ("answer", "rival"))
        shift = int(tokenizer.bos is not None)
        task = Task(
            columns["clean"],
            columns["corrupted"],
            answers,
            rivals,
            positions={name: at + shift if at >= 0 else at for name, at in self.positions.items()},
            metric=metric,
            values={name: _numbers(x) for name, x in pd.DataFrame(columns["values"]).items()},
        )
        task.name = Path(self.name).name
        task.remarks = remarks
        both = zip(task.items, rows, strict=True)
        task.items = [item._replace(label=row.label) for item, row in both]
        return task


def read_pairs(source: Any, options: ReadOptions, metric: Metric | None = None) -> PairTable:
    """Read a table of pairs. Prompts and answers are taken as written.

    Only in a file where no answer begins with a space does a new word get one.
    """
    name, given, file = open_rows(source, _HEADER, options)
    rows: list[PairRow] = []
    is_for_any_model = False
    for where, fields in given:
        is_for_any_model = "patch_prefix" in fields
        with located(where):
            rows.append(_row_of(f"at {where.rpartition(', ')[2]}", fields))
            if _filled(rows[-1]) != _filled(rows[0]):
                raise InputError("Give every row an answer, and every row a rival or none.")
    if not rows:
        raise InputError(f"{name} holds no pairs: each row needs {_HEADER.fields}.")
    if not (rows[0].answer or rows[0].ids or metric):
        raise InputError(
            f"{name} has no 'answer' field. Add one, or give a metric: \"kl\" (--metric kl), or a "
            f"function of the logits and the other fields ({first_few(list(rows[0].values))})."
        )
    answers = [text for row in rows for text in texts_of(row.answer) + texts_of(row.rival)]
    _refuse_token_ids(name, rows, answers)
    if not any(answer[0].isspace() for answer in answers):
        rows = [_with_spaces(row) for row in rows]
    return PairTable(name, rows, _word_indices(file, options), is_for_any_model)


def _filled(row: PairRow) -> tuple[bool, bool, int]:
    return bool(row.answer), bool(row.rival), len(row.ids)


def _row_of(label: str, fields: Fields) -> PairRow:
    clean, corrupted, answer, rival = (_cell(fields, column) for column in _COLUMNS)
    for column, text in (("clean", clean), ("corrupted", corrupted)):
        if not text:
            raise InputError(
                f"No {column!r} field, or an empty one: each row needs {_HEADER.fields}."
            )
    values = {name: value for name, value in fields.items() if name not in _KNOWN}
    ids = [_token_id(fields[x], x) for x in _IDS if not answer and not is_blank(fields.get(x))]
    if (unused := list(filter(_LIKE_A_RIVAL.search, values))) and not rival and len(ids) < 2:
        raise InputError(
            f"The field {unused[0]!r} may hold the rival: name it rival, or remove it."
        )
    if clean.endswith(" ") and any(x[0] == " " or x[0].isalpha() for x in texts_of(answer)):
        raise InputError(
            "The prompt ends with a space. That may be the cell's padding, and a model reads a "
            "word's space as part of the word: remove it."
        )
    return PairRow(label, clean, corrupted, answer, rival, ids, values)


def _cell(fields: Fields, column: str) -> Any:
    """The text in a column of any of its names, or an answer's several texts; or else None."""
    given = [name for name in _COLUMNS[column] if not is_blank(fields.get(name))]
    if column in given:
        given = [column]
    if len(given) > 1:
        raise InputError(f"Both {given[0]} and {given[1]} could be the {column}: keep one.")
    if not given:
        return None
    value = fields[given[0]]
    if column in ("clean", "corrupted"):
        return as_text(value, given[0])
    listed = structured(value) if isinstance(structured(value), list) else [value]
    texts = [as_text(item, given[0]).rstrip(" \t") for item in listed]
    if not texts or not all(texts):
        raise InputError(f"The {given[0]} is {value!r:.40}: give one text, or a list of texts.")
    return texts[0] if len(texts) == 1 else tuple(texts)


def _token_id(value: Any, name: str) -> int:
    if not (match := re.fullmatch(r"\s*(\d{1,9})(\.0*)?\s*", str(value))):
        raise InputError(f"The {name} must be a token's id, not {value!r:.40}.")
    return int(match[1])


def _refuse_token_ids(name: str, rows: list[PairRow], answers: list[str]) -> None:
    """Refuse large bare numbers as answers to prompts with no digits: they are token ids."""
    if answers and all(answer.isdecimal() for answer in answers) and max(map(len, answers)) > 2:
        for row in rows:
            if not re.search(r"\d", row.clean):
                raise InputError(
                    f"{name}, {row.label}: the answer {excerpt(texts_of(row.answer)[0])} looks "
                    f"like a token id. If it is one, name its column {_IDS[0]}; if the number is "
                    "meant, put a space before it."
                )


def _with_spaces(row: PairRow) -> PairRow:
    def spaced(answer: Any) -> Any:
        if isinstance(answer, tuple):
            return tuple(map(spaced, answer))
        return f" {answer}" if answer and lacks_a_space(row.clean, answer) else answer

    return row._replace(answer=spaced(row.answer), rival=spaced(row.rival))


def _word_indices(file: Path | None, options: ReadOptions) -> dict[str, int]:
    """The names of tokens that auto-circuit's files hold beside their rows."""
    if file is None or ".json" not in [suffix.lower() for suffix in file.suffixes]:
        return {}
    text = read_text(file, options.encoding)
    indices = parse_json(text, str(file)).get("word_idxs", {}) if '"word_idxs"' in text else {}
    if not isinstance(indices, dict) or not all(type(at) is int for at in indices.values()):
        raise InputError(f"{file}: word_idxs must map names to the indices of tokens.")
    return indices


def _numbers(column: pd.Series) -> pd.Series:
    """A column as numbers, if it holds nothing else."""
    with suppress(ValueError, TypeError):
        return pd.to_numeric(column)
    return column


def _has_one_length(tokenizer: Tokenizer, row: PairRow) -> bool:
    return len(tokenizer.encode(row.clean).tokens) == len(tokenizer.encode(row.corrupted).tokens)


def _decoded(tokenizer: Tokenizer, name: str, rows: list[PairRow]) -> list[PairRow]:
    """The rows with texts for their token ids, unless the ids are another tokenizer's."""

    def refusal(row: PairRow, cause: str) -> InputError:
        return InputError(
            f"{name}, {row.label}: {cause}. So the ids are not those of {tokenizer.view.name}: "
            "use the model that the file was made for, or give texts as answer and rival."
        )

    decoded = []
    for row in rows:
        if max(row.ids) >= len(tokenizer.hf):
            raise refusal(row, f"there is no token {max(row.ids)}")
        texts = [tokenizer.decode_reply([token]) for token in row.ids]
        for token, text in zip(row.ids, texts, strict=True):
            if tokenizer.encode_reply(row.clean, text).tokens != [token]:
                raise refusal(row, f"the id {token} is {text!r}, which cannot follow the prompt")
        decoded.append(row._replace(answer=texts[0], rival=texts[1] if texts[1:] else None))
    tried = decoded[:_IDS_TRIED]
    unexpected = [row for row in tried if _is_unexpected(tokenizer, row)]
    if len(unexpected) > len(tried) / 2:
        first = unexpected[0]
        raise refusal(
            first, f"the id {first.ids[0]} is {first.answer!r}, which makes no sense there"
        )
    return decoded


def _is_unexpected(tokenizer: Tokenizer, row: PairRow) -> bool:
    """Whether the answer is not in its prompt, and the model finds it less likely than a blind
    guess does, by a factor of ten.
    """
    tokens = tokenizer.encode(row.clean).tokens
    view = checked_view(tokenizer.view.model)
    batch = new_batch(view, Batching(), [Marks(len(tokens))])
    logits = batch.feed([tokens], [len(tokens) - 1])[0, 0]
    return row.ids[0] not in tokens and bool(logits.softmax(-1)[row.ids[0]] < 0.1 / len(logits))
