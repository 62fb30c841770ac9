"""What feeds one head or MLP, and what it writes.

An *effect* is what the metric loses, through all later layers, when an edge into the node carries
its sender's corrupted write. An integrated gradient estimates all effects, and the strongest edges
are then really swapped.
"""

from collections.abc import Iterator
from typing import Any

import pandas as pd
import torch
from einops import einsum
from jaxtyping import Float
from torch import Tensor

from locos_tl.data.pair import Pair
from locos_tl.data.task import Task
from locos_tl.heads import Node
from locos_tl.maths.statistics import bootstrap_interval, numbered_groups
from locos_tl.model import Hook
from locos_tl.model.intervening.edges import (
    activation_under,
    changes_of,
    metric_under,
    recorded,
    replays_for_edges,
    require_a_sum,
    start_at,
)
from locos_tl.model.intervening.graph import (
    Graph,
    Receivers,
    by_receiver,
    head_writes,
    taken_in,
    through_norm,
    writes,
)
from locos_tl.model.intervening.head_edits import overwritten
from locos_tl.model.intervening.replay import TwinReplays
from locos_tl.model.running.batch import Batching
from locos_tl.model.text.tokenizer import Tokenizer
from locos_tl.model.view.hook_points import attention_hook
from locos_tl.runs.runner import Runner

PATH_NAMES = {"q": "query", "k": "keys", "v": "values"}
_TOKENS_A_TRIAL = 5
_POINTS = 5  # of the integrated gradient

Stream = Float[Tensor, "pos d_model"]


def input_tables(
    runner: Runner, graph: Graph, task: Task, node: Node, verify: int
) -> dict[str, pd.DataFrame]:
    """The tables "writes", "senders", "totals", "heads" and "verified" of an `Inspection`."""
    view, tokenizer = runner.view, runner.tokenizer
    pairs = task.pairs(tokenizer)
    prompts = [pair.prompt for pair in pairs]
    paths = [path or "input" for path in graph.inputs_of[node]]

    def receivers(index: int, batching: Batching) -> Iterator[tuple[Pair, NodeInputs]]:
        for part in pairs[index].by_pass(view):
            runs = replays_for_edges(view, batching, [part.twins(view)], _needle(task, part) or ())
            require_a_sum(graph, runs)
            yield part, NodeInputs(graph, runs, node)

    def look(index: int, batching: Batching) -> dict[str, Any]:
        found = [
            (
                one.logits(_needle(task, x), len(x.steps)),
                one.estimates(),
                torch.tensor(one.totals()),
            )
            for x, one in receivers(index, batching)
        ]
        logits, estimates, totals = (torch.stack(x).mean(0) for x in zip(*found, strict=True))
        return {"writes": top_tokens(tokenizer, logits), "estimates": estimates, "totals": totals}

    looked = runner.map(f"inspection_{node}", prompts, look, lambda i: pairs[i].content)
    estimates = torch.stack([x["estimates"] for x in looked.values()]).mean(0)
    totals = torch.stack([x["totals"] for x in looked.values()]).mean(0)
    senders = pd.DataFrame(estimates.double().numpy(), columns=paths)
    nodes = graph.sender_nodes[: len(senders)]
    senders.insert(0, "sender", [str(node) for node in nodes])
    edges = []
    for path in paths:
        strongest = senders[path].abs().nlargest(verify)
        edges += [(int(number), path) for number in strongest.index[strongest > 0]]

    def swap(index: int, batching: Batching) -> Tensor:
        passes = [one.swapped(edges) for _, one in receivers(index, batching)] if edges else [[]]
        return torch.tensor(passes).mean(0)

    swapped = runner.map(f"edges_{node}", prompts, swap, lambda i: [pairs[i].content, edges])
    effects = torch.stack(list(swapped.values()))
    names = task.groups
    groups = numbered_groups([names[index] for index in swapped])
    verified = []
    for (number, path), per_pair in zip(edges, effects.T, strict=True):
        low, high = bootstrap_interval(per_pair, None, runner.seed, groups).tolist()
        sender, estimate = senders.loc[number, ["sender", path]]
        verified.append((sender, path, estimate, float(per_pair.mean()), low, high))
    written = [
        (token, logit, prompts[index].label, prompts[index].answer.text.strip())
        for index, result in looked.items()
        for token, logit in result["writes"]
    ]
    by_name = senders.set_index("sender")
    of_heads = [(x.layer, x.index, *by_name.loc[str(x)]) for x in nodes if x.kind == "head"]
    return {
        "writes": _strongest_first(written, "token logit trial answer", "logit"),
        "senders": senders,
        "totals": _totals(by_name, nodes, totals.tolist()),
        "heads": pd.DataFrame(of_heads, columns=["layer", "head", *paths]),
        "verified": _strongest_first(verified, "sender path estimate effect low high", "effect"),
    }


def _needle(task: Task, pair: Pair) -> Any:
    """The needle's positions, if the task was made from trials."""
    return pair.named["needle"] if task.items[0].trial else None


def _totals(senders: pd.DataFrame, nodes: list[Node], totals: list[float]) -> pd.DataFrame:
    """The senders' effects summed by kind, beside the exact totals. A hybrid also has mixers."""
    kinds = {"embed": "embed", "MLPs": "MLP", "heads": "head", "mixers": "mixer"}
    parts = {name: senders[[x.kind == kind for x in nodes]] for name, kind in kinds.items()}
    table = pd.DataFrame({kind: x.sum() for kind, x in parts.items() if len(x) or kind != "mixers"})
    table["left_over"] = totals - table.sum(axis=1)
    return table.assign(total=totals).reset_index(names="path")


