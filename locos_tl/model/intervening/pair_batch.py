"""Clean sequences and their corrupted twins, to be run again and again under hooks."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from os.path import commonprefix
from typing import NamedTuple

import torch
from jaxtyping import Float
from torch import Tensor

from locos_tl.model.intervening.graph import Graph, Seen, at_inputs
from locos_tl.model.intervening.readout import Readout
from locos_tl.model.running.cached_batch import Batching, CachedBatch
from locos_tl.model.view.model_view import ModelView
from locos_tl.model.view.protocol import Hook, Tokens


class Twins(NamedTuple):
    clean: Tokens
    corrupted: Tokens
    readout: Readout
    first_needed: int | None = None  # a position that hooks must see, though the twins agree there


class Pass(NamedTuple):
    """What one run held. `inputs` are from before the user's own hooks, and `seen` from after."""

    metric: Float[Tensor, " batch"]
    seen: Seen
    inputs: Seen


class PairBatch:
    """What the twins have in common at the start is read once. Hooks see only the rest, whole."""

    def __init__(self, view: ModelView, batching: Batching, twins: Sequence[Twins]) -> None:
        self.view = view
        shared = min(len(commonprefix([list(x.clean), list(x.corrupted)])) for x in twins)
        needed = [x.first_needed for x in twins if x.first_needed is not None]
        self.start = min(shared, *needed, *(x.readout.columns[0] for x in twins))
        longest = max(len(x.clean) for x in twins)
        # After a prefix attention needs a mask, which grows with the square of the rest.
        if view.reads_whole or longest - self.start > view.batch_tokens // 2:
            self.start = 0
        self.clean = [x.clean[self.start :] for x in twins]
        self.corrupted = [x.corrupted[self.start :] for x in twins]
        self.readouts = [x.readout.after(self.start) for x in twins]
        self._prefix = CachedBatch.empty(view, batching, ablated=[()] * len(twins))
        if self.start:
            self._prefix.feed([x.clean[: self.start] for x in twins])
        self._in_one_chunk = replace(self._prefix.batching, chunk_size=longest)

    def run(
        self,
        sequences: Sequence[Tokens],
        hooks: Iterable[Hook] = (),
        input_hooks: Iterable[Hook] = (),
        *,
        gradients: bool = False,
        start: tuple[int, Tensor] | None = None,
    ) -> Float[Tensor, " batch"]:
        """Each row's metric, averaged over its steps."""
        cached = replace(self._prefix, past=list(self._prefix.past), batching=self._in_one_chunk)
        columns = sorted({column for readout in self.readouts for column in readout.columns})
        with at_inputs(self.view, input_hooks):
            output = cached.feed(
                sequences,
                columns,
                edit=lambda chunk: list(hooks),
                unembed=self.readouts[0].needs_logits,
                gradients=gradients,
                start=start,
                last=True,
            )
        metrics = []
        for row, readout in zip(output, self.readouts, strict=True):
            own = [columns.index(column) for column in readout.columns]
            metrics.append(readout.measure(row[None, own]).mean())
        return torch.stack(metrics)

    def record(self, graph: Graph, sequences: Sequence[Tokens]) -> Pass:
        seen: dict[str, Tensor] = {}
        inputs: dict[str, Tensor] = {}
        hooks = self.savers([*graph.write_hooks, *graph.stream_hooks], seen)
        metric = self.run(sequences, hooks, self.savers(graph.input_hooks, inputs))
        return Pass(metric, seen, inputs)

    def savers(self, names: Iterable[str], seen: dict[str, Tensor]) -> list[Hook]:
        """Hooks that keep an activation in float32, with a row for each position of the batch."""

        def saver(name: str) -> Hook:
            def save(x: Tensor, hook: object) -> None:
                seen[name] = self.as_rows(x.detach())

            return name, save

        return [saver(name) for name in dict.fromkeys(names)]

    def as_rows(self, x: Float[Tensor, "batch pos *rest"]) -> Float[Tensor, "row *rest"]:
        return x.flatten(0, 1).to(self.view.device, torch.float32, copy=True)
