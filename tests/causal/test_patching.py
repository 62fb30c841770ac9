"""Patching and the direct path, against loops of hooks over plain `transformers`."""

from itertools import product

import oracle
import pytest
import torch
from cases import FIT, MILL, ROAD, assert_close, hooks_on

import locos_tl as lt
from locos_tl.data.corruption import pairs
from locos_tl.model.checking.self_check import checked_view
from locos_tl.model.intervening.replay import Edit, replays
from locos_tl.model.running.batch import Batching
from locos_tl.model.text.tokenizer import Tokenizer

pytestmark = pytest.mark.filterwarnings("ignore:Corrupting the needle")
FAMILIES = ["llama", "gemma3_text", "olmo3", "gpt2", "gpt_neox"]
HEADS = list(product(range(3), range(4)))


def signed(sign, answer, filler=MILL):
    return lt.Trial(f"{filler}{ROAD}7{sign}7 It is:\n", sign, answer)


def changed(pair):
    return [i for i, token in enumerate(pair.clean) if token != pair.corrupted[i]]


CLEAN = [signed("#", "A"), signed("%", "B", ROAD)]
CORRUPTED = [signed("%", "B"), signed("#", "A", ROAD)]


def with_z(plain, ids, layer, edit):
    """The logits, with `edit` applied in place to a layer's z: pos × head × d_head."""
    with plain.output(layer).register_forward_pre_hook(
        lambda _, x: edit(x[0][0].unflatten(-1, (4, -1)))
    ):
        return plain.logits(ids)


def z_of(plain, ids, layer):
    return plain.run(ids)[1][plain.output(layer)][0][0].unflatten(-1, (4, -1))


@pytest.mark.parametrize("positions", ["answer", "all"])
@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.usefixtures("any_gap")
def test_exact_patching_is_a_loop_of_hooks(models, checkpoint, family, positions):
    plain = oracle.Plain(checkpoint(family))
    want = torch.zeros(3, 4)
    clean, corrupted = (plain.encode(trials[0])[0] for trials in (CLEAN, CORRUPTED))
    a, b = plain.tokenizer.convert_tokens_to_ids(["A", "B"])
    at = slice(-1 if positions == "answer" else 0, None)
    for layer, head in HEADS:
        source = z_of(plain, clean, layer)[at, head]

        def restore(z, source=source, head=head):
            z[at, head] = source

        change = (with_z(plain, corrupted, layer, restore) - plain.logits(corrupted))[-1]
        want[layer, head] = change[a] - change[b]
    model = models(family)
    got = lt.patch_heads(model, CLEAN[:1], corruption=CORRUPTED[:1], positions=positions)
    assert_close(got.values, want, 2e-3)
    gap = (plain.logits(clean) - plain.logits(corrupted))[-1]
    assert got.trials["gap"][0] == pytest.approx(float(gap[a] - gap[b]), abs=1e-4)
    assert hooks_on(model) == {}


@pytest.mark.parametrize("family", ["llama", "gemma3_text"])
def test_every_head_at_every_position_restores_the_clean_logits(models, family):
    view = checked_view(models(family))
    [pair] = pairs(Tokenizer(view), FIT[1:2], "filler", 0)
    clean, corrupted = replays(view, Batching(chunk_size=7), [pair.twins(view)], pair.first_change)
    everything = [Edit(site, z) for site, z in clean.record(["z"]).items()]
    assert (clean.metric - corrupted.metric).abs().min() > 1e-3
    assert_close(corrupted.metric + corrupted.effects([everything])[0], clean.metric)


@pytest.mark.parametrize("family", ["llama", "olmo3"])
@pytest.mark.usefixtures("any_gap")
def test_residual_patching_is_a_loop_of_hooks(models, checkpoint, family):
    plain = oracle.Plain(checkpoint(family))
    (clean, needle), (corrupted, _) = (plain.encode(trials[0]) for trials in (CLEAN, CORRUPTED))
    a, b = plain.tokenizer.convert_tokens_to_ids(["A", "B"])
    seen = plain.run(clean)[1]
    want = []

    def difference(ids):
        change = (plain.logits(ids) - base)[-1]
        return float(change[a] - change[b])

    base = plain.logits(corrupted)
    gap = difference(clean)
    for at, block in product((needle, [-1]), plain.layers):

        def restore(module, x, at=at):
            x[0][0, at] = seen[module][0][0, at]

        with block.register_forward_pre_hook(restore):
            want.append(difference(corrupted) / gap)
    frame = lt.patch_residual(models(family), CLEAN[:1], corruption=CORRUPTED[:1]).to_frame()
    assert_close(frame["recovered"].tolist(), want, 2e-3)
    assert frame["recovered"][0] == pytest.approx(1, abs=1e-3)


