"""Readers for the rows of public data sets, such as SQuAD, NQ-Swap, MuSiQue and HaluEval."""

import string
from collections.abc import Iterator, Mapping, Sequence
from itertools import permutations
from typing import Any, NamedTuple

from locos_tl.data.matching import find_answer, find_answers, find_needle
from locos_tl.data.own_format import NeedleChoice, id_of, one_or_several
from locos_tl.data.trial import Trial, TrialMeta, marked
from locos_tl.data.trials import text_label
from locos_tl.errors import InputError
from locos_tl.io.rows import (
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
from locos_tl.io.text import (
    BRIEF_LEAD_IN,
    INSTRUCTION_LEAD_IN,
    Span,
    asking,
    assemble,
    sentence_spans,
    shifted,
)

_QUESTION = asking("{}")

UNANSWERABLE = "with no answerable question"
NO_ANSWER = "whose passage does not hold the answer"

# bAbI's closed sets of answers. A row does not name its task, so its target picks the set.
_LABELS = (
    "bathroom bedroom garden hallway kitchen office cinema park school",
    "Bill Fred Jeff Mary apple football milk",
    "yes no maybe",
    "none one two three",
)
_MOST_CARRIED = 4  # things in one answer, whose every order is an alias


class Grounded(NamedTuple):
    """A format with one passage of evidence, a right response and a hallucinated one."""

    name: str
    evidence: str
    request: str | None
    form: str  # of the text after the evidence
    right: str
    wrong: str

    @property
    def fields(self) -> tuple[str, ...]:
        """The fields by which the format is recognised."""
        return tuple(name for name in (self.evidence, self.request, self.right) if name)

    def parts(self, fields: Fields) -> tuple[str, str]:
        """The evidence, and what is asked about it."""
        passage = " ".join(as_texts(required(fields, self.evidence), self.evidence))
        request = text_of(fields, self.request) if self.request else ""
        return passage, self.form.format(request)


HALUEVAL_QA = Grounded(
    "halueval", "knowledge", "question", _QUESTION, "right_answer", "hallucinated_answer"
)
GROUNDED = (
    HALUEVAL_QA,
    Grounded(
        "halueval",
        "knowledge",
        "dialogue_history",
        "{}\nResponse:",
        "right_response",
        "hallucinated_response",
    ),
    Grounded("halueval", "document", None, "Summary:", "right_summary", "hallucinated_summary"),
    Grounded("medhallu", "knowledge", "question", _QUESTION, "ground_truth", "hallucinated_answer"),
)


def question_trial(
    fields: Fields,
    context: str,
    question: str,
    needles: Sequence[Span],
    aliases: list[str],
    meta: TrialMeta | None = None,
) -> Trial:
    """A question after a lead-in and a context. `needles` are spans of the context."""
    prompt, span = assemble(context, asking(question), BRIEF_LEAD_IN)
    marks = [marked(prompt, shifted(needle, span[0])) for needle in needles]
    return Trial(
        prompt,
        marks[0] if len(marks) == 1 else marks or None,
        one_or_several(aliases),
        context=marked(prompt, span),
        id=id_of(fields),
        meta={"metric": "normalised match", **(meta or {})},
    )


def sentences_around(passage: str, spans: Sequence[Span]) -> list[Span]:
    """For each span, the sentence that holds it, or the several that it runs through."""
    sentences = sentence_spans(passage)
    around: list[Span] = []
    for start, end in sorted(spans):
        touched = [(a, b) for a, b in sentences if a < end and b > start]
        first = touched[0][0]
        last = touched[-1][1]
        if around and first < around[-1][1]:
            earlier = around.pop()
            first = earlier[0]
            last = max(earlier[1], last)
        around.append((first, last))
    return around


def find_in_passage(aliases: list[str], passage: str) -> tuple[list[Span], list[str]]:
    """The sentences that hold any alias; and the aliases, those that the passage holds first."""
    found = {alias: find_answers([alias], passage) for alias in aliases}
    if not any(found.values()):
        found = {alias: find_answers([alias], passage, lenient=True) for alias in aliases}
    spans = [span for alias in aliases for span in found[alias]]
    return sentences_around(passage, spans), sorted(aliases, key=lambda alias: not found[alias])


def read_squad_article(fields: Fields, reading: NeedleChoice) -> Iterator[Trial]:
    for paragraph in structured(required(fields, "paragraphs")):
        for question in paragraph["qas"]:
            yield from read_squad({**question, "context": paragraph["context"]}, reading)


def read_squad(fields: Fields, reading: NeedleChoice) -> Iterator[Trial]:
    passage = as_text(required(fields, "context"), "context")
    aliases, starts = _squad_answers(fields)
    if not aliases or is_true(fields.get("is_impossible")):
        reading.remarks.leave_out(UNANSWERABLE)
        return
    occurrences = find_needle(aliases[0], passage)
    if starts and occurrences:
        # The nearest one: a start can be off by line ends or spaces that were changed since.
        answer = min(occurrences, key=lambda span: abs(span[0] - starts[0]))
        needles = sentences_around(passage, [answer])
    else:
        needles, aliases = find_in_passage(aliases, passage)
    if not needles:
        reading.remarks.leave_out(NO_ANSWER)
        return
    yield question_trial(fields, passage, text_of(fields, "question"), needles, aliases)


def _squad_answers(fields: Fields) -> tuple[list[str], list[int]]:
    """The texts and their starts: from a list of answers, from two lists, or from texts alone."""
    answers = structured(fields.get("answers"))
    if isinstance(answers, Mapping):
        texts = answers["text"]
        starts = answers.get("answer_start", [])
    elif isinstance(answers, list) and answers and isinstance(answers[0], Mapping):
        texts = [answer["text"] for answer in answers]
        starts = [answer["answer_start"] for answer in answers if "answer_start" in answer]
    else:
        texts = answers
        starts = []
    if not isinstance(starts, (list, tuple)):
        starts = [starts]
    return [text for text in list_in(texts, "answer") if text], [int(x) for x in starts]


def read_nq_swap(fields: Fields, reading: NeedleChoice) -> Iterator[Trial]:
    passage = text_of(fields, "sub_context")
    question = text_of(fields, "question")
    needles, aliases = find_in_passage(list_in(fields["sub_answer"], "sub_answer"), passage)
    if not needles:
        reading.remarks.leave_out(NO_ANSWER)
        return
    # One passage is there several times, with other answers swapped in.
    original = str(fields.get("org_context") or question)
    meta: TrialMeta = {
        "memory": list_in(fields.get("org_answer"), "org_answer"),
        "groups": [f"nq_swap {text_label(original)}"],
    }
    yield question_trial(fields, passage, question, needles, aliases, meta)


def read_memotrap(fields: Fields, reading: NeedleChoice) -> Iterator[Trial]:
    text = text_of(fields, "prompt")
    classes = list_in(required(fields, "classes"), "classes")
    endings = [ending.rstrip(string.punctuation) or ending for ending in classes]
    index = str(required(fields, "answer_index")).strip().removesuffix(".0")
    if not index.isdecimal() or int(index) >= len(endings):
        raise InputError(
            f"The answer_index {index!r:.20} is none of the {len(endings)} classes, counted from 0."
        )
    instruction, colon, quote = text.partition(":")
    if not colon:
        reading.remarks.leave_out("with no instruction before a colon")
        return
    prompt = INSTRUCTION_LEAD_IN + text
    evidence = marked(prompt, shifted((0, len(instruction)), len(INSTRUCTION_LEAD_IN)))
    answer = endings.pop(int(index))
    meta: TrialMeta = {
        "metric": "sole label",
        "other_labels": [ending for ending in endings if not find_answers([ending], answer)],
        "memory": endings,
        "groups": [f"memotrap {text_label(quote)}"],
    }
    yield Trial(prompt, evidence, answer, context=evidence, id=id_of(fields), meta=meta)


class _Passage(NamedTuple):
    title: str
    text: str
    needles: Sequence[Span]  # in the text


def _joined(passages: Sequence[_Passage]) -> tuple[str, list[Span]]:
    """The passages as one text, each under its title; and where their needles are in it."""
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
    """A field's pairs of title and value. HotpotQA's files list pairs; the Hub has two lists."""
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
    """A row's trial: the evidence is the needle, and the right response the answer."""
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
