"""How work is cut up and shared changes no result; running out of memory loses none silently."""

import gc
from contextlib import nullcontext
from unittest.mock import patch

import pytest
from cases import FIT, HELD_OUT, MILL, ROAD, ROME, assert_close, ending, on_batches
from hypothesis import given, settings
from hypothesis import strategies as st

import locos_tl as lt
from locos_tl.model.running.batch import Batching
from locos_tl.model.running.cached_batch import CachedBatch
from locos_tl.model.view.model_view import ModelView
from locos_tl.runs import runner

ALONE = Batching(batch_size=1, chunk_size=1024, fuse=False, share=False)
BATCHINGS = st.builds(
    Batching,
    st.none() | st.integers(1, 4),
    st.none() | st.integers(5, 40),
    st.booleans(),
    st.booleans(),
)
HEADS = st.lists(
    st.tuples(st.integers(0, 2), st.integers(0, 3)), min_size=3, max_size=3, unique=True
)
SITES = st.sampled_from(["query", "output"])
families = pytest.mark.parametrize("family", ["gemma3_text", "mistral", "gpt2"])


def cut_up(batching, experiment, *arguments, **options):
    """An experiment's result with the shortcuts on or off, which no option of its own decides."""
    with patch.object(runner, "Batching", lambda *_: batching):
        return experiment(*arguments, **options)


def at_depth(before, after, answer="Italian"):
    return lt.Trial(f"{(MILL + ROAD) * before}{ROME} {ROAD * after}Noor speaks", ROME, answer)


TRIALS = st.lists(
    st.builds(
        at_depth,
        st.integers(0, 3),
        st.integers(0, 2),
        st.sampled_from(["Italian", "an odd tongue"]),
    )
    | st.sampled_from(FIT),
    min_size=2,
    max_size=5,
)


@pytest.fixture
def steps(monkeypatch):
    """The shape of the tokens of every forward pass."""
    shapes = []
    step = ModelView.step

    def counting(view, tokens, *rest, **options):
        shapes.append(tokens.shape)
        return step(view, tokens, *rest, **options)

    monkeypatch.setattr(ModelView, "step", counting)
    return shapes


@families
def test_no_batching_or_order_changes_a_score(models, family):
    model = models(family)

    @settings(max_examples=12)
    @given(TRIALS, BATCHINGS, st.none() | HEADS, SITES)
    def check(trials, batching, heads, site):
        with lt.ablate(model, heads, site=site, calibrate_on=FIT[:1]) if heads else nullcontext():
            want = cut_up(ALONE, lt.score_heads, model, trials, teacher_force=True)
            got = cut_up(batching, lt.score_heads, model, trials[::-1], teacher_force=True)
        for method in want:
            assert_close(got[method].per_trial.flip(0), want[method].per_trial)
            assert_close(got[method].values, want[method].values)

    check()


@families
def test_no_batching_or_order_changes_a_sweep(models, family):
    model = models(family)

    @settings(max_examples=5)
    @given(TRIALS, BATCHINGS, HEADS, SITES)
    def check(trials, batching, heads, site):
        trials = [lt.Trial(t.prompt, t.needle, t.answer, id=str(i)) for i, t in enumerate(trials)]
        options = {"k": [1, 3], "site": site, "calibrate_on": [MILL], "max_new_tokens": 3}
        options["controls"] = ["layer_matched", "random"]

        def table(batching, trials):
            curve = cut_up(batching, lt.ablation_curve, model, trials, {"x": heads}, **options)
            return curve.trials.sort_values(["method", "k", "id"])

        want = table(ALONE, trials)
        got = table(batching, trials[::-1])
        assert (
            got[["generation", "heads"]].values.tolist()
            == want[["generation", "heads"]].values.tolist()
        )
        assert_close(got["logprob"].tolist(), want["logprob"].tolist())

    check()


@families
def test_long_suffixes_after_a_shared_prefix(models, family):
    trials = [at_depth(2, 40), at_depth(10, 20)]
    want = cut_up(ALONE, lt.score_heads, models(family), trials, teacher_force=True)["locos"]
    got = lt.score_heads(models(family), trials, teacher_force=True)["locos"]
    assert_close(got.per_trial, want.per_trial)


def test_replies_of_different_lengths_decode_together(scripted, steps):
    trials = [ending(script, needle=ROME + " Yes." * i) for i, script in enumerate("ABCDE")]
    methods = ["locos", "contrastive"]
    with pytest.warns(UserWarning, match="Only 3 of 5"):
        want = cut_up(ALONE, lt.score_heads, scripted, trials, methods=methods, max_new_tokens=6)
        steps.clear()
        got = lt.score_heads(scripted, trials, methods=methods, max_new_tokens=6)
    assert got.trials.equals(want.trials)
    for method in methods:
        assert_close(got[method].per_trial, want[method].per_trial)
    assert [rows for rows, new in steps if new == 1] == [5, 4, 3, 3, 2, 1, 1]


@pytest.mark.parametrize("batch_size", [1, None])
def test_a_shared_prefix_is_computed_once(llama, steps, batch_size):
    trials = [at_depth(depth, 1) for depth in (4, 2, 5, 3)]
    prompts = [llama.tokenizer.encode(trial.prompt)[:-8] for trial in trials]
    lt.ablate(llama, [], mode="zero")  # the self-check, if it is still to run
    steps.clear()
    lt.score_heads(llama, trials, teacher_force=True, batch_size=batch_size)
    prefixes = {tuple(prompt[: end + 1]) for prompt in prompts for end in range(len(prompt))}
    tails = len(trials) * (8 + len(llama.tokenizer.encode(" Italian")) - 1)
    assert sum(rows * new for rows, new in steps) == len(prefixes) + tails


def test_a_sweep_runs_the_layers_below_its_heads_once(llama):
    seen = {0: [], 2: []}

    def counter(layer):
        def count(v, hook):
            seen[layer].append(v.shape[1])

        return on_batches(f"blocks.{layer}.attn.hook_v", count)

    lt.ablate(llama, [], mode="zero")
    with llama.hooks([counter(0), counter(2)]):
        options = {"mode": "zero", "controls": [], "max_new_tokens": 1}
        lt.ablation_curve(
            llama, HELD_OUT[:1], {"x": ["L2H0", "L2H1", "L1H0"]}, k=[1, 2, 3], **options
        )
    prefill = len(llama.tokenizer.encode(HELD_OUT[0].prompt)) - 1
    assert (seen[0].count(prefill), seen[2].count(prefill)) == (1, 4)


def test_no_activations_outlive_their_batch(llama):
    alive = []

    def count(capture):
        gc.collect()
        alive.append(sum(type(x) in (CachedBatch, lt.Capture) for x in gc.get_objects()))
        return capture.phi.sum(-1)

    lt.score_heads(
        llama, [at_depth(i, 1) for i in range(4)], methods=[count], teacher_force=True, batch_size=1
    )
    assert len(set(alive[1:])) == 1
