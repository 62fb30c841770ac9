"""Tables and figures for a paper, and rankings of different models."""

import shutil

import pytest
import torch
from cases import FIT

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
    with pytest.raises(ValueError, match="pip install kaleido"):
        lt.HeadScores(torch.eye(3)).save_plot(tmp_path / "map.pdf")


@pytest.mark.filterwarnings("ignore")
def test_every_result_names_its_model_its_weights_and_its_data(checkpoint, tmp_path):
    model = lt.load(checkpoint("llama"), device="cpu")
    model.enable_compatibility_mode(disable_warnings=True)
    lt.Trials(FIT[:2]).save(tmp_path / "mine.jsonl")
    trials = lt.read_trials(tmp_path / "mine.jsonl")
    scores = lt.score_heads(model, trials, methods=["dla", "attention"], teacher_force=True)
    short = {"max_new_tokens": 1}
    on_trials = [
        scores,
        scores["dla"],
        lt.compare(scores),
        lt.ablation_curve(model, trials, scores, k=[1], mode="zero", **short),
        lt.steering_curve(model, trials, scores, k=1, strength=0, **short),
        lt.cache_curve(model, trials, keep=[1], **short),
        lt.direct_path_check(model, trials),
        lt.patch_residual(model, trials),
        lt.patch_paths(model, trials, "L2H0"),
        lt.inspect_head(model, "L1H0", trials),
    ]
    on_a_text = [
        lt.attribute(model, trials[0], **short),
        lt.cite(model, trials[0].prompt, " so"),
        lt.transport.diagnose(model, trials[0].prompt, "so"),
    ]
    for number, result in enumerate(on_trials + on_a_text):
        subtitle = result.plot().layout.title.subtitle.text
        for shown in (repr(result), result._repr_html_(), result.to_latex(), subtitle):
            assert checkpoint("llama").name in shown
            assert "processed weights" in shown
            assert (" of mine.jsonl" in shown) == (number < len(on_trials))


def test_two_models_of_one_name_are_told_apart(llama):
    meta = {"model": "m", "revision": "0123456789", "weights": "raw", "fingerprint": "other"}
    with pytest.raises(ValueError, match=r"m \(revision 01234567\).* \(weights \w{8}\)"):
        lt.ablation_curve(llama, FIT, lt.HeadScores(torch.ones(3, 4), meta=meta), mode="zero")
