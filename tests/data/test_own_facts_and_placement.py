"""Trials from a user's facts, and a user's trials in a longer haystack."""

import json
from pathlib import Path

import pandas as pd
import pytest

import locos_tl as lt

# The scripted model completes the first template with Italy and the second with Japan.
FACTS = [
    {"subject": "Pizza", "object": "Italy", "template": "{} is from", "domain": "food"},
    {"subject": "Sushi", "object": "Japan", "template": "{subject} is from the {object}."},
    {"subject": "Kimchi", "object": "Korea", "template": "{} comes from"},
    {"subject": "Swiss cheese", "object": "Swiss", "template": "{} is"},
]
PASSAGES = [
    {
        "context": f"Town {i} is old. Its gate is number {i}0{i}. " + f"Town {i} has a mill. " * 3,
        "question": f"Which is the gate of town {i}?",
        "needle": f"Its gate is number {i}0{i}.",
        "answer": f"{i}0{i}",
    }
    for i in range(1, 21)
]


def test_only_known_and_non_literal_facts_are_used(wordy):
    with pytest.warns(UserWarning, match=r"knows 2 of 3 facts.*Left out 1 other"):
        trials = lt.make_trials(wordy, facts=FACTS, n=6, lengths=[200])
    assert [{t.answer for t in side} for side in trials.split()] in (
        [{"Italy"}, {"Japan"}],
        [{"Japan"}, {"Italy"}],
    )
    pizza = next(trial for trial in trials if trial.answer == "Italy")
    name = pizza.meta["name"]
    assert pizza.needle == f"{name}'s favourite food is Pizza."
    assert pizza.prompt.endswith(f"Answer: {name}'s favourite food is from")
    assert not any(trial.answer in trial.prompt for trial in trials)


@pytest.mark.filterwarnings("default:.*knows")
def test_facts_from_a_folder_of_relation_files_and_by_the_command(wordy, command):
    Path("relations").mkdir()
    for fact in FACTS[:2]:
        relation = {
            "name": fact["subject"],
            "prompt_templates": [fact["template"], "unused {}"],
            "properties": {"domain_name": "dish"},
            "samples": [{"subject": fact["subject"], "object": fact["object"]}],
        }
        Path("relations", f"{fact['subject']}.json").write_text(json.dumps(relation))
    model = wordy.original_model.name_or_path
    line = f"run --model {model} --facts relations --n 4 --lengths 200 --k 1 --teacher-force"
    status, _, err = command(line)
    assert status == 0
    assert "knows" not in err  # as it knows them all
    want = lt.make_trials(wordy, facts="relations", n=4, lengths=[200]).split()[0]
    assert lt.read_trials("locos-results/trials/fit.jsonl") == want
    assert "favourite dish is" in want[0].needle
    assert "other settings" in command(line.replace("--facts relations", ""))[2]


@pytest.mark.parametrize(
    ("facts", "message"),
    [
        ([{"subject": "a", "object": "b"}], "item 0: No template"),
        ([FACTS[0] | {"template": "It is from"}], "must hold {} once"),
        ([FACTS[0] | {"template": "{object} has {}"}], "end where the object comes"),
        ([FACTS[0] | {"object": " "}], "The object is empty"),
        (FACTS[2:], "knows 0 of 1 fact"),
        ([], "holds no facts"),
    ],
)
def test_bad_facts(wordy, facts, message):
    with pytest.raises(ValueError, match=message):
        lt.make_trials(wordy, facts=facts)


def test_a_context_goes_into_a_book_or_a_folder_of_texts(scripted, tmp_path):
    for name in ("a", "b"):
        (tmp_path / f"{name}.txt").write_text(" ".join(f"Line {name}{i}." for i in range(40)))
    short = lt.read_trials(PASSAGES[:2])
    long = lt.read_trials(
        PASSAGES[:2], model=scripted, lengths=[600], depths=[0, 0.5, 1], haystack=tmp_path
    )
    assert len(long) == 6
    for trial, original in zip(long, [short[0]] * 3 + [short[1]] * 3, strict=True):
        assert 585 < len(scripted.tokenizer.encode(trial.prompt)) <= 600
        assert (trial.needle, trial.answer) == (original.needle, original.answer)
        before, passage, after = trial.context.partition(original.context)
        assert passage
        assert len(before) / len(before + after) == pytest.approx(trial.meta["depth"], abs=0.03)
        assert trial.prompt == original.prompt.replace(original.context, trial.context)
        assert "Line a39." in trial.context
        assert "Line b0." in trial.context
    assert [{t.answer for t in side} for side in long.split()] == [{"101"}, {"202"}]


def test_related_filler_is_the_nearest_passages_of_the_same_side(scripted):
    trials = lt.read_trials(
        PASSAGES, model=scripted, lengths=[300], depths=[0.5], haystack="related"
    )
    fit, held_out = trials.split()
    assert "Town 3 is old." in trials[0].context
    for side, other in ((fit, held_out), (held_out, fit)):
        text = " ".join(trial.prompt for trial in side)
        assert not any(trial.needle in text for trial in other)


def test_the_command_places_a_files_trials(command):
    pd.DataFrame(PASSAGES).to_csv("passages.csv", index=False)
    line = "run --model model --trials passages.csv --n 4 --k 1 --teacher-force --haystack related"
    assert "goes with lengths" in command(line)[2]
    assert command(f"{line} --lengths 300")[0] == 0
    sides = [lt.read_trials(f"locos-results/trials/{side}.jsonl") for side in ("fit", "held_out")]
    assert [trial.meta["length"] for side in sides for trial in side] == [300] * 4


def test_the_context_moves_into_a_chat_template(scripted):
    [trial] = lt.read_trials(PASSAGES[:1]).as_chat(scripted)
    assert trial.prompt[slice(*trial.context_span)] == trial.context == PASSAGES[0]["context"]
    with pytest.raises(ValueError, match=r"The context 'a' occurs 2 times.*context=\[0, 1\]"):
        lt.Trial("a b a", "b", "x", context="a")
