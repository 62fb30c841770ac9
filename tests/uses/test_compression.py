"""`compress` against a plain pass under the same mask, and its rule against the definition."""

import copy
import gc
import weakref
from contextlib import ExitStack

import oracle
import peft
import pytest
import tiny
import torch
import transformers
from cases import FIT, MILL, ROAD, ROME, assert_close, hooks_on
from masked import masked_logits
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

import locos_tl as lt
from locos_tl.model.checking.self_check import checked_view
from locos_tl.model.small_cache import row as row_module
from locos_tl.model.small_cache.batch import SteeredRows
from locos_tl.model.small_cache.row import CacheRow
from locos_tl.model.view.model_view import ModelView

SERVED = [*tiny.FAMILIES, *tiny.OTHERS, *tiny.SCALED, *tiny.HYBRIDS]
SERVED = [family for family in SERVED if family not in ("olmo", "bloom", "mamba")]
LIMITS = {"sink": 2, "recent": 5}
PROMPT = f"{MILL}{ROME} {ROAD}Noor speaks"
GREEDY = {"do_sample": False, "max_new_tokens": 11, "min_new_tokens": 11}
WITH_LOGITS = {"output_logits": True, "return_dict_in_generate": True}
TOKENS = torch.randint(5, 300, (2, 200), generator=torch.Generator().manual_seed(0))
ENTRY = 2 * 8 * 4  # bytes of a key and a value in the tiny Llama, which has six groups


@pytest.fixture(autouse=True)
def rows(monkeypatch):
    """Every row that is made, with a note of its drops."""
    made = []
    start = CacheRow.__init__

    def noting(row, *given):
        start(row, *given)
        row.drops = {}
        made.append(row)

    monkeypatch.setattr(CacheRow, "__init__", noting)
    monkeypatch.setattr(row_module, "_BLOCK", 9)
    return made


def plain_model(folder, attention="eager"):
    return transformers.AutoModelForCausalLM.from_pretrained(folder, attn_implementation=attention)


def last_logits(model, tokens, cache, **options):
    return model(tokens, past_key_values=cache, **options).logits[:, -1]


@pytest.fixture(scope="module")
def bridge(checkpoint):
    return lt.load(checkpoint("llama"), device="cpu")


@pytest.fixture(scope="module")
def plain(checkpoint):
    return plain_model(checkpoint("llama"), "sdpa")


@pytest.mark.parametrize("family", SERVED)
def test_the_logits_are_those_of_the_mask(checkpoint, family, rows, monkeypatch):
    """Of a plain model's padded batch, past a second drop; and a bridge keeps the same."""
    model = lt.load(checkpoint(family), device="cpu")
    plain = plain_model(checkpoint(family))
    tokens = model.tokenizer.encode(PROMPT)
    prompts = [tokens, tokens[:17], tokens[:3]]
    batch = model.tokenizer.pad({"input_ids": prompts}, padding_side="left", return_tensors="pt")
    with lt.compress(plain, keep=0.5, **LIMITS):
        out = plain.generate(**batch, **GREEDY, **WITH_LOGITS)
    got = torch.stack(out.logits, dim=1)
    said = out.sequences[:, len(tokens) :].tolist()
    tolerance = 3e-4 if family == "qwen3_next" else 1e-4
    for number, (prompt, row) in enumerate(zip(prompts, rows[-3:], strict=True)):
        assert min(row.drops) == len(prompt) < max(row.drops)
        want = masked_logits(checkpoint(family), prompt + said[number][:-1], row.drops)
        assert_close(got[number], want[len(prompt) - 1 :], tolerance)
    whole = plain(out.sequences[:1, :-1]).logits[0, len(tokens) - 1 :]
    assert not torch.allclose(got[0], whole, atol=1e-2)

    kept = rows[-3].drops[len(tokens)]
    monkeypatch.setattr(ModelView, "batch_tokens", 14)  # so that the MLPs read in pieces
    with lt.compress(model, keep=0.5, **LIMITS):
        reply = lt.generate(model, PROMPT, max_new_tokens=4)
    assert str(rows[-1].drops[len(tokens)]) == str(kept)
    assert model.tokenizer.decode(said[0]).startswith(reply.rstrip("�"))


