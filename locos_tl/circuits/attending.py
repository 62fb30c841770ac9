"""Where one head looks, and why.

A head's *preference* is its attention score for the key that it looks at in the clean prompt, less
its score for the key that it turns to in the corrupted one. The corruption changes that preference
through the head's query and through its keys. Each of the two is made of the senders' writes, so
the change splits over the senders:

    part of a sender = (its clean write − its corrupted write) · ∂ preference / ∂ stream

The stream's norm counts with its clean scale, and so is linear, as rotary embeddings are. A norm
on q or k is not, so the gradient is a mean over points between the clean q or k and the corrupted
one. A bias is in both runs, and cancels.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import pandas as pd
import torch
from einops import einsum
from jaxtyping import Float, Int
from torch import Tensor

from locos_tl.circuits.pair_batches import PairBatch, batches
from locos_tl.circuits.positions import Positions, attention_rows, sinks
from locos_tl.data.pair import Pair
from locos_tl.heads import Node
from locos_tl.model.intervening.edges import (
    activation_under,
    at_own_copies,
    changes_of,
    recorded,
    start_at,
)
from locos_tl.model.intervening.graph import Graph, by_receiver
from locos_tl.model.intervening.replay import Readout
from locos_tl.model.running.batch import Batching
from locos_tl.model.running.decode import similar_lengths
from locos_tl.model.view.hook_points import attention_hook
from locos_tl.model.view.model_view import ModelView
from locos_tl.runs.runner import Runner

_POINTS = (1 / 6, 1 / 2, 5 / 6)  # of the way from the clean q or k to the corrupted one
REMAINDERS = ("remainder", "q and k together")


class Look(NamedTuple):
    """A head's attention in one pair, from the token at which it acts."""

    query: int
    attention: Float[Tensor, "2 key"]  # in the clean run and in the corrupted one
    is_sink: Tensor


class Attending:
    """One head's attention on a task. `queries` has the token to look from, by pair."""

    def __init__(
        self,
        runner: Runner,
        graph: Graph,
        pairs: Sequence[Pair],
        positions: Positions,
        queries: dict[int, int],
        head: Node,
    ) -> None:
        self._graph = graph
        self._pairs = pairs
        self._positions = positions
        self._head = head
        index, query = next(iter(queries.items()))
        self.position = positions.names[positions.numbers[index][query]]
        self.looks = self._looked(runner, queries)
        by_pair = [positions.by_name(i, x.attention * ~x.is_sink) for i, x in self.looks.items()]
        self._by_name = torch.stack(by_pair).mean(0)

    def _looked(self, runner: Runner, queries: dict[int, int]) -> dict[int, Look]:
        view, head = runner.view, self._head
        indices = list(queries)
        pairs = [self._pairs[index] for index in indices]

        def look(own: list[int], batching: Batching) -> Iterator[tuple[int, Look]]:
            for group in similar_lengths({i: len(pairs[i].clean) for i in own}, view.batch_tokens):
                at = torch.tensor([queries[indices[i]] for i in group])
                every_head = at[:, None, None].expand(-1, *view.shape)
                twins = [(pairs[i].clean, pairs[i].corrupted) for i in group]
                marks = [pairs[i].marks for i in group]
                clean, corrupted = (
                    attention_rows(view, batching, sequences, marks, every_head)
                    for sequences in zip(*twins, strict=True)
                )
                for row, i in enumerate(group):
                    both = torch.stack([clean[row], corrupted[row]])[..., : len(pairs[i].clean)]
                    attention = both[:, head.layer, head.index].clone()
                    yield i, Look(int(at[row]), attention, sinks(view, pairs[i], both[0]))

        prompts = [pair.prompt for pair in pairs]
        done = runner.map_batches("looking", prompts, look, lambda i: None, save=lambda _: False)
        return {indices[i]: look for i, look in done.items()}

    def looks_table(self) -> pd.DataFrame:
        """A table of `position, key, clean, corrupted`, the strongest row first."""
        clean, corrupted = self._by_name.double().numpy()
        table = {"key": self._positions.names, "clean": clean, "corrupted": corrupted}
        frame = pd.DataFrame({"position": self.position} | table).query("clean + corrupted > 0")
        return frame.sort_values("clean", ascending=False, kind="stable", ignore_index=True)

    def tokens(self, index: int) -> tuple[int, int, int]:
        """One pair's query, the key that the head looks at, and the key that it turns to.

        All pairs together choose each key's name. This pair chooses the token of that name.
        """
        query, (clean, corrupted), is_sink = self.looks[index]
        names = self._positions.numbers[index]
        is_the_key = names == self._by_name[0].argmax()
        is_turned_to = names == (self._by_name[1] - self._by_name[0]).argmax()
        rank = clean + 2 * ~is_sink * (1 + is_the_key)  # a token of that name, if it can be seen
        key = int(rank.masked_fill(clean == 0, -1).argmax())
        gains = (corrupted - clean + 2 * is_turned_to).masked_fill(clean == 0, -3)
        gains[key] = -2
        return query, key, int(gains.argmax())

    def why_table(self, runner: Runner) -> pd.DataFrame:
        """A table of `sender, q, k`: the mean parts of the change in the head's preference."""
        indices = list(self.looks)
        pairs = [self._pairs[index] for index in indices]

        def split(own: list[int], batching: Batching) -> Iterator[tuple[int, Tensor]]:
            queries = [self.looks[indices[i]].query for i in own]
            whole = [replace(pairs[i], steps=[len(pairs[i].clean) - 1]) for i in own]
            for batch in batches(runner.view, self._graph, batching, whole, _nothing, min(queries)):
                tokens = torch.tensor([self.tokens(indices[own[i]]) for i in batch.indices])
                parts = _Preference(self._graph, self._head, batch, tokens).parts()
                yield from zip((own[i] for i in batch.indices), parts, strict=True)

        prompts = [pair.prompt for pair in pairs]
        done = runner.map_batches("why", prompts, split, lambda i: None, save=lambda _: False)
        parts = torch.stack(list(done.values())).mean(0)
        frame = pd.DataFrame(parts.double().numpy(), columns=["q", "k"])
        n_senders = len(frame) - len(REMAINDERS)
        frame.insert(0, "sender", [*map(str, self._graph.sender_nodes[:n_senders]), *REMAINDERS])
        order = parts[:n_senders].abs().sum(1).argsort(descending=True, stable=True).tolist()
        return frame.iloc[[*order, *range(n_senders, len(frame))]].reset_index(drop=True)


