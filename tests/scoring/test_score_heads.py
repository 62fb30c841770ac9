"""Answer steps, verdicts, pooling and detectors."""

import warnings

import pytest
import torch
from cases import FIT, MILL, ROME, assert_close, ending
from oracle import Plain

import locos_tl as lt
from locos_tl.model.view.model_view import ModelView

pytestmark = pytest.mark.filterwarnings("ignore:Only . of . trials")


@pytest.fixture(scope="module")
def plain(checkpoint):
    return Plain(checkpoint("scripted"))


def tokens(plain, *words):
    return [i for word in words for i in plain.tokenizer.encode(word, add_special_tokens=False)]


@pytest.mark.parametrize(
    ("trial", "reply", "steps", "generation"),
    [
        (ending("A"), [" Italian"], [0], "Italian."),
        (ending("A", ["Latin", "ITALIAN"]), [" Italian"], [0], "Italian."),
        (ending("B"), [" surely", " Ital", "ian"], [1, 2], "surely Italian!"),
        (ending("D"), ["<think> hmm Greek</think>\n\n Italian"], [5], "Italian."),
        (ending("G", "東京"), ["東京"], [0, 1, 2, 3, 4, 5], "東京です."),
    ],
)
def test_steps_are_where_the_model_says_the_answer(
    scripted, plain, trial, reply, steps, generation
):
    want = plain.scores(trial, tokens(plain, *reply), steps)
    scores = lt.score_heads(scripted, [trial, ending("E")], chunk_size=5)
    for method in scores:
        assert_close(scores[method].values, want[method].mean(0))
    assert scores.trials.loc[0, ["generation", "verdict", "steps"]].tolist() == [
        generation,
        "correct",
        len(steps),
    ]


def test_verdicts(scripted):
    trials = [ending("C", "no"), ending("F", "no"), ending("D", "Greek"), ending("E"), ending("A")]
    with pytest.warns(UserWarning, match="Only 1 of 5 trials"):
        table = lt.score_heads(scripted, trials, max_new_tokens=3).trials
    assert table["verdict"].tolist() == ["wrong", "cut off", "wrong", "cut off", "correct"]
    assert table["generation"].tolist()[:4] == [
        "know.",
        "nothing.",
        "Italian.",
        "again again again",
    ]


def test_thinking_has_a_budget(scripted):
    with pytest.raises(ValueError, match=r"1 was still thinking.*thinking_budget"):
        lt.score_heads(scripted, [ending("D")], thinking_budget=3)


def test_a_template_may_open_the_thinking_block(scripted):
    trial = lt.Trial(f"{MILL}{ROME}<think>", ROME, "Italian")
    assert lt.score_heads(scripted, [trial]).trials["generation"][0] == "Italian."


def test_an_answer_given_at_once_is_not_decoded(scripted, monkeypatch):
    calls = []
    step = ModelView.step
    monkeypatch.setattr(
        ModelView, "step", lambda *args, **k: calls.append(args[4]) or step(*args, **k)
    )
    greedy = lt.score_heads(scripted, [ending("A")])
    assert calls == [[], [7, 8]]  # a prefill with no logits, then the forced pass
    forced = lt.score_heads(scripted, [ending("A")], teacher_force=True)
    assert all(torch.equal(greedy[method].values, forced[method].values) for method in greedy)


@pytest.mark.parametrize(
    ("trial", "reply", "steps", "others"),
    [
        (ending("B"), [" surely", " Ital", "ian", "!"], [1, 2], [0, 3]),
        (ending("H", "French"), [" French"], [0], [1]),  # the step that stops is all there is
    ],
)
def test_contrastive(scripted, plain, trial, reply, steps, others):
    mass = plain.scores(trial, tokens(plain, *reply), steps)["mass"]
    got = lt.score_heads(scripted, [trial], methods=["contrastive"])["contrastive"]
    assert_close(got.values, mass[steps].mean(0) - mass[others].mean(0))


def test_no_correct_trial_shows_generations_and_ways_out(scripted):
    with pytest.raises(ValueError, match=r"gave 'know\.'.*chat.*answer prefix.*teacher_force"):
        lt.score_heads(scripted, [ending("C"), ending("F")])


def test_steps_are_pooled_unless_trials_are_asked_for(llama, checkpoint):
    each = [Plain(checkpoint("llama")).scores(trial)["locos"] for trial in FIT]
    scores = lt.score_heads(llama, FIT, methods="locos", teacher_force=True)["locos"]
    assert scores.steps.tolist() == [len(one) for one in each]
    assert len(set(scores.steps.tolist())) > 1
    assert_close(scores.per_trial, torch.stack([one.mean(0) for one in each]))
    assert_close(
        scores.reweight("trials").values, torch.stack([one.mean(0) for one in each]).mean(0)
    )


def test_wu_finds_a_head_that_is_made_to_copy(llama):
    trial = lt.Trial(f"{MILL}Its code is 7. The code:\n", "Its code is 7.", "7")
    source = lt.attribute(llama, trial, teacher_force=True).tokens.index("7")

    def look_at_the_source(pattern, hook):
        if pattern.shape[-1] > source:
            pattern[:, 2] = torch.eye(pattern.shape[-1])[source]
        return pattern

    with llama.hooks([("blocks.1.attn.hook_pattern", look_at_the_source)]):
        assert lt.score_heads(llama, [trial], teacher_force=True)["wu"]["L1H2"] == 1


def test_wu_says_when_it_is_blind(llama):
    wu = lt.score_heads(llama, [lt.Trial(f"{MILL}{ROME} It is:\n", ROME, "7")], teacher_force=True)[
        "wu"
    ]
    assert "not in the needle" in repr(wu)
    with pytest.warns(UserWarning, match="wu is 0 for every head"):
        assert wu.top(12) != sorted(wu.top(12))


