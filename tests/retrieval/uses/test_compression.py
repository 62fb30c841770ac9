"""`compress` against `cache_curve`'s mask, which holds every key and hides some."""

import copy
import gc
import weakref

import pytest
import tiny
import torch
import transformers
from cases import FIT, HELD_OUT, MILL, ROAD, ROME, assert_close, hooks_on
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

import locos_tl as lt
from locos_tl.model.checking.self_check import checked_view
from locos_tl.model.intervening.head_edits import Window
from locos_tl.model.running.cached_batch import Batching, CachedBatch
from locos_tl.model.small_cache import layer
from locos_tl.retrieval.uses import steerer

SERVED = [*tiny.FAMILIES, *tiny.OTHERS, *tiny.SCALED, *tiny.HYBRIDS]
SERVED = [family for family in SERVED if family not in ("olmo", "bloom", "mamba")]
LIMITS = {"sink": 2, "recent": 5}
PROMPT = f"{MILL}{ROME} {ROAD}Noor speaks"
GREEDY = {"do_sample": False, "max_new_tokens": 6, "min_new_tokens": 6}


@pytest.fixture(autouse=True)
def small_blocks(monkeypatch):
    monkeypatch.setattr(layer, "_BLOCK", 9)


def scores_for(model):
    values = torch.randn(checked_view(model).shape, generator=torch.Generator().manual_seed(0))
    return lt.HeadScores(values)


def plain_model(folder, attention="eager"):
    return transformers.AutoModelForCausalLM.from_pretrained(folder, attn_implementation=attention)


