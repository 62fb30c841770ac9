"""Rankings of different models are compared by depth."""

import pytest
import torch

import locos_tl as lt


def test_models_of_different_shapes_are_compared_by_depth():
    small = torch.zeros(5, 4)
    small[3] = 1  # covers the depths 0.6 to 0.8
    large = torch.zeros(20, 2)
    large[[14, 17]] = 1  # 0.7 to 0.75, and 0.85 to 0.9
    found = lt.compare({"small": lt.HeadScores(small), "large": lt.HeadScores(large)}, k=4)
    row = found.to_frame().iloc[0]
    assert [row["overlap"], row["depth_a"], row["depth_b"]] == pytest.approx([0.5, 0.7, 0.8])
    assert row["spearman"] == pytest.approx(0.375)  # of two sets of 2 in 10 that share 1
    assert list(found.plot().data[-2].y) == pytest.approx([0] * 6 + [0.5, 0.5, 0, 0])
