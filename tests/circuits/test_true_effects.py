"""Estimates, whole effects and half precision, against `run_with_hooks` and float32."""

import numpy as np
import pandas as pd
import pytest
import torch
from cases import FIT, MILL, ROME, assert_close, task_for

import locos_tl as lt
from locos_tl.circuits import patching

EMBEDDING = "blocks.0.hook_resid_pre"


def run(model, task, text, hooks=(), names=()):
    """The metric of a task's only pair on a text, and the activations at those names."""
    seen = {}
    keepers = [(x, lambda y, hook, x=x: seen.setdefault(x, y.clone())) for x in names]
    tokens = torch.tensor([model.tokenizer.encode(text)])
    logits = model.run_with_hooks(tokens, fwd_hooks=[*hooks, *keepers])[0, -1]
    answer, rival = model.tokenizer.convert_tokens_to_ids([*task.answer, *task.rival])
    return logits[answer] - logits[rival], seen


@pytest.mark.parametrize("batch_size", [None, 2])
@pytest.mark.parametrize(("over", "hook"), [("mlps", "hook_mlp_out"), ("heads", "attn.hook_z")])
def test_an_estimate_is_an_integrated_gradient(llama, over, hook, batch_size, monkeypatch):
    task = task_for(llama, [0])
    names = [EMBEDDING, *(f"blocks.{layer}.{hook}" for layer in range(3))]
    clean, corrupted = (run(llama, task, x, (), names)[1] for x in [*task.clean, *task.corrupted])
    want = 0
    for point in (0.1, 0.3, 0.5, 0.7, 0.9):
        between = corrupted[EMBEDDING].lerp(clean[EMBEDDING], point).detach()
        starts = [(EMBEDDING, lambda x, hook, between=between: between)]
        metric, seen = run(llama, task, task.corrupted[0], starts, names[1:])
        gradients = torch.autograd.grad(metric, list(seen.values()))
        changes = [clean[name] - corrupted[name] for name in names[1:]]
        want += (
            torch.stack([(x * y)[0, -2:].sum(-1) for x, y in zip(gradients, changes, strict=True)])
            / 5
        )
    want = want.detach().reshape(3, 2, -1).mT.flatten()

    how = {"over": over, "by_position": True, "positions": [-2, -1], "batch_size": batch_size}
    monkeypatch.setattr(patching, "_MEASURED", 2)
    largest = want.abs().topk(2).indices
    want[largest] = lt.patch(llama, task, **how).per_pair[0, largest]
    assert_close(lt.patch(llama, task, exact=False, **how).per_pair[0], want)


@pytest.mark.download
def test_the_estimate_follows_exact_patching_on_ioi():
    model = lt.load("openai-community/gpt2", device="cpu")
    task = lt.make_task(model, "ioi", n=2)
    for over in ("heads", "mlps", "resid"):
        how = {"over": over, "by_position": over != "heads"}
        exact, estimate = (lt.patch(model, task, exact=x, **how).to_frame() for x in (True, False))
        assert exact["effect"].corr(estimate["effect"]) > 0.95


def test_a_head_that_acts_only_through_an_mlp_has_its_whole_effect(models):
    model = models("hand_set")

    def metric(logits, answer, rival):
        return logits[0, -1].softmax(-1)[answer]

    task = lt.Task(["So # is:\n"], ["So % is:\n"], ["A"], ["B"], metric=metric)
    clean, corrupted = (
        torch.tensor([model.tokenizer.encode(x)]) for x in task.clean + task.corrupted
    )
    values = model.run_with_cache(corrupted)[1]["blocks.0.attn.hook_v"]
    swapped = model.run_with_hooks(
        clean, fwd_hooks=[("blocks.0.attn.hook_v", lambda *_, **__: values)]
    )
    answer = model.tokenizer.convert_tokens_to_ids("A")
    want = (metric(model(clean), answer, None) - metric(swapped, answer, None)).item()
    totals = lt.inspect_head(model, "L0H1", task).totals().set_index("path")["total"]
    assert totals["v"] == pytest.approx(want, rel=1e-3)
    assert want > 1e-4


def test_filler_is_named(models):
    trial = lt.Trial("So the # of it is:\n", "the # of", "A")
    assert "overwritten with filler" in repr(lt.inspect_head(models("hand_set"), "L2H2", [trial]))


def on_a_task(model, task):
    circuit = lt.find_circuit(model, task, edges=20, steps=2)
    heads = {"x": ["L1H1", "L1H0"]}
    return [
        lt.patch(model, task, over="heads").per_pair,
        lt.patch(model, task, over="mlps", exact=False).per_pair,
        lt.inspect_head(model, "L1H0", task).totals()["total"].tolist(),
        circuit.curve(task, edges=20).trials["score"].tolist(),
        lt.ablation_curve(model, task, heads, k=[2], controls=[]).trials["score"].tolist(),
        lt.direct_path_check(model, FIT[:1]).scores["total"].values,
        lt.patch_paths(model, FIT[:1], "L1H0").to_frame()["effect"].tolist(),
    ]


