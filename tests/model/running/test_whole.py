"""Under a user's hook, a result is what `run_with_hooks` gives on that sequence alone and whole."""

from contextlib import nullcontext

import pytest
import torch
from alone import Alone, silenced
from cases import FIT, HELD_OUT, assert_close
from hypothesis import given, settings
from hypothesis import strategies as st

import locos_tl as lt
from locos_tl import sudoku

POSITIONS = [slice(1, None), slice(-1, None), slice(14, 15), slice(None, -3), slice(None, None, 2)]
POINTS = ["hook_resid_pre", "attn.hook_v", "attn.hook_q", "hook_mlp_out", "attn.hook_z"]


def edit_at(positions, rows=slice(None), size=1.0):
    def edit(x, hook):
        x[rows, positions] += size * torch.linspace(-1, 1, x.shape[-1])

    return edit


HOOKS = st.builds(
    lambda layer, point, *how: [(f"blocks.{layer}.{point}", edit_at(*how))],
    st.integers(0, 2),
    st.sampled_from(POINTS),
    st.sampled_from(POSITIONS),
    st.sampled_from([slice(None), slice(0, 1)]),
    st.sampled_from([1.0, 3.0]),
)
AT_THE_END = [("blocks.1.hook_resid_pre", edit_at(slice(-1, None), size=3))]


@pytest.mark.parametrize("family", ["llama", "gemma3_text", "gpt2"])
def test_scores_sweeps_and_replies_under_any_hook(models, family):
    model = models(family)

    @settings(max_examples=6)
    @given(HOOKS, st.none() | st.integers(1, 9))
    def check(hooks, chunk_size):
        alone = Alone(model, hooks)
        sweep = {"k": [1], "mode": "zero", "controls": [], "max_new_tokens": 3}
        with model.hooks(hooks):
            scores = lt.score_heads(model, FIT, teacher_force=True, chunk_size=chunk_size)["locos"]
            curve = lt.ablation_curve(model, HELD_OUT, {"x": [(1, 2)]}, **sweep)
            reply = lt.generate(model, FIT[0].prompt, max_new_tokens=3, chunk_size=chunk_size)
        assert_close(scores.per_trial, torch.stack([alone.locos(x) for x in FIT]), 1e-3)
        assert reply == alone.greedy(alone.encode(FIT[0])[0], 3)
        for method, more in (("none", []), ("x", silenced((1, 2)))):
            rows = curve.trials[curve.trials["method"] == method]
            for trial, row in zip(HELD_OUT, rows.itertuples(), strict=True):
                ids, _, answer, _ = alone.encode(trial)
                assert row.logprob == pytest.approx(alone.logprob(ids, answer, more), abs=2e-3)
                want = alone.greedy(ids, 3, more).strip().partition("\n")[0].strip()
                assert row.generation == want

    check()


@pytest.mark.usefixtures("any_gap")
def test_patching_under_any_hook(llama):
    clean = lt.Trial("The mill stood by #. The road was quiet. It is", "#", "Italian")
    corrupted = lt.Trial(clean.prompt.replace("#", "%"), "%", "Italian")

    @settings(max_examples=5)
    @given(HOOKS)
    def check(hooks):
        alone = Alone(llama, hooks)
        ids, _, answer, steps = alone.encode(clean)
        other = alone.encode(corrupted)[0]
        name = alone.name(1, "z")
        effects = []
        for step in steps:
            z = alone.saved(ids + answer[:step], [name])[name]

            def restore(x, hook, z=z):
                x[0, len(ids) - 1 :, 2] = z[len(ids) - 1 :, 2]

            read = other + answer[:step]
            change = alone.logits(read, [(name, restore)]) - alone.logits(read)
            effects.append(change[answer[step]] - change.mean())
        with llama.hooks(hooks):
            found = lt.patch_heads(llama, [clean], corruption=[corrupted])
        assert found["L1H2"] == pytest.approx(float(torch.stack(effects).mean()), abs=1e-4)

    check()


def every_experiment(model):
    """One number or more from each, on the hook that is in force."""
    trial = FIT[1]
    heads = [(1, 0), (1, 3)]
    scores = lt.score_heads(model, FIT[:1], methods=["locos_total", "qrhead"], teacher_force=True)
    options = {"max_new_tokens": 2}
    effects = lt.direct_path_check(model, [trial]).scores
    cited = lt.cite(model, trial.prompt, " so. Yes.", verify=True)
    kept = lt.sufficiency_curve(model, [trial], {"x": heads}, keep=[2], calibrate_on=FIT, **options)
    numbers = [
        *(x.values for x in (*scores.values(), *effects.values())),
        lt.patch_heads(model, [trial], exact=False).values,
        lt.patch_residual(model, [trial]).to_frame()["recovered"].tolist(),
        lt.patch_paths(model, [trial], "L1H1").to_frame()["effect"].tolist(),
        lt.inspect_head(model, "L1H1", [trial]).verified()["effect"].tolist(),
        cited.scores,
        cited.drops,
        lt.cite(model, trial.prompt, " so. Yes.", gradient=True).scores,
        kept.trials["logprob"].tolist(),
        lt.transport.diagnose(model, trial.prompt, "so").sigma2.nan_to_num(),
    ]
    steered = [
        lt.generate(model, trial.prompt, context=trial.needle, heads=heads, method=x, **options)
        for x in ("attend", "cad", "decore")
    ]
    return numbers, steered


