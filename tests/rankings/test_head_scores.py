"""Heads, their scores and the score file."""

import json
import os

import numpy as np
import pytest
import torch
from cases import FIT, SAMPLES

import locos_tl as lt

SAMPLE = SAMPLES / "head_scores_v1.json"
GRID = torch.tensor([[1.0, -5.0], [3.0, 0.0], [2.0, 0.5]])


@pytest.mark.parametrize(
    "name", ["L2H1", "l2h1", "2.1", "2-1", (2, 1), [2, 1], np.array([2, 1]), lt.Head(2, 1)]
)
def test_every_way_to_name_a_head(name):
    assert lt.HeadScores(GRID)[name] == 0.5


@pytest.mark.parametrize(
    "name", ["L2", "2.1.0", 2.1, (2,), (2.0, 1.0), None, "L3H0", (0, 2), (-1, 0)]
)
def test_what_is_no_head(name):
    with pytest.raises(ValueError, match=r"Cannot read|out of range"):
        lt.HeadScores(GRID)[name]


def test_ranks_and_tables():
    scores = lt.HeadScores(GRID)
    assert f"{scores.top(2)} {scores.bottom(1)[0]}" == "[L1H0, L2H0] L0H1"
    assert scores.to_frame().iloc[0][["layer", "head", "score"]].tolist() == [1, 0, 3]
    assert scores.layer_profile()[["score", "max"]].values.tolist() == [
        [-2, 1],
        [1.5, 3],
        [1.25, 2],
    ]
    assert "L1H0" in repr(scores)
    with pytest.raises(ValueError, match="k=7 is more than the model's 6 heads"):
        scores.top(7)


@pytest.mark.parametrize("values", [torch.ones(3), GRID / 0, "text", torch.ones(0, 2)])
def test_bad_values(values):
    with pytest.raises(ValueError, match="The scores of 'custom'"):
        lt.HeadScores(values)


def test_the_map_is_centred_on_zero():
    [heatmap] = lt.HeadScores(GRID).plot().data
    assert (heatmap.zmin, heatmap.zmax, heatmap.z[1, 0]) == (-5, 5, -5)


def test_round_trip(llama, tmp_path):
    scored = lt.score_heads(llama, FIT, teacher_force=True)
    for scores in (*scored.values(), scored["locos"].reweight("trials"), lt.HeadScores(GRID)):
        scores.save(tmp_path / "s.json")
        back = lt.HeadScores.load(tmp_path / "s.json")
        assert torch.equal(back.values, scores.values)
        assert back.to_frame().equals(scores.to_frame())
        assert back.trials.equals(scores.trials)
        assert (back.meta, back.method, repr(back)) == (scores.meta, scores.method, repr(scores))
    assert {"model", "revision", "weights", "template", "seed", "versions"} <= set(
        scored["wu"].meta
    )


def test_version_1_sample_opens():
    scores = lt.HeadScores.load(SAMPLE)
    assert scores.values.tolist() == [[2.5, -1.0], [0.75, 4.0]]
    assert scores.reweight("trials").values.tolist() == [[2.0, -1.0], [0.5, 4.0]]
    assert scores.trials["verdict"].tolist() == ["correct", "wrong", "correct"]
    assert (scores.steps.tolist(), scores.meta["weights"]) == ([1, 3], "raw")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"version": 2}, "format version 2.*upgrade"),
        ({"format": "other"}, "not a locos_tl.head_scores file"),
        ({"values": [[9, 9], [9, 9]]}, "damaged.*not the mean"),
        ({"values": [[1], [1, 2]]}, "damaged"),
        ({"trials": []}, "damaged.*2 rows of scores for 0"),
        ({"trials": [{}]}, "damaged.*lacks 'steps'"),
    ],
)
def test_bad_files(tmp_path, change, message):
    (tmp_path / "s.json").write_text(json.dumps(json.loads(SAMPLE.read_text()) | change))
    with pytest.raises(ValueError, match=message):
        lt.HeadScores.load(tmp_path / "s.json")


def test_a_full_disk_leaves_the_earlier_file_whole(tmp_path, monkeypatch):
    def full(_):
        raise OSError(28, "No space left on device")

    lt.HeadScores(GRID).save(tmp_path / "s.json")
    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(OSError, match="No space"):
        lt.HeadScores(GRID * 2).save(tmp_path / "s.json")
    assert torch.equal(lt.HeadScores.load(tmp_path / "s.json").values, GRID)
    assert [path.name for path in tmp_path.iterdir()] == ["s.json"]


def test_a_strong_negative_head_is_printed():
    values = torch.linspace(0.1, 1, 144).reshape(12, 12)
    values[10, 7] = -3.6
    values[0, 0] = -0.01
    scores = lt.HeadScores(values)
    assert ["L10H7" in text for text in (repr(scores), scores.to_latex())] == [True, True]
    assert "L0H0" not in repr(scores)
