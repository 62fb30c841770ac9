"""Each notebook runs at reduced size, with its solutions in place of its exercises."""

import functools
import re
from contextlib import suppress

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


# For each exercise, slips that a student may make: each replaces a piece of its solution.
SLIPS = {
    "1": [
        [("[..., -N:]", ""), (".mean(-1)", ".sum(-1)"), ("1 - N", "-N"), ("-N:]", "-5:]")],
        [("z[:, :, 11]", "z[:, 11]"), ("blocks.4.", "blocks.3."), ("z[:, :, 11]", "z[:, -1, 11]")],
    ],
    "2": [
        [("alpha * ", ""), ("W_O, u,", "W_O, u / u.norm(),")],
        [("inside.sum() / (~inside).sum() * ", ""), ("sum(-1) - ", "sum(-1) + ")],
    ],
    "3": [
        [(" & (capture.tokens[looked_at] == capture.targets)", ""), (".pattern.", ".phi.")],
        [("z[:, :, best.head] =", "z[:, -1, best.head] ="), ("= mean\n", "= 0\n")],
    ],
    "4": [
        [("/ (metric(clean_logits) - before)", "/ metric(clean_logits)"), ("-1, 4]", "-1]")],
        [("(clean_z - kept[0])", "clean_z"), ("(clean_z - kept[0])", "(kept[0] - clean_z)")],
    ],
    "5": [
        [
            ("block.ln1(stream + change) - block.ln1(stream)", "change"),
            ("+= moved", "-= moved"),
        ],
        [("head not in", "head in"), ("[:, :, others]\n", "[:, :, others] * 0\n")],
    ],
    "6": [
        [("source[:, city]", "0"), ("blocks.0.", "blocks.1."), ("[:, city]", "[:, -1]")],
        [("W_V[1]", "W_V[0]"), ("(a - b)", "a"), ("(a - b)", "(b - a)")],
        [(" / 8", ""), ("rotated(normed @ block.attn.W_Q[4], last)", "normed @ block.attn.W_Q[4]")],
    ],
    "7": [
        [(" - metric(b, *answers)", ""), ("fit.answer, fit.rival", "fit.rival, fit.answer")],
        [("nlargest", "nsmallest"), ('nlargest(5, "effect")', 'nlargest(5, "layer")')],
    ],
}


def check_the_cache(names):
    """A quarter of the cache answers as the whole does, and a tenth holds about a tenth."""
    model, [trial] = names["model"], names["trials"]
    whole = model.cfg.n_layers * model.cfg.n_key_value_heads * len(model.to_tokens(trial.prompt)[0])
    assert names["small"].to_frame()["entries"].sum() / whole == pytest.approx(0.1, rel=0.15)
    quarter = names["curve"].trials.query("keep == 0.25")["generation"].iloc[0]
    assert quarter.split()[0] == lt.generate(model, trial.prompt, max_new_tokens=6).split()[0]


def check_the_citing(names):
    found = names["found"]
    best = [found.sources[index] for index in found.scores.argmax(-1).tolist()]
    assert [source.split()[-1] for source in best] == ["green.", "years.", "Lisbon."]
    assert [len(sources) for sources in found.cited] == [1, 1, 0]


def check_the_steering(names):
    lines = names["curve"].to_frame().set_index(["method", "strength"])["accuracy"]
    assert lines["locos", 0] == lines["random", 1] == 0 < lines["locos", 1]


def check_the_sudoku(names):
    best = names["probes"].to_frame().groupby(["kind", "model"])["exact_match"].max()
    assert best["unit", "trained"] > best["unit", "untrained"]
    assert sorted(names["grid"][:6]) == list("123456")


def check_the_transport(names):
    conductance = names["transport"].measure(torch.stack(names["patterns"])).conductance
    assert conductance.argsort().tolist() == [1, 0, 2]  # the window, the uniform one, the sink
    lengths = names["score"], names["hallucinated"], names["length"]
    assert names["transport"].lc_auroc(*lengths) == pytest.approx(0.5, abs=0.05)


GUIDES = {
    "guide_cache": check_the_cache,
    "guide_citing": check_the_citing,
    "guide_steering": check_the_steering,
    "guide_sudoku": check_the_sudoku,
    "guide_transport": check_the_transport,
}


def run(source, names):
    exec(TransformerManager().transform_cell(source), names)


def is_accepted(answer, check, names, capsys):
    """Whether the check says "Correct." The answer itself must run."""
    run(answer, names)
    with suppress(AssertionError):
        run(check, names)
    return "Correct." in capsys.readouterr().out


@each_notebook
@pytest.mark.notebook
@pytest.mark.download
@pytest.mark.filterwarnings("ignore")
def test_it_runs_and_its_checks_tell_right_from_wrong(path, monkeypatch, capsys, tmp_path):
    monkeypatch.setenv("LOCOS_QUICK", "1")
    monkeypatch.setattr(lt, "load", load_once)
    monkeypatch.chdir(tmp_path)
    cells = nbformat.read(path, 4).cells
    slips = dict(zip(exercises_in(cells), SLIPS.get(path.stem[0], []), strict=True))
    names = {"display": repr}
    verdicts = {}
    with torch.enable_grad():  # which puts back what a notebook switches off
        for index, cell in enumerate(cells):
            if cell.cell_type == "code" and index - 1 not in slips:
                run(cell.source, names)
            if index in slips:
                check = cells[index + 1].source
                solution = cells[index + 2].source.split("```")[1].removeprefix("python")
                for slip in [*slips[index], ("", "")]:
                    answer = solution.replace(*slip)
                    verdicts[index, slip] = is_accepted(answer, check, names, capsys)
    assert [key for key, verdict in verdicts.items() if verdict] == [(x, ("", "")) for x in slips]
    if not slips:
        GUIDES[path.stem](names)
