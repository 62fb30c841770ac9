"""Only evidence is cited: not the user's question, nor the model's own words, nor a bystander."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from cases import MILL, ROME
from test_conversations import TEMPLATE

import locos_tl as lt
from locos_tl.citing import citations
from locos_tl.citing.fitting import read_labelled
from locos_tl.citing.sources import sourced

ASKED = [{"role": "user", "content": "I ordered it. Does it have USB-C?"}]


@pytest.mark.parametrize("text", ["USB-C", "red", "it", "it have USB-C"])
def test_a_short_document_is_not_found_among_the_users_words(text):
    asked, _ = sourced(ASKED, "Yes.", documents=[{"id": np.int64(4), "text": text}])
    assert asked.text == f"user: Document 1:\n{text}\n\n{ASKED[0]['content']}"
    assert json.dumps(asked.documents[0].id) == "4"


@pytest.mark.parametrize("form", ["Ports: {}\nWhich?", "<doc>{}</doc> Which?", "- {}\n- x\nWhich?"])
def test_a_short_document_that_was_pasted_is_found(form):
    asked, _ = sourced(form.format("USB-C"), "Yes.", documents=[{"id": 1, "text": "USB-C"}])
    assert asked.text == form.format("USB-C")


def test_the_models_own_turns_are_no_sources_under_any_name():
    asked, _ = sourced([*ASKED, {"role": "model", "content": ROME}, *ASKED], "Yes.")
    assert ROME not in [asked.text[slice(*span)] for span in asked.sources]
    with pytest.raises(ValueError, match="role 'narrator'"):
        sourced([{"role": "narrator", "content": ROME}, *ASKED], "Yes.")


def test_a_question_supports_nothing(models):
    stated, asked = (lt.cite(models("hand_set"), f"So. It is #{x}\n", "A") for x in ".?")
    assert (stated.cited, asked.cited) == ([["It is #."]], [[]])


def test_a_source_that_wins_no_token_is_not_cited():
    by_step = torch.tensor([[5.0, 2, 0, 0], [4, 2, 0, 1], [0, 2, 3, 0], [0, 1, 0, 2]])
    assert citations.best_sources(by_step.sum(0), by_step) == [0, 2]


def test_a_verdict_counts_beside_an_empty_list_of_labels():
    row = {"context": "a", "reply": "b", "labels": []}
    assert read_labelled([row | {"supported": False}])[1][0].verdict is False
    spans = [[np.int64(0), np.int64(1)]]
    assert read_labelled([row | {"labels": spans, "supported": False}])[1][0].verdict == [(0, 1)]
    with pytest.raises(ValueError, match="contradict"):
        read_labelled([row | {"labels": spans, "supported": True}])


def test_a_probe_that_is_worse_than_guessing_is_refused(checkpoint):
    rows = [
        {"context": f"{ROME} {number}", "reply": reply, "supported": (reply == "Rome.") == number}
        for number in (0, 1)
        for reply in ("Rome.", "No.")
    ]
    with pytest.raises(ValueError, match="worse than guessing"):
        lt.fit_support(lt.load(checkpoint("llama"), device="cpu"), rows)


def test_the_command_reads_a_chatbots_own_names(command):
    Path("model/chat_template.jinja").write_text(TEMPLATE)
    system = {"role": "system", "content": "Be brief."}
    documents = [{"id": 1, "text": MILL}, {"id": 2, "text": ROME}]
    want = lt.cite(lt.load("model"), [system, *ASKED], "Rome.", documents=documents).to_json()
    row = {"id": "r7", "system": "Be brief.", "messages": ASKED, "output": "Rome."}
    rows = [row | {"contexts": [MILL, ROME]}, row | {"docs": documents}]
    Path("talk.json").write_text(json.dumps(rows))
    assert command("cite talk.json --model model --out out")[0] == 0
    for line in Path("out/citations.jsonl").read_text().splitlines():
        assert json.loads(line) == json.loads(want) | {"id": "r7"}
    assert set(pd.read_csv("out/citations.csv")["id"]) == {"r7"}
    Path("none.json").write_text(json.dumps([row | {"documents": []}]))
    assert "nothing could support the reply" in command("cite none.json --model model")[2]
