"""Tables and figures for a paper, and rankings of different models."""

import shutil

import pytest
import torch

import locos_tl as lt
from locos_tl.io import display


def test_latex_keeps_users_text_as_text():
    scores = lt.HeadScores(torch.tensor([[0.5, -2.0]]), method=r"50% of \input{x} & $y_1^2$ #~")
    assert scores.to_latex().splitlines()[2:] == [
        r"\caption{Top heads by 50\% of \textbackslash{}input\{x\} \& \$y\_1\textasciicircum{}2\$ "
        r"\#\textasciitilde{}}",
        r"\begin{tabular}{lr}",
        r"\toprule",
        r"head & score \\",
        r"\midrule",
        r"L0H0 & 0.500 \\",
        r"L0H1 & -2.000 \\",
        r"\bottomrule",
        r"\end{tabular}",
        r"\end{table}",
    ]


@pytest.mark.process
@pytest.mark.skipif(not shutil.which("chromium"), reason="needs Chromium on the PATH")
def test_figures_as_pdf_and_svg(tmp_path):
    scores = lt.HeadScores(torch.eye(3), method="mine")
    scores.save_plot(tmp_path / "map.pdf")
    scores.save_plot(tmp_path / "map.svg")
    assert (tmp_path / "map.pdf").read_bytes().startswith(b"%PDF")
    assert "mine by head" in (tmp_path / "map.svg").read_text(encoding="utf-8")


def test_without_the_extra_it_is_named(tmp_path, monkeypatch):
    monkeypatch.setattr(display, "find_spec", lambda name: None)
    with pytest.raises(ValueError, match=r"locos-tl\[figures\]"):
        lt.HeadScores(torch.eye(3)).save_plot(tmp_path / "map.pdf")


def test_models_of_different_shapes_are_compared_by_depth():
    small = torch.zeros(5, 4)
    small[3] = 1  # covers the depths 0.6 to 0.8
    large = torch.zeros(20, 2)
    large[[14, 17]] = 1  # 0.7 to 0.75, and 0.85 to 0.9
    found = lt.compare({"small": lt.HeadScores(small), "large": lt.HeadScores(large)}, k=4)
    row = found.to_frame().iloc[0]
    assert [row["overlap"], row["depth_a"], row["depth_b"]] == pytest.approx([0.5, 0.7, 0.8])
    assert row["spearman"] == pytest.approx(0.375)  # of two sets of 2 in 10 that share 1
    assert list(found.plot().data[-2].y) == pytest.approx([0] * 6 + [0.5, 0.5, 0, 0])
