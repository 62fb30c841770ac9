"""A head on ordinary text, against φ from the weights of `transformers`."""

import weakref

import pytest
import torch
from cases import MILL, ROAD, ROME
from oracle import Plain

import locos_tl as lt

TEXTS = [MILL + ROME + MILL, ROAD * 2]


@pytest.mark.parametrize("family", ["llama", "gpt2", "gemma3_text"])
def test_the_largest_phi_of_each_pair_of_tokens(models, checkpoint, family):
    plain = Plain(checkpoint(family))
    best, copied, total = {}, 0, 0
    for text in TEXTS:
        ids = plain.tokenizer.encode(text)
        words = [plain.tokenizer.decode([token]) for token in ids]
        out, seen = plain.run(ids)
        module, part = plain.projection(1, "v")
        v = part(seen[module][1])
        writes = v[:, 3 * v.shape[1] // 4] @ plain.W_O(1)[3]
        for row in range(1, len(ids) - 1):
            u = plain.model.get_output_embeddings().weight[ids[row + 1]]
            attention = out.attentions[1][0, 3, row]
            phi = {
                key: float(attention[key] * writes[key] @ u)
                for key in range(1, row + 1)
                if attention[key]
            }
            key = max(phi, key=phi.get)
            both = words[key], words[row + 1]
            best[both] = max(best.get(both, (-torch.inf,)), (phi[key], float(attention[key])))
            same = [x for x in phi if words[x].strip().lower() == both[1].strip().lower()]
            copied += sum(max(0, phi[x]) for x in same)
            total += sum(max(0, x) for x in phi.values())

    found = lt.head_examples(models(family), "L1H3", iter(TEXTS), n=6)
    want = sorted(best.items(), key=lambda item: -item[1][0])[:6]
    assert list(found) == ["read", "predicted", "phi", "attention", "text"]
    assert list(zip(found["read"], found["predicted"], strict=True)) == [both for both, _ in want]
    assert found[["phi", "attention"]].to_numpy().tolist() == [
        pytest.approx(x, abs=1e-4) for _, x in want
    ]
    assert found.copying == pytest.approx(copied / total, abs=1e-4)
    assert all(row.read in row.text and row.predicted in row.text for row in found.itertuples())


def test_texts_are_read_one_by_one_and_may_be_longer_than_the_context(llama):
    class Text(str):
        pass

    alive = weakref.WeakSet()

    def texts():
        for number in range(5):
            assert len(alive) <= 1
            text = Text(f"{number} {ROAD}")
            alive.add(text)
            yield text

    assert len(lt.head_examples(llama, "L0H0", texts(), n=3)) == 3
    found = lt.head_examples(llama, "L0H0", "字" * 1100, n=1)
    assert int(str(found).split(" tokens")[0].rpartition(" ")[2].replace(",", "")) >= 1100


def test_text_stays_text(llama):
    found = lt.head_examples(llama, "L0H0", "<img src=x onerror=ran=1> $a$ & <b>", n=50)
    html = found._repr_html_()
    assert (html.count("<mark>"), "<img" in html, "&lt;" in html) == (len(found), False, True)
    assert "<img" not in found.plot().to_json()
    assert "textless" in found.to_latex()


@pytest.mark.parametrize(("texts", "message"), [([], "too short"), ([3], "must be some text")])
def test_what_is_no_text(llama, texts, message):
    with pytest.raises(ValueError, match=message):
        lt.head_examples(llama, "L0H0", texts)
