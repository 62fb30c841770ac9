"""The reports in a real browser, with no network."""

import pandas as pd
import pytest
import torch
from cases import ending, open_report

import locos_tl as lt

pytestmark = pytest.mark.process
SCRIPT = "</script><script>window.ran=1</script><img src=x onerror=window.ran=1><b>=1+1</b>"


def test_every_figure_draws_and_users_text_stays_text(page, command):
    trials = [ending("A", ["Italian", SCRIPT], needle=f"{i} {SCRIPT}") for i in range(4)]
    lt.Trials(lt.Trial(t.prompt, t.needle, t.answer, id=SCRIPT) for t in trials).save("t.jsonl")
    lt.HeadScores(torch.arange(12.0).reshape(3, 4), method=SCRIPT).save("own.json")
    common = "--model model --trials t.jsonl --k 0,2 --out"
    assert command(f"run --also direct-path,patch,cache --transfer t.jsonl {common} run")[0] == 0
    assert open_report(page, "run") == 21
    assert f" {SCRIPT} " in page.locator(".locos-view .text").inner_text()
    assert page.locator("td", has_text=SCRIPT).count() > 0
    assert page.evaluate("window.ran") is None
    assert command(f"ablate own.json {common} own")[0] == 0
    assert open_report(page, "own") == 5
    assert page.locator(".legendtext", has_text=SCRIPT).count() == 3


def test_the_transport_report(page, command):
    rows = [
        {"prompt": f"{SCRIPT} {i // 2}", "response": "z" * (i % 3 + 1), "label": i % 2}
        for i in range(8)
    ]
    pd.DataFrame(rows).to_csv("rows.csv", index=False)
    assert command("transport rows.csv --model model")[0] == 0
    assert open_report(page, "locos-transport") == 4
    assert page.locator("p", has_text=SCRIPT).count() == 1
