"""Where `load` puts a model, in which dtype, and what it refuses before loading it."""

import json
import shutil
from pathlib import Path

import pytest
import torch
import transformers
from cases import FIT, assert_close
from simulated_device import simulated
from torch.nn.functional import scaled_dot_product_attention

import locos_tl as lt
from locos_tl.heads import Marks
from locos_tl.model.checking.self_check import checked_view
from locos_tl.model.running.batch import Batching
from locos_tl.model.running.cached_batch import CachedBatch
from locos_tl.model.view import devices
from locos_tl.model.view.devices import out_of_memory

pytestmark = pytest.mark.skipif(
    torch.cuda.is_available() or torch.backends.mps.is_available(), reason="simulates its devices"
)


@pytest.fixture
def edited(checkpoint, tmp_path):
    def with_settings(**settings):
        folder = shutil.copytree(checkpoint("llama"), tmp_path / "model")
        config = json.loads((folder / "config.json").read_text())
        (folder / "config.json").write_text(json.dumps(config | settings))
        return folder

    return with_settings


def scores(model):
    return lt.score_heads(model, FIT[:1], methods="locos", teacher_force=True)["locos"]


@pytest.mark.parametrize("kind", ["cuda", "mps"])
def test_a_gpu_takes_a_checkpoint_in_its_own_bfloat16(
    edited, checkpoint, kind, capsys, monkeypatch
):
    folder = edited(dtype="bfloat16")
    assert scores(lt.load(folder)).meta["dtype"] == "float32"
    monkeypatch.setattr(transformers.logging, "is_progress_bar_enabled", lambda: True)
    with simulated(kind) as device:
        model = lt.load(folder)
        assert f"on {kind}:0, in bfloat16" in capsys.readouterr().err
        assert any(site.startswith("model/loading/checkpoints") for _, site in device.sites)
        meta = scores(model).meta
        assert (meta["device"], meta["dtype"]) == (f"{kind}:0", "bfloat16")
        assert scores(lt.load(checkpoint("llama"))).meta["dtype"] == "float32"
        assert not any(
            call[0] == torch.float32 and "gqa=True" in call[2] for call in device.attention
        )


def test_a_run_resumes_in_the_dtype_that_it_began_in(command):
    config = json.loads(Path("model/config.json").read_text())
    line = "score --model model --trials trials.jsonl --teacher-force --methods dla"
    Path("model/config.json").write_text(json.dumps(config | {"dtype": "bfloat16"}))
    assert "on cpu, in float32" in command(line)[1]
    with simulated("cuda"):
        assert "on cuda:0, in float32" in command(line)[1]
        assert "on cuda:0, in bfloat16" in command(f"{line} --out other")[1]


def test_a_mac_with_wrong_attention_is_not_used(checkpoint, monkeypatch):
    def wrong(q, k, v, **options):
        is_hit = q.is_mps and k.shape[2] >= 1024 and not q.is_contiguous()
        return scaled_dot_product_attention(q, k, v, **options) * (1.1 if is_hit else 1)

    monkeypatch.setattr(devices, "scaled_dot_product_attention", wrong)
    with simulated("mps"):
        with pytest.warns(UserWarning, match="so the CPU is used"):
            assert checked_view(lt.load(checkpoint("llama"))).device.type == "cpu"
        with pytest.raises(ValueError, match="wrong attention on MPS"):
            lt.load(checkpoint("llama"), device="mps")


@pytest.mark.parametrize(
    ("settings", "device_map", "cause"),
    [
        ({"quantization_config": {"quant_method": "fp8"}}, None, r"quantised \(fp8\)"),
        ({"quantization_config": {"load_in_8bit": True}}, None, "quantised"),
        ({}, {"model": "cuda:0", "lm_head": "cpu"}, "offloads"),
        ({}, {"": "disk"}, "offloads"),
        ({}, "auto", "would be offloaded"),
    ],
)
def test_weights_that_we_cannot_read_are_never_loaded(edited, settings, device_map, cause):
    folder = edited(**settings)
    (folder / "model.safetensors").unlink()
    with simulated("cuda", memory=10**4), pytest.raises(ValueError, match=f"{cause}.*bfloat16"):
        lt.load(folder, device_map=device_map)


def test_tf32_and_autocast_do_no_harm(checkpoint):
    want = scores(lt.load(checkpoint("llama"))).values
    with torch.autocast("cpu"):
        assert_close(scores(lt.load(checkpoint("llama"))).values, want)
        assert torch.is_autocast_enabled("cpu")
    matmul = torch.backends.cuda.matmul
    before = matmul.fp32_precision
    matmul.fp32_precision = "tf32"
    try:
        assert_close(scores(lt.load(checkpoint("llama"))).values, want)
        assert matmul.fp32_precision == "tf32"
    finally:
        matmul.fp32_precision = before


def test_a_large_sum_in_float16_is_no_overflow(llama):
    checked_view(llama).require_finite(torch.full([100], 6e4, dtype=torch.float16), "values")
    with pytest.raises(ValueError, match="NaN or overflow"):
        checked_view(llama).require_finite(torch.tensor([torch.inf]).half(), "values")


def test_cublas_can_run_out_of_memory():
    assert out_of_memory(RuntimeError("CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling"))


def test_a_gpu_reads_in_larger_chunks_and_keeps_logits_in_its_budget(checkpoint, monkeypatch):
    passes = []
    with simulated("cuda", memory=24 * 2**26):
        model = lt.load(checkpoint("llama"))
        monkeypatch.setattr("locos_tl.model.running.cached_batch._PATTERN_CELLS", 2**10)
        view = checked_view(model)
        monkeypatch.setattr(view, "step", lambda tokens, *_, **__: passes.append(tokens.shape[1]))
        CachedBatch.empty(view, Batching(fuse=False), [Marks(1)]).feed([[5] * 1000])
    assert passes == [1000]

    model = lt.load(checkpoint("llama"))
    sizes = []
    feed = CachedBatch.feed

    def noted(*given, **options):
        logits = feed(*given, **options)
        sizes.append(logits.numel())
        return logits

    monkeypatch.setattr(CachedBatch, "feed", noted)
    monkeypatch.setattr(type(view), "logit_rows", 24)
    lt.ablation_curve(model, FIT, {"x": ["L1H1", "L2H2"]}, k=[1, 2], mode="zero", max_new_tokens=1)
    assert 0 < max(sizes) <= 24 * view.d_vocab


def test_a_lens_is_the_same_in_parts(checkpoint, monkeypatch):
    model = lt.load(checkpoint("llama"))
    want = lt.TunedLens.fit(model, FIT[0].prompt * 5, steps=3)
    monkeypatch.setattr("locos_tl.model.view.devices._CPU_BYTES", 2 * 16 * 32**2)
    got = lt.TunedLens.fit(model, FIT[0].prompt * 5, steps=3)
    assert_close(got.weights, want.weights)
    assert_close(got.meta["kl_after"], want.meta["kl_after"])


def test_inspecting_a_head_takes_memory_that_is_linear_in_the_length(checkpoint):
    peaks = []
    with simulated("cuda") as device:
        model = lt.load(checkpoint("llama"))
        for length in (100, 450, 900):
            needle = FIT[0].needle
            trial = lt.Trial("#" * (length - 30) + f" {needle} It is", needle, "Italian")
            device.reset()
            before = device.held
            lt.inspect_head(model, "L1H0", [trial], chunk_size=64)
            peaks.append(device.peak - before)
    assert peaks[2] < 2.3 * peaks[1]
