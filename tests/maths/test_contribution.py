"""The pure functions, against loops and closed forms."""

import itertools

import pytest
import torch
from cases import assert_close

from locos_tl.maths import phi, spatial_contrast
from locos_tl.maths.statistics import bootstrap_interval, ranking, seeded, split_half_overlap


def test_phi_is_the_papers_product_with_grouped_heads():
    shapes = (2, 6, 3, 5), (2, 5, 2, 4), (6, 4, 7), (2, 3, 7)
    pattern, v, W_O, u = (torch.randn(shape, generator=seeded(i)) for i, shape in enumerate(shapes))
    want = torch.empty_like(pattern)
    for b, h, t, j in itertools.product(*map(range, pattern.shape)):
        want[b, h, t, j] = pattern[b, h, t, j] * u[b, t] @ (v[b, j, h // 3] @ W_O[h])
    assert_close(phi(pattern, v, W_O, u), want)
    assert phi(*(x.bfloat16() for x in (pattern, v, W_O, u))).dtype == torch.float32


def test_contrast_by_hand():
    needle = torch.tensor([0, 1, 1, 0, 0]).bool()
    visible = torch.arange(5) < torch.tensor([[4], [5]])
    x = torch.tensor([[1.0, 2, 3, 4, 99], [1, 2, 3, 4, 7]])
    assert_close(spatial_contrast(x, needle, visible), [5 - 2 / 2 * 5, 5 - 2 / 3 * 12])
    assert spatial_contrast(torch.ones(2, 5), needle, visible).abs().max() < 1e-6


def test_the_interval_is_the_normal_one_for_a_large_sample():
    sample = torch.randn(900, 1, generator=seeded(0))
    low, high = bootstrap_interval(sample, torch.ones(900), seed=0)[:, 0]
    assert float(high - low) == pytest.approx(2 * 1.96 * float(sample.std()) / 30, rel=0.06)
    assert bootstrap_interval(sample[:1], torch.ones(1), seed=0).isnan().all()


def test_the_interval_covers_the_weighted_mean_95_times_in_100():
    weights = torch.tensor([1.0, 3.0]).repeat(100)
    samples = torch.randn(200, 1000, generator=seeded(1)) + weights[:, None]  # pooled mean: 2.5
    low, high = bootstrap_interval(samples, weights, seed=0)
    assert 0.93 < ((low < 2.5) & (high > 2.5)).float().mean() < 0.98


def test_ties_fall_by_the_seed():
    values = torch.tensor([0.0] * 30 + [1.0])
    first = ranking(values, seed=0)
    second = ranking(values, seed=1)
    assert first[0] == second[0] == 30
    assert first.tolist() == ranking(values, seed=0).tolist() != second.tolist()


def test_stability_is_one_for_a_clear_signal_and_chance_for_none():
    weights = torch.ones(20)
    signal = torch.arange(100.0).expand(20, 100)
    assert split_half_overlap(signal, weights, 10, seed=0) == 1
    assert split_half_overlap(signal * 0, weights, 10, seed=0) == pytest.approx(0.1, abs=0.05)