def _nothing(view: ModelView, pairs: Sequence[Pair]) -> list[Readout]:
    """Readouts for runs whose metric is not needed."""
    return [Readout(pair.steps, lambda normed: normed[..., 0]) for pair in pairs]


class _Preference:
    """A head's preference in a batch. `tokens` has each pair's query and its two keys."""

    def __init__(
        self, graph: Graph, head: Node, batch: PairBatch, tokens: Int[Tensor, "batch 3"]
    ) -> None:
        self._graph = graph
        self._head = head
        self._replay = batch.runs.clean
        self._view = self._replay.view
        self._queries = tokens[:, 0] - batch.start
        self._keys = tokens[:, 1:]
        self._groups = graph.receivers_of(head)[:2]  # the queries and the keys
        self._clean, self._corrupted = (recorded(graph, run) for run in batch.runs)

    def parts(self) -> Float[Tensor, "batch part 2"]:
        """Each sender's part through q and through k, and then the `REMAINDERS`."""
        view, n_senders = self._view, self._groups[0].n_senders
        earlier = [group for group in self._graph.senders if group.numbers.start < n_senders]
        changes = changes_of(view, earlier, self._clean.seen, self._corrupted.seen)
        gradients = torch.stack([self._gradient(path) for path in range(2)])
        by_row = einsum(changes, gradients, "sender row d, path row d -> row sender path")
        parts = by_row.unflatten(0, (len(self._keys), -1)).sum(1)

        clean, *swapped, corrupted = (
            self._under(self._inputs(*paths)) for paths in ((), (0,), (1,), (0, 1))
        )
        by_path = clean[:, None] - torch.stack(swapped, dim=1)
        together = (clean - corrupted - by_path.sum(1))[:, None].expand(-1, 2) / 2
        found = torch.cat([parts, torch.stack([by_path - parts.sum(1), together], dim=1)], dim=1)
        view.require_finite(found, "attention scores")
        return found.cpu()

    def _inputs(self, *corrupted: int) -> list[Tensor]:
        """The layer's q and k in the clean run; or for the paths given, in the corrupted one."""
        runs = [self._corrupted if path in corrupted else self._clean for path in range(2)]
        return [
            run.inputs[x.hooks[0]].contiguous() for run, x in zip(runs, self._groups, strict=True)
        ]

    def _under(self, inputs: list[Tensor]) -> Float[Tensor, " batch"]:
        """The preference, if the layer has those q and k."""

        def giver(value: Tensor) -> Any:
            return lambda x, hook: value.reshape(x.shape).to(x, copy=True)

        layer = self._head.layer
        giving = [(x.hooks[0], giver(y)) for x, y in zip(self._groups, inputs, strict=True)]
        how = {"gradients": any(x.requires_grad for x in inputs)}
        start = start_at(self._view, layer, self._clean)
        name = attention_hook(layer, "attn_scores")
        scores = activation_under(self._replay, name, [], giving, start=start, **how)
        rows = scores[list(range(len(scores))), self._head.index, self._queries.tolist()]
        first, second = rows.gather(1, self._keys.to(rows.device, copy=True)).T
        return first - second

    def _gradient(self, path: int) -> Float[Tensor, "row d_model"]:
        """The mean gradient of the preference at the stream that the query, or the keys, read."""
        group = self._groups[path]
        own = self._graph.inputs_of[self._head][group.input] - group.numbers.start
        swapped = self._inputs(path)[path]
        gradients: list[Tensor] = []
        for point in _POINTS:
            with torch.inference_mode(False), torch.enable_grad():
                inputs = [x.clone() for x in self._inputs()]
                by_receiver(group, inputs[path])[own].lerp_(by_receiver(group, swapped)[own], point)
                wanted = inputs[path].requires_grad_()
                total = self._under(inputs).sum()
                gradients += torch.autograd.grad(total, wanted, materialize_grads=True)
        stream = self._clean.seen[group.stream]
        mean = torch.stack(gradients).mean(0)
        return at_own_copies(self._view, group, stream, mean, frozen=True)[own]
