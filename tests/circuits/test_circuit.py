"""Edges against plain hooks and against TransformerLens, and faithfulness at its two ends."""

from unittest import mock

import pandas as pd
import pytest
import tiny
import torch
from cases import FIT, assert_close, hooks_on, task_for
from conftest import BACKENDS
from oracle import Plain, PlainPair
from torch.distributions import Categorical, kl_divergence

import locos_tl as lt
from locos_tl.circuits import refining
from locos_tl.maths.statistics import seeded
from locos_tl.model.checking import check_graph
from locos_tl.model.checking.self_check import checked_view
from locos_tl.model.intervening.edges import recorded, replays_for_edges, run_circuit
from locos_tl.model.running.batch import Batching
from locos_tl.model.text.tokenizer import Tokenizer

pytestmark = pytest.mark.filterwarnings("ignore:.*not held out")
REFUSED = {"mamba", "olmo"} | ({"cohere2", *tiny.HYBRIDS} if "hooked" in BACKENDS else set())
OTHERS = [x for x in tiny.OTHERS | tiny.SCALED | tiny.HYBRIDS if x not in REFUSED]


def assert_has_both_ends(model):
    task = task_for(model)
    with mock.patch.object(refining, "_ROUNDS", 1):
        circuit = lt.find_circuit(model, task, edges="all", steps=2, refine=True)
    frame = circuit.curve(task, edges=[0, len(circuit)]).to_frame()
    assert frame["faithfulness"].tolist() == pytest.approx([0, 1, 0, 1], abs=2e-3)
    assert frame["kl_removed"].tolist() == pytest.approx([0, 1, 0, 1], abs=5e-3)
    assert frame["complement"][:2].tolist() == pytest.approx([1, 0], abs=2e-3)
    assert hooks_on(model) == {}


@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_all_edges_give_one_and_none_zero(models, family):
    assert_has_both_ends(models(family))


@pytest.mark.parametrize("family", OTHERS)
def test_the_same_on_the_other_families(checkpoint, family):
    assert_has_both_ends(lt.load(checkpoint(family), device="cpu"))


@pytest.mark.parametrize(
    ("family", "count"),
    # Senders before each layer: 1, 6 and 11. Each has 8 or 12 attention inputs, and an MLP.
    [("llama", 18 * 8 + 30 + 16), ("gpt2", 18 * 12 + 30 + 16), ("gpt_neox", 18 * 12 + 18 + 16)],
)
def test_which_edges_there_are(models, family, count):
    model = models(family)
    frame = lt.find_circuit(model, task_for(model), edges="all", steps=1).to_frame()
    assert list(frame) == ["sender", "receiver", "input", "score"]
    assert len(frame) == len(frame.drop_duplicates(["sender", "receiver", "input"])) == count
    assert frame["score"].abs().is_monotonic_decreasing
    assert ("L2KV1" in set(frame["receiver"])) == (family == "llama")
    is_serial = len(frame.query("sender == 'L1H0' and receiver == 'MLP1'")) == 1
    assert is_serial == (family != "gpt_neox")


def assert_scores_are_slopes(model, plain):
    task = task_for(model, [1])
    pair = PlainPair(plain, task)
    frame = lt.find_circuit(model, task, edges="all", steps=1).to_frame()
    scores = frame.set_index(["sender", "receiver", "input"])["score"]
    first, *_, last = plain.attention_layers
    got, want = [], []
    for sender in ("embed", f"L{first}H1", "MLP1"):
        for path, receiver, index in (("q", "H2", 2), ("k", "KV1", 1), ("v", "KV0", 0)):
            ends = []
            for share in (0.02, -0.02):
                with pair.moved("corrupted", sender, last, path, index, share):
                    ends.append(pair.metric("corrupted"))
            want.append((ends[0] - ends[1]) / 0.04)
            got.append(scores[sender, f"L{last}{receiver}", path])
    assert_close(got, want, 0.01)


