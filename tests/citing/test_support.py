"""Support against its definition, and probes against scikit-learn."""

import json

import pandas as pd
import pytest
import torch
from cases import MILL, ROAD, ROME, SAMPLES, assert_close
from oracle import Plain
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import locos_tl as lt
from locos_tl.citing.fitting import read_labelled

CONTEXTS = [f"{MILL}{ROME}", f"{ROAD}{ROME}", f"{ROME} {MILL}".strip(), ROME]
REPLIES = {"Noor was born in Rome.": True, "The code is marmalade.": False, "It is Rome.": True}
ROWS = [
    {"context": context, "question": "What now?", "reply": reply, "supported": supported}
    for context in CONTEXTS
    for reply, supported in REPLIES.items()
]


def features_by_loops(plain, context, reply):
    """And the share that needs no labels."""
    prompt = f"<user>Document 1:\n{context}\n\nWhat now?<|im_end|>\n<bot><think></think>"
    ids, keys = plain.encode(
        lt.Trial(prompt, [x.strip() for x in (MILL, ROAD, ROME) if x.strip() in context], "x")
    )
    said = plain.tokenizer.encode(reply, add_special_tokens=False)
    out, seen = plain.run(ids + said)
    steps = []
    leads = []
    for at, token in enumerate(said, len(ids) - 1):
        phi = []
        lookback = []
        for layer, head in [(layer, head) for layer in range(3) for head in range(4)]:
            module, part = plain.projection(layer, "v")
            pattern = out.attentions[layer][0, head, at]
            write = pattern[keys] @ part(seen[module][1])[keys, head // 2] @ plain.W_O(layer)[head]
            logits = plain.in_logits(write, seen, at, slice(None), layer)
            phi.append(logits[token] - logits.mean())
            on_reply = pattern[len(ids) - 1 : at + 1].mean()
            lookback.append(pattern[keys].mean() / (pattern[keys].mean() + on_reply))
        steps.append([*phi, *lookback, out.logits[0, at].log_softmax(-1)[token]])
        leads.append(out.logits[0, at].max() - out.logits[0, at].mean())
    words = reply.lower().strip(".").split()
    new = [word not in context.lower().replace(".", "").split() for word in words]
    means = torch.tensor(steps).mean(0)
    return [*means.tolist(), sum(new) / len(new)], means[:12].sum() / torch.tensor(leads).mean()


def cited(model, row, **options):
    documents = [{"id": 1, "text": row["context"]}]
    return lt.cite(model, row["question"], row["reply"], documents=documents, chat=True, **options)


@pytest.fixture(scope="module")
def bridge(checkpoint):
    return lt.load(checkpoint("llama"), device="cpu")


@pytest.fixture(scope="module")
def probe(bridge):
    return lt.fit_support(bridge, ROWS)


def test_support_is_a_regression_on_its_features_or_else_the_share(bridge, probe, checkpoint):
    plain = Plain(checkpoint("llama"))
    features, shares = zip(
        *(features_by_loops(plain, row["context"], row["reply"]) for row in ROWS), strict=True
    )
    regression = make_pipeline(StandardScaler(), LogisticRegression(C=0.003))
    regression.fit(features, [row["supported"] for row in ROWS])
    want = torch.tensor(regression.decision_function(features)).float()
    found = [cited(bridge, row, support=probe) for row in ROWS]
    assert_close(torch.cat([x.support for x in found]).logit(), want, 1e-3)
    assert not any(x.cited[0] for x, row in zip(found, ROWS, strict=True) if not row["supported"])
    assert found[0].support_method == "probe"

    for options in ({}, {"heads": ["L1H1"]}, {"gradient": True}):
        bare = cited(bridge, ROWS[0], **options)
        assert_close(bare.support[0], shares[0])
    assert bare.support_method == "share"
    assert "with no probe" in repr(bare)


def test_a_probe_is_saved_and_knows_its_model(bridge, probe, checkpoint, tmp_path):
    probe.save(tmp_path / "probe.safetensors")
    want = cited(bridge, ROWS[0], support=probe).to_json()
    assert cited(bridge, ROWS[0], support=tmp_path / "probe.safetensors").to_json() == want
    assert probe.to_frame().shape == (12, 4)
    assert probe.plot().data[0].z.shape == (4, 3)
    with pytest.raises(ValueError, match="probe is from another model"):
        cited(lt.load(checkpoint("llama", seed=1)), ROWS[0], support=probe)
    with pytest.raises(OSError, match="gone"):
        probe.load(tmp_path / "gone.safetensors")


def test_a_probe_of_version_1_opens(probe):
    stored = lt.SupportProbe.load(SAMPLES / "support_v1.safetensors")
    assert_close(stored.weights, probe.weights, 1e-2)
    assert stored.threshold == pytest.approx(probe.threshold, abs=1e-3)


def test_ragtruths_two_layouts_and_a_table_are_read_alike(tmp_path):
    source = {"question": "Where?", "passages": ROME}
    response = {"response": "In Rome. In May.", "labels": [{"start": 12, "end": 15}]}
    (tmp_path / "source_info.jsonl").write_text(
        json.dumps({"source_id": "4", "source_info": source})
    )
    (tmp_path / "response.jsonl").write_text(json.dumps({"source_id": "4", **response}))
    table = pd.DataFrame([{"Context": ROME, "Question": "Where?", **response}])
    table.to_csv(tmp_path / "table.csv", sep=";", index=False)
    regrouped = [{"source": source, "responses": [response]}]
    for data in (tmp_path, tmp_path / "response.jsonl", tmp_path / "table.csv", table, regrouped):
        [reply] = read_labelled(data)[1]
        assert reply[1:] == (ROME, "Where?", "In Rome. In May.", [(12, 15)])
    for column, cell in [("supported", "No"), ("Hallucinated", 1), ("label", "Unsupported")]:
        assert read_labelled([{"context": "a", "reply": "b", column: cell}])[1][0].verdict is False


@pytest.mark.parametrize(
    ("rows", "cause"),
    [
        ([row | {"supported": True} for row in ROWS], "one class: no statement is unsupported"),
        (ROWS[:3], "Only 1 context"),
        ([{"context": "a", "reply": "b", "label": 1}], "does not say whether"),
        ([{"context": "a", "reply": "b", "labels": [[0, 9]]}], "inside its reply of 1"),
        ([{"context": "a", "supported": True}], "No response or reply"),
        ([], "no replies"),
    ],
)
def test_bad_labels(bridge, rows, cause):
    with pytest.raises(ValueError, match=cause):
        lt.fit_support(bridge, rows)


@pytest.mark.download
def test_the_bundled_probe_marks_what_was_invented(smol):
    text = "The K2 blender has a two-year warranty. Its jug holds 1.5 litres and is made of glass."
    reply = "The K2 blender has a two-year warranty. You also get a free cookbook with every order."
    reply += " Let me know if you need anything else!"
    messages = [{"role": "user", "content": "How long is the warranty?"}]
    found = lt.cite(smol, messages, reply, documents=[{"id": "k2", "text": text}])
    assert found.support_method == "probe"
    assert found.cited == [["The K2 blender has a two-year warranty."], [], []]


def test_a_probe_refuses_a_fine_tune_that_leaves_the_output_projections_alone(checkpoint, probe):
    tuned = lt.load(checkpoint("llama"), device="cpu")
    tuned.blocks[1].attn.q.original_component.weight.data *= 1.1
    with pytest.raises(ValueError, match="probe is from another model"):
        cited(tuned, ROWS[0], support=probe)
