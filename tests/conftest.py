import functools
import os
import subprocess
from importlib.metadata import version
from pathlib import Path

import pytest
import tiny
import torch
from hypothesis import settings

import locos_tl as lt

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")
os.environ.setdefault("TQDM_DISABLE", "1")
torch.set_num_threads(1)  # tiny models gain nothing from more

BACKENDS = ["bridge"] + ["hooked"] * version("transformer-lens").startswith("3.")


@pytest.fixture(autouse=True)
def no_installs(monkeypatch):
    """The bridge installs torchvision with this call when it meets a multimodal model."""

    def refuse(command, **_):
        pytest.fail(f"tried to run {command}")

    monkeypatch.setattr(subprocess, "check_call", refuse)


@pytest.fixture(scope="session")
def checkpoint(tmp_path_factory):
    @functools.cache
    def make(family, **options):
        folder = tmp_path_factory.mktemp(family)
        return (
            tiny.save_scripted(folder)
            if family == "scripted"
            else tiny.save(folder, family, **options)
        )

    return make


@pytest.fixture(scope="session", params=BACKENDS)
def models(request, checkpoint):
    """Family → a model of each kind that the installed TransformerLens has."""

    @functools.cache
    def make(family):
        if request.param == "hooked":
            return tiny.hooked_transformer(checkpoint(family), family)
        return lt.load(checkpoint(family), device="cpu")

    return make


@pytest.fixture
def llama(models):
    return models("llama")


@pytest.fixture(scope="session")
def scripted(checkpoint):
    return lt.load(checkpoint("scripted"), device="cpu")


@pytest.fixture(scope="session")
def smol():
    return lt.load("HuggingFaceTB/SmolLM2-135M-Instruct", device="cpu")


@pytest.fixture(scope="session")
def shared_data():
    """Public files that are kept beside the repository, not in it."""
    folder = Path(__file__).parents[2] / "shared" / "data"
    if not folder.is_dir():
        pytest.skip("the public test data is not beside this checkout")
    return folder
