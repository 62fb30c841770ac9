"""The studies behind the results page, and that the manual shows what they found."""

import json

import pandas as pd
import pytest
import reproduce
from evidence import findings, lengths, manual, markdown, passages, plan, relations
from evidence.lab import Lab

import locos_tl as lt
from locos_tl.curves.curve import Curve
from locos_tl.curves.design import Axis, Design, Estimate
from locos_tl.model.running.cached_batch import CachedBatch


@pytest.mark.parametrize("page", manual.PAGES, ids=lambda page: page.name)
def test_the_manual_shows_the_findings(page):
    text = page.read_text(encoding="utf-8")
    assert len(markdown.BLOCK.findall(text)) == text.count("<!-- measured") > 0
    assert markdown.filled(text, manual.WRITERS, manual.all_findings()) == text


def test_every_study_has_findings_and_every_table_a_place():
    text = "".join(page.read_text(encoding="utf-8") for page in manual.PAGES)
    assert {name for _, name, _ in markdown.BLOCK.findall(text)} == set(manual.WRITERS)
    assert set(manual.all_findings()) == set(reproduce.STUDIES)


@pytest.mark.parametrize(
    ("low", "high", "verdicts"),
    [
        (0.1, 0.4, ("Held", "Failed", "Failed")),
        (0.4, 0.5, ("Open", "Open", "Failed")),
        (0.4, 0.7, ("Open", "Open", "Open")),
        (0.51, 0.6, ("Failed", "Held", "Held")),
    ],
)
def test_a_verdict_needs_the_whole_interval(low, high, verdicts):
    found = Estimate((low + high) / 2, low, high)
    assert (plan.below(found, 0.5), plan.above(found, 0.5), plan.detects(found)) == verdicts


def curve_of(prefix, **correct):
    """Ten trials, of which each line gets the first so many right."""
    rows = [
        {"method": line, "k": 5 * (line != "none"), "run": line, "logprob": -float(i >= count)}
        | {"id": f"{prefix}{i}", "group": f"{prefix}{i}", "accuracy": float(i < count)}
        for line, count in correct.items()
        for i in range(10)
    ]
    design = Design("", Axis("k", ""), ("accuracy", "logprob"), (), "random")
    return Curve(pd.DataFrame(rows), {"seed": 0}, design)


def test_pooled_sets_stay_paired():
    first = curve_of("a", none=9, locos=1, attention=7)
    second = curve_of("b", none=5, locos=4, attention=2)
    both = findings.pooled([first, second])
    found = findings.accuracies(both)
    assert (found["trials"], found["groups"]) == (20, 20)
    assert found["locos"]["change"].mean == pytest.approx(-9 / 20)
    assert found["attention"]["locos less it"].mean == pytest.approx(-4 / 20)
    some = [lt.Trial("?", None, "!", id=name) for name in ("a0", "a5", "a8", "b3")]
    part = findings.accuracies(findings.part_of(both, some))
    assert [part[line]["accuracy"].mean for line in ("none", "locos", "attention")] == [1, 0.5, 0.5]
    lines = ("locos", "attention")
    assert relations.double_difference(first, lines, second, lines).mean == pytest.approx(-0.8)


def test_a_share_of_damage_is_paired_by_trial():
    """Each trial loses a nat where it turns wrong, and the second curve is in another order."""
    knocked, ablated = curve_of("a", none=9, locos=7), curve_of("a", none=9, locos=3)
    ablated.trials = ablated.trials[::-1]
    share = lengths.share_of_damage((knocked, "locos"), (ablated, "locos"))
    assert share.mean == pytest.approx(2 / 6)
    assert 0 <= share.low < share.mean < share.high <= 1
    same = curve_of("a", none=9, locos=3)
    assert lengths.share_of_damage((same, "locos"), (ablated, "locos")) == (1, 1, 1)


