"""`cite` against plain `transformers`; its errors; its command; and needles that it finds."""

import json
from pathlib import Path

import pandas as pd
import pytest
import torch
from cases import FIT, MILL, ROAD, ROME, assert_close, hooks_on
from oracle import Plain
from torch.overrides import TorchFunctionMode

import locos_tl as lt
from locos_tl.scoring import tracing

PROMPT = f"{MILL}{ROME} {ROAD}Question: What now?"
PASSAGE = f"{MILL}{ROME} {ROAD}".strip()
REPLY = " Noor is Italian. The gate was shut."
SENTENCES = [MILL.strip(), ROME, ROAD.strip()]


def token_sets(plain, text, parts, first=0):
    """For each part, the positions of its tokens."""
    offsets = plain.tokenizer(text, return_offsets_mapping=True)["offset_mapping"]
    spans = [(text.index(part, first), text.index(part, first) + len(part)) for part in parts]
    return [[j for j, (a, b) in enumerate(offsets) if a < end and b > at] for at, end in spans]


def by_loops(plain, value_of, heads=None):
    """`value_of(layer, head, position, z, seen)` prices the z that comes from one source."""
    text = PROMPT + REPLY
    out, seen = plain.run(plain.tokenizer.encode(text))
    statements = token_sets(plain, text, ["Noor is Italian.", "The gate was shut."], len(PROMPT))
    want = torch.zeros(2, 3)
    for layer, patterns in zip(plain.attention_layers, out.attentions, strict=True):
        module, part = plain.projection(layer, "v")
        values = part(seen[module][1])
        for head in range(4):
            if heads and (layer, head) not in heads:
                continue
            v = values[:, head // (4 // values.shape[1])]
            for row, targets in enumerate(statements):
                for column, keys in enumerate(token_sets(plain, text, SENTENCES)):
                    keys = [key for key in keys if key > 0]
                    for at in (target - 1 for target in targets):
                        z = (
                            patterns[0, head, at, keys]
                            @ v[keys]
                            * plain.gate(seen, layer, at)[head]
                        )
                        want[row, column] += value_of(layer, head, at, z, seen)
    return want


@pytest.mark.parametrize("family", ["llama", "gemma3_text", "gpt2", "granite", "qwen3_5_text"])
def test_scores_are_the_heads_writes_in_logits(checkpoint, family, monkeypatch):
    model = lt.load(checkpoint(family), device="cpu")
    plain = Plain(checkpoint(family))
    ids = plain.tokenizer.encode(PROMPT + REPLY)

    def centred_logit(layer, head, at, z, seen):
        logits = plain.in_logits((z @ plain.W_O(layer)[head]), seen, at, slice(None), layer)
        return logits[ids[at + 1]] - logits.mean()

    assert_close(
        lt.cite(model, PROMPT, REPLY, context=PASSAGE).scores, by_loops(plain, centred_logit)
    )
    monkeypatch.setattr(tracing, "_PATTERN_CELLS", 4000)  # a few steps at a time
    some = lt.cite(model, PROMPT, REPLY, context=SENTENCES, heads=["L1H2"], chunk_size=7)
    assert_close(some.scores, by_loops(plain, centred_logit, [(1, 2)]))


def test_scores_along_the_gradient(llama, checkpoint):
    plain = Plain(checkpoint("llama"))
    text = PROMPT + REPLY
    ids = plain.tokenizer.encode(text)
    plain.model.requires_grad_()
    out, seen = plain.run(ids)
    logprobs = out.logits[0].log_softmax(-1)
    zs = [seen[plain.output(layer)][0] for layer in range(3)]
    gradient_at = {}
    for targets in token_sets(plain, text, ["Noor is Italian.", "The gate was shut."], len(PROMPT)):
        total = sum(logprobs[target - 1, ids[target]] for target in targets)
        gradients = torch.autograd.grad(total, zs, retain_graph=True)
        gradient_at |= {target - 1: gradients for target in targets}
    plain.model.requires_grad_(False)

    def along(layer, head, at, z, _):
        return z @ gradient_at[at][layer][0, at].unflatten(-1, (4, -1))[head]

    got = lt.cite(llama, PROMPT, REPLY, context=PASSAGE, gradient=True)
    assert_close(got.scores, by_loops(plain, along))


def test_verifying_removes_the_cited_sources(llama, checkpoint, monkeypatch):
    monkeypatch.setattr("locos_tl.citing.citations.LEAST_SHARE", -torch.inf)
    plain = Plain(checkpoint("llama"))
    reply = " Noor is Italian."
    found = lt.cite(llama, PROMPT, reply, context=PASSAGE, gradient=True, verify=True)
    cited = found.to_frame()["source"].tolist()
    assert 0 < len(cited) < 3
    shorter = PROMPT
    for source in cited:
        shorter = shorter.replace(source, "")
    before, after = (plain.logprob(lt.Trial(text, None, reply[1:])) for text in (PROMPT, shorter))
    assert found.drops == pytest.approx([before - after], abs=1e-3)


@pytest.mark.parametrize("chat", [False, True])
def test_offsets_are_those_of_the_users_texts_in_any_language(llama, chat):
    prompt = "  读一读。东京是首都。Das Tor ist rot. Wo?"
    found = lt.cite(
        llama, prompt, "东京。它是首都。", context="东京是首都。Das Tor ist rot.", chat=chat
    )
    assert found.statements == ["东京。", "它是首都。"]
    assert found.sources == ["东京是首都。", "Das Tor ist rot."]
    assert [prompt[x.start : x.end] for x in found.sources] == found.sources
    assert [found.reply[x.start : x.end] for x in found.statements] == found.statements
    if chat:
        [trial] = lt.Trials([lt.Trial(prompt, None, "x")]).as_chat(llama)
        by_hand = lt.cite(llama, trial.prompt, found.reply, context=list(map(str, found.sources)))
        assert_close(found.scores, by_hand.scores)


@pytest.mark.parametrize(("script", "said"), [("B", " surely Italian!"), ("H", " French")])
def test_a_reply_is_generated_if_none_is_given(scripted, script, said):
    found = lt.cite(scripted, f"{MILL}{ROME} {script}:")
    assert (found.reply, len(found.sources)) == (said, 3)
    if script == "H":
        assert_close(found.scores, lt.cite(scripted, found.prompt, said).scores)
    assert len(found.plot().data[0].z) == 3


def test_the_planted_source_is_cited(models):
    found = lt.cite(models("hand_set"), "It is so. See #. No more.\n", "A")
    assert found.to_frame()[["rank", "source", "source_start"]].values.tolist() == [
        [1, "See #.", 10]
    ]
    against = lt.cite(models("hand_set"), "It is so. See #. No more.\n", "B")
    assert against.to_frame()["source"].isna().all()
    assert r"See \#." in found.to_latex()


@pytest.mark.parametrize(
    ("arguments", "options", "message"),
    [
        ((PROMPT, REPLY), {"context": ["Not there."]}, "source 'Not there.' is not in the prompt"),
        ((PROMPT, REPLY), {"context": [ROME, "The"]}, "source 'The' occurs 2 times"),
        ((PROMPT, REPLY), {"context": []}, "empty list"),
        ((PROMPT, " \n"), {}, "reply must be text and not empty"),
        (("", REPLY), {}, "prompt must be text"),
        ((MILL * 200, REPLY), {}, "holds 1024"),
        ((PROMPT, REPLY * 100), {}, "holds 1024"),
        ((PROMPT, REPLY), {"heads": []}, "heads is empty"),
    ],
)
def test_bad_input(llama, arguments, options, message):
    with pytest.raises(ValueError, match=message):
        lt.cite(llama, *arguments, **options)
    assert hooks_on(llama) == {}


def test_an_empty_generated_reply(wordy):
    with pytest.raises(ValueError, match="reply is empty"):
        lt.cite(wordy, f"{MILL}J:")


def test_a_cited_needle_is_scored_as_a_marked_one(llama):
    bare = [lt.Trial(trial.prompt, None, trial.answer, context=(0, 60)) for trial in FIT[:2]]
    marked = []
    for trial in bare:
        found = lt.cite(llama, trial.prompt, f" {trial.answer}", context=(0, 60))
        best = found.sources[found.scores[0].argmax()]
        marked.append(lt.Trial(trial.prompt, (best.start, best.end), trial.answer))
    got = lt.score_heads(llama, [*bare, FIT[2]], needles="cited", teacher_force=True)["locos"]
    want = lt.score_heads(llama, [*marked, FIT[2]], teacher_force=True)["locos"]
    assert_close(got.per_trial, want.per_trial)
    assert "In 2 of 3 trials the needle is the cited sentence" in repr(got)
    with pytest.raises(ValueError, match="neither a needle nor a context"):
        lt.score_heads(llama, [lt.Trial(PROMPT, None, "x")], needles="cited")


def test_the_command_scores_a_set_with_no_needles(command):
    rows = [{"input": f"{MILL}Bo {i} left.", "question": "Where?", "target": "x"} for i in range(4)]
    pd.DataFrame(rows).to_csv("stories.csv", index=False)
    line = "run --model model --trials stories.csv --teacher-force --k 1 --max-new-tokens 1"
    assert "--needles cited" in command(line)[2]
    status, out, _ = command(f"{line} --needles cited")
    assert (status, "the cited sentence" in out) == (0, True)


def test_the_command_cites_a_file_and_resumes(command, scripted):
    rows = [
        {"prompt": PROMPT, "reply": REPLY.strip(), "context": PASSAGE},
        {"prompt": f"=1+1. {MILL}B:", "reply": "", "context": ""},
    ]
    pd.DataFrame(rows).to_csv("rows.csv", index=False)
    status, out, _ = command("cite rows.csv --model model --verify")
    assert (status, "Cited 2 prompts" in out) == (0, True)
    table = pd.read_csv("locos-citations/citations.csv")
    want = lt.cite(scripted, PROMPT, REPLY, context=PASSAGE).to_frame()
    assert table.query("prompt == 1")["score"].tolist() == pytest.approx(
        want["score"].tolist(), nan_ok=True
    )
    assert table["statement"].iloc[-1] == "surely Italian!"
    saved = Path("locos-citations/citations.html").read_bytes()
    assert command("cite rows.csv --model model --verify")[0] == 0
    assert Path("locos-citations/citations.html").read_bytes() == saved
    assert "other settings" in command("cite rows.csv --model model")[2]


def test_the_command_on_one_prompt_and_on_questions(command):
    assert "surely Italian!" in command("cite --model model --prompt So.B: --context So.")[1]
    Path("q.jsonl").write_text(
        '{"context": ["One. Two.", "Three."], "question": "B", "reply": "x"}'
    )
    assert command("cite q.jsonl --model model --out q")[0] == 0
    assert Path("q/citations.html").read_text(encoding="utf-8").count('class="source"') == 2
    Path("bad.csv").write_text("prompt,context\nSome text.,Other.\n")
    assert "line 2: The context 'Other.' is not in" in command("cite bad.csv --model none")[2]
    assert "either a file" in command("cite")[2]


def test_a_file_is_cited_as_it_says_or_refused(command):
    Path("a.csv").write_text('prompt,answer\n"The gate is red. It is """,red.\n')
    assert command("cite a.csv --model model --out a")[0] == 0
    [[_, cited]] = map(json.loads, Path("a/state/progress/citing.0.jsonl").read_text().splitlines())
    assert cited["reply"] == "red."
    Path("q.csv").write_text("prompt,question\nThe gate is red.,Which colour?\n")
    assert "line 2: The question is not in the prompt" in command("cite q.csv --model model")[2]


def test_nothing_is_allocated_for_each_source_and_token_or_for_a_limit(scripted):
    prompt = "Go. " * 150 + "H:"
    sizes = []

    class Sizes(TorchFunctionMode):
        def __torch_function__(self, function, types, arguments=(), options=None):
            result = function(*arguments, **(options or {}))
            if isinstance(result, torch.Tensor):
                sizes.append(result.shape)
            return result

    with Sizes():
        found = lt.cite(scripted, prompt, max_new_tokens=10**9)
    n_tokens = len(scripted.tokenizer.encode(prompt))
    assert (found.reply, len(found.sources)) == (" French", 151)
    assert [size for size in sizes if 151 in size and n_tokens in size] == []
    assert max(size.numel() for size in sizes) < 10**7
