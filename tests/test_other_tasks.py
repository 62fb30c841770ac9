"""Specificity, transfer and the cache budget."""

from contextlib import ExitStack

import oracle
import pandas as pd
import pytest
import tiny
import torch
from cases import FIT, HELD_OUT, ending

import locos_tl as lt
from locos_tl.retrieval.causal.ablation_curve import ablation_design
from locos_tl.retrieval.causal.curve import Axis, Curve
from locos_tl.retrieval.causal.specificity import Specificity
from locos_tl.retrieval.data import side_tasks
from locos_tl.retrieval.data.judge import Judge

SCORES = lt.HeadScores(torch.tensor([[1.0, 1, 5, 5], [0, 9, 2, 2], [3, 3, 0, 0]]))


def test_every_task_gets_the_same_ablation(llama):
    options = {"k": [3], "calibrate_on": FIT, "max_new_tokens": 2}
    other = [ending("A", needle="Fact.")]
    result = lt.specificity(llama, HELD_OUT, SCORES, tasks={"other": other}, **options)
    for task, trials in (("retrieval", HELD_OUT), ("other", other)):
        alone = lt.ablation_curve(llama, trials, SCORES, controls=["random"], **options)
        pd.testing.assert_frame_equal(result.curves[task].trials, alone.trials)


def test_dissociation():
    def curve(before, after):
        rows = [
            (name, k, x, x, 0.0)
            for name, k, xs in (("none", 0, before), ("locos", 5, after))
            for x in xs
        ]
        table = pd.DataFrame(rows, columns=["method", "k", "accuracy", "score", "logprob"])
        table = table.assign(heads="L0H0", verdict="wrong", group=list(range(len(before))) * 2)
        table = table.assign(run=table["method"], held_out=True)
        meta = {"seed": 0, "site": "query", "mode": "mean"}
        return Curve(table, meta, ablation_design("", Axis("k", "")))

    tasks = {
        "retrieval": curve([1.0] * 16 + [0] * 4, [1.0] * 4 + [0] * 16),
        "recall": curve([1.0] * 10, [1.0] * 8 + [0] * 2),
        "hopeless": curve([0.0] * 4, [0.0] * 4),
    }
    frame = Specificity(tasks).to_frame().set_index("task")
    row = frame.loc["recall"]
    assert row["dissociation_low"] < row["dissociation"] == pytest.approx(0.75 - 0.2)
    assert frame["dissociation"].isna().tolist() == [True, False, True]


def test_side_tasks_do_not_give_their_answers_away(scripted):
    trials = lt.make_trials(scripted, n=4, lengths=[250])
    recall = side_tasks.recall_in_domain(trials, 0)
    assert {t.answers for t in recall[:4]} == {t.answers for t in trials}
    for trial in [*side_tasks.recall_out_of_domain(), *recall]:
        assert trial.answers[0] not in trial.prompt.split()
    for trial in side_tasks.arithmetic(0):
        assert sum(map(int, trial.prompt.split("\n")[1][:-1].split("+"))) == int(trial.answer)


@pytest.mark.parametrize(
    ("row", "reply", "right"),
    [
        (
            {"question": "Who?", "possible_answers": '["The U.S. Navy", "USN"]'},
            "a US navy ship",
            True,
        ),
        ({"question": "Who?", "possible_answers": '["pol"]'}, "police", False),
        ({"question": "How much?", "possible_answers": '["15"]'}, "1.5", False),
        (
            {"input": "…", "question": "Where is it? ", "target": "garden"},
            "In the garden. Or the office",
            True,
        ),
        (
            {"input": "…", "question": "Where is it? ", "target": "garden"},
            "garden or office",
            False,
        ),
        (
            {"input": "…", "question": "Before the office? ", "target": "garden"},
            "Before the office, the garden",
            True,
        ),
    ],
)
def test_each_data_set_has_its_own_metric(row, reply, right):
    [trial] = lt.read_trials([row])
    assert bool(Judge.of(trial).find(reply)) == right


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
