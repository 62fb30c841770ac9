"""`generate`, `scale` and `steering_curve` against loops over plain `transformers`."""

from dataclasses import replace
from pathlib import Path

import pandas as pd
import pytest
import torch
from cases import FIT, HELD_OUT, MILL, ROAD, ROME, assert_close, ending, hooks_on
from oracle import STOP_TOKENS, Plain

import locos_tl as lt
from locos_tl.model.checking.self_check import checked_view
from locos_tl.model.text.reply import Limits, Reply
from locos_tl.model.text.tokenizer import Tokenizer
from locos_tl.retrieval.uses import steerer

PROMPT = f"{MILL}{ROME} {ROAD}Noor speaks"
HEADS = [(1, 0), (1, 3)]


def decoded(plain, logits_after, limit=6):
    ids = plain.tokenizer.encode(PROMPT)
    reply = []
    while len(reply) < limit:
        token = int(logits_after(ids, reply).argmax())
        if token in STOP_TOKENS:
            break
        reply.append(token)
    return plain.tokenizer.decode(reply)


def boosted(plain, strength):
    _, keys = plain.encode(lt.Trial(PROMPT, ROME, "x"))

    def logits_after(ids, reply):
        out, seen = plain.run(ids + reply)
        logits = out.logits[0, -1]
        for layer, head in HEADS:
            module, part = plain.projection(layer, "v")
            values = part(seen[module][1])
            pattern = out.attentions[plain.attention_layers.index(layer)][0, head, -1, keys]
            z = pattern @ values[keys, head // (4 // values.shape[1])]
            write = z * plain.gate(seen, layer, -1)[head] @ plain.W_O(layer)[head]
            logits = logits + strength * plain.in_logits(write, seen, -1, slice(None), layer)
        return logits

    return logits_after


@pytest.mark.parametrize("family", ["llama", "gemma3_text", "gpt2", "granite", "qwen3_5_text"])
def test_the_boost_adds_what_the_heads_write_from_the_context(checkpoint, family, monkeypatch):
    model = lt.load(checkpoint(family), device="cpu")
    plain = Plain(checkpoint(family))
    options = {"context": ROME, "heads": HEADS, "max_new_tokens": 6}
    unsteered = decoded(plain, boosted(plain, 0))
    assert lt.generate(model, PROMPT, max_new_tokens=6) == unsteered
    assert lt.generate(model, PROMPT, strength=0, **options) == unsteered
    monkeypatch.setattr(steerer.Steerer, "guarded", lambda *given: int(given[-1].argmax()))
    monkeypatch.setattr(steerer, "_USUAL_REPLY", 4)
    assert lt.generate(model, PROMPT, strength=30, **options) == decoded(plain, boosted(plain, 30))
    assert decoded(plain, boosted(plain, 30)) != unsteered
    assert hooks_on(model) == {}


def test_cad(llama, checkpoint):
    plain = Plain(checkpoint("llama"))
    bare = plain.tokenizer.encode(PROMPT.replace(ROME, ""))

    def logits_after(ids, reply):
        return 4 * plain.logits(ids + reply)[-1] - 3 * plain.logits(bare + reply)[-1]

    got = lt.generate(llama, PROMPT, context=ROME, method="cad", strength=3, max_new_tokens=6)
    assert got == decoded(plain, logits_after) != decoded(plain, boosted(plain, 0))


def test_decore_zeroes_the_queries_only_while_decoding(llama, checkpoint):
    plain = Plain(checkpoint("llama"))
    module, part = plain.projection(1, "q")

    def logits_after(ids, reply):
        def zero(_, __, y):
            part(y)[len(ids) - 1 :, [0, 3]] = 0

        own = plain.logits(ids + reply)[-1].log_softmax(-1)
        with module.register_forward_hook(zero):
            rival = plain.logits(ids + reply)[-1].log_softmax(-1)
        entropy = -(own.exp() * own).sum()
        return (1 + entropy) * own - entropy * rival

    got = lt.generate(llama, PROMPT, heads=HEADS, method="decore", strength=1, max_new_tokens=6)
    assert got == decoded(plain, logits_after) != decoded(plain, boosted(plain, 0))


def test_the_boost_neither_loops_nor_prolongs_a_reply(scripted):
    """Far past any useful strength, the write is the same at every step and drowns the logits."""
    options = {"context": ROME, "heads": HEADS, "strength": 1e7, "max_new_tokens": 12}
    reply = lt.generate(scripted, f"{MILL}{ROME} H:", **options)
    tokens = scripted.tokenizer.encode(reply, add_special_tokens=False)
    assert reply != " French"
    assert steerer.repeated_share(tokens) == 0


def test_the_guards(scripted):
    tokenizer = Tokenizer(checked_view(scripted))
    encoded = tokenizer.encode(PROMPT)
    decoder = steerer.Steerer(tokenizer, encoded, [(0, len(PROMPT))], [])
    passage = encoded.tokens[1:]

    def chosen(said, own, steered):
        reply = Reply(tokenizer, Limits(), encoded)
        reply.tokens = said
        one_hot = torch.eye(tokenizer.view.d_vocab)
        return decoder.guarded(reply, one_hot[own], one_hot[steered])

    assert chosen([70], 71, 72) == 72
    assert chosen([70], STOP_TOKENS[0], 72) == STOP_TOKENS[0]
    assert chosen([], STOP_TOKENS[0], 72) == 72
    assert chosen([70, 72, 70], 71, 72) == 71
    assert chosen(passage[:7], 71, passage[7]) == passage[7]
    assert chosen(passage[:8], 71, passage[8]) == 71


def test_repetition_and_pasting_in_closed_form():
    assert steerer.repeated_share([1, 2, 3, 4] * 3) == 1 - 4 / 9
    assert steerer.pasted_share([*range(10), 0, 1, 2, 3, 4], range(20)) == 10 / 15


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"heads": HEADS}, "needs a context"),
        ({"method": "cad"}, "needs a context"),
        ({"context": ROME, "strength": 1}, "needs heads"),
        ({"heads": HEADS, "context": "Not there"}, "not in the prompt"),
        ({"heads": HEADS, "context": ROME, "strength": float("nan")}, "finite number"),
        ({"heads": HEADS, "context": ROME, "strength": float("inf")}, "finite number"),
        ({"method": "beam"}, "Unknown method"),
    ],
)
def test_bad_input(llama, options, message):
    with pytest.raises(ValueError, match=message):
        lt.generate(llama, PROMPT, **options)


