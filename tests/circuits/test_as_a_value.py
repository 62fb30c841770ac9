"""A circuit as a set of edges: made by hand, cut, combined, saved and loaded."""

import json

import pandas as pd
import pytest
from cases import SAMPLES, task_for
from hypothesis import given, settings
from hypothesis import strategies as st

import locos_tl as lt

pytestmark = pytest.mark.filterwarnings("ignore:.*not held out")
PLANTED = [("embed", "L2KV1", "v"), ("L2H2", "logits", "")]
TASK = lt.Task(["7#7 is:\n", "1#1 so:\n"], ["7%7 is:\n", "1%1 so:\n"], ["A"] * 2, ["B"] * 2)


def edges_of(circuit):
    return [tuple(row) for row in circuit.to_frame().to_numpy()[:, :3]]


@pytest.fixture(scope="module")
def everything(models):
    return lt.find_circuit(models("llama"), task_for(models("llama")), edges="all", steps=1)


@settings(max_examples=10)
@given(st.data())
def test_the_operators_are_those_of_sets(models, everything, data):
    every = edges_of(everything)
    a, b = (data.draw(st.lists(st.sampled_from(every[:30]), unique=True)) for _ in "ab")
    first, second = (lt.Circuit(models("llama"), x) for x in (a, b))
    assert edges_of(first | second) == list(dict.fromkeys(a + b))
    assert edges_of(first & second) == [edge for edge in a if edge in b]
    assert edges_of(first - second) == [edge for edge in a if edge not in b]
    assert set(edges_of(~first)) == set(every) - set(a)
    assert (first == second) == (set(a) == set(b))


def test_cutting(everything):
    every = edges_of(everything)
    assert edges_of(everything.top(7)) == every[:7]
    assert edges_of(everything.top(7).top(99)) == every[:7]
    left = [edge for edge in every if not {"L1H0", "L0H2", "MLP1"} & set(edge)]
    assert edges_of(everything.without("1.0", [lt.Head(0, 2), "mlp1"])) == left
    assert everything.without((1, 0)) == everything.without("L1H0") != everything


def test_what_was_taken_out_does_not_return_in_a_curve(llama, everything):
    task = task_for(llama)
    cut = everything.top(40).without("MLP0")
    assert cut.curve(task).to_frame()["edges"].max() == len(cut) < 40
    assert everything.top(40).curve(task).to_frame()["edges"].max() == 80


def test_all_edges_among_some_nodes(llama, everything):
    ends = {"embed", "L0H1", "L0KV0", "MLP1", "L2H2", "L2KV1", "logits"}
    want = {edge for edge in edges_of(everything) if set(edge[:2]) <= ends}
    assert set(edges_of(lt.Circuit(llama, nodes=["L0H1", "MLP1", (2, 2)]))) == want


def test_a_hand_made_circuit_is_tested_and_gets_roles_on_a_task(models):
    model = models("hand_set")
    late = lt.Circuit(model, [("embed", "L2H2", "V"), ("2.2", "logits")])
    assert edges_of(late) == PLANTED
    assert 0.1 < late.faithfulness(TASK) < 0.9
    assert late.roles(TASK)["heads"].tolist() == [[(2, 2)]]
    assert "L2H2" in str(late)
    assert "L2H2" in late.plot().to_json()
    with pytest.raises(ValueError, match="give roles"):
        late.roles()


@pytest.mark.parametrize(
    ("edges", "message"),
    [
        ([("L9H0", "logits", "")], "Edge 0: The model has no 'L9H0'"),
        ([("L2H0", "L1H0", "q")], "L2H0 writes nothing before L1H0 reads"),
        ([("logits", "logits", "")], "writes nothing"),
        ([("embed", "L1H0", "")], "the input of L1H0 is 'q' or 'k' or 'v'"),
        ([("embed", "L1H0", "k"), ("L1H1", "logits", "")], "would also reach L1H1"),
        (["embed"], "write it as"),
        (pd.DataFrame({"from": ["embed"]}), "needs the columns"),
        (None, "either its edges or its nodes"),
    ],
)
def test_what_is_no_edge_is_refused(llama, edges, message):
    with pytest.raises(ValueError, match=message):
        lt.Circuit(llama, edges)


