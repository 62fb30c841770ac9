"""What a release offered still works, and what it stored still opens.

Commit a47bbe0 wrote everything in `samples/release_1`, a4c731a that in `samples/release_2`, and
74b5d4c that in `samples/release_3`.
"""

import json
import shutil
from dataclasses import replace
from pathlib import Path

import pandas as pd
import pytest
from cases import FIT, SAMPLES, assert_close, ending, write_nolima

import locos_tl as lt
from locos_tl.io.files import digest

RELEASE = SAMPLES / "release_1"
RUN = (
    "run --model model --trials trials.csv --teacher-force --methods locos,attention --k 0,2 "
    "--max-new-tokens 3 --also patch --out out"
)
PAPER = (
    "paper --model model --trials nolima --n 4 --lengths 200 --depths 0,1 --teacher-force "
    "--methods locos --max-new-tokens 1 --check-trials 1 --k 1 --out out"
)
TRANSPORT = "transport responses.csv --model model --out out"


def as_it_was_then(name):
    """A table of today's run, without the control that earlier releases did not have."""
    table = pd.read_csv(Path("out", name))
    return (
        table[table["method"] != "wrong_question"].reset_index(drop=True)
        if "method" in table
        else table
    )


@pytest.fixture
def as_released(command, checkpoint):
    """The model and the files that the released commands ran on."""
    shutil.rmtree("model")
    shutil.copytree(checkpoint("llama"), "model")
    shutil.copy(RELEASE / "trials.csv", ".")
    shutil.copy(RELEASE / "responses.csv", ".")
    write_nolima(Path("nolima"))
    return command


def saved_keys():
    keys = []
    for path in Path("out/state/progress").iterdir():
        stage = path.name.partition(".")[0]
        keys += [(stage, json.loads(line)[0]) for line in path.read_text().splitlines()]
    return keys


@pytest.mark.parametrize(
    ("name", "line"), [("run", RUN), ("paper", PAPER), ("transport", TRANSPORT)]
)
@pytest.mark.usefixtures("any_gap")
def test_a_half_finished_run_resumes_to_the_same_numbers(as_released, name, line):
    shutil.copytree(RELEASE / f"half_{name}", "out")
    status, _, err = as_released(line)
    assert status == 0, err
    assert len(saved_keys()) == len(set(saved_keys()))  # nothing was computed twice
    for path in (RELEASE / f"finished_{name}").iterdir():
        then = pd.read_csv(path)
        means = [column for column in then if not column.endswith(("low", "high"))]
        if name == "paper":  # its template ends in a tag, after which it had forced a space
            means.remove("logprob")
        now = as_it_was_then(path.name)
        pd.testing.assert_frame_equal(now[means], then[means], rtol=1e-3, atol=1e-4)


def test_a_half_finished_run_still_refuses_other_trials(as_released):
    shutil.copytree(RELEASE / "half_run", "out")
    Path("trials.csv").write_text(Path("trials.csv").read_text().replace("Lyon", "Metz"))
    assert "other settings (trials" in as_released(RUN)[2]


def test_a_reply_that_the_first_release_cut_at_a_blank_line_is_asked_again(as_released):
    shutil.copytree(RELEASE / "half_run", "out")
    journal = Path("out/state/progress/ablation.0.jsonl")
    first, *rest = journal.read_text().splitlines(keepends=True)
    key, result = json.loads(first)
    emptied = json.dumps([key, result | {"generation": ""}]) + "\n"
    journal.write_text("".join([emptied, *rest]))
    assert as_released(RUN)[0] == 0
    assert key == "0/none/0"
    replies = pd.read_csv("out/generations.csv").query("method == 'none'")["generation"]
    assert replies.iloc[0] == result["generation"] != ""


