"""The score of every edge from a few backward passes, and a run that has only some edges.

An edge's score is (its sender's clean write − its corrupted write) · the metric's gradient at its
receiver's copy of the stream. With integrated gradients (EAP-IG: Hanna et al., 2024):

1. Run the clean and the corrupted sequences, and keep what every sender writes.
2. Run from points on the line from the corrupted embeddings to the clean ones.
3. At each point, take the gradient at every receiver's input back through its norm.
4. One product for each group of receivers gives all of their edges. Average over the points.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
from einops import einsum
from jaxtyping import Bool, Float
from torch import Tensor

from locos_tl.errors import ModelError
from locos_tl.model.intervening.graph import (
    EMBEDDING,
    Graph,
    Receivers,
    Seen,
    Senders,
    by_receiver,
    taken_in,
    through_norm,
    writes,
)
from locos_tl.model.intervening.pair_batch import PairBatch, Pass
from locos_tl.model.view.model_view import ModelView
from locos_tl.model.view.protocol import Hook

Edges = Bool[Tensor, "receiver sender"]

_WRITE_NUMBERS = 2**23  # of all senders' writes, that are held at a time while scoring


class Scored(NamedTuple):
    scores: Float[Tensor, "receiver sender"]  # summed over the batch
    clean: Float[Tensor, " batch"]
    corrupted: Float[Tensor, " batch"]


def edge_scores(graph: Graph, batch: PairBatch, steps: int) -> Scored:
    view = batch.view
    clean: dict[str, Tensor] = {}
    clean_metric = batch.run(batch.clean, batch.savers(graph.write_hooks, clean))
    scores = torch.zeros(graph.edges.shape, device=view.device)

    point = _gradients(graph, batch, None)  # the first point is the corrupted run itself
    corrupted = {name: point.seen[name] for name in graph.write_hooks}
    corrupted_metric = point.metric
    size = max(1, _WRITE_NUMBERS // (len(graph.sender_names) * view.model.cfg.d_model))
    for step in range(steps):
        if step:
            embeddings = corrupted[EMBEDDING].lerp(clean[EMBEDDING], step / steps)
            point = _gradients(graph, batch, embeddings)
        for first in range(0, len(clean[EMBEDDING]), size):
            rows = slice(first, first + size)
            changes = changes_of(view, graph.senders, _at(clean, rows), _at(corrupted, rows))
            for group in graph.receivers:
                gradient = torch.stack([point.inputs[name][rows] for name in group.hooks]).sum(0)
                at_copies = _at_copies(view, group, point.seen[group.stream][rows], gradient)
                products = at_copies.flatten(1) @ changes[: group.n_senders].flatten(1).T
                scores[group.numbers.start : group.numbers.stop, : group.n_senders] += products
    view.require_finite(scores, "gradients")
    return Scored(scores.cpu() / steps, clean_metric.cpu(), corrupted_metric.cpu())


def _at(seen: Seen, rows: slice) -> Seen:
    return {name: x[rows] for name, x in seen.items()}


def changes_of(
    view: ModelView, senders: list[Senders], clean: Seen, corrupted: Seen
) -> Float[Tensor, "sender row d_model"]:
    """Each sender's clean write less its corrupted one."""
    return torch.cat([writes(view, x, clean) - writes(view, x, corrupted) for x in senders])


def _gradients(graph: Graph, batch: PairBatch, embeddings: Tensor | None) -> Pass:
    """A run from those embeddings. Its `inputs` are the metric's gradients at the inputs."""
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

    hooks = [(EMBEDDING, start), *batch.savers([*graph.write_hooks, *graph.stream_hooks], seen)]
    with torch.inference_mode(False), torch.enable_grad():
        metric = batch.run(batch.corrupted, hooks, map(tap, graph.input_hooks), gradients=True)
        # An input that a hook has cut off from the embeddings has no edges to score.
        live = {name: x for name, x in taps.items() if x.requires_grad}
        found = torch.autograd.grad(metric.sum(), list(live.values()), materialize_grads=True)
    gradients = {name: torch.zeros_like(x) for name, x in taps.items() if name not in live}
    gradients |= dict(zip(live, found, strict=True))
    return Pass(metric.detach(), seen, {name: batch.as_rows(x) for name, x in gradients.items()})


