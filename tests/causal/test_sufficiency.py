"""`sufficiency_curve` against plain hooks."""

import pytest
from cases import HELD_OUT
from oracle import Plain

import locos_tl as lt


@pytest.mark.parametrize(("positions", "from_layer"), [("answer", 0), ("all", 1)])
def test_sufficiency_against_plain_hooks(llama, checkpoint, positions, from_layer):
    plain = Plain(checkpoint("llama"))
    ranking = {"x": ["L0H0", "L2H1", "L1H3", "L1H0"]}
    options = {
        "positions": positions,
        "from_layer": from_layer,
        "mode": "zero",
        "max_new_tokens": 1,
    }
    curve = lt.sufficiency_curve(llama, HELD_OUT, ranking, keep=[0, 2], **options)
    assert curve.to_frame()["keep"].tolist() == curve.test("x", "random")["keep"].tolist() * 2
    for row in curve.trials.query("method != 'none'").itertuples():
        trial = HELD_OUT[int(row.id)]
        ablated = [tuple(map(int, name[1:].split("H"))) for name in row.heads.split()]
        assert len(ablated) == 12 - 4 * from_layer - row.keep
        if row.method == "x":
            assert not set(ranking["x"][from_layer:][: row.keep]) & set(row.heads.split())
        start = len(plain.encode(trial)[0]) - 1 if positions == "answer" else 0
        with plain.ablated(ablated, "query", "zero", start=start):
            assert row.logprob == pytest.approx(plain.logprob(trial), abs=1e-3)
    assert {"answer": "at the answer", "all": "from layer 1 on, at every"}[positions] in repr(curve)
