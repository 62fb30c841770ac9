"""Sentences are cut where a reader would cut them, and their offsets give back their text."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from locos_tl.io.text import sentence_spans

SENTENCES = [
    "Crate 7 holds tea.",
    "It weighs 3.5 kilos!",
    'The screen is 13" wide.',
    "Mrs. Silva isn't in Porto.",
    "Prof. Costa lives in Lima.",
    "Is the 😀 café open?",
    "“We left at noon.”",
    '"Why?" she asked.',
    "他住在北京。",
]


def sentences(text):
    return [text[start:end] for start, end in sentence_spans(text)]


@settings(max_examples=40)
@given(
    st.lists(
        st.tuples(
            st.sampled_from(SENTENCES), st.sampled_from([" ", "\n", "\n\n", "\r\n\r\n", "  "])
        ),
        min_size=1,
        max_size=12,
    ),
    st.sampled_from([1, 150]),
)
def test_offsets_give_back_every_sentence_at_any_length(parts, repeats):
    text = "".join(sentence + gap for sentence, gap in parts) * repeats
    assert sentences(text) == [sentence for sentence, _ in parts] * repeats


@pytest.mark.parametrize(
    "parts",
    [
        ["Opening hours\r\n\r\n", "Monday to Friday\r\n\r\n", "Closed in August"],
        ["[1] The gate is red.\n", "[2] It rained."],
        ["Steps\n", "1. Mix it\n", "2. Bake it\n", "- cool it"],
        ['"It rained. ', "We stayed in. ", 'Nobody came."'],
        ["If x < 5, stop. ", "The box is red. ", "If y > 3, go."],
        ["Sorry :( it broke. ", "I tried. ", "Step 1) is done."],
        ["Take [0, 1. ", "Use {a. ", "Add `b. ", "Then c}. ", "Then d]. ", "Then e`."],
        ["It rained. ", "(We stayed in. ", "Nobody came.) ", "It stopped."],
        ["He (born c. 1950) left (it was late!) and slept.[1] ", "She stayed."],
        ["他住在北京。", "（她住在上海。", "他们是朋友。）", "好。"],
        ["Mrs. Silva lives in Porto. ", "Prof. Costa lives in Lima."],
        ["It is a line that was wrapped because it had grown too long for\r\nLondon's printers."],
    ],
)
def test_layouts(parts):
    assert sentences("".join(parts)) == [part.strip() for part in parts]
