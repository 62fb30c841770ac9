import functools
import gc
import os
import shutil
import subprocess
from importlib.metadata import version
from pathlib import Path

import pytest
import tiny
import torch
from cases import ending
from hypothesis import settings

import locos_tl as lt
from locos_tl.cli import main

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")
os.environ.setdefault("TQDM_DISABLE", "1")
torch.set_num_threads(1)  # tiny models gain nothing from more

BACKENDS = ["bridge", "hooked"] if version("transformer-lens").startswith("3.") else ["bridge"]
SLOW_MARKS = {"download", "notebook", "process"}
SLOW_FIXTURES = {"browser", "smol"}


def pytest_addoption(parser):
    parser.addoption("--all", action="store_true", help="also notebooks, browsers and real models")


def is_slow(test):
    marks = {mark.name for mark in test.iter_markers()}
    return bool(marks & SLOW_MARKS or SLOW_FIXTURES.intersection(test.fixturenames))


def pytest_collection_modifyitems(config, items):
    if not config.getoption("--all"):
        config.hook.pytest_deselected(items=[test for test in items if is_slow(test)])
        items[:] = [test for test in items if not is_slow(test)]


def pytest_collection_finish():
    """Running out of memory starts the collector, which need not search the libraries each time."""
    gc.freeze()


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
        folder = tmp_path_factory.mktemp(family.replace("/", "_"))
        if family == "scripted":
            return tiny.save_scripted(folder)
        if family == "hand_set":
            return tiny.save_hand_set(folder)
        return tiny.save(folder, family, **options)

    return make


@pytest.fixture(scope="session", params=BACKENDS)
def models(request, checkpoint):
    """Family → a model of each kind that the installed TransformerLens has."""

    @functools.cache
    def make(family):
        if request.param == "hooked":
            return tiny.hooked_transformer(checkpoint(family), family.replace("hand_set", "llama"))
        return lt.load(checkpoint(family), device="cpu")

    return make


@pytest.fixture
def llama(models):
    return models("llama")


@pytest.fixture(scope="session")
def scripted(checkpoint):
    return lt.load(checkpoint("scripted"), device="cpu")


@pytest.fixture(scope="session")
def wordy(tmp_path_factory):
    """A second scripted model, whose replies take odd forms."""
    folder = tiny.save_scripted(tmp_path_factory.mktemp("wordy"), tiny.LATER_SCRIPTS)
    return lt.load(folder, device="cpu")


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


@pytest.fixture(scope="session")
def browser():
    """One for all tests. Each test opens pages of its own, which share no state."""
    names = (os.environ.get("CHROMIUM", "chromium"), "chromium-browser", "google-chrome")
    if not (path := next(filter(None, map(shutil.which, names)), None)):
        pytest.skip("needs Chromium on the PATH, or named by CHROMIUM")
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path)


@pytest.fixture
def page(browser):
    """In a real browser, with no network."""
    page = browser.new_page(offline=True)
    trouble = []
    page.on("pageerror", lambda error: trouble.append(error))
    page.on("request", lambda r: r.url.startswith(("file:", "data:")) or trouble.append(r.url))
    yield page
    assert (trouble, page.evaluate("window.ran")) == ([], None)
    page.close()


@pytest.fixture
def command(capsys, checkpoint, tmp_path, monkeypatch):
    """Runs in an empty folder that has trials.jsonl and the scripted model."""
    monkeypatch.chdir(tmp_path)
    shutil.copytree(checkpoint("scripted"), "model")
    lt.Trials(ending(s, needle=f"Fact {i}.") for i, s in enumerate("ABCABD")).save("trials.jsonl")

    def run(line):
        capsys.readouterr()
        return main(line.split()), *capsys.readouterr()

    return run


@pytest.fixture
def any_gap(monkeypatch):
    """Lets a random model be patched on trials that it cannot do."""
    monkeypatch.setattr("locos_tl.circuits.patching.require_a_gap", lambda *_: [])
