"""Teacher forcing says that it happened, and puts the answer where the model would."""

from dataclasses import replace
from pathlib import Path

import pytest
import tiny
from cases import FIT, HELD_OUT, ROME, assert_close, ending
from oracle import Plain

import locos_tl as lt

EMPTY_BLOCK = "<think>\n\n</think>\n\n"


def after_an_empty_block(trials):
    return [lt.Trial(t.prompt + EMPTY_BLOCK, t.needle, t.answer) for t in trials]


@pytest.mark.parametrize(("script", "said"), [("A", "Italian."), ("H", "French")])
def test_a_forced_view_says_so_and_keeps_the_models_own_reply(scripted, script, said):
    view = lt.attribute(scripted, ending(script), teacher_force=True)
    assert (view.forced, view.generation) == (True, said)
    assert "teacher-forced" in repr(view)


def test_a_forced_trial_has_no_generation(scripted):
    trials = lt.score_heads(scripted, [ending("H")], teacher_force=True).trials
    assert trials[["verdict", "generation"]].values.tolist() == [["forced", ""]]


def test_a_forced_answer_does_not_stand_where_the_thinking_would_start(llama, checkpoint):
    plain = Plain(checkpoint("llama"))
    thinking = lt.Trials(FIT[:2]).as_chat(llama, thinking=True)
    closed = after_an_empty_block(thinking)

    scores = lt.score_heads(llama, thinking, teacher_force=True)["locos"]
    assert_close(scores.values, plain.pooled(closed)["locos"])
    assert "empty thinking block" in repr(scores)

    options = {"k": [0], "mode": "zero", "controls": [], "max_new_tokens": 1}
    curve = lt.ablation_curve(llama, thinking, {"x": ["L0H0"]}, **options)
    logprobs = curve.trials.query("method == 'none'")["logprob"].tolist()
    assert_close(logprobs, [plain.logprob(trial) for trial in closed])

    def direct_path(trials):
        frame = lt.direct_path_check(llama, trials).to_frame()
        return frame.select_dtypes("float").fillna(0).to_numpy()

    assert_close(direct_path(thinking), direct_path(closed))


@pytest.mark.usefixtures("any_gap")
def test_patching_forces_the_answer_after_the_block_too(llama):
    clean = lt.Trials(HELD_OUT[1:2]).as_chat(llama, thinking=True)[0]
    corrupted = replace(
        clean,
        prompt=clean.prompt.replace("red", "rod"),
        needle="The gate is rod.",
        answer="rod",
    )
    got = lt.patch_heads(llama, [clean], corruption=[corrupted])
    clean, corrupted = after_an_empty_block([clean, corrupted])
    want = lt.patch_heads(llama, [clean], corruption=[corrupted])
    assert_close(got.values, want.values)


def test_an_answer_prefix_is_not_put_inside_a_block_that_the_template_opens(checkpoint):
    model = lt.load(checkpoint("llama"), device="cpu")
    model.tokenizer.chat_template = tiny.CHAT.partition("{% if")[0] + "<think>"
    [trial] = lt.Trials(FIT[:1]).as_chat(model, answer_prefix="It is")
    assert trial.prompt.endswith("<bot><think></think>\n\nIt is")
    assert trial.needle == ROME


@pytest.mark.usefixtures("any_gap")
def test_the_report_says_which_sections_are_forced(command):
    line = "run --model model --trials trials.jsonl --k 1 --also direct-path,patch"
    assert command(line)[0] == 0
    sections = Path("locos-results/report.html").read_text(encoding="utf-8").split("<h2")[1:]
    for title in ("Are late layers real", "Patching"):
        [section] = [text for text in sections if title in text.partition("</h2>")[0]]
        assert "teacher-forced" in section
