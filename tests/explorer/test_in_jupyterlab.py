"""The explorer in a real JupyterLab, with a real kernel, mouse and keyboard."""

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
from cases import HELD_OUT, task_for
from oracle import Plain

import locos_tl as lt

pytestmark = pytest.mark.process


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


class Notebook:
    """An open notebook, whose first cell has run and shows an explorer of `given`."""

    def __init__(self, browser, lab, folder, checkpoint, given, width):
        from playwright.sync_api import expect

        expect.set_options(timeout=60_000)
        self.expect, self.path = expect, folder / "a.ipynb"
        self.sources = [
            f"import locos_tl as lt\nmodel = lt.load({str(checkpoint)!r})\n"
            f"explorer = lt.explore(model, {given})\nexplorer",
            "print('state', explorer.head, explorer.ablated, explorer.trial.spans)",
        ]
        cells = [nbformat.v4.new_code_cell(source) for source in self.sources]
        kernel = {"kernelspec": {"name": "python3", "display_name": "Python 3"}}
        nbformat.write(nbformat.v4.new_notebook(cells=cells, metadata=kernel), self.path)
        self.page = browser.new_page(viewport={"width": width, "height": 1400})
        self.page.goto(f"{lab}/lab/tree/a.ipynb?token=test")
        expect(self.page.get_by_text("| Idle")).to_be_visible()
        self.do("notebook:run-cell")
        self.shows(".doing", "Ready.")

    def __call__(self, selector):
        return self.page.locator(f".locos-explorer {selector}")

    def do(self, command, **arguments):
        call = "async ([name, arguments]) => { await jupyterapp.commands.execute(name, arguments) }"
        self.page.evaluate(call, [command, arguments])

    def shows(self, selector, text):
        self.expect(self(selector)).to_contain_text(text)

    def saved(self):
        """The saved outputs of the first cell. No cell may have changed."""
        self.do("docmanager:save")
        cells = json.loads(self.path.read_text())["cells"]
        assert [(x["cell_type"], "".join(x["source"])) for x in cells] == [
            ("code", source) for source in self.sources
        ]
        return cells[0]["outputs"]

    def type(self, selector, text):
        self(selector).click()
        self.page.keyboard.press("Control+a")
        self.page.keyboard.type(text)


def test_on_trials_in_a_wide_light_page(lab, browser, checkpoint, tmp_path):
    folder = checkpoint("llama")
    plain = Plain(folder)
    lt.Trials(HELD_OUT).save(tmp_path / "trials.jsonl")
    shown = Notebook(browser, lab, tmp_path, folder, "lt.read_trials('trials.jsonl')", 1400)
    page = shown.page

    shown('[data-nodes="L2H1"]').click()
    shown.shows(".brief", "L2H1 looks at")
    tokens = plain.tokenizer.encode(HELD_OUT[0].prompt)
    last = len(tokens) - 1
    shown(f'[data-run="0"][data-at="{last}"]').click()
    shown.shows(".from", f"(token {last})")
    shown.shows(".doing", "Ready.")
    shown(f'[data-run="0"][data-at="{last - 1}"]').hover()
    _, cache = lt.load(folder).run_with_cache(torch.tensor([tokens]))
    want = cache["pattern", 2][0, 1, last, last - 1]
    attention = shown(".readout").inner_text().split("attention ")[1].partition(",")[0]
    assert float(attention) == pytest.approx(float(want), rel=0.01)

    shown('[data-nodes="L2H1"]').click()
    for key in ("ArrowLeft", "ArrowDown", "Space", "m", "d", "d", "b"):
        page.keyboard.press(key)
    shown.shows(".taken", "Taken out: L1H2 (")
    shown.shows(".doing", "Ready.")
    got = float(shown(".chance").inner_text().split()[-1].rstrip("."))
    with plain.ablated([(1, 2)], "query", "mean", [trial.prompt for trial in HELD_OUT]):
        assert math.log(got) == pytest.approx(plain.logprob(HELD_OUT[0]), abs=0.01)

    # Typed text survives Jupyter's shortcuts and a redraw, and stays text.
    text = "😀 Lisbon <img src=x onerror=window.ran=1>\nmade a dd is"
    shown(".trial summary").click()
    shown.type("[name=prompt]", text)
    shown(".chooser").select_option("1")
    shown.shows(".clean", "The gate is red")
    assert shown("[name=prompt]").input_value() == text
    shown(".trial .run").click()
    shown.shows(".trial .error", "The needle has changed")
    shown("[name=prompt]").dblclick(position={"x": 50, "y": 10})
    shown(".mark").click()
    shown.shows(".clean", "onerror")
    assert page.evaluate("window.ran") is None

    page.locator(".jp-Cell .cm-content").last.click()
    shown.do("notebook:run-cell")
    state = page.locator(".jp-OutputArea-output").last
    shown.expect(state).to_contain_text("state L2H1 [L1H2] ((2, 8),)")

    # The saved picture is the one that was left, also after a reload.
    shown.shows(".doing", "Ready.")
    assert "With L1H2 ablated" in "".join(shown.saved()[-1]["data"]["text/plain"])
    page.reload()
    shown(".restore").click(timeout=60_000)
    shown.shows(".taken", "Nothing is taken out")
    shown.shows(".doing", "Ready.")
    outputs = shown.saved()
    assert "With no head ablated" in "".join(outputs[-1]["data"]["text/plain"])
    assert json.dumps(outputs).count("widget-view") == 1  # no progress bar is a widget
    picture = page.get_by_alt_text("The map of heads")
    shown.expect(picture).to_be_hidden()
    page.evaluate("jupyterapp.shell.currentWidget.sessionContext.shutdown()")
    page.reload()
    shown.expect(picture).to_be_visible()