def test_every_experiment_reads_whole_to_the_numbers_of_the_fast_path(llama):
    """A hook that scales one head everywhere is what `scale` does on the fast path."""

    def halve(z, hook):
        z[0, :, 3] /= 2

    with lt.scale(llama, "L1H3", 0.5):
        want, want_replies = every_experiment(llama)
    with llama.hooks([("blocks.1.attn.hook_z", halve)]):
        got, replies = every_experiment(llama)
    for ours, theirs in zip(got, want, strict=True):
        assert_close(ours, theirs, 2e-3)
    assert replies == want_replies


def test_no_experiment_shows_a_hook_a_piece_or_a_batch(llama):
    starts = set()

    def look(x, hook):
        starts.add((len(x), round(float(x[0, 0, 0].detach()), 4)))

    with llama.hooks([("blocks.0.hook_resid_pre", look)]):
        every_experiment(llama)
    assert starts == {(1, round(float(llama.W_E[1, 0].detach()), 4))}  # one row, from its BOS on


def test_a_citation_follows_a_hook_on_the_last_position(llama, monkeypatch):
    monkeypatch.setattr("locos_tl.citing.citations.LEAST_SHARE", -torch.inf)
    ids = llama.tokenizer.encode(FIT[0].prompt)
    reply = llama.tokenizer.encode(" Italian", add_special_tokens=False)
    with llama.hooks(AT_THE_END):
        found = lt.cite(llama, FIT[0].prompt, " Italian", context=[FIT[0].needle], verify=True)
    alone = Alone(llama, AT_THE_END)
    left = llama.tokenizer.encode(FIT[0].prompt.replace(FIT[0].needle, ""))
    want = alone.logprob(ids, reply) - alone.logprob(left, reply)
    assert found.drops == [pytest.approx(want, abs=2e-3)]


@pytest.mark.parametrize("kind", ["permanent", "pytorch", "global", "logits"])
def test_every_kind_of_hook_counts(checkpoint, kind):
    model = lt.load(checkpoint("llama"), device="cpu")
    name, edit = AT_THE_END[0]
    point = model.hook_dict["unembed.hook_out" if kind == "logits" else name]
    handle = nullcontext()
    if kind == "permanent":
        model.add_perma_hook(name, edit)
    elif kind == "global":
        register = torch.nn.modules.module.register_module_forward_hook
        handle = register(lambda module, x, y: edit(y, None) if module is point else None)
    else:
        point.register_forward_hook(lambda module, x, y: edit_at(slice(14, None), size=3)(y, None))
    with handle:
        options = {"k": [0], "mode": "zero", "controls": [], "max_new_tokens": 1}
        curve = lt.ablation_curve(model, HELD_OUT[:1], {"x": ["L0H0"]}, **options)
        alone = Alone(model, [])
        ids, _, answer, _ = alone.encode(HELD_OUT[0])
        assert curve.trials["logprob"][0] == pytest.approx(alone.logprob(ids, answer), abs=2e-3)


def test_a_patch_of_the_whole_prompt_needs_no_longer_pass(llama):
    trial = lt.Trial(FIT[0].prompt, FIT[0].needle, "the")
    name = "blocks.1.hook_resid_pre"
    _, cache = llama.run_with_cache(llama.to_tokens(trial.prompt).flip(1))

    def patch(x, hook):
        x[:] = cache[name]

    alone = Alone(llama, [(name, patch)])
    options = {"k": [0], "mode": "zero", "controls": [], "max_new_tokens": 1}
    with llama.hooks(alone.hooks):
        scores = lt.score_heads(llama, [trial], methods="locos", teacher_force=True)
        curve = lt.ablation_curve(llama, [trial], {"x": ["L0H0"]}, **options)
    ids, _, answer, _ = alone.encode(trial)
    assert_close(scores["locos"].values, alone.locos(trial))
    assert curve.trials["logprob"][0] == pytest.approx(alone.logprob(ids, answer), abs=1e-3)


@pytest.mark.parametrize("family", ["lfm2", "gpt_neox", "olmo3"])
def test_other_architectures(checkpoint, family):
    model = lt.load(checkpoint(family), device="cpu")
    with model.hooks(AT_THE_END):
        got = lt.score_heads(model, FIT[:1], teacher_force=True)["locos"].values
    assert_close(got, Alone(model, AT_THE_END).locos(FIT[0]), 1e-3)


def test_inside_compress(checkpoint):
    model = lt.load(checkpoint("llama"), device="cpu")
    steering = {"context": FIT[0].needle, "heads": ["L2H1"], "max_new_tokens": 4, "chunk_size": 5}
    with model.hooks(AT_THE_END):
        steered = lt.generate(model, FIT[0].prompt, **steering)
        with lt.compress(model, keep=1):
            reply = lt.generate(model, FIT[0].prompt, max_new_tokens=4, chunk_size=5)
            assert lt.generate(model, FIT[0].prompt, **steering) == steered
    assert reply == Alone(model, AT_THE_END).greedy(model.tokenizer.encode(FIT[0].prompt), 4)


def test_the_sudoku_analyses_show_a_hook_one_trace():
    model = sudoku.load_model(device="cpu")
    want = sudoku.logit_lens(model, n=10).to_frame()
    rows = set()
    with model.hooks([("blocks.0.hook_resid_pre", lambda x, hook: rows.add(len(x)))]):
        got = sudoku.logit_lens(model, n=10).to_frame()
        sudoku.solve(model, sudoku.make_puzzles(2))
    assert rows == {1}
    assert_close(got["first"].tolist(), want["first"].tolist())
