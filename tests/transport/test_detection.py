"""Length-controlled AUROC, the baselines, and the evaluation of labelled responses."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from sklearn.metrics import roc_auc_score

from locos_tl.transport import evaluate, evaluation, lc_auroc, lc_auroc_interval
from locos_tl.transport.auroc import auroc_interval, joint_intervals, raw_auroc, resamples
from locos_tl.transport.evaluation import Detection, folds

ROWS = [
    {
        "knowledge": f"Fact {i}.",
        "question": "So?",
        "right_answer": "a" * (i + 1),
        "hallucinated_answer": "z" * (i + 2),
    }
    for i in range(6)
]


def test_the_exact_case():
    lengths = np.repeat([10, 20], 8)
    labels = [1] * 2 + [0] * 6 + [1] * 6 + [0] * 2
    scores = lengths + np.tile([1, -1], 8)
    assert (roc_auc_score(labels, scores), lc_auroc(scores, labels, lengths)) == (0.75, 0.5)


@given(st.integers(0, 999), st.sampled_from([4, 300]))
def test_against_scikit_learn_bin_by_bin(seed, longest):
    rng = np.random.default_rng(seed)
    lengths = rng.integers(1, longest, 200)
    labels = rng.integers(0, 2, 200)
    scores = rng.normal(size=200) + labels + lengths / 50
    edges = [-np.inf, *np.unique(np.quantile(lengths, np.arange(1, 10) / 10).round(9)), np.inf]
    aurocs = []
    pairs = []
    for _, rows in pd.DataFrame({"s": scores, "y": labels, "n": lengths}).groupby(
        pd.cut(lengths, edges), observed=True
    ):
        if rows["y"].nunique() == 2:
            design = np.c_[np.ones(len(rows)), rows["n"]]
            aurocs.append(
                roc_auc_score(
                    rows["y"],
                    rows["s"] - design @ np.linalg.lstsq(design, rows["s"], rcond=None)[0],
                )
            )
            pairs.append(rows["y"].sum() * (1 - rows["y"]).sum())
    got = lc_auroc(scores, labels, lengths)
    assert (
        got
        == pytest.approx(np.average(aurocs, weights=pairs))
        == 1 - lc_auroc(-scores, labels, lengths)
    )


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_a_function_of_length_is_chance(dtype):
    lengths = torch.arange(1, 201)
    assert lc_auroc(lengths.to(dtype) * 0.37 + 11, lengths % 3 == 0, lengths) == 0.5


def test_a_questions_responses_are_resampled_together():
    rng = np.random.default_rng(0)
    scores = rng.normal(size=40).repeat(2)
    labels = [0, 1] * 40
    ones = np.ones(80)
    assert lc_auroc_interval(scores, labels, ones, groups=np.arange(80) // 2) == (0.5, 0.5)
    low, high = lc_auroc_interval(scores, labels, ones)
    assert high - low == pytest.approx(2 * 1.96 * (81 / (12 * 40 * 40)) ** 0.5, rel=0.1)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (([1, 2], [1, 1], [3, 3]), "both classes"),
        (([1, 2], [0, 2], [3, 3]), "both classes"),
        (([1, np.nan], [0, 1], [3, 3]), "no NaN"),
        (([1, 2], [0, 1], [3]), "as many of each"),
        (([], [], []), "not empty"),
    ],
)
def test_bad_columns(arguments, message):
    with pytest.raises(ValueError, match=message):
        lc_auroc(*arguments)


def test_no_shared_bin_is_nan_with_the_reason():
    with pytest.warns(UserWarning, match="No length bin holds both classes"):
        assert np.isnan(lc_auroc([1, 2, 3, 4], [0, 0, 1, 1], [1, 1, 9, 9]))


def test_baselines():
    A = torch.tensor([[[1, 0, 0], [0.5, 0.5, 0], [0.2, 0.3, 0.5]]] * 2)
    assert float(evaluation.llm_check_attention(A)) == pytest.approx(2 * np.log(0.25) / 3)
    assert evaluation.lap_eigvals(A)[:3].tolist() == pytest.approx([0, 0.8 / 2 - 0.5, 1.7 / 3 - 1])
    for shape in ((5, 9), (9, 5)):
        Z = np.random.default_rng(0).normal(size=shape)
        centred = Z - Z.mean(1, keepdims=True)
        want = np.linalg.slogdet(centred @ centred.T + 1e-3 * np.eye(len(Z)))[1] / len(Z)
        assert float(evaluation.llm_check_hidden(torch.tensor(Z))) == pytest.approx(want)
    leading = np.log(np.linalg.eigvalsh(np.cov(Z.T, bias=True))[::-1][:3])
    assert evaluation.eigentrack(torch.tensor(Z), 1)[:3].tolist() == pytest.approx(leading)


def test_nothing_is_fitted_on_the_questions_it_is_tested_on():
    generator = torch.Generator().manual_seed(0)
    labels = torch.arange(200) % 2 == 1
    questions = np.arange(200) // 2
    lengths = torch.randint(1, 9, (200,), generator=generator) + 3 * labels
    for held_out in folds(questions.tolist(), labels, 0):
        assert not set(questions[held_out]) & set(questions[~held_out])
    noise = torch.randn(200, 150, generator=generator)
    features = {
        "length": lengths[:, None],
        "signal": noise[:, :1] - 2.0 * labels[:, None],
        "LapEigvals": noise,
        "best layer": noise,
    }
    examples = pd.DataFrame({"question": questions, "hallucinated": labels, "length": lengths})
    frame = Detection(features, examples, {"seed": 0}).to_frame().set_index("method")
    assert frame.loc["length", ["auroc", "lc_auroc"]].tolist() == [
        pytest.approx(roc_auc_score(labels, lengths)),
        0.5,
    ]
    assert frame.loc["signal", "lc_auroc"] == pytest.approx(
        1 - lc_auroc(features["signal"][:, 0], labels, lengths)
    )
    assert frame.loc["signal", "polarity"] == "lower"
    assert (frame.loc[["LapEigvals", "best layer"], "low"] < 0.5).all()


def test_a_users_table_is_halueval(llama):
    own = [
        {"Context": row["knowledge"], "Question": "So?", "Response": row[name], "Label": label}
        for row in ROWS
        for name, label in (("right_answer", "no"), ("hallucinated_answer", 1))
    ]
    result = evaluate(llama, ROWS)
    pd.testing.assert_frame_equal(evaluate(llama, pd.DataFrame(own)).to_frame(), result.to_frame())
    assert (len(result.to_frame()), result.pairs["all"]) == (18, 36)
    for rows, message in (
        (own[::2], "needs both classes"),
        ([own[0] | {"Label": "maybe"}], "item 0: The label 'maybe'"),
    ):
        with pytest.raises(ValueError, match=message):
            evaluate(llama, rows)


def test_the_command_resumes(command, monkeypatch):
    pd.DataFrame(ROWS).to_csv("rows.csv", index=False)
    line = "transport rows.csv --model model --out "
    features = evaluation.features
    calls = []

    def interrupted(*arguments):
        calls.append(1)
        if len(calls) == 5:
            raise KeyboardInterrupt
        return features(*arguments)

    monkeypatch.setattr(evaluation, "features", interrupted)
    assert [command(line + "a")[0], command(line + "a")[0], len(calls)] == [130, 0, 13]
    assert "length alone" in command(line + "b")[1]
    assert Path("a/transport.csv").read_text() == Path("b/transport.csv").read_text()
    assert "other settings" in command(line + "a --n 4")[2]


def test_joint_intervals_allow_for_picking_the_best():
    """With twelve useless methods, some interval of their own often excludes chance."""
    generator = torch.Generator().manual_seed(0)
    labels = torch.arange(120) % 2 == 0
    weights = resamples(np.arange(120) // 2, 0)[:300]
    own = []
    joint = []
    for _ in range(80):
        noise = torch.randn(12, 120, generator=generator).double()
        values = torch.stack([raw_auroc(scores, labels, weights) for scores in noise])
        for misses, bounds in (
            (own, torch.tensor([auroc_interval(x, 60) for x in values])),
            (joint, joint_intervals(values, 60)),
        ):
            misses.append(bool(((bounds[:, 0] > 0.5) | (bounds[:, 1] < 0.5)).any()))
    assert np.mean(joint) <= 0.125
    assert np.mean(own) > 0.3
