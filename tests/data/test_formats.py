"""Other groups' trial files, and tables as people save them."""

import csv
import io
import json
import unicodedata

import oracle
import pandas as pd
import pytest
from cases import NOLIMA, assert_close, write_nolima
from hypothesis import given
from hypothesis import strategies as st

import locos_tl as lt
from locos_tl.io import rows

ROWS = [
    {
        "prompt": 'Zoé dit: "le code est 007", puis part.\nLe code?',
        "needle": "le code est 007",
        "answer": "007",
    },
    {"prompt": "The state; is NA, they say. It is", "needle": "is NA", "answer": "NA"},
    {"prompt": "Nobody came to the café. Who came?", "needle": "Nobody came", "answer": "None"},
]
WANT = lt.Trials(lt.Trial(**row) for row in ROWS)
MUSIQUE = {
    "id": "2hop",
    "question": "Where?",
    "answer": "Oslo",
    "answer_aliases": ["Christiania"],
    "answerable": True,
    "paragraphs": [
        {"idx": i, "title": f"T{i}", "paragraph_text": text, "is_supporting": i != 1}
        for i, text in enumerate(["Same text.", "Same text.", "More text."])
    ],
}


def table(rows, delimiter=",", header=("prompt", "needle", "answer"), above="", end="\n"):
    text = io.StringIO()
    writer = csv.writer(text, delimiter=delimiter, lineterminator="\n")
    writer.writerows(
        [header, [], *([*row.values(), *["x"] * (len(header) - 3)] for row in rows), [""] * 3]
    )
    return (above + text.getvalue()).replace("\n", end)


@given(
    delimiter=st.sampled_from(",;\t"),
    header=st.sampled_from(
        [("prompt", "needle", "answer"), (" Prompt", "NEEDLE ", "Answer", "My notes")]
    ),
    above=st.sampled_from(["", "My trials, 2024\n\n", "sep=;\n"]),
    end=st.sampled_from(["\n", "\r\n"]),
    encoding=st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "cp1252"]),
)
def test_tables_as_people_save_them(tmp_path_factory, delimiter, header, above, end, encoding):
    path = tmp_path_factory.getbasetemp() / "table.csv"
    path.write_bytes(table(ROWS, delimiter, header, above, end).encode(encoding))
    assert lt.read_trials(path, encoding="cp1252" if encoding == "cp1252" else None) == WANT


def test_every_container(tmp_path):
    (tmp_path / "a").write_text(json.dumps(ROWS, indent=2))
    (tmp_path / "b").write_text(json.dumps({"data": ROWS}))
    for source in (ROWS, pd.DataFrame(ROWS), tmp_path / "a", str(tmp_path / "b")):
        assert lt.read_trials(source) == WANT
    assert list(lt.read_trials(ROWS, n=2, seed=1)) in [[a, b] for a in WANT for b in WANT if a != b]


def test_several_needles_spans_and_aliases_in_a_table(tmp_path):
    rows = [
        {"prompt": "a cat, a dog?", "needle": n, "answer": '["two", "2"]'}
        for n in ('["cat", "dog"]', "[[2, 5], [9, 12]]")
    ]
    (tmp_path / "t").write_text(table(rows))
    assert {(t.spans, t.answers) for t in lt.read_trials(tmp_path / "t")} == {
        (((2, 5), (9, 12)), ("two", "2"))
    }


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"prompt,needle,answer\nIt is red, so,red,red\n", "line 2 has 4 cells under 3 headers"),
        (b'prompt,needle,answer\n"It is red,red,red\n', "line 2: .*double quote"),
        (b"prompt,needle,answer,Answer\na b,a,x,y\n", "two fields are named 'answer'"),
        (b"prompt,needle,answer\na b,,x\n", "line 2: The needle is empty"),
        (b"a b,a,x\n", "none of its first 20 lines is a header"),
        (b"PK\3\4", "no .xlsx workbook"),
        (
            json.dumps(ROWS[0] | {"question": "?", "real_needle": "x"}).encode(),
            "ours and of wu: choose with format=",
        ),
    ],
)
def test_ambiguity_is_named(tmp_path, data, message):
    (tmp_path / "t").write_bytes(data)
    with pytest.raises(ValueError, match=message):
        lt.read_trials(tmp_path / "t")


def test_ways_out_of_an_ambiguity(tmp_path, monkeypatch):
    row = {"prompt": "Он живёт в Риме. Где?", "needle": "в Риме", "answer": "Рим"}
    (tmp_path / "t").write_bytes(table([row]).encode("cp1251"))
    assert lt.read_trials(tmp_path / "t", encoding="cp1251")[0] == lt.Trial(**row)
    assert lt.read_trials([row | {"question": "?", "real_needle": "x"}], format="ours")[
        0
    ] == lt.Trial(**row)
    with pytest.raises(ValueError, match="dtype=str"):
        lt.read_trials(pd.DataFrame([row | {"answer": 7.0}]))
    monkeypatch.setattr(rows, "MAX_LINE", 25)
    with pytest.raises(ValueError, match="the limit is 25"):
        lt.read_trials(tmp_path / "t", encoding="cp1251")


@given(
    st.lists(st.sampled_from(["é", "it's", '"so"', "東京", "Рим", "x"]), min_size=1, max_size=4),
    st.sampled_from(["NFC", "NFD"]),
    st.sampled_from([" ", "  ", "\n", "\xa0"]),
)
def test_a_needle_is_found_however_it_was_typed(words, form, space):
    needle = " ".join(["1", *words, "2"])
    typed = (
        unicodedata.normalize(form, needle).replace(" ", space).replace("'", "’").replace('"', "”")
    )
    [trial] = lt.read_trials(
        [{"context": f"Avant é. {typed} Après.", "question": "?", "needle": needle, "answer": "a"}]
    )
    assert trial.prompt[slice(*trial.spans[0])] == typed


