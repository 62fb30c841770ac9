"""Transport in encoder-decoders, against plain `transformers` and a full SVD."""

import math

import numpy as np
import pytest
import tiny
import torch
import transformers
from cases import FIT, MILL, ROAD, assert_close, hooks_on
from conftest import BACKENDS
from hypothesis import given
from test_measures import patterns, slow_sweep

import locos_tl as lt
from locos_tl import transport
from locos_tl.model.loading import encoder_decoder

KINDS = ["cross", "encoder", "decoder"]


def stretched_G(pattern):
    """Repeat each row and each column until the matrix is square."""
    A = pattern.double().numpy()
    degrees = np.outer(A.sum(1), A.sum(0))
    M = np.divide(A, np.sqrt(degrees), out=np.zeros_like(A), where=degrees > 0)
    side = math.lcm(*M.shape)
    K = M.repeat(side // M.shape[0], 0).repeat(side // M.shape[1], 1)
    return np.linalg.norm(K - K.T) / 2 / np.linalg.norm(K)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    sizes = {"d_model": 32, "d_kv": 8, "d_ff": 48, "num_heads": 4, "num_layers": 2}
    config = transformers.T5Config(
        vocab_size=352, num_decoder_layers=3, decoder_start_token_id=0, n_positions=200, **sizes
    )
    path = tmp_path_factory.mktemp("t5")
    torch.manual_seed(0)
    transformers.T5ForConditionalGeneration(config).save_pretrained(path)
    tiny.tokenizer().save_pretrained(path)
    return path


@pytest.fixture(scope="module")
def t5(folder):
    if "hooked" in BACKENDS:
        pytest.skip("needs TransformerLens 4")
    return lt.load(folder, device="cpu")


def assert_matches_a_full_svd(model, name, kinds):
    plain = transformers.AutoModelForSeq2SeqLM.from_pretrained(name, attn_implementation="eager")
    batch = transformers.AutoTokenizer.from_pretrained(name)(
        MILL + ROAD, text_target="It was very quiet there.", return_tensors="pt"
    )
    with torch.no_grad():
        output = plain(batch["input_ids"], labels=batch["labels"], output_attentions=True)
    for kind in kinds:
        found = transport.diagnose(model, MILL + ROAD, "It was very quiet there.", attention=kind)
        layers = [layer[0] for layer in output[f"{kind}_attentions"]]
        want = torch.tensor([[[*slow_sweep(A), stretched_G(A)] for A in x] for x in layers])
        got = torch.stack([found.sigma2, found.conductance, found.asymmetry], -1)
        assert_close(got, want, 1e-3)
        assert (found.meta["queries"], found.meta["tokens"]) == layers[0].shape[1:]


def test_every_kind_of_attention(t5, folder):
    assert_matches_a_full_svd(t5, folder, KINDS)
    found = transport.diagnose(t5, MILL, "It was")
    assert (found.meta["attention"], len(found.to_frame())) == ("cross", 12)
    assert [line.name for line in found.plot_landscape("L1H2").data if line.name] == ["L1H2"]
    assert found.scores("sigma2").values.shape == found.plot().data[0].z.T.shape == (3, 4)
    assert hooks_on(t5) == {}


@pytest.mark.skipif("hooked" not in BACKENDS, reason="needs TransformerLens 3.9")
def test_an_old_bridge_is_refused(folder):
    with pytest.raises(ValueError, match=r"fails the self-check.*newest TransformerLens"):
        lt.load(folder, device="cpu")


@pytest.mark.download
@pytest.mark.skipif("hooked" in BACKENDS, reason="needs TransformerLens 4")
def test_flan_t5():
    model = lt.load("google/flan-t5-small", device="cpu")
    assert_matches_a_full_svd(model, "google/flan-t5-small", KINDS)
    with pytest.warns(UserWarning, match="no token for some of the prompt"):
        transport.diagnose(model, "東京 is a city.", "Yes")


@given(patterns(sizes=(2, 3, 5, 17)))
def test_the_asymmetry_of_a_rectangle(pattern):
    G = float(transport.measure(pattern, stretch=True).asymmetry)
    assert pytest.approx(stretched_G(pattern), abs=1e-5) == G
    assert pytest.approx(float(transport.measure(pattern.T, stretch=True).asymmetry), abs=1e-5) == G


def test_an_even_alignment_is_symmetric():
    pattern = torch.eye(3).repeat_interleave(4, dim=1)
    assert float(transport.measure(pattern, stretch=True).asymmetry) == pytest.approx(0, abs=1e-6)


def test_refusals(t5, llama):
    for call in (
        lambda: lt.score_heads(t5, FIT),
        lambda: lt.make_trials(t5),
        lambda: lt.generate(t5, MILL),
        lambda: lt.circuits.record(t5, torch.zeros(1, 3).long(), []),
    ):
        with pytest.raises(ValueError, match="encoder has mixed them all"):
            call()
    with pytest.raises(ValueError, match="Only an encoder-decoder has cross attention"):
        transport.diagnose(llama, MILL, "It was", attention="cross")
    with pytest.raises(ValueError, match="cross, encoder, decoder"):
        transport.diagnose(t5, MILL, "It was", attention="self")
    with pytest.raises(ValueError, match="not empty"):
        transport.diagnose(t5, MILL, " ")
    with pytest.raises(ValueError, match="Nothing is truncated"):
        transport.diagnose(t5, MILL * 200, "It was")


def test_a_bridge_with_other_patterns_is_refused(folder, monkeypatch):
    own = encoder_decoder.own_patterns
    monkeypatch.setattr(
        encoder_decoder, "own_patterns", lambda x: {kind: A.flip(-1) for kind, A in own(x).items()}
    )
    with pytest.raises(ValueError, match="differs from that in transformers"):
        lt.load(folder, device="cpu")