def limited_heads(model, whole):
    view = checked_view(model)
    size = view.n_heads // view.n_kv_heads
    return [(layer, head) for layer, head in view.heads if (layer, head // size) not in whole]


def masked_logits(model, whole, tokens):
    view = checked_view(model)
    window = Window(*LIMITS.values(), view.n_heads)
    cached = CachedBatch.empty(view, Batching(), window, [limited_heads(model, whole)])
    return cached.feed([tokens], range(len(tokens)))[0]


@pytest.fixture(scope="module")
def bridge(checkpoint):
    return lt.load(checkpoint("llama"), device="cpu")


@pytest.fixture(scope="module")
def plain(checkpoint):
    return plain_model(checkpoint("llama"), "sdpa")


@pytest.mark.parametrize("family", SERVED)
@torch.no_grad()
def test_the_logits_are_those_of_the_mask(checkpoint, family):
    """Of a bridge in one pass and under `generate`, and of a plain model's padded batch."""
    model = lt.load(checkpoint(family), device="cpu")
    plain = plain_model(checkpoint(family))
    scores = scores_for(model)
    tokens = model.tokenizer.encode(PROMPT)
    with lt.compress(model, scores, keep=0.4, **LIMITS) as small:
        at_once = model(torch.tensor([tokens]))[0]
        reply = lt.generate(model, PROMPT, max_new_tokens=4, chunk_size=11)
    want = masked_logits(model, small.groups, tokens)
    assert_close(at_once, want)
    assert not torch.allclose(want, model(torch.tensor([tokens]))[0], atol=1e-2)

    prompts = [tokens, tokens[:17], tokens[:3]]
    batch = model.tokenizer.pad({"input_ids": prompts}, padding_side="left", return_tensors="pt")
    with lt.compress(plain, scores, keep=0.4, **LIMITS):
        out = plain.generate(**batch, **GREEDY, output_logits=True, return_dict_in_generate=True)
    said = out.sequences[:, len(tokens) :].tolist()
    tolerance = 2e-4 if family == "qwen3_next" else 1e-4  # it differs by 1.1e-4
    for row, prompt in enumerate(prompts):
        want = masked_logits(model, small.groups, prompt + said[row][:-1])[len(prompt) - 1 :]
        assert_close(torch.stack(out.logits)[:, row], want, tolerance)
    assert model.tokenizer.decode(said[0]).startswith(reply.rstrip("�"))


def test_it_answers_as_cache_curve_does_in_the_bytes_that_it_reports(checkpoint):
    model = lt.load(checkpoint("gemma3_text"), device="cpu")
    scores = scores_for(model)
    how = {"max_new_tokens": 4, **LIMITS}
    curve = lt.cache_curve(model, HELD_OUT, scores, keep=[0, 0.5, 1], **how)
    for groups, rows in curve.trials.query("method == 'custom'").groupby("groups"):
        with lt.compress(model, scores, keep=groups / 6, **LIMITS) as small:
            for trial, row in zip(HELD_OUT, rows.itertuples(), strict=True):
                reply = lt.generate(model, trial.prompt, max_new_tokens=4, end_at="line")
                assert reply.strip() == row.generation.strip()
                lt.generate(model, trial.prompt, max_new_tokens=1)
                assert small.nbytes == row.nbytes
        frame = curve.to_frame().query(f"method == 'custom' and groups == {groups}")
        assert frame["nbytes"].item() == pytest.approx(rows["nbytes"].mean())


@torch.no_grad()
def test_the_bytes_are_really_gone(bridge, plain):
    tokens = torch.arange(640)[None] % 300
    with lt.compress(plain, scores_for(bridge), keep=1 / 3, **LIMITS) as small:
        assert small.nbytes == 0
        cache = plain(tokens).past_key_values
        assert small.nbytes == (2 * 640 + 4 * 7) * 2 * 8 * 4
        groups = [groups for one in cache.layers for groups in vars(one)["_groups"]]
        allocated = sum(vars(x)["_store"].untyped_storage().nbytes() for x in groups)
        assert small.nbytes <= allocated <= 1.04 * small.nbytes
        alive = weakref.ref(cache.layers[0])
        del cache, groups
        gc.collect()
        assert alive() is None
    assert small.to_frame().query("whole")[["layer", "kv_head"]].values.tolist() == sorted(
        map(list, small.groups)
    )
    assert "2 sink and 5 recent" in repr(small)
    assert small.plot().data[0].z.sum() == 2


@pytest.mark.parametrize(("family", "attention"), [("llama", "sdpa"), ("gemma2", "eager")])
@torch.no_grad()
def test_keeping_everything_changes_nothing(checkpoint, family, attention):
    plain = plain_model(checkpoint(family), attention)
    tokens = torch.arange(40)[None]
    want = plain(tokens).logits
    with lt.compress(plain, lt.HeadScores(torch.rand(3, 4)), keep=1, **LIMITS):
        assert_close(plain(tokens).logits, want, 1e-5)


@pytest.mark.parametrize(
    "options",
    [{"num_beams": 3}, {"do_sample": True, "num_return_sequences": 2}, {"prefill_chunk_size": 7}],
)
def test_other_ways_of_decoding_match_a_pass_a_token(bridge, plain, options):
    tokens = torch.arange(5, 35)[None]
    uncached = {name: x for name, x in options.items() if name != "prefill_chunk_size"}
    with lt.compress(plain, scores_for(bridge), keep=0.5, **LIMITS):
        torch.manual_seed(0)
        want = plain.generate(tokens, **GREEDY | uncached, use_cache=False)
        torch.manual_seed(0)
        assert torch.equal(plain.generate(tokens, **GREEDY | options), want)


def test_the_bridges_own_generate(bridge, plain):
    tokens = torch.arange(5, 35)[None]
    how = {"do_sample": False, "max_new_tokens": 6}
    with lt.compress(plain, scores_for(bridge), keep=0, **LIMITS):
        want = plain.generate(tokens, **how)
    with lt.compress(bridge, scores_for(bridge), keep=0, **LIMITS):
        assert torch.equal(bridge.generate(tokens, **how, verbose=False), want)
    assert not torch.equal(plain.generate(tokens, **how), want)


@pytest.mark.parametrize("family", ["llama", "gemma3_text", "gpt_neox", "qwen3_5_text"])
def test_steering_is_that_of_the_masked_model(checkpoint, family, monkeypatch):
    model = lt.load(checkpoint(family), device="cpu")
    heads = [(1, 0), (1, 3)]
    monkeypatch.setattr(steerer.Steerer, "guarded", lambda *given: int(given[-1].argmax()))

    def replies():
        how = {"context": ROME, "heads": heads, "max_new_tokens": 6}
        strengths = {"boost": 30, "cad": 3, "decore": 3}
        with lt.scale(model, [(1, 3)], 3):
            return [
                lt.generate(model, PROMPT, method=x, strength=y, **how)
                for x, y in strengths.items()
            ]

    with lt.compress(model, scores_for(model), keep=0.5, sink=2, recent=20) as small:
        got = replies()
    window = Window(2, 20, 4)
    limited = limited_heads(model, small.groups)
    feed = CachedBatch.feed

    def masked_feed(cached, *given, **options):
        return feed(cached, *given, **options, edit=lambda _: window.hooks([limited], cached.real))

    whole = replies()
    monkeypatch.setattr(CachedBatch, "feed", masked_feed)
    monkeypatch.setattr(CachedBatch, "_can_fuse", lambda _: False)
    assert got == replies() != whole
    assert hooks_on(model) == {}


def test_the_model_is_as_it_was_and_no_other_is_touched(bridge, plain):
    tokens = torch.arange(40)[None]
    other = copy.deepcopy(plain)
    want = plain(tokens).logits

    def state():
        parts = [{**vars(x), "hooks": dict(vars(x)["_forward_pre_hooks"])} for x in plain.modules()]
        return parts, dict(vars(plain.config)), dict(ALL_ATTENTION_FUNCTIONS)

    before = state()
    small = lt.compress(plain, scores_for(bridge), keep=0, **LIMITS)
    for _ in range(2):
        with pytest.raises(KeyError), small:
            assert torch.equal(other(tokens).logits, want)
            assert not torch.allclose(plain(tokens).logits, want, atol=1e-2)
            raise KeyError
        assert state() == before
    assert torch.equal(plain(tokens).logits, want)


@pytest.mark.parametrize("family", ["llama", "gpt2", "gpt_neox"])
def test_a_plain_model_knows_its_own_scores_from_a_strangers(checkpoint, family):
    model = lt.load(checkpoint(family), device="cpu")
    scores = lt.score_heads(model, FIT, methods="locos", teacher_force=True)["locos"]
    with lt.compress(plain_model(checkpoint(family)), scores, keep=0.5) as small:
        assert small.groups == scores.by_kv_group().top(len(small.groups))
    stranger = checkpoint(family, seed=1)
    for other in (plain_model(stranger), lt.load(stranger, device="cpu")):
        with pytest.raises(ValueError, match="from another model"):
            lt.compress(other, scores, keep=0.5)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"keep": 1.5}, "from 0 to 1"),
        ({"keep": -0.1}, "from 0 to 1"),
        ({"keep": float("nan")}, "keep"),
        ({"keep": [0.5]}, "keep"),
        ({"recent": 0}, "recent"),
        ({"sink": -1}, "sink"),
        ({"scores": [(0, 1)]}, "must be HeadScores"),
        ({"scores": lt.HeadScores(torch.rand(2, 4))}, "from another model"),
        ({"model": "gpt2"}, "Expected"),
    ],
)
def test_bad_arguments(bridge, options, cause):
    with pytest.raises(ValueError, match=cause):
        lt.compress(**{"model": bridge, "scores": scores_for(bridge), "keep": 0.5} | options)


