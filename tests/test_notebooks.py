"""Each notebook runs at reduced size, with its solutions in place of its exercises."""

import re

import nbformat
import pytest
from cases import ROOT
from nbclient import NotebookClient

NOTEBOOKS = sorted((ROOT / "notebooks").glob("*.ipynb"))
each_notebook = pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)


@each_notebook
def test_it_is_readable_without_running(path):
    cells = [cell for cell in nbformat.read(path, 4).cells if cell.cell_type == "code"]
    outputs = [output for cell in cells for output in cell.outputs]
    assert path.stat().st_size < 1e6
    assert sum("image/png" in output.get("data", {}) for output in outputs) >= 4
    assert [cell.execution_count for cell in cells] == list(range(1, len(cells) + 1))
    assert not any(re.search(r"\._|locos_tl\.\w+ import", cell.source) for cell in cells)


@each_notebook
@pytest.mark.notebook
@pytest.mark.download
@pytest.mark.process
def test_it_runs_and_its_solutions_pass_their_checks(path, tmp_path, monkeypatch):
    monkeypatch.setenv("LOCOS_QUICK", "1")
    notebook = nbformat.read(path, 4)
    cells = notebook.cells
    exercises = [i for i, cell in enumerate(cells) if "exercise" in cell.metadata.get("tags", ())]
    for index in exercises:
        cells[index].source = cells[index + 2].source.split("```")[1].removeprefix("python")
    NotebookClient(notebook, timeout=300, resources={"metadata": {"path": tmp_path}}).execute()
    assert len(exercises) >= 2
    assert all("Correct." in str(cells[index + 1].outputs) for index in exercises)
