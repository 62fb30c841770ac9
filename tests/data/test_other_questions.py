"""Pairs that keep the text and change the question."""

import re

import pytest
from cases import MILL

import locos_tl as lt
from locos_tl.data.facts import catalogue

TEXT = f"{MILL}Box 1 holds #. Box 2 holds %. Question: What is in box "


def test_lookup_asks_for_either_fact_in_turn(llama):
    task = lt.make_task(llama, "lookup", n=8)
    languages = catalogue()["relations"]["language"]["facts"]
    asks_first = []
    for item in task.items:
        facts = dict(re.findall(r"(\w+) was born in (\w+)", item.clean))
        asked, other = (x.split()[-2] for x in (item.clean, item.corrupted))
        assert item.answer.strip() in languages[facts[asked]]
        assert item.rival.strip() in languages[facts[other]]
        named = [item.clean[item.positions[x]] for x in ("name", "city", "other city", "asked")]
        assert named == [asked, facts[asked], facts[other], asked]
        asks_first.append(asked == next(iter(facts)))
    assert sum(asks_first[::2]) == sum(asks_first[1::2]) == 2
    first, second = (
        set(re.findall(r"\w+(?= was)|(?<= in )\w+", " ".join(half.clean))) for half in task.split()
    )
    assert first.isdisjoint(second)


def test_another_question_on_the_same_text_brings_its_answer_as_the_rival(llama):
    trials = [lt.Trial(f"{TEXT}{i}?\n", f"Box {i} holds {x}.", x) for i, x in ((1, "#"), (2, "%"))]
    task = lt.make_task(llama, trials, corruption="question", n=1)
    [item] = task.items
    assert {item.clean, item.corrupted} == {trial.prompt for trial in trials}
    assert {item.answer, item.rival} == {"#", "%"}
    with pytest.raises(
        ValueError, match=r"Trial 0: there is no other question.* write one yourself"
    ):
        lt.make_task(
            llama, [trials[0], lt.Trial(f"{TEXT}222?\n", "holds %", "%")], corruption="question"
        )


@pytest.mark.usefixtures("any_gap")
def test_a_question_on_another_text_has_no_rival(llama):
    trials = [
        lt.Trial(f"Box {i} holds {x}. Question: What is in box {i}?\n", f"holds {x}", x)
        for i, x in ((1, "#"), (2, "%"))
    ]
    task = lt.make_task(llama, trials, corruption="question")
    assert task.corrupted[0] == "Box 1 holds #. Question: What is in box 2?\n"
    assert (task.rival, "no known answer" in str(task)) == ([None, None], True)
    effects = lt.patch(llama, task, over="resid", by_position=True).to_frame().query("layer == 0")
    assert effects.set_index("position")["effect"][
        ["needle", "question"]
    ].tolist() == pytest.approx([0, 1], abs=1e-3)


def test_a_built_in_trial_asks_about_someone_else_in_its_text(smol):
    trials = lt.make_trials(smol, n=6, rival=True)
    task = lt.make_task(smol, trials, corruption="question")
    changed = []
    for trial, corrupted in zip(trials, task.corrupted, strict=True):
        text, _, question = corrupted.partition("Question:")
        assert trial.prompt.startswith(text)
        changed.append(
            any(
                x in question and x in text
                for x in set(trial.meta["groups"]) - {trial.meta["name"]}
            )
        )
    assert any(changed)
