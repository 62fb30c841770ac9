"""Sets of needles that go into a haystack: NoLiMa's, and Wu et al.'s."""

import random
import re
from collections.abc import Iterator, Mapping

from locos_tl.data.formats.reader import NeedleChoice, id_of
from locos_tl.data.haystack import Needle
from locos_tl.data.meta import TrialMeta
from locos_tl.errors import InputError
from locos_tl.io.assembly import asking, assemble
from locos_tl.io.fields import Fields, as_text, as_texts, required, structured, text_of

_PLACEHOLDER = re.compile(r"\{(CHAR|\d+)\}")
_N_RIVALS = 3
_OTHER_FACTS = (  # that answer none of NoLiMa's questions
    "It turned out that {CHAR} keeps bees behind the house.",
    "A note said that {CHAR} had sold an old bicycle.",
    "For some years {CHAR} has been learning to mend clocks.",
)


def read_wu(fields: Fields, reading: NeedleChoice) -> Iterator[Needle]:
    yield Needle(
        text_of(fields, "needle"),
        (text_of(fields, "real_needle"),),
        after="\n\n" + asking(text_of(fields, "question")),
        id=id_of(fields),
        meta={"metric": "ROUGE-1 recall"},
    )


def read_nolima(fields: Fields, reading: NeedleChoice) -> Iterator[Needle]:
    entry = text_of(fields, "id")
    needle = text_of(fields, "needle")
    template = fields.get("task_template") or assemble("{haystack}", asking("{question}")).text
    if template.count("{haystack}") != 1 or "{question}" not in template:
        raise InputError("The task_template must hold {haystack} once, and {question}.")
    template = template.replace("{{", "{").replace("}}", "}")  # it is a Python format string
    before, after = template.split("{haystack}")
    if system := (fields.get("system_prompt") or "").strip():
        before = f"{system}\n\n{before}"
    distractors = structured(fields.get("distractors")) or {}
    # 0402 and 0402Inv state the same facts in two word orders.
    family = entry[:4] if entry[:4].isdigit() else entry.removesuffix("Inv")

    tests = {
        test_id: {str(i): as_text(x, "argument") for i, x in enumerate(test["input_args"], 1)}
        for test_id, test in structured(required(fields, "tests")).items()
    }
    for test_id, test in structured(fields["tests"]).items():
        values = dict(tests[test_id])
        rng = random.Random(f"{reading.seed} {entry} {test_id}")
        names = as_texts(fields["character_set"], "name") if fields.get("character_set") else []
        if names:
            drawn = rng.choice(names)
            values["CHAR"] = names[0] if reading.first_name else drawn
        text = _filled(needle, values, test_id)
        rivals: tuple[str, ...] = ()
        if "{CHAR}" in needle:
            answers = [values["CHAR"]]
            others = [name for name in dict.fromkeys(names) if name != values["CHAR"]]
            rivals = _rivals(needle, tests, test_id, rng.sample(others, len(others)))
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
                rivals=rivals,
                id=f"{entry}-{test_id}-{kind}",
                meta=meta,
            )


def _rivals(
    needle: str, tests: Mapping[str, Mapping[str, str]], test_id: str, names: list[str]
) -> tuple[str, ...]:
    """Needles about other people: as far as possible the same one, from tests that have no argument
    in common with ours, and so cannot answer its questions."""
    own = tests[test_id]
    nameless = {"CHAR": "{CHAR}"}
    unrelated = [x for x in tests.values() if set(own.values()).isdisjoint(x.values())]
    texts = dict.fromkeys(_filled(needle, {**x, **nameless}, test_id) for x in unrelated)
    texts.pop(_filled(needle, {**own, **nameless}, test_id), None)
    chosen = [*texts, *_OTHER_FACTS][:_N_RIVALS]
    return tuple(text.replace("{CHAR}", name) for text, name in zip(chosen, names, strict=False))


def _filled(text: str, values: Mapping[str, str], test_id: str) -> str:
    if unknown := set(_PLACEHOLDER.findall(text)) - set(values):
        raise InputError(
            f"Test {test_id} has no value for {{{min(unknown)}}}: add it to input_args or "
            "character_set."
        )
    return _PLACEHOLDER.sub(lambda match: values[match[1]], text)