def _at_copies(
    view: ModelView, group: Receivers, stream: Float[Tensor, "row d_model"], gradient: Tensor
) -> Float[Tensor, "receiver row d_model"]:
    """The gradient at each receiver's own copy of the stream, from that at their input."""
    with torch.inference_mode(False), torch.enable_grad():
        copies = stream.repeat(len(group.numbers), 1, 1).requires_grad_()
        inputs = taken_in(view, group, through_norm(view, group.norm, copies))
        at_inputs = by_receiver(group, gradient).clone()
        return torch.autograd.grad(inputs, copies, at_inputs)[0]


def run_circuit(graph: Graph, batch: PairBatch, corrupted: Pass, kept: Edges) -> Pass:
    """Run the clean sequences, while every edge that is not kept carries its corrupted write.

    So a receiver's copy is the corrupted stream, plus the changes of the senders that it keeps.
    """
    view = batch.view
    is_used = kept.any(0)
    place = is_used.cumsum(0) - 1  # of a used sender's change
    changes = torch.zeros(int(is_used.sum()), *corrupted.seen[EMBEDDING].shape, device=view.device)
    seen: dict[str, Tensor] = {}

    def noter(group: Senders) -> Callable[..., None]:
        which = is_used[list(group.numbers)].nonzero()[:, 0]

        def note(x: Tensor, hook: object) -> None:
            if len(which) and all(name in seen for name in group.hooks):
                now, before = (writes(view, group, y, which) for y in (seen, corrupted.seen))
                changes[place[which + group.numbers.start]] = now - before

        return note

    def giver(group: Receivers, name: str) -> Callable[..., Tensor]:
        own = kept[list(group.numbers), : group.n_senders][:, is_used[: group.n_senders]]
        which = own.any(1).nonzero()[:, 0]

        def give(x: Tensor, hook: object) -> Tensor:
            value = by_receiver(group, corrupted.inputs[name]).clone()
            if len(which):
                stream = corrupted.seen[group.stream]
                arriving = changes[: own.shape[1]]
                moved = stream + einsum(own[which].to(stream), arriving, "r s, s row d -> r row d")
                normed = [through_norm(view, group.norm, y) for y in (moved, stream)]
                value[which] += taken_in(view, group, normed[0] - normed[1], which)
            return value.transpose(0, 1).reshape(x.shape).to(x)

        return give

    hooks = batch.savers([*graph.write_hooks, graph.receivers[-1].stream], seen)
    hooks += [(name, noter(group)) for group in graph.senders for name in group.hooks]
    givers = [(name, giver(group, name)) for group in graph.receivers for name in group.hooks]
    return Pass(batch.run(batch.clean, hooks, givers), seen, {})


def strays(graph: Graph, got: Pass, want: Pass, other: Pass) -> float:
    """How far the last stream of `got` is from `want`, as a share of the way to `other`."""
    ours, aim, far = (x.seen[graph.receivers[-1].stream] for x in (got, want, other))
    return float((ours - aim).norm() / torch.maximum((far - aim).norm(), 1e-2 * aim.norm()))


def require_a_sum(graph: Graph, batch: PairBatch) -> None:
    """Under a hook of the user's, all edges together must still be the model."""
    if batch.view.reads_whole:
        clean, corrupted = (batch.record(graph, x) for x in (batch.clean, batch.corrupted))
        whole = run_circuit(graph, batch, corrupted, graph.edges)
        if strays(graph, whole, clean, corrupted) > 10 * batch.view.tolerance:
            raise ModelError(
                "Under your hooks the residual stream is no longer a sum of writes, so it has no "
                "edges. A hook may add to the stream, or edit q, k, v, the pattern, hook_z or an "
                "MLP's output in any way. `patch` works under any hook."
            )
