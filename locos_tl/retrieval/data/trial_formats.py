"""What a row means in each format: a trial, or needles that still need a haystack."""

import random
import re
from collections.abc import Callable, Iterator, Mapping
from itertools import permutations
from typing import NamedTuple

from locos_tl.errors import InputError
from locos_tl.io.fields import (
    GROUNDED,
    Fields,
    Grounded,
    as_text,
    as_texts,
    asked,
    required,
    text_of,
)
from locos_tl.io.tables import Written, listed
from locos_tl.retrieval.data.haystack import Needle
from locos_tl.retrieval.data.matching import find_answer
from locos_tl.retrieval.data.trials import FORMAT_VERSION, Trial

# bAbI's closed sets of answers. A row does not name its task, so its target picks the set.
_PLACES = "bathroom bedroom garden hallway kitchen office cinema park school"
_LABELS = (_PLACES, "Bill Fred Jeff Mary apple football milk", "yes no maybe", "none one two three")
_LENIENT = {"metric": "normalised match"}


def _answer(fields: Fields, name: str, *alias_fields: str) -> str | list[str]:
    aliases = (
        as_texts(fields[key], key) for key in alias_fields if fields.get(key) not in (None, "")
    )
    answers = list(
        dict.fromkeys(
            [*as_texts(required(fields, name), name), *(a for some in aliases for a in some)]
        )
    )
    return answers[0] if len(answers) == 1 else answers


def _id(fields: Fields) -> str | None:
    return (
        None if fields.get("id") in (None, "") else str(getattr(fields["id"], "text", fields["id"]))
    )


def _ours(fields: Fields, seed: int) -> Iterator[Trial]:
    version = fields.get("version")
    if isinstance(version, int) and version > FORMAT_VERSION and "meta" in fields:
        raise InputError(
            f"Trial format version {version} is newer than this release: upgrade locos_tl."
        )
    if fields.get("prompt") or "context" not in fields:
        prompt = required(fields, "prompt")
    else:
        prompt = asked(as_text(required(fields, "context"), "context"), text_of(fields, "question"))
    # Only a file that we wrote may say that a trial has no needle; elsewhere it is an oversight.
    needle = fields.get("needle") if version and "needle" in fields else required(fields, "needle")
    if isinstance(needle, (int, Written)):
        needle = as_text(needle, "needle")
    if isinstance(needle, str) and needle.strip() not in str(prompt):
        needle = listed(needle)
    saved = isinstance(fields.get("answer"), (str, list)) and version and "meta" in fields
    answer = fields["answer"] if saved else _answer(fields, "answer", "aliases", "answer_aliases")
    meta = fields["meta"] if isinstance(fields.get("meta"), Mapping) else {}
    yield Trial(prompt, needle, answer, id=_id(fields), meta=meta)


def _musique(fields: Fields, seed: int) -> Iterator[Trial]:
    if str(fields.get("answerable")).lower() == "false":
        return
    context, spans = "", []
    for paragraph in listed(required(fields, "paragraphs")):
        context += "\n\n" * bool(context) + as_text(paragraph["title"], "title") + "\n"
        text = text_of(paragraph, "paragraph_text")
        if str(paragraph["is_supporting"]).lower() in ("true", "1"):
            spans.append((len(context), len(context) + len(text)))
        context += text
    answer = _answer(fields, "answer", "answer_aliases")
    yield Trial(
        asked(context, text_of(fields, "question")),
        spans or None,
        answer,
        id=_id(fields),
        meta=_LENIENT,
    )


