"""Transport measures against reference values, brute force and a full SVD."""

from itertools import product

import numpy as np
import oracle
import pytest
import torch
from cases import MILL, ROAD, assert_close, hooks_on
from hypothesis import given
from hypothesis import strategies as st

import locos_tl as lt
from locos_tl import transport
from locos_tl.maths.spectra import window_landscape


def window(n, w):
    A = torch.ones(n, n).tril().triu(1 - w)
    return A / A.sum(-1, keepdim=True)


def operator(A):
    A = A.double().numpy()
    A = A[A.sum(1) > 0][:, A.sum(0) > 0]
    return A, A / np.sqrt(np.outer(A.sum(1), A.sum(0)))


def conductance(A, side):
    queries = side[: len(A)]
    keys = side[len(A) :]
    cut = A[queries][:, ~keys].sum() + A[~queries][:, keys].sum()
    return cut / min(A[q].sum() + A[:, k].sum() for q, k in ((queries, keys), (~queries, ~keys)))


def least_cut(pattern):
    A = operator(pattern)[0]
    sides = (np.array([False, *bits]) for bits in product([False, True], repeat=sum(A.shape) - 1))
    return min(conductance(A, side) for side in sides if side.any())


def slow_sweep(pattern):
    A, M = operator(pattern)
    U, S, Vt = np.linalg.svd(M)
    ranks = np.r_[U[:, 1] / np.sqrt(A.sum(1)), Vt[1] / np.sqrt(A.sum(0))].argsort().argsort()
    return S[1], min(conductance(A, ranks < t) for t in range(1, len(ranks)))


@st.composite
def patterns(draw, sizes=(2, 3, 5, 17, 130), square=False):
    n = draw(st.sampled_from(sizes))
    shape = (n, n if square else draw(st.sampled_from(sizes)))
    sharpness = draw(st.sampled_from([0.5, 2, 5]))
    scores = sharpness * torch.randn(
        shape, generator=torch.Generator().manual_seed(draw(st.integers(0, 999)))
    )
    if draw(st.booleans()):
        scores = scores.masked_fill(torch.ones(shape).triu(1).bool(), -torch.inf)
    return scores.softmax(-1)


@pytest.mark.parametrize(
    ("n", "w", "want", "t"),
    [
        (8, 8, [0.637311, 0.479044, 0.361206, 0.277935], 3),
        (64, 64, [0.685657, 0.623823, 0.364303, 0.254902], 20),
        (512, 512, [0.701496, 0.665841, 0.363881, 0.252332], 163),
        (64, 4, [0.998494, 0.594626, 0.023622, 0.015748], 31),
        (512, 8, [0.999901, 0.657225, 0.006843, 0.003910], 254),
    ],
)
def test_reference_values(n, w, want, t):
    m = transport.measure(window(n, w))
    assert [
        float(x) for x in (m.sigma2, m.asymmetry, m.prefix_conductance, m.conductance)
    ] == pytest.approx(want, abs=1.5e-6)
    assert float(m.landscape[t - 1]) == pytest.approx(want[2], abs=1.5e-6)
    assert (m.sigma2.shape, bool(m.degenerate)) == ((), False)
    assert_close(m.landscape, window_landscape(n, w), 1e-5)


def test_closed_forms():
    t = np.arange(1, 40)
    harmonic = np.cumsum(1 / np.arange(1, 41))
    c = t * (harmonic[-1] - harmonic[:-1])
    assert_close(window_landscape(40, 40), c / np.minimum(2 * t + c, 2 * (40 - t) - c), 1e-12)
    assert float(window_landscape(64, 4).min()) == pytest.approx(3 / 127)


@pytest.mark.parametrize(
    ("n", "least"), list(enumerate([1 / 3, 5 / 17, 13 / 47, 77 / 257, 47 / 153], 2))
)
def test_brute_force_minima(n, least):
    m = transport.measure(window(n, n))
    assert least_cut(window(n, n)) == pytest.approx(least)
    assert 1 / 5 < least <= min(m.conductance, m.prefix_conductance) + 1e-6


@given(patterns())
def test_sigma2_the_sweep_and_its_cheeger_bounds(A):
    m = transport.measure(A)
    transposed = transport.measure(A.T)
    sigma, swept = slow_sweep(A)
    assert float(m.sigma2) == pytest.approx(sigma, abs=2e-6) == float(transposed.sigma2)
    assert m.cheeger_low - 1e-6 <= m.conductance <= m.cheeger_high + 1e-6
    assert m.cheeger_low - 1e-6 <= m.prefix_conductance
    if not m.degenerate:
        assert (
            float(m.conductance) == pytest.approx(swept, abs=1e-3) == float(transposed.conductance)
        )


@given(patterns(sizes=(2, 3, 4)))
def test_no_cut_is_below_the_bound_and_the_sweep_is_a_cut(A):
    m = transport.measure(A)
    assert m.cheeger_low - 1e-6 <= least_cut(A) <= m.conductance + 1e-6


