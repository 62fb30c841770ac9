"""The explorer from Python, and the requests that its page makes."""

import gc
import math
import re
import subprocess
import sys
import weakref

import pytest
import torch
from cases import FIT, assert_close, hooks_on, task_for
from oracle import Plain, PlainPair

import locos_tl as lt
from locos_tl.errors import ModelError
from locos_tl.explorer import session


def request(explorer, **changes):
    """Ask as the page does. Gives the errors of the reply."""
    replies = []
    explorer.widget.send = replies.append
    explorer.widget._msg_callbacks(explorer.widget, {"id": 1, "changes": changes}, [])  # noqa: SLF001
    return {name: error for name, error in replies[0]["errors"].items() if error}


def settled(explorer):
    """The widget, once it has nothing left to do."""
    while explorer.widget.status["doing"]:
        assert request(explorer) == {}
    return explorer.widget


def test_on_trials_its_numbers_are_those_of_the_plain_model(llama, checkpoint):
    plain = Plain(checkpoint("llama"))
    explorer = lt.explore(llama, FIT)
    explorer.index = 1
    explorer.close()  # the numbers need no page
    explorer.head = "2.1"
    explorer.ablated = ["L1H0", "L2H3"]
    with plain.ablated(explorer.ablated, "query", "mean", [trial.prompt for trial in FIT]):
        assert math.log(explorer.probability) == pytest.approx(plain.logprob(FIT[1]), abs=1e-3)
        assert explorer.reply == plain.greedy(FIT[1].prompt, 16)
    assert math.log(explorer.probability) != pytest.approx(plain.logprob(FIT[1]), abs=1e-2)
    assert (explorer.head, explorer.trial, hooks_on(llama)) == ((2, 1), FIT[1], {})


def test_on_a_pair_the_gap_that_is_left_is_that_of_the_plain_model(llama, checkpoint):
    task = task_for(llama)
    pair = PlainPair(Plain(checkpoint("llama")), task)
    explorer = lt.explore(llama, task)
    explorer.ablated = ["L1H0", "MLP0"]
    with lt.ablate(llama, explorer.ablated, mode="resample", source=task.corrupted[0]):
        logits = llama(torch.tensor([pair.ids["clean"]]))[0, -1].detach()
    answer, rival = pair.tokens
    outcome = settled(explorer).outcome
    want = [pair.metric("clean"), pair.metric("corrupted"), float(logits[answer] - logits[rival])]
    assert_close([outcome["gap"][name] for name in ("clean", "corrupted", "score")], want)
    assert outcome["probability"] == pytest.approx(float(logits.softmax(-1)[answer]), rel=1e-3)


def test_a_heads_links_are_its_edges_and_any_token_can_be_chosen(llama):
    task = task_for(llama)
    explorer = lt.explore(llama, task)
    explorer.head = "L1H3"
    assert request(explorer, token=7) == {}
    detail = settled(explorer).detail
    edges = lt.find_circuit(llama, task[0], edges="all").to_frame()
    reads = edges.query("receiver == 'L1KV1' and input == 'v'")[:3]
    assert [link.opens for link in detail["reads"][:3]] == reads["sender"].tolist()
    assert_close([link.score for link in detail["reads"][:3]], reads["score"].tolist())
    feeds = edges.query("sender == 'L1H3'")[:3]
    assert_close([link.score for link in detail["feeds"][:3]], feeds["score"].tolist())
    for run, prompt in enumerate((task.clean[0], task.corrupted[0])):
        _, cache = llama.run_with_cache(torch.tensor([llama.tokenizer.encode(prompt)]))
        assert_close(detail["look"]["attention"][run], cache["pattern", 1][0, 3, 7])


@pytest.mark.download
def test_a_head_opens_at_the_token_where_it_acts():
    model = lt.load("openai-community/gpt2", device="cpu")
    story = "When Mary and John went to the store, {} gave a drink to"
    task = lt.Task([story.format("John")], [story.format("Mary")], [" Mary"], [" John"])
    explorer = lt.explore(model, task)
    explorer.head = "5.5"
    widget = settled(explorer)
    tokens, detail = widget.scene["tokens"][0], widget.detail
    looked_at = torch.tensor(detail["look"]["attention"][0]).argmax()
    assert (tokens[detail["token"] - 1 :][:2], tokens[looked_at]) == ([",", " John"], " went")
    assert "L8H6 (values)" in [link.label for link in detail["feeds"]]


def test_opening_and_choosing_run_little(llama):
    passes = []
    with llama.hooks([("blocks.0.hook_resid_pre", lambda x, hook: passes.append(len(x)))]):
        lt.explore(llama, FIT)  # which checks the model, once
        passes.clear()
        explorer = lt.explore(llama, FIT)
        assert 0 < sum(passes) <= 5
        passes.clear()
        explorer.head, explorer.ablated, explorer.index = "L1H2", ["L0H0"], 2
    assert passes == []


def test_running_a_pair_with_no_edit_changes_nothing(llama):
    explorer = lt.explore(llama, task_for(llama))
    before = explorer.probability
    assert request(explorer, pair=explorer.widget.scene["fields"]["pair"]) == {}
    assert (explorer.probability, explorer.widget.scene["index"]) == (before, 0)


