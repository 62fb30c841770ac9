"""Sets of needles that go into a haystack: NoLiMa's, and Wu et al.'s."""

import random
import re
from collections.abc import Iterator, Mapping

from locos_tl.data.formats.reader import Reading, id_of
from locos_tl.data.haystack import Needle
from locos_tl.data.meta import TrialMeta
from locos_tl.errors import InputError
from locos_tl.io.assembly import asking, assemble
from locos_tl.io.fields import Fields, as_text, as_texts, required, structured, text_of

_PLACEHOLDER = re.compile(r"\{(CHAR|\d+)\}")


def read_wu(fields: Fields, reading: Reading) -> Iterator[Needle]:
    yield Needle(
        text_of(fields, "needle"),
        (text_of(fields, "real_needle"),),
        after="\n\n" + asking(text_of(fields, "question")),
        id=id_of(fields),
        meta={"metric": "ROUGE-1 recall"},
    )


def read_nolima(fields: Fields, reading: Reading) -> Iterator[Needle]:
    entry = text_of(fields, "id")
    needle = text_of(fields, "needle")
    template = fields.get("task_template") or assemble("{haystack}", asking("{question}")).text
    if template.count("{haystack}") != 1 or "{question}" not in template:
        raise InputError("The task_template must hold {haystack} once, and {question}.")
    before, after = template.split("{haystack}")
    if system := (fields.get("system_prompt") or "").strip():
        before = f"{system}\n\n{before}"
    distractors = structured(fields.get("distractors")) or {}
    # 0402 and 0402Inv state the same facts in two word orders.
    family = entry[:4] if entry[:4].isdigit() else entry.removesuffix("Inv")

    for test_id, test in structured(required(fields, "tests")).items():
        values = {str(i): as_text(x, "argument") for i, x in enumerate(test["input_args"], 1)}
        if fields.get("character_set"):
            names = as_texts(fields["character_set"], "name")
            drawn = random.Random(f"{reading.seed} {entry} {test_id}").choice(names)
            values["CHAR"] = names[0] if reading.first_name else drawn
        text = _filled(needle, values, test_id)
        if "{CHAR}" in needle:
            answers = [values["CHAR"]]
        else:
            answers = as_texts(required(test, "gold_answers"), "answer")
        for kind, form in structured(required(fields, "questions")).items():
            question = _filled(form, values, test_id)
            meta: TrialMeta = {
                "question_type": kind,
                "groups": [f"nolima {family} {test_id}"],
                "pool": f"nolima {family}",
            }
            distractor = distractors.get(kind)
            yield Needle(
                text,
                tuple(answers),
                before=before.replace("{question}", question),
                after=after.replace("{question}", question),
                distractors=(_filled(distractor, values, test_id),) if distractor else (),
                id=f"{entry}-{test_id}-{kind}",
                meta=meta,
            )


def _filled(text: str, values: Mapping[str, str], test_id: str) -> str:
    if unknown := set(_PLACEHOLDER.findall(text)) - set(values):
        raise InputError(
            f"Test {test_id} has no value for {{{min(unknown)}}}: add it to input_args or "
            "character_set."
        )
    return _PLACEHOLDER.sub(lambda match: values[match[1]], text)
