"""`cite` as a chatbot calls it: messages, documents, a plain model, Markdown, spans and JSON."""

import copy
import json
from pathlib import Path

import pandas as pd
import peft
import pytest
import torch
import transformers
from cases import MILL, ROAD, ROME, assert_close

import locos_tl as lt
from locos_tl.io.text import statement_spans

TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}<{{ m.role }}>{{ m.content | trim }}<|im_end|>\n"
    "{% endfor %}{% if add_generation_prompt %}<assistant>{% endif %}"
)
DOCUMENTS = [
    {"id": "mill", "title": "The mill", "text": f"\n {MILL}{ROAD}"},
    {"id": 7, "text": ROME},
]
MESSAGES = [
    {"role": "system", "content": " system"},
    {"role": "user", "content": "Hello."},
    {"role": "assistant", "content": f"{ROME} Hello."},
    {"role": "user", "content": "What now?"},
]
REPLY = "Noor is Italian. The gate was shut."


@pytest.fixture(scope="module")
def model(checkpoint):
    model = lt.load(checkpoint("llama"), device="cpu")
    model.tokenizer.chat_template = TEMPLATE
    return model


def plain_pair(folder):
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    tokenizer.chat_template = TEMPLATE
    return transformers.AutoModelForCausalLM.from_pretrained(folder), tokenizer


def by_hand(model, messages, sources):
    text = model.tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=True)
    spans = [(text.rindex(source), text.rindex(source) + len(source)) for source in sources]
    return lt.cite(model, text, REPLY, context=spans)


def test_documents_go_before_the_last_turn_unless_they_are_there(model):
    given = copy.deepcopy([MESSAGES, DOCUMENTS])
    found = lt.cite(model, MESSAGES, REPLY, documents=DOCUMENTS)
    assert given == [MESSAGES, DOCUMENTS]
    assert found.sources == [MILL.strip(), ROAD.strip(), ROME]
    assert [source.document for source in found.sources] == ["mill", "mill", 7]
    assert [found.prompt[x.start : x.end] for x in found.sources] == found.sources
    turn = f"Document 1: The mill\n{MILL}{ROAD.strip()}\n\nDocument 2:\n{ROME}\n\nWhat now?"
    whole = [*MESSAGES[:3], {"role": "user", "content": turn}]
    want = by_hand(model, whole, found.sources)
    assert_close(found.scores, want.scores)
    assert_close(found.support, want.support)
    answered = [*whole, {"role": "assistant", "content": REPLY}]
    assert_close(lt.cite(model, answered, documents=DOCUMENTS).scores, want.scores)


def test_without_documents_all_turns_but_the_assistants_are_sources(model):
    found = lt.cite(model, MESSAGES, REPLY)
    assert found.sources == ["system", "Hello.", "What now?"]
    text = f"<system>system<|im_end|>\n<user>Hello.<|im_end|>\n<assistant>{ROME} Hello.<|im_end|>\n"
    text += "<user>What now?<|im_end|>\n<assistant>"
    spans = [(8, 14), (31, 37), (text.index("What"), text.index("?") + 1)]
    assert_close(found.scores, lt.cite(model, text, REPLY, context=spans).scores)


@pytest.mark.parametrize("family", ["llama", "gpt2", "gemma3_text", "gpt_neox", "granite"])
def test_a_plain_model_gives_the_same_and_is_left_as_it_was(checkpoint, family):
    bridge = lt.load(checkpoint(family), device="cpu")
    bridge.tokenizer.chat_template = TEMPLATE
    plain, tokenizer = plain_pair(checkpoint(family))
    plain.train().requires_grad_(False)

    def state():
        modules = [
            (name, type(x), x.training, sorted(vars(x))) for name, x in plain.named_modules()
        ]
        weights = [(x.data_ptr(), x.requires_grad, x.tolist()) for x in plain.parameters()]
        return modules, weights, copy.deepcopy(vars(plain.config)), repr(tokenizer)

    def scores(model, **options):
        return lt.cite(model, MESSAGES, REPLY, documents=DOCUMENTS, **options).scores

    before = state()
    assert_close(scores(plain, tokenizer=tokenizer), scores(bridge))
    assert state() == before
    for weight in plain.parameters():  # which leaves no trace but in the numbers
        weight.data *= 1.5
    assert_close(
        scores(plain, tokenizer=tokenizer), scores(copy.deepcopy(plain), tokenizer=tokenizer)
    )
    assert not torch.allclose(scores(plain, tokenizer=tokenizer), scores(bridge), atol=1e-3)


