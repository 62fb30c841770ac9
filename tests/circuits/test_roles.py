"""Scores by position, roles and their picture."""

from itertools import pairwise

import pytest
import torch
from cases import assert_close, task_for
from hypothesis import given
from hypothesis import strategies as st
from oracle import Plain, PlainPair

import locos_tl as lt
from locos_tl.heads import Node
from locos_tl.plots.role_layout import Arrow, Box, Diagram, Example, Layout


def test_a_score_by_position_is_the_slope_of_moving_the_write_there(llama, checkpoint):
    task = task_for(llama, [0])
    plain = Plain(checkpoint("llama"))
    pair = PlainPair(plain, task)
    frame = lt.find_circuit(llama, task, edges="all", steps=1).to_frame(by_position=True)
    shift = torch.zeros_like(pair.write("MLP0", "clean"), requires_grad=True)
    with plain.layers[0].mlp.register_forward_hook(lambda _, x, y: y + shift), torch.enable_grad():
        answer, rival = plain.model(torch.tensor([pair.ids["corrupted"]])).logits[
            0, -1, pair.tokens
        ]
        [gradient] = torch.autograd.grad(answer - rival, shift)
    want = (gradient * (pair.write("MLP0", "clean") - pair.write("MLP0", "corrupted"))).sum(-1)
    assert_close(frame.query("sender == 'MLP0'")["score"].tolist(), want)


def test_pairs_of_different_lengths_add_up_by_name(llama):
    task = task_for(llama, positions={"sign": ["#", "?", "!"], "END": -1})

    def by_position(pairs):
        circuit = lt.find_circuit(llama, pairs, edges="all", steps=2)
        scores = circuit.to_frame(by_position=True).set_index(["sender", "position"])["score"]
        totals = circuit.to_frame().groupby("sender")["score"].sum()
        assert_close(scores.groupby("sender").sum().tolist(), totals.tolist())
        return scores

    together = by_position(task)
    assert list(together["embed"].index) == ["other", "sign", "sign+1", "END"]
    alone = sum(by_position(task[i]).loc[:, ["sign", "sign+1", "END"]] for i in range(3)) / 3
    assert_close(together[alone.index].tolist(), alone.tolist())


@pytest.mark.parametrize("family", ["llama", "gpt2", "gemma3_text"])
def test_a_role_says_where_its_heads_act_and_look(models, checkpoint, family):
    model = models(family)
    task = task_for(model, [0])
    circuit = lt.find_circuit(model, task, edges="all", chunk_size=5)
    plain = Plain(checkpoint(family))
    patterns = plain.run(plain.tokenizer.encode(task.clean[0]))[0].attentions
    scores, edges = circuit.to_frame(by_position=True), circuit.to_frame()
    names = list(scores["position"].unique())
    roles = circuit.roles()
    assert sorted(roles["heads"].sum()) == sorted(circuit.heads)
    for role in roles.itertuples():
        own = list(map(str, role.heads))
        for head in role.heads:
            at = scores[scores["sender"] == str(head)]["score"].abs().argmax()
            key = 1 + patterns[head.layer][0, head.head, at, 1:].argmax()
            assert (role.position, role.looks_at) == (names[at], names[key])
            assert edges[edges["sender"] == str(head)]["score"].iloc[0] * role.sign > 0
        leaving = edges[edges["sender"].isin(own) & ~edges["receiver"].isin(own)]
        assert role.share == pytest.approx(leaving["score"].sum() / circuit.gap, abs=1e-4)


@pytest.mark.download
def test_the_roles_of_ioi_are_the_published_classes():
    model = lt.load("openai-community/gpt2", device="cpu")
    roles = lt.find_circuit(model, lt.make_task(model, "ioi", n=8), edges=200).roles()
    of = {str(head): tuple(role[:3]) for role in roles.to_numpy() for head in role[3]}
    assert of["L9H9"] == of["L9H6"] == ("END", "IO", 1)
    assert of["L8H6"] == of["L8H10"] == ("END", "S2", 1)
    assert of["L5H5"] == of["L6H9"] == ("S2", "S1+1", 1)
    assert of["L10H7"] == ("END", "IO", -1)


@st.composite
def diagrams(draw):
    names = list("abcdef")
    position = st.sampled_from(names)
    boxes = [Box(draw(position), None, [Node("embed", -1)], 1)]
    for layer in range(draw(st.integers(0, 8))):
        heads = [Node("head", layer, head) for head in range(draw(st.integers(1, 9)))]
        boxes.append(Box(draw(position), draw(position), heads, 0.5))
    boxes.append(Box("f", None, [Node("logits", 9)], 1))
    ends = st.tuples(st.integers(0, len(boxes) - 2), st.integers(1, len(boxes) - 1))
    arrows = [Arrow(a, b, "q", 0.1) for a, b in draw(st.sets(ends, max_size=14)) if a != b]
    return Diagram(Example(names, names[::-1], names, "yes", "no"), boxes, arrows, 0)


@given(diagrams())
def test_no_line_passes_behind_a_box_and_each_ends_on_its_own(diagram):
    layout = Layout(diagram)
    assert [route.arrow for route in layout.routes if route.arrow] == diagram.arrows
    for route in layout.routes:
        for (x0, y0), (x1, y1) in pairwise(route.points):
            assert (x0 == x1) != (y0 == y1)
            for left, bottom, width, height, _ in layout.boxes[1:]:
                overlap = min(max(x0, x1), left + width - 1) >= max(min(x0, x1), left + 1)
                assert not (
                    overlap
                    and min(max(y0, y1), bottom + height - 1) >= max(min(y0, y1), bottom + 1)
                )
        (x, y), box = route.points[-1], layout.boxes[route.end]
        assert abs(x - box.centre[0]) <= box.width / 2 + 1e-6
        assert abs(y - box.centre[1]) <= box.height / 2 + 1e-6


def test_pointing_at_a_box_lights_its_paths_and_text_stays_text(models, page, tmp_path):
    text = "<img src=x onerror='ran=1'>"
    task = lt.Task([f"7#{text}:\n"], [f"7%{text}:\n"], ["A"], ["B"])
    lt.find_circuit(models("hand_set"), task, edges=5).plot().write_html(tmp_path / "roles.html")
    page.goto((tmp_path / "roles.html").as_uri())
    shafts = page.locator("[class*=traceroute_][class*=shaft]")

    def lit():
        return shafts.evaluate_all("x => x.filter(y => getComputedStyle(y).opacity == 1).length")

    box = page.locator(".annotation", has_text="MLP 1")
    box.wait_for()
    assert lit() == shafts.count() > 2
    box.hover()
    assert lit() == 2
