"""Where a reply starts and ends, and what it counts as."""

import pytest
from cases import MILL, ROAD, ROME, assert_close, ending
from oracle import Plain

import locos_tl as lt

pytestmark = pytest.mark.filterwarnings("ignore:Only . of . trials")
NO_ABLATION = {"k": [0], "mode": "zero", "controls": []}
HEADS = {"x": ["L0H0"]}


def test_a_reply_may_start_with_blank_lines(wordy):
    trial = ending("I", "gate")
    scores = lt.score_heads(wordy, [trial])
    assert scores.trials.loc[0, ["generation", "verdict"]].tolist() == ["The gate.", "correct"]
    plain = Plain(wordy.original_model.name_or_path)
    reply = plain.tokenizer.encode("\n\n The gate", add_special_tokens=False)
    assert_close(scores["locos"].values, plain.scores(trial, reply, [2])["locos"][0])
    assert lt.ablation_curve(wordy, [trial], HEADS, **NO_ABLATION).trials["accuracy"][0] == 1


@pytest.mark.download
def test_pythia_answers_after_two_newlines():
    prompt = "Q:\n\nIt rained. The gate is red. The road was quiet. What colour is the gate?\n\nA:"
    model = lt.load("EleutherAI/pythia-70m", device="cpu")
    scores = lt.score_heads(model, [lt.Trial(prompt, "The gate is red.", "red")])
    assert scores.trials["generation"][0].startswith("The gate is red")


@pytest.mark.parametrize(
    ("end_at", "generation"),
    [("line", "office?"), ("newline token", "office?\n so <answer> garden</answer>")],
)
def test_the_end_of_a_reply(wordy, end_at, generation):
    curve = lt.ablation_curve(wordy, [ending("M")], HEADS, end_at=end_at, **NO_ABLATION)
    assert curve.trials["generation"][0] == generation


@pytest.mark.filterwarnings("ignore:.*prose of our own")
def test_wus_needles_are_judged_by_recall(wordy):
    def trial(answer):
        row = {"needle": f"You should {answer}.", "real_needle": answer, "question": "What?"}
        [placed] = lt.read_trials([row], model=wordy, lengths=[120], depths=[0.5])
        return lt.Trial(placed.prompt + " K:", placed.needle, answer, meta=placed.meta)

    # The model says "sit by Dolores Park!": three words of four, and then two of four.
    table = lt.score_heads(wordy, [trial("sitting in Dolores Park"), trial("sit in a park")]).trials
    assert table[["verdict", "steps"]].values.tolist() == [["correct", 3], ["wrong", 0]]


def test_scoring_and_ablation_judge_alike(wordy):
    trial = lt.Trial(
        f"{MILL}{ROME} K:", ROME, "the Dolores Park.", meta={"metric": "normalised match"}
    )
    assert lt.score_heads(wordy, [trial]).trials["steps"][0] == 2
    assert lt.ablation_curve(wordy, [trial], HEADS, **NO_ABLATION).trials["accuracy"][0] == 1


def test_empty_and_cut_off_replies_are_counted_apart(wordy):
    trials = [ending(script, "gate", needle=f"Fact {script}.") for script in "IJKN"]
    verdicts = ["correct", "empty", "wrong", "cut off"]
    scores = lt.score_heads(wordy, trials, max_new_tokens=9)
    curve = lt.ablation_curve(wordy, trials, HEADS, max_new_tokens=9, **NO_ABLATION)
    assert scores.trials["verdict"].tolist() == curve.trials["verdict"][:4].tolist() == verdicts
    assert curve.to_frame()[["empty", "cut_off"]].values.tolist() == [[1, 1]]
    for result in (scores, scores["locos"], curve):
        assert "1 was empty: use the chat template" in repr(result)
        assert "1 was cut off before any answer: raise max_new_tokens" in repr(result)


def test_accuracy_is_printed_beside_rouge_l(scripted):
    curve = lt.ablation_curve(scripted, [ending("B")], HEADS, **NO_ABLATION)
    lines = [line.split() for line in repr(curve).splitlines()]
    assert ["ROUGE-L", "x", "0.67"] in lines
    assert ["accuracy", "x", "1.00"] in lines


def test_a_needle_that_holds_the_attention_sink_is_warned_of(checkpoint):
    model = lt.load(checkpoint("llama", adds_bos=False), device="cpu")
    trials = [lt.Trial(f"{lead}{ROME} {ROAD}It is", ROME, "x") for lead in ("", MILL)]
    with pytest.warns(UserWarning, match="In 1 of 2 trials the needle holds the first token"):
        assert "attention sink" in repr(lt.score_heads(model, trials, teacher_force=True))