def test_scale(llama, checkpoint):
    plain = Plain(checkpoint("llama"))
    plain.W_O(1)[3] *= 2.5
    tokens = torch.arange(10, 40)[None]
    scaling = lt.scale(llama, "L1H3", 2.5)
    want = plain.logits(tokens[0].tolist())
    assert_close(llama.run_with_hooks(tokens, fwd_hooks=scaling.fwd_hooks)[0], want)
    with scaling:
        scores = lt.score_heads(llama, FIT, teacher_force=True)
    assert_close(scores["locos"].values, plain.pooled(FIT)["locos"])
    assert hooks_on(llama) == {}
    with pytest.raises(ValueError, match="finite number"):
        lt.scale(llama, "L1H3", float("nan"))


def test_every_cell_of_the_curve_is_what_generate_gives(llama):
    trials = [lt.Trial(t.prompt, t.needle, t.answer, context=t.needle) for t in HELD_OUT[:2]]
    curve = lt.steering_curve(llama, trials, {"x": HEADS}, k=2, strength=[0, 9], max_new_tokens=5)
    assert curve.to_frame()["method"].tolist()[::2] == ["x", "random", "all", "cad", "decore"]
    every_head = [(layer, head) for layer in range(3) for head in range(4)]
    for row in curve.trials.query("method != 'random'").itertuples():
        trial = trials[int(row.id)]
        reply = lt.generate(
            llama,
            trial.prompt,
            context=trial.context,
            heads=every_head if row.method == "all" else HEADS,
            method=row.method if row.method in ("cad", "decore") else "boost",
            strength=row.strength,
            max_new_tokens=5,
            end_at="line",
        )
        assert row.generation == reply.strip()
    assert curve.trials["generation"].nunique() > 6
    alone = lt.steering_curve(
        llama, trials, {"x": HEADS}, k=2, strength=[0, 9], max_new_tokens=5, batch_size=1
    )
    assert alone.trials.equals(curve.trials)


def test_the_curve_tells_context_from_memory(models):
    """Turned against the context, the head that copies it gives the other answer."""
    meta = {"memory": ["B"]}
    trials = [lt.Trial(f"{i} #{i} is\n", f"#{i}", "A", meta=meta) for i in range(12)]
    options = {"k": 1, "strength": [-50, 0], "controls": [], "max_new_tokens": 1}
    curve = lt.steering_curve(models("hand_set"), trials, {"x": ["L2H2"]}, **options)
    assert curve.to_frame()[["accuracy", "memory"]].values.tolist() == [[0, 1], [1, 0]]
    assert curve.test("x", "none")["difference"].tolist() == [-1, 0]
    joined = type(curve)(curve.trials.copy(), curve.meta, curve.design)
    joined.trials.loc[joined.trials["strength"] == -50, "method"] = "cad"
    assert joined.test("cad", "none")["difference"].tolist() == [-1]
    assert "lower with x than with the untouched model at strength=-50 (0.00 against 1.00" in repr(
        curve
    )
    with pytest.raises(ValueError, match="no context to steer toward"):
        lt.steering_curve(models("hand_set"), [lt.Trial(PROMPT, None, "x")], {"x": HEADS}, k=1)


def test_the_command_steers_and_resumes(command):
    trials = [ending("H", needle=f"Fact {i}.") for i in range(2)]
    lt.Trials(replace(trial, meta={"memory": ["French"]}) for trial in trials).save("t.jsonl")
    lt.HeadScores(torch.arange(12.0).reshape(3, 4)).save("own.json")
    line = "steer own.json --model model --trials t.jsonl --steer-heads 2 --strength 0,1"
    assert command(line)[0] == 0
    table = pd.read_csv("locos-steering/steering.csv")
    assert table.query("strength == 0")["memory"].tolist() == [1] * 5
    journal = Path("locos-steering/state/progress/steering.0.jsonl")
    lines = journal.read_text().splitlines(keepends=True)
    journal.write_text("".join(lines[:8]))
    assert command(line)[0] == 0
    assert pd.read_csv("locos-steering/steering.csv").equals(table)
    assert len(journal.read_text().splitlines()) == len(lines)
    assert "Can they steer" in Path("locos-steering/report.html").read_text(encoding="utf-8")
