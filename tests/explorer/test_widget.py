"""The explorer: from Python, and in a real JupyterLab."""

import json
import math
import os
import socket
import subprocess
import sys
import time
from urllib.request import urlopen

import nbformat
import pytest
import torch
from cases import FIT, HELD_OUT, assert_close, hooks_on, task_for

import locos_tl as lt


def probability(model, trial, heads, trials):
    options = {"k": [len(heads)], "controls": [], "calibrate_on": trials, "max_new_tokens": 1}
    curve = lt.ablation_curve(model, [trial], {"x": heads or ["L0H0"]}, **options)
    return math.exp(curve.to_frame()["logprob"].item())


@pytest.mark.filterwarnings("ignore:.*not held out")
def test_its_numbers_are_the_librarys_and_its_code_repeats_them(llama):
    explorer = lt.explore(llama, FIT)
    explorer.index = 1
    explorer.head = "2.1"
    explorer.ablated = ["L1H0", "L2H3"]
    assert hooks_on(llama) == {}
    assert (explorer.head, explorer.trial) == ((2, 1), FIT[1])
    assert explorer.probability == pytest.approx(
        probability(llama, FIT[1], explorer.ablated, FIT), rel=1e-3
    )
    assert explorer.probability != pytest.approx(explorer.outcome["unablated"], rel=1e-2, abs=0)
    want = lt.inspect_head(llama, "L2H1", FIT[1:2]).writes()["logit"].tolist()
    assert_close([logit for _, logit in explorer.reading["writes"]], want)

    names = {"lt": lt, "model": llama, "trials": FIT}
    exec(explorer.code, names)
    assert (names["trial"], names["reply"]) == (FIT[1], explorer.reply)
    assert_close(explorer.to_frame()["phi"].tolist(), names["by_token"]["phi"].tolist())


def test_choosing_a_head_runs_no_pass(llama):
    explorer = lt.explore(llama, FIT[:1])
    passes = []
    with torch.nn.modules.module.register_module_forward_hook(lambda *_: passes.append(1)):
        explorer.head = "L1H2"
    assert (passes, explorer.reading["head"], len(explorer.reading["feeds"])) == ([], "L1H2", 6)


def test_a_task_has_its_graph_and_its_edges(llama):
    task = task_for(llama)
    explorer = lt.explore(llama, task)
    explorer.head = "L2H3"
    edges = lt.find_circuit(llama, task[0], edges="all").to_frame()
    want = edges[edges["receiver"].isin(["L2H3", "L2KV1"])][:6]
    assert [row[:2] for row in explorer.reading["feeds"]] == want[
        ["sender", "input"]
    ].values.tolist()
    assert_close([row[2] for row in explorer.reading["feeds"]], want["score"].tolist())
    writes = lt.inspect_head(llama, "L2H3", task[0], verify=0).writes()["logit"].tolist()
    assert_close([logit for _, logit in explorer.reading["writes"]], writes)
    assert 'data-head="L2H3"' in explorer.fixed["graph"]
    assert explorer.trial.prompt[slice(*explorer.trial.spans[0])] == "#"


def test_what_is_refused_changes_nothing(llama):
    explorer = lt.explore(llama, FIT[:1])
    for name, value in [
        ("head", "L9H0"),
        ("ablated", ["x"]),
        ("index", 1),
        ("trial", lt.Trial("No needle", None, "a")),
    ]:
        with pytest.raises(ValueError):
            setattr(explorer, name, value)
    assert (explorer.head, explorer.ablated, explorer.trial) == (None, [], FIT[0])


@pytest.fixture
def lab(tmp_path):
    """The address of a JupyterLab of our own, on the loopback."""
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        port = free.getsockname()[1]
    homes = {f"JUPYTER_{x}_DIR": str(tmp_path / ".lab") for x in ("CONFIG", "DATA", "RUNTIME")}
    line = f"-m jupyterlab --no-browser --allow-root --ip 127.0.0.1 --port {port}".split()
    line += [
        "--IdentityProvider.token=test",
        "--LabApp.news_url=None",
        "--LabApp.expose_app_in_browser=True",
    ]
    line += [
        "--LabApp.check_for_updates_class=jupyterlab.NeverCheckForUpdate",
        "--LabApp.extension_manager=readonly",
    ]
    with subprocess.Popen([sys.executable, *line], cwd=tmp_path, env=os.environ | homes) as server:
        try:
            for _ in range(240):
                try:
                    urlopen(f"http://127.0.0.1:{port}/api").close()
                    break
                except OSError:
                    time.sleep(0.25)
            yield f"http://127.0.0.1:{port}"
        finally:
            server.kill()  # asked to end, it may wait for ever for a kernel. Kernels end with it.


