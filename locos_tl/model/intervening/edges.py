"""Edges: scoring them all in a few backward passes, and running with only some.

An edge's score is (its sender's clean write − its corrupted write) · the metric's gradient at its
receiver's copy of the stream. With integrated gradients (EAP-IG: Hanna et al., 2024):

1. Run the clean and the corrupted sequences, and keep what every sender writes.
2. Run from points on the line from the corrupted embeddings to the clean ones.
3. At each point, take the gradient at every receiver's input back through its norm.
4. One product for each group of receivers gives all of their edges. Average over the points.
"""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import partial
from os.path import commonprefix
from typing import Any, NamedTuple

import torch
from jaxtyping import Float, Shaped
from torch import Tensor

from locos_tl.errors import ModelError
from locos_tl.model import Hook
from locos_tl.model.intervening.graph import (
    EMBEDDING,
    Graph,
    Receivers,
    Seen,
    Senders,
    at_inputs,
    by_receiver,
    change_of,
    taken_in,
    through_norm,
)
from locos_tl.model.intervening.replay import Replay, TwinReplays, Twins, replays
from locos_tl.model.running.batch import Batching
from locos_tl.model.running.cached_batch import LayerInput
from locos_tl.model.view.hook_points import block_hook
from locos_tl.model.view.model_view import ModelView

Edges = Shaped[Tensor, "receiver sender"]  # truth values, or weights from 0 to 1

_WRITE_NUMBERS = 2**23  # of all senders' writes, that are held at a time while scoring


class GraphRun(NamedTuple):
    """What one run held. `inputs` are from before the user's own hooks, and `seen` from after."""

    metric: Float[Tensor, " batch"]
    seen: Seen
    inputs: Seen


def replays_for_edges(
    view: ModelView, batching: Batching, twins: Sequence[Twins], needed: Sequence[int] = ()
) -> TwinReplays:
    """Replays that are read in one chunk, from where the twins part or a position is `needed`."""
    parting = [len(commonprefix([list(x.clean), list(x.corrupted)])) for x in twins]
    start = min(*parting, *needed, *(x.readout.columns[0] for x in twins))
    longest = max(len(x.clean) for x in twins)
    # After a prefix attention needs a mask, which grows with the square of the rest.
    if view.reads_whole or longest - start > view.batch_tokens // 2:
        start = 0
    runs = replays(view, batching, twins, start)
    runs.clean.prefix.batching = replace(runs.clean.prefix.batching, chunk_size=longest)
    return runs


def metric_under(
    replay: Replay, hooks: Iterable[Hook] = (), input_hooks: Iterable[Hook] = (), **options: Any
) -> Float[Tensor, " batch"]:
    """Each row's metric, under hooks that run after the user's own and hooks that run before."""
    with at_inputs(replay.view, input_hooks):
        return replay.run(lambda chunk: list(hooks), **options).mean(-1)


class _Reached(Exception):
    """Ends a pass at the activation that was wanted."""


def activation_under(
    replay: Replay, name: str, hooks: Iterable[Hook], input_hooks: Iterable[Hook], **options: Any
) -> Tensor:
    """One activation of a run under those hooks, which is cut short there."""

    def stop(x: Tensor, hook: object) -> None:
        raise _Reached(x)

    try:
        metric_under(replay, hooks, input_hooks, observe=lambda chunk: [(name, stop)], **options)
    except _Reached as reached:
        return reached.args[0].to(replay.view.device, torch.float32)
    raise ModelError(f"A pass of {replay.view.name} never reached {name}.")


def start_at(view: ModelView, layer: int, run: GraphRun) -> LayerInput | None:
    """The `start` from which a replay skips the layers below that one, if the model allows it."""
    name = block_hook(layer, "resid_pre")
    if not (layer and view.wiring.shortcuts.skip_layers) or view.hooks.on(name):
        return None  # such a hook has edited the recorded stream already
    stream = run.seen[name]
    return layer, stream.unflatten(0, (len(run.metric), -1)).to(view.dtype)


def recorded(graph: Graph, replay: Replay) -> GraphRun:
    """A plain run, with every write, stream and input of the graph."""
    seen: dict[str, Tensor] = {}
    inputs: dict[str, Tensor] = {}
    hooks = _row_savers(replay.view, [*graph.write_hooks, *graph.stream_hooks], seen)
    metric = metric_under(replay, hooks, _row_savers(replay.view, graph.input_hooks, inputs))
    return GraphRun(metric, seen, inputs)


def _row_savers(view: ModelView, names: Iterable[str], seen: dict[str, Tensor]) -> list[Hook]:
    def saver(name: str) -> Hook:
        return name, lambda x, hook: seen.update({name: _as_rows(view, x.detach())})

    return [saver(name) for name in dict.fromkeys(names)]


