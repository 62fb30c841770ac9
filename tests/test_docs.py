"""The manual's Python examples run, on a tiny model in place of the named one; its links hold."""

import math
import re
from dataclasses import replace

import pytest
import typer
from cases import ROOT, SAMPLES, assert_close, ending, hooks_on, task_for
from oracle import Plain, PlainPair

import locos_tl as lt
from locos_tl.cli import app

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md")), ROOT / "CHANGELOG.md"]
PAGES.append(ROOT / "CONTRIBUTING.md")


def examples(text):
    return re.findall(r"```python\n(.*?)```", text, re.DOTALL)


TODAY = {page.name: examples(page.read_text(encoding="utf-8")) for page in PAGES}


UPGRADE_STEPS = {  # of CHANGELOG.md
    'scores["locos"], keep=0.25': "keep=0.25",
    '{"locos": scores["locos"]}, keep=[0.1': "keep=[0.1",
    "found.inputs()": "found.to_frame()",
}


def released(folder):
    text = (SAMPLES / folder / "examples.md").read_text(encoding="utf-8")
    for old, new in UPGRADE_STEPS.items():
        text = text.replace(old, new)
    _, *pages = text.split("\n## ")
    return {page.partition("\n")[0]: examples(page) for page in pages}


MANUALS = {"of 0.1.0": released("release_2"), "of 0.2.0": released("release_3"), "today": TODAY}
# Each page's code after the first example of method.md, which all pages start from.
PROGRAMS = {
    (manual["method.md"][0], *code): f"{name} {when}"
    for when, manual in MANUALS.items()
    for name, code in manual.items()
    if code
}


def check_the_scores(names, plain):
    assert_close(names["scores"]["locos"].values, plain.pooled(names["fit"])["locos"])


def check_the_curve(names, plain):
    """Its untouched model, which every curve has at 0."""
    untouched = names["curve"].to_frame().iloc[0]
    want = [plain.logprob(trial) for trial in names["held_out"]]
    assert untouched["logprob"] == pytest.approx(sum(want) / len(want), abs=1e-3)


def check_the_circuit(names, plain):
    task = names.get("fit_pairs") or names.get("asked") or names["pairs"]
    pairs = [PlainPair(plain, task, index) for index in range(len(task))]
    gaps = [pair.metric("clean") - pair.metric("corrupted") for pair in pairs]
    assert names["circuit"].gap == pytest.approx(sum(gaps) / len(gaps), abs=1e-3)


def check_the_direct_path(names, plain):
    locos = names["check"].to_frame()["locos"].tolist()
    assert_close(locos, plain.pooled(names["fit"])["locos"].flatten())


def check_the_steering(names, plain):
    unsteered = names["curve"].trials.query("method == 'locos' and strength == 0")
    want = [plain.greedy(trial.prompt, 20).strip() for trial in names["held_out"]]
    assert unsteered["generation"].str.strip().tolist() == want


def check_the_cache(names, plain):
    entry = 2 * 4 * plain.W_O(0).shape[1]  # a key and a value in float32
    assert names["small"].nbytes == entry * names["small"].to_frame()["entries"].sum() > 0


def check_the_citations(names, plain):
    statements = ["It lasts **two years**.", "You also get a free cookbook."]
    assert names["found"].statements == statements


def check_the_explorer(names, plain):
    explorer = names["explorer"]
    with plain.ablated(explorer.ablated, "query", "mean", [x.prompt for x in names["held_out"]]):
        assert explorer.probability == pytest.approx(math.exp(plain.logprob(explorer.trial)), 1e-3)