@pytest.mark.process
@pytest.mark.filterwarnings("ignore:.*not held out")
def test_in_jupyterlab(lab, browser, checkpoint, tmp_path):
    from playwright.sync_api import expect

    expect.set_options(timeout=60_000)
    folder = checkpoint("llama")
    model = lt.load(folder, device="cpu")
    lt.Trials(HELD_OUT).save(tmp_path / "trials.jsonl")
    cells = [
        f"import locos_tl as lt\nmodel = lt.load({str(folder)!r})\n"
        "explorer = lt.explore(model, lt.read_trials('trials.jsonl'))\nexplorer",
        "print('state', explorer.head, explorer.ablated, explorer.trial.spans)",
    ]
    kernel = {"kernelspec": {"name": "python3", "display_name": "Python 3"}}
    notebook = nbformat.v4.new_notebook(
        cells=list(map(nbformat.v4.new_code_cell, cells)), metadata=kernel
    )
    nbformat.write(notebook, tmp_path / "a.ipynb")

    page = browser.new_page(viewport={"width": 1280, "height": 1400})
    page.goto(f"{lab}/lab/tree/a.ipynb?token=test")
    expect(page.get_by_text("| Idle")).to_be_visible()

    def do(command):
        page.evaluate(f"async () => {{ await jupyterapp.commands.execute('{command}') }}")

    def shown(name):
        return page.locator(f".locos-explorer {name}")

    do("notebook:run-cell")
    shown('[data-head="L2H1"]').click(timeout=60_000)
    expect(shown(".title")).to_contain_text("L2H1")
    want = lt.attribute(model, HELD_OUT[0], max_new_tokens=16).to_frame(heads="L2H1")
    row = want.loc[want["phi"].abs().idxmax()]
    shown(".text > span").nth(row["position"]).hover()
    numbers = shown(".readout").inner_text().rpartition(": ")[2].split(", ")
    assert [float(x.split()[1]) for x in numbers] == pytest.approx(
        [row["phi"], row["attention"]], rel=0.01
    )

    for key in ("ArrowLeft", "ArrowDown", "Space"):
        page.keyboard.press(key)
    expect(shown(".chance")).to_contain_text("With L1H2 ablated")
    got = float(shown(".chance").inner_text().split()[-1].rstrip("."))
    assert got == pytest.approx(
        probability(model, HELD_OUT[0], ["L1H2"], HELD_OUT), rel=0.01, abs=0
    )

    shown(".editor summary").click()
    shown("textarea").fill("😀 <img src=x onerror=window.ran=1> Rome is")
    shown(".run").click()
    expect(shown(".error")).to_contain_text("The needle has changed")
    box = shown("textarea").bounding_box()
    shown("textarea").fill("😀 Lisbon <img src=x onerror=window.ran=1> is")
    page.mouse.dblclick(box["x"] + 50, box["y"] + 10)
    shown(".mark").click()
    expect(shown(".needle").first).to_contain_text("L")
    expect(shown(".busy")).to_have_text("")
    shown(".repeat").click()
    expect(shown(".code")).to_contain_text("Lisbon")
    assert page.evaluate("window.ran") is None

    page.locator(".jp-Cell .cm-content").last.click()
    do("notebook:run-cell")
    expect(page.locator(".jp-OutputArea-output").last).to_contain_text(
        "state L2H1 [L1H2] ((2, 8),)"
    )
    do("docmanager:save")
    outputs = json.loads((tmp_path / "a.ipynb").read_text())["cells"][0]["outputs"]
    assert "With L1H2 ablated" in "".join(outputs[-1]["data"]["image/svg+xml"])
    picture = page.get_by_alt_text("The map of heads")
    expect(picture).to_be_hidden()
    page.evaluate("jupyterapp.shell.currentWidget.sessionContext.shutdown()")
    page.reload()
    expect(picture).to_be_visible()


def test_an_edit_keeps_the_needle_where_it_is_still_there(llama):
    explorer = lt.explore(llama, FIT[2:])
    send = explorer._msg_callbacks  # noqa: SLF001
    send(explorer, {"prompt": FIT[2].prompt, "answer": "16"}, [])
    assert (explorer.trial.spans, explorer.trial.answer) == (FIT[2].spans, "16")
    send(explorer, {"prompt": "So. " + FIT[2].prompt, "answer": "16"}, [])
    assert explorer.trial.spans == tuple((a + 4, b + 4) for a, b in FIT[2].spans)


@pytest.mark.filterwarnings("error:.*no space")
def test_a_tasks_answer_is_taken_as_written(checkpoint):
    model = lt.load(checkpoint("llama"), device="cpu")
    prompts = ["So # in 17", "So % in 17"]
    logits = [model(torch.tensor([model.tokenizer.encode(x)]))[0, -1] for x in prompts]
    digits = model.tokenizer.convert_tokens_to_ids(list("0123456789"))
    digit = int((logits[0] - logits[1])[digits].argmax())
    explorer = lt.explore(model, lt.Task(prompts[:1], prompts[1:], [str(digit)]))
    want = logits[0].softmax(-1)[digits[digit]].item()
    assert explorer.probability == pytest.approx(want, rel=1e-3)
