"""LOCOS through a tuned lens."""

from pathlib import Path

import numpy as np
import oracle
import pytest
import torch
from cases import FIT, SAMPLES, assert_close

import locos_tl as lt

pytestmark = pytest.mark.filterwarnings("ignore:Detected pickle")
TEXT = " ".join(trial.prompt for trial in FIT) * 8


def their_file(folder, layers=3):
    generator = torch.Generator().manual_seed(0)
    shapes = {"weight": (32, 32), "bias": (32,)}
    state = {
        f"{i}.{x}": torch.randn(shapes[x], generator=generator)
        for i in range(layers)
        for x in shapes
    }
    torch.save(state, folder / "params.pt")
    return state


def test_a_head_is_read_through_the_next_blocks_translator(llama, checkpoint, tmp_path):
    state = their_file(tmp_path)
    plain = oracle.Plain(checkpoint("llama"))
    W_O = plain.W_O

    def translated(layer):
        write = W_O(layer)
        return (
            write
            if layer == 2
            else write + torch.nn.functional.linear(write, state[f"{layer + 1}.weight"])
        )

    plain.W_O = translated
    got = lt.score_heads(llama, FIT, methods=lt.TunedLens.load(tmp_path), teacher_force=True)
    assert_close(got["locos_lens"].values, plain.pooled(FIT)["locos"])


def test_every_published_layout_is_the_same_lens(tmp_path):
    state = their_file(tmp_path)
    want = lt.TunedLens.load(tmp_path)
    whole_maps = {
        i: {"A": torch.eye(32) + state[f"{i}.weight"], "b": state[f"{i}.bias"]} for i in range(3)
    }
    for layout in (
        {f"layer_translators.{name}": tensor for name, tensor in state.items()},
        {"translators": whole_maps, "losses": [np.float64(0.5)]},
    ):
        torch.save(layout, tmp_path / "translators.pt")
        got = lt.TunedLens.load(tmp_path / "translators.pt")
        assert_close(got.weights, want.weights)
        assert_close(got.biases, want.biases)


def test_fitting_brings_layers_closer_to_the_output(llama, models, tmp_path):
    lens = lt.TunedLens.fit(llama, TEXT, steps=60)
    assert all(
        b < 0.8 * a for a, b in zip(lens.meta["kl_before"], lens.meta["kl_after"], strict=True)
    )
    assert all(weight.grad is None for weight in llama.parameters())
    lens.save(tmp_path / "lens")
    back = lt.TunedLens.load(tmp_path / "lens")
    assert (torch.equal(back.weights, lens.weights), back.meta) == (True, lens.meta)
    with pytest.raises(ValueError, match="for another model"):
        lt.score_heads(models("qwen3"), FIT, methods=back, teacher_force=True)
    with pytest.raises(ValueError, match="a lens needs thousands"):
        lt.TunedLens.fit(llama, "Too short.")


def test_version_1_sample_opens():
    lens = lt.TunedLens.load(SAMPLES / "lens_v1.safetensors")
    assert (lens.weights.tolist(), lens.biases.tolist()) == ([[[0, 1], [2, 3]]], [[4, 5]])


@pytest.mark.parametrize(
    "content", [{"0.weight": torch.eye(2)}, [1], {"0.weight": Path()}, b"text"]
)
def test_what_is_no_lens(tmp_path, content):
    path = tmp_path / "params.pt"
    path.write_bytes(content) if isinstance(content, bytes) else torch.save(content, path)
    with pytest.raises(ValueError, match="is not a tuned lens"):
        lt.TunedLens.load(path)
