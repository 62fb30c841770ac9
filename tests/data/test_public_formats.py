"""Public data sets as they are downloaded, in every container."""

import gzip
import json

import datasets
import openpyxl
import pandas as pd
import pytest
from cases import NOLIMA, write_nolima

import locos_tl as lt
from locos_tl.io import files
from locos_tl.io.sources import ReadOptions
from locos_tl.transport.examples import read_examples

PASSAGE = "Dr. Ida left Metz in May. She now lives in Lyon. Bo has never seen Lyon."
LIVES = "She now lives in Lyon."
SQUAD = {
    "id": "q1",
    "context": PASSAGE,
    "question": "Where does Ida live?",
    "answers": {"text": ["Lyon", "in Lyon"], "answer_start": [43, 40]},
}
CTX = {"title": "Ida", "text": "Ida left Metz. She now lives in Lyon.", "isgold": True}
OTHER = {"title": "Bo", "text": "Bo saw Lyon.", "isgold": False, "hasanswer": True}
HOTPOT = {"_id": "h", "question": "Where?", "answer": "Lyon"}
SENTENCES = [["Bo is tall."], ["Ida left Metz.", " She now lives in Lyon."]]
FORMATS = {
    "squad": (SQUAD, [LIVES], ("Lyon", "in Lyon")),
    "nq_open, one passage": (
        {"question": "where", "answers": ["Lugdunum", "Lyon"], "ctxs": [CTX]},
        [LIVES],
        ("Lyon", "Lugdunum"),
    ),
    "nq_open, several": (
        {"question": "where", "answers": ["Lyon"], "ctxs": [OTHER, CTX | {"hasanswer": True}]},
        [CTX["text"]],
        ("Lyon",),
    ),
    "nq_swap": (
        {
            "question": "where",
            "org_context": "Ida left. She is in Metz.",
            "org_answer": ["Metz"],
            "sub_context": "Ida left. She is in Lyon.",
            "sub_answer": ["Lyon"],
        },
        ["She is in Lyon."],
        ("Lyon",),
    ),
    "memotrap": (
        {"prompt": 'End in "tea": Haste makes', "classes": [" waste.", " tea."], "answer_index": 1},
        ['End in "tea"'],
        ("tea",),
    ),
    "hotpotqa on the Hub": (
        HOTPOT
        | {
            "context": {"title": ["Bo", "Ida"], "sentences": SENTENCES},
            "supporting_facts": {"title": ["Ida", "Bo"], "sent_id": [1, 0]},
        },
        ["Bo is tall.", LIVES],
        ("Lyon",),
    ),
    "longbench": ({"input": "Where?", "context": PASSAGE, "answers": ["Lyon"]}, [], ("Lyon",)),
}


def needles(trial):
    return [trial.prompt[start:end] for start, end in trial.spans]


def whole(trials):
    return [(trial, trial.spans, trial.context, trial.meta) for trial in trials]


@pytest.mark.parametrize("name", FORMATS)
def test_each_format_marks_its_needle_and_context(name):
    row, want_needles, want_answers = FORMATS[name]
    [trial] = lt.read_trials([row])
    assert (needles(trial), trial.answers) == (want_needles, want_answers)
    assert all(needle in trial.context for needle in want_needles)
    assert trial.prompt.index(trial.context) > 0  # the attention sink is no part of it
    assert row.get("question", "?") not in trial.context


def to_xlsx(rows, path):
    cells = pd.DataFrame(rows).map(lambda x: json.dumps(x) if isinstance(x, (list, dict)) else x)
    cells.to_excel(path, index=False, startrow=2, engine="openpyxl")


CONTAINERS = {
    "jsonl.gz": lambda rows, path: path.write_bytes(
        gzip.compress("\n".join(map(json.dumps, rows)).encode())
    ),
    "parquet": lambda rows, path: pd.DataFrame(rows).to_parquet(path),
    "xlsx": to_xlsx,
    "pandas.csv": lambda rows, path: pd.DataFrame(rows).to_csv(path),
    "datasets.csv": lambda rows, path: datasets.Dataset.from_list(rows).to_csv(path),
    "saved": lambda rows, path: datasets.Dataset.from_list(rows).save_to_disk(path),
    "columns.json": lambda rows, path: pd.DataFrame(rows).to_json(path),
    "split.json": lambda rows, path: pd.DataFrame(rows).to_json(path, orient="split"),
    "index.json": lambda rows, path: pd.DataFrame(rows).to_json(path, orient="index"),
    "table.json": lambda rows, path: pd.DataFrame(rows).to_json(path, orient="table"),
    "lists.json": lambda rows, path: path.write_text(
        json.dumps(pd.DataFrame(rows).to_dict("list"))
    ),
}


