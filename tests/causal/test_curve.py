"""`.test` on a curve: exact where there is a closed form, and at its stated error rate."""

import numpy as np
import pandas as pd
import pytest
from scipy.stats import binomtest

import locos_tl as lt
from locos_tl.causal.ablation_curve import ablation_design
from locos_tl.curves.curve import Curve
from locos_tl.curves.design import Axis


def curve(a, b, groups):
    """Each k has one column of the two arrays, trial × k."""
    parts = [
        pd.DataFrame({"method": name, "k": k, "accuracy": x[:, k], "logprob": x[:, k]})
        for name, x in (("a", a), ("b", b))
        for k in range(a.shape[1])
    ]
    trials = pd.concat(part.assign(group=[f"{g:03}" for g in groups]) for part in parts)
    meta = {"seed": 0, "metric": "accuracy"}
    return Curve(trials.assign(run=trials["method"]), meta, ablation_design("", Axis("k", "")))


def test_right_and_wrong_answers_give_mcnemars_exact_test():
    a = np.array([[1.0]] * 12 + [[0.0]] * 4 + [[1.0]] * 24)
    b = np.array([[0.0]] * 12 + [[1.0]] * 4 + [[1.0]] * 24)
    [row] = curve(a, b, range(40)).test("a", "b").itertuples()
    assert row.difference == 0.2
    assert row.p == pytest.approx(binomtest(12, 16).pvalue, abs=0.01)
    assert row.low <= 0 < row.high


@pytest.mark.parametrize("size", [1, 5])
@pytest.mark.parametrize("metric", ["accuracy", "logprob"])
def test_with_no_effect_one_test_in_twenty_errs_at_most(size, metric):
    random = np.random.default_rng(0)
    groups = np.repeat(range(12), size)

    def results():
        by_group = random.normal(size=(12, 300))[groups]
        noisy = by_group + 0.3 * random.normal(size=by_group.shape)
        return noisy if metric == "logprob" else (noisy > 0).astype(float)

    tests = curve(results(), results(), groups).test("a", "b", metric=metric)
    assert (tests["p"] <= 0.05).mean() < 0.075
    assert ((tests["low"] > 0) | (tests["high"] < 0)).mean() < 0.075
    if metric == "logprob":
        assert (tests["p"] <= 0.05).mean() > 0.025
        assert ((tests["p"] <= 0.05) == (tests["low"] * tests["high"] > 0)).all()


def test_five_groups_can_show_nothing():
    [row] = curve(np.ones((50, 1)), np.zeros((50, 1)), [*range(5)] * 10).test("a", "b").itertuples()
    assert (row.difference, row.low, row.high) == (1, -1, 1)


def test_a_sweep_says_whether_its_ranking_beats_the_others(models):
    trials = [lt.Trial(f"{i} #{i} is\n", f"#{i}", "A") for i in range(12)]
    rankings = {"true": ["L2H2", "L0H1"], "idle": ["L1H0", "L1H1"], "same": ["L0H1", "L2H2"]}
    options = {"mode": "zero", "site": "output", "controls": [], "max_new_tokens": 1}
    found = lt.ablation_curve(models("hand_set"), trials, rankings, k=[0, 2], **options)
    assert found.test("true", "none")[["k", "difference"]].values.tolist() == [[0, 0], [2, -1]]
    assert "accuracy is lower than with those of idle at k=2 (0.00 against 1.00, by -1.00" in repr(
        found
    )
    assert found.test("true", "idle").iloc[0].tolist() == [0, 0, 0, 0, 1]  # both lines are one run
    assert found.test("true", "same").iloc[1].tolist() == [2, 0, 0, 0, 1]
    with pytest.raises(ValueError, match="Unknown method 'random'"):
        found.test("true", "random")


def test_the_findings_speak_of_every_k(models):
    trials = [lt.Trial(f"{i} #{i} is\n", f"#{i}", "A") for i in range(12)]
    rankings = {"locos": ["L2H2", "L0H1", "L1H0"], "late": ["L1H0", "L0H1", "L2H2"]}
    options = {"mode": "zero", "site": "output", "controls": [], "max_new_tokens": 1}
    found = lt.ablation_curve(models("hand_set"), trials, rankings, k=[2, 3], **options)
    assert "lower than with those of late at k=2 (0.00 against 1.00" in found.reading()[0]
    frame = found.to_frame()
    assert {f"{x}_{y}" for x in ("score", "accuracy", "logprob") for y in ("low", "high")} < {
        *frame
    }