def test_scores_trials_and_a_lens_open_whole(checkpoint):
    model = lt.load(checkpoint("llama"), device="cpu")
    fit = lt.read_trials(RELEASE / "half_run/trials/fit.jsonl")
    held_out = lt.read_trials(RELEASE / "half_run/trials/held_out.jsonl")
    scores = lt.HeadScores.load(RELEASE / "half_run/locos.json")
    again = lt.score_heads(model, fit, teacher_force=True)["locos"]
    assert_close(scores.per_trial, again.per_trial)
    curve = lt.ablation_curve(model, held_out, scores, k=[1], mode="zero", max_new_tokens=1)
    assert curve.trials.query("method == 'locos'")["heads"].iloc[0] == str(again.top(1)[0])

    lens = lt.TunedLens.load(RELEASE / "lens.safetensors")
    through = lt.score_heads(model, FIT, methods=[lens, "locos"], teacher_force=True)
    assert_close(through["locos_lens"].values[-1], through["locos"].values[-1])


SECOND = SAMPLES / "release_2"
COMMON = "--model model --teacher-force --methods locos --k 0,2 --max-new-tokens 2"
EXTRAS = "--also patch,cache,steer --keep 0.5 --strength 0,1 --steer-heads 2 --check-trials 2"


def resumed(command, name, line):
    shutil.copytree(SECOND / name, "out")
    for path in SECOND.glob("*.*"):
        shutil.copy(path, ".")
    status, _, err = command(f"{line} --out out")
    assert status == 0, err
    computed = {x.name.partition(".")[0] for x in Path("out/state/progress").glob("*.v3.jsonl")}
    return computed - {"means", "ablation_wrong_question"}  # which those versions did not keep


def assert_has_the_numbers_of_a_new_run():
    model = lt.load("model")
    fit, held_out = (lt.read_trials(f"out/trials/{name}.jsonl") for name in ("fit", "held_out"))
    scores = lt.score_heads(model, fit, teacher_force=True)["locos"]
    assert_close(lt.HeadScores.load("out/locos.json").per_trial, scores.per_trial)
    want = lt.ablation_curve(model, held_out, scores, k=[0, 2], calibrate_on=fit, max_new_tokens=2)
    got = pd.read_csv("out/generations.csv", keep_default_na=False)
    assert got["heads"].tolist() == want.trials["heads"].tolist()
    assert_close(got["logprob"].tolist(), want.trials["logprob"].tolist())


@pytest.mark.filterwarnings("ignore:.*attention sink")
def test_version_2_resumes_on_its_own_trials_and_keeps_its_work(as_released):
    computed = resumed(as_released, "run", f"run {COMMON} --trials questions.csv {EXTRAS}")
    assert computed == {"steering", "cache"}  # whose methods have changed
    for path in (SECOND / "run").glob("*.csv"):
        if path.name.startswith(("steering", "cache")):
            continue
        then = pd.read_csv(path)
        now = as_it_was_then(path.name)
        pd.testing.assert_frame_equal(now[list(then)], then, rtol=1e-3, atol=1e-4)


@pytest.mark.filterwarnings("ignore:.*attention sink")
def test_an_answer_that_was_forced_after_a_space_too_many_is_computed_again(as_released):
    computed = resumed(as_released, "quoted", f"run {COMMON} --trials quoted.jsonl")
    assert computed == {"ablation", "ablation_no_needle"}  # the held-out prompts end in a quote
    assert_has_the_numbers_of_a_new_run()


@pytest.mark.filterwarnings("ignore:.*attention sink")
def test_results_of_a_ranking_that_has_changed_since_are_computed_again(as_released):
    """Three of its four scoring trials had run out of memory."""
    computed = resumed(as_released, "stale", f"run {COMMON} --trials questions.csv")
    assert computed == {"scoring", "ablation"}
    assert_has_the_numbers_of_a_new_run()


def test_citations_of_sentences_that_were_cut_wrongly_are_computed_again(as_released):
    resumed(as_released, "cite", "cite prompts.csv --model model")
    again = Path("out/state/progress/citing.0.v3.jsonl").read_text().splitlines()
    assert 4 in [len(json.loads(line)[1]["sources"]) for line in again]
    assert as_released("cite prompts.csv --model model --out new")[0] == 0
    pd.testing.assert_frame_equal(*(pd.read_csv(f"{x}/citations.csv") for x in ("out", "new")))
    Path("prompts.csv").write_text("prompt\nAnother one.\n")
    assert "other settings (prompts" in as_released("cite prompts.csv --model model --out out")[2]


