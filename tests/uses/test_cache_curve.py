"""`cache_curve` measures what `compress` does, and its rival rules are as defined."""

import oracle
import pytest
import torch
from cases import HELD_OUT, MILL, ROAD, ROME

import locos_tl as lt
from locos_tl.heads import Marks
from locos_tl.model.checking.self_check import checked_view
from locos_tl.model.small_cache.batch import SmallBatch
from locos_tl.model.small_cache.group import MostRecent, SnapKV

LIMITS = {"sink": 2, "recent": 5}
CONTEXT = f"{MILL}{ROME} {ROAD}\n"
ASKED = lt.Trial(f"{CONTEXT}Question: What is Noor's native language? Answer:", ROME, "Italian")


@pytest.mark.parametrize("family", ["llama", "gemma3_text", "qwen3_5_text"])
@torch.no_grad()
def test_it_answers_as_compress_does_in_the_bytes_that_it_reports(checkpoint, family):
    model = lt.load(checkpoint(family), device="cpu")
    plain = oracle.Plain(checkpoint(family))
    how = {"keep": [0, 0.6, 1], "later": True, "max_new_tokens": 11, **LIMITS}
    rows = lt.cache_curve(model, [ASKED], **how).trials.set_index(["method", "keep"])
    tokens = torch.tensor([plain.tokenizer.encode(ASKED.prompt)])
    start = len(plain.tokenizer.encode(CONTEXT))
    answer = plain.forced(ASKED)[0]
    for keep in how["keep"]:
        with lt.compress(model, keep=keep, **LIMITS):
            reply = lt.generate(model, ASKED.prompt, max_new_tokens=11, end_at="line")
        assert reply.strip() == rows["generation"]["compress", keep]
        for line, reread in (("compress", True), ("compress, later", False)):
            with lt.compress(plain.model, keep=keep, reread=reread, **LIMITS) as small:
                cache = plain.model(tokens[:, :start]).past_key_values
                logits = [plain.model(tokens[:, start:], past_key_values=cache).logits[0, -1]]
                assert small.nbytes == rows["nbytes"][line, keep]
            with lt.compress(plain.model, keep=keep, reread=False, **LIMITS):
                logits += plain.model(torch.tensor([answer[:-1]]), past_key_values=cache).logits[0]
            logprob = torch.stack(logits).log_softmax(-1)[range(len(answer)), answer].sum()
            assert rows["logprob"][line, keep] == pytest.approx(float(logprob), abs=2e-3)
    assert rows["logprob"]["snapkv, later", 1] == pytest.approx(plain.logprob(ASKED), abs=2e-3)
    assert rows["kept"]["recent", 1] == 1
    assert rows["logprob"].xs(0.6, level="keep").nunique() >= 5


def test_the_rival_rules(checkpoint):
    model = lt.load(checkpoint("llama"), device="cpu")
    tokens = torch.randint(5, 300, (120,), generator=torch.Generator().manual_seed(0)).tolist()
    kept = {}
    with lt.compress(model, keep=1):
        for rule in (SnapKV, MostRecent):
            batch = SmallBatch(checked_view(model), rule(0.5, **LIMITS), Marks(1))
            batch.feed(tokens, [119])
            kept[rule] = batch.rows[0].kept()
    for layer, pattern in enumerate(oracle.Plain(checkpoint("llama")).run(tokens)[0].attentions):
        for group in range(2):
            assert kept[MostRecent][layer][group].tolist() == [0, 1, *range(66, 120)]
            attention = pattern[0, 2 * group : 2 * group + 2, -32:].mean((0, 1))
            best = sorted(range(2, 88), key=lambda at: -attention[at - 2 : at + 3].sum())
            own = set(kept[SnapKV][layer][group].tolist())
            assert own >= {0, 1, *range(88, 120)}
            assert own - {0, 1, *range(88, 120)} == set(best[: len(own) - 34])
            assert len(own) in range(55, 59)


def test_batches_and_a_harmless_hook_change_nothing(checkpoint):
    model = lt.load(checkpoint("llama"), device="cpu")
    how = {"keep": [0.5], "later": True, "controls": "snapkv", "max_new_tokens": 11, **LIMITS}
    want = lt.cache_curve(model, [ASKED], **how).trials
    found = [lt.cache_curve(model, [ASKED], batch_size=1, **how).trials]
    with model.hooks([("blocks.0.hook_resid_pre", lambda x, hook: x)]):
        found.append(lt.cache_curve(model, [ASKED], **how).trials)
    for got in found:
        assert got["generation"].tolist() == want["generation"].tolist()
        assert got["logprob"].tolist() == pytest.approx(want["logprob"].tolist(), abs=1e-3)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"keep": []}, "keep is empty"),
        ({"keep": [2]}, "from 0 to 1"),
        ({"controls": ["random"]}, "snapkv"),
        ({"later": True}, "no question after its context"),
    ],
)
def test_bad_arguments(checkpoint, options, cause):
    with pytest.raises(ValueError, match=cause):
        lt.cache_curve(lt.load(checkpoint("llama"), device="cpu"), HELD_OUT, **options)
