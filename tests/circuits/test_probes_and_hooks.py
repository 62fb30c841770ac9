"""Probes, direction patching and neuron ablation, with no Sudoku in sight."""

import pytest
import torch
from cases import assert_close, hooks_on
from sklearn.linear_model import LogisticRegression

from locos_tl import circuits

TOKENS = torch.arange(5, 21).reshape(2, 8)


def noise(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(len(shape) + shape[-1]))


def test_probes_are_scikit_learns():
    x = noise(300, 6) * torch.arange(1, 7) + 5
    classes = (x[:, :3] + 2 * noise(300, 3)).argmax(-1)
    mask = noise(300) > -1
    scale = (x - x.mean(0)).square().mean().sqrt()
    for labels in (classes, classes == 1):
        theirs = LogisticRegression(tol=1e-8, max_iter=999).fit(x[mask] / scale, labels[mask])
        ours = circuits.fit_probe(x, labels[:, None], mask=mask[:, None])
        assert_close(ours.logits(x).squeeze(), theirs.decision_function(x / scale), 5e-3)
    with pytest.raises(ValueError, match="booleans or classes"):
        circuits.fit_probe(x, x)


def test_direction_patching(llama):
    name = "blocks.1.hook_resid_post"
    directions = noise(2, 3, 32)
    source = noise(2, 32)
    want = circuits.record(llama, TOKENS, name)[name]
    for row, position in enumerate([2, 6]):
        units = [w / w.norm() for w in directions[row]]
        x = want[row, position].clone()
        want[row, position] += sum((w @ source[row] - w @ x) * w for w in units)
    hooks = circuits.patch_directions(name, directions, source, torch.tensor([2, 6]))
    got = circuits.record(llama, TOKENS, name, fwd_hooks=hooks)
    assert_close(got[name], want)
    assert_close(
        got["logits"],
        llama.run_with_hooks(TOKENS, fwd_hooks=[(name, lambda x, hook: want)]).detach(),
    )
    assert hooks_on(llama) == {}


def test_neuron_ablation(llama):
    name = "blocks.1.mlp.hook_post"
    out = "blocks.1.hook_mlp_out"
    means = noise(48)
    activations = circuits.record(llama, TOKENS, name)[name]
    activations[..., [3, 7]] = means[[3, 7]]
    got = circuits.record(
        llama, TOKENS, out, fwd_hooks=circuits.ablate_neurons(name, [3, 7], means)
    )
    assert_close(got[out], activations @ llama.blocks[1].mlp.W_out.detach())
    with pytest.raises(ValueError, match="has no hook"):
        circuits.record(llama, TOKENS, "blocks.9.mlp.hook_post")


def test_selectivity():
    conditions = (torch.arange(90) % 3)[:, None] * torch.tensor([1, 0])
    activations = torch.tensor([[0.0, 0], [5, 5], [1, 6]])[conditions[:, 0]]
    margins = circuits.selectivity(activations, conditions, 1)
    assert (margins[0].tolist(), bool(margins[1].isnan().all())) == ([4, -1], True)


def test_d_prime_does_not_depend_on_the_scale():
    conditions = (torch.arange(600) % 3)[:, None]
    x = torch.randn(600, generator=torch.Generator().manual_seed(0)) + 2 * (conditions[:, 0] == 1)
    own, *rivals = (x[conditions[:, 0] == value] for value in (1, 0, 2))
    want = min(
        (own.mean() - y.mean()) / ((own.var(correction=0) + y.var(correction=0)) / 2).sqrt()
        for y in rivals
    )
    activations = torch.stack([x, x / 1000, 50 * x + 1000, 0 * x], dim=1)
    d_primes = circuits.selectivity(activations, conditions, 1, standardise=True)
    assert d_primes[0].tolist() == pytest.approx([float(want)] * 3 + [0], abs=1e-3)