def test_nolima(tmp_path, scripted):
    trials = lt.read_trials(
        write_nolima(tmp_path), model=scripted, lengths=[200, 300], depths=[0, 1]
    )
    assert len(trials) == 3 * 2 * 2
    first = trials[0]
    name = trials[0].answer
    assert (name in ("Ada", "Bo"), first.needle) == (True, f"{name} lives beside the Louvre.")
    assert first.prompt.startswith("Read with care.\n\nText: ")
    assert first.prompt.endswith("\nAsk: Who has been to Paris?")
    assert "A book on Paris lay there." in first.prompt
    assert (trials[-1].answers, "should Cy expect?" in trials[-1].prompt) == (("gold", "Au"), True)
    assert trials[-1].prompt.endswith(
        "bullion.\n\nQuestion: Which metal should Cy expect?\nAnswer:"
    )
    for trial in trials:
        assert 0 <= trial.meta["length"] - len(scripted.tokenizer.encode(trial.prompt)) < 20
    assert [len(side) for side in trials.split()] == [8, 4]
    with pytest.raises(ValueError, match=r"no value for \{2\}"):
        lt.read_trials([NOLIMA[0] | {"tests": {"T": {"input_args": ["x"]}}}])


def test_wu():
    row = {"needle": " The best thing is Tea. ", "real_needle": "tea", "question": "What is best?"}
    [trial] = lt.read_trials([row], haystack="One two three. " * 300, depths=[0.5])
    assert (trial.needle, trial.answer) == ("The best thing is Tea.", "tea")
    assert trial.spans[0][0] / len(trial.prompt) == pytest.approx(0.5, abs=0.03)


def test_musique():
    with pytest.warns(UserWarning, match="left out 1 row"):
        [trial] = lt.read_trials([MUSIQUE, MUSIQUE | {"answerable": False}])
    context = "T0\nSame text.\n\nT1\nSame text.\n\nT2\nMore text."
    assert trial.prompt.endswith(f"few words.\n\n{context}\n\nQuestion: Where?\nAnswer:")
    at = trial.prompt.index(context)
    assert trial.spans == ((at + 3, at + 13), (at + 33, at + 43))
    assert trial.answers == ("Oslo", "Christiania")


@pytest.mark.parametrize(
    "row",
    [
        {"knowledge": "Fact.", "question": "Q?", "right_answer": "R", "hallucinated_answer": "H"},
        {
            "knowledge": "Fact.",
            "dialogue_history": "Hi",
            "right_response": "R",
            "hallucinated_response": "H",
        },
        {"document": "Fact.", "right_summary": "R", "hallucinated_summary": "H"},
        {"Question": "Q?", "Knowledge": ["Fact."], "Ground Truth": "R", "Hallucinated Answer": "H"},
    ],
)
def test_hallucination_data_sets(row):
    [trial] = lt.read_trials([row])
    assert (trial.prompt[slice(*trial.spans[0])], trial.answer) == ("Fact.", "R")


def test_a_data_sets_folder(tmp_path, monkeypatch):
    import datasets

    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    monkeypatch.setattr(datasets.config, "HF_UPDATE_DOWNLOAD_COUNTS", False)
    (folder := tmp_path / "set" / "data").mkdir(parents=True)
    for split in ("train", "validation"):
        pd.DataFrame([MUSIQUE | {"id": split}]).to_parquet(
            folder / f"{split}-00000-of-00001.parquet"
        )
    assert lt.read_trials(folder.parent, split="validation") == lt.read_trials(
        [MUSIQUE | {"id": "validation"}]
    )
    with pytest.raises(ValueError, match="has the splits train, validation"):
        lt.read_trials(folder.parent)


def test_a_hub_name_is_downloaded(tmp_path, monkeypatch):
    asked = []
    monkeypatch.setattr(
        "huggingface_hub.snapshot_download",
        lambda name, **_: asked.append(name) or write_nolima(tmp_path),
    )
    assert lt.read_trials("hf:owner/needles") == lt.read_trials(tmp_path)
    assert asked == ["owner/needles"]


def test_real_files(shared_data, scripted, tmp_path):
    babilong = [lt.read_trials(shared_data / f"babilong_{x}_qa2.jsonl") for x in ("0k", "1k")]
    assert [len(trials) for trials in babilong] == [30, 10]
    babilong[0].save(tmp_path / "t")
    assert [(t, t.meta) for t in lt.read_trials(tmp_path / "t")] == [
        (t, t.meta) for t in babilong[0]
    ]
    with pytest.raises(ValueError, match="marks no evidence span"):
        lt.score_heads(scripted, babilong[0])
    assert lt.read_trials(shared_data / "halueval_qa_100.json")[1].answer == "Delhi"


@pytest.mark.parametrize(
    ("needle", "answer"),
    [("彼は首都に住む。", "東京"), ("Он живёт в Риме.", "Рим"), ("Elle a visité Nîmes.", "été")],
)
def test_other_scripts_are_scored(llama, checkpoint, needle, answer):
    trials = lt.read_trials(
        [{"prompt": f"Ünï çà. {needle} Où?", "needle": needle, "answer": answer}]
    )
    got = lt.score_heads(llama, trials, teacher_force=True)["locos"]
    assert_close(got.values, oracle.Plain(checkpoint("llama")).pooled(trials)["locos"])
