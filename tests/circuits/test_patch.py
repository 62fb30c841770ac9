"""`patch` against loops of plain hooks."""

import pytest
import torch
from cases import FIT, assert_close, hooks_on, task_for
from oracle import Plain, PlainPair

import locos_tl as lt

EVERYWHERE = slice(None)


def by_hand(pairs, over, frame, places):
    """`places` gives a pair's positions from its index and the frame's."""
    effects = []
    for row in frame.to_dict("records"):
        changes = []
        for index, pair in enumerate(pairs):
            edit = over, row["layer"], row.get("head"), places(index, row.get("position"))
            changes.append(pair.restored("corrupted", "clean", [edit]) - pair.metric("corrupted"))
        effects.append(sum(changes) / sum(pair.gap for pair in pairs))
    return effects


@pytest.mark.parametrize("family", ["llama", "gemma3_text", "gpt2"])
@pytest.mark.parametrize("over", ["heads", "mlps", "resid"])
def test_at_named_positions(models, checkpoint, family, over):
    model = models(family)
    task = task_for(model, [0, 1], positions={"sign": ["#", "?"], "end": -1})
    plain = Plain(checkpoint(family))
    pairs = [PlainPair(plain, task, index) for index in range(2)]
    signs = plain.tokenizer.convert_tokens_to_ids(["#", "?"])

    def places(index, name):
        return -1 if name == "end" else pairs[index].ids["clean"].index(signs[index])

    frame = lt.patch(model, task, over=over, by_position=True).to_frame()
    keys = ["layer", "head", "position"] if over == "heads" else ["layer", "position"]
    assert list(frame) == [*keys, "effect", "low", "high"]
    assert_close(frame["effect"].tolist(), by_hand(pairs, over, frame, places), 1e-3)
    assert hooks_on(model) == {}


def test_at_all_positions_and_at_each(llama, checkpoint):
    task = task_for(llama, [0])
    pairs = [PlainPair(Plain(checkpoint("llama")), task)]
    frame = lt.patch(llama, task, over="heads").to_frame()
    assert_close(
        frame["effect"].tolist(), by_hand(pairs, "heads", frame, lambda *_: EVERYWHERE), 1e-3
    )
    found = lt.patch(llama, task, over="mlps", by_position=True)
    frame = found.to_frame()
    assert len(frame) == 3 * len(pairs[0].ids["clean"])
    assert_close(frame["effect"].tolist(), by_hand(pairs, "mlps", frame, lambda _, at: at), 1e-3)
    assert found.plot().data[0].z.shape == (3, len(pairs[0].ids["clean"]))


def test_a_soft_cap_counts(checkpoint):
    folder = checkpoint("gemma2", final_logit_softcapping=2.0)
    model = lt.load(folder, device="cpu")
    task = task_for(model, [0])
    frame = lt.patch(model, task, over="mlps").to_frame()
    want = by_hand([PlainPair(Plain(folder), task)], "mlps", frame, lambda *_: EVERYWHERE)
    assert_close(frame["effect"].tolist(), want, 1e-3)


@pytest.mark.parametrize("exact", [True, False])
def test_a_metric_of_the_users(llama, exact):
    def doubled(logits, answer, rival):
        return 2 * (logits[:, -1, answer] - logits[:, -1, rival])

    ours, theirs = (
        lt.patch(llama, task_for(llama, metric=x), over="heads", exact=exact)
        for x in (None, doubled)
    )
    assert_close(theirs.per_pair, 2 * ours.per_pair)


@pytest.mark.parametrize(
    ("metric", "cause"),
    [
        (lambda x: x[0, -1], "gave 352 numbers"),
        (lambda x: x[5], "raised"),
        (lambda x: x[0, 0, 0] / 0, "inf"),
    ],
)
def test_a_bad_metric_is_named(llama, metric, cause):
    with pytest.raises(ValueError, match=f"Pair 0: the metric .*{cause}"):
        lt.patch(llama, task_for(llama, [0], metric=metric), over="mlps")


@pytest.mark.filterwarnings("ignore:Corrupting the needle")
def test_patch_heads_is_a_case_of_it(llama):
    gaps = lt.patch_heads(llama, FIT, exact=False).trials["gap"]
    trials = [trial for trial, gap in zip(FIT, gaps, strict=True) if gap > 0]
    found = lt.patch(llama, trials, over="heads", positions="answer")
    assert_close(found.per_pair.mean(0), lt.patch_heads(llama, trials).values.flatten())


def test_under_a_users_hook(llama):
    def last_only(x, hook):
        x[:, -1] *= 1.5

    with llama.hooks([("blocks.1.hook_resid_pre", last_only)]):
        task = task_for(llama, [0])
        clean, corrupted = (
            torch.tensor([llama.tokenizer.encode(x[0])]) for x in (task.clean, task.corrupted)
        )
        a, b = llama.tokenizer.convert_tokens_to_ids([*task.answer, *task.rival])
        name = "blocks.0.hook_mlp_out"
        cache = llama.run_with_cache(clean)[1]
        with torch.no_grad():
            change = llama.run_with_hooks(
                corrupted, fwd_hooks=[(name, lambda x, hook: cache[name])]
            )
            change = (change - llama(corrupted))[0, -1]
        got = lt.patch(llama, task, over="mlps").per_pair[0, 0]
    assert float(got) == pytest.approx(float(change[a] - change[b]), abs=1e-4)


def test_what_is_refused_names_the_pair(llama):
    task = task_for(llama)
    swapped = lt.Task(task.clean, task.corrupted, task.rival, task.answer)
    for given, options, message in [
        (swapped, {}, r"gap is -.* Pair \d has -"),
        (task, {"by_position": True}, "Pair 1 has .* do not line up"),
        (task, {"positions": "subject"}, "Pair 0: There is no position 'subject'"),
        (task, {"positions": [500]}, "Pair 0: Position 500 is not among"),
        (task, {"over": "neurons"}, "Unknown over 'neurons'"),
    ]:
        with pytest.raises(ValueError, match=message):
            lt.patch(llama, given, **{"over": "mlps"} | options)