def check_the_recipes(names, plain):
    """The projection and the steering vector, each as a hook on the plain model."""
    trial = names["held_out"][0]
    offsets = plain.tokenizer(trial.prompt, return_offsets_mapping=True)["offset_mapping"]
    [(start, end)] = trial.spans
    needle = [index for index, (a, b) in enumerate(offsets) if a < end and b > start]
    last = len(plain.tokenizer.encode("My day has been")) - 1

    def project(block, inputs):
        inputs[0][0, needle] = names["project_out"](inputs[0][0, needle])

    def steer(block, inputs):
        inputs[0][0, last:] += names["joy"] - names["grief"]

    with plain.layers[2].register_forward_pre_hook(project):
        assert names["after"].trials["logprob"][0] == pytest.approx(plain.logprob(trial), abs=1e-3)
    with plain.layers[2].register_forward_pre_hook(steer):
        assert names["steered"].partition("\n")[0] == plain.greedy("My day has been", 8)
    for head in names["scores"]["locos"].top(5):
        assert names["without"]["attention"].values[head] < 0  # the needle's, 0, less the rest


def check_the_files(names, plain):
    [trial] = lt.read_trials("trials.jsonl")
    assert [trial.prompt[start:end] for start, end in trial.spans] == ["Ida is in Lyon."]
    assert_close(lt.HeadScores.load("locos.json").values, plain.pooled(names["fit"])["locos"])


def check_the_probes(names, plain):
    units = names["probes"].to_frame().query("kind == 'unit'").groupby("model")["exact_match"].max()
    assert units["trained"] > units["untrained"]


def check_the_transport(names, plain):
    found = names["found"]
    assert (found.cheeger_low - 1e-5 <= found.conductance).all()
    assert (found.conductance <= found.cheeger_high + 1e-5).all()


CHECKS = {
    "cache.md": check_the_cache,
    "causal-checks.md": check_the_direct_path,
    "circuits.md": check_the_circuit,
    "citing.md": check_the_citations,
    "experiments.md": check_the_recipes,
    "explorer.md": check_the_explorer,
    "finding.md": check_the_circuit,
    "formats.md": check_the_files,
    "method.md": check_the_curve,
    "README.md": check_the_circuit,
    "steering.md": check_the_steering,
    "sudoku.md": check_the_probes,
    "transport.md": check_the_transport,
}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("program", PROGRAMS, ids=PROGRAMS.values())
@pytest.mark.usefixtures("any_gap")
def test_examples_run(program, scripted, checkpoint, monkeypatch, tmp_path):
    def trials(model, *_, **__):  # ones that the scripted model can answer
        made = [ending("A", needle=f"Fact number {i}?") for i in range(4)]
        return lt.Trials(replace(trial, context=trial.needle) for trial in made)

    monkeypatch.chdir(tmp_path)
    load = lt.load
    monkeypatch.setattr(lt, "load", lambda name: load(name) if "t5" in name else scripted)
    monkeypatch.setattr(lt, "make_trials", trials, raising=False)
    monkeypatch.setattr(lt, "make_task", lambda model, *_, **__: task_for(model, [0, 2]))
    monkeypatch.setattr("plotly.graph_objects.Figure.show", lambda _, **__: None)
    folder = checkpoint("scripted")
    names = {}
    for code in program:
        tiny = code.replace("k=[0, 5, 10, 20]", "k=[0, 5]").replace("n=1000", "n=10")
        tiny = tiny.replace("top(40)", "top(4)")
        exec(tiny.replace('"HuggingFaceTB/SmolLM2-135M-Instruct"', repr(str(folder))), names)
    check_the_scores(names, Plain(folder))
    page, _, when = PROGRAMS[program].partition(" ")
    if when == "today":
        CHECKS[page](names, Plain(folder))
    assert hooks_on(scripted) == {}


def test_the_manual_uses_public_names_only():
    code = "\n".join(block for blocks in TODAY.values() for block in blocks)
    assert re.findall(r"(?:from|import) locos_tl\.\S+", code) == []
    assert set(re.findall(r"\blt\.(\w+)", code)) <= set(lt.__all__)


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


def test_the_architecture_names_files_that_exist():
    text = (ROOT / "docs" / "architecture.md").read_text(encoding="utf-8")
    paths = re.findall(r"`(\w+/[\w/.]*)`", text)
    package = ROOT / "locos_tl"
    homes = (ROOT, package)
    assert len(paths) > 30
    assert [path for path in paths if not any((home / path).exists() for home in homes)] == []
