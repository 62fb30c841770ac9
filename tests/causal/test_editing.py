"""Under an edit, a result is what a plain hook gives on each trial alone and whole."""

import warnings
from functools import partial
from importlib.metadata import version

import pytest
import tiny
import torch
from alone import Alone, silenced
from cases import CLEAN_PROMPTS, FIT, HELD_OUT, MILL, ROAD, ROME, assert_close, hooks_on, task_for
from conftest import BACKENDS
from hypothesis import given, settings
from hypothesis import strategies as st

import locos_tl as lt
from locos_tl.model.checking.self_check import checked_view
from locos_tl.runs.ledger import Journal, resumable

pytestmark = pytest.mark.filterwarnings("ignore:A hook edits", "ignore:.*not held out")
POINTS = ["hook_resid_pre", "hook_resid_post", "hook_mlp_out", "hook_attn_out"]
POINTS += [f"attn.hook_{part}" for part in "qkvz"]
CHOICES = [None, "needle", "answer", [2, -1], ["needle", -3]]
OTHERS = [] if "hooked" in BACKENDS else [*tiny.OTHERS, *tiny.SCALED, *tiny.HYBRIDS]
TEXT = f"{MILL}{ROAD}Ada has 7 keys. {MILL}Bo has 8. {ROAD}"
# They share a long prefix, which holds the needle of the second only.
TRIALS = [
    lt.Trial(f"{TEXT}Bo has", "Bo has 8.", "8"),
    lt.Trial(f"{TEXT}Ada has", "7 keys", "seven"),
]
TRIALS.append(HELD_OUT[2])


def shifted(x):
    return x + 2 * torch.linspace(-1, 1, x.shape[-1]).to(x)


def is_chosen(choice, length, needle, count):
    """The mask of a choice, written out for a pass over `count` tokens."""
    mask = torch.zeros(count, dtype=torch.bool)
    for item in choice if isinstance(choice, list) else [choice]:
        if isinstance(item, int):
            mask[item % length] = True
        else:
            mask[{None: slice(None), "needle": needle, "answer": slice(length - 1, None)}[item]] = (
                True
            )
    return mask


def plain_edit(name, function, choice):
    def hooks(length, needle):
        def hook(x, hook):
            mask = is_chosen(choice, length, needle, x.shape[1])
            x[0, mask] = function(x[0, mask])

        return [(name, hook)]

    return hooks


def plain_knock_out(heads, keys="needle", queries=None):
    def hooks(length, needle):
        def renormalise(head, pattern, hook):
            rows, lost = (is_chosen(x, length, needle, pattern.shape[-1]) for x in (queries, keys))
            left = pattern[0, head] * ~lost
            rows &= left.sum(-1) > 0
            pattern[0, head, rows] = (left / left.sum(-1, keepdim=True))[rows]

        return [(f"blocks.{i}.attn.hook_pattern", partial(renormalise, head)) for i, head in heads]

    return hooks


def alone_with(model, trial, hooks):
    ids, needle, answer, _ = Alone(model, []).encode(trial)
    return Alone(model, hooks(len(ids), needle)), ids, answer


def assert_rows(model, rows, hooks, more=()):
    for trial, row in zip(TRIALS, rows.itertuples(), strict=True):
        alone, ids, answer = alone_with(model, trial, hooks)
        assert row.logprob == pytest.approx(alone.logprob(ids, answer, more), abs=3e-3)
        want = alone.greedy(ids, 3, more).strip().partition("\n")[0].strip()
        assert row.generation.partition("<s>")[0] == want  # at which the oracle stops


def assert_as_alone(model, edits, hooks, **batching):
    head = checked_view(model).attention_layers[-1], 2
    sweep = {"k": [1], "mode": "zero", "controls": [], "max_new_tokens": 3, **batching}
    with edits:
        assert not checked_view(model).reads_whole
        scores = lt.score_heads(model, TRIALS, methods="locos", teacher_force=True, **batching)
        trials = lt.ablation_curve(model, TRIALS, {"x": [head]}, **sweep).trials
    assert hooks_on(model) == {}
    want = [alone_with(model, trial, hooks)[0].locos(trial) for trial in TRIALS]
    assert_close(scores["locos"].per_trial, torch.stack(want), 2e-3)
    assert_rows(model, trials[trials["method"] == "none"], hooks)
    if not checked_view(model).is_gated:
        assert_rows(model, trials[trials["method"] == "x"], hooks, silenced(head))


