"""The report in a real browser, with no network."""

import os
import shutil

import pytest
import torch
from cases import ending

import locos_tl as lt
from locos_tl.cli.main import main

pytestmark = pytest.mark.process
SCRIPT = "</script><script>window.ran=1</script><img src=x onerror=window.ran=1><b>=1+1</b>"


@pytest.fixture
def page():
    names = (os.environ.get("CHROMIUM", "chromium"), "chromium-browser", "google-chrome")
    if not (browser := next(filter(None, map(shutil.which, names)), None)):
        pytest.skip("needs Chromium on the PATH, or named by CHROMIUM")
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=browser).new_page(offline=True)


def test_every_figure_draws_and_users_text_stays_text(page, checkpoint, tmp_path):
    trials = [ending("A", ["Italian", SCRIPT], needle=f"{i} {SCRIPT}") for i in range(4)]
    lt.Trials(lt.Trial(t.prompt, t.needle, t.answer, id=SCRIPT) for t in trials).save(
        tmp_path / "t.jsonl"
    )
    lt.HeadScores(torch.arange(12.0).reshape(3, 4), method=SCRIPT).save(tmp_path / "own.json")
    common = (
        f"--model {checkpoint('scripted')} --trials {tmp_path}/t.jsonl --k 0,2 --out {tmp_path}"
    )
    assert (
        main(f"run {common}/run".split())
        == main(f"ablate {tmp_path}/own.json {common}/own".split())
        == 0
    )

    trouble = []
    page.on("pageerror", trouble.append)
    page.on("request", lambda r: r.url.endswith("report.html") or trouble.append(r.url))
    for name, figures in (("run", 11), ("own", 5)):
        page.goto((tmp_path / name / "report.html").as_uri())
        for fold in page.locator("summary").all():
            fold.click()
        page.wait_for_function(
            f"document.querySelectorAll('.g-gtitle text.gtitle').length == {figures}"
        )
        assert page.locator("td", has_text=SCRIPT).count() > 0
        assert f" {SCRIPT} " in page.locator("div.tex2jax_ignore[style]").inner_text()
        assert (trouble, page.evaluate("window.ran")) == ([], None)
    assert page.locator(".legendtext", has_text=SCRIPT).count() == 3
