"""`Trial`, `Trials` and their file."""

import json

import pytest
from cases import FIT, HELD_OUT, ROME, SAMPLES
from hypothesis import given
from hypothesis import strategies as st

import locos_tl as lt
from locos_tl.io import files

ROW = {"prompt": "Ana’s café is red. It is", "needle": "Ana’s café is red.", "answer": "red"}
TEXT = st.text(st.characters(codec="utf-8"), min_size=1).filter(str.strip)


@pytest.mark.parametrize(
    ("needle", "answer", "message"),
    [
        ("fox", "x", "'fox' is not in the prompt"),
        ("", "x", "needle is empty"),
        ([], "x", "needle is empty"),
        ("a cat saw a dog", "x", "the whole prompt"),
        (["a cat", "saw a dog"], "x", "the whole prompt"),
        ("a ", "x", r"occurs 2 times.*character span.*needle=\[0, 2\] or \[10, 12\]"),
        ((4, 99), "x", "marks no text in a prompt of 16"),
        ("cat", " ", "answer must be text"),
        ("cat", [], "answer must be text"),
        ("cat", "\ud800", "answer must be text"),
    ],
)
def test_bad_trials(needle, answer, message):
    with pytest.raises(ValueError, match=message):
        lt.Trial("a cat saw a dog ", needle, answer)


def test_needles_by_span_and_by_near_match():
    assert lt.Trial("a cat saw a dog", [(10, 11), "cat"], "x").spans == ((2, 5), (10, 11))
    assert lt.Trial("So. Ana’s\n cafe\u0301 is red. It is", "Ana's café is red.", "x").spans == (
        (4, 24),
    )


def test_a_needle_that_takes_every_token_is_refused(checkpoint):
    model = lt.load(checkpoint("llama", adds_bos=False))
    with pytest.raises(ValueError, match="covers 1 of the 1 tokens"):
        lt.score_heads(model, [lt.Trial("The", "Th", "x")])


@given(
    st.lists(st.sets(st.sampled_from("bcdefghij"), min_size=1, max_size=2), min_size=1, max_size=12)
)
def test_split_shares_no_needle(needles):
    trials = lt.Trials(
        lt.Trial(f"{i} bcdefghij z", sorted(n), "x") for i, n in enumerate([*needles, "z"])
    )
    first, second = trials.split()
    assert first
    assert second
    assert sorted([*first, *second], key=trials.index) == list(trials)
    assert not {n for t in first for n in t.needle} & {n for t in second for n in t.needle}


def test_split_needs_two_needles():
    with pytest.raises(ValueError, match="Cannot split 2 trial"):
        lt.Trials([FIT[0], lt.Trial(f"So. {ROME}", ROME, "x")]).split()


@pytest.mark.parametrize("adds_bos", [True, False])
def test_one_bos_at_most_by_the_checkpoints_own_convention(checkpoint, adds_bos):
    model = lt.load(checkpoint("llama", adds_bos=adds_bos))
    assert model.cfg.default_prepend_bos is adds_bos
    chat = lt.Trials([lt.Trial(f" {ROME} So? ", [f" {ROME}"], "x")]).as_chat(
        model, answer_prefix="It is"
    )
    marked = lt.Trial("<s>" + FIT[0].prompt, ROME, "x")
    for trial, count in [(FIT[0], adds_bos), (chat[0], 1), (marked, 1)]:
        view = lt.attribute(model, trial, teacher_force=True)
        assert view.tokens.count("<s>") == count
        assert "".join(view.to_frame().query("needle")["token"]).strip() == ROME
    assert chat[0].prompt.endswith("So?<|im_end|>\n<bot><think></think>It is")
    assert model.to_tokens(chat[0].prompt)[0].tolist().count(1) == 1
    assert lt.score_heads(model, chat, teacher_force=True)["dla"].meta["template"] == "chat"
    with pytest.raises(ValueError, match="in a chat template already"):
        chat.as_chat(model)


@given(TEXT, TEXT, st.lists(TEXT, min_size=1, max_size=3))
def test_round_trip(tmp_path_factory, before, needle, answers):
    trial = lt.Trial(
        before + needle, (len(before), len(before + needle)), answers, id=needle, meta={"a": [1]}
    )
    path = tmp_path_factory.getbasetemp() / "round_trip.jsonl"
    lt.Trials([trial, *FIT]).save(path)
    back = lt.read_trials(path)
    assert list(back) == [trial, *FIT]
    assert back[0].meta == {"a": [1]}


def test_version_1_sample_opens():
    first, second = lt.read_trials(SAMPLES / "trials_v1.jsonl")
    assert first == lt.Trial(f"It rained. {ROME} Noor speaks", ROME, "Italian", id="rome")
    assert (second.spans, second.answers, second.meta) == (
        ((0, 3), (8, 11)),
        ("2", "two"),
        {"groups": ["pets"]},
    )


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32"])
def test_files_as_people_save_them(tmp_path, encoding):
    row = {f" {key.upper()}": value for key, value in ROW.items()} | {"note": "extra"}
    (tmp_path / "t").write_bytes(
        f"\r\n{json.dumps(row, ensure_ascii=False)}\r\n\r\n".encode(encoding)
    )
    assert list(lt.read_trials(tmp_path / "t")) == [lt.Trial(**ROW)]


def test_answers_stay_as_written(tmp_path):
    line = '{"context": "It is so.", "question": "What? ", "needle": "so", '
    line += '"answer": [1.50, 7, "007", "NA"]}'
    (tmp_path / "t").write_text(line)
    want = lt.Trial(
        "Read the text.\n\nIt is so.\n\nQuestion: What?\nAnswer:", "so", ["1.50", "7", "007", "NA"]
    )
    assert lt.read_trials(tmp_path / "t")[0] == want


@pytest.mark.parametrize(
    ("line", "message"),
    [
        (b"{oops", "line 2: not valid JSON"),
        (b"[1]", "line 2: Expected one JSON object"),
        (b'{"prompt": "a b", "answer": "x"}', "line 2: No 'needle' field"),
        (b'{"prompt": "a b", "needle": "c", "answer": "x"}', "line 2: The needle 'c' is not in"),
        (
            b'{"prompt": "a b", "needle": "a", "answer": null}',
            "line 2: No 'answer' field, or an empty one",
        ),
        (b'{"answer": "x", "answer": "y"}', "line 2: the key 'answer' is given twice"),
        (b'{"version": 2, "meta": {}}', "line 2: Trial format version 2 is newer"),
        (b"\0\1", "is binary"),
        (b'{"prompt":"a b","answer":"c","needle":' + b"[" * 700 + b"]" * 700 + b"}", "line 2"),
        pytest.param(b"[" * 100_000, "line 2: nested too deep", id="very deep"),
    ],
)
def test_bad_files(tmp_path, line, message):
    (tmp_path / "t").write_bytes(json.dumps(ROW).encode() + b"\n" + line)
    with pytest.raises(ValueError, match=message):
        lt.read_trials(tmp_path / "t")


def test_missing_empty_and_oversized_files(tmp_path, monkeypatch):
    with pytest.raises(FileNotFoundError):
        lt.read_trials(tmp_path / "t")
    (tmp_path / "t").write_text("\n")
    with pytest.raises(ValueError, match="holds no trials"):
        lt.read_trials(tmp_path / "t")
    lt.Trials(HELD_OUT).save(tmp_path / "t")
    monkeypatch.setattr(files, "MAX_FILE_BYTES", 100)
    with pytest.raises(ValueError, match="the limit is 100"):
        lt.read_trials(tmp_path / "t")
