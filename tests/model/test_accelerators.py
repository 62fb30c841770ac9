"""Every public function gives the CPU's numbers on CUDA, on MPS and on two GPUs.

Each runs on a simulated device, which shows faults of placement and counts waits and copies. Where
there is a real one, it runs there too.
"""

import functools
import inspect
import re
from contextlib import nullcontext

import pandas as pd
import pytest
import torch
from cases import FIT, HELD_OUT, ROME, assert_close
from public_calls import CALLS, HEADS, PROMPT, sudoku_calls
from simulated_device import simulated

import locos_tl as lt
from locos_tl import circuits, maths, sudoku, transport

pytestmark = pytest.mark.filterwarnings("ignore")

TWO_GPUS = dict.fromkeys(["model.embed_tokens", "model.rotary_emb", "model.layers.0"], "cuda:0")
TWO_GPUS |= dict.fromkeys(["model.layers.1", "model.layers.2", "model.norm"], "cuda:1")
TWO_GPUS |= {"lm_head": "cuda:0"}
PLACES = {  # what is simulated, whether it is really there, and how to load onto it
    "CUDA": (("cuda", 1), torch.cuda.is_available(), {"device": "cuda"}),
    "MPS": (("mps", 1), torch.backends.mps.is_available(), {"device": "mps"}),
    "two GPUs": (("cuda", 2), torch.cuda.device_count() > 1, {"device_map": TWO_GPUS}),
}
NO_DEVICE = {"Capture", "Detector", "Head", "HeadScores", "SupportProbe", "Task", "Trial", "Trials"}
NO_DEVICE |= {"compare", "read_trials", "make_puzzles", "read_puzzles", "trace"}


def on(place):
    (kind, count), is_real, _ = PLACES[place]
    return nullcontext() if is_real else simulated(kind, count=count)


def assert_same(got, want, tolerance=2e-3):
    if isinstance(want, (pd.DataFrame, pd.Series)):
        pd.testing.assert_frame_equal(
            pd.DataFrame(got), pd.DataFrame(want), atol=tolerance, rtol=tolerance
        )
    elif isinstance(want, (torch.Tensor, float)):
        assert_close(
            torch.as_tensor(got).cpu().nan_to_num(), torch.as_tensor(want).nan_to_num(), tolerance
        )
    elif isinstance(want, dict):
        assert_same(list(got.values()), list(want.values()), tolerance)
    elif isinstance(want, (list, tuple)):
        for pair in zip(got, want, strict=True):
            assert_same(*pair, tolerance)
    else:
        assert got == want


@pytest.fixture(scope="session")
def loaded(checkpoint):
    """A simulated tensor keeps its label between blocks."""

    @functools.cache
    def load(family, place):
        return lt.load(checkpoint(family), **PLACES[place][2] if place else {"device": "cpu"})

    return load


def test_no_public_name_is_left_out():
    modules = (lt, maths, circuits, transport, sudoku)
    public = {name for x in modules for name in x.__all__ if callable(getattr(x, name))}
    of_sudoku = set(re.findall(r"sudoku\.(\w+)", inspect.getsource(sudoku_calls)))
    assert public - set(CALLS) - of_sudoku - NO_DEVICE == {"load", "load_model", "train"}


@pytest.mark.parametrize("name", CALLS)
def test_every_function(loaded, name):
    want = CALLS[name](loaded("llama", None))
    for place in PLACES:
        with on(place):
            assert_same(CALLS[name](loaded("llama", place)), want)


@pytest.mark.parametrize("family", ["gemma2", "gpt2", "qwen3_moe", "qwen3_5_text"])
def test_other_families(loaded, family, monkeypatch):
    histogram = torch.histc  # of whole numbers, which only a real GPU can make
    monkeypatch.setattr(torch, "histc", lambda x, **options: histogram(x.float(), **options))
    monkeypatch.setattr("public_calls.HEADS", ["L1H1", "L1H0"])
    for name in ("score_heads", "generate", "compress", "cite"):
        want = CALLS[name](loaded(family, None))
        with on("CUDA"):
            assert_same(CALLS[name](loaded(family, "CUDA")), want)


