"""`generate`, `scale` and `steering_curve` against loops over plain `transformers`."""

from dataclasses import replace
from pathlib import Path

import pandas as pd
import pytest
import torch
from cases import FIT, HELD_OUT, MILL, ROAD, ROME, assert_close, ending, hooks_on
from oracle import STOP_TOKENS, Plain
from scipy.spatial.distance import jensenshannon

import locos_tl as lt
from locos_tl.model.running.batch import Batch
from locos_tl.uses import steering
from locos_tl.uses.steering_curve import pasted_share, repeated_share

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


def attending(plain, strength):
    """The mask of plain `transformers` is added to the scores, so it can carry the emphasis."""
    ids, keys = plain.encode(lt.Trial(PROMPT, ROME, "x"))

    def emphasise(_, args, options):
        mask = options["attention_mask"].repeat(1, 4, 1, 1)
        for _, head in HEADS:
            mask[0, head, len(ids) - 1 :, keys] += strength
        return args, options | {"attention_mask": mask}

    def logits_after(ids, reply):
        with plain.attention(1).register_forward_pre_hook(emphasise, with_kwargs=True):
            return plain.logits(ids + reply)[-1]

    return logits_after


@pytest.fixture
def chosen_from(monkeypatch):
    """The logits from which each token was chosen."""
    seen = []
    step = Batch.step

    def noted(batch, tokens):
        seen.append(step(batch, tokens))  # which a contrast then edits in place
        return seen[-1]

    monkeypatch.setattr(Batch, "step", noted)
    return seen


@pytest.mark.parametrize("family", ["llama", "gemma3_text", "gemma2", "gpt2", "qwen3_5_text"])
@pytest.mark.parametrize("hooked", [False, True])
def test_heads_attend_more_to_the_context(checkpoint, family, hooked, monkeypatch, chosen_from):
    model = lt.load(checkpoint(family), device="cpu")
    plain = Plain(checkpoint(family))
    options = {"context": ROME, "heads": HEADS, "max_new_tokens": 6}
    unsteered = decoded(plain, attending(plain, 0))
    assert lt.generate(model, PROMPT, max_new_tokens=6) == unsteered
    assert lt.generate(model, PROMPT, strength=0, **options) == unsteered
    monkeypatch.setattr(steering, "_USUAL_REPLY", 4)
    chosen_from.clear()
    with model.hooks([("blocks.0.hook_resid_pre", lambda x, hook: x)] if hooked else []):
        assert lt.generate(model, PROMPT, strength=4, **options) == decoded(
            plain, attending(plain, 4)
        )
    ids = plain.tokenizer.encode(PROMPT)
    said = [int(logits.argmax()) for logits in chosen_from[:-1]]
    assert_close(chosen_from[-1][0], attending(plain, 4)(ids, said))
    assert not torch.allclose(chosen_from[-1][0], attending(plain, 0)(ids, said), atol=1e-2)
    assert hooks_on(model) == {}


@pytest.mark.parametrize(("method", "emphasis"), [("adacad", 0), ("attend+adacad", 1)])
def test_adacad_contrasts_as_strongly_as_the_predictions_differ(
    llama, checkpoint, method, emphasis, chosen_from
):
    plain = Plain(checkpoint("llama"))
    ids = plain.tokenizer.encode(PROMPT)
    bare = plain.tokenizer.encode(PROMPT.replace(ROME, ""))
    lt.generate(llama, PROMPT, context=ROME, heads=HEADS, method=method, max_new_tokens=4)
    said = []
    for logits in chosen_from:
        own = attending(plain, emphasis)(ids, said).log_softmax(-1)
        rival = plain.logits(bare + said)[-1].log_softmax(-1)
        a = jensenshannon(own.exp(), rival.exp()) ** 2
        assert a > 0.01
        assert_close(logits[0], (1 + a) * own - a * rival)
        said.append(int(logits[0].argmax()))
    assert len(said) == 4


def test_cad(llama, checkpoint):
    plain = Plain(checkpoint("llama"))
    bare = plain.tokenizer.encode(PROMPT.replace(ROME, ""))

    def logits_after(ids, reply):
        return 4 * plain.logits(ids + reply)[-1] - 3 * plain.logits(bare + reply)[-1]

    got = lt.generate(llama, PROMPT, context=ROME, method="cad", strength=3, max_new_tokens=6)
    assert got == decoded(plain, logits_after) != decoded(plain, attending(plain, 0))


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
    assert got == decoded(plain, logits_after) != decoded(plain, attending(plain, 0))


def test_repetition_and_pasting_in_closed_form():
    assert repeated_share([1, 2, 3, 4] * 3) == 1 - 4 / 9
    assert pasted_share([*range(10), 0, 1, 2, 3, 4], range(20)) == 10 / 15


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"heads": HEADS}, "needs a context"),
        ({"method": "cad"}, "needs a context"),
        ({"context": ROME, "method": "attend"}, "needs heads"),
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
    others = ["adacad", "cad", "decore"]
    assert curve.to_frame()["method"].tolist()[::2] == ["x", "random", "all", *others]
    every_head = [(layer, head) for layer in range(3) for head in range(4)]
    for row in curve.trials.query("method != 'random'").itertuples():
        trial = trials[int(row.id)]
        reply = lt.generate(
            llama,
            trial.prompt,
            context=trial.context,
            heads=every_head if row.method == "all" else HEADS,
            method=row.method if row.method in others else None,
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
    """The rest of the prompt outweighs the context, until the heads that copy attend more."""
    meta = {"memory": ["B"]}
    trials = [lt.Trial(f"{i} %% #{i} is\n", f"#{i}", "A", meta=meta) for i in range(12)]
    options = {"strength": [0, 5], "controls": [], "max_new_tokens": 1}
    curve = lt.steering_curve(models("hand_set"), trials, {"x": ["L0H1", "L2H2"]}, **options)
    assert curve.to_frame()[["accuracy", "memory"]].values.tolist() == [[0, 1], [1, 0]]
    assert curve.test("x", "none")["difference"].tolist() == [0, 1]
    assert (
        "With x, accuracy is higher than with the untouched model at strength=5 (1.00 against 0"
        in repr(curve)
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
    assert table.query("strength == 0")["memory"].tolist() == [1] * 6
    journal = Path("locos-steering/state/progress/steering.0.jsonl")
    lines = journal.read_text().splitlines(keepends=True)
    journal.write_text("".join(lines[:8]))
    assert command(line)[0] == 0
    assert pd.read_csv("locos-steering/steering.csv").equals(table)
    assert len(journal.read_text().splitlines()) == len(lines)
    assert "Can they steer" in Path("locos-steering/report.html").read_text(encoding="utf-8")