@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_any_site_any_positions_and_any_batching(models, family):
    model = models(family)

    @settings(max_examples=5)
    @given(
        st.builds("blocks.{}.{}".format, st.integers(0, 2), st.sampled_from(POINTS)),
        st.sampled_from(CHOICES),
        st.none() | st.integers(1, 3),
        st.none() | st.integers(3, 40),
    )
    def check(name, choice, batch_size, chunk_size):
        edits = lt.edit(model, name, shifted, positions=choice)
        hooks = plain_edit(name, shifted, choice)
        assert_as_alone(model, edits, hooks, batch_size=batch_size, chunk_size=chunk_size)

    check()


@pytest.mark.parametrize("family", [x for x in OTHERS if x not in ("mamba", "olmo")])
def test_the_other_families(checkpoint, family):
    model = lt.load(checkpoint(family), device="cpu")
    name = f"blocks.{checked_view(model).attention_layers[0]}.hook_attn_out"
    edits = lt.edit(model, name, shifted, positions=["needle", "answer"])
    assert_as_alone(model, edits, plain_edit(name, shifted, ["needle", "answer"]), chunk_size=32)


@pytest.mark.parametrize("family", tiny.FAMILIES)
@pytest.mark.parametrize(("keys", "queries"), [("needle", None), ([0, 1, -2], "answer")])
def test_a_knock_out_is_a_pattern_with_those_keys_at_zero(models, family, keys, queries):
    model = models(family)
    heads = [(0, 1), (1, 0), (1, 3)]
    edits = lt.knock_out(model, heads, keys=keys, positions=queries)
    hooks = plain_knock_out(heads, keys, queries)
    assert_as_alone(model, edits, hooks, chunk_size=50 if queries else None)


@pytest.mark.parametrize("family", ["llama", "gemma3_text"])
def test_a_curve_of_knock_outs(models, family):
    model = models(family)
    rankings = {"a": [(1, 3), (0, 0)], "b": [(2, 1), (1, 0)]}
    sweep = {"k": [2], "controls": ["random"], "max_new_tokens": 3}
    curve = lt.ablation_curve(model, TRIALS, rankings, mode="knock_out", **sweep)
    for name, heads in rankings.items():
        assert_rows(model, curve.trials[curve.trials["method"] == name], plain_knock_out(heads))
    assert "Knock-out of the needle" in str(curve)
    with pytest.raises(ValueError, match="no attention to knock out"):
        lt.ablation_curve(model, TRIALS, {"a": ["MLP0"]}, k=[1], mode="knock_out")


@pytest.mark.parametrize("name", ["blocks.1.attn.hook_z", "blocks.1.hook_attn_out"])
@pytest.mark.parametrize("family", ["llama", "gemma3_text", "gpt2"])
def test_phi_follows_a_multiple_and_a_constant_and_refuses_a_projection(models, family, name):
    model = models(family)

    def scores(function, **options):
        with lt.edit(model, name, function, **options):
            return lt.score_heads(model, FIT, methods="locos", teacher_force=True)["locos"].values[
                1
            ]

    plain = scores(lambda x: x)
    assert_close(scores(lambda x: x * 2), 2 * plain, 1e-3)
    assert_close(scores(lambda x: x * 2, positions="needle"), plain, 1e-3)
    assert not scores(torch.ones_like, positions="answer").any()
    with pytest.raises(ValueError, match="no longer splits by position"):
        scores(lambda x: x - x.mean(-1, keepdim=True))


def test_an_edit_of_the_direct_path_is_named_unless_it_adds_a_constant(llama):
    def warned(function, **options):
        with warnings.catch_warnings(record=True) as said:
            warnings.simplefilter("always")
            with lt.edit(llama, "blocks.2.hook_resid_post", function, **options):
                lt.score_heads(llama, FIT, methods="locos", teacher_force=True)
        return any("no longer adds up" in str(x.message) for x in said)

    assert [warned(torch.tanh), warned(shifted), warned(torch.tanh, positions=0)] == [
        True,
        False,
        False,
    ]