@pytest.mark.parametrize("family", ["llama", "olmo2", "gpt2"])
@torch.no_grad()
def test_what_is_kept_is_what_heads_write_most_from(checkpoint, family, rows):
    plain = oracle.Plain(checkpoint(family))
    tokens = TOKENS[0].tolist()
    output, seen = plain.run(tokens)
    worth = {}
    for layer, pattern in enumerate(output.attentions):
        projection, by_head = plain.projection(layer, "v")
        values = by_head(seen[projection][1])
        size = plain.n_heads // values.shape[1]
        stream = seen[plain.layers[layer]][0][0].norm(dim=-1)
        if plain.post_norms:
            before, after = seen[plain.layers[layer].post_attention_layernorm]
            stream *= before[0].norm(dim=-1) / after[0].norm(dim=-1)
        for group in range(values.shape[1]):
            own = torch.zeros(200)
            for head in range(group * size, (group + 1) * size):
                written = (values[:, group] @ plain.W_O(layer)[head]).norm(dim=-1)
                own += (pattern[0, head] * written / stream[:, None])[-32:].amax(0) / size
            for at in range(2, 195):
                worth[layer, group, at] = float(own[max(0, at - 7) : at + 8].max())
    with lt.compress(plain.model, keep=0.4, **LIMITS):
        plain.model(TOKENS[:1])
    kept = {
        (layer, group, at)
        for layer, groups in rows[-1].kept().items()
        for group, positions in enumerate(groups)
        for at in positions.tolist()
    }
    n_groups = len(worth) // 193
    assert len(kept) == int(n_groups * (0.4 * 208 - 8 - 1))
    assert len(kept - set(worth)) == 7 * n_groups
    dropped = max(x for key, x in worth.items() if key not in kept)
    assert min(x for key, x in worth.items() if key in kept) >= dropped * (1 - 1e-4)


@torch.no_grad()
def test_the_bytes_are_really_gone_and_never_all_there(plain, rows):
    tokens = torch.arange(640)[None] % 300
    whole = 640 * 6 * ENTRY
    with lt.compress(plain, keep=0.1, **LIMITS) as small:
        assert small.nbytes == 0
        after_each_layer = []
        with ExitStack() as stack:
            for block in plain.model.layers:
                stack.enter_context(
                    block.register_forward_hook(lambda *_: after_each_layer.append(rows[-1].nbytes))
                )
            cache = plain(tokens).past_key_values
        assert 0.08 * whole < small.nbytes <= 0.1 * whole
        assert max(after_each_layer) <= 0.11 * whole
        groups = [group for held in rows[-1].layers.values() for group in held.groups]
        assert len({group.length for group in groups}) > 1
        assert sum(x.pairs.untyped_storage().nbytes() for x in groups) <= 0.1 * 648 * 6 * ENTRY
        alive = weakref.ref(rows.pop())
        del cache
        gc.collect()
        assert alive() is None
    assert small.to_frame()["entries"].sum() * ENTRY == small.nbytes
    [drawn] = small.plot().data
    assert (drawn.z.sum() * ENTRY, drawn.zmax) == (small.nbytes, drawn.z.max())
    assert "first 2 and the last 5" in repr(small)


@torch.no_grad()
def test_a_long_reply_stays_within_the_budget(plain):
    with lt.compress(plain, keep=0.25, **LIMITS) as small:
        cache = plain(TOKENS[:1, :100]).past_key_values
        for length in range(101, 200):
            plain(TOKENS[:1, length, None], past_key_values=cache)
            assert 0.17 <= small.nbytes / (length * 6 * ENTRY) <= 0.25


