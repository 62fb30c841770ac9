"""Other tools' head files, KV groups, and comparisons."""

import json

import numpy as np
import pytest
import torch
from cases import FIT, assert_close
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, arrays

import locos_tl as lt

GRID = torch.tensor([[4.0, 0, -1, -3], [1, 2, 8, 0]])


@pytest.fixture
def loaded(tmp_path):
    def load(content, name="scores.txt"):
        (tmp_path / name).write_text(content if isinstance(content, str) else json.dumps(content))
        return lt.HeadScores.load(tmp_path / name)

    return load


@given(
    arrays(
        np.float32,
        array_shapes(min_dims=2, max_dims=2, max_side=12),
        elements=st.floats(-9, 9, width=32),
    ),
    st.sampled_from(["csv", "locos", "wu"]),
)
def test_round_trips(tmp_path_factory, values, format):
    path = tmp_path_factory.getbasetemp() / "exported"
    assert lt.HeadScores(values).export(path, format) == []
    assert lt.HeadScores.load(path).values.tolist() == values.tolist()


def test_trials_survive_and_the_ranking_with_them(llama, tmp_path):
    scores = lt.score_heads(llama, FIT, teacher_force=True)["locos"]
    for format in ("locos", "wu"):
        assert "answer steps" in scores.export(tmp_path / format, format)[0]
        assert_close(lt.HeadScores.load(tmp_path / format).values, scores.values, 1e-6)
    theirs = json.loads((tmp_path / "locos").read_text())
    assert list(theirs) == ["meta", "scores", "trial_ids", "confidence_intervals"]
    assert theirs["scores"]["2-1"] == scores.per_trial[:, 2, 1].tolist()


def test_the_authors_file(loaded):
    lists = {"1-0": [5.0, 7.0], "0-1": [0, -2], "0-0": [1, 2], "1-1": [0, 0]}
    file = {
        "meta": {"method": "logit_contribution", "model": "m"},
        "scores": lists,
        "trial_ids": ["a", "b"],
    }
    scores = loaded(file)
    assert (scores.values.tolist(), scores.method) == ([[1.5, -1], [6, 0]], "locos")
    assert scores.trials["id"].tolist() == ["a", "b"]


def test_a_head_with_an_empty_list_is_never_ranked(loaded):
    lists = {"0-0": [], "0-1": [], "1-0": [-2.0], "1-1": [-1.0]}
    assert loaded(lists).top(2) == [(1, 1), (1, 0)]
    with pytest.raises(ValueError, match="empty list for L0H1"):
        loaded(lists | {"0-0": [-3.0]})


def test_headkv_reads_one_line_in_key_order(tmp_path):
    values = torch.arange(-2.0, 130).reshape(12, 11)
    assert lt.HeadScores(values).export(tmp_path / "h", "headkv") == [
        "Clipped 2 negative scores of 132 to 0."
    ]
    with (tmp_path / "h").open() as file:
        in_order = [np.mean(x) for x in json.loads(file.readline()).values()]
    assert in_order == values.clamp(min=0).flatten().tolist()


def test_duo_attention(tmp_path, llama):
    with pytest.raises(ValueError, match="give kv_heads"):
        lt.HeadScores(GRID).export(tmp_path, "duo")
    assert len(lt.HeadScores(GRID).export(tmp_path, "duo", kv_heads=2, sink=8)) == 2
    assert np.loadtxt(tmp_path / "full_attention_heads.tsv", delimiter="\t").tolist() == [
        pytest.approx([2 / 3, 0]),
        pytest.approx([1 / 3, 1]),
    ]
    back = lt.HeadScores.load(tmp_path)
    assert (back.meta["sink_size"], back.meta["recent_size"], repr(back.top(1))) == (
        8,
        256,
        "[L1KV1]",
    )
    assert (3 * back.by_head(4).values).tolist() == [[2, 2, 0, 0], [1, 1, 3, 3]]
    with pytest.raises(ValueError, match="L1KV1 is a KV group, not a head"):
        lt.ablate(llama, back.top(1), mode="zero")
    back.save(tmp_path / "ours.json")
    back.export(tmp_path / "t.csv", "csv")
    for name in ("ours.json", "t.csv"):
        assert repr(lt.HeadScores.load(tmp_path / name).top(2)) == "[L1KV1, L0KV0]"
    (tmp_path / "config.json").write_text('{"model_type": "llama"}')
    with pytest.raises(ValueError, match="would be overwritten"):
        back.export(tmp_path, "duo")


