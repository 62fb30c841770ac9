"""`inspect_head`: what one head writes, and what feeds it."""

from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import pandas as pd
import torch
from einops import einsum
from jaxtyping import Float
from plotly.graph_objects import Figure
from torch import Tensor

from locos_tl.data.pair import Pair
from locos_tl.data.prompts import forcing_note
from locos_tl.data.task import Task, TaskLike, as_task
from locos_tl.errors import whole_number
from locos_tl.heads import Head, HeadLike, Node, as_head
from locos_tl.io.display import Result, Summary, with_origin
from locos_tl.maths.statistics import bootstrap_interval, numbered_groups
from locos_tl.model import Hook, Model
from locos_tl.model.checking.check_graph import checked_graph
from locos_tl.model.intervening.edges import (
    changes_of,
    metric_under,
    recorded,
    replays_for_edges,
    require_a_sum,
)
from locos_tl.model.intervening.graph import (
    Graph,
    by_receiver,
    head_writes,
    taken_in,
    through_norm,
)
from locos_tl.model.intervening.head_edits import overwritten
from locos_tl.model.intervening.replay import TwinReplays
from locos_tl.model.running.batch import Batching
from locos_tl.model.text.tokenizer import Tokenizer
from locos_tl.model.view.hook_points import attention_hook
from locos_tl.model.view.undo import borrows_model
from locos_tl.plots.graph import circuit
from locos_tl.runs.runner import Runner

_TOKENS_A_TRIAL = 5
_PATH_NAMES = {"q": "query", "k": "keys", "v": "values"}
PATHS = ("q", "k", "v")
_POINTS = 5  # of the integrated gradient

Stream = Float[Tensor, "pos d_model"]
Z = Float[Tensor, "pos head d_head"]


class Inspection(Result):
    """One head, taken apart. An effect is what the metric loses, through all later layers, when an
    edge into the head carries its sender's corrupted write. By default that is in logits."""

    def __init__(self, head: Head, frames: dict[str, pd.DataFrame], meta: dict[str, Any]) -> None:
        self.head = head
        self._frames = frames
        self.meta = meta

    def writes(self) -> pd.DataFrame:
        """A table of `token, logit, trial, answer`, strongest first: for each pair, the five tokens
        that the head's clean output raises most above the mean token; on trials, its output from
        the needle.
        """
        return self._frames["writes"].copy()

    def senders(self) -> pd.DataFrame:
        """A table of `sender, q, k, v`, a row for the embedding and each earlier head and MLP: the
        effect of its edge into the head's query, keys and values. An integrated gradient estimates
        it.
        """
        return self._frames["senders"].copy()

    def totals(self) -> pd.DataFrame:
        """A table with a row for each `path`: the sums over `embed`, `MLPs` and `heads`; the exact
        `total` of swapping that whole input; and what is `left_over`, which the estimates miss.
        """
        return self._frames["totals"].copy()

    def verified(self) -> pd.DataFrame:
        """A table of `sender, path, estimate, effect, low, high`: the strongest edges, each really
        swapped.
        """
        return self._frames["verified"].copy()

    def to_frame(self) -> pd.DataFrame:
        """A table of `layer, head, q, k, v`: the rows of `senders` that are attention heads."""
        return self._frames["heads"].copy()

    @with_origin
    def plot(self) -> Figure:
        """A picture of the head between its verified inputs and the tokens that it writes."""
        edges = self.verified().replace({"path": _PATH_NAMES})
        tokens = list(dict.fromkeys(self.writes()["token"]))[:4]
        return circuit(edges, str(self.head), tokens)

    def _summary(self) -> Summary:
        writes = self.writes()
        tokens = ", ".join(map(repr, list(dict.fromkeys(writes["token"]))[:6]))
        notes = [
            "effect: what the metric loses, through all later layers, when one path (q, k or v) "
            "gets the sender's corrupted write. estimate: the same from gradients."
        ]
        for row in self.totals().set_index("path").rename(_PATH_NAMES).itertuples():
            parts = [f"{x.replace('_', ' ')} {getattr(row, x):.2f}" for x in row._fields[1:-1]]
            notes.append(f"All of its {row.Index}: {row.total:.2f}, of which {', '.join(parts)}.")
        notes.append(f"Directly, it writes most toward {tokens}.")
        return Summary(f"What feeds {self.head}", self.verified(), notes + self.meta["notes"])


