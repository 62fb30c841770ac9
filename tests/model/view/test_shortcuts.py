"""The shortcuts lean on other libraries' private parts. Each gives the plain path's numbers, and
one that stops doing so is dropped."""

import weakref
from dataclasses import replace
from unittest.mock import patch

import pytest
import tiny
import torch
from cases import FIT, assert_close

import locos_tl as lt
from locos_tl.heads import Marks
from locos_tl.model.checking.self_check import checked_view
from locos_tl.model.running.batch import Batching, stacked
from locos_tl.model.running.cached_batch import CachedBatch
from locos_tl.model.view import wiring
from locos_tl.model.view.wiring import Shortcuts

TOKENS = list(range(10, 310))


@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_the_shortcuts_verify_where_they_should(models, family):
    view = checked_view(models(family))
    assert view.wiring.shortcuts.skip_layers
    if view.backend.kind == "bridge" and family not in ("gpt2", "gpt_neox"):
        assert view.wiring.shortcuts.fuse_attention


@pytest.mark.parametrize("family", ["llama", "gemma3_text"])
@pytest.mark.parametrize(
    "shortcuts",
    [
        Shortcuts(fuse_attention=True),
        Shortcuts(onednn_products=torch.backends.mkldnn.is_available()),
    ],
)
def test_reading_in_pieces_gives_the_logits_of_one_pass(checkpoint, family, shortcuts):
    model = lt.load(checkpoint(family), device="cpu")
    view = checked_view(model)
    view.wiring = replace(view.wiring, shortcuts=shortcuts)
    want = model(torch.tensor([TOKENS]))[0].detach()
    cached = CachedBatch.empty(view, Batching(), [Marks(1)])
    cached.feed([TOKENS[:40]])
    assert_close(cached.feed([TOKENS[40:290]], range(250))[0], want[40:290])
    batch = stacked([cached, cached.row(0, 100)], room=3)
    for step in range(5):  # in place, and then past the room
        logits = batch.feed([[TOKENS[290 + step]], [TOKENS[100 + step]]], [0])
        assert_close(logits[:, 0], want[[290 + step, 100 + step]])


def test_decoding_writes_into_the_room_and_leaves_its_source_alone(checkpoint):
    view = checked_view(lt.load(checkpoint("llama"), device="cpu"))
    cached = CachedBatch.empty(view, Batching(), [Marks(1)])
    cached.feed([TOKENS[:20]])
    source = cached.past[0][0].clone()
    batch = stacked([cached.row(0, 10)], room=4)
    address = batch.past[0][0].data_ptr()
    batch.feed([[5, 6, 7]])
    assert batch.past[0][0].data_ptr() == address
    assert torch.equal(cached.past[0][0], source)


def test_onednn_is_given_only_whole_weights():
    whole = torch.nn.Linear(64, 64)
    sliced = torch.nn.Linear(64, 64)
    sliced.weight.data = torch.zeros(64, 192)[:, :64].T
    with wiring.onednn_products([whole, sliced]):
        assert ["forward" in vars(layer) for layer in (whole, sliced)] == [True, False]


def off_by_a_little(function):
    return lambda *arguments: function(*arguments) * 1.2


def gone(function):
    def fail(*_):
        raise AttributeError("a private part has been renamed")

    return fail


@pytest.mark.parametrize("spoil", [off_by_a_little, gone])
@pytest.mark.parametrize("kernel", ["_causal", "_in_blocks", "_grouped"])
def test_the_self_check_drops_a_broken_shortcut(checkpoint, monkeypatch, spoil, kernel):
    def results():
        model = lt.load(checkpoint("llama"), device="cpu")
        scores = lt.score_heads(model, FIT, teacher_force=True, chunk_size=16)["locos"]
        return checked_view(model).wiring.shortcuts.fuse_attention, scores.values

    was_used, want = results()
    monkeypatch.setattr(wiring, kernel, spoil(getattr(wiring, kernel)))
    is_used, got = results()
    assert (was_used, is_used) == (True, False)
    assert_close(got, want)


def test_a_last_pass_keeps_no_second_cache_even_for_its_gradient(checkpoint):
    view = checked_view(lt.load(checkpoint("llama"), device="cpu"))
    cached = CachedBatch.empty(view, Batching(), [Marks(1)])
    cached.feed([TOKENS[:290]])
    joined = []

    def watching(attend):
        def watch(q, k, *rest):
            joined.append(weakref.ref(k.untyped_storage()))
            return attend(q, k, *rest)

        return watch

    def gradient(last):
        joined.clear()
        copy = cached.repeat(1)
        logits = copy.feed([TOKENS[290:]], [9], gradients=True, last=last)
        alive = sum(storage() is not None for storage in joined)
        return alive, torch.autograd.grad(logits[0, 0, 5], view.model.embed.W_E)[0]

    with patch.object(wiring, "_grouped", watching(vars(wiring)["_grouped"])):
        kept, want = gradient(last=False)
        still_kept, got = gradient(last=True)
    assert kept == 3
    assert still_kept <= 1
    assert_close(got, want)