@pytest.mark.parametrize("family", ["llama", "gemma3_text", "olmo3"])
def test_a_score_is_the_slope_of_moving_one_input(models, checkpoint, family):
    assert_scores_are_slopes(models(family), Plain(checkpoint(family)))


@pytest.mark.skipif("hooked" in BACKENDS, reason="hybrids need TransformerLens 4")
@pytest.mark.parametrize("family", ["granite", "cohere", "qwen3_5_text"])
def test_the_same_with_multipliers_parallel_blocks_and_gates(checkpoint, family):
    assert_scores_are_slopes(lt.load(checkpoint(family), device="cpu"), Plain(checkpoint(family)))


@pytest.mark.parametrize("family", ["llama", "gemma3_text", "gpt_neox"])
def test_with_many_steps_the_embeddings_edges_add_up_to_the_gap(models, family):
    """The completeness of integrated gradients, which also covers the MLPs and the logits."""
    model = models(family)
    circuit = lt.find_circuit(model, task_for(model, [0]), edges="all", steps=60)
    from_the_embedding = circuit.to_frame().query("sender == 'embed'")["score"].sum()
    assert from_the_embedding == pytest.approx(circuit.gap, rel=0.05)


def test_leaving_out_one_edge_is_a_plain_swap(llama, checkpoint):
    task = task_for(llama, [1])
    pair = PlainPair(Plain(checkpoint("llama")), task)
    edge = lt.Circuit(llama, [("MLP0", "L2KV1", "v")])
    with pair.moved("clean", "MLP0", 2, "v", 1, -1):
        want = pair.metric("clean")
        now = pair.plain.logits(pair.ids["clean"])[-1]
    clean, corrupted = (pair.plain.logits(ids)[-1] for ids in pair.ids.values())
    kl, whole = (
        kl_divergence(Categorical(logits=clean), Categorical(logits=x)) for x in (now, corrupted)
    )
    got = (~edge).curve(task, edges="all").to_frame().iloc[0]
    alone = edge.curve(task, edges=1).to_frame().iloc[0]
    assert abs(want - pair.metric("clean")) > 5e-3
    assert got["score"] == pytest.approx(want, abs=1e-4)
    assert 1 - got["kl_removed"] == pytest.approx(float(kl / whole), rel=0.02)
    assert alone["complement"] == pytest.approx((want - pair.metric("corrupted")) / pair.gap, 1e-3)


@pytest.mark.skipif("hooked" in BACKENDS, reason="TransformerLens 3.9 has no edges")
def test_scores_agree_with_transformer_lens(models):
    from transformer_lens.tools.analysis import attribution_patching as theirs

    model = models("gpt2")
    task = task_for(model, [0])
    clean, corrupted = (
        torch.tensor([model.tokenizer.encode(x[0])]) for x in (task.clean, task.corrupted)
    )
    a, b = model.tokenizer.convert_tokens_to_ids([task.answer[0], task.rival[0]])
    config = theirs.EdgeAttributionConfig(granularity="edge")
    found = theirs.attribution_patch(
        model, clean, corrupted, lambda x: x[0, -1, a] - x[0, -1, b], config
    )

    def name(node):
        plain = node.kind if node.kind in ("embed", "logits") else f"MLP{node.layer}"
        return plain if node.head is None else f"L{node.layer}H{node.head}"

    rows = [
        (name(sender), name(receiver), receiver.kind[0] * receiver.kind.endswith("_input"), score)
        for (sender, receiver), score in found.edge_scores.items()
    ]
    keys = ["sender", "receiver", "input"]
    want = pd.DataFrame(rows, columns=[*keys, "score"]).groupby(keys)["score"].sum()
    got = lt.find_circuit(model, task, edges="all", steps=1).to_frame().set_index(keys)["score"]
    assert set(got.index) == set(want.index)
    assert_close(got[want.index].tolist(), want.tolist())