def top_tokens(tokenizer: Tokenizer, logits: Float[Tensor, " d_vocab"]) -> list[tuple[str, float]]:
    values, tokens = (logits - logits.mean()).topk(_TOKENS_A_TRIAL)
    texts = [tokenizer.decode_reply([token]) for token in tokens.tolist()]
    return list(zip(texts, values.tolist(), strict=True))


def _strongest_first(rows: list[Any], columns: str, by: str) -> pd.DataFrame:
    frame = pd.DataFrame(rows, columns=columns.split())
    return frame.sort_values(by, key=abs, ascending=False, kind="stable", ignore_index=True)


class NodeInputs:
    """The inputs of one head or MLP, on one pair. Its paths are q, k and v, or else "input"."""

    def __init__(self, graph: Graph, runs: TwinReplays, node: Node) -> None:
        self.view = runs.clean.view
        self._node = node
        self._graph = graph
        self._replay = runs.clean
        self._groups = {x.input or "input": x for x in graph.receivers_of(node)}
        self._clean, self._corrupted = (recorded(graph, run) for run in runs)
        self._first: Receivers = next(iter(self._groups.values()))
        self._stream = self._clean.seen[self._first.stream]
        self._z_hook = attention_hook(node.layer, "z")
        self._start = start_at(self.view, node.layer, self._clean)

    # What it writes

    def logits(self, keys: list[int] | None, steps: int) -> Float[Tensor, " d_vocab"]:
        """What its write adds to the last `steps` logits, with norms scaled as in the clean run.
        Of a head, only the output from those keys counts, if any are given.
        """
        view, seen = self.view, self._clean.seen
        number = self._graph.sender_nodes.index(self._node)
        [senders] = [group for group in self._graph.senders if number in group.numbers]
        which = torch.tensor([self._node.index])
        [write] = writes(view, senders, seen, which)
        if keys is not None and senders.are_heads:
            positions = torch.arange(len(self._stream)) + self._replay.prefix.width
            outside = torch.isin(positions, torch.tensor(keys), invert=True)[None, :, None, None]
            mute = attention_hook(senders.layer, "v"), lambda v, hook: v * outside.to(v)
            [z] = activation_under(self._replay, self._z_hook, [mute], [], start=self._start)
            write = write - head_writes(view, senders.layer, z, seen[self._z_hook], which)[0]
        final = seen[self._graph.receivers[-1].stream]
        normed = through_norm(view, view.wiring.final_norm, write[-steps:], final[-steps:])
        return view.times_W_U(normed.mean(0)) * view.wiring.logit_scale

    # What feeds it

    def _changes(self) -> Float[Tensor, "sender pos d_model"]:
        earlier = [x for x in self._graph.senders if x.numbers.start < self._first.n_senders]
        return changes_of(self.view, earlier, self._clean.seen, self._corrupted.seen)

    @property
    def _whole_change(self) -> Stream:
        return self._stream - self._corrupted.seen[self._first.stream]

    def totals(self) -> list[float]:
        """For each path, what the metric loses if all of that input is the corrupted one."""
        return [self._loss(path, self._whole_change) for path in self._groups]

    def swapped(self, edges: list[tuple[int, str]]) -> list[float]:
        """What the metric loses if single edges are corrupted, each a sender and a path."""
        changes = self._changes()
        return [self._loss(path, changes[sender]) for sender, path in edges]

    def _loss(self, path: str, change: Stream) -> float:
        return float(self._clean.metric[0] - self._metric(path, self._stream - change))

    def estimates(self) -> Float[Tensor, "sender path"]:
        """Each total, shared out among the senders by its gradient along the way."""
        gradients = torch.zeros(len(self._groups), *self._stream.shape, device=self.view.device)
        for number, path in enumerate(self._groups):
            for point in range(_POINTS):
                with torch.inference_mode(False), torch.enable_grad():
                    x = self._stream - self._whole_change * (point + 0.5) / _POINTS
                    metric = self._metric(path, x.requires_grad_(), gradients=True)
                    [gradient] = torch.autograd.grad(metric, x, materialize_grads=True)
                gradients[number] += gradient / _POINTS
        self.view.require_finite(gradients, "gradients")
        return einsum(self._changes(), gradients, "sender pos d, path pos d -> sender path").cpu()

    def _metric(self, path: str, stream: Stream, gradients: bool = False) -> Float[Tensor, ""]:
        """The metric if one of the node's inputs reads another stream."""
        view = self.view
        group = self._groups[path]
        which = torch.tensor([self._graph.inputs_of[self._node][group.input] - group.numbers.start])

        def give(x: Tensor, hook: object) -> Tensor:
            normed = [through_norm(view, group.norm, y) for y in (stream, self._stream)]
            value = by_receiver(group, x[0]).clone()
            value[which] += taken_in(view, group, (normed[0] - normed[1])[None], which).to(value)
            return value.transpose(0, 1).reshape(x.shape)

        def this_head_alone(z: Tensor, hook: object) -> Tensor:
            """Others would change too, if they share its keys and values or a norm on queries."""
            others = torch.arange(view.n_heads) != self._node.index
            return overwritten(z, self._clean.seen[self._z_hook][None], heads=others[None])

        hooks: list[Hook] = [(self._z_hook, this_head_alone)] if group.input else []
        giving = [(name, give) for name in group.hooks]
        return metric_under(self._replay, hooks, giving, gradients=gradients, start=self._start)[0]