@pytest.mark.filterwarnings("ignore:.*not held out")
@pytest.mark.parametrize("family", ["llama", "gpt2", "gemma3_text", "qwen3_5_text"])
def test_effects_in_half_precision_are_those_of_float32(checkpoint, family, tmp_path):
    half = lt.load(checkpoint(family), device="cpu", dtype="bfloat16")
    full = lt.load(checkpoint(family), device="cpu")
    for weight in full.parameters():
        weight.data = weight.data.bfloat16().float()
    task = task_for(full, [0])
    places = [(weight.data_ptr(), weight.dtype) for weight in half.parameters()]
    for got, want in zip(on_a_task(half, task), on_a_task(full, task), strict=True):
        assert_close(got, want, 5e-3 if family == "gemma3_text" else 5e-4)  # its scale is rounded
    assert [(weight.data_ptr(), weight.dtype) for weight in half.parameters()] == places
    assert lt.patch(half, task, over="mlps").meta["dtype"] == "bfloat16"


def test_every_patching_refuses_a_gap_that_is_not_positive(models):
    trial, other = (lt.Trial(f"So the {x} of it is:\n", f"the {x} of", y) for x, y in ("%A", "#B"))
    for experiment in (lt.patch_heads, lt.patch_residual):
        with pytest.raises(ValueError, match="must be positive"):
            experiment(models("hand_set"), [trial], corruption=[other])


def test_only_heads_with_a_path_to_the_logits_count(llama):
    for edges in range(3, 40, 4):
        circuit = lt.find_circuit(llama, task_for(llama, [0]), edges=edges, steps=1)
        frame = circuit.to_frame()

        def reaches(name, frame=frame):
            receivers = set(frame.loc[frame["sender"] == name, "receiver"])
            for group in [x for x in receivers if "KV" in x]:
                layer, number = group.split("KV")
                receivers |= {f"{layer}H{2 * int(number) + i}" for i in (0, 1)}
            return name == "logits" or any(map(reaches, receivers))

        want = {name for name in frame["sender"] if "H" in name and reaches(name)}
        assert set(map(str, circuit.heads)) == want


def test_a_position_is_labelled_with_the_prompts_token(models):
    task = lt.Task(["So # is:\n"], ["So % is:\n"], ["AAB"])
    found = lt.patch(models("hand_set"), task, over="resid", by_position=True, positions=[-1])
    assert list(found.plot().data[0].x) == ["-1 \n"]


@pytest.mark.parametrize("kind", [np.array, pd.Series, torch.tensor])
def test_positions_may_be_arrays(llama, kind):
    task = task_for(llama, [0])
    how = {"over": "mlps", "by_position": True}
    got, want = (lt.patch(llama, task, positions=x([-3, -1]), **how) for x in (kind, list))
    pd.testing.assert_frame_equal(got.to_frame(), want.to_frame())
    three = task_for(llama, positions={"at": kind([-1, -2, -3])})
    assert three[kind([2, 0])].clean == [three.clean[2], three.clean[0]]
    assert three[kind([False, True, False])].items[0].positions == {"at": -2}


def test_what_a_task_refuses(llama):
    for metric, cause in [
        (lambda logits: None, "the metric gave None"),
        (lambda logits, answer, rival: logits[0, -1, rival].sum(), "the task has none"),
    ]:
        with pytest.raises(ValueError, match=cause):
            lt.patch(llama, lt.Task(["a # b"], ["a % b"], ["."], metric=metric), over="mlps")
    with pytest.raises(ValueError, match="clean is a set"):
        lt.Task({"a", "b"}, ["c", "d"], ["e", "f"])
    for control in ("no_needle", "wrong_question"):
        with pytest.raises(ValueError, match=f"no control {control}"):
            lt.ablation_curve(llama, task_for(llama), {"x": ["L1H1"]}, k=[1], controls=[control])


def test_no_prompt_is_on_both_sides_of_a_split():
    first, second = lt.Task(list("abxy"), list("bcyz"), ["."] * 4).split()
    assert (first.clean, second.clean) == (["a", "b"], ["x", "y"])


def test_a_task_of_trials_runs_the_text_that_it_shows(models):
    model = models("hand_set")
    task = lt.make_task(model, [lt.Trial("So the # of it is:\n", "the # of", "A")])
    task.items[0] = task.items[0]._replace(corrupted="So the % of it is:\n")
    want = lt.patch(model, lt.Task(task.clean, task.corrupted, task.answer), over="mlps")
    assert_close(lt.patch(model, task, over="mlps").gaps, want.gaps)


def test_a_result_names_the_hooks_that_were_in_force(llama, tmp_path):
    def halve(x, hook):
        return x / 2

    with llama.hooks([("blocks.1.hook_mlp_out", halve)]), lt.scale(llama, "L0H1", 2):
        scores = lt.score_heads(llama, FIT[:1], methods="locos", teacher_force=True)["locos"]
        curve = lt.ablation_curve(llama, FIT[1:], scores, k=[1], mode="zero", max_new_tokens=1)
        cited = lt.cite(llama, MILL + ROME, " Rome.")
    scores.save(tmp_path / "scores.json")
    for text in (repr(lt.HeadScores.load(tmp_path / "scores.json")), repr(curve), cited.to_json()):
        assert "halve at blocks.1.hook_mlp_out" in text
        assert "L0H1 at blocks.0.attn.hook_z" in text
        assert "untouched" not in text
