"""The trained ranking of edges."""

import pytest
import torch
from cases import assert_close, hooks_on, task_for

import locos_tl as lt
from locos_tl.circuits import refining
from locos_tl.maths.statistics import seeded

pytestmark = pytest.mark.filterwarnings("ignore:.*not held out")


def test_the_weights_keep_their_sum_and_their_gradient_knows_it():
    logits, pull, step = torch.randn(3, 40, generator=seeded(0), dtype=torch.double)
    weights = refining.soft_top(logits.requires_grad_(), 7.5)
    assert float(weights.detach().sum()) == pytest.approx(7.5, 1e-5)
    [gradient] = torch.autograd.grad(weights @ pull, logits)
    up, down = (refining.soft_top(logits.detach() + x * step, 7.5) @ pull for x in (1e-3, -1e-3))
    assert float(gradient @ step) == pytest.approx(float(up - down) / 2e-3, 1e-2)


def test_refined_edges_remove_more_of_the_kl_divergence(llama):
    task = task_for(llama)
    plain, refined = (lt.find_circuit(llama, task, edges="all", refine=x) for x in (False, True))
    before, after = (
        x.curve(task, edges=[20, 40]).to_frame()["kl_removed"][:2] for x in (plain, refined)
    )
    assert (after > before + 0.03).all()
    keys = ["sender", "receiver", "input"]
    assert refined.to_frame().merge(plain.to_frame(), on=keys).eval("score_x == score_y").all()
    assert all(weight.grad is None for weight in llama.parameters())
    assert hooks_on(llama) == {}


def test_batches_long_prompts_and_an_idle_hook_change_no_gradient(llama, monkeypatch):
    task = task_for(llama)
    monkeypatch.setattr(refining, "_ROUNDS", 1)

    def first_gradient(**options):
        seen = []
        monkeypatch.setattr(
            torch.optim.Adam, "step", lambda x: seen.append(x.param_groups[0]["params"][0].grad)
        )
        lt.find_circuit(llama, task, refine=True, steps=1, **options)
        return seen[0].sort().values

    want = first_gradient()
    assert_close(first_gradient(batch_size=1), want, 1e-2)
    with llama.hooks([("blocks.0.hook_mlp_out", lambda x, hook: None)]):
        assert_close(first_gradient(), want, 1e-2)
    monkeypatch.setattr("locos_tl.model.view.model_view.ModelView.batch_tokens", 40)
    assert_close(first_gradient(), want, 1e-2)