def _babilong(fields: Fields, seed: int) -> Iterator[Trial]:
    question, target = text_of(fields, "question"), text_of(fields, "target")
    parts = target.split(",")[:4]  # several things carried, in any order
    orders = permutations(parts) if parts == target.split(",") else ()
    aliases = [target, *(joint.join(order) for order in orders for joint in (",", ", ", " and "))]
    labels = next((group.split() for group in _LABELS if parts[0] in group.split()), [])
    others = [x for x in labels if x not in parts and not find_answer([x], question)]
    answer = target if len(parts) == 1 else list(dict.fromkeys(aliases))
    prompt = asked(text_of(fields, "input"), question)
    yield Trial(
        prompt, None, answer, id=_id(fields), meta={"metric": "sole label", "other_labels": others}
    )


def _popqa(fields: Fields, seed: int) -> Iterator[Trial]:
    yield Trial(
        asked("", text_of(fields, "question")),
        None,
        _answer(fields, "possible_answers"),
        id=_id(fields),
        meta=_LENIENT,
    )


def _grounded(layout: Grounded) -> "Format":
    """The evidence is the needle, and the right response the answer."""

    def read(fields: Fields, seed: int) -> Iterator[Trial]:
        prompt, passage = layout.prompt(fields)
        yield Trial(prompt, (0, len(passage)), text_of(fields, layout.right), id=_id(fields))

    return Format(layout.name, layout.fields, read)


def _wu(fields: Fields, seed: int) -> Iterator[Needle]:
    after = "\n\n" + asked("", text_of(fields, "question"))
    yield Needle(
        text_of(fields, "needle"), (text_of(fields, "real_needle"),), after=after, id=_id(fields)
    )


def _nolima(fields: Fields, seed: int) -> Iterator[Needle]:
    entry, needle = text_of(fields, "id"), text_of(fields, "needle")
    template = fields.get("task_template") or asked("{haystack}", "{question}")
    if template.count("{haystack}") != 1 or "{question}" not in template:
        raise InputError("The task_template must hold {haystack} once, and {question}.")
    system = (fields.get("system_prompt") or "").strip()
    for test_id, test in required(fields, "tests").items():
        values = {str(i): as_text(x, "argument") for i, x in enumerate(test["input_args"], 1)}
        if fields.get("character_set"):
            values["CHAR"] = random.Random(f"{seed} {entry} {test_id}").choice(
                as_texts(fields["character_set"], "name")
            )

        def filled(text: str, values: Mapping[str, str] = values, test_id: str = test_id) -> str:
            if unknown := set(re.findall(r"\{(CHAR|\d+)\}", text)) - set(values):
                raise InputError(
                    f"Test {test_id} has no value for {{{min(unknown)}}}: add it to input_args or "
                    f"character_set."
                )
            return re.sub(r"\{(CHAR|\d+)\}", lambda match: values[match[1]], text)

        text = filled(needle)
        answers = (
            [values["CHAR"]]
            if "{CHAR}" in needle
            else as_texts(required(test, "gold_answers"), "answer")
        )
        for kind, question in required(fields, "questions").items():
            before, after = (
                part.replace("{question}", filled(question))
                for part in template.split("{haystack}")
            )
            distractor = (fields.get("distractors") or {}).get(kind)
            yield Needle(
                text,
                tuple(answers),
                before=f"{system}\n\n" * bool(system) + before,
                after=after,
                distractors=(filled(distractor),) if distractor else (),
                id=f"{entry}-{test_id}-{kind}",
                meta={"question_type": kind, "groups": [f"nolima {entry} {test_id}"]},
            )


Reader = Callable[[Fields, int], Iterator[Trial] | Iterator[Needle]]


class Format(NamedTuple):
    name: str
    fields: str  # those that it is recognised by
    read: Reader


FORMATS = (
    Format("ours", "prompt needle answer", _ours),
    Format("ours", "context question needle answer", _ours),
    Format("nolima", "needle questions tests", _nolima),
    Format("wu", "needle real_needle question", _wu),
    Format("musique", "question answer paragraphs", _musique),
    Format("babilong", "input question target", _babilong),
    Format("popqa", "question possible_answers", _popqa),
    *map(_grounded, GROUNDED),
)