@pytest.mark.filterwarnings("ignore:.*clipped")
@pytest.mark.parametrize("shift", [-9, 0, 9])
def test_the_duo_export_keeps_the_order_of_the_scores(tmp_path, shift):
    scores = lt.HeadScores(torch.randn(6, 4, generator=torch.Generator().manual_seed(0)) + shift)
    scores.export(tmp_path, "duo", kv_heads=4)
    gates = np.loadtxt(tmp_path / "full_attention_heads.tsv", delimiter="\t").ravel()
    assert len(set(gates)) == 24
    assert 0 <= gates.min() < gates.max() <= 1
    assert gates.argsort().tolist() == scores.values.flatten().argsort().tolist()


def test_the_real_duo_attention_file(shared_data):
    path = shared_data / "duo_attention" / "full_attention_heads.tsv"
    scores = lt.HeadScores.load(path)
    assert_close(scores.values, np.loadtxt(path).clip(0, 1), 1e-7)
    assert (scores.values.shape, scores.meta["recent_size"]) == ((32, 8), 256)


@pytest.mark.parametrize(
    "text",
    ["Layer;Head;Score\n0;1;-1,5\n0;0;0,25\n", "Title\nhead\tscore\nL0H0\t.25\nL0H1\t-15e-1\n"],
)
def test_tables(loaded, text):
    assert loaded(text).values.tolist() == [[0.25, -1.5]]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ({"0-0": [1], "1-1": [1]}, "no score for L0H1"),
        ({"0-0": [1], "99999999-9999999": [1]}, "no score for L0H1"),
        ({"0-0": [1], "L0H0": [1]}, "gives L0H0 twice"),
        ('{"0-0": [NaN]}', "not finite numbers"),
        ({"0-0": ["1"]}, "not finite numbers"),
        ({"0-0": []}, "only empty lists"),
        ({"best": [1]}, "Cannot read 'best' as a head"),
        ("[[1, 2]]", "not a head file"),
        ("layer;head;score\n0;0;1,250\n", "line 2: the score '1,250'"),
        ("head,score\n2.1,1\n", "line 2: give a layer and a head"),
        ("0.1\t0.2\n0.3\n", "line 2 is not a row of 2 numbers"),
        ("0.1\t\n0.3\t\n", "line 1 is not a row of 2 numbers"),
        ("", "holds no scores"),
    ],
)
def test_bad_files(loaded, content, message):
    with pytest.raises(ValueError, match=message):
        loaded(content)


def test_kv_groups():
    scores = lt.HeadScores(GRID, meta={"kv_heads": 2})
    assert scores.by_kv_group().values.tolist() == [[2, -2], [1.5, 4]]
    assert scores.by_kv_group(pool="max").values.tolist() == [[4, -1], [2, 8]]
    with pytest.raises(ValueError, match="do not fall into 4 KV groups"):
        scores.by_kv_group(4)


def test_compare():
    a = torch.arange(8.0).reshape(2, 4)
    b = a.flatten()[[0, 1, 2, 3, 4, 6, 5, 7]].reshape(2, 4)
    named = {name: lt.HeadScores(x) for name, x in {"a": a, "b": b, "flat": a * 0}.items()}
    frame = lt.compare(named, k=2).to_frame()
    assert frame.iloc[0].tolist() == ["a", "b", pytest.approx(1 - 6 * 2 / (8 * 63)), 0.5, "L1H3"]
    assert frame["overlap"].isna().tolist() == [False, True, True]
    assert "by relative depth" in repr(lt.compare({"a": named["a"], "b": lt.HeadScores(a.T)}))


def test_a_bare_table_is_not_taken_for_duo_attentions(tmp_path):
    (tmp_path / "scores.tsv").write_text("3.5\t-1\n0.2\t7\n")
    with pytest.raises(ValueError, match="bare table of numbers"):
        lt.HeadScores.load(tmp_path / "scores.tsv")
