"""The journal keeps whole results only."""

import pytest
import torch

from locos_tl.runs.ledger import Journal


def test_a_journal_survives_a_line_that_was_cut_short(tmp_path):
    journal = Journal(tmp_path, rank=0)
    journal.append("s", {"a": torch.tensor([0.1]), "b": 2})
    path = tmp_path / "s.0.jsonl"
    path.write_bytes(path.read_bytes()[:-3])
    assert list(journal.read("s")) == ["a"]
    journal.append("s", {"c": 3})
    assert journal.read("s") == {"a": torch.tensor([0.1]).tolist(), "c": 3}
    path.write_bytes(b"?\n" + path.read_bytes())
    with pytest.raises(ValueError, match="line 1 is damaged"):
        journal.read("s")