@pytest.mark.parametrize(("family", "attention"), [("llama", "sdpa"), ("gemma2", "eager")])
def test_keeping_everything_changes_nothing(checkpoint, family, attention):
    plain = plain_model(checkpoint(family), attention)
    want = plain.generate(TOKENS[:, :40], **GREEDY, **WITH_LOGITS).logits
    with lt.compress(plain, keep=1, **LIMITS):
        got = plain.generate(TOKENS[:, :40], **GREEDY, **WITH_LOGITS).logits
    assert_close(torch.stack(got), torch.stack(want), 1e-5)


@pytest.mark.parametrize("family", ["llama", "gpt2", "gemma3_text", "qwen3_5_text"])
def test_a_later_turn_is_answered_as_if_it_had_been_there(checkpoint, family):
    """In another block, after inference mode, and with padding between the turns."""
    plain = plain_model(checkpoint(family))
    mask = torch.ones(2, 60, dtype=torch.long)
    mask[1, :7] = 0
    with lt.compress(plain, keep=0.5, **LIMITS), torch.inference_mode():
        first = plain.generate(TOKENS[:, :60], attention_mask=mask, **GREEDY, **WITH_LOGITS)
    tokens = torch.cat([first.sequences, TOKENS[:, 100:110]], dim=1)
    mask = torch.cat([mask, torch.ones(2, 21, dtype=torch.long)], dim=1)
    mask[0, 71:74] = 0
    how = {"attention_mask": mask, **GREEDY, **WITH_LOGITS}
    with lt.compress(plain, keep=0.5, **LIMITS):
        want = plain.generate(tokens, **how)
        got = plain.generate(tokens, past_key_values=first.past_key_values, **how)
    assert_close(torch.stack(got.logits), torch.stack(want.logits))


@torch.no_grad()
def test_a_later_turn_gets_its_own_positions_with_or_without_rereading(checkpoint, plain, rows):
    embedded = plain.get_input_embeddings()(TOKENS[:1, 60:80])
    exact = plain(TOKENS[:1, :80], output_hidden_states=True)
    with lt.compress(plain, keep=0.5, **LIMITS):
        cache = plain(TOKENS[:1, :60]).past_key_values
        got = plain(inputs_embeds=embedded, past_key_values=cache, output_hidden_states=True)
    assert cache.get_seq_length() == 80
    assert_close(got.logits, exact.logits[:, 60:])
    assert_close(got.hidden_states[1], exact.hidden_states[1][:, 60:])
    with lt.compress(plain, keep=0.5, reread=False, **LIMITS):
        cache = plain(TOKENS[:1, :60]).past_key_values
        got = plain(TOKENS[:1, 60:80], past_key_values=cache)
    want = masked_logits(checkpoint("llama"), TOKENS[0, :80].tolist(), rows[-1].drops)
    assert_close(got.logits[0], want[60:])


@torch.no_grad()
def test_rows_can_be_copied_repeated_selected_and_reset(plain):
    new = torch.tensor([[7], [8], [9], [10]])
    with lt.compress(plain, keep=0.4, **LIMITS):

        def alone(row, token):
            cache = plain(TOKENS[None, row]).past_key_values
            last_logits(plain, token[None], cache)
            return last_logits(plain, token[None] + 20, cache)

        want = torch.cat([alone(row, token) for row, token in zip([0, 0, 1, 1], new, strict=True)])
        with torch.inference_mode():
            cache = plain(TOKENS).past_key_values
        twin = copy.deepcopy(cache)
        cache.batch_repeat_interleave(2)
        last_logits(plain, new, cache)
        last_logits(plain, new[1:3], twin)
        cache.batch_select_indices(torch.tensor([3, 0]))
        assert_close(last_logits(plain, new[[3, 0]] + 20, cache), want[[3, 0]])
        assert_close(last_logits(plain, new[1:3] + 20, twin), want[1:3])
        cache.reset()
        assert cache.get_seq_length() == 0
        assert_close(last_logits(plain, TOKENS[:1], cache), plain(TOKENS[:1]).logits[:, -1])