def test_batches_and_blocks_change_nothing(llama):
    keys = ["sender", "receiver", "input"]
    task = task_for(llama, [0, 1, 2] * 3)

    def scores(pairs, **options):
        frame = lt.find_circuit(llama, pairs, edges="all", steps=2, **options).to_frame()
        return frame.set_index(keys)["score"].sort_index().tolist()

    alone = torch.tensor([scores(task[i]) for i in range(3)]).mean(0)
    assert_close(scores(task), alone)
    assert_close(scores(task, batch_size=2), alone)


def test_the_two_planted_routes_are_the_circuit(models):
    model = models("hand_set")
    task = lt.Task(["7#7 is:\n", "#1 so:\n"], ["7%7 is:\n", "%1 so:\n"], ["A"] * 2, ["B"] * 2)
    circuit = lt.find_circuit(model, task[0], edges=5)
    assert {tuple(row) for row in circuit.to_frame().to_numpy()[:, :3]} == {
        ("embed", "L0KV0", "v"),
        ("L0H1", "MLP1", ""),
        ("MLP1", "logits", ""),
        ("embed", "L2KV1", "v"),
        ("L2H2", "logits", ""),
    }
    assert sorted(circuit.heads) == [(0, 1), (2, 2)]
    assert circuit.faithfulness(task[1]) == pytest.approx(1, abs=0.02)
    drawn = circuit.plot(all_edges=True).layout.annotations
    assert {"L0H1", "MLP1"} <= {x.text.strip("<b/>") for x in drawn}
    assert "L2H2" in circuit.to_latex()


def test_a_users_hooks_stay_in_force(llama):
    def nudge(x, hook):
        x[:, -1] += torch.linspace(-1, 1, x.shape[-1])

    def halve(z, hook):
        z[0, 1:, 1] *= 0.5

    hooks = [("blocks.1.hook_resid_pre", nudge), ("blocks.0.attn.hook_z", halve)]
    with llama.hooks(hooks):
        task = task_for(llama, [0])
        ids = llama.tokenizer.convert_tokens_to_ids([*task.answer, *task.rival])
        logits = [
            llama(torch.tensor([llama.tokenizer.encode(x)]))[0, -1, ids].detach()
            for x in (*task.clean, *task.corrupted)
        ]
        circuit = lt.find_circuit(llama, task, edges="all", steps=40)
        assert circuit.faithfulness(task) == pytest.approx(1, abs=1e-3)
    gap = float((logits[0] - logits[1]) @ torch.tensor([1.0, -1.0]))
    assert circuit.gap == pytest.approx(gap, abs=1e-4)
    assert circuit.to_frame().query("sender == 'embed'")["score"].sum() == pytest.approx(
        gap, rel=0.05
    )


def test_a_hook_that_leaves_no_sum_of_writes_is_named(llama):
    task = task_for(llama, [0])
    with (
        llama.hooks([("blocks.1.hook_resid_pre", lambda x, hook: x.tanh())]),
        pytest.raises(ValueError, match="no longer a sum of writes"),
    ):
        lt.find_circuit(llama, task)


def test_a_model_whose_graph_is_wrong_is_refused_by_name(checkpoint, monkeypatch):
    model = lt.load(checkpoint("llama"), device="cpu")
    monkeypatch.setattr(check_graph, "_MLPS", ("shared_mlp",))
    with pytest.raises(ValueError, match=r"LlamaForCausalLM .* has no edges that we can vouch for"):
        lt.find_circuit(model, task_for(model))


@pytest.mark.filterwarnings("error")
def test_pairs_that_were_not_held_out_are_named(llama):
    task = task_for(llama)
    circuit = lt.find_circuit(llama, task[:2], edges=20, steps=1)
    assert circuit.faithfulness(task[2]) == circuit.curve(task[2]).to_frame()["faithfulness"][5]
    with pytest.warns(UserWarning, match="2 of 3 pairs are not held out"):
        circuit.faithfulness(task)


