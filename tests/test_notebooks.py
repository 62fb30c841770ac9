"""Each notebook runs at reduced size, with its solutions in place of its exercises."""

import functools
import re

import nbformat
import pytest
import torch
from cases import ROOT
from IPython.core.inputtransformer2 import TransformerManager

import locos_tl as lt

NOTEBOOKS = sorted((ROOT / "notebooks").glob("*.ipynb"))
each_notebook = pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)
load_once = functools.cache(lt.load)


def exercises_in(cells):
    return [i for i, cell in enumerate(cells) if "exercise" in cell.metadata.get("tags", ())]


@each_notebook
def test_it_is_readable_without_running(path):
    cells = nbformat.read(path, 4).cells
    code = [cell for cell in cells if cell.cell_type == "code"]
    assert path.stat().st_size < 1e6
    assert "%pip install" in code[0].source
    assert [cell.execution_count for cell in code] == list(range(1, len(code) + 1))
    assert not any(re.search(r"\._|locos_tl\.\w+ import", cell.source) for cell in code)
    assert cells[-1].source.startswith("## Conclusion")

    def has_a_figure(cell):
        return any("image/png" in output.get("data", {}) for output in cell.get("outputs", ()))

    after_figures = [cells[i + 1] for i, cell in enumerate(cells) if has_a_figure(cell)]
    assert after_figures
    assert all(x.cell_type == "markdown" and x.source[0] != "#" for x in after_figures)
    assert len(exercises_in(cells)) >= 2 or path.stem.startswith("guide")
    for index in exercises_in(cells):
        assert re.search(r"★ · \d+ minutes.*<summary>Hint", cells[index - 1].source, re.DOTALL)


@each_notebook
@pytest.mark.notebook
@pytest.mark.download
@pytest.mark.filterwarnings("ignore")
def test_it_runs_and_its_solutions_pass_their_checks(path, monkeypatch, capsys):
    monkeypatch.setenv("LOCOS_QUICK", "1")
    monkeypatch.setattr(lt, "load", load_once)
    cells = nbformat.read(path, 4).cells
    exercises = exercises_in(cells)
    for index in exercises:
        cells[index].source = cells[index + 2].source.split("```")[1].removeprefix("python")
    names = {"display": repr}
    with torch.enable_grad():  # which puts back what a notebook switches off
        for cell in cells:
            if cell.cell_type == "code":
                exec(TransformerManager().transform_cell(cell.source), names)
    assert capsys.readouterr().out.count("Correct.") == len(exercises)
