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
from locos_tl.model.capture import Recording
from locos_tl.model.decode import Reply
from locos_tl.model.intervene import Replacement
from locos_tl.model.prefill import prefill
from locos_tl.model.stream import Batching, Stream
from locos_tl.model.text import Codec, Encoded, Span
from locos_tl.retrieval.uses.asking import without

METHODS = ("boost", "cad", "decore")

_LONGEST_COPY = 8  # tokens in a row from the context, after which the boost lets go
_ROOM = 256  # tokens that are decoded before the cache is copied to a larger one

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
        rows, batch = self._read_prompts(batching)
        while rows:
            if self.net.backend.writes_in_place and not batch.room:
                batch = Stream.stack([batch.row(at) for at in range(len(rows))], room=_ROOM)
            self._step(rows, batch)
            finished = [at for at, row in enumerate(rows) if self.replies[row.condition].done]
            rows = [rows[at] for at in batch.drop_rows(finished)]

    def _read_prompts(self, batching: Batching) -> tuple[list[_Row], Stream]:
        """No method changes how the prompt is read, so it is read once."""
        net = self.net
        whole = self.prompt.tokens
        prompts = [whole]
        if any(one.is_contrast and one.method == "cad" for one in self.conditions):
            prompts.append(self.codec.encode(without(self.prompt.text, self.context)).tokens)
            if not prompts[1]:
                raise InputError("CAD needs a prompt that is more than its context.")
        room = min(_ROOM, self.replies[0].limits.max_new_tokens + 1)
        read = prefill(net, batching, [tokens[:-1] for tokens in prompts], room=room)
        rows = []
        streams = []
        ablated: list[Sequence[Head]] = []
        for number, one in enumerate(self.conditions):
            rows.append(_Row(number, False, whole[-1]))
            streams.append(read[0])
            ablated.append(())
            if one.is_contrast:
                rival = 1 if one.method == "cad" else 0
                rows.append(_Row(number, True, prompts[rival][-1]))
                streams.append(read[rival])
                ablated.append(one.heads if one.method == "decore" else ())
        batch = Stream.stack(streams, room=room)
        batch.intervention = Replacement("query", torch.zeros(*net.shape, net.d_head))
        batch.ablated = list(ablated)
        return rows, batch

    def _step(self, rows: list[_Row], batch: Stream) -> None:
        fed = [self.replies[row.condition].tokens[-1:] or [row.last_token] for row in rows]
        boosted = [at for at, row in enumerate(rows) if self.conditions[row.condition].is_boost]
        if boosted:
            logits, boosts = self._with_boosts(rows, batch, fed, boosted)
        else:
            logits = batch.feed(fed, [0])[:, 0]
            boosts = {}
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

    def _with_boosts(
        self, rows: list[_Row], batch: Stream, fed: list[list[int]], boosted: list[int]
    ) -> tuple[Float[Tensor, "row d_vocab"], dict[int, Logits]]:
        """Every row's logits, and what the heads of some rows add to them from the context."""
        net = self.net
        masks = {at: self._masks[rows[at].condition] for at in boosted}
        layers = torch.stack(list(masks.values())).any(0).any(-1).nonzero().flatten().tolist()
        recording = Recording(batch, fed, [0], [0], layers=layers, unembed=False)
        writes = []
        for at, mask in masks.items():
            n_keys = int(batch.real[at].sum())
            in_context = torch.isin(torch.arange(n_keys), self._keys)
            writes.append(recording.rows(at, [0], n_keys).write_from(in_context, mask))
        normed = recording.logits[:, 0]
        both = net.times_W_U(torch.cat([normed, torch.cat(writes).to(normed)]))  # one product
        logits = net.given_out(both[: len(rows)] + net.model.unembed.b_U.detach().float())
        boosts = both[len(rows) :] * net.wiring.logit_scale
        return logits, dict(zip(masks, boosts, strict=True))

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