def test_a_file_and_a_table_give_the_circuit_back(llama, everything, tmp_path):
    circuit = everything.top(60)
    circuit.save(tmp_path / "c.json")
    loaded = lt.Circuit.load(tmp_path / "c.json", llama)
    for table in (lt.Circuit.to_frame, lt.Circuit.roles, lambda x: x.to_frame(by_position=True)):
        pd.testing.assert_frame_equal(table(loaded), table(circuit))
    assert (str(loaded), loaded.plot().to_json()) == (str(circuit), circuit.plot().to_json())
    with pytest.warns(UserWarning, match="not held out"):
        loaded.faithfulness(task_for(llama))

    circuit.to_frame().to_csv(tmp_path / "c.csv")
    from_a_table = lt.Circuit(llama, pd.read_csv(tmp_path / "c.csv"))
    pd.testing.assert_frame_equal(from_a_table.to_frame(), circuit.to_frame())


def test_version_1_opens(checkpoint):
    model = lt.load(checkpoint("hand_set"), device="cpu")
    circuit = lt.Circuit.load(SAMPLES / "circuit_v1.json", model)
    assert (len(circuit), set(PLANTED) < set(edges_of(circuit))) == (5, True)
    assert sorted(circuit.roles()["heads"].sum()) == [(0, 1), (2, 2)]
    assert circuit.faithfulness(TASK) == pytest.approx(1, abs=0.02)


@pytest.mark.parametrize("other", ["hand_set", "gpt2"])
def test_another_model_is_refused(models, everything, tmp_path, other):
    model = models(other)
    everything.save(tmp_path / "c.json")
    with pytest.raises(ValueError, match="This is a circuit of"):
        lt.Circuit.load(tmp_path / "c.json", model)
    with pytest.raises(ValueError, match="This is a circuit of"):
        lt.Circuit(model, []) | everything


@pytest.mark.parametrize(
    ("change", "message"),
    [({"version": 2}, "upgrade"), ({"edges": 3}, "not laid out"), ({"format": "x"}, "is not a")],
)
def test_a_damaged_file_is_refused(llama, everything, tmp_path, change, message):
    path = tmp_path / "c.json"
    everything.save(path)
    path.write_text(json.dumps(json.loads(path.read_text()) | change))
    with pytest.raises(ValueError, match=message):
        lt.Circuit.load(path, llama)


def test_the_graphs_of_eap_ig(models, everything, tmp_path):
    llama, path = models("llama"), tmp_path / "graph.json"
    circuit = everything.top(30) | lt.Circuit(llama, PLANTED)
    circuit.save(path, format="eap-ig")
    graph = json.loads(path.read_text())
    assert graph["cfg"] == {"n_layers": 3, "n_heads": 4, "d_model": 32, "parallel_attn_mlp": False}
    scores = everything.to_frame().set_index(["sender", "receiver", "input"])["score"]
    for head in (2, 3):  # which share their values
        want = {"score": pytest.approx(-scores[PLANTED[0]] / 2), "in_graph": True}
        assert graph["edges"][f"input->a2.h{head}<v>"] == want
    assert graph["edges"]["m0->m1"]["score"] == pytest.approx(-scores["MLP0", "MLP1", ""])

    loaded = lt.Circuit.load(path, llama)
    assert loaded == circuit
    pd.testing.assert_frame_equal(loaded.top(30).to_frame(), circuit.top(30).to_frame())
    with pytest.raises(ValueError, match="Its parallel_attn_mlp is False"):
        lt.Circuit.load(path, models("gpt_neox"))
    graph["nodes"]["a2.h2"]["in_graph"] = graph["nodes"]["a2.h3"]["in_graph"] = False
    path.write_text(json.dumps(graph))
    assert lt.Circuit.load(path, llama) == circuit.without("L2H2", "L2H3", "L2KV1")