@given(patterns(square=True))
def test_orthogonal_parts_and_the_degree_bound(A):
    m = transport.measure(A)
    transposed = transport.measure(A.T)
    M = operator(A)[1]
    assert_close(m.symmetric + m.antisymmetric, M, 1e-5)
    assert abs(float((m.symmetric * m.antisymmetric).sum())) < 1e-5
    assert_close(transposed.antisymmetric, -m.antisymmetric, 1e-3)
    G = np.linalg.norm(M - M.T) / 2 / np.linalg.norm(M)
    assert float(m.asymmetry) == pytest.approx(G, abs=1e-5) == float(transposed.asymmetry)
    degrees = A.double().sum(0)
    raw = torch.linalg.svdvals(A.double())[1]
    assert raw / degrees.max().sqrt() - 1e-5 <= m.sigma2 <= raw / degrees.min().sqrt() + 1e-5
    assert float(m.kappa) == pytest.approx(float(degrees.max() / degrees.min()), rel=1e-4)


@pytest.mark.parametrize("n", [6, 150])
def test_degenerate_and_slow_heads_in_one_batch(n):
    sink, faint = torch.zeros(2, n, n)
    sink[:, 0] = 1
    faint = sink + 1e-11 * window(n, n)
    thirds = torch.block_diag(*[torch.ones(n // 3, n // 3)] * 3)
    ring = torch.eye(n) + torch.eye(n).roll(1, 0)
    m = transport.measure(
        torch.stack(
            [sink, torch.eye(n), torch.ones(n, n), thirds + 0.1, ring, window(n, 2), faint]
        )[None]
    )
    assert m.degenerate[0, :6].tolist() == [True] * 5 + [False]
    want = [0, 1, 0, 1 / 1.3, np.cos(np.pi / n), slow_sweep(window(n, 2))[0], slow_sweep(faint)[0]]
    assert m.sigma2[0].tolist() == pytest.approx(want, abs=2e-6)
    assert m.conductance[0, :3].tolist() == pytest.approx([1, 0, 0.5], abs=1e-6)
    assert m.conductance[0, 6] > 0.99
    assert (m.sink_mass[0, 0], m.kappa[0, 0]) == (1, 1)


def test_shapes():
    m = transport.measure(
        torch.rand(2, 3, 4, 9, generator=torch.Generator().manual_seed(0)).bfloat16()
    )
    assert (m.conductance.shape, m.landscape.shape, bool(m.asymmetry.isnan().all())) == (
        (2, 3),
        (2, 3, 8),
        True,
    )
    one = transport.measure([[1.0]])
    assert (one.sigma2, one.conductance, bool(one.prefix_conductance.isnan())) == (0, 1, True)


@pytest.mark.parametrize(
    ("pattern", "message"),
    [
        (torch.eye(3) * torch.nan, "NaN"),
        (torch.eye(3) - 0.1, "negative"),
        (torch.stack([torch.eye(3), torch.zeros(3, 3)]), "empty"),
        (torch.zeros(0, 3, 3), "not empty"),
        (torch.ones(3), "query × key"),
        ("text", "must be numbers"),
    ],
)
def test_bad_patterns(pattern, message):
    with pytest.raises(ValueError, match=message):
        transport.measure(pattern)


@pytest.mark.parametrize("family", ["llama", "gemma3_text", "gpt2"])
def test_diagnose(models, checkpoint, family):
    plain = oracle.Plain(checkpoint(family))
    model = models(family)
    attentions = plain.run(plain.tokenizer.encode(MILL + ROAD + "It was"))[0].attentions
    found = transport.diagnose(model, MILL + ROAD.strip(), "It was")
    want = torch.tensor([[slow_sweep(A) for A in layer[0]] for layer in attentions])
    assert_close(torch.stack([found.sigma2, found.conductance], -1), want, 1e-3)
    top = found.scores("sigma2").top(3)
    assert found.contrast(top).set_index("measure")["higher"][["sigma2", "gap"]].tolist() == [1, 0]
    assert [line.name for line in found.plot_landscape("L1H2").data if line.name] == [
        "L1H2",
        "uniform",
        "window of 8",
    ]
    assert hooks_on(model) == {}
    with pytest.raises(ValueError, match=r"holds 1024\. Nothing is truncated"):
        transport.diagnose(model, MILL * 200, "It was")


@pytest.mark.download
def test_real_heads_match_a_full_svd(smol):
    tokens = smol.to_tokens(lt.make_trials(smol, n=1, lengths=[600])[0].prompt)[:, :512]
    names = [f"blocks.{layer}.attn.hook_pattern" for layer in (0, 1, 12, 23, 29)]
    seen = lt.circuits.record(smol, tokens, names)
    heads = torch.cat([seen[name][0] for name in names])
    want = [np.linalg.svd(operator(A)[1], compute_uv=False)[1] for A in heads]
    assert transport.measure(heads).sigma2.tolist() == pytest.approx(want, abs=1e-5)
