"""Files of pairs are taken as written, or refused with the cause."""

import json

import pandas as pd
import pytest

from locos_tl.data.reading import read_pairs
from locos_tl.io.sources import ReadOptions

ROW = {"clean": " Kabul, the capital of", "corrupted": " Paris, the capital of", "answer": " Asia"}


def read(tmp_path, rows, name="pairs.json"):
    if name.endswith(".csv"):
        pd.DataFrame(rows).to_csv(tmp_path / name, index=False)
    else:
        (tmp_path / name).write_text(json.dumps(rows))
    return read_pairs(str(tmp_path / name), ReadOptions(), None, 0)


@pytest.mark.parametrize("name", ["pairs.json", "pairs.csv"])
@pytest.mark.parametrize(
    ("change", "answer", "rival"),
    [
        ({}, " Asia", None),
        ({"answer": "Asia", "wrong_answer": "Europe"}, " Asia", " Europe"),
        ({"answer": "s", "rivals": [" x"]}, "s", " x"),
        ({"clean": "To the year 17", "answer": 33}, "33", None),
    ],
)
def test_as_written(tmp_path, name, change, answer, rival):
    row = ROW | change
    task = read(tmp_path, [row], name)
    assert task.items[0][1:5] == (row["clean"], row["corrupted"], answer, rival)


def test_rows_under_a_key(tmp_path):
    row = {"clean": "a b", "corrupt": "c b", "answers": [" x"], "wrong_answers": [" y"]}
    task = read(tmp_path, {"seq_labels": ["a", "b"], "prompts": [row]})
    assert task.items[0][1:5] == ("a b", "c b", " x", " y")
    with pytest.raises(ValueError, match="No 'corrupted' field"):
        read(tmp_path, {"note": "x", "prompts": [{"clean": "a", "other": "b", "answer": "c"}]})


@pytest.mark.parametrize("name", ["pairs.json", "pairs.csv"])
@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"answer": 14235}, "looks like a token id"),
        ({"answer": ["gem", "gems"]}, "is a list"),
        ({"foil": " Europe"}, "may hold the rival"),
    ],
)
def test_what_is_ambiguous_is_refused(tmp_path, name, change, cause):
    with pytest.raises(ValueError, match=cause):
        read(tmp_path, [ROW | change], name)


def test_an_error_names_the_line(command, tmp_path):
    rows = [{"clean": "a # b", "corrupted": x, "answer": "."} for x in ("a % b", "a %%%% b")]
    read(tmp_path, rows, "pairs.csv")
    assert "Pair at line 3" in command("circuit --model model --pairs pairs.csv")[2]
