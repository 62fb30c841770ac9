"""Each option of `ablate` does its own job, and leaves the others as they are."""

import pytest
import torch
from cases import FIT, MILL, ROME, assert_close

import locos_tl as lt

TEXTS = [MILL + ROME, ROME]


def test_an_mlp_leaves_the_heads_ablated_at_their_query(llama):
    tokens = torch.arange(5, 25)[None]
    hooks = [
        x for name in ("L1H1", "MLP0") for x in lt.ablate(llama, name, calibrate_on=FIT).fwd_hooks
    ]
    with lt.ablate(llama, ["L1H1", "MLP0"], calibrate_on=FIT):
        together = llama(tokens)
    assert_close(together.detach(), llama.run_with_hooks(tokens, fwd_hooks=hooks).detach())


@pytest.mark.parametrize("family", ["llama", "gpt2", "gemma3_text"])
@pytest.mark.parametrize(("side", "has_mask"), [("right", False), ("right", True), ("left", True)])
@torch.no_grad()
def test_positions_do_not_count_padding(models, family, side, has_mask):
    model = models(family)
    batch = model.tokenizer(TEXTS, padding=True, padding_side=side, return_tensors="pt")
    mask = batch["attention_mask"]
    tokens = batch["input_ids"].masked_fill(mask == 0, 9) if has_mask else batch["input_ids"]
    options = {"attention_mask": mask} if has_mask else {}
    hooks = lt.ablate(model, ["L1H1", "MLP0"], mode="zero", positions=[1, -1]).fwd_hooks
    got = model.run_with_hooks(tokens, fwd_hooks=hooks, **options)
    for row, own, is_token in zip(got, tokens, mask.bool(), strict=True):
        assert_close(row[is_token], model.run_with_hooks(own[None, is_token], fwd_hooks=hooks)[0])


def test_layer_matched_says_when_it_leaves_the_layer(llama):
    ranking = {"x": ["L1H0", "L1H1", "L1H2"]}
    curve = lt.ablation_curve(llama, FIT, ranking, k=[2, 3], mode="zero", max_new_tokens=1)
    assert "layer_matched takes 2 of 3 from the nearest layers" in repr(curve)