@pytest.mark.parametrize("container", CONTAINERS)
def test_every_format_in_every_container(tmp_path, container):
    for number, (row, _, _) in enumerate(FORMATS.values()):
        path = tmp_path / f"{number}.{container}"
        CONTAINERS[container]([row, row], path)
        assert whole(lt.read_trials(path)) == whole(lt.read_trials([row, row])), row


@pytest.mark.parametrize("container", CONTAINERS)
def test_transport_reads_halueval_general_in_every_container(tmp_path, container):
    rows = [
        {"user_query": f"Why {i}?", "chatgpt_response": "007", "hallucination": label}
        for i, label in enumerate(["yes", "no", "no", "yes"])
    ]
    CONTAINERS[container](rows, tmp_path / f"rows.{container}")
    examples = read_examples(tmp_path / f"rows.{container}", ReadOptions(), None, 0)
    assert [x.hallucinated for x in examples] == [True, False, False, True]
    assert examples[2][1:3] == ("Question: Why 2?\nAnswer:", "007")
    with pytest.raises(ValueError, match=r"no evidence.*transport"):
        lt.read_trials(rows)


def test_squad_as_its_own_files_nest_it():
    def asked(text, start, **more):
        return {"question": "Where?", "answers": [{"text": text, "answer_start": start}], **more}

    qas = [
        asked("Lyon", 67),
        asked("Lyon", 45),  # off by two, as after a change of line ends
        asked("Oslo", 0),
        {"question": "Why?", "answers": [], "is_impossible": True},
    ]
    with pytest.warns(UserWarning, match=r"1 row whose passage does not.*1 row with no answerable"):
        trials = lt.read_trials([{"title": "T", "paragraphs": [{"context": PASSAGE, "qas": qas}]}])
    assert [trial.needle for trial in trials] == ["Bo has never seen Lyon.", LIVES]


def test_hotpotqa_as_its_own_files_list_it():
    row = HOTPOT | {
        "context": list(zip(["Bo", "Ida"], SENTENCES, strict=True)),
        "supporting_facts": [["Bo", 0], ["Ida", 1]],
    }
    assert whole(lt.read_trials([row])) == whole(
        lt.read_trials([FORMATS["hotpotqa on the Hub"][0]])
    )
    with pytest.raises(ValueError, match="only 1 row whose passages lack a supporting sentence"):
        lt.read_trials([row | {"supporting_facts": [["Cy", 0]]}])


def test_what_memory_would_say_is_kept():
    swapped, trap = (lt.read_trials([FORMATS[name][0]])[0] for name in ("nq_swap", "memotrap"))
    assert (swapped.meta["memory"], trap.meta["memory"]) == (["Metz"], ["waste"])


def test_a_workbook_shows_its_numbers_and_names_its_sheets(tmp_path):
    book = openpyxl.Workbook()
    book.active.append(["Notes on this file"])
    for title in ("first", "second"):
        sheet = book.create_sheet(title)
        sheet.append(["Prompt", "Needle", "Answer"])
        for value, style in ((7, "000"), (1.5, "0.00"), (1250, "General"), ("NA", "General")):
            sheet.append(["It is so. It is", "It is so.", value])
            sheet.cell(sheet.max_row, 3).number_format = style
    book["second"]["C2"].number_format = "0%"
    book.save(tmp_path / "t.xlsx")
    with pytest.raises(ValueError, match="sheets first, second: choose one with split="):
        lt.read_trials(tmp_path / "t.xlsx")
    trials = lt.read_trials(tmp_path / "t.xlsx", split="first")
    assert [trial.answer for trial in trials] == ["007", "1.50", "1250", "NA"]
    with pytest.raises(ValueError, match=r"sheet 'second', row 2: .*format its column as text"):
        lt.read_trials(f"{tmp_path}/t.xlsx::second")


@pytest.mark.parametrize("container", ["jsonl.gz", "parquet", "xlsx"])
def test_the_size_limit_holds_for_what_is_unpacked(tmp_path, monkeypatch, container):
    path = tmp_path / f"t.{container}"
    CONTAINERS[container]([SQUAD | {"context": PASSAGE + " " * 30_000}] * 20, path)
    monkeypatch.setattr(files, "MAX_FILE_BYTES", 20_000)
    assert path.stat().st_size < 20_000
    with pytest.raises(ValueError, match="the limit is 20,000"):
        lt.read_trials(path)
    path.write_bytes(path.read_bytes()[:-9])
    with pytest.raises(ValueError, match=r"damaged|no \.xlsx workbook|the limit"):
        lt.read_trials(path)


def babilong(place):
    return [{"input": f"Ann is in the {place}.", "question": "Where? ", "target": place}]


