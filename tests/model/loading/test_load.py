"""What `load` takes, and what it says of the rest."""

import shutil
from unittest.mock import MagicMock

import pytest
import transformers
from cases import FIT, assert_close
from huggingface_hub import errors as hub
from oracle import Plain

import locos_tl as lt


def locos(model, trials=FIT, method="locos"):
    return lt.score_heads(model, trials, methods=method, teacher_force=True)[method]


def test_a_device_map_places_the_weights(checkpoint):
    model = lt.load(checkpoint("llama"), device_map={"": "cpu"})
    assert_close(locos(model).values, Plain(checkpoint("llama")).pooled(FIT)["locos"])
    with pytest.raises(ValueError, match="meta"):  # the one other device that every machine has
        lt.load(checkpoint("llama"), device_map={"": "meta"})


def test_incomplete_folders(checkpoint, tmp_path):
    with pytest.raises(FileNotFoundError, match="No model at"):
        lt.load(tmp_path)
    shutil.copytree(checkpoint("gpt2"), tmp_path / "a", ignore=shutil.ignore_patterns("tokenizer*"))
    with pytest.raises(ValueError, match="no tokenizer files"):
        lt.load(tmp_path / "a")
    Plain(checkpoint("llama")).model.model.save_pretrained(tmp_path / "b")
    with pytest.raises(ValueError, match=r"lm_head\.weight, which would be left random"):
        lt.load(tmp_path / "b")
    transformers.Qwen2VLConfig().save_pretrained(tmp_path / "c")
    with pytest.raises(ValueError, match="multimodal checkpoint"):
        lt.load(tmp_path / "c")


@pytest.mark.parametrize(
    ("cause", "message"),
    [
        (hub.RepositoryNotFoundError("", response=MagicMock()), "^Unknown model org/name"),
        (hub.GatedRepoError("", response=MagicMock()), "^org/name is gated"),
        (hub.LocalEntryNotFoundError(""), "^org/name is unreachable"),
    ],
)
def test_unknown_gated_and_unreachable_models(monkeypatch, cause, message):
    def refuse(*_, **__):
        raise OSError("Several lines\nof advice") from cause

    monkeypatch.setattr(transformers.AutoConfig, "from_pretrained", refuse)
    with pytest.raises(ValueError, match=message + r"[^\n]*$"):
        lt.load("org/name")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"dtype": "int8"}, "Unsupported dtype"),
        ({"device": "abacus"}, "Cannot use the device"),
        ({"device": "cpu", "device_map": "auto"}, "not both"),
    ],
)
def test_bad_options(checkpoint, options, message):
    with pytest.raises(ValueError, match=message):
        lt.load(checkpoint("llama"), **options)