@pytest.mark.parametrize(
    "options",
    [
        {"num_beams": 3, "num_return_sequences": 3, "length_penalty": 0},
        {"do_sample": True, "num_return_sequences": 2},
        {"prefill_chunk_size": 16},
    ],
)
@torch.no_grad()
def test_other_ways_of_decoding_match_a_pass_a_token(plain, options):
    torch.manual_seed(0)
    with lt.compress(plain, keep=0.5, **LIMITS):
        out = plain.generate(TOKENS[:1, :60], **GREEDY | WITH_LOGITS | options)
        for number, sequence in enumerate(out.sequences):
            cache = transformers.DynamicCache()
            pieces = [sequence[:60], *sequence[60:-1, None]]
            beams = out.beam_indices[number] if "num_beams" in options else [number] * 11
            for piece, logits, beam in zip(pieces, out.logits, beams, strict=True):
                assert_close(logits[beam], last_logits(plain, piece[None], cache)[0])


def test_gradients_flow_through_a_reply(plain):
    with lt.compress(plain, keep=1):
        cache = plain(TOKENS[:1, :30]).past_key_values
        got = sum(last_logits(plain, TOKENS[:1, [at]], cache).sum() for at in (30, 31))
    want = plain(TOKENS[:1, :32]).logits[:, 30:].sum()
    weight = plain.model.layers[0].self_attn.k_proj.weight
    assert_close(*(torch.autograd.grad(x, weight)[0] for x in (got, want)), 1e-3)


def test_an_adapter_counts_as_if_it_were_merged(checkpoint):
    torch.manual_seed(0)
    config = peft.LoraConfig(target_modules=["o_proj", "v_proj"], init_lora_weights=False)
    adapted = peft.get_peft_model(plain_model(checkpoint("llama")), config).eval()
    found = []
    for model in (adapted, copy.deepcopy(adapted).merge_and_unload()):
        with lt.compress(model, keep=0.3, **LIMITS):
            found.append(torch.stack(model.generate(TOKENS, **GREEDY, **WITH_LOGITS).logits))
    assert_close(*found)


def test_the_bridges_own_generate(bridge, plain):
    how = {"do_sample": False, "max_new_tokens": 6}
    with lt.compress(plain, keep=0, **LIMITS):
        want = plain.generate(TOKENS[:1], **how)
    with lt.compress(bridge, keep=0, **LIMITS):
        assert torch.equal(bridge.generate(TOKENS[:1], **how, verbose=False), want)
    assert not torch.equal(plain.generate(TOKENS[:1], **how), want)


@pytest.mark.parametrize("family", ["llama", "gemma3_text", "qwen3_5_text"])
@pytest.mark.parametrize("hooked", [False, True])
def test_steering_is_that_of_the_masked_model(checkpoint, family, hooked, monkeypatch):
    """Also under a hook of the user's, where each token takes a pass over the whole sequence."""
    model = lt.load(checkpoint(family), device="cpu")
    steps = []
    step = SteeredRows.step

    def noted(batch, tokens):
        logits = step(batch, tokens)
        steps.append((tokens[0], logits[0], vars(batch)["_batches"][0].rows[0]))
        return logits

    monkeypatch.setattr(SteeredRows, "step", noted)
    monkeypatch.setattr("locos_tl.model.text.tokenizer.Tokenizer.stop_tokens", frozenset())
    if hooked:
        model.add_hook("blocks.0.hook_resid_pre", lambda x, hook: x)
    with lt.compress(model, keep=0.6, **LIMITS):
        lt.generate(model, PROMPT, context=ROME, heads=[(1, 3)], strength=3, max_new_tokens=11)
    model.reset_hooks()
    prompt, context = oracle.Plain(checkpoint(family)).encode(lt.Trial(PROMPT, ROME, "x"))
    tokens = prompt[:-1] + [token for token, _, _ in steps]
    emphasis = torch.zeros(len(tokens)).index_fill(0, torch.tensor(context), 3)

    def added(layer, head, at):
        return emphasis * ((layer, head) == (1, 3) and at >= len(prompt) - 1)

    want = masked_logits(checkpoint(family), tokens, steps[-1][2].drops, added)
    assert_close(torch.stack([logits for _, logits, _ in steps]), want[len(prompt) - 1 :])
    assert hooks_on(model) == {}


