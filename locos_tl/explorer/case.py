"""`Case`: the pair of prompts that is open in the explorer, and the numbers that it shows of it.

A case and its numbers are plain data, which do not keep the model alive.
"""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from jaxtyping import Float
from torch import Tensor

from locos_tl.causal.node_inputs import PATH_NAMES, top_tokens
from locos_tl.circuits.positions import Positions
from locos_tl.circuits.survey import Scored, scored
from locos_tl.data.pair import Pair
from locos_tl.data.prompts import tokenise
from locos_tl.data.task import Task, as_task, texts_of
from locos_tl.data.trial import Trial
from locos_tl.defaults import STEPS
from locos_tl.heads import Head, Node, head_mask
from locos_tl.model.checking.check_graph import checked_graph
from locos_tl.model.intervening.graph import Graph, Senders, through_norm, writes
from locos_tl.model.intervening.stand_ins import position_means
from locos_tl.model.observing.recording import recording_of
from locos_tl.model.running.decode import new_batch
from locos_tl.model.text.prompt import joint
from locos_tl.model.view.hook_points import block_hook
from locos_tl.runs.runner import Runner
from locos_tl.scoring.examples import phi_and_attention

_SHORT = 256  # tokens, past which the edges are scored at one point alone
_LINKS_SHOWN = 5


@dataclass(frozen=True, eq=False)
class Case:
    """One pair of a task, or one trial with its corruption.

    Attributes:
        task: Of that one pair.
        trial: For a task's pair, its needle is where the two prompts differ.
        texts: Of each token of the clean prompt, and of the corrupted one.
    """

    task: Task
    pair: Pair
    trial: Trial
    is_a_trial: bool
    positions: Positions
    texts: tuple[list[str], list[str]]

    @classmethod
    def of(cls, runner: Runner, given: Task | Trial) -> "Case":
        tokenizer = runner.tokenizer
        task = as_task(tokenizer, given if isinstance(given, Task) else [given], 0)
        [pair] = task.pairs(tokenizer)
        trial = task.items[0].trial or _as_trial(runner, task, pair)
        clean, corrupted = (
            [tokenizer.decode_reply([x]) for x in own] for own in (pair.clean, pair.corrupted)
        )
        positions = Positions(tokenizer, [pair])
        return cls(task, pair, trial, isinstance(given, Trial), positions, (clean, corrupted))

    @property
    def steps(self) -> int:
        """How many points the integrated gradient of its edges has."""
        return STEPS if len(self.pair.clean) <= _SHORT else 1


def _as_trial(runner: Runner, task: Task, pair: Pair) -> Trial:
    """A pair as a trial. If it has no answer, the model's own next token stands in."""
    prompt, changed = pair.prompt, pair.changed
    start, end = int(prompt.offsets[changed[0], 0]), int(prompt.offsets[changed[-1], 1])
    if len(changed) == len(prompt.tokens):  # a needle must leave some haystack
        start = int(prompt.offsets[-1, 0])
    answer = next(iter(texts_of(task.answer[0])), "")
    if not answer:
        likeliest = _logits(runner, pair, prompt.tokens, 1)[0].topk(20).indices.tolist()
        answer = next(filter(str.strip, (runner.tokenizer.decode_reply([x]) for x in likeliest)))
    if "".join(joint(runner.tokenizer, prompt.text, answer.strip())) + answer.strip() == answer:
        return Trial(prompt.text, (start, end), answer.strip())
    return Trial(prompt.text, (start, end), answer, meta={"as_written": True})


def _logits(
    runner: Runner, pair: Pair, tokens: list[int], count: int
) -> Float[Tensor, "step vocab"]:
    """The logits after the last `count` tokens."""
    with runner.view.pinned(len(tokens)):
        batch = new_batch(runner.view, runner.batching, [pair.marks])
        return batch.feed([tokens], range(len(tokens) - count, len(tokens)))[0]


def answer_probability(runner: Runner, case: Case) -> float:
    """The probability of the whole expected answer, or of any in a list of answers."""
    pair = case.pair
    if pair.sides:
        return float(_logits(runner, pair, pair.clean, 1)[0].softmax(-1)[pair.sides.answers].sum())
    [prompt] = tokenise(runner.tokenizer, [case.trial])
    answer = prompt.answer.tokens
    logits = _logits(runner, pair, [*prompt.tokens, *prompt.forced[:-1]], len(answer))
    return float(logits.log_softmax(-1)[range(len(answer)), answer].sum().exp())


class Link(NamedTuple):
    """An edge, as one of its ends sees it. `opens` is the node that a click on it shows."""

    opens: str
    label: str
    score: float


