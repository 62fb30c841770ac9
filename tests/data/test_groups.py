"""Related trials stay on one side of a split, and are resampled as one."""

import pandas as pd
import pytest
import torch
from cases import MILL, NOLIMA, ROAD

import locos_tl as lt
from locos_tl.maths.statistics import bootstrap_interval, seeded

pytestmark = pytest.mark.filterwarnings("ignore:.*prose of our own")
LONG = (MILL + ROAD) * 5


def questions(layout):
    """Three questions on each of four passages, each with a needle of its own."""
    rows = []
    for passage in range(4):
        facts = [f"Box {passage}{i} is red." for i in range(3)]
        text = f"Passage {passage}. {' '.join(facts)} {LONG}".strip()
        for i, fact in enumerate(facts):
            row = {"needle": fact, "answer": "red", "id": f"{passage}-{i}"}
            if layout == "context":
                rows.append(row | {"context": text, "question": f"Box {passage}{i}?"})
            else:
                rows.append(row | {"prompt": layout.format(text=text, question=f"{passage}{i}?")})
    return lt.read_trials(rows)


@pytest.mark.parametrize("layout", ["context", "{text} So, {question}", "{question}\n{text}\nSo"])
def test_a_passage_is_on_one_side_or_the_curve_warns(llama, layout):
    trials = questions(layout)
    fit, held_out = trials.split()
    assert [{t.id[0] for t in side} for side in (fit, held_out)] == [{"0", "2"}, {"1", "3"}]
    scores = lt.score_heads(llama, trials[:1], teacher_force=True)["locos"]
    options = {"k": [1], "controls": [], "max_new_tokens": 1, "calibrate_on": trials[:1]}
    with pytest.warns(UserWarning, match="2 of 3 trials are not held out"):
        lt.ablation_curve(llama, trials[1:4], scores, **options)


def test_one_passage_alone_is_not_split():
    with pytest.raises(ValueError, match="add some on other passages"):
        questions("context")[:3].split()


def test_nolimas_twins_stay_together():
    entries = [
        NOLIMA[0] | {"id": f"{number}{twin}", "needle": needle.replace("@", number)}
        for number in ("0401", "0402")
        for twin, needle in (("", "{CHAR} is by {1} @."), ("Inv", "By {1} @ is {CHAR}."))
    ]
    sides = lt.read_trials(entries, depths=[0.5]).split()
    assert [{trial.id[:4] for trial in side} for side in sides] == [{"0401"}, {"0402"}]


def test_repeating_each_needle_does_not_narrow_an_interval(llama):
    def frames(trials):
        scores = lt.score_heads(llama, trials, methods="locos", teacher_force=True)["locos"]
        options = {"k": [1], "controls": [], "mode": "zero", "max_new_tokens": 2}
        return [
            scores.to_frame(),
            pd.DataFrame([scores.stability(3)]),
            lt.ablation_curve(llama, trials, {"x": ["L0H0"]}, **options).to_frame()[
                ["high", "accuracy_high", "logprob_low", "logprob_high"]
            ],
            lt.patch_paths(llama, trials, "L2H0").to_frame(),
        ]

    trials = questions("context")[::3]
    for once, thrice in zip(frames(trials), frames(trials + trials + trials), strict=True):
        pd.testing.assert_frame_equal(once, thrice, rtol=1e-3, atol=1e-5)


def test_grouped_intervals_cover_the_mean():
    groups = torch.arange(40).repeat_interleave(10)
    shared = torch.randn(40, 1000, generator=seeded(0))[groups]
    samples = shared + torch.randn(400, 1000, generator=seeded(1)) / 2

    def coverage(groups):
        low, high = bootstrap_interval(samples, None, 0, groups)
        return ((low < 0) & (high > 0)).float().mean()

    assert coverage(None) < 0.6 < 0.92 < coverage(groups) < 0.97
