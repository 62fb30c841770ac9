"""`inspect_head`: what one head writes, and what feeds it."""

from collections.abc import Iterator
from typing import Any

import pandas as pd
import torch
from jaxtyping import Float
from plotly.graph_objects import Figure
from torch import Tensor

from locos_tl.data.prompts import Pair, forcing_note
from locos_tl.data.task import Task, TaskLike, as_task
from locos_tl.errors import whole_number
from locos_tl.heads import Head, HeadLike, Node, as_head
from locos_tl.io.display import Result, Summary, with_origin
from locos_tl.maths.statistics import bootstrap_interval, numbered_groups
from locos_tl.model import Model
from locos_tl.model.checking.check_graph import checked_graph
from locos_tl.model.intervening.edges import PATHS, HeadInputs, replays_for_edges, require_a_sum
from locos_tl.model.running.batch import Batching
from locos_tl.model.text.tokenizer import Tokenizer
from locos_tl.model.view.undo import borrows_model
from locos_tl.plots.graph import circuit
from locos_tl.runs.runner import Runner

_TOKENS_A_TRIAL = 5
_PATH_NAMES = {"q": "query", "k": "keys", "v": "values"}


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
