"""Other papers' detectors, against loops."""

import pytest
import torch
from cases import FIT, MILL, assert_close
from oracle import Plain

import locos_tl as lt


def test_headkvs_own_score(llama, checkpoint):
    plain = Plain(checkpoint("llama"))
    prompt, needle = plain.encode(FIT[0])
    reply, steps = plain.forced(FIT[0])
    patterns = torch.cat(plain.run(prompt + reply)[0].attentions)
    want = torch.zeros(3, 4)
    for step in steps:
        weights, positions = patterns[:, :, len(prompt) - 1 + step].topk(len(needle))
        want += (weights * torch.isin(positions, torch.tensor(needle))).sum(-1) / len(needle)
    got = lt.score_heads(llama, FIT[:1], methods="headkv_r2", teacher_force=True)
    assert_close(got["headkv_r2"].values, want)


def test_qrhead(llama, checkpoint):
    plain = Plain(checkpoint("llama"))
    question = "What is Noor's native language?"
    before = FIT[0].prompt.partition(question)[0]
    _, needle = plain.encode(FIT[0])

    def attention(text):
        ids, own = plain.encode(lt.Trial(before + text, text, "x"))
        return torch.cat(plain.run(ids)[0].attentions)[:, :, own][..., needle].sum(-1).mean(-1)

    got = lt.score_heads(llama, FIT[:1], methods="qrhead", teacher_force=True)["qrhead"]
    assert_close(got.values, attention(question) - attention("N/A"))
    with pytest.raises(ValueError, match="Trial 0 has no question after its needle"):
        lt.score_heads(
            llama,
            [lt.Trial(f"Who? {MILL}It is", "mill", "x")],
            methods="qrhead",
            teacher_force=True,
        )
