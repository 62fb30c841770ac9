"""Greedy decoding that is steered toward a context. One prompt's conditions decode together.

- "boost" adds to the logits what some heads write from the context. It takes one pass a token.
- "cad" contrasts the prediction with that of a prompt without the context.
- "decore" contrasts it with that of the model without those heads' queries.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from jaxtyping import Float
from torch import Tensor

from locos_tl.errors import InputError
from locos_tl.heads import Head, head_mask
from locos_tl.io.spans import Span, without
from locos_tl.model.decode import Reply
from locos_tl.model.stream import Batching
from locos_tl.model.text import Codec, Encoded
from locos_tl.retrieval.uses.lanes import Lanes, Start, open_lanes

METHODS = ("boost", "cad", "decore")

_LONGEST_COPY = 8  # tokens in a row from the context, after which the boost lets go

Logits = Float[Tensor, " d_vocab"]


@dataclass(frozen=True)
class Steering:
    """At a strength of 0, every method is plain greedy decoding."""

    method: str = "boost"
    strength: float = 0.0
    heads: tuple[Head, ...] = ()

    @property
    def is_boost(self) -> bool:
        return self.method == "boost" and self.strength != 0

    @property
    def is_contrast(self) -> bool:
        return self.method != "boost" and self.strength != 0


class _Row(NamedTuple):
    """A row of the batch: a condition's own, or the one that it is contrasted with."""

    condition: int
    is_rival: bool
    last_token: int  # of its prompt


class Decoder:
    """Fills `replies`, one for each condition."""

    def __init__(
        self,
        codec: Codec,
        prompt: Encoded,
        context: Sequence[Span],
        conditions: Sequence[Steering],
        replies: Sequence[Reply],
    ) -> None:
        self.codec = codec
        self.net = codec.net
        self.prompt = prompt
        self.context = context
        self.conditions = conditions
        self.replies = replies
        self._masks = [head_mask(list(one.heads), self.net.shape) for one in conditions]
        positions = prompt.overlapping(*context)
        self._keys = torch.tensor([at for at in positions if at > 0], dtype=torch.long)  # no sink
        self._copies = set(_runs([prompt.tokens[at] for at in positions], _LONGEST_COPY + 1))

    def run(self, batching: Batching) -> None:
        rows, lanes = self._read_prompts(batching)
        while rows:
            self._step(rows, lanes)
            finished = [at for at, row in enumerate(rows) if self.replies[row.condition].done]
            rows = [rows[at] for at in lanes.drop(finished)]

    def _read_prompts(self, batching: Batching) -> tuple[list[_Row], Lanes]:
        """No method changes how the prompt is read, so it is read once."""
        whole = self.prompt.tokens
        prompts = [whole]
        if any(one.is_contrast and one.method == "cad" for one in self.conditions):
            prompts.append(self.codec.encode(without(self.prompt.text, self.context)).tokens)
            if not prompts[1]:
                raise InputError("CAD needs a prompt that is more than its context.")
        rows = []
        starts = []
        for number, one in enumerate(self.conditions):
            rows.append(_Row(number, False, whole[-1]))
            starts.append(Start(0))
            if one.is_contrast:
                rival = Start(1) if one.method == "cad" else Start(0, one.heads)
                rows.append(_Row(number, True, prompts[rival.prompt][-1]))
                starts.append(rival)
        room = self.replies[0].limits.max_new_tokens + 1
        unfinished = [tokens[:-1] for tokens in prompts]
        return rows, open_lanes(self.net, batching, unfinished, starts, room)

    def _step(self, rows: list[_Row], lanes: Lanes) -> None:
        fed = [(self.replies[row.condition].tokens or [row.last_token])[-1] for row in rows]
        masks = {
            at: self._masks[row.condition]
            for at, row in enumerate(rows)
            if self.conditions[row.condition].is_boost
        }
        logits, boosts = lanes.step(fed, masks, self._keys)
        rivals = {row.condition: logits[at] for at, row in enumerate(rows) if row.is_rival}
        for at, row in enumerate(rows):
            if row.is_rival:
                continue
            one = self.conditions[row.condition]
            reply = self.replies[row.condition]
            if one.is_boost:
                reply.add(self.guarded(reply, logits[at], logits[at] + one.strength * boosts[at]))
            elif one.is_contrast:
                reply.add(int(_contrast(one, logits[at], rivals[row.condition]).argmax()))
            else:
                reply.add(int(logits[at].argmax()))

    def guarded(self, reply: Reply, plain: Logits, steered: Logits) -> int:
        """The boost chooses what is said. It may not prolong a reply, repeat it, or paste."""
        own = int(plain.argmax())
        choice = int(steered.argmax())
        if choice == own:
            return own
        ends = own in self.codec.stop_tokens or "\n" in self.codec.decode([own])
        prolongs = ends and bool(reply.text.strip())
        with_it = [*reply.tokens, choice]
        repeats = tuple(with_it[-2:]) in _runs(reply.tokens, 2)
        pastes = tuple(with_it[-_LONGEST_COPY - 1 :]) in self._copies
        return own if prolongs or repeats or pastes else choice


def _runs(tokens: Sequence[int], length: int) -> list[tuple[int, ...]]:
    return [tuple(tokens[at : at + length]) for at in range(len(tokens) - length + 1)]


def _contrast(steering: Steering, own: Logits, rival: Logits) -> Logits:
    """(1 + a) log p − a log p′. For DeCoRe, a is the strength times the entropy of p."""
    a = steering.strength
    if steering.method == "decore":
        a *= float(torch.special.entr(own.softmax(-1)).sum())
    return (1 + a) * own.log_softmax(-1) - a * rival.log_softmax(-1)


def repeated_share(tokens: Sequence[int]) -> float:
    """Of a reply's runs of four tokens, the share that it has said before."""
    runs = _runs(tokens, 4)
    return 1 - len(set(runs)) / len(runs) if runs else 0.0


def pasted_share(tokens: Sequence[int], context: Sequence[int]) -> float:
    """The share of a reply's tokens that lie in a run of more than eight from the context."""
    length = _LONGEST_COPY + 1
    copies = set(_runs(context, length))
    pasted = set()
    for start, run in enumerate(_runs(tokens, length)):
        if run in copies:
            pasted |= set(range(start, start + length))
    return len(pasted) / len(tokens) if tokens else 0.0