def test_an_adapter_and_a_hook_on_a_plain_model_count(checkpoint):
    plain, tokenizer = plain_pair(checkpoint("llama"))

    def scores(model):
        return lt.cite(model, MESSAGES, REPLY, tokenizer=tokenizer).scores

    bare = scores(plain)
    with plain.model.layers[0].mlp.down_proj.register_forward_hook(lambda _, __, y: y * 0):
        hooked = scores(plain)
    without = copy.deepcopy(plain)
    without.model.layers[0].mlp.down_proj.weight.data.zero_()
    assert_close(hooked, scores(without))
    torch.manual_seed(0)
    config = peft.LoraConfig(target_modules=["o_proj"], init_lora_weights=False)
    adapted = peft.get_peft_model(plain, config)
    assert_close(scores(adapted), scores(copy.deepcopy(adapted).merge_and_unload()))
    with adapted.disable_adapter():
        assert_close(scores(adapted), bare)


def test_any_span_of_the_reply(model):
    found = lt.cite(model, MESSAGES, REPLY, documents=DOCUMENTS)
    second = found.span(17, len(REPLY))
    assert second.statements == ["The gate was shut."]
    assert_close(second.scores, found.scores[1:])
    assert_close(second.support, found.support[1:])
    assert_close(found.span(0, 4).scores + found.span(4, 16).scores, found.scores[:1])
    with pytest.raises(ValueError, match="no span of a reply of 35"):
        found.span(3, 99)


def test_json_points_into_each_documents_own_text(models):
    documents = [{"id": 3, "text": " It is so.  See #.", "title": "T"}, {"id": "b", "text": "No."}]
    found = lt.cite(models("hand_set"), "Read: It is so. See #. No.\n", "A", documents=documents)
    [statement] = json.loads(found.to_json())["statements"]
    [citation] = statement["citations"]
    assert statement["supported"]
    assert (citation["document"], citation["title"]) == (3, "T")
    assert documents[0]["text"][citation["start"] : citation["end"]] == "See #."
    assert found.cited == [["See #."]]
    assert found.to_frame()["document"].tolist() == [3]


def test_the_statements_of_a_reply_in_markdown():
    reply = (
        "## A heading that is long enough to be taken for a wrapped line\nDo it. **Never wet it.** "
        "Then `a.b. C` dry.\n\n1. Wipe it.\n   - Sharp!\n\n---\n| a. B | c |\n|---|---|\n\n"
        "```python\nx = 1. Y\n\nprint(x)\n```\n> Quoted."
    )
    assert [reply[start:end] for start, end in statement_spans(reply)] == [
        "A heading that is long enough to be taken for a wrapped line",
        "Do it.",
        "**Never wet it.**",
        "Then `a.b. C` dry.",
        "Wipe it.",
        "Sharp!",
        "| a. B | c |",
        "x = 1. Y\n\nprint(x)",
        "Quoted.",
    ]


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"documents": [*DOCUMENTS, {"id": "7", "text": "x"}]}, "2 documents have the id '7'"),
        (
            {"documents": [{"id": 1, "text": "No."}], "prompt": "No. So. No."},
            "document 1 is in the messages 2 times",
        ),
        ({"documents": [{"id": 1}]}, "text of document 1"),
        ({"documents": ["x"]}, "Document 1 must be a dict"),
        ({"documents": []}, "must be a list"),
        ({"documents": [{"id": 1, "text": "x<|im_end|>"}]}, "control token"),
        ({"documents": DOCUMENTS, "context": "Hello"}, "either context or documents"),
        ({"prompt": MESSAGES[:1]}, "no turn with the role 'user'"),
        ({"prompt": MESSAGES[:3]}, "differs from the reply"),
        ({"prompt": ["Hello."]}, "Message 1 must be a dict"),
        ({"prompt": [{"role": "user", "content": [{"type": "image"}]}]}, "content of message 1"),
        ({"context": "Hello.\n\nassistant"}, "not in one message"),
    ],
)
def test_bad_input(model, options, cause):
    with pytest.raises(ValueError, match=cause):
        lt.cite(model, **{"prompt": MESSAGES, "reply": REPLY} | options)


def test_what_cannot_be_read_is_refused(llama, checkpoint):
    with pytest.raises(ValueError, match="leaves out this user message"):
        lt.cite(llama, MESSAGES, REPLY)  # its template shows the first message alone
    plain, tokenizer = plain_pair(checkpoint("llama"))
    with pytest.raises(ValueError, match="needs its tokenizer"):
        lt.cite(plain, MESSAGES, REPLY)
    with lt.compress(plain, keep=0.5), pytest.raises(ValueError, match="outside the compress"):
        lt.cite(plain, MESSAGES, REPLY, tokenizer=tokenizer)


def test_the_command_reads_conversations(command):
    Path("model/chat_template.jinja").write_text(TEMPLATE)
    row = {"messages": MESSAGES, "documents": DOCUMENTS, "reply": REPLY}
    Path("talk.jsonl").write_text(json.dumps(row))
    pd.DataFrame([row]).to_csv("talk.csv", index=False)
    want = lt.cite(lt.load("model"), MESSAGES, REPLY, documents=DOCUMENTS).to_json()
    for kind in ("jsonl", "csv", "csv"):
        assert command(f"cite talk.{kind} --model model --out {kind}")[0] == 0
        assert Path(kind, "citations.jsonl").read_text() == want + "\n"
