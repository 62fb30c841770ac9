"""No statistic depends on the order of ties or of trials, or claims more than the data hold."""

from itertools import permutations

import pytest
import torch
from cases import FIT, HELD_OUT, MILL, assert_close, ending
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.stats import binomtest

import locos_tl as lt

FEW_VALUES = st.lists(st.integers(0, 2), min_size=6, max_size=6).filter(lambda x: len(set(x)) > 1)


def scores(values):
    return lt.HeadScores(torch.tensor(values, dtype=torch.float32).reshape(2, 3))


def agreement(a, b, k):
    return lt.compare({"a": a, "b": b}, k=k).to_frame().iloc[0]


def tops(values, k):
    """The top k under every way to break the ties."""
    orders = permutations(range(len(values)))
    return {frozenset(sorted(order, key=lambda i: -values[i])[:k]) for order in orders}


def test_rankings_with_nothing_in_common_overlap_by_chance():
    a = torch.zeros(30, 9)
    b = torch.zeros(30, 9)
    a[0, :3] = 1
    b[1, :3] = 1
    row = agreement(lt.HeadScores(a), lt.HeadScores(b), 20)
    chance = 17 / 267  # of each head that scores 0
    assert row["overlap"] == pytest.approx((6 * chance + 264 * chance**2) / 20)
    assert row["shared"] == ""


@settings(max_examples=30)
@given(FEW_VALUES, FEW_VALUES, st.integers(1, 5), st.permutations(range(6)))
def test_an_overlap_is_the_mean_over_all_ways_to_break_ties(a, b, k, order):
    overlaps = [len(x & y) / k for x in tops(a, k) for y in tops(b, k)]
    row = agreement(scores(a), scores(b), k)
    assert row["overlap"] == pytest.approx(sum(overlaps) / len(overlaps))
    moved = agreement(scores([a[i] for i in order]), scores([b[i] for i in order]), k)
    assert moved[["overlap", "spearman"]].tolist() == pytest.approx([row.overlap, row.spearman])


def test_tied_heads_do_not_make_a_ranking_look_stable(llama):
    def one_head_a_trial(capture):
        grid = torch.zeros(3, 4)
        grid.view(-1)[len(capture.tokens) % 12] = 1
        return grid

    trials = [lt.Trial("x" + "." * i + " y", "x", "z") for i in range(2, 4)]
    found = lt.score_heads(llama, trials, methods=one_head_a_trial, teacher_force=True)
    assert found["one_head_a_trial"].stability(3) == pytest.approx((2 * 2 / 11 + 10 * 4 / 121) / 3)


def test_keys_that_tie_for_the_most_attention_share_wus_point(models):
    model = models("hand_set")  # whose attention is uniform
    trial = lt.Trial("xAyz\n", "A", "A")
    got = lt.score_heads(model, [trial], methods="wu", teacher_force=True)["wu"]
    assert_close(got.values, torch.full((3, 4), 1 / len(model.tokenizer.encode(trial.prompt))))


@pytest.mark.parametrize(("script", "right"), [("H", 0), ("A", 10)])
def test_ten_of_ten_is_not_certainty(scripted, script, right):
    trials = [ending(script, needle=f"Fact {i}.") for i in range(10)]
    curve = lt.ablation_curve(scripted, trials, {"x": ["L0H0"]}, k=[1], mode="zero", controls=[])
    row = curve.to_frame().iloc[0]
    wilson = binomtest(right, 10).proportion_ci(method="wilson")
    assert [row["accuracy_low"], row["accuracy_high"]] == pytest.approx(wilson, abs=1e-6)
    assert [row["low"], row["high"]] == pytest.approx(wilson, abs=1e-6)
    assert row["change_low"] < 0 < row["change_high"]


def test_a_perfect_auroc_on_ten_questions_is_not_certain():
    labels = [0, 1] * 10
    low, high = lt.transport.lc_auroc_interval(
        labels, labels, [5] * 20, groups=sorted([*range(10)] * 2)
    )
    assert [low, high] == pytest.approx(binomtest(10, 10).proportion_ci(method="wilson"), abs=1e-6)


@pytest.mark.filterwarnings("ignore:.*needle holds the first token")
def test_no_interval_depends_on_the_order_of_the_trials(llama):
    trials = [lt.Trial(t.prompt, t.needle, t.answer, id=t.answer) for t in FIT + HELD_OUT]

    def tables(trials):
        found = lt.score_heads(llama, trials, methods="locos", teacher_force=True)["locos"]
        options = {"k": [2], "calibrate_on": [MILL], "max_new_tokens": 2}
        curve = lt.ablation_curve(llama, trials, {"x": ["L1H0", "L2H1"]}, **options)
        frames = (found.to_frame(), curve.to_frame())
        return [frame.select_dtypes("number").to_numpy() for frame in frames]

    for got, want in zip(tables(trials[::-1]), tables(trials), strict=True):
        assert_close(got, want)