@pytest.mark.usefixtures("any_gap")
@pytest.mark.parametrize(
    "name", ["blocks.1.hook_resid_pre", "blocks.0.hook_mlp_out", "ln_final.hook_normalized"]
)
def test_patching_and_circuits_by_a_tasks_names(llama, name):
    task = task_for(llama, [0, 2], positions={"sign": ["#", "!"]})
    at = len(llama.tokenizer.encode(CLEAN_PROMPTS[0].partition("#")[0]))

    def numbers():
        circuit = lt.find_circuit(llama, task, edges="all", steps=2)
        found = lt.inspect_head(llama, "L1H0", task, verify=1)
        return [
            lt.patch(llama, task, over="heads", by_position=True).per_pair,
            lt.patch(llama, task, over="resid", exact=False, positions=[-1]).per_pair,
            circuit.to_frame()["score"].tolist(),
            [*found.totals()["total"], *found.why()["q"]],
            lt.ablation_curve(llama, task, {"x": ["L2H0"]}, k=[1], mode="mean")
            .trials["score"]
            .tolist(),
        ]

    with lt.edit(llama, name, shifted, positions=["sign", -1]):
        got = numbers()
    with llama.hooks(
        plain_edit(name, shifted, [at, -1])(len(llama.tokenizer.encode(task.clean[0])), [])
    ):
        for one, want in zip(got, numbers(), strict=True):
            assert_close(one, want, 2e-3)


@pytest.mark.parametrize("family", ["llama", "gpt2", "gemma3_text"])
@pytest.mark.parametrize("choice", ["answer", [1, -2]])
@torch.no_grad()
def test_plain_calls_and_every_way_of_generating(models, family, choice):
    model = models(family)
    name = "blocks.0.hook_mlp_out"
    trial = lt.Trial(MILL + ROME, ROME, "x")
    alone, ids, _ = alone_with(model, trial, plain_edit(name, shifted, choice))
    want = alone.greedy(ids, 5)
    how = {"max_new_tokens": 5, "do_sample": False, "stop_at_eos": False, "verbose": False}
    with lt.edit(model, name, shifted, positions=choice):
        replies = [
            model.generate(torch.tensor([ids]), use_past_kv_cache=x, **how) for x in (True, False)
        ]
        assert lt.generate(model, trial.prompt, max_new_tokens=5) == want
        logits = model(torch.tensor([ids]))[0, -1]
    assert all(model.tokenizer.decode(x[0, len(ids) :]).startswith(want) for x in replies)
    assert_close(logits, alone.logits(ids))
    assert "generate" not in vars(model)


@pytest.mark.skipif("hooked" in BACKENDS, reason="needs the bridge")
def test_inside_compress_and_citing(llama):
    name = "blocks.0.hook_mlp_out"
    prompt = TRIALS[0].prompt
    length = len(llama.tokenizer.encode(prompt))

    def numbers():
        with lt.compress(llama, keep=0.5):
            reply = lt.generate(llama, prompt, max_new_tokens=6)
        return reply, lt.cite(llama, prompt, " It is.").scores

    with lt.edit(llama, name, shifted, positions=[3, "answer"]):
        got = numbers()
    with llama.hooks(plain_edit(name, shifted, [3, "answer"])(length, [])):
        want = numbers()
    assert got[0] == want[0]
    assert_close(got[1], want[1], 1e-3)


@pytest.mark.parametrize(
    ("name", "function", "options", "message"),
    [
        ("blocks.0.hook_mlp_out", lambda x: x - x.mean(0), {}, "mixes tokens.*plain hook"),
        ("blocks.0.hook_mlp_out", lambda x: x.cumsum(0), {}, "mixes tokens"),
        ("blocks.0.hook_mlp_out", lambda x: x + torch.rand_like(x), {}, "or is random"),
        ("blocks.0.hook_mlp_out", lambda x: x - x[5], {}, "raised.*give positions"),
        ("blocks.0.hook_mlp_out", lambda x: x[..., :3], {}, "keep the shape"),
        ("blocks.0.hook_mlp_out", lambda x: x.double(), {}, "keep the dtype"),
        ("blocks.0.hook_mlp_out", lambda x: x.to("meta"), {}, "keep the device"),
        ("blocks.0.hook_mlp_out", lambda x: None, {}, "must return a tensor"),
        ("blocks.0.hook_mlp_out", lambda x: x / 0, {}, "NaN or overflow"),
        ("blocks.0.attn.hook_pattern", shifted, {}, "Use knock_out"),
        ("blocks.9.hook_mlp_out", shifted, {}, "has no hook"),
        ("blocks.0.hook_mlp_out", shifted, {"positions": [0.5]}, "indices or names"),
        ("blocks.0.hook_mlp_out", shifted, {"positions": "needle"}, "has no needle"),
        ("blocks.0.hook_mlp_out", shifted, {"positions": "S2"}, "no position 'S2'"),
        ("blocks.0.hook_mlp_out", shifted, {"positions": 99}, "99 is not among"),
    ],
)
def test_what_is_refused(llama, name, function, options, message):
    with pytest.raises(ValueError, match=message), lt.edit(llama, name, function, **options):
        lt.generate(llama, ROME, max_new_tokens=1)
    assert hooks_on(llama) == {}


