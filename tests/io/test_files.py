"""A write that fails names its file, and keeps the old one."""

import json

import pytest
import torch
from cases import FIT

import locos_tl as lt


def failing(error):
    def fail(*_, **__):
        raise error

    return fail


def test_a_failed_write_names_the_path(tmp_path):
    (tmp_path / "file").touch()
    lens = lt.TunedLens(torch.eye(2)[None], torch.zeros(1, 2))
    for result in (lt.Trials(FIT), lt.HeadScores(torch.eye(2)), lens):
        with pytest.raises(OSError, match=r"result\.json"):
            result.save(tmp_path / "file" / "result.json")


def test_a_full_disk_names_the_path_and_keeps_the_old_file(tmp_path, monkeypatch):
    path = tmp_path / "trials.jsonl"
    lt.Trials(FIT).save(path)
    monkeypatch.setattr("os.fsync", failing(OSError(28, "No space left on device")))
    with pytest.raises(OSError, match=r"No space left.*trials\.jsonl"):
        lt.Trials(FIT[:1]).save(path)
    assert lt.read_trials(path) == lt.Trials(FIT)
    assert list(tmp_path.iterdir()) == [path]


def test_one_duplicate_among_many_keys(tmp_path):
    keys = json.dumps({str(i): i for i in range(100_000)})  # minutes, if each key were searched
    (tmp_path / "scores.json").write_text(keys.replace('"99999":', '"99998":'))
    with pytest.raises(ValueError, match="99998"):
        lt.HeadScores.load(tmp_path / "scores.json")


def test_a_name_that_promises_another_format_is_refused(llama, tmp_path):
    results = [
        (lt.cite(llama, FIT[0].prompt, " so"), "x.json"),
        (lt.attribute(llama, FIT[0], max_new_tokens=1), "x.png"),
        (lt.HeadScores(torch.ones(2, 2)), "x.csv"),
        (lt.Trials(FIT), "x.xlsx"),
    ]
    for result, name in results:
        with pytest.raises(ValueError, match="This writes"):
            result.save(tmp_path / name)
    assert list(tmp_path.iterdir()) == []
