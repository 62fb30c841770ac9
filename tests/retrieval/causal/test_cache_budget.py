"""`cache_curve` is a mask in plain `transformers`."""

from contextlib import ExitStack

import oracle
import pytest
import tiny
import torch
from cases import HELD_OUT

import locos_tl as lt

SCORES = lt.HeadScores(torch.tensor([[1.0, 1, 5, 5], [0, 9, 2, 2], [3, 3, 0, 0]]))


@pytest.mark.parametrize("family", ["llama", "gemma3_text", "gpt2"])
def test_a_limited_cache_is_a_mask_in_plain_transformers(models, checkpoint, family):
    plain = oracle.Plain(checkpoint(family))
    size = 1 if family == "gpt2" else 2
    curve = lt.cache_curve(
        models(family), HELD_OUT, SCORES, keep=[0, 1 / 3, 1], sink=2, recent=5, max_new_tokens=4
    )
    groups = SCORES.values.unflatten(1, (-1, size)).mean(-1)
    for count, rows in curve.trials.query("method == 'custom'").groupby("groups"):
        full = torch.zeros(groups.shape, dtype=torch.bool)
        for layer, group in SCORES.by_kv_group(4 // size).top(count):
            full[layer, group] = True
        assert not full.any() or full.all() or groups[full].min() >= groups[~full].max()
        with ExitStack() as stack:
            for layer in range(3):

                def mask(_, args, kwargs, whole=full[layer].repeat_interleave(size)):  # noqa: B008
                    n = kwargs["attention_mask"].shape[-1]
                    evicted = torch.ones(n, n).tril(-5).bool() & (torch.arange(n) >= 2)
                    hidden = torch.where(evicted & ~whole[:, None, None], -1e30, 0)
                    return args, kwargs | {
                        "attention_mask": torch.minimum(kwargs["attention_mask"], hidden)
                    }

                stack.enter_context(
                    plain.attention(layer).register_forward_pre_hook(mask, with_kwargs=True)
                )
            for trial, row in zip(HELD_OUT, rows.itertuples(), strict=True):
                assert row.logprob == pytest.approx(plain.logprob(trial), abs=2e-3)
                assert row.generation == plain.greedy(trial.prompt, 4)
                ids = plain.tokenizer.encode(trial.prompt)
                kept = sum(int((a[0, :, -1] > 0).sum()) for a in plain.run(ids)[0].attentions)
                widths = (
                    [tiny.WINDOW, len(ids), tiny.WINDOW] if "gemma" in family else [len(ids)] * 3
                )
                assert row.kept == pytest.approx(kept / (4 * sum(min(w, len(ids)) for w in widths)))
