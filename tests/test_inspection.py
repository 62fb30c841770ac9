"""Taking a head apart, sufficiency, and the newer detectors."""

import pytest
import tiny
import torch
from cases import FIT, HELD_OUT, MILL, assert_close, hooks_on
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


@pytest.mark.parametrize(("positions", "from_layer"), [("answer", 0), ("all", 1)])
def test_sufficiency_against_plain_hooks(llama, checkpoint, positions, from_layer):
    plain = Plain(checkpoint("llama"))
    ranking = {"x": ["L0H0", "L2H1", "L1H3", "L1H0"]}
    options = {
        "positions": positions,
        "from_layer": from_layer,
        "mode": "zero",
        "max_new_tokens": 1,
    }
    curve = lt.sufficiency_curve(llama, HELD_OUT, ranking, keep=[0, 2], **options)
    assert curve.to_frame()["keep"].tolist() == curve.test("x", "random")["keep"].tolist() * 2
    for row in curve.trials.query("method != 'none'").itertuples():
        trial = HELD_OUT[int(row.id)]
        ablated = [tuple(map(int, name[1:].split("H"))) for name in row.heads.split()]
        assert len(ablated) == 12 - 4 * from_layer - row.keep
        if row.method == "x":
            assert not set(ranking["x"][from_layer:][: row.keep]) & set(row.heads.split())
        start = len(plain.encode(trial)[0]) - 1 if positions == "answer" else 0
        with plain.ablated(ablated, "query", "zero", start=start):
            assert row.logprob == pytest.approx(plain.logprob(trial), abs=1e-3)
    assert {"answer": "at the answer", "all": "from layer 1 on, at every"}[positions] in repr(curve)


def test_headkvs_own_score(llama, checkpoint):
    plain = Plain(checkpoint("llama"))
    prompt, needle = plain.encode(FIT[0])
    reply, steps = plain.forced(FIT[0])
    patterns = torch.cat(plain.run(prompt + reply)[0].attentions)
    want = torch.zeros(3, 4)
    for step in steps:
        weights, positions = patterns[:, :, len(prompt) - 1 + step].topk(len(needle))
        want += (weights * torch.isin(positions, torch.tensor(needle))).sum(-1) / len(needle)
    got = lt.score_heads(llama, FIT[:1], methods="headkv_r2", teacher_force=True)
    assert_close(got["headkv_r2"].values, want)


def test_qrhead(llama, checkpoint):
    plain = Plain(checkpoint("llama"))
    question = "What is Noor's native language?"
    before = FIT[0].prompt.partition(question)[0]
    _, needle = plain.encode(FIT[0])

    def attention(text):
        ids, own = plain.encode(lt.Trial(before + text, text, "x"))
        return torch.cat(plain.run(ids)[0].attentions)[:, :, own][..., needle].sum(-1).mean(-1)

    got = lt.score_heads(llama, FIT[:1], methods="qrhead", teacher_force=True)["qrhead"]
    assert_close(got.values, attention(question) - attention("N/A"))
    with pytest.raises(ValueError, match="Trial 0 has no question after its needle"):
        lt.score_heads(
            llama,
            [lt.Trial(f"Who? {MILL}It is", "mill", "x")],
            methods="qrhead",
            teacher_force=True,
        )