def test_sudoku(tmp_path):
    """Trained on one device, and studied on the other. MPS refuses all that CUDA does."""
    with on("CUDA"):
        sudoku.train(tmp_path, size=4, steps=1, batch_size=2, device="cuda", progress=False)
    want = sudoku_calls(sudoku.load_model(tmp_path, device="cpu"))
    with on("MPS"):
        assert_same(sudoku_calls(sudoku.load_model(tmp_path, device="mps")), want)


@pytest.mark.parametrize("place", PLACES)
def test_bfloat16(checkpoint, loaded, place):
    want = CALLS["attribute"](loaded("llama", None))
    with on(place):
        model = lt.load(checkpoint("llama"), dtype="bfloat16", **PLACES[place][2])
        assert_same(CALLS["attribute"](model), want, 0.15)


def _in_a_small_cache(model, count):
    with lt.compress(model, keep=0.6):
        DECODING["attend"](model, count)


EVERY_LAYER = ["L0H0", "L1H1", "L2H0"]
DECODING = {
    "plain": lambda model, count: lt.generate(model, PROMPT, max_new_tokens=count),
    "attend": lambda model, count: lt.generate(
        model, PROMPT, context=ROME, heads=EVERY_LAYER, max_new_tokens=count
    ),
    "adacad": lambda model, count: lt.generate(model, PROMPT, context=ROME, max_new_tokens=count),
    "decore": lambda model, count: lt.generate(
        model, PROMPT, heads=EVERY_LAYER, method="decore", max_new_tokens=count
    ),
    "compress": _in_a_small_cache,
    "cache_curve": lambda model, count: lt.cache_curve(
        model, FIT[:1], keep=[0.6], controls=[], max_new_tokens=count
    ),
    "sweep": lambda model, count: lt.ablation_curve(
        model,
        HELD_OUT[1:],
        {"x": EVERY_LAYER},
        k=[3],
        mode="zero",
        controls=[],
        max_new_tokens=count,
    ),
}


def _ablated(model, count):
    with lt.ablate(model, EVERY_LAYER, mode="zero"), lt.scale(model, HEADS, 2):
        DECODING["plain"](model, count)


@pytest.mark.skipif(torch.cuda.is_available(), reason="counts on the simulated device")
@pytest.mark.parametrize("name", [*DECODING, "ablate"])
@pytest.mark.parametrize("family", ["llama", "gemma3_text"])
def test_the_host_waits_at_most_four_times_a_token(loaded, family, name, monkeypatch):
    monkeypatch.setattr("locos_tl.model.text.tokenizer.Tokenizer.stop_tokens", frozenset())
    monkeypatch.setattr("locos_tl.model.text.reply.Reply._ends_with", lambda *_: False)
    waits = []
    with simulated("cuda") as device:
        model = loaded(family, "CUDA")
        for count in (1, 2, 10):
            device.reset()
            DECODING.get(name, _ablated)(model, count)
            waits.append(device.counts["reads"] + device.counts["uploads"])
    assert 0 < (waits[2] - waits[1]) / 8 <= 4, device.sites.most_common(8)


@pytest.mark.skipif(torch.cuda.is_available(), reason="counts on the simulated device")
def test_weights_stay_on_the_device_and_a_change_is_noticed(checkpoint):
    def identity():
        return lt.compress(model, keep=1).meta["identity"]["weights"]

    with simulated("cuda") as device:
        model = lt.load(checkpoint("llama"), device="cuda")
        first = identity()
        device.reset()
        assert identity() == first
        lt.cite(model, "It is.", " So")
        assert device.counts["reads bytes"] < model.blocks[0].attn.W_O.nbytes / 2
        weight = model.blocks[1].mlp.out.weight.data
        weight[3, 4] = weight[3, 4].nextafter(weight[3, 4] + 1)
        second = identity()
        weight[:, :2] = weight[:, :2].flip(1)
        assert len({first, second, identity()}) == 3
