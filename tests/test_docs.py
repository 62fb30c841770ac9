"""The manual's Python examples run, on a tiny model in place of the named one; its links hold."""

import re
from dataclasses import replace
from pathlib import Path

import pandas as pd
import pytest
import typer
from cases import assert_close, ending, hooks_on

import locos_tl as lt
from locos_tl.cli.main import app
from locos_tl.retrieval.job import stages

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def examples(page):
    return re.findall(r"```python\n(.*?)```", page.read_text(encoding="utf-8"), re.DOTALL)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("page", [p for p in PAGES if examples(p)], ids=lambda page: page.name)
def test_examples_run(page, scripted, checkpoint, monkeypatch, tmp_path):
    def trials(model, **_):  # ones that the scripted model can answer
        made = [ending("A", needle=f"Fact number {i}?") for i in range(4)]
        return lt.Trials(replace(trial, context=trial.needle) for trial in made)

    monkeypatch.chdir(tmp_path)
    load = lt.load
    monkeypatch.setattr(lt, "load", lambda name: load(name) if "t5" in name else scripted)
    monkeypatch.setattr(lt, "make_trials", trials, raising=False)
    monkeypatch.setattr("plotly.graph_objects.Figure.show", lambda _: None)
    folder = repr(str(checkpoint("scripted")))
    names = {}
    for code in [examples(ROOT / "docs" / "method.md")[0], *examples(page)]:
        tiny = code.replace("k=[0, 5, 10, 20]", "k=[0, 5]").replace("n=1000", "n=10")
        exec(tiny.replace('"HuggingFaceTB/SmolLM2-135M-Instruct"', folder), names)
    want = lt.score_heads(scripted, names["fit"])["locos"]
    assert_close(names["scores"]["locos"].values, want.values)
    assert hooks_on(scripted) == {}


def test_the_experiment_of_the_architecture_page_needs_one_line_to_be_run(
    command, scripted, monkeypatch
):
    [code] = examples(ROOT / "docs" / "architecture.md")
    names = {"model": scripted, "held_out": [ending("A")]}
    exec(code, names)
    monkeypatch.setattr(stages, "STAGES", [*stages.STAGES, names["STAGE"]])
    assert command("run --model model --trials trials.jsonl --k 1 --also sureness")[0] == 0
    held_out = lt.read_trials("locos-results/trials/held_out.jsonl")
    want = [float(scripted(x.prompt)[0, -1].detach().softmax(-1).max()) for x in held_out]
    assert_close(pd.read_csv("locos-results/sureness.csv")["chance"].tolist(), want)
    assert len(list(Path("locos-results/state/progress").glob("sureness*"))) == 1
    assert "How sure is it" in Path("locos-results/report.html").read_text(encoding="utf-8")


def test_the_readmes_figures_are_those_of_the_pages():
    pages = " ".join(page.read_text(encoding="utf-8") for page in PAGES[1:])
    figures = re.findall(r"\d\.\d\d \[.*?\]", PAGES[0].read_text(encoding="utf-8"))
    assert len(figures) > 5
    assert [figure for figure in figures if figure not in pages] == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_commands_and_flags_exist(page):
    commands = typer.main.get_command(app).commands
    text = page.read_text(encoding="utf-8").replace("\\\n", " ")
    for name, rest in re.findall(r"(?m)^locos-tl (\S+)(.*)$", text):
        command = commands[name]
        if name == "sudoku":
            command = command.commands[rest.split()[0]]
        known = {flag for option in command.params for flag in option.opts}
        assert set(re.findall(r"--[a-z-]+", rest)) <= known


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links(page):
    for path, anchor in re.findall(
        r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text(encoding="utf-8")
    ):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            titles = re.findall(r"(?m)^#+ (.*)", target.read_text(encoding="utf-8"))
            assert anchor in [re.sub(r"[^\w -]", "", x.lower()).replace(" ", "-") for x in titles]
