"""Questions on one passage, whose needle is the sentence that holds the answer: SQuAD and XQuAD,
NQ-Swap, and MemoTrap, whose passage is an instruction."""

import string
from collections.abc import Iterator, Mapping, Sequence

from locos_tl.data.formats.reader import NeedleChoice, id_of, one_or_several
from locos_tl.data.groups import text_label
from locos_tl.data.matching import find_answers, find_needle
from locos_tl.data.meta import TrialMeta
from locos_tl.data.trial import Trial, marked
from locos_tl.errors import InputError
from locos_tl.io.assembly import BRIEF_LEAD_IN, INSTRUCTION_LEAD_IN, asking, assemble
from locos_tl.io.fields import Fields, as_text, is_true, list_in, required, structured, text_of
from locos_tl.io.sentences import sentence_spans
from locos_tl.io.spans import Span, shifted

UNANSWERABLE = "with no answerable question"
NO_ANSWER = "whose passage does not hold the answer"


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