class Edges(NamedTuple):
    """The score of every edge, on one case."""

    graph: Graph
    found: Scored

    @classmethod
    def of(cls, runner: Runner, case: Case) -> "Edges":
        graph = checked_graph(runner.view)
        return cls(graph, scored(runner, graph, [case.pair], case.positions, case.steps))

    def acts_at(self, node: Node) -> int | None:
        """The token from which a node's edges have their largest score."""
        if node not in self.graph.sender_nodes:
            return None
        return int(self.found.peaks[0, self.graph.sender_nodes.index(node)])

    def into(self, node: Node) -> list[Link]:
        """The strongest edges into a head's values, or into the one input of another node."""
        inputs = self.graph.inputs_of[node]
        if not inputs:
            return []
        scores = self.found.edges[inputs["v" if "v" in inputs else ""]].tolist()
        names = map(str, self.graph.sender_nodes)
        links = [Link(name, name, score) for name, score in zip(names, scores, strict=True)]
        return strongest(links, float(self.found.gaps))

    def out_of(self, node: Node) -> list[Link]:
        """The strongest edges out of a node. A KV group opens as its strongest head."""
        graph = self.graph
        if node not in graph.sender_nodes:
            return []
        sizes = self.found.by_position.abs().sum(1)
        weakest_first = [graph.sender_nodes[number] for number in sizes.argsort().tolist()]
        owners = {x: own for own in weakest_first for x in graph.inputs_of[own].values()}
        scores = self.found.edges[:, graph.sender_nodes.index(node)].tolist()
        links = [
            Link(str(owners.get(number, receiver)), with_input(receiver, path), scores[number])
            for number, (receiver, path) in enumerate(graph.receiver_nodes)
        ]
        return strongest(links, float(self.found.gaps))


def with_input(node: Node | str, path: str) -> str:
    return f"{node} ({PATH_NAMES[path]})" if path else str(node)


def strongest(links: list[Link], whole: float) -> list[Link]:
    """The strongest few links, but for those that are as nothing beside the whole."""
    telling = [link for link in links if abs(link.score) > abs(whole) / 1000]
    return sorted(telling, key=lambda link: -abs(link.score))[:_LINKS_SHOWN]


def head_at(runner: Runner, case: Case, head: Head, token: int) -> dict[str, Any]:
    """A head's `attention` and `phi` from one token, in both prompts; and what it `writes`."""
    view, pair = runner.view, case.pair
    [prompt] = tokenise(runner.tokenizer, [case.trial])
    target = pair.targets[0] if pair.targets else prompt.forced[prompt.forced_steps[0]]
    found: dict[str, Any] = {
        "attention": [],
        "phi": [],
        "toward": runner.tokenizer.decode_reply([target]),
    }
    for tokens in (pair.clean, pair.corrupted):
        with view.pinned(len(tokens)):
            batch = new_batch(view, runner.batching, [pair.marks])
            recording = recording_of(batch, [tokens], [token], layers=[head.layer], unembed=False)
            rows = recording.rows(0, [token], len(tokens))
        [written], [attention] = phi_and_attention(rows, head, [target])
        found["attention"].append(attention.tolist())
        found["phi"].append(written.tolist())
        if tokens is pair.clean:
            found["from_needle"] = case.is_a_trial and token > pair.named["needle"][-1]
            keys = torch.arange(len(tokens), device=view.device)
            own = (
                torch.isin(keys, keys.new_tensor(prompt.needle))
                if found["from_needle"]
                else keys >= 0
            )
            [write] = rows.write_from(own, head_mask(head, view.shape))
            found["writes"] = _raised(runner, write)
    return found


def mlp_at(runner: Runner, case: Case, layer: int, token: int) -> dict[str, Any]:
    """What an MLP `writes` at one token of the clean prompt."""
    view, pair = runner.view, case.pair
    last = block_hook(view.n_layers - 1, "resid_post")
    prompt = replace(pair.prompt, named=pair.marks.named)
    names, then = [*view.mlp_hooks(layer), last], pair.clean[len(prompt.tokens) :]
    seen = position_means(view, runner.batching, [prompt], names, then)
    at_the_token = {name: x[token, None] for name, x in seen.items()}
    [write] = writes(view, Senders(layer, view.mlp_hooks(layer), range(1)), at_the_token)
    [normed] = through_norm(view, view.wiring.final_norm, write, at_the_token[last])
    return {"writes": _raised(runner, normed)}


def _raised(runner: Runner, normed: Float[Tensor, " d_model"]) -> list[tuple[str, float]]:
    """The tokens that a part of the final norm's output raises most, in logits above the mean."""
    view = runner.view
    return top_tokens(runner.tokenizer, view.times_W_U(normed) * view.wiring.logit_scale)