@pytest.mark.parametrize("family", FAMILIES)
def test_total_and_linearized_effects(models, checkpoint, family):
    plain = oracle.Plain(checkpoint(family))
    trial = FIT[1]
    (prompt, needle) = plain.encode(trial)
    (reply, steps) = plain.forced(trial)
    ids = prompt + reply
    rows = [len(prompt) - 1 + s for s in steps]
    targets = [reply[s] for s in steps]
    assert len(steps) > 1
    plain.model.double()
    out, seen = plain.run(ids)
    total, slope = torch.zeros(2, 3, 4)
    for layer, head in HEADS:
        module, part = plain.projection(layer, "v")
        v = part(seen[module][1])
        write = (
            out.attentions[layer][0, head][rows][:, needle].double()
            @ v[needle, head * v.shape[1] // 4]
        )

        def metric(share, layer=layer, head=head, write=write):
            def remove(z):
                z[rows, head] -= share * write

            logits = with_z(plain, ids, layer, remove)
            return (logits[rows, targets] - logits[rows].mean(-1)).mean()

        total[layer, head] = metric(0) - metric(1)
        slope[layer, head] = (metric(-0.01) - metric(0.01)) / 0.02
    check = lt.direct_path_check(models(family), [trial])
    assert_close(check.scores["total"].values, total, 2e-3)
    assert_close(check.scores["linearized"].values, slope, 5e-3)
    assert check.to_frame()["total"].tolist() == check.scores["total"].values.flatten().tolist()


@pytest.mark.parametrize("family", ["llama", "gemma3_text", "olmo3", "gpt2"])
def test_direct_is_total_where_nothing_follows(models, family):
    model = models(family)
    with model.hooks([("blocks.2.hook_mlp_out", lambda x, hook: x * 0)]):
        scores = lt.direct_path_check(model, FIT).scores
    assert_close(scores["direct"].values[2], scores["total"].values[2], 1e-3)
    assert not torch.allclose(scores["direct"].values[1], scores["total"].values[1], atol=1e-4)


@pytest.mark.parametrize("family", ["llama", "olmo3"])
def test_direct_is_the_path_with_everything_frozen(models, family):
    check = lt.direct_path_check(models(family), FIT).scores
    effects = lt.patch_paths(models(family), FIT, "L0H1").to_frame().set_index("receiver")["effect"]
    for name in ("direct", "total"):
        assert effects[name] == pytest.approx(check[name]["L0H1"], abs=2e-5)
    assert len(effects) == 2 + 3 + 8


def test_paths_add_up_to_a_small_total(llama):
    with llama.hooks([("blocks.0.attn.hook_v", lambda v, hook: v / 50)]):
        effects = lt.patch_paths(llama, FIT, "L0H1").to_frame()["effect"]
    assert abs(effects[1:].sum() - effects[0]) < 0.03 * effects[1:].abs().sum()


def test_each_check_names_the_right_head_of_a_hand_set_model(models):
    model = models("hand_set")
    early = lt.Head(0, 1)
    late = lt.Head(2, 2)

    def named(scores):
        return {
            tuple(head) for head in (scores.values > 1e-3 * scores.values.max()).nonzero().tolist()
        }

    scores = lt.score_heads(model, CLEAN, methods=["locos", "locos_total"], max_new_tokens=1)
    check = lt.direct_path_check(model, CLEAN)
    assert named(scores["locos"]) == named(check.scores["direct"]) == {late}
    options = {"corruption": CORRUPTED}
    patched = [lt.patch_heads(model, CLEAN, **options, exact=exact) for exact in (True, False)]
    for found in (
        scores["locos_total"],
        check.scores["total"],
        check.scores["linearized"],
        *patched,
        lt.patch_heads(model, CLEAN),
    ):
        assert named(found) == {early, late}
    assert_close(patched[1].values, patched[0].values, 0.02)
    assert check.missed() == [early]
    assert "LOCOS misses L0H1" in check.reading()
    assert "look later than it is" in repr(check)
    share = check.scores["total"][late] / (
        check.scores["total"][late] + check.scores["total"][early]
    )
    assert check.depth().set_index("effect")["depth"][
        ["direct", "total"]
    ].tolist() == pytest.approx([1, share], abs=1e-3)
    assert lt.patch_paths(model, CLEAN, early).to_frame()["receiver"][2] == "MLP1"
    assert "than the needle at the input of layer 1" in repr(
        lt.patch_residual(model, CLEAN, **options)
    )


def test_gradients_leave_the_model_alone_in_any_mode(llama):
    want = lt.score_heads(llama, FIT, methods="locos_total", teacher_force=True)["locos_total"]
    with torch.inference_mode():
        got = lt.score_heads(
            llama, FIT[::-1], methods="locos_total", teacher_force=True, chunk_size=2, batch_size=1
        )
    assert_close(got["locos_total"].values, want.values)
    assert all(weight.grad is None for weight in llama.parameters())


@pytest.mark.parametrize("task", ["inference", "association", "literal"])
def test_corruptions_are_aligned_seeded_and_tell_another_story(scripted, task):
    tokenizer = Tokenizer(checked_view(scripted))
    trials = lt.make_trials(scripted, task, n=8, lengths=[250])
    both = pairs(tokenizer, trials, "fact", 0)
    for trial, pair in zip(trials, both, strict=True):
        assert set() < set(changed(pair)) <= set(pair.prompt.needle)
        assert trial.prompt[slice(*trial.spans[0])] not in tokenizer.decode(pair.corrupted)
        assert pair.rival not in pair.targets
    assert sum(pair.rival is not None for pair in both) >= 6
    backwards = pairs(tokenizer, trials[::-1], "fact", 0)[::-1]
    reseeded = pairs(tokenizer, trials, "fact", 1)
    same, corrupted, other = ([x.corrupted for x in some] for some in (backwards, both, reseeded))
    assert same == corrupted != other


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"corruption": CORRUPTED[:1]}, "1 corrupted trials for 2"),
        ({"corruption": CORRUPTED[::-1]}, "must be as many, and differ in the needle"),
        ({"corruption": CLEAN}, "differ in the needle"),
        ({"corruption": "noise"}, "Unknown corruption"),
        ({"positions": "needle"}, "Unknown positions"),
    ],
)
def test_bad_options(llama, options, message):
    with pytest.raises(ValueError, match=message):
        lt.patch_heads(llama, CLEAN, **options)


@pytest.mark.filterwarnings("ignore")
def test_a_fall_back_on_filler_is_recorded(llama):
    found = lt.patch_heads(llama, FIT[:1], corruption="fact", exact=False)
    assert (found.meta["corruption"], found.trials["corruption"][0]) == ("filler", "filler")