def test_stating_the_answer_changes_the_needle_alone():
    prompt = "Read. {} It rains.\n\nQuestion: Where?\nAnswer: Ida's city is in"
    trial = lt.Trial(prompt.format("Ida lives in Lyon."), "Ida lives in Lyon.", "France")
    [stated] = relations.stated_outright([trial])
    assert stated.prompt == prompt.format("Ida's city is in France.")
    assert stated.prompt[slice(*stated.spans[0])] == "Ida's city is in France."


def test_a_german_passage_gets_its_english_question_and_never_holds_the_answer(tmp_path):
    def write(name, context, *asked):
        questions = [
            {"id": id, "question": question}
            | {"answers": [{"text": answer, "answer_start": context.index(answer)}]}
            for id, question, answer in asked
        ]
        data = {"data": [{"paragraphs": [{"context": context, "qas": questions}]}]}
        (tmp_path / name).write_text(json.dumps(data))

    write("xquad_en.json", "Ida came. She has a dog.", ("1", "Who?", "Ida"), ("2", "What?", "dog"))
    write("xquad_de.json", "Ida kam. Da ist ein Hund.", ("2", "Was?", "Hund"), ("1", "Wer?", "Ida"))
    [trial] = passages.in_german_passages(tmp_path)
    assert trial.prompt.endswith("Ida kam. Da ist ein Hund.\n\nQuestion: What?\nAnswer:")
    assert (trial.prompt[slice(*trial.spans[0])], trial.answer) == ("Da ist ein Hund.", "dog")


@pytest.mark.download
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("can_do_it", [True, False])
def test_heads_are_ablated_only_if_the_model_can_translate(can_do_it, smol, monkeypatch):
    trials = []
    for colour in ("red", "blue", "green", "black"):
        needle = f"The gate is {colour}."
        prompt = f"Read the text. {needle} What colour is the gate?"
        trials.append(lt.Trial(prompt, needle, colour))
    monkeypatch.setattr(passages, "in_german_passages", lambda _: lt.Trials(trials))
    monkeypatch.setattr(plan, "CAN_DO_IT", 1.0 if can_do_it else 1.1)
    monkeypatch.setattr(lt, "load", lambda *_, **__: smol)
    found = passages.translated(Lab(plan.SMALL, None, None))
    assert (found["asked"], found["accuracy"].mean) == (2, 1)
    assert ("ablated" in found) == can_do_it


@pytest.mark.download
@pytest.mark.filterwarnings("ignore")
def test_a_study_resumes_with_no_pass_of_the_model(smol, tmp_path, monkeypatch):
    capitals = "France:Paris Italy:Rome Japan:Tokyo Spain:Madrid"
    opposites = "hot:cold good:bad up:down left:right big:small fast:slow rich:poor wet:dry"
    rows = [
        [*pair.split(":"), *relation]
        for pairs, *relation in [
            (capitals, "country capital city", "country", "The capital city of {} is"),
            (opposites, "adjective antonym", "word", "The opposite of {} is"),
        ]
        for pair in pairs.split()
    ]
    (tmp_path / "facts").mkdir()
    columns = ["subject", "object", "relation", "domain", "template"]
    pd.DataFrame(rows, columns=columns).to_csv(tmp_path / "facts" / "few.csv", index=False)
    monkeypatch.setattr(plan, "HELD_OUT", 3)
    monkeypatch.setattr(lt, "load", lambda *_, **__: smol)
    monkeypatch.setattr(reproduce, "MEASURED", tmp_path)
    study = (lambda lab: relations.inferred(lab, ["facts"]), plan.SMALL)
    monkeypatch.setitem(reproduce.STUDIES, "tiny", study)

    reproduce.run("tiny", tmp_path, tmp_path / "work")
    first = (tmp_path / "tiny.json").read_text()
    found = findings.load(tmp_path / "tiny.json")["pooled"]
    assert found["trials"] == 3
    assert found["none"]["accuracy"].mean > found["no_needle"]["accuracy"].mean

    monkeypatch.delattr(CachedBatch, "feed")
    (tmp_path / "tiny.json").unlink()
    reproduce.run("tiny", tmp_path, tmp_path / "work")
    assert (tmp_path / "tiny.json").read_text() == first