def _as_rows(view: ModelView, x: Float[Tensor, "batch pos *rest"]) -> Float[Tensor, "row *rest"]:
    return x.flatten(0, 1).to(view.device, torch.float32, copy=True)


class EdgeScores(NamedTuple):
    scores: Float[Tensor, "receiver sender"]  # summed over the batch
    sent: Float[Tensor, "sender batch pos"]  # along all of a sender's edges, from each token
    clean: Float[Tensor, " batch"]
    corrupted: Float[Tensor, " batch"]


def edge_scores(graph: Graph, runs: TwinReplays, steps: int) -> EdgeScores:
    view = runs.clean.view
    clean: dict[str, Tensor] = {}
    clean_metric = metric_under(runs.clean, _row_savers(view, graph.write_hooks, clean))
    scores = torch.zeros(graph.edges.shape, device=view.device)
    sent = torch.zeros(len(graph.sender_nodes), len(clean[EMBEDDING]), device=view.device)

    point = _gradients(graph, runs.corrupted, None)  # the first point is the corrupted run itself
    corrupted = {name: point.seen[name] for name in graph.write_hooks}
    corrupted_metric = point.metric
    size = max(1, _WRITE_NUMBERS // (len(graph.sender_nodes) * view.model.cfg.d_model))
    for step in range(steps):
        if step:
            embeddings = corrupted[EMBEDDING].lerp(clean[EMBEDDING], step / steps)
            point = _gradients(graph, runs.corrupted, embeddings)
        for first in range(0, len(clean[EMBEDDING]), size):
            rows = slice(first, first + size)
            changes = changes_of(view, graph.senders, _at(clean, rows), _at(corrupted, rows))
            at_writes = torch.zeros_like(changes)  # the gradient at each sender's write
            for group in graph.receivers:
                gradient = torch.stack([point.inputs[name][rows] for name in group.hooks]).sum(0)
                at_copies = at_own_copies(view, group, point.seen[group.stream][rows], gradient)
                products = at_copies.flatten(1) @ changes[: group.n_senders].flatten(1).T
                scores[group.numbers.start : group.numbers.stop, : group.n_senders] += products
                at_writes[group.n_senders - 1] += at_copies.sum(0)
            for sender in reversed(range(len(changes) - 1)):  # who reads a write reads earlier ones
                at_writes[sender] += at_writes[sender + 1]
            sent[:, rows] += at_writes.mul_(changes).sum(-1)
    view.require_finite(scores, "gradients")
    by_token = sent.cpu().unflatten(1, (len(clean_metric), -1)) / steps
    return EdgeScores(scores.cpu() / steps, by_token, clean_metric.cpu(), corrupted_metric.cpu())


def _at(seen: Seen, rows: slice) -> Seen:
    return {name: x[rows] for name, x in seen.items()}


def changes_of(
    view: ModelView, senders: list[Senders], clean: Seen, corrupted: Seen
) -> Float[Tensor, "sender row d_model"]:
    """Each sender's clean write less its corrupted one."""
    return torch.cat([change_of(view, group, clean, corrupted) for group in senders])


def _gradients(graph: Graph, corrupted: Replay, embeddings: Tensor | None) -> GraphRun:
    """A run from those embeddings. Its `inputs` are the metric's gradients at the inputs."""
    view = corrupted.view
    seen: dict[str, Tensor] = {}
    taps: dict[str, Tensor] = {}

    def start(x: Tensor, hook: object) -> Tensor:
        value = x if embeddings is None else embeddings.reshape(x.shape).to(x)
        return value.detach().clone().requires_grad_().clone()

    def tap(name: str) -> Hook:
        def own_copy(x: Tensor, hook: object) -> Tensor:
            taps[name] = x.clone()
            return taps[name].clone()  # which a later hook may edit in place

        return name, own_copy

    saving = _row_savers(view, [*graph.write_hooks, *graph.stream_hooks], seen)
    hooks = [(EMBEDDING, start), *saving]
    with torch.inference_mode(False), torch.enable_grad():
        metric = metric_under(corrupted, hooks, map(tap, graph.input_hooks), gradients=True)
        # An input that a hook has cut off from the embeddings has no edges to score.
        live = {name: x for name, x in taps.items() if x.requires_grad}
        found = torch.autograd.grad(metric.sum(), list(live.values()), materialize_grads=True)
    gradients = {name: torch.zeros_like(x) for name, x in taps.items() if name not in live}
    gradients |= dict(zip(live, found, strict=True))
    rows = {name: _as_rows(view, x) for name, x in gradients.items()}
    return GraphRun(metric.detach(), seen, rows)


def at_own_copies(
    view: ModelView,
    group: Receivers,
    stream: Float[Tensor, "row d_model"],
    gradient: Tensor,
    frozen: bool = False,
) -> Float[Tensor, "receiver row d_model"]:
    """The gradient at each receiver's own copy of the stream, from that at their input. If the
    norm between the two is `frozen`, its scale counts as a constant.
    """
    with torch.inference_mode(False), torch.enable_grad():
        copies = stream.repeat(len(group.numbers), 1, 1).requires_grad_()
        normed = through_norm(view, group.norm, copies, copies.detach() if frozen else None)
        at_inputs = by_receiver(group, gradient).clone()
        return torch.autograd.grad(taken_in(view, group, normed), copies, at_inputs)[0]


def run_circuit(graph: Graph, clean: Replay, corrupted: GraphRun, kept: Edges) -> GraphRun:
    """Run the clean sequences, while every edge that is not kept carries its corrupted write.

    If `kept` holds weights that need a gradient, the metric has one at those that are not 0.
    """
    run = _CircuitRun(graph, clean.view, corrupted, kept)
    noting = [(name, partial(run.note, x, name)) for x in graph.senders for name in x.hooks]
    giving = [(name, partial(run.give, x, name)) for x in graph.receivers for name in x.hooks]
    seen: dict[str, Tensor] = {}
    saving = _row_savers(clean.view, [graph.receivers[-1].stream], seen)
    metric = metric_under(clean, noting + saving, giving, gradients=kept.requires_grad)
    return GraphRun(metric, seen, {})


class _CircuitRun:
    """The two steps of such a run, which alternate from the embedding to the logits.

    1. When senders have written, `note` their *changes*: each write less the corrupted run's.
    2. When receivers are about to read, `give` each the corrupted stream, plus the changes of the
       senders that it has an edge from.
    """

    def __init__(self, graph: Graph, view: ModelView, corrupted: GraphRun, kept: Edges) -> None:
        self._view = view
        self._corrupted = corrupted
        self._kept = kept
        self._is_used = kept.bool().any(0)  # by sender
        self._changes: dict[int, Float[Tensor, "row d_model"]] = {}  # of the senders that are used
        self._written: dict[str, Tensor] = {}

    def note(self, senders: Senders, name: str, x: Tensor, hook: object) -> None:
        used = self._is_used[list(senders.numbers)].nonzero()[:, 0]
        if not len(used):
            return
        self._written[name] = _as_rows(self._view, x)
        if all(part in self._written for part in senders.hooks):  # an MLP may have two parts
            change = change_of(self._view, senders, self._written, self._corrupted.seen, used)
            self._changes |= zip((senders.numbers.start + used).tolist(), change, strict=True)

    def give(self, receivers: Receivers, name: str, x: Tensor, hook: object) -> Tensor:
        view = self._view
        inputs = by_receiver(receivers, self._corrupted.inputs[name]).clone()
        weights = self._kept[receivers.numbers.start : receivers.numbers.stop]
        fed = weights.bool().any(1).nonzero()[:, 0]  # the others keep the corrupted input
        if len(fed):
            feeding = weights.bool().any(0).nonzero()[:, 0]
            changes = torch.stack([self._changes[sender] for sender in feeding.tolist()])
            stream = self._corrupted.seen[receivers.stream]
            own = weights[fed][:, feeding].to(stream)
            moved = stream + torch.tensordot(own, changes, dims=1)
            after, before = (through_norm(view, receivers.norm, y) for y in (moved, stream))
            inputs[fed] += taken_in(view, receivers, after - before, fed)
        return inputs.transpose(0, 1).reshape(x.shape).to(x)


def strays(graph: Graph, got: GraphRun, want: GraphRun, other: GraphRun) -> float:
    """How far the last stream of `got` is from `want`, as a share of the way to `other`."""
    ours, aim, far = (x.seen[graph.receivers[-1].stream] for x in (got, want, other))
    return float((ours - aim).norm() / torch.maximum((far - aim).norm(), 1e-2 * aim.norm()))


def require_a_sum(graph: Graph, runs: TwinReplays) -> None:
    """Under a hook of the user's, all edges together must still be the model."""
    view = runs.clean.view
    if view.reads_whole or view.has_users_edits:
        clean, corrupted = (recorded(graph, run) for run in runs)
        whole = run_circuit(graph, runs.clean, corrupted, graph.edges)
        if strays(graph, whole, clean, corrupted) > 10 * view.tolerance:
            raise ModelError(
                "Under your hooks the residual stream is no longer a sum of writes, so it has no "
                "edges. A hook may add to the stream, or edit q, k, v, the pattern, hook_z or an "
                "MLP's output in any way. `patch` works under any hook."
            )