def test_own_detectors(llama):
    def needle_write(c):
        return c.phi[..., c.needle].sum(-1)

    def other_write(c):
        return c.phi[..., ~c.needle].sum(-1)

    scores = lt.score_heads(
        llama, FIT, methods=[needle_write, other_write, "dla"], teacher_force=True
    )
    assert_close(scores["needle_write"].values + scores["other_write"].values, scores["dla"].values)

    steps = {"steps": lambda c: torch.full((3, 4), len(c.targets))}
    counted = lt.score_heads(llama, FIT, methods=steps, teacher_force=True)["steps"]
    assert counted["L0H0"] == pytest.approx(float(counted.steps.float().mean()))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"methods": ["locus"]}, "Unknown method 'locus': choose from locos"),
        ({"methods": []}, "methods is empty"),
        ({"methods": [lambda c: 1, lambda c: 2]}, "Two methods are named"),
        ({"methods": [lambda c: c.phi]}, "returned .3, 4, .* on trial [012]"),
        ({"methods": [lambda c: c.phi.sum(-1) / 0]}, "NaN or infinity on trial [012]"),
        ({"methods": ["contrastive"]}, "drop teacher forcing"),
        ({"chunk_size": 0}, "chunk_size must be a whole number"),
        ({"seed": "one"}, "seed must be a whole number"),
    ],
)
def test_bad_options(llama, options, message):
    with pytest.raises(ValueError, match=message):
        lt.score_heads(llama, FIT, teacher_force=True, **options)


@pytest.mark.parametrize(("trials", "message"), [([], "empty"), (["text"], "item 0 is a str")])
def test_bad_trials(llama, trials, message):
    with pytest.raises(ValueError, match=message):
        lt.score_heads(llama, trials)


def test_a_long_prompt_is_refused_with_both_lengths(llama, checkpoint):
    trial = lt.Trial(MILL * 150 + ROME, ROME, "x", id="long")
    length = len(Plain(checkpoint("llama")).encode(trial)[0])
    with pytest.raises(ValueError, match=f"Trial long has {length} tokens.* holds 1024"):
        lt.score_heads(llama, [*FIT, trial])


def test_a_prompt_may_fill_the_context_or_be_shorter_than_the_window(checkpoint):
    plain = Plain(checkpoint("gpt2"))
    room = len(plain.encode(FIT[0])[0]) + len(plain.forced(FIT[0])[0])
    folder = checkpoint("gpt2", max_position_embeddings=room)
    trials = [FIT[0], lt.Trial("Rome is", "Rome", "a very old city indeed")]
    want = Plain(folder).pooled(trials)
    model = lt.load(folder)
    for method, scores in lt.score_heads(model, trials, teacher_force=True).items():
        assert_close(scores.values, want[method])
    curve = lt.ablation_curve(model, trials[:1], {"x": [(0, 0)]}, k=[1], mode="zero")
    assert curve.trials["generation"][0] == Plain(folder).greedy(
        FIT[0].prompt, len(plain.forced(FIT[0])[0])
    )


def test_scoring_under_ablation(llama, checkpoint):
    plain = Plain(checkpoint("llama"))
    heads = [(1, 2)]
    for site in ("query", "output"):
        with plain.ablated(heads, site, "mean", [FIT[0].prompt]):
            want = plain.pooled(FIT)["locos"]
        if site == "output":
            want[1, 2] = 0  # it writes a constant, from nowhere
        with lt.ablate(llama, heads, site=site, calibrate_on=FIT[:1]):
            assert_close(lt.score_heads(llama, FIT, teacher_force=True)["locos"].values, want)


def test_an_edit_of_z_that_phi_cannot_describe_is_refused(llama):
    with (
        llama.hooks([("blocks.1.attn.hook_z", lambda z, hook: z.flip(-1))]),
        pytest.raises(ValueError, match="hook_z of L1H0"),
    ):
        lt.score_heads(llama, FIT, teacher_force=True)


def test_scoring_is_silent_and_leaves_the_random_state_alone(llama, capfd):
    state = torch.get_rng_state()
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        repr(lt.score_heads(llama, FIT, teacher_force=True, progress=False))
    assert torch.equal(state, torch.get_rng_state())
    assert capfd.readouterr() == ("", "")


def test_attribution(scripted, plain):
    view = lt.attribute(scripted, ending("B"))
    assert (view.answer_tokens, view.forced) == ([" Ital", "ian"], False)
    assert "".join(view.tokens) == f"<s>{ending('B').prompt} surely Ital"
    frame = view.to_frame(heads="L1H3", step=1)
    assert "".join(frame[frame["needle"]]["token"]).strip() == ROME
    want = plain.scores(
        ending("B"), tokens(plain, " surely Italian")[:1] + tokens(plain, " Ital", "ian"), [1, 2]
    )
    assert frame["phi"].sum() == pytest.approx(float(want["dla"][1, 1, 3]), rel=1e-3)
    assert frame["attention"].sum() == pytest.approx(1)
    assert view.to_frame(heads=iter(["L1H3"]), step=1).equals(frame)
    assert view.plot(heads=iter(["L1H3"])) == view.plot(heads="L1H3")

    wrong = lt.attribute(scripted, ending("C", needle="<b>東京 café</b>"))
    assert wrong.forced
    assert "teacher-forced; the model said 'know.'" in repr(wrong)
    assert "<b>東京 café</b>" in "".join(wrong.tokens)
    assert "&lt;" in wrong._repr_html_()
    with pytest.raises(ValueError, match="step=5 is out of range"):
        wrong.plot(step=5)
