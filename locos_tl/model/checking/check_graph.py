"""Find a model's graph by trial, and trust it only if it rebuilds the model's own runs."""

from itertools import product
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from locos_tl.errors import first_line
from locos_tl.heads import Marks, Node
from locos_tl.maths.statistics import relative_error, seeded
from locos_tl.model import Model
from locos_tl.model.checking.check_wiring import CheckFailed, stirred
from locos_tl.model.intervening.edges import recorded, replays_for_edges, run_circuit, strays
from locos_tl.model.intervening.graph import (
    EMBEDDING,
    Graph,
    Receivers,
    Seen,
    Senders,
    by_receiver,
    taken_in,
    through_norm,
)
from locos_tl.model.intervening.replay import Readout, Twins
from locos_tl.model.running.batch import Batching
from locos_tl.model.view.devices import exact_products, refusing
from locos_tl.model.view.hook_points import attention_hook, block_hook
from locos_tl.model.view.model_view import ModelView
from locos_tl.model.view.wiring import Norm

_PROBE_TOKENS = 8
_MLPS = ("mlp", "shared_mlp", "moe")  # as TransformerLens calls them
_passed: WeakKeyDictionary[Model, tuple[Any, Graph]] = WeakKeyDictionary()


def checked_graph(view: ModelView) -> Graph:
    """The model's graph. It is found again if the model's dtype, device or make-up has changed."""

    def failure(error: Exception) -> str:
        return (
            f"{view.architecture} ({view.name}) has no edges that we can vouch for in "
            f"{view.dtype}: {first_line(error)}. `patch` works on it."
        )

    if view.model not in _passed or _passed[view.model][0] != view.state:
        with refusing(failure), view.hooks_set_aside(), exact_products(), view.pinned(1):
            _passed[view.model] = view.state, _verified(view)
    return _passed[view.model][1]


def _verified(view: ModelView) -> Graph:
    length = min(_PROBE_TOKENS, view.n_ctx)
    tokens = torch.randint(view.d_vocab, (2, length), generator=seeded(0)).tolist()
    readout = Readout([length - 1], lambda normed: normed[..., 0])
    runs = replays_for_edges(
        view, Batching(), [Twins(tokens[0], tokens[1], readout, Marks(length))]
    )

    graph = _without_norms(view)
    with view.hooks.attached([(EMBEDDING, stirred)]):
        probe = recorded(graph, runs.clean)
    receivers = [_with_its_norm(view, x, probe.seen, probe.inputs) for x in graph.receivers]
    graph = Graph(graph.senders, receivers, graph.sender_nodes, graph.receiver_nodes)

    clean, corrupted = (recorded(graph, run) for run in runs)
    tolerance = 10 * view.tolerance
    kept = graph.edges.clone()
    if strays(graph, run_circuit(graph, runs.clean, corrupted, kept), clean, corrupted) > tolerance:
        raise CheckFailed("all edges together do not give its own run")
    kept[:, 0] = False
    if strays(graph, run_circuit(graph, runs.clean, corrupted, kept), corrupted, clean) > tolerance:
        raise CheckFailed("its tokens reach the logits by a way that is no edge")
    return graph


def _with_its_norm(view: ModelView, group: Receivers, seen: Seen, inputs: Seen) -> Receivers:
    """The receivers with the norm that explains their input: one of the block's, or none."""

    def less_the_first(x: Tensor) -> Tensor:  # a bias cancels
        return x - x[:, :1]

    def error(norm: Norm | None) -> float:
        normed = through_norm(view, norm, seen[group.stream])[None]
        want = by_receiver(group, inputs[group.hooks[0]])
        return relative_error(less_the_first(taken_in(view, group, normed)), less_the_first(want))

    paths = [f"blocks.{group.layer}.{name}" for name in ("ln1", "ln2")]
    present = [path for path in paths if view.module(path) is not None]
    norms = [Norm(*form) for form in product(present, (False, True), (0.0, 1.0))]
    return group._replace(norm=min([None, *norms], key=error))


def _without_norms(view: ModelView) -> Graph:
    graph = Graph([], [], [], [])

    def send(layer: int, hooks: list[str], nodes: list[Node]) -> None:
        first = len(graph.sender_nodes)
        are_heads = nodes[0].kind == "head"
        graph.senders.append(Senders(layer, hooks, range(first, first + len(nodes)), are_heads))
        graph.sender_nodes.extend(nodes)

    def receive(layer: int, path: str, hooks: list[str], stream: str, nodes: list[Node]) -> None:
        numbers = range(len(graph.receiver_nodes), len(graph.receiver_nodes) + len(nodes))
        n_senders = before_layer if stream.endswith("resid_pre") else len(graph.sender_nodes)
        graph.receivers.append(Receivers(layer, path, hooks, stream, None, numbers, n_senders))
        graph.receiver_nodes.extend((node, path) for node in nodes)

    send(0, [EMBEDDING], [Node("embed", -1)])
    for layer in range(view.n_layers):
        before_layer = len(graph.sender_nodes)
        start = block_hook(layer, "resid_pre")
        if mixer := view.mixers.get(layer):
            receive(layer, "", [f"{mixer}.hook_in"], start, [Node("mixer", layer)])
            send(layer, [f"{mixer}.hook_out"], [Node("mixer", layer)])
        else:
            heads = [Node("head", layer, head) for head in range(view.n_heads)]
            groups = [Node("KV", layer, group) for group in range(view.n_kv_heads)]
            for path in "qkv":
                nodes = heads if path == "q" or len(groups) == len(heads) else groups
                receive(layer, path, [attention_hook(layer, path)], start, nodes)
            send(layer, [attention_hook(layer, "z")], heads)
        if outputs := view.mlp_hooks(layer):
            paths = [f"blocks.{layer}.{name}" for name in _MLPS]
            inputs = [f"{path}.hook_in" for path in paths if view.module(path) is not None]
            middle = block_hook(layer, "resid_mid")  # a parallel block has none
            stream = middle if middle in view.hooks else start
            receive(layer, "", inputs, stream, [Node("MLP", layer)])
            send(layer, outputs, [Node("MLP", layer)])
    end = block_hook(view.n_layers - 1, "resid_post")
    receive(view.n_layers - 1, "", [end], end, [Node("logits", view.n_layers)])
    return graph