@borrows_model
def inspect_head(
    model: Model,
    head: HeadLike,
    trials: TaskLike,
    *,
    verify: int = 2,
    seed: int = 0,
    batch_size: int | None = None,
    chunk_size: int | None = None,
    progress: bool = True,
) -> Inspection:
    """Take a head apart on a task, or on trials, whose needle is then corrupted.

    Only direct edges into it count: a sender that acts through an MLP shows as that MLP.

    Args:
        verify: How many of the strongest senders of each path are checked by really swapping them.
    """
    verify = whole_number("verify", verify)
    runner = Runner(model, seed, batch_size, chunk_size, progress, in_float32=True)
    view, tokenizer = runner.view, runner.tokenizer
    receiver = as_head(head, view.shape, view.headless_layers)
    task = as_task(tokenizer, trials, runner.seed)
    pairs = task.pairs(tokenizer)
    prompts = [pair.prompt for pair in pairs]
    graph = checked_graph(view)

    def receivers(index: int, batching: Batching) -> Iterator[tuple[Pair, HeadInputs]]:
        for part in pairs[index].by_pass(view):
            runs = replays_for_edges(view, batching, [part.twins(view)], _needle(task, part) or ())
            require_a_sum(graph, runs)
            yield part, HeadInputs(graph, runs, receiver)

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

    looked = runner.map(f"inspection_{receiver}", prompts, look, lambda i: pairs[i].content)
    estimates = torch.stack([x["estimates"] for x in looked.values()]).mean(0)
    totals = torch.stack([x["totals"] for x in looked.values()]).mean(0)
    senders = pd.DataFrame(estimates.double().numpy(), columns=list(PATHS))
    nodes = graph.sender_nodes[: len(senders)]
    senders.insert(0, "sender", [str(node) for node in nodes])
    edges = []
    for path in PATHS:
        strongest = senders[path].abs().nlargest(verify)
        edges += [(int(number), path) for number in strongest.index[strongest > 0]]

    def swap(index: int, batching: Batching) -> Tensor:
        passes = [one.swapped(edges) for _, one in receivers(index, batching)] if edges else [[]]
        return torch.tensor(passes).mean(0)

    swapped = runner.map(f"edges_{receiver}", prompts, swap, lambda i: [pairs[i].content, edges])
    effects = torch.stack(list(swapped.values()))
    names = task.groups
    groups = numbered_groups([names[index] for index in swapped])
    verified = []
    for (number, path), per_pair in zip(edges, effects.T, strict=True):
        low, high = bootstrap_interval(per_pair, None, runner.seed, groups).tolist()
        sender, estimate = senders.loc[number, ["sender", path]]
        verified.append((sender, path, estimate, float(per_pair.mean()), low, high))
    writes = [
        (token, logit, prompts[index].label, prompts[index].answer.text.strip())
        for index, result in looked.items()
        for token, logit in result["writes"]
    ]
    by_name = senders.set_index("sender")
    of_heads = [(*x, *by_name.loc[str(x)]) for x in view.heads if x.layer < receiver.layer]
    frames = {
        "writes": _strongest_first(writes, "token logit trial answer", "logit"),
        "senders": senders,
        "totals": _totals(by_name, nodes, totals.tolist()),
        "heads": pd.DataFrame(of_heads, columns=["layer", "head", *PATHS]),
        "verified": _strongest_first(verified, "sender path estimate effect low high", "effect"),
    }
    runner.notes += forcing_note(prompts)
    return Inspection(receiver, frames, runner.meta(task))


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
        """The head's part of the final norm's output, with norms scaled as in the clean run."""
        columns = self._readout.columns
        which = torch.tensor([self.head.head])
        [write] = head_writes(self.view, self.head.layer, z[columns], self._z[columns], which)
        return through_norm(self.view, self.view.wiring.final_norm, write, self._final[columns])

    def logits(self, keys: list[int] | None, steps: int) -> Float[Tensor, " d_vocab"]:
        """What the head's output from those keys, or all, adds to the last `steps` logits."""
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
        """What the metric loses if single edges are corrupted, each a sender and a path."""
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
