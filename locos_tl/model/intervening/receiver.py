"""The edges into one head: what the metric loses if a sender's write is the corrupted one."""

from contextlib import suppress

import torch
from einops import einsum
from jaxtyping import Float
from torch import Tensor

from locos_tl.heads import Head
from locos_tl.model.intervening.edges import changes_of, metric_under, recorded
from locos_tl.model.intervening.graph import (
    Graph,
    by_receiver,
    head_writes,
    taken_in,
    through_norm,
)
from locos_tl.model.intervening.head_edits import overwritten
from locos_tl.model.intervening.replay import TwinReplays
from locos_tl.model.view.hook_points import attention_hook
from locos_tl.model.view.protocol import Hook

PATHS = ("q", "k", "v")
_POINTS = 5  # of the integrated gradient

Stream = Float[Tensor, "pos d_model"]
Z = Float[Tensor, "pos head d_head"]


class _LayerDone(Exception):
    """Ends a pass once the head has attended."""


class HeadInputs:
    """The inputs of one head, on one pair. An effect counts through all later layers."""

    def __init__(self, graph: Graph, runs: TwinReplays, head: Head) -> None:
        self.view = runs.clean.view
        self.head = head
        self._graph = graph
        self._replay = runs.clean
        self._groups = {x.input: x for x in graph.receivers if x.layer == head.layer and x.input}
        self._clean, self._corrupted = (recorded(graph, run) for run in runs)
        self._stream = self._clean.seen[self._groups["q"].stream]
        self._final = self._clean.seen[graph.receivers[-1].stream]
        self._z = self._clean.seen[attention_hook(head.layer, "z")]
        [self._readout] = runs.clean.readouts

    # What it writes

    def _normed(self, z: Z) -> Float[Tensor, "column d_model"]:
        """Its part of the final norm's output, with each norm's scale as in the clean run."""
        columns = self._readout.columns
        which = torch.tensor([self.head.head])
        [write] = head_writes(self.view, self.head.layer, z[columns], self._z[columns], which)
        return through_norm(self.view, self.view.wiring.final_norm, write, self._final[columns])

    def logits(self, keys: list[int] | None, steps: int) -> Float[Tensor, " d_vocab"]:
        """What its output from those keys, or all of it, adds to the logits at the last `steps`."""
        normed = self._normed(self._z)
        if keys is not None:
            positions = torch.arange(len(self._stream)) + self._replay.prefix.width
            outside = torch.isin(positions, torch.tensor(keys), invert=True)[None, :, None, None]
            mute = attention_hook(self.head.layer, "v"), lambda v, hook: v * outside.to(v)
            normed = normed - self._normed(self._z_under(mute))
        return self.view.times_W_U(normed[-steps:].mean(0)) * self.view.wiring.logit_scale

    # What feeds it

    def _changes(self) -> Float[Tensor, "sender pos d_model"]:
        earlier = [x for x in self._graph.senders if x.numbers.start < self._groups["q"].n_senders]
        return changes_of(self.view, earlier, self._clean.seen, self._corrupted.seen)

    @property
    def _whole_change(self) -> Stream:
        return self._stream - self._corrupted.seen[self._groups["q"].stream]

    def totals(self) -> list[float]:
        """For each path, what the metric loses if all of that input is the corrupted one."""
        return [self._loss(path, self._whole_change) for path in PATHS]

    def swapped(self, edges: list[tuple[int, str]]) -> list[float]:
        """The same for single edges, each a sender's number and a path."""
        changes = self._changes()
        return [self._loss(path, changes[sender]) for sender, path in edges]

    def _loss(self, path: str, change: Stream) -> float:
        return float(self._clean.metric[0] - self._metric(path, self._stream - change))

    def estimates(self) -> Float[Tensor, "sender path"]:
        """Each total, shared out among the senders by its gradient along the way."""
        gradients = torch.zeros(len(PATHS), *self._stream.shape, device=self.view.device)
        for number, path in enumerate(PATHS):
            for point in range(_POINTS):
                with torch.inference_mode(False), torch.enable_grad():
                    x = self._stream - self._whole_change * (point + 0.5) / _POINTS
                    metric = self._metric(path, x.requires_grad_(), gradients=True)
                    [gradient] = torch.autograd.grad(metric, x, materialize_grads=True)
                gradients[number] += gradient / _POINTS
        self.view.require_finite(gradients, "gradients")
        return einsum(self._changes(), gradients, "sender pos d, path pos d -> sender path").cpu()

    def _metric(self, path: str, stream: Stream, gradients: bool = False) -> Float[Tensor, ""]:
        """The metric if one of the head's inputs reads another stream."""
        view = self.view
        group = self._groups[path]
        which = torch.tensor([self.head.head * len(group.numbers) // view.n_heads])

        def give(x: Tensor, hook: object) -> Tensor:
            normed = [through_norm(view, group.norm, y) for y in (stream, self._stream)]
            value = by_receiver(group, x[0]).clone()
            value[which] += taken_in(view, group, (normed[0] - normed[1])[None], which).to(value)
            return value.transpose(0, 1).reshape(x.shape)

        def this_head_alone(z: Tensor, hook: object) -> Tensor:
            """Others would change too, if they share its keys and values or a norm on queries."""
            others = torch.arange(view.n_heads) != self.head.head
            return overwritten(z, self._z[None], heads=others[None])

        hooks: list[Hook] = [(attention_hook(self.head.layer, "z"), this_head_alone)]
        return self._run(hooks, [(group.hooks[0], give)], gradients)

    def _z_under(self, hook: Hook) -> Z:
        """The layer's z in the clean run, under one more hook."""
        kept = []

        def stop(z: Tensor, hook: object) -> None:
            kept.append(z[0].to(self.view.device, torch.float32))
            raise _LayerDone

        with suppress(_LayerDone):
            self._run([hook, (attention_hook(self.head.layer, "z"), stop)], [])
        return kept[0]

    def _run(
        self, hooks: list[Hook], input_hooks: list[Hook], gradients: bool = False
    ) -> Float[Tensor, ""]:
        """The clean run under those hooks. Where it can, it starts at the head's layer."""
        start = None
        if self.head.layer and self.view.wiring.shortcuts.skip_layers:
            start = self.head.layer, self._stream[None].to(self.view.dtype)
        return metric_under(self._replay, hooks, input_hooks, gradients=gradients, start=start)[0]
