"""The manual's Python examples run, on a tiny model in place of the named one; its links hold."""

import re
from pathlib import Path

import pytest
from cases import ending

import locos_tl as lt

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def examples(page):
    return re.findall(r"```python\n(.*?)```", page.read_text(encoding="utf-8"), re.DOTALL)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("page", [p for p in PAGES if examples(p)], ids=lambda page: page.name)
def test_examples_run(page, scripted, monkeypatch, tmp_path):
    def trials(model, **_):  # ones that the scripted model can answer
        return lt.Trials(ending("A", needle=f"Fact number {i}.") for i in range(4))

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(lt, "load", lambda name: scripted, raising=False)
    monkeypatch.setattr(lt, "make_trials", trials, raising=False)
    monkeypatch.setattr("plotly.graph_objects.Figure.show", lambda _: None)
    names = {}
    for code in [examples(ROOT / "docs" / "method.md")[0], *examples(page)]:
        exec(code.replace("k=[0, 5, 10, 20]", "k=[0, 5]").replace("n=1000", "n=10"), names)
    assert isinstance(names["scores"]["locos"], lt.HeadScores)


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