def test_trials_serve_as_a_task(llama):
    gaps = lt.patch_heads(llama, FIT, exact=False).trials["gap"]
    trials = [trial for trial, gap in zip(FIT, gaps, strict=True) if gap > 0]
    circuit = lt.find_circuit(llama, trials, edges="all", steps=1)
    assert circuit.gap == pytest.approx(gaps[gaps > 0].mean(), abs=1e-4)
    assert circuit.faithfulness(trials) == pytest.approx(1, abs=1e-3)


@pytest.mark.parametrize("options", [{"edges": -1}, {"edges": "most"}, {"steps": 0}])
def test_bad_options(llama, options):
    with pytest.raises(ValueError, match="whole number"):
        lt.find_circuit(llama, task_for(llama), **options)


def test_in_inference_mode_and_with_frozen_weights(checkpoint):
    model = lt.load(checkpoint("gemma3_text"), device="cpu")
    task = task_for(model, [0])

    def numbers():
        return [
            lt.find_circuit(model, task, edges=5, steps=2, refine=True)
            .to_frame()["score"]
            .tolist(),
            lt.patch(model, task, over="mlps", exact=False).per_pair,
            lt.inspect_head(model, "L2H0", task, verify=0).senders()["v"].tolist(),
        ]

    with torch.inference_mode():
        got = numbers()
    model.original_model.requires_grad_(False)
    for one, want in zip(got, numbers(), strict=True):
        assert_close(one, want)


@pytest.mark.filterwarnings("ignore")
def test_with_processed_weights_and_in_bfloat16(checkpoint):
    def every_score(model):
        frame = lt.find_circuit(model, task, edges="all", steps=1).to_frame()
        return frame.set_index(["sender", "receiver", "input"])["score"].sort_index().tolist()

    model = lt.load(checkpoint("gpt2"), device="cpu")
    task = task_for(model, [0])
    want = every_score(model)
    assert_close(
        every_score(lt.load(checkpoint("gpt2"), device="cpu", dtype="bfloat16")), want, 0.2
    )
    model.enable_compatibility_mode(disable_warnings=True)
    assert_close(every_score(model), want, 1e-3)


@pytest.mark.parametrize("family", ["llama", "gemma3_text", "gpt2"])
def test_a_gradient_reaches_a_mask_over_the_edges(models, family):
    model = models(family)
    view = checked_view(model)
    graph = check_graph.checked_graph(view)
    twins = [pair.twins(view) for pair in task_for(model, [0]).pairs(Tokenizer(view))]
    runs = replays_for_edges(view, Batching(), twins)
    corrupted = recorded(graph, runs.corrupted)

    def metric(mask):
        return run_circuit(graph, runs.clean, corrupted, mask).metric.sum()

    mask = (graph.edges / 2).requires_grad_()
    [gradient] = torch.autograd.grad(metric(mask), mask)
    for seed in range(3):
        step = 0.01 * graph.edges * torch.randn(mask.shape, generator=seeded(seed))
        change = metric(mask.detach() + step) - metric(mask.detach() - step)
        assert float((gradient * step).sum()) == pytest.approx(float(change) / 2, rel=0.02)


def test_the_steps_are_evenly_spaced_from_the_corrupted_embeddings(llama, checkpoint):
    task = task_for(llama, [0])
    plain = Plain(checkpoint("llama"))
    pair = PlainPair(plain, task)
    embed = plain.model.get_input_embeddings()
    clean, corrupted = (embed(torch.tensor([ids])).detach() for ids in pair.ids.values())
    slopes = []
    for share in (0, 1 / 3, 2 / 3):
        with torch.enable_grad():
            x = corrupted.lerp(clean, share).requires_grad_()
            answer, rival = plain.model(inputs_embeds=x).logits[0, -1, pair.tokens]
            [gradient] = torch.autograd.grad(answer - rival, x)
        slopes.append(float((gradient * (clean - corrupted)).sum()))
    edges = lt.find_circuit(llama, task, edges="all", steps=3).to_frame()
    assert edges.query("sender == 'embed'")["score"].sum() == pytest.approx(sum(slopes) / 3, 1e-3)
