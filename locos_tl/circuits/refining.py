"""Training a ranking of edges, so that its first few work together.

An edge is scored alone, so the strongest edges lack links of their own paths. The training mends
that, for circuits of every size at once:

1. Each of the strongest edges gets a logit, −log(its rank).
2. A step draws a size, and turns the logits into weights from 0 to 1 that add up to that size.
3. The circuit is run with those weights. The loss is its KL divergence from the clean prediction,
   as a share of the corrupted prompt's.
4. Adam moves the logits. At the end they are the new ranking.
"""

import random
from collections.abc import Iterable, Iterator, Sequence
from copy import copy
from itertools import count, islice
from typing import Any, NamedTuple

import torch
from jaxtyping import Float
from torch import Tensor
from tqdm import tqdm

from locos_tl.circuits.pair_batches import batches
from locos_tl.circuits.selection import Ranking
from locos_tl.data.pair import Pair, minus_kl
from locos_tl.io.files import digest
from locos_tl.model.intervening.edges import GraphRun, recorded, run_circuit
from locos_tl.model.intervening.graph import Graph
from locos_tl.model.intervening.replay import Replay
from locos_tl.model.running.batch import Batching
from locos_tl.runs.runner import Runner

_CANDIDATES = 3000  # edges, which are trained
_SIZES = (25.0, 400.0)  # the least and the most edges of a step's circuit
_ROUNDS = 16
_PAIRS_A_ROUND = 8
_STEPS_A_ROUND = 4  # on the same pairs, whose clean and corrupted runs they share
_RATE = 0.15
_MOMENTA = (0.6, 0.99)  # of Adam. Its usual ones lag too far in so few steps
_SOFTNESS = 0.35  # of the weights, in logits


def refined(runner: Runner, graph: Graph, pairs: Sequence[Pair], ranked: Ranking) -> Ranking:
    """The ranking, with its strongest edges in their trained order."""
    candidates = ranked[:_CANDIDATES]

    def train(_: int, batching: Batching) -> Tensor:
        with torch.inference_mode(False), torch.enable_grad():
            return _Training(runner, graph, batching, candidates.clone()).run(pairs)

    def inputs(_: int) -> list[Any]:
        contents = [(pair.prompt.content, pair.content) for pair in pairs]
        return [runner.seed, digest(repr([candidates.tolist(), contents]))]

    quiet = copy(runner)  # the training shows its own progress
    quiet.progress = False
    [logits] = quiet.map("refining", [pairs[0].prompt], train, inputs, needs_all=True).values()
    order = torch.as_tensor(logits).argsort(descending=True, stable=True)
    return torch.cat([candidates[order], ranked[_CANDIDATES:]])


def soft_top(logits: Float[Tensor, " edge"], size: float) -> Float[Tensor, " edge"]:
    """Weights sigmoid((logit − threshold) / softness), whose threshold makes their sum `size`.

    The gradient passes through the threshold, so an edge gains weight only at the cost of others.
    """
    fixed = logits.detach()
    low, high = float(fixed.min()) - 10, float(fixed.max()) + 10
    for _ in range(30):
        middle = (low + high) / 2
        weights = torch.sigmoid((fixed - middle) / _SOFTNESS)
        low, high = (middle, high) if weights.sum() > size else (low, middle)
    slopes = (weights * (1 - weights)).clamp(min=1e-12)
    threshold = middle + (slopes / slopes.sum()) @ (logits - fixed)
    return torch.sigmoid((logits - threshold) / _SOFTNESS)


class _Prepared(NamedTuple):
    """A batch of pairs, with all that its circuits' runs share."""

    clean: Replay
    corrupted: GraphRun
    weight: float
    length: int  # of its longest prompt


class _Training:
    def __init__(self, runner: Runner, graph: Graph, batching: Batching, edges: Ranking) -> None:
        self._runner = runner
        self._graph = graph
        self._batching = batching
        self._edges = edges
        self._rng = random.Random(runner.seed)
        self._logits = (-torch.arange(1.0, len(edges) + 1).log()).requires_grad_()

    def run(self, pairs: Sequence[Pair]) -> Float[Tensor, " edge"]:
        """The trained logits."""
        n_steps = _ROUNDS * _STEPS_A_ROUND
        optimiser = torch.optim.Adam([self._logits], lr=_RATE, betas=_MOMENTA)
        schedule = torch.optim.lr_scheduler.LambdaLR(
            optimiser, lambda x: min(1, 2 - 2 * x / n_steps)
        )
        shuffled = (pair for _ in count() for pair in self._rng.sample(pairs, len(pairs)))
        options = {} if self._runner.progress else {"disable": True}
        for _ in tqdm(range(_ROUNDS), desc="refining", leave=False, **options):
            some = list(islice(shuffled, min(_PAIRS_A_ROUND, len(pairs))))
            is_short = sum(len(pair.clean) for pair in some) <= self._runner.view.batch_tokens
            held = list(self._prepared(some)) if is_short else []  # or else each step makes them
            for size in self._sizes():
                self._logits.grad = self._gradient(held or self._prepared(some), size)
                optimiser.step()
                schedule.step()
        return self._logits.detach()

    def _sizes(self) -> list[float]:
        """A round's sizes: one from each part of their range, on a log scale."""
        least, most = _SIZES
        most = min(most, len(self._edges) / 4)  # for a tiny model
        least = min(least, most / 16)
        parts = self._rng.sample(range(_STEPS_A_ROUND), _STEPS_A_ROUND)
        return [least * (most / least) ** ((x + self._rng.random()) / len(parts)) for x in parts]

    def _prepared(self, pairs: list[Pair]) -> Iterator[_Prepared]:
        for batch in batches(self._runner.view, self._graph, self._batching, pairs, minus_kl):
            corrupted = recorded(self._graph, batch.runs.corrupted)
            length = pairs[batch.indices[0]].prompt.length
            yield _Prepared(batch.runs.clean, corrupted, batch.weight, length)

    def _gradient(self, prepared: Iterable[_Prepared], size: float) -> Float[Tensor, " edge"]:
        """The gradient of the loss of a circuit of that size."""
        view = self._runner.view
        gradient = torch.zeros_like(self._logits)
        corrupted_kl = 1e-12
        for batch in prepared:
            weights = soft_top(self._logits, size)
            kept = torch.zeros(self._graph.edges.shape).index_put(tuple(self._edges.T), weights)
            with view.pinned(batch.length):
                kl = -run_circuit(self._graph, batch.clean, batch.corrupted, kept).metric.sum()
            gradient += batch.weight * torch.autograd.grad(kl, self._logits)[0]
            corrupted_kl -= batch.weight * float(batch.corrupted.metric.sum())
        view.require_finite(gradient, "gradients")
        return gradient / corrupted_kl