def test_a_stored_needle_that_was_cut_wrongly_is_marked_again(as_released):
    rows = [
        {
            "context": f'It is 13" wide. {x} has it. So 15" it is.',
            "question": "Who?",
            "answers": [x],
        }
        for x in ("Ida", "Bo")
    ]
    Path("squad.json").write_text(json.dumps(rows))
    line = "score --model model --trials squad.json --teacher-force --methods locos --out out"
    assert as_released(line)[0] == 0
    want = lt.HeadScores.load("out/locos.json").values
    uncut = [replace(x, needle=x.context) for x in lt.read_trials("out/trials/fit.jsonl")]
    lt.Trials(uncut).save("out/trials/fit.jsonl")
    run = json.loads(Path("out/state/run.json").read_text()) | {"version": 2}
    run["inputs"]["fit"] = digest(Path("out/trials/fit.jsonl").read_text())
    Path("out/state/run.json").write_text(json.dumps(run))
    assert as_released(line)[0] == 0
    assert_close(lt.HeadScores.load("out/locos.json").values, want)


def test_version_3_resumes_with_nothing_left_to_compute(as_released):
    shutil.copytree(SAMPLES / "run_v3", "out")
    shutil.copy(SECOND / "questions.csv", ".")
    before = saved_keys()
    assert as_released(f"run {COMMON} --trials questions.csv --out out")[0] == 0
    assert saved_keys() == before
    assert_has_the_numbers_of_a_new_run()


THIRD = SAMPLES / "release_3"
PLANTED = "--model planted --trials signs.jsonl"
EVERY_STAGE = (
    f"run {PLANTED} --teacher-force --methods locos --k 0,1 --max-new-tokens 1 --edges 5 --steps 2 "
    "--keep 0.5,1 --strength 0,1 --steer-heads 2 --also patch,circuit,cache,steer,direct-path"
)
EDGES = {"edges", "attention", "circuits"}  # which had no positions and no KL divergence
CIRCUIT = "circuit --model planted --edges 5 --steps 2 --pairs"


@pytest.mark.parametrize(
    ("name", "line", "wrong"),
    [
        (
            "run",
            EVERY_STAGE,
            {"cache", *EDGES},
        ),  # a cache held more than its share of a short prompt
        ("screened", f"patch {PLANTED} --screen", {"attribution_patching"}),
        ("circuit", f"{CIRCUIT} pairs.csv", EDGES),
        ("spaced", f"{CIRCUIT} spaced.csv", {"patch", *EDGES}),
        ("cite", "cite prompts.jsonl --model model", {"citing"}),
        ("cache", "cache --model planted --trials other.jsonl --keep 1 --max-new-tokens 1", set()),
    ],
)
def test_version_3_computes_again_just_what_was_wrong(as_released, checkpoint, name, line, wrong):
    shutil.copytree(checkpoint("hand_set"), "planted")
    shutil.copytree(THIRD / name, "out")
    for path in THIRD.glob("*.*"):
        shutil.copy(path, ".")
    before = saved_keys()
    status, _, err = as_released(f"{line} --out out")
    assert status == 0, err
    assert {stage for stage, _ in set(saved_keys()) - set(before)} == wrong
    for path in [] if wrong - {"cache", *EDGES} else (THIRD / name).glob("*.csv"):
        then = pd.read_csv(path)
        now = pd.read_csv(Path("out", path.name))[then.columns]
        pd.testing.assert_frame_equal(now, then, rtol=1e-3, atol=1e-4)


def test_a_probe_of_the_third_release_still_serves_its_model(checkpoint):
    model = lt.load(checkpoint("llama"), device="cpu")
    found = lt.cite(model, "It is red.\n", "Red.", support=THIRD / "support.safetensors")
    assert found.support_method == "probe"


def test_a_run_that_failed_does_not_block_its_folder(command):
    lt.Trials([ending("C", needle=f"Fact {i}.") for i in range(2)]).save("wrong.jsonl")
    line = "score --model model --methods locos --max-new-tokens 3 --out out --trials"
    assert "No trial of 2 was answered correctly" in command(f"{line} wrong.jsonl")[2]
    assert command(f"{line} trials.jsonl")[0] == 0
    assert len(lt.HeadScores.load("out/locos.json").trials) == 6
    assert "other settings" in command(f"{line} wrong.jsonl")[2]
