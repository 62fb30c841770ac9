"""Taking a head apart, sufficiency, and the newer detectors."""

import pytest
import tiny
from cases import FIT, HELD_OUT, assert_close, hooks_on
from conftest import BACKENDS
from oracle import Plain

import locos_tl as lt


@pytest.mark.parametrize("kind", BACKENDS)
def test_the_planted_inputs_are_found_each_on_its_own_path(tmp_path, kind):
    folder = tiny.save_planted(tmp_path)
    model = lt.load(folder, device="cpu")
    if kind == "hooked":
        model = tiny.hooked_transformer(folder, "llama")
    trials = [lt.Trial(f"!{'x' * count}#yzy?\n", "#yz", "A") for count in (2, 3, 4)]
    found = lt.inspect_head(model, "L2H1", trials)
    inputs = found.inputs().set_index(["layer", "head"])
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
    assert any("L1H2" in note.text for note in found.plot().layout.annotations)
    assert hooks_on(model) == {}


@pytest.mark.parametrize("family", ["llama", "gemma3_text", "granite", "qwen3_5_text"])
def test_an_edge_against_plain_hooks(checkpoint, family):
    model = lt.load(checkpoint(family), device="cpu")
    plain = Plain(checkpoint(family))
    first, *_, last = plain.attention_layers
    trial = lt.Trial(HELD_OUT[1].prompt, HELD_OUT[1].needle, "the")
    ids, needle = plain.encode(trial)
    [token] = plain.forced(trial)[0]
    _, clean = plain.run(ids)
    block = plain.layers[last]

    def write(out, seen):
        module, part = plain.projection(last, "v")
        z = out.attentions[-1][0, 2, -1, needle] @ part(seen[module][1])[needle, 1]
        vector = z * plain.gate(seen, last, -1)[2] @ plain.W_O(last)[2]
        return plain.in_logits(vector, clean, -1, slice(None), last)

    def lost(head, path, share):
        """With that share of the sender's output taken from one projection's input."""
        z = clean[plain.output(first)][0].clone()
        z.unflatten(-1, (4, -1))[:, :, head] *= 1 - share
        outputs = [plain.output(first)(x) for x in (z, clean[plain.output(first)][0])]
        if plain.post_norms:
            outputs = [plain.layers[first].post_attention_layernorm(x) for x in outputs]
        x = clean[block][0] + (outputs[0] - outputs[1]) * plain.write_scale
        projection = getattr(block.self_attn, f"{path}_proj")
        with projection.register_forward_pre_hook(lambda *_: block.input_layernorm(x)):
            patched = write(*plain.run(ids))
        change = write(*plain.run(ids)) - patched
        return float(change[token] - change.mean())

    found = lt.inspect_head(model, (last, 2), [trial], verify=8)
    verified = found.verified().set_index(["sender", "path"])
    size = verified["effect"].abs().max()
    for path in "qkv":
        row = verified.loc[f"L{first}H1", path]
        slope = (lost(1, path, 0.02) - lost(1, path, -0.02)) / 0.04
        assert row["effect"] == pytest.approx(lost(1, path, 1), abs=1e-3 * size)
        assert row["estimate"] == pytest.approx(slope, abs=0.02 * size)
    logits = write(*plain.run(ids))
    assert_close(found.writes()["logit"].tolist(), (logits - logits.mean()).topk(5).values)


def test_a_head_of_the_first_layer_has_no_inputs(llama):
    found = lt.inspect_head(llama, "L0H0", FIT[:2])
    assert (len(found.inputs()), len(found.verified()), len(found.writes())) == (0, 0, 10)
    assert "writes" in found.plot().layout.annotations[-1].text
