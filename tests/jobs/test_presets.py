"""`locos-tl paper` follows the authors' protocol."""

from pathlib import Path

import pandas as pd
import pytest
import tiny
import torch
from cases import FIT, assert_close, ending, write_nolima
from oracle import Plain

import locos_tl as lt
from locos_tl.data.trial import Judge
from locos_tl.jobs.options import RetrievalOptions
from locos_tl.jobs.presets import preset_for, sets_on_grids
from locos_tl.jobs.retrieval import RunRequest

pytestmark = pytest.mark.filterwarnings("ignore:Only . of . trials")
PAPER = preset_for("paper")


def test_the_three_grids(checkpoint, tmp_path):
    model = lt.load(checkpoint("llama", max_position_embeddings=60_000), device="cpu")
    options = RetrievalOptions(trials=str(write_nolima(tmp_path)))
    inputs = RunRequest("paper", options, PAPER).inputs
    placed = []
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("locos_tl.jobs.presets.trials_from", lambda *x: placed.append(x[2]))
        sets_on_grids(inputs.source, model, inputs.placement, PAPER.grids, options)
    scoring, ablation, calibration = placed
    assert (scoring.n, len(scoring.lengths), len(scoring.depths)) == (200, 20, 10)
    assert (scoring.lengths[0], scoring.lengths[-1]) == (1000, 50_000)
    assert (ablation.n, ablation.lengths) == (None, [1000, 4750, 8500, 12_250, 16_000])
    assert ablation.depths == [0, 0.25, 0.5, 0.75, 1]
    assert (calibration.n, calibration.lengths) == (50, [1000, 4750, 5000, 5000, 5000])
    assert inputs.source.needles[0].answers == ("Ada",)  # the first name


@pytest.mark.usefixtures("any_gap")
def test_the_whole_protocol(command):
    tiny.save(Path("random"), "llama")
    write_nolima(Path("nolima"))
    rows = [{"input": "Ann is in the office.", "question": "Where? ", "target": "office"}]
    pd.DataFrame(rows).to_csv("babi.csv", index=False)
    status, _, err = command(
        "paper --model random --trials nolima --n 4 --lengths 200 --teacher-force "
        "--max-new-tokens 2 --check-trials 2 --k 2 --rankings locos --transfer babi.csv --out out"
    )
    assert status == 0, err
    assert "trials are not held out" in err
    sets = {path.stem: lt.read_trials(path) for path in Path("out/trials").iterdir()}
    templates = {name: {t.meta.get("template") for t in x} for name, x in sets.items()}
    assert templates == {
        "fit": {None},
        "calibration": {None},
        "held_out": {"chat"},
        "transfer_0": {"chat"},
    }
    assert "<answer> and </answer>" in sets["transfer_0"][0].prompt
    assert {"locos_total.json", "direct_path.csv", "patching.json", "specificity.csv"} <= {
        path.name for path in Path("out").iterdir()
    }

    table = pd.read_csv("out/generations.csv")
    draws = table[table["method"].str.startswith("random")].groupby("method")["heads"].unique()
    assert [len(heads) for heads in draws] == [1, 1, 1]
    assert len({heads[0] for heads in draws}) == 3

    plain = Plain("random")
    with_bos = plain.tokenizer.encode
    row = table.query("method == 'locos'").iloc[0]
    heads = [tuple(map(int, name[1:].split("H"))) for name in row["heads"].split()]
    plain.tokenizer.encode = lambda text: with_bos(text, add_special_tokens=False)
    ablated = plain.ablated(heads, "query", "mean", [t.prompt for t in sets["calibration"]])
    plain.tokenizer.encode = with_bos
    with ablated:
        assert row["logprob"] == pytest.approx(plain.logprob(sets["held_out"][0]), abs=1e-3)


def test_the_limits_of_a_reply(tmp_path):
    rows = [{"input": "Ann is in the office.", "question": "Where? ", "target": "office"}]
    pd.DataFrame(rows).to_csv(tmp_path / "babi.csv")
    options = {"trials": str(write_nolima(tmp_path)), "transfer": [str(tmp_path / "babi.csv")]}
    request = RunRequest("paper", RetrievalOptions(**options), PAPER)
    assert [request.recorded()[x] for x in ("max_new_tokens", "ablation_tokens")] == [50, 100]
    [trial] = request.inputs.others["transfer_0"]
    assert trial.meta["max_new_tokens"] == 8192
    judge = Judge.of(trial)
    assert judge.find("Not the garden.\n<answer>garden</answer> <answer>office</answer>")
    assert not judge.find("The office.\n<answer>garden</answer>")


def test_a_tagged_reply_runs_over_lines(wordy):
    trial = lt.Trial("So. M:", None, "garden", meta={"tagged": True, "max_new_tokens": 20})
    curve = lt.ablation_curve(wordy, [trial], {"x": ["L0H0"]}, k=[0], mode="zero", max_new_tokens=1)
    assert curve.trials.loc[0, ["accuracy", "score"]].tolist() == [1, 1]


def test_headkv_counts_every_trial_and_wu_every_step(scripted, checkpoint):
    plain = Plain(checkpoint("scripted"))
    trials = [ending("A", needle="It is Italian. So."), ending("C")]
    [source] = plain.tokenizer.encode(".", add_special_tokens=False)
    prompt, needle = plain.encode(trials[0])

    def look_at_the_full_stop(pattern, hook):
        if pattern.shape[0] == 1 and pattern.shape[-1] >= len(prompt):
            pattern[:, 0] = torch.eye(pattern.shape[-1])[needle[-1]]
        return pattern

    assert prompt[needle[-1]] == source
    scores = lt.score_heads(scripted, trials, methods={"locos": "locos", **PAPER.variants})
    assert [len(scores[name].per_trial) for name in ("locos", "wu", "headkv")] == [1, 1, 2]
    assert_close(scores["headkv"].values, plain.pooled(trials)["headkv"])
    with scripted.hooks([("blocks.2.attn.hook_pattern", look_at_the_full_stop)]):
        methods = {"wu": "wu", "wu_at_every_step": PAPER.variants["wu"]}
        scores = lt.score_heads(scripted, trials[:1], methods=methods)
    assert scores["wu"]["L2H0"] == 0  # the full stop is no part of the answer
    assert scores["wu_at_every_step"]["L2H0"] == pytest.approx(1 / len(needle))


def test_the_lens_takes_translator_l_with_its_bias(llama, checkpoint):
    plain = Plain(checkpoint("llama"))
    generator = torch.Generator().manual_seed(0)
    A = torch.randn(3, 32, 32, generator=generator)
    b = torch.randn(3, 32, generator=generator)
    W_O = plain.W_O
    plain.W_O = lambda layer: W_O(layer) + W_O(layer) @ A[layer].T
    each = plain.scores(FIT[1])
    reply, steps = plain.forced(FIT[1])
    u = plain.model.get_output_embeddings().weight[[reply[step] for step in steps]]
    want = each["locos"] + each["attention"] * (u @ b.T)[:, :, None]
    lens = lt.TunedLens(A, b)
    methods = {"theirs": lambda capture: PAPER.lens_score(lens, capture)}
    got = lt.score_heads(llama, FIT[1:2], methods=methods, teacher_force=True)["theirs"]
    assert_close(got.values, want.mean(0))