def test_the_maps_follow_a_typed_pair(llama):
    task = task_for(llama)
    explorer = lt.explore(llama, task[0])
    before = settled(explorer).maps
    fields = {name: getattr(task, name)[2] for name in ("clean", "corrupted", "answer", "rival")}
    assert request(explorer, pair=fields) == {}
    after, want = settled(explorer).maps, settled(lt.explore(llama, task[2])).maps
    assert before["heads"] != after["heads"] == want["heads"]
    assert before["roles"] != after["roles"] == want["roles"]
    assert explorer.circuit.gap == pytest.approx(lt.find_circuit(llama, task[2]).gap)


def test_a_typed_pair_that_cannot_work_is_explained(llama):
    explorer = lt.explore(llama, task_for(llama))
    fields = explorer.widget.scene["fields"]["pair"]
    error = request(explorer, pair=fields | {"corrupted": fields["corrupted"] + "?"})["pair"]
    clean, corrupted = error["tokens"]
    assert f"as {len(clean)} tokens, and the corrupted one as {len(corrupted)}" in error["text"]
    for change, words in [
        ({"corrupted": fields["clean"]}, "are the same"),
        ({"clean": " "}, "Type both prompts"),
        ({"answer": ""}, "Type the answer"),
        ({"answer": fields["rival"], "rival": fields["answer"]}, "right way round"),
    ]:
        assert words in request(explorer, pair=fields | change)["pair"]["text"]
    assert explorer.widget.scene["index"] == 0


def test_a_changed_trial_keeps_the_needle_where_it_is_still_there(llama):
    explorer = lt.explore(llama, FIT[2:])
    request(explorer, trial={"prompt": FIT[2].prompt, "answer": "16"})
    assert (explorer.trial.spans, explorer.trial.answer) == (FIT[2].spans, "16")
    request(explorer, trial={"prompt": "So. " + FIT[2].prompt, "answer": "16"})
    assert explorer.trial.spans == tuple((a + 4, b + 4) for a, b in FIT[2].spans)
    error = request(explorer, trial={"prompt": "No keys", "answer": "16"})["trial"]
    assert "The needle has changed" in error["text"]


def test_an_unexpected_error_has_words_and_leaves_no_old_number(llama, monkeypatch):
    def fail(*_):
        raise MemoryError

    explorer = lt.explore(llama, FIT[:1])
    monkeypatch.setattr(session, "answer_probability", fail)
    request(explorer, out=["L0H0"])
    outcome = settled(explorer).outcome
    assert "probability" not in outcome
    assert "Running the model failed with MemoryError" in outcome["error"]
    with pytest.raises(ModelError, match="MemoryError"):
        explorer.probability  # noqa: B018


def test_what_is_refused_changes_nothing(llama):
    explorer = lt.explore(llama, FIT[:1])
    for name, value in [
        ("head", "L9H0"),
        ("ablated", ["x"]),
        ("index", 1),
        ("trial", lt.Trial("No needle", None, "a")),
    ]:
        with pytest.raises(ValueError):
            setattr(explorer, name, value)
    assert (explorer.head, explorer.ablated, explorer.trial) == (None, [], FIT[0])


def test_the_widget_does_not_keep_the_model_alive(checkpoint):
    model = lt.load(checkpoint("llama"), device="cpu")
    explorer = lt.explore(model, task_for(model))
    explorer.head, explorer.ablated = "L1H1", ["L0H0"]
    widget, alive = settled(explorer), weakref.ref(model)
    del model, explorer
    gc.collect()
    assert alive() is None
    replies = []
    widget.send = replies.append
    widget._msg_callbacks(widget, {"changes": {"node": "L0H0"}}, [])  # noqa: SLF001
    assert "has been deleted" in replies[0]["errors"]["node"]["text"]


@pytest.mark.process
@pytest.mark.parametrize("kind", ["trials", "task"])
def test_its_code_prints_the_same_numbers_in_a_fresh_process(checkpoint, kind):
    model = lt.load(checkpoint("llama"), device="cpu")
    explorer = lt.explore(model, FIT if kind == "trials" else task_for(model))
    explorer.head, explorer.ablated = "L1H1", ["L0H2", "MLP0"]
    widget = settled(explorer)
    done = subprocess.run([sys.executable, "-c", explorer.code], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert f"probability is {explorer.probability:.3g}" in done.stdout
    assert repr(explorer.reply) in done.stdout
    printed = [float(x) for x in re.findall(r"-?\d+\.\d+(?:e-?\d+)?", done.stdout)]
    for link in (widget.detail["reads"][0], widget.detail["feeds"][0]):
        assert pytest.approx(link.score, abs=2e-6, rel=1e-3) in printed


@pytest.mark.filterwarnings("error:.*no space")
def test_a_tasks_answer_is_taken_as_written(checkpoint):
    model = lt.load(checkpoint("llama"), device="cpu")
    prompts = ["So # in 17", "So % in 17"]
    logits = [model(torch.tensor([model.tokenizer.encode(x)]))[0, -1] for x in prompts]
    digits = model.tokenizer.convert_tokens_to_ids(list("0123456789"))
    digit = int((logits[0] - logits[1])[digits].argmax())
    explorer = lt.explore(model, lt.Task(prompts[:1], prompts[1:], [str(digit)]))
    want = logits[0].softmax(-1)[digits[digit]].item()
    assert explorer.probability == pytest.approx(want, rel=1e-3)
