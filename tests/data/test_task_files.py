"""Files of pairs are taken as written, or refused with the cause."""

import json

import pandas as pd
import pytest

import locos_tl as lt
from locos_tl.data.pair_files import read_pairs
from locos_tl.io.sources import ReadOptions
from locos_tl.model.checking.self_check import checked_view
from locos_tl.model.text.tokenizer import Tokenizer

ROW = {"clean": " Kabul, the capital of", "corrupted": " Paris, the capital of", "answer": " Asia"}


def read(tmp_path, rows, name="pairs.json"):
    if name.endswith(".csv"):
        pd.DataFrame(rows).to_csv(tmp_path / name, index=False)
    else:
        (tmp_path / name).write_text(json.dumps(rows))
    return read_pairs(tmp_path / name, ReadOptions())


@pytest.mark.parametrize("name", ["pairs.json", "pairs.csv"])
@pytest.mark.parametrize(
    ("change", "answer", "rival"),
    [
        ({}, " Asia", None),
        ({"answer": "Asia", "wrong_answer": "Europe"}, " Asia", " Europe"),
        ({"answer": "s", "rivals": [" x"]}, "s", " x"),
        ({"clean": "To the year 17", "answer": 33}, "33", None),
        ({"answer": ["gem", "gems"]}, (" gem", " gems"), None),
    ],
)
def test_as_written(tmp_path, name, change, answer, rival):
    row = ROW | change
    assert read(tmp_path, [row], name).rows[0][1:5] == (
        row["clean"],
        row["corrupted"],
        answer,
        rival,
    )


def test_rows_under_a_key_with_named_tokens(tmp_path, llama):
    row = {"clean": "a b", "corrupt": "c b", "answers": [" x"], "wrong_answers": [" y"]}
    read(tmp_path, {"word_idxs": {"second": 1}, "seq_labels": ["a", "b"], "prompts": [row]})
    task = lt.make_task(llama, tmp_path / "pairs.json")
    assert task.items[0][1:5] == ("a b", "c b", " x", " y")
    [pair] = task.pairs(Tokenizer(checked_view(llama)))
    own = llama.tokenizer.encode("a b", add_special_tokens=False)
    assert [pair.clean[at] for at in pair.named["second"]] == [own[1]]
    with pytest.raises(ValueError, match="No 'corrupted' field"):
        read(tmp_path, {"note": "x", "prompts": [{"clean": "a", "other": "b", "answer": "c"}]})


@pytest.mark.parametrize("name", ["pairs.json", "pairs.csv"])
@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"answer": 14235}, "looks like a token id"),
        ({"answer": None}, "no 'answer' field"),
        ({"answer": None, "correct_idx": "Asia"}, "must be a token's id"),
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


def test_token_ids_become_texts_and_other_columns_values(llama):
    a, b = llama.tokenizer.convert_tokens_to_ids(["#", "B"])
    row = {"clean": "1#2", "corrupted": "1%2", "correct_idx": a, "incorrect_idx": b, "Year": "07"}
    task = lt.make_task(llama, pd.DataFrame([row]))
    assert (task.answer, task.rival, task.items[0].values) == (["#"], ["B"], {"year": 7})
    assert "stand for '#'" in str(task)
    with pytest.raises(ValueError, match="there is no token 99999"):
        lt.make_task(llama, pd.DataFrame([row | {"correct_idx": 99999}]))


def test_only_a_file_for_any_model_may_have_pairs_that_do_not_fit(llama):
    rows = pd.DataFrame({"clean": ["1#2", "1#2"], "corrupted": ["1%2", "1%%2"], "answer": "."})
    with pytest.warns(UserWarning, match="left out 1 pair"):
        assert len(lt.make_task(llama, rows.rename(columns={"corrupted": "patch_prefix"}))) == 1
    with pytest.raises(ValueError, match="same length"):
        lt.find_circuit(llama, lt.make_task(llama, rows))


def test_a_missing_file(llama):
    with pytest.raises(FileNotFoundError):
        lt.make_task(llama, "no_such_pairs.csv")
