"""Where a head looks and why, against the attention of `transformers` under real swaps."""

import numpy as np
import pytest
import tiny
import torch
from cases import assert_close, task_for
from conftest import BACKENDS
from oracle import Plain, PlainPair

import locos_tl as lt

HYBRIDS = [] if "hooked" in BACKENDS else ["qwen3_5_text", "lfm2"]


def attention(pair, run, layer, head):
    return pair.plain.run(pair.ids[run])[0].attentions[pair.plain.attention_layers.index(layer)][
        0, head
    ]


def index_of(name):
    return int(name.rpartition("(")[2].removesuffix(")"))


def watched(model, plain):
    """A late head, its tables, and its preference as the tables define it."""
    task = task_for(model, [1])
    pair = PlainPair(plain, task)
    layer = plain.attention_layers[-1]
    found = lt.inspect_head(model, (layer, 2), task)
    looks = found.looks()
    query, key = (index_of(looks[column][0]) for column in ("position", "key"))
    clean, corrupted = (attention(pair, run, layer, 2)[query] for run in ("clean", "corrupted"))
    keys = [index_of(name) for name in looks["key"]]
    assert_close(
        looks[["clean", "corrupted"]].to_numpy().T.copy(), torch.stack([clean, corrupted])[:, keys]
    )
    assert key == 1 + clean[1:].argmax()

    gains = (corrupted - clean).masked_fill(clean == 0, -2)
    gains[key] = -2

    def preference(run):
        row = attention(pair, run, layer, 2)[query]
        return float((row[key] / row[gains.argmax()]).log())

    return pair, layer, found.why().set_index("sender"), preference


@pytest.mark.parametrize("family", [*tiny.FAMILIES, "gemma2", "granite", "cohere", *HYBRIDS])
def test_the_parts_add_up_to_the_change_of_the_preference(checkpoint, family):
    model = lt.load(checkpoint(family), device="cpu")
    _, _, why, preference = watched(model, Plain(checkpoint(family)))
    whole = preference("clean") - preference("corrupted")
    assert why.sum().sum() == pytest.approx(whole, abs=1e-3)
    assert why.loc["remainder"].abs().max() < 0.4 * why.abs().sum().max()


@pytest.mark.parametrize("family", ["llama", "qwen3", "gemma3_text", "olmo3"])
def test_a_part_is_what_really_swapping_that_sender_does(models, checkpoint, family):
    pair, layer, why, preference = watched(models(family), Plain(checkpoint(family)))
    senders = list(why.index[:-2])
    for path, index in (("q", 2), ("k", 1)):
        swapped = []
        for sender in senders:
            with pair.moved("clean", sender, layer, path, index, -1):
                swapped.append(preference("clean"))
        want = preference("clean") - np.array(swapped)
        got = why[path][senders].to_numpy()
        assert np.corrcoef(got, want)[0, 1] > 0.9  # a real swap also changes the norms' scales
        assert 0.6 < np.linalg.norm(got) / np.linalg.norm(want) < 1.6


def test_with_the_scale_frozen_a_part_is_exactly_that_swap(llama, checkpoint):
    pair, layer, why, preference = watched(llama, Plain(checkpoint("llama")))
    block = pair.plain.layers[layer]
    stream = pair.seen["clean"][block][0][0]
    for path in "qk":
        projection = getattr(block.self_attn, f"{path}_proj")
        for sender in ("embed", "L0H1", "MLP1"):
            change = pair.write(sender, "clean") - pair.write(sender, "corrupted")
            rows = [
                pair.plain.frozen(block.input_layernorm, *x)
                for x in zip(change, stream, strict=True)
            ]
            shift = torch.stack(rows)
            with projection.register_forward_pre_hook(lambda _, x, shift=shift: x[0] - shift):
                swapped = preference("clean")
            assert why[path][sender] == pytest.approx(preference("clean") - swapped, abs=1e-4)


def test_batches_and_an_idle_hook_change_nothing(llama):
    task = task_for(llama, positions={"sign": ["#", "?", "!"], "END": -1})

    def tables(hooks=(), **options):
        with llama.hooks(hooks):
            found = lt.inspect_head(llama, "L2H0", task, verify=0, **options)
        return [*found.looks()["corrupted"], *found.why().set_index("sender").sort_index().stack()]

    assert_close(tables(batch_size=1), tables(), 1e-3)
    assert_close(tables([("blocks.0.hook_mlp_out", lambda x, hook: None)]), tables(), 1e-3)


@pytest.mark.download
def test_on_gpt2_the_published_heads_do_the_pointing():
    model = lt.load("openai-community/gpt2", device="cpu")
    mover = lt.inspect_head(model, "L9H9", lt.make_task(model, "ioi", n=4))
    assert tuple(mover.looks().iloc[0, :2]) == ("END", "IO")
    assert set(mover.why().nlargest(3, "q")["sender"]) == {"L8H6", "L8H10", "L7H9"}
    induction = lt.inspect_head(model, "L5H5", lt.make_task(model, "induction", n=4))
    assert induction.why().nlargest(1, "k")["sender"].item() == "L4H11"


def test_all_pairs_compare_the_same_two_names(smol):
    """Both cities come before the question, so their keys cannot differ. In one of these pairs the
    head's attention grows most at a later token."""
    asked, _ = lt.make_task(smol, "lookup", n=32).split()
    why = lt.inspect_head(smol, "L23H4", asked[:8], position="END").why()
    assert why["k"].abs().max() < 1e-4 < why["q"].max()
