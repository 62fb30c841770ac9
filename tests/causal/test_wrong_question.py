"""The control for shortcuts, and the trials that had one."""

import re
from pathlib import Path

import pytest
from cases import FIT, MILL, write_nolima
from oracle import Plain

import locos_tl as lt
from locos_tl.data.corruption import with_wrong_questions
from locos_tl.data.facts import OwnFact, _ask_own, _state_own


def asking(number, script, answer):
    needle = f"Fact {number} holds."
    return lt.Trial(f"{MILL}{needle}\nQuestion: Is it {number}?\n{script}:", needle, answer)


def test_it_is_the_same_context_with_another_trials_ending(llama, checkpoint):
    trials = [asking(1, "A", "red"), asking(2, "B", "blue")]
    how = {"k": [0], "mode": "zero", "controls": ["wrong_question"], "max_new_tokens": 2}
    curve = lt.ablation_curve(llama, trials, {"x": ["L1H1"]}, **how)
    swapped = [
        lt.Trial(f"{MILL}Fact 1 holds.\nQuestion: Is it 2?\nB:", None, "red"),
        lt.Trial(f"{MILL}Fact 2 holds.\nQuestion: Is it 1?\nA:", None, "blue"),
    ]
    want = [Plain(checkpoint("llama")).logprob(trial) for trial in swapped]
    got = curve.trials.query("method == 'wrong_question'")["logprob"]
    assert got.tolist() == pytest.approx(want, abs=1e-3)
    assert curve.wrong_question["logprob"] == pytest.approx(sum(want) / 2, abs=1e-3)
    assert with_wrong_questions([trials[0], asking(2, "B", "red")], 0) is None
    assert with_wrong_questions([*trials, FIT[1]], 0) is None


def test_its_line_differs_from_that_of_no_needle(llama):
    trials = [asking(1, "A", "red"), asking(2, "B", "blue")]
    how = {"k": [0, 1], "mode": "zero", "max_new_tokens": 1}
    curve = lt.ablation_curve(llama, trials, {"x": ["L1H1"]}, **how)
    dashes = {trace.name: trace.line.dash for trace in curve.plot().data}
    assert dashes["no needle"] != dashes["a wrong question"]


def test_the_order_of_the_trials_changes_nothing():
    trials = [asking(number, "A", f"x{number}") for number in range(9)]
    assert with_wrong_questions(trials[::-1], 0)[::-1] == with_wrong_questions(trials, 0)


@pytest.mark.parametrize("has_one", [True, False])
def test_a_shortcut_is_the_first_finding(command, has_one):
    """The scripted model goes by the last letter, and B's reply holds two of the answers."""
    if has_one:
        trials = [asking(i, "B", ["surely", "Italian"][i % 4 // 2]) for i in range(8)]
    else:
        trials = [asking(i, *[("A", "Italian"), ("H", "French")][i % 4 // 2]) for i in range(8)]
    lt.Trials(trials).save("asked.jsonl")
    status, out, _ = command("run --model model --trials asked.jsonl --k 1 --methods locos")
    report = Path("locos-results/report.html").read_text(encoding="utf-8")
    assert (status, "With a wrong question" in out) == (0, True)
    assert ("has a shortcut" in report.partition("<li>")[2].partition("</li>")[0]) == has_one
    assert ("has a shortcut" in out) == has_one


@pytest.mark.filterwarnings("ignore:No haystack")
def test_a_rival_needle_never_answers_nolimas_real_questions(shared_data):
    for trial in lt.read_trials(shared_data / "nolima" / "needle_set.json", depths=[0.5]):
        if "Witbank" in trial.needle:
            assert trial.prompt.count("an engineer living in") == 4
            assert "Calvinia" not in trial.prompt  # which is in South Africa too
        assert len(re.findall(rf"\b{trial.answer}\b", trial.context)) == 1


def test_outside_its_books_a_nolima_needle_is_not_the_only_name(tmp_path):
    in_books = lt.read_trials(write_nolima(tmp_path) / "needlesets/needle_set.json")[0]
    elsewhere = lt.read_trials(tmp_path / "needlesets/needle_set.json", haystack=MILL * 200)[0]
    assert [("Ada" in x.prompt) + ("Bo " in x.prompt) for x in (in_books, elsewhere)] == [1, 2]


@pytest.mark.parametrize(
    ("domain", "cue", "template", "needle", "start"),
    [
        (
            "occupation",
            "actor",
            "A {} works at a",
            "Ida works as an actor.",
            "Someone with Ida's job works at a",
        ),
        (
            "verb",
            "go",
            "The past of {} is",
            'Ida wrote down the word "go".',
            "The past of the word that Ida wrote down is",
        ),
        (
            "city",
            "Rome",
            "{} is part of",
            "Ida lives in Rome.",
            "The city where Ida lives is part of",
        ),
    ],
)
def test_facts_are_worded_by_their_domain(domain, cue, template, needle, start):
    fact = OwnFact("r", domain, cue, ("x",), template)
    assert (_state_own(fact, "Ida", None), _ask_own(fact, "Ida", None)[1]) == (needle, start)
