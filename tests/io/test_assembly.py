"""No prompt that we put together has its needle in the attention sink."""

import pytest

import locos_tl as lt

PASSAGE = "Ida is in Lyon."
ROWS = [
    {"context": PASSAGE, "question": "Where?", "needle": PASSAGE, "answer": "Lyon"},
    {"context": PASSAGE, "question": "Where?", "needle": [0, 15], "answer": "Lyon"},
    {"knowledge": PASSAGE, "question": "Where?", "right_answer": "Lyon"},
    {"Knowledge": [PASSAGE], "Question": "Where?", "Ground Truth": "Lyon"},
    {
        "question": "Where?",
        "answer": "Lyon",
        "paragraphs": [{"title": "", "paragraph_text": PASSAGE, "is_supporting": True}],
    },
    {"needle": PASSAGE, "real_needle": "Lyon", "question": "Where?"},
]


@pytest.mark.filterwarnings("ignore:No haystack")
@pytest.mark.parametrize("row", ROWS)
def test_a_file(scripted, row):
    placed = lt.read_trials([row], model=scripted, lengths=[200], depths=[0])
    for trial in [*lt.read_trials([row]), *placed]:
        [(start, end)] = trial.spans
        assert trial.prompt[start:end] == PASSAGE
        assert trial.prompt.startswith("Read the text")


@pytest.mark.parametrize("task", ["inference", "association", "literal"])
def test_a_built_in_task(scripted, task):
    trials = lt.make_trials(scripted, task, n=6, lengths=[250], depths=[0], distractors=0)
    assert {trial.prompt[: trial.spans[0][0]] for trial in trials} == {"Read the text.\n\n"}