def test_what_it_cannot_serve_is_refused(checkpoint, bridge, plain):
    scores = scores_for(bridge)
    tokens = torch.arange(5, 25).repeat(2)[None]
    with pytest.raises(ValueError, match=r"Bloom.*attention in a way of its own"):
        lt.compress(lt.load(checkpoint("bloom"), device="cpu"), scores, keep=0.5)
    filled = plain(tokens).past_key_values
    with lt.compress(plain, scores, keep=0.5):
        for options, cause in [
            ({"cache_implementation": "static"}, "static"),
            ({"prompt_lookup_num_tokens": 3}, "prompt-lookup|a cache that can be cropped"),
            ({"assistant_model": plain_model(checkpoint("llama", seed=1))}, "assisted|be cropped"),
        ]:
            with pytest.raises(ValueError, match=cause):
                plain.generate(tokens, do_sample=False, max_new_tokens=6, **options)
        with pytest.raises(ValueError, match="filled outside"):
            plain(tokens, past_key_values=filled)
        with pytest.raises(ValueError, match="packed"):
            plain(tokens, position_ids=tokens - 5)
        with pytest.raises(ValueError, match="already"), lt.compress(plain, scores, keep=1):
            pass
        ours = plain(tokens).past_key_values
    with pytest.raises(ValueError, match="only in the block"):
        plain(tokens, past_key_values=ours)
    with lt.compress(bridge, scores, keep=0.5):
        with pytest.raises(ValueError, match="outside the block"):
            lt.score_heads(bridge, FIT)
        with pytest.raises(ValueError, match="hook_pattern cannot run"):
            bridge.run_with_hooks(tokens, fwd_hooks=[("blocks.1.attn.hook_pattern", print)])


def test_a_hooked_transformer_is_refused(llama):
    if checked_view(llama).backend.kind == "bridge":
        pytest.skip("needs a HookedTransformer")
    with pytest.raises(ValueError, match="HookedTransformer"):
        lt.compress(llama, scores_for(llama), keep=0.5)