def test_on_a_task_in_a_narrow_dark_page(lab, browser, checkpoint, tmp_path):
    folder = checkpoint("llama")
    model = lt.load(folder, device="cpu")
    task = task_for(model)
    given = f"lt.Task({task.clean[:1]}, {task.corrupted[:1]}, {task.answer[:1]}, {task.rival[:1]})"
    shown = Notebook(browser, lab, tmp_path, folder, given, 900)
    page = shown.page
    shown.do("apputils:change-theme", theme="JupyterLab Dark")
    shown.expect(page.locator("body")).to_have_attribute("data-jp-theme-light", "false")
    shown.expect(page.locator("#jupyterlab-splash")).to_have_count(0)

    colours = shown(".modes button").evaluate_all(
        "all => all.map((x) => getComputedStyle(x).backgroundColor)"
    )
    assert colours[0] != colours[1]
    scale = shown(".roles svg").evaluate("x => x.getScreenCTM().a")
    assert scale * float(shown(".roles svg").get_attribute("font-size")) >= 10

    # A box is taken out whole, and nothing moves under the pointer.
    shown(".modes [value=out]").click()
    box = shown('.roles rect[data-nodes^="L"]').first
    box.scroll_into_view_if_needed()
    place, heads = box.bounding_box(), box.get_attribute("data-nodes").split()
    box.click(position={"x": 4, "y": 4})
    shown.shows(".gap", "of the gap is left")
    shown.shows(".doing", "Ready.")
    curve = lt.ablation_curve(model, task[0], {"box": heads}, k=[len(heads)], controls=[])
    share = float(shown(".gap").inner_text().split()[0])
    assert share == pytest.approx(curve.to_frame()["share"].item(), abs=0.006)
    assert box.bounding_box() == pytest.approx(place, abs=1)  # its border is thicker

    # The last click wins, and a link leads on.
    shown(".modes [value=node]").click()
    shown(".tabs [value=heads]").click()
    place = shown(".heads").bounding_box()
    for name in ("L0H0", "L2H2", "MLP1", "L1H1"):
        shown(f'.heads [data-nodes="{name}"]').click()
    shown.shows(".title", "L1H1")
    shown.shows(".doing", "Ready.")
    assert (shown(".title").inner_text(), shown(".heads").bounding_box()) == ("L1H1", place)
    link = shown(".reads .link").first
    name = link.get_attribute("data-opens")
    link.click()
    shown.shows(".title", name)

    shown(".pair summary").click()
    for field in ("clean", "corrupted", "answer", "rival"):
        shown.type(f".pair [name={field}]", getattr(task, field)[2] + "?" * (field == "clean"))
    shown(".pair .run").click()
    shown.expect(shown(".pair .twins tr")).to_have_count(2)
    shown.expect(shown(".pair .error")).to_be_in_viewport()
    shown.type(".pair [name=clean]", task.clean[2])
    shown(".pair .run").click()
    shown.shows(".about-the-map", "1 pair")
    shown.shows(".clean", task.clean[2])
    shown.saved()

    page.evaluate("() => { jupyterapp.shell.currentWidget.sessionContext.restartKernel() }")
    shown.shows(".doing", "The kernel has stopped")
    shown.expect(shown(".doing")).to_be_in_viewport()
