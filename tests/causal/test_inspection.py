"""Taking a head apart."""

import pandas as pd
import pytest
import tiny
from cases import FIT, HELD_OUT, assert_close, hooks_on, task_for
from conftest import BACKENDS
from oracle import Plain, PlainPair

import locos_tl as lt


@pytest.mark.parametrize("kind", BACKENDS)
def test_the_planted_inputs_are_found_each_on_its_own_path(tmp_path, kind):
    folder = tiny.save_planted(tmp_path)
    model = lt.load(folder, device="cpu")
    if kind == "hooked":
        model = tiny.hooked_transformer(folder, "llama")
    clean = [f"!{'x' * count}#yzy?\n" for count in (2, 3, 4)]
    corrupted = [prompt.translate(str.maketrans("!#?", "xxx")) for prompt in clean]
    found = lt.inspect_head(model, "L2H1", lt.Task(clean, corrupted, ["A"] * 3, ["B"] * 3))
    inputs = found.to_frame().set_index(["layer", "head"])
    assert len(inputs) == 8
    assert {path: inputs.index[inputs[path].abs() > 1e-3].tolist() for path in "qkv"} == {
        "q": [(0, 0)],
        "k": [(1, 2)],
        "v": [(0, 3)],
    }
    verified = found.verified().query("effect.abs() > 0.01")
    assert dict(zip(verified["path"], verified["sender"], strict=True)) == {
        "q": "L0H0",
        "k": "L1H2",
        "v": "L0H3",
    }
    assert found.writes()["token"][0] == "A"
    why = found.why().set_index("sender")[:-2]
    assert why.abs().idxmax().to_dict() == {"q": "L0H0", "k": "L1H2"}
    assert {"L1H2 k", "L0H3", "'A'", "logits"} <= {y for bars in found.plot().data for y in bars.y}
    assert hooks_on(model) == {}


@pytest.mark.parametrize("family", ["llama", "gemma3_text", "granite", "qwen3_5_text"])
def test_an_edge_against_plain_hooks(checkpoint, family):
    model = lt.load(checkpoint(family), device="cpu")
    plain = Plain(checkpoint(family))
    first, *_, last = plain.attention_layers
    task = task_for(model, [1])
    pair = PlainPair(plain, task)

    projection = plain.output(last)
    clean_z = pair.seen["clean"][projection][0]

    def metric():
        """With the layer's other heads as they were, though they share its keys and values."""

        def hold_the_others(module, inputs):
            z = clean_z.clone().unflatten(-1, (4, -1))
            z[..., 2, :] = inputs[0].unflatten(-1, (4, -1))[..., 2, :]
            return z.flatten(-2)

        with projection.register_forward_pre_hook(hold_the_others):
            a, b = plain.logits(pair.ids["clean"])[-1, pair.tokens]
        return float(a - b)

    found = lt.inspect_head(model, (last, 2), task, verify=20)
    verified = found.verified().set_index(["sender", "path"])
    got, want = [], []
    for sender in ("embed", f"L{first}H1", "MLP0"):
        for path, index in (("q", 2), ("k", 1), ("v", 1)):
            with pair.moved("clean", sender, last, path, index, -1):
                swapped = metric()
            want.append(metric() - swapped)
            got.append(verified["effect"].get((sender, path), 0.0))
    assert_close(got, want, 1e-3)
    totals = found.totals().set_index("path")
    assert totals["left_over"].abs().max() < 0.05 * totals["total"].abs().max()
    sums = found.senders().set_index("sender").sum()
    assert_close((sums + totals["left_over"]).tolist(), totals["total"].tolist())


def test_what_a_head_writes_from_a_trials_needle(llama, checkpoint):
    plain = Plain(checkpoint("llama"))
    trial = lt.Trial(HELD_OUT[1].prompt, HELD_OUT[1].needle, "the")
    ids, needle = plain.encode(trial)
    out, seen = plain.run(ids)
    module, part = plain.projection(2, "v")
    z = out.attentions[2][0, 2, -1, needle] @ part(seen[module][1])[needle, 1]
    logits = plain.in_logits(z @ plain.W_O(2)[2], seen, -1, slice(None), 2)
    found = lt.inspect_head(llama, "L2H2", [trial])
    assert_close(found.writes()["logit"].tolist(), (logits - logits.mean()).topk(5).values)


def test_a_head_of_the_first_layer_reads_the_embedding_alone(llama):
    found = lt.inspect_head(llama, "L0H0", FIT[:2])
    assert (len(found.to_frame()), len(found.writes())) == (0, 10)
    assert found.senders()["sender"].tolist() == ["embed"]
    assert "Whom it feeds" in found.plot().layout.annotations[-1].text


def test_an_mlp_has_one_input(llama, checkpoint):
    task = task_for(llama, [0])
    pair = PlainPair(Plain(checkpoint("llama")), task)
    block = pair.plain.layers[1]
    change = pair.write("L0H1", "clean") - pair.write("L0H1", "corrupted")
    with block.post_attention_layernorm.register_forward_pre_hook(lambda _, x: x[0] - change):
        swapped = pair.metric("clean")
    found = lt.inspect_head(llama, "mlp1", task, verify=20)
    effect = found.verified().set_index("sender")["effect"]["L0H1"]
    assert effect == pytest.approx(pair.metric("clean") - swapped, abs=1e-4)

    edges = lt.find_circuit(llama, task, edges="all").to_frame().query("sender == 'MLP1'")
    pd.testing.assert_frame_equal(
        found.receivers(), edges.iloc[:, 1:].reset_index(drop=True), check_dtype=False
    )
    logits = pair.plain.in_logits(
        pair.write("MLP1", "clean")[-1], pair.seen["clean"], -1, slice(None)
    )
    assert_close(found.writes()["logit"].tolist(), (logits - logits.mean()).topk(5).values)
    assert len(found.plot().data) == 3
    with pytest.raises(ValueError, match="MLP1 has no attention"):
        found.why()


def test_a_table_is_of_the_model_as_it_was_inspected(checkpoint):
    model = lt.load(checkpoint("llama"), device="cpu")
    task = task_for(model, [0])
    halving = [("blocks.0.hook_mlp_out", lambda x, hook: x / 2)]

    def tables(found):
        return [*found.why()["q"], *found.senders()["v"], *found.receivers()["score"]]

    plain = tables(lt.inspect_head(model, "L1H0", task))
    before, stale = (lt.inspect_head(model, "L1H0", task) for _ in range(2))
    with model.hooks(halving):
        assert_close(tables(before), plain)
        inside, hooked = (
            lt.inspect_head(model, "L1H0", task),
            tables(lt.inspect_head(model, "L1H0", task)),
        )
    assert tables(inside) == hooked != pytest.approx(plain, abs=1e-3)
    model.original_model.lm_head.weight.data[0] += 1
    with pytest.raises(ValueError, match="has changed since"):
        stale.why()
