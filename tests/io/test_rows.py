"""Ordinary files that are easy to misread, and text that must stay in its cell."""

import csv
import json
from pathlib import Path

import pandas as pd
import pytest
from cases import SAMPLES

import locos_tl as lt
from locos_tl.io import rows
from locos_tl.io.files import parse_json

FAULTS = SAMPLES / "faults"
IDA = "Ida is in Lyon."
ROW = {"prompt": f"It rained. {IDA} The end.", "needle": IDA, "answer": "Lyon"}


@pytest.mark.parametrize(
    ("name", "count", "answers"),
    [
        ("numpy_aliases.csv", 1, ("Lyon", "Lugdunum")),
        ("aliases_pipe.csv", 1, ("Lyon", "Lyons", "Lugdunum")),
        ("crlf_span.csv", 1, ("France",)),
        ("squad_flat.jsonl", 1, ("Lyon",)),
        ("pandas_default.json", 4, ("France",)),
        ("wrapped.json", 2, ("Lyon",)),
        ("tsv_plain_quote.tsv", 1, ("Lyon",)),
    ],
)
def test_each_is_read_as_it_says(name, count, answers):
    trials = lt.read_trials(FAULTS / name)
    [(start, end)] = trials[0].spans
    assert (len(trials), trials[0].prompt[start:end], trials[0].answers) == (count, IDA, answers)


def test_a_span_survives_a_change_of_line_ends(tmp_path):
    as_counted = (FAULTS / "crlf_span.csv").read_bytes()
    (tmp_path / "t").write_bytes(as_counted.replace(b"[36, 51]", b"[33, 48]"))
    assert lt.read_trials(tmp_path / "t") == lt.read_trials(FAULTS / "crlf_span.csv")
    (tmp_path / "t").write_bytes(b'prompt,needle,answer\n"a\r\nb\r\nc d e f","[6, 7]",x\n')
    with pytest.raises(ValueError, match=r"'c' if a CRLF counts as two.*'d' if as one"):
        lt.read_trials(tmp_path / "t")


def test_a_field_that_we_know_is_used():
    assert lt.read_trials(FAULTS / "meta_col.csv")[0].meta == {"groups": ["a"]}
    [trial] = lt.read_trials([ROW | {"context": f"It rained. {IDA}", "group": "a"}])
    assert (trial.context, trial.meta) == (f"It rained. {IDA}", {"groups": ["a"]})


@pytest.mark.parametrize(
    ("more", "message"),
    [
        ({"meta": "checked"}, "the meta is not a mapping"),
        ({"aliases": "Lyons; Lugdunum"}, r"read as one alias. Put \| between"),
    ],
)
def test_or_else_it_is_named(more, message):
    with pytest.warns(UserWarning, match=f"in 2 rows, .*{message}"):
        lt.read_trials([ROW | more] * 2)


def test_a_question_or_a_context_that_the_model_would_not_see_is_refused(llama):
    with pytest.raises(ValueError, match="item 0: The question is not in the prompt"):
        lt.read_trials(FAULTS / "prompt_plus_question.jsonl")
    with pytest.raises(ValueError, match="The context is not in the prompt"):
        lt.read_trials([ROW | {"context": "Elsewhere."}])
    with pytest.raises(ValueError, match="line 1: The context is not in the prompt"):
        lt.transport.evaluate(llama, FAULTS / "prompt_plus_context.jsonl")


@pytest.mark.parametrize("answer", ["España", "20°C"])
def test_a_short_file_in_a_code_page_is_refused_until_it_is_named(tmp_path, answer):
    (tmp_path / "t").write_bytes(f"prompt,needle,answer\nA b,b,{answer}".encode("cp1252"))
    with pytest.raises(ValueError, match="encoding="):
        lt.read_trials(tmp_path / "t")
    assert lt.read_trials(tmp_path / "t", encoding="cp1252")[0].answer == answer


@pytest.mark.parametrize(
    ("encoding", "needle"),
    [
        ("cp1250", "Mieszka teraz w Łodzi, gdzie pracuje już piąty rok."),
        ("cp1251", "Он живёт в Риме уже пятый год."),
        ("cp1252", "Zoé est à Nîmes depuis l'été, et elle préfère déjà la région."),
        ("cp1253", "Ζει στη Ρώμη εδώ και πέντε χρόνια."),
        ("gbk", "他住在北京，已经五年了。"),
    ],
)
def test_windows_code_pages_open_and_are_named(tmp_path, encoding, needle):
    (tmp_path / "t").write_bytes(
        f'prompt,needle,answer\n"So. {needle}","{needle}",x'.encode(encoding)
    )
    with pytest.warns(UserWarning, match="is not Unicode, and was read as"):
        assert lt.read_trials(tmp_path / "t")[0].needle == needle


def test_control_characters_and_a_late_accent_open(tmp_path):
    for text in ("\x1b[1m\x01\x02 bold", "x" * 300_000 + " é"):
        (tmp_path / "t").write_bytes(f"prompt,needle,answer\nSo. {text},So.,x".encode())
        assert lt.read_trials(tmp_path / "t")[0].prompt == f"So. {text}"


def test_the_line_limit_is_for_a_row_and_not_for_a_json_array(tmp_path, monkeypatch):
    monkeypatch.setattr(rows, "MAX_LINE", 200)
    (tmp_path / "t").write_text(json.dumps([ROW] * 50))
    assert len(lt.read_trials(tmp_path / "t")) == 50


def test_two_lists_of_rows_are_ambiguous(tmp_path):
    (tmp_path / "t").write_text(json.dumps({"train": [ROW], "test": [ROW]}))
    with pytest.raises(ValueError, match=r"several lists of rows \(train, test\)"):
        lt.read_trials(tmp_path / "t")


def test_a_repeated_key_is_found_in_one_pass():
    comparisons = []

    class Key(str):
        __hash__ = str.__hash__

        def __eq__(self, other):
            comparisons.append(other)
            return str.__eq__(self, other)

    class Decoder(json.JSONDecoder):
        def decode(self, text):
            return self.object_pairs_hook([(Key(i), 0) for i in [*range(2000), 1999]])

    with pytest.raises(ValueError, match="the key '1999' is given twice"):
        parse_json("{}", "file", cls=Decoder)
    assert len(comparisons) < 10


def test_a_carriage_return_stays_in_its_cell(command):
    line = f"run --model model --trials {FAULTS / 'cr_answer.jsonl'} --teacher-force --k 0,1"
    assert command(line)[0] == 0
    with Path("locos-results/generations.csv").open(newline="") as file:
        table = list(csv.DictReader(file))
    assert {row["answer"] for row in table} == {"a\r=1+1"}
    assert pd.read_csv("locos-results/generations.csv")["k"].tolist() == [
        int(r["k"]) for r in table
    ]
