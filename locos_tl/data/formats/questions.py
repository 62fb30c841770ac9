"""Questions on several passages, on a long text, or on none."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import permutations
from typing import Any, NamedTuple

from locos_tl.data.formats.passages import (
    NO_ANSWER,
    UNANSWERABLE,
    find_in_passage,
    question_trial,
)
from locos_tl.data.formats.reader import NeedleChoice, id_of, one_or_several
from locos_tl.data.matching import find_answer
from locos_tl.data.meta import TrialMeta
from locos_tl.data.trial import Trial, marked
from locos_tl.errors import InputError
from locos_tl.io.assembly import asking, assemble
from locos_tl.io.fields import (
    Fields,
    as_text,
    as_texts,
    is_blank,
    is_true,
    list_in,
    required,
    structured,
    text_of,
)
from locos_tl.io.grounded import HALUEVAL_QA, Grounded
from locos_tl.io.spans import Span

# bAbI's closed sets of answers. A row does not name its task, so its target picks the set.
_LABELS = (
    "bathroom bedroom garden hallway kitchen office cinema park school",
    "Bill Fred Jeff Mary apple football milk",
    "yes no maybe",
    "none one two three",
)
_MOST_CARRIED = 4  # things in one answer, whose every order is an alias


class _Passage(NamedTuple):
    title: str
    text: str
    needles: Sequence[Span]  # in the text


def _joined(passages: Sequence[_Passage]) -> tuple[str, list[Span]]:
    """Each under its title, with a blank line between them; and where their needles then are."""
    context = ""
    needles = []
    for passage in passages:
        if context:
            context += "\n\n"
        if passage.title:
            context += f"{passage.title}\n"
        needles += [(len(context) + start, len(context) + end) for start, end in passage.needles]
        context += passage.text
    return context, needles


def _whole(title: Any, text: str, is_needle: bool) -> _Passage:
    return _Passage(as_text(title or "", "title"), text, [(0, len(text))] if is_needle else [])


def read_musique(fields: Fields, reading: NeedleChoice) -> Iterator[Trial]:
    if str(fields.get("answerable")).lower() == "false":
        reading.remarks.leave_out(UNANSWERABLE)
        return
    passages = [
        _whole(p["title"], text_of(p, "paragraph_text"), is_true(p["is_supporting"]))
        for p in structured(required(fields, "paragraphs"))
    ]
    context, needles = _joined(passages)
    aliases = as_texts(required(fields, "answer"), "answer")
    aliases += list_in(fields.get("answer_aliases"), "answer_aliases")
    yield question_trial(fields, context, text_of(fields, "question"), needles, aliases)


def read_nq_open(fields: Fields, reading: NeedleChoice) -> Iterator[Trial]:
    aliases = list_in(required(fields, "answers"), "answers")
    retrieved = structured(required(fields, "ctxs"))
    if len(retrieved) == 1:
        text = text_of(retrieved[0], "text")
        sentences, aliases = find_in_passage(aliases, text)
        passages = [_Passage(as_text(retrieved[0].get("title") or "", "title"), text, sentences)]
    else:
        gold = [is_true(p.get("isgold")) for p in retrieved]
        if not any(gold):  # a retriever's own output
            gold = [is_true(p.get("hasanswer", p.get("has_answer"))) for p in retrieved]
        passages = [
            _whole(p.get("title"), text_of(p, "text"), is_gold)
            for p, is_gold in zip(retrieved, gold, strict=True)
        ]
    context, needles = _joined(passages)
    if not needles or not aliases:
        reading.remarks.leave_out(NO_ANSWER)
        return
    yield question_trial(fields, context, text_of(fields, "question"), needles, aliases)


def read_hotpotqa(fields: Fields, reading: NeedleChoice) -> Iterator[Trial]:
    supporting = set(_pairs(fields, "supporting_facts", "sent_id"))
    passages = []
    for title, sentences in _pairs(fields, "context", "sentences"):
        text = ""
        needles = []
        for index, sentence in enumerate(sentences):
            if not sentence.strip():
                continue
            if text:
                text += " "
            if (title, index) in supporting:
                needles.append((len(text), len(text) + len(sentence.strip())))
            text += sentence.strip()
        passages.append(_Passage(title, text, needles))
    context, needles = _joined(passages)
    if not supporting or len(needles) < len(supporting):
        reading.remarks.leave_out("whose passages lack a supporting sentence")
        return
    question = text_of(fields, "question")
    yield question_trial(fields, context, question, needles, [text_of(fields, "answer")])


def _pairs(fields: Fields, name: str, second: str) -> list[tuple[Any, Any]]:
    """HotpotQA's own files list pairs of a title and something else; the Hub has two lists."""
    value = structured(required(fields, name))
    if isinstance(value, Mapping):
        return list(zip(value["title"], value[second], strict=True))
    return [(title, other) for title, other in value]


def read_longbench(fields: Fields, reading: NeedleChoice) -> Iterator[Trial]:
    if is_blank(fields["input"]):
        reading.remarks.leave_out("with no question")
        return
    aliases = list_in(required(fields, "answers"), "answers")
    yield question_trial(fields, text_of(fields, "context"), text_of(fields, "input"), [], aliases)


def read_babilong(fields: Fields, reading: NeedleChoice) -> Iterator[Trial]:
    story = text_of(fields, "input")
    question = text_of(fields, "question")
    target = text_of(fields, "target")
    things = target.split(",")  # that are carried, in any order
    aliases = [target]
    if len(things) <= _MOST_CARRIED:
        for order in permutations(things):
            aliases += [joint.join(order) for joint in (",", ", ", " and ")]
    labels = next((group.split() for group in _LABELS if things[0] in group.split()), [])
    others = [x for x in labels if x not in things and not find_answer([x], question)]
    prompt, span = assemble(story, asking(question))
    yield Trial(
        prompt,
        None,
        one_or_several(aliases),
        context=marked(prompt, span),
        id=id_of(fields),
        meta={"metric": "sole label", "other_labels": others},
    )


def read_popqa(fields: Fields, reading: NeedleChoice) -> Iterator[Trial]:
    aliases = list_in(required(fields, "possible_answers"), "possible_answers")
    yield Trial(
        asking(text_of(fields, "question")),
        None,
        one_or_several(aliases),
        id=id_of(fields),
        meta={"metric": "normalised match"},
    )


def read_grounded(layout: Grounded, fields: Fields, reading: NeedleChoice) -> Iterator[Trial]:
    """The evidence is the needle, and the right response the answer."""
    prompt, span = assemble(*layout.parts(fields))
    meta: TrialMeta = {} if layout is HALUEVAL_QA else {"metric": "ROUGE-1 recall"}
    yield Trial(
        prompt,
        span,
        text_of(fields, layout.right),
        context=marked(prompt, span),
        id=id_of(fields),
        meta=meta,
    )


def refuse_halueval_general(fields: Fields, reading: NeedleChoice) -> Iterator[Trial]:
    raise InputError(
        "HaluEval's general set has no evidence and no right answers, so it holds no trials: "
        "give it to `locos-tl transport`."
    )
