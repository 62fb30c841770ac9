"""Circuits as files: our own versioned JSON, and the graphs that EAP-IG and MIB exchange.

Theirs name nodes `input`, `a9.h9`, `m0` and `logits`, give every head keys and values of its own,
and have scores of the opposite sign.
"""

import json
from collections.abc import Iterator
from dataclasses import replace
from math import isnan
from typing import Any, cast

import torch

from locos_tl.circuits.selection import Selection, by_score, listed
from locos_tl.circuits.survey import Activity
from locos_tl.errors import InputError, located, one_of, warn
from locos_tl.heads import Node
from locos_tl.io.display import model_name
from locos_tl.io.files import (
    PathLike,
    parse_json,
    read_text,
    require_suffix,
    require_version,
    write_text,
)
from locos_tl.model.intervening.graph import Graph
from locos_tl.model.view.identity import ModelInfo, is_related
from locos_tl.plots.role_layout import Example
from locos_tl.rankings.head_scores import warn_of_changes

_FORMAT = "locos_tl.circuit"
_VERSION = 1
_FORMATS = ("ours", "eap-ig", "mib")


def require_its_model(then: dict[str, Any], now: dict[str, Any]) -> list[str]:
    """Refuse a circuit of another model. Returns a note if the model has only been changed."""
    models = cast(ModelInfo, then), cast(ModelInfo, now)
    if then["sizes"] != now["sizes"] or not is_related(*models):
        raise InputError(
            f"This is a circuit of {model_name(then)}, and not of {model_name(now)}. To carry its "
            "edges over on purpose, use Circuit(model, circuit.to_frame())."
        )
    return warn_of_changes(models[1], models[0], "the circuit was")


def save(selection: Selection, path: PathLike, format: str) -> None:
    one_of("format", format, _FORMATS)
    require_suffix(path, "JSON", [".json"], "to_frame() gives a table")
    data = _as_ours(selection) if format == "ours" else _as_theirs(selection)
    write_text(path, json.dumps(data, ensure_ascii=False) + "\n")


def load(path: PathLike, graph: Graph, model: dict[str, Any]) -> Selection:
    """The circuit in a file of either format. `model` describes the one that it must fit."""
    data = parse_json(read_text(path), str(path))
    is_theirs = isinstance(data, dict) and {"cfg", "nodes", "edges"} <= set(data)
    if not is_theirs:
        require_version(data, _FORMAT, _VERSION, str(path))
    with located(path):
        try:
            return (_from_theirs if is_theirs else _from_ours)(data, graph, model)
        except InputError:
            raise
        except (LookupError, TypeError, AttributeError, ValueError) as error:
            raise InputError(f"it is not laid out as a circuit is ({error!r:.80}).") from None


def _as_ours(selection: Selection) -> dict[str, Any]:
    edges = [
        [str(sender), str(receiver), path, None if isnan(score) else score]
        for sender, receiver, path, score in selection.frame().itertuples(index=False)
    ]
    data = {"format": _FORMAT, "version": _VERSION, "meta": selection.meta, "edges": edges}
    if activity := selection.activity:
        senders = map(str, selection.graph.sender_nodes)
        both = zip(activity.looks_at, activity.scores.tolist(), strict=True)
        data["positions"] = activity.positions
        data["senders"] = dict(zip(senders, both, strict=True))
        data["example"] = activity.example._asdict()
    return data


def _from_ours(data: dict[str, Any], graph: Graph, model: dict[str, Any]) -> Selection:
    meta = data["meta"]
    meta["notes"] += require_its_model(meta, model)
    selection = listed(graph, data["edges"], meta)
    if "senders" not in data:
        return selection
    looks_at, scores = zip(*(data["senders"][str(x)] for x in graph.sender_nodes), strict=True)
    by_position = torch.tensor(scores).reshape(len(scores), len(data["positions"]))
    activity = Activity(data["positions"], by_position, list(looks_at), Example(**data["example"]))
    return replace(selection, activity=activity)


def _their_names(graph: Graph) -> dict[Node, str]:
    forms = {"embed": "input", "logits": "logits", "head": "a{}.h{}", "MLP": "m{}"}
    nodes = [node for node in graph.nodes.values() if node.kind != "KV"]
    if any(node.kind not in forms for node in nodes):
        raise InputError(
            "The graphs of EAP-IG and MIB have no recurrent layers, and this model has."
        )
    return {node: forms[node.kind].format(node.layer, node.index) for node in nodes}


def _their_config(graph: Graph, meta: dict[str, Any]) -> dict[str, Any]:
    mlps = [group for group in graph.receivers[:-1] if not group.input]
    is_parallel = any(group.stream.endswith("resid_pre") for group in mlps)
    sizes = {name: meta["sizes"][name] for name in ("n_layers", "n_heads", "d_model")}
    return sizes | {"parallel_attn_mlp": is_parallel}


def _as_theirs(selection: Selection) -> dict[str, Any]:
    """The graph, with every edge that has a score, as MIB cuts circuits of all sizes from those."""
    graph = selection.graph
    names = _their_names(graph)
    kept = graph.mask_of(selection.edges)
    known = kept | (graph.edges & ~selection.scores.isnan())
    # Several heads may share a receiver.
    ends: list[list[Node]] = [[] for _ in graph.receiver_nodes]
    for node in names:
        for number in graph.inputs_of[node].values():
            ends[number].append(node)

    edges = {}
    used = set()
    scores = selection.scores.nan_to_num(0)[known].tolist()
    for (number, sender), score, is_kept in zip(
        known.nonzero().tolist(), scores, kept[known].tolist(), strict=True
    ):
        start, path = names[graph.sender_nodes[sender]], graph.receiver_nodes[number][1]
        for end in ends[number]:
            name = f"{start}->{names[end]}" + (f"<{path}>" if path else "")
            edges[name] = {"score": -score / len(ends[number]), "in_graph": is_kept}
            used |= {start, names[end]} if is_kept else set()
    nodes = {name: {"in_graph": name in used} for name in names.values()}
    return {"cfg": _their_config(graph, selection.meta), "nodes": nodes, "edges": edges}


def _from_theirs(data: dict[str, Any], graph: Graph, model: dict[str, Any]) -> Selection:
    for name, ours in _their_config(graph, model).items():
        if str(data["cfg"][name]) != str(ours):
            raise InputError(
                f"this is a graph of another model. Its {name} is {data['cfg'][name]!r:.20}, and "
                f"that of {model_name(model)} is {ours}."
            )
    if any(not all(node.get("neurons", [])) for node in data["nodes"].values() if node["in_graph"]):
        raise InputError(
            "this graph keeps single neurons, and our edges join whole heads and MLPs."
        )
    nodes = {name: node for node, name in _their_names(graph).items()}

    def rows(only_kept: bool) -> Iterator[tuple[Node, Node, str, float]]:
        for name, edge in data["edges"].items():
            sender, _, rest = name.partition("->")
            receiver, _, path = rest.removesuffix(">").partition("<")
            ends = [data["nodes"][end] for end in (sender, receiver) if end != "logits"]
            if not only_kept or all(part["in_graph"] for part in (edge, *ends)):
                yield nodes[sender], nodes[receiver], path, -edge["score"]

    kept = listed(graph, rows(only_kept=True), model)
    scores = listed(graph, rows(only_kept=False), model).scores
    if not len(kept.edges):
        warn("No edge of this graph is marked in_graph. (~circuit).top(n) gives its strongest.")
    return Selection(graph, by_score(kept.edges, scores), scores, model)