def test_a_result_names_its_edits_and_a_journal_keeps_them_apart(llama, tmp_path):
    def run(size):
        with lt.edit(llama, "blocks.0.hook_mlp_out", lambda x: x * size, positions="needle"):
            return lt.ablation_curve(
                llama,
                HELD_OUT,
                {"x": ["L1H0"]},
                k=[1],
                calibrate_on=FIT,
                controls=[],
                max_new_tokens=1,
            )

    with resumable(Journal(tmp_path, 0)):
        run(2)
        resumed = run(3)
    assert resumed.trials["logprob"].tolist() == pytest.approx(run(3).trials["logprob"].tolist())
    assert "lambda on needle at blocks.0.hook_mlp_out" in str(resumed)


def test_a_plain_hook_says_once_how_to_be_fast(checkpoint):
    model = lt.load(checkpoint("llama"), device="cpu")
    with (
        pytest.warns(UserWarning, match="locos_tl.edit") as said,
        model.hooks([("hook_embed", lambda x, hook: x)]),
    ):
        for _ in range(2):
            lt.generate(model, ROME, max_new_tokens=2)
    assert len(said) == 1


def test_ablate_takes_the_needle_and_a_sources_names(llama):
    zeroed = plain_edit("blocks.0.hook_mlp_out", torch.zeros_like, "needle")
    assert_as_alone(llama, lt.ablate(llama, "MLP0", mode="zero", positions="needle"), zeroed)

    task = task_for(llama, [0], positions={"sign": ["#"]})
    tokens = torch.tensor([llama.tokenizer.encode(task.clean[0])])
    at = len(llama.tokenizer.encode(task.clean[0].partition("#")[0]))
    by_name, by_index = (
        lt.ablate(llama, "MLP0", mode="resample", source=task, positions=x) for x in ("sign", at)
    )
    got, want = (
        llama.run_with_hooks(tokens, fwd_hooks=x.fwd_hooks).detach() for x in (by_name, by_index)
    )
    assert got.equal(want)
    assert not got.allclose(llama(tokens))


@pytest.mark.parametrize("mode", ["mean", "zero"])
def test_a_ranking_may_hold_mlps(llama, mode):
    ranking = ["MLP1", "L2H0", "MLP0"]
    how = {"mode": mode, "calibrate_on": FIT if mode == "mean" else None}
    sweep = {"controls": [], "max_new_tokens": 3}
    rows = lt.ablation_curve(llama, TRIALS, {"x": ranking}, k=[1, 3], **how, **sweep).trials
    for k in (1, 3):
        hooks = lt.ablate(llama, ranking[:k], **how).fwd_hooks
        assert_rows(llama, rows.query(f"k == {k}"), lambda *_, hooks=hooks: hooks)
    assert rows["heads"].iloc[-1] == "MLP1 L2H0 MLP0"


def test_on_a_task_too_and_patching_goes_the_other_way(llama):
    task = task_for(llama, [0])
    tokens = torch.tensor([llama.tokenizer.encode(task.clean[0])])
    answer, rival = llama.tokenizer.convert_tokens_to_ids([task.answer[0], task.rival[0]])

    def metric(parts):
        with lt.ablate(llama, parts, mode="resample", source=task), torch.no_grad():
            logits = llama(tokens)[0, -1]
        return float(logits[answer] - logits[rival])

    curve = lt.ablation_curve(llama, task, {"x": ["MLP1", "L2H0"]}, k=[2], controls=[])
    assert curve.to_frame()["score"].item() == pytest.approx(metric(["MLP1", "L2H0"]), abs=1e-4)
    for exact in (True, False):
        lost = lt.patch(llama, task, over="mlps", direction="corrupt", exact=exact)
        assert_close(lost.per_pair[0], [metric([]) - metric(f"MLP{i}") for i in range(3)], 1e-3)
    assert (lost.gaps.item() > 0, "corrupting" in str(lost)) == (True, True)


def test_a_pass_that_skips_the_embedding_never_gets_an_earlier_ones_positions(llama):
    if version("transformer-lens").startswith("3.") and hasattr(llama, "original_model"):
        pytest.skip("this bridge has no start_at_layer")
    edits = lt.edit(llama, "blocks.1.hook_resid_pre", torch.zeros_like, positions=-1)
    tokens = torch.tensor([[5, 6, 7, 8]])
    stream = llama.run_with_cache(tokens[:, :3])[1]["blocks.0.hook_resid_pre"]
    with llama.hooks(edits.fwd_hooks):
        llama(tokens)
        with pytest.raises(ValueError, match="skipped the embedding"):
            llama(stream, start_at_layer=0)
