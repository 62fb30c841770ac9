"""A task's metrics against the logits of `transformers`."""

import pytest
import torch
from cases import CLEAN_PROMPTS, CORRUPTED_PROMPTS
from oracle import Plain
from torch.distributions import Categorical, kl_divergence

import locos_tl as lt

ANSWERS, RIVALS = list(".,"), list(";)]")


def scaled(logits, token, times):
    return times * logits[0, -1, token]


@pytest.mark.usefixtures("any_gap")
@pytest.mark.parametrize("metric", [None, "probability", "kl", scaled])
def test_the_gap_of_each_pair(llama, checkpoint, metric):
    plain = Plain(checkpoint("llama"))
    answers, rivals = map(plain.tokenizer.convert_tokens_to_ids, (ANSWERS, RIVALS))
    values = {"token": [5, 9, 7], "times": 3, "unused": ["a", "b", "c"]}
    sides = [] if metric in ("kl", scaled) else [[ANSWERS] * 3, [RIVALS] * 3]
    task = lt.Task(CLEAN_PROMPTS, CORRUPTED_PROMPTS, *sides, metric=metric, values=values)

    want = []
    for *prompts, token in zip(CLEAN_PROMPTS, CORRUPTED_PROMPTS, values["token"], strict=True):
        logits = torch.stack([plain.logits(plain.tokenizer.encode(x))[-1] for x in prompts])
        p = logits.softmax(-1)
        clean, corrupted = {
            None: logits[:, answers].mean(-1) - logits[:, rivals].mean(-1),
            "probability": p[:, answers].sum(-1) - p[:, rivals].sum(-1),
            "kl": -kl_divergence(Categorical(p[0]), Categorical(p)),
            scaled: 3 * logits[:, token],
        }[metric]
        want.append(float(clean - corrupted))
    assert lt.patch(llama, task, over="mlps").gaps.tolist() == pytest.approx(want, rel=5e-3)


@pytest.mark.filterwarnings("ignore:.*not held out")
def test_with_the_metric_kl_faithfulness_is_the_share_of_it_that_is_removed(llama):
    task = lt.Task(CLEAN_PROMPTS, CORRUPTED_PROMPTS, metric="kl")
    found = lt.find_circuit(llama, task, edges=60).curve(task, edges=60).to_frame().iloc[0]
    assert 0.05 < found["faithfulness"] < 0.99
    assert found["faithfulness"] == pytest.approx(found["kl_removed"])


def test_the_answers_of_greater_than_are_the_later_years(llama):
    task = lt.make_task(llama, "greater_than", n=6)
    for item in task.items:
        century, year = item.clean[-2:], str(item.values["year"])
        assert item.clean.endswith(f" {century}{year} to the year {century}")
        assert item.corrupted == item.clean.replace(f"{century}{year} to", f"{century}01 to")
        assert min(item.answer).ljust(2, "0") > year >= max(item.rival).ljust(2, "9")


@pytest.mark.download
def test_agreement_and_the_fields_files_on_gpt2(shared_data):
    model = lt.load("openai-community/gpt2", device="cpu")
    fit, held_out = lt.make_task(model, "agreement", n=8).split()
    subjects = [{x.split()[1].rstrip("s") for x in half.clean} for half in (fit, held_out)]
    assert subjects[0].isdisjoint(subjects[1])
    assert [x.split()[1].endswith("s") for x in fit.clean] == [x == " are" for x in fit.answer]

    pairs = shared_data / "pairs"
    with pytest.raises(ValueError, match="the ids are not those of"):
        lt.make_task(model, pairs / "eapig_ioi_llama.csv")
    years = lt.make_task(model, pairs / "eapig_greater_than.csv", metric="kl")
    assert (len(years), years.items[0].values) == (40, {"label": 52})
    assert lt.make_task(model, pairs / "fc_nounpp_train.json").rival[0] == " is"
    theirs = lt.Circuit.load(pairs / "mib_circuit_ioi.json", model)
    assert (len(theirs), *theirs.to_frame().iloc[0]) == (
        40,
        "L9H9",
        "logits",
        "",
        pytest.approx(0.2815, 1e-3),
    )
