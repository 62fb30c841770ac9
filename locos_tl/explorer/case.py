"""One trial, worked out for all heads at once, so that choosing a head needs no pass."""

import pandas as pd
import torch
from jaxtyping import Float
from torch import Tensor

from locos_tl.circuits.on_edges import scores_and_gaps
from locos_tl.data.pair import Pair
from locos_tl.data.prompts import tokenise
from locos_tl.data.trial import Trial
from locos_tl.defaults import STEPS
from locos_tl.errors import ModelError
from locos_tl.heads import Head, Node, head_mask
from locos_tl.model.checking.check_graph import checked_graph
from locos_tl.model.running.batch import Batching
from locos_tl.model.running.prefill import new_batch
from locos_tl.model.text.reply import Limits
from locos_tl.model.text.tokenizer import Tokenizer
from locos_tl.retrieval.causal.inspection import top_tokens
from locos_tl.retrieval.scoring.attribution import attributed
from locos_tl.retrieval.scoring.capture import Pass
from locos_tl.runs.runner import Runner

REPLY_TOKENS = 16
_SHORT = 256  # tokens, past which the edges are scored at one point alone
_FEEDS_SHOWN = 6


class Case:
    """`pair` is the trial with its corruption, against which the edges are scored."""

    def __init__(self, tokenizer: Tokenizer, trial: Trial, pair: Pair) -> None:
        self.trial = trial
        self.has_needle = pair.kind != "given"  # a task's pair has none
        self.steps = STEPS if len(pair.clean) <= _SHORT else 1
        self._tokenizer = tokenizer
        self.attribution, self._capture = attributed(tokenizer, trial, Limits(REPLY_TOKENS))
        self.no_edges = ""  # the cause, if there are none
        view = tokenizer.view
        try:
            self._graph = checked_graph(view)
            quiet = Runner(view.model, progress=False)
            self._scores, _ = scores_and_gaps(quiet, self._graph, [pair], self.steps)
        except ModelError as error:
            self.no_edges = str(error)

    def writes(self, head: Head) -> list[tuple[str, float]]:
        """The tokens that its output, from any needle, raises most: in logits above the mean."""
        view = self._tokenizer.view

        def write(one: Pass) -> Float[Tensor, "d_model step"]:
            keys = one.needle if self.has_needle else torch.ones_like(one.needle)
            return one.rows.write_from(keys, head_mask(head, view.shape)).T

        logits = view.times_W_U(self._capture.by_step(write).mean(-1)) * view.wiring.logit_scale
        return top_tokens(self._tokenizer, logits)

    def feeds(self, head: Head) -> pd.DataFrame:
        """`sender, input, score`: the strongest edges into its query and its KV group."""
        view = self._tokenizer.view
        group = Node("KV", head.layer, head.head * view.n_kv_heads // view.n_heads)
        rows = []
        for number, (node, path) in enumerate([] if self.no_edges else self._graph.receiver_nodes):
            if node in (Node("head", *head), group):
                for sender in self._graph.edges[number].nonzero()[:, 0].tolist():
                    score = float(self._scores[number, sender])
                    rows.append((str(self._graph.sender_nodes[sender]), path, score))
        rows.sort(key=lambda row: -abs(row[2]))
        return pd.DataFrame(rows[:_FEEDS_SHOWN], columns=["sender", "input", "score"])


def answer_probability(tokenizer: Tokenizer, trial: Trial) -> float:
    """Of the whole expected answer, from one pass."""
    [prompt] = tokenise(tokenizer, [trial])
    steps = range(prompt.answer_start, len(prompt.forced))
    columns = [len(prompt.tokens) - 1 + step for step in steps]
    with tokenizer.view.pinned(prompt.length):
        cached = new_batch(tokenizer.view, Batching())
        logits = cached.feed([[*prompt.tokens, *prompt.forced[:-1]]], columns)[0]
    logprobs = logits.log_softmax(-1)[torch.arange(len(steps)), prompt.answer.tokens]
    return float(logprobs.sum().exp())
