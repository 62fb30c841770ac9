"""The built-in tasks."""

import re
from collections import Counter

import pytest

import locos_tl as lt
from locos_tl.data.facts import catalogue

RELATIONS = catalogue()["relations"]
FUNCTION_WORDS = {"a", "the", "is", "has", "to", "in", "of", "at", "with", "from", "and", "s"}


def words(text):
    return set(re.findall(r"\w+", text.lower()))


def holds(text, phrase):
    return re.search(rf"\b{re.escape(phrase)}\b", text, re.IGNORECASE)


@pytest.fixture(scope="module")
def model(checkpoint):
    return lt.load(checkpoint("llama", max_position_embeddings=65536))


def test_inference_covers_every_fact_and_never_states_its_answer(model):
    trials = lt.make_trials(model, n=420, lengths=[400], distractors=3, rival=True)
    facts = {(t.meta["relation"], t.meta["fact"]) for t in trials}
    assert len(facts) == sum(len(relation["facts"]) for relation in RELATIONS.values()) >= 150
    assert len(RELATIONS) >= 6
    assert all(len(r["needles"]) >= 3 and len(r["questions"]) >= 2 for r in RELATIONS.values())
    assert not [t.id for t in trials for answer in t.answers if holds(t.prompt, answer)]
    assert all(
        sum(bool(holds(t.prompt, name)) for name in catalogue()["names"]) == 4 for t in trials
    )


def test_association_asks_in_other_words(model):
    for trial in lt.make_trials(model, "association", n=420, lengths=[300]):
        context, question = trial.prompt.split("\n\nQuestion:")
        assert len(re.findall(rf"\b{trial.answer}\b", context)) == 1
        assert trial.answer in trial.needle
        assert words(question) & words(trial.needle) <= FUNCTION_WORDS, trial.needle


def test_literal_asks_in_the_needles_words(model):
    for trial in lt.make_trials(model, "literal", n=40, lengths=[300]):
        assert f"{trial.prompt.rpartition('Answer: ')[2]} {trial.answer}." == trial.needle


@pytest.mark.parametrize("task", ["inference", "association", "literal"])
def test_the_halves_share_no_fact_or_name_even_in_distractors(model, task):
    halves = lt.make_trials(
        model, task, n=80, lengths=[300, 400], depths=[0, 0.5, 1], seed=3
    ).split()
    assert [len(half) for half in halves] == [40, 40]
    first, second = (" ".join(t.prompt for t in half) for half in halves)
    assert not [name for name in catalogue()["names"] if holds(first, name) and holds(second, name)]
    assert not [t.needle for t in halves[0] if t.needle.replace(t.meta["name"], "") in second]
    for half in halves:
        grid = Counter((t.meta["length"], t.meta["depth"]) for t in half)
        assert (len(grid), max(grid.values()), min(grid.values())) == (6, 7, 6)


def test_lengths_and_depths_up_to_32k_tokens(model):
    for trial in lt.make_trials(model, n=6, lengths=[2000, 32768], depths=[0, 0.25, 1]):
        assert 0 <= trial.meta["length"] - len(model.tokenizer.encode(trial.prompt)) < 100
        context = trial.prompt.partition("\n\nQuestion")[0]
        assert trial.spans[0][0] / len(context) == pytest.approx(trial.meta["depth"], abs=0.07)
        assert context[: trial.spans[0][0]][-2:] in ("", ". ")
        assert len(set(sentences := context.split(". "))) == len(sentences)


def test_the_seed_decides(model):
    first, again, other = (
        lt.make_trials(model, n=6, lengths=[300], seed=seed) for seed in (1, 1, 2)
    )
    assert first == again != other


def test_the_users_haystack(model, tmp_path):
    text = " ".join(f"Mr. Lee saw {i} boats. They spoke Italian there." for i in range(60))
    (tmp_path / "hay.txt").write_text(text)
    trials = lt.make_trials(model, n=420, lengths=[500], haystack=text)
    assert trials[:4] == lt.make_trials(model, n=4, lengths=[500], haystack=tmp_path / "hay.txt")
    assert all(("Italian" in t.prompt) != (t.answer == "Italian") for t in trials)
    assert all(t.prompt.count("Mr.") == t.prompt.count("Mr. Lee") > 0 for t in trials)
    with pytest.raises(ValueError, match="haystack runs out after"):
        lt.make_trials(model, lengths=[9000], haystack=text)


def test_chat_and_thinking(model):
    [chat] = lt.make_trials(model, "literal", n=1, lengths=[300], chat=True)
    [thinking] = lt.make_trials(model, "literal", n=1, lengths=[300], thinking=True)
    assert "<bot><think></think>The secret code of" in chat.prompt
    assert thinking.prompt.endswith("?<|im_end|>\n<bot>")
    assert len(model.tokenizer.encode(chat.prompt)) <= 300


def test_a_length_too_short_for_the_question_is_pointed_out(model):
    with pytest.warns(UserWarning, match="2 of 2 prompts exceed their length"):
        lt.make_trials(model, n=2, lengths=[10])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"task": "riddle"}, "Unknown task"),
        ({"n": 0}, "n must be"),
        ({"lengths": [70000]}, "70000 tokens.*65536"),
        ({"lengths": [1.5]}, "length must be a whole number"),
        ({"depths": [50]}, "depths from 0 to 1"),
        ({"distractors": 9}, "at most 4"),
        ({"distractors": 0, "rival": True}, "at least one"),
    ],
)
def test_bad_options(model, options, message):
    with pytest.raises(ValueError, match=message):
        lt.make_trials(model, **options)