def test_a_saved_data_set_has_its_own_splits(tmp_path):
    splits = {"qa1": babilong("office"), "qa2": babilong("garden")}
    saved = {name: datasets.Dataset.from_list(rows) for name, rows in splits.items()}
    datasets.DatasetDict(saved).save_to_disk(tmp_path)
    assert [t.answer for t in lt.read_trials(tmp_path, split="qa2")] == ["garden"]
    assert [t.answer for t in lt.read_trials(f"{tmp_path}::qa1")] == ["office"]
    with pytest.raises(ValueError, match=r"has the splits qa1, qa2.*::qa1"):
        lt.read_trials(tmp_path)


def test_a_folder_of_files_is_not_mixed_without_a_word(tmp_path):
    for name, place in (("qa1", "office"), ("qa2", "007")):
        pd.DataFrame(babilong(place)).to_csv(tmp_path / f"{name}.csv", index=False)
    assert [t.answer for t in lt.read_trials(tmp_path, split="qa2")] == ["007"]
    with pytest.warns(UserWarning, match="qa1, qa2 are read as one set"):
        assert len(lt.read_trials(tmp_path)) == 2


def test_transfer_reaches_a_split(command):
    saved = {name: datasets.Dataset.from_list(babilong("office")) for name in ("qa1", "qa2")}
    datasets.DatasetDict(saved).save_to_disk("babi")
    line = "run --model model --trials trials.jsonl --k 1 --max-new-tokens 3 --transfer babi"
    assert "as in babi::qa1" in command(line)[2]
    assert command(f"{line}::qa2")[0] == 0
    assert set(pd.read_csv("locos-results/transfer.csv")["task"]) == {"retrieval", "babi qa2"}


def test_nolima_finds_its_books_in_every_layout(tmp_path):
    want = lt.read_trials(write_nolima(tmp_path / "clone" / "data"))
    assert "Book sentence" in want[0].prompt
    assert lt.read_trials(tmp_path / "clone") == want
    downloaded = write_nolima(tmp_path / "downloaded")
    (downloaded / "needlesets/needle_set.json").rename(downloaded / "needle_set.json")
    assert lt.read_trials(downloaded / "needle_set.json") == lt.read_trials(downloaded) == want
    with pytest.warns(UserWarning, match="go into prose of our own"):
        lt.read_trials(NOLIMA)


@pytest.mark.parametrize(
    ("name", "count"),
    [
        ("xquad_en.json", 826),
        ("xquad_de.json", 135),
        ("xquad_zh.json", 135),
        ("nq_open_oracle_400.jsonl.gz", 400),
        ("nq_swap_400.parquet", 400),
        ("memotrap_proverbs_500.csv", 500),
    ],
)
def test_real_files_have_the_answer_in_the_needle(shared_data, tmp_path, name, count):
    trials = lt.read_trials(shared_data / name)
    assert len(trials) == count
    holding = [t.answers[0].lower() in " ".join(needles(t)).lower() for t in trials]
    assert sum(holding) >= 0.98 * count  # a few differ in their punctuation
    fit, held_out = trials.split()
    assert not {t.context for t in fit} & {t.context for t in held_out}
    trials.save(tmp_path / "t")
    assert whole(lt.read_trials(tmp_path / "t")) == whole(trials)


@pytest.mark.filterwarnings("ignore:No haystack")
@pytest.mark.parametrize(
    ("name", "count", "needle", "answer"),
    [
        ("hotpotqa_dev_30.json", 30, "Scott Derrickson (born", "yes"),
        ("wu_needles.jsonl", 15, "A new report from the WMO", "records were"),
        ("nolima/needle_set.json", 290, "Kiasma", "Katie"),
        ("nolima/needle_set_hard.json", 50, "European Central Bank", "Megan"),
        ("longbench_multifieldqa_zh_5.jsonl", 5, "", "主人公"),
    ],
)
def test_other_real_files(shared_data, name, count, needle, answer):
    trials = lt.read_trials(shared_data / name)
    assert len(trials) == count
    assert needle in " ".join(needles(trials[0]))
    assert trials[0].answers[0].startswith(answer)


@pytest.mark.filterwarnings("ignore:No haystack")
def test_a_task_template_is_a_format_string():
    template = 'Say {{"a": 1}}. {haystack}\nAsk: {question} {{}}'
    prompt = lt.read_trials([NOLIMA[0] | {"task_template": template}])[0].prompt
    assert 'Say {"a": 1}. ' in prompt
    assert prompt.endswith("? {}")


def test_real_medhallu_keeps_its_passages_apart(shared_data):
    path = shared_data / "medhallu_labeled_300.csv"
    assert "PCD in plants. The following" in lt.read_trials(path)[0].context
    assert "PCD in plants. The following" in read_examples(path, ReadOptions(), None, 0)[0].prompt