def test_the_model_is_as_it_was_and_no_other_is_touched(plain):
    tokens = torch.arange(40)[None]
    other = copy.deepcopy(plain)
    want = plain(tokens).logits

    def state():
        parts = [{**vars(x), "hooks": dict(vars(x)["_forward_pre_hooks"])} for x in plain.modules()]
        return parts, dict(vars(plain.config)), dict(ALL_ATTENTION_FUNCTIONS)

    before = state()
    small = lt.compress(plain, keep=0, **LIMITS)
    for _ in range(2):
        with pytest.raises(KeyError), small:
            assert torch.equal(other(tokens).logits, want)
            assert not torch.equal(
                plain.generate(tokens, **GREEDY), other.generate(tokens, **GREEDY)
            )
            raise KeyError
        assert state() == before
    assert torch.equal(plain(tokens).logits, want)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"keep": 1.5}, "from 0 to 1"),
        ({"keep": -0.1}, "from 0 to 1"),
        ({"keep": float("nan")}, "keep"),
        ({"keep": [0.5]}, "keep"),
        ({"recent": 0}, "recent"),
        ({"sink": -1}, "sink"),
        ({"model": "gpt2"}, "Expected"),
    ],
)
def test_bad_arguments(bridge, options, cause):
    with pytest.raises(ValueError, match=cause):
        lt.compress(**{"model": bridge, "keep": 0.5} | options)


def test_what_it_cannot_serve_is_refused(checkpoint, bridge, plain):
    tokens = torch.arange(5, 25).repeat(2)[None]
    with pytest.raises(ValueError, match=r"Bloom.*attention in a way of its own"):
        lt.compress(lt.load(checkpoint("bloom"), device="cpu"), keep=0.5)
    filled = plain(tokens).past_key_values
    with lt.compress(plain, keep=0.5):
        for options, cause in [
            ({"cache_implementation": "static"}, "static"),
            ({"output_attentions": True}, "output_attentions"),
            ({"prompt_lookup_num_tokens": 3}, "prompt-lookup|a cache that can be cropped"),
            ({"assistant_model": plain_model(checkpoint("llama", seed=1))}, "assisted|be cropped"),
        ]:
            with pytest.raises(ValueError, match=cause):
                plain.generate(tokens, do_sample=False, max_new_tokens=6, **options)
        with pytest.raises(ValueError, match="filled outside"):
            plain(tokens, past_key_values=filled)
        with pytest.raises(ValueError, match="packed"):
            plain(tokens, position_ids=tokens - 5)
        with pytest.raises(ValueError, match="already"), lt.compress(plain, keep=1):
            pass
        ours = plain(tokens).past_key_values
    with pytest.raises(ValueError, match="only inside a compress block"):
        plain(tokens, past_key_values=ours)
    other = plain_model(checkpoint("llama", seed=1))
    with lt.compress(other, keep=0.5), pytest.raises(ValueError, match="another model"):
        other(tokens, past_key_values=ours)
    with lt.compress(bridge, keep=0.5):
        with pytest.raises(ValueError, match="outside the block"):
            lt.score_heads(bridge, FIT)
        with pytest.raises(ValueError, match="hook_pattern cannot run"):
            bridge.run_with_hooks(tokens, fwd_hooks=[("blocks.1.attn.hook_pattern", print)])


def test_a_hooked_transformer_is_refused(llama):
    if checked_view(llama).backend.kind == "bridge":
        pytest.skip("needs a HookedTransformer")
    with pytest.raises(ValueError, match="HookedTransformer"):
        lt.compress(llama, keep=0.5)
