"""Judging replies, in any script."""

import pytest
from hypothesis import given
from hypothesis import strategies as st
from rouge_score.rouge_scorer import RougeScorer

from locos_tl.data.matching import find_answer, is_settled, rouge_l
from locos_tl.data.trial import Judge

WORDS = st.lists(
    st.sampled_from(["Run", "running", "runs,", "the", "cats", "cat.", "no", "42"]),
    min_size=1,
    max_size=6,
).map(" ".join)


@pytest.mark.parametrize(
    ("answers", "reply", "found"),
    [
        (["no"], "I know nothing. No, no.", "No"),
        (["no"], "I know", None),
        (["3"], "3.14 or 13 or 1,3", None),
        (["3"], "It is 3.", "3"),
        (["C++"], "in c++ only", "c++"),
        (["New York", "New York City"], "New  York City!", "New  York City"),
        (["Rome", "Italy"], "Italy, in Rome", "Italy"),
        (["東京"], "答えは東京です", "東京"),
        (["iPhone"], "それはiPhoneです", "iPhone"),
        (["Москва"], "это МОСКВА.", "МОСКВА"),
        (["да"], "когда", None),
        (["café"], "un cafe\u0301 noir", "cafe\u0301"),
        (["cafe"], "un café noir", None),
        (["Straße"], "ß STRASSE", "STRASSE"),
        (["l'eau"], "de l’eau", "l’eau"),
    ],
)
def test_find_answer(answers, reply, found):
    span = find_answer(answers, reply)
    assert (span and reply[slice(*span)]) == found


@given(WORDS, WORDS)
def test_english_is_judged_as_rouge_score_would(answer, reply):
    want = RougeScorer(["rougeL", "rouge1"], use_stemmer=True).score(answer, reply)
    assert rouge_l([answer], reply) == pytest.approx(want["rougeL"].fmeasure)
    assert find_answer([answer], reply) is None or want["rouge1"].recall == 1


def test_rouge_in_other_scripts():
    assert rouge_l(["東京"], "東京です") == pytest.approx(2 / 3)
    assert rouge_l(["Москва"], "это москва") == pytest.approx(2 / 3)
    assert rouge_l(["Paris", "été"], "Été.") == rouge_l(["+"], "+") == 1
    assert rouge_l(["Москва"], "") == 0


@given(*[st.text("ab1., ", min_size=1, max_size=4)] * 3, st.text("ab1., ", max_size=3))
def test_no_further_text_changes_a_settled_reply(answer, alias, end, more):
    answers = [text for text in (answer, answer + alias) if text.strip()]
    if is_settled(answers, reply := answer + end):
        assert find_answer(answers, reply + more) == find_answer(answers, reply)


@pytest.mark.parametrize("metric", ["whole word", "normalised match"])
@pytest.mark.parametrize(
    ("answer", "reply"),
    [
        ("5", "It is -5"),
        ("5", "It is −5."),
        ("5", "about .5"),
        ("$5", "a loss: -$5"),
        ("3", "3/4"),
        ("4", "3/4"),
        ("10", "at 10:30"),
        ("三", "十三"),
        ("vitamin A", "vitamin C"),
        ("A", "It is a cat."),
        ("A", "A cat sat."),
        ("C", "C++"),
        ("C#", "C"),
        ("-5", "5"),
        ("$40", "£40"),
        ("3,000", "3.000"),
    ],
)
def test_a_part_of_a_number_or_another_letter_is_wrong(metric, answer, reply):
    assert Judge((answer,), metric, (), False).find(reply) == []


@pytest.mark.parametrize(
    ("answer", "reply", "found"),
    [
        ("3,000", "some 3000 men", "3000"),
        ("3000", "some 3,000 men", "3,000"),
        ("$40", "40 dollars", "40"),
        ("24–10", "It was 24-10.", "24-10"),
        ("-5", "It is −5.", "−5"),
        ("5", "- 5", "5"),
        ("19", "COVID-19", "19"),
        ("(1990)", "in 1990", "1990"),
        ("vitamin A", "Vitamin A, of course", "Vitamin A"),
        ("A", "It is A.", "A"),
        ("A", "A is right", "A"),
        ("the Eiffel Tower", "An Eiffel tower", "Eiffel tower"),
        ("三", "有三个", "三"),
    ],
)
def test_another_spelling_is_right_where_punctuation_is_ignored(answer, reply, found):
    [span] = Judge((answer,), "normalised match", (), False).find(reply)
    assert reply[slice(*span)] == found
