"""Specificity, transfer and the cache budget."""

import pandas as pd
import pytest
import torch
from cases import FIT, HELD_OUT, ending

import locos_tl as lt
from locos_tl.causal import specificity
from locos_tl.causal.ablation_curve import ablation_design
from locos_tl.causal.specificity import Specificity
from locos_tl.curves.curve import Curve
from locos_tl.curves.design import Axis
from locos_tl.data.trial import Judge

SCORES = lt.HeadScores(torch.tensor([[1.0, 1, 5, 5], [0, 9, 2, 2], [3, 3, 0, 0]]))


def test_every_task_gets_the_same_ablation(llama):
    options = {"k": [3], "calibrate_on": FIT, "max_new_tokens": 2}
    other = [ending("A", needle="Fact.")]
    result = lt.specificity(llama, HELD_OUT, SCORES, tasks={"other": other}, **options)
    for task, trials in (("retrieval", HELD_OUT), ("other", other)):
        alone = lt.ablation_curve(llama, trials, SCORES, controls=["random"], **options)
        pd.testing.assert_frame_equal(result.curves[task].trials, alone.trials)


def test_dissociation():
    def curve(before, after):
        rows = [
            (name, k, x, x, 0.0)
            for name, k, xs in (("none", 0, before), ("locos", 5, after))
            for x in xs
        ]
        table = pd.DataFrame(rows, columns=["method", "k", "accuracy", "score", "logprob"])
        table = table.assign(heads="L0H0", verdict="wrong", group=list(range(len(before))) * 2)
        table = table.assign(run=table["method"], held_out=True)
        meta = {"seed": 0, "site": "query", "mode": "mean"}
        return Curve(table, meta, ablation_design("", Axis("k", "")))

    tasks = {
        "retrieval": curve([1.0] * 16 + [0] * 4, [1.0] * 4 + [0] * 16),
        "recall": curve([1.0] * 10, [1.0] * 8 + [0] * 2),
        "hopeless": curve([0.0] * 4, [0.0] * 4),
    }
    frame = Specificity(tasks).to_frame().set_index("task")
    row = frame.loc["recall"]
    assert row["dissociation_low"] < row["dissociation"] == pytest.approx(0.75 - 0.2)
    assert frame["dissociation"].isna().tolist() == [True, False, True]


def test_side_tasks_do_not_give_their_answers_away(scripted):
    trials = lt.make_trials(scripted, n=4, lengths=[250])
    recall = specificity.recall_in_domain(trials, 0)
    assert {t.answers for t in recall[:4]} == {t.answers for t in trials}
    for trial in [*specificity.recall_out_of_domain(), *recall]:
        assert trial.answers[0] not in trial.prompt.split()
    for trial in specificity.arithmetic(0):
        assert sum(map(int, trial.prompt.split("\n")[1][:-1].split("+"))) == int(trial.answer)


@pytest.mark.parametrize(
    ("row", "reply", "right"),
    [
        (
            {"question": "Who?", "possible_answers": '["The U.S. Navy", "USN"]'},
            "a US navy ship",
            True,
        ),
        ({"question": "Who?", "possible_answers": '["pol"]'}, "police", False),
        ({"question": "How much?", "possible_answers": '["15"]'}, "1.5", False),
        (
            {"input": "…", "question": "Where is it? ", "target": "garden"},
            "In the garden. Or the office",
            True,
        ),
        (
            {"input": "…", "question": "Where is it? ", "target": "garden"},
            "garden or office",
            False,
        ),
        (
            {"input": "…", "question": "Before the office? ", "target": "garden"},
            "Before the office, the garden",
            True,
        ),
    ],
)
def test_each_data_set_has_its_own_metric(row, reply, right):
    [trial] = lt.read_trials([row])
    assert bool(Judge.of(trial).find(reply)) == right
