"""Greedy decoding that is steered toward a context. One prompt's conditions decode together.

- "boost" adds to the logits what some heads write from the context. It takes one pass a token.
- "cad" contrasts the prediction with that of a prompt without the context.
- "decore" contrasts it with that of the model without those heads' queries.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import NamedTuple

import torch
from jaxtyping import Float
from torch import Tensor

from locos_tl.errors import InputError
from locos_tl.heads import Head, head_mask
from locos_tl.io.spans import Span, without
from locos_tl.model.intervening.head_edits import Replacement
from locos_tl.model.running.cached_batch import Batching, CachedBatch
from locos_tl.model.running.decode import Batch, decode
from locos_tl.model.running.prefill import prefill
from locos_tl.model.text.reply import Reply
from locos_tl.model.text.tokenizer import Encoded, Tokenizer
from locos_tl.model.view.model_view import ModelView
from locos_tl.retrieval.uses.context_writes import step_with_writes

METHODS = ("boost", "cad", "decore")

_USUAL_REPLY = 256  # tokens that get room in the cache before decoding starts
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


class _Rival(NamedTuple):
    """The row that a reply is contrasted with. It has its own prompt, and follows the reply."""

    reply: Reply
    prompt: list[int]

    @property
    def done(self) -> bool:
        return self.reply.done

    @property
    def last_token(self) -> int:
        return (self.reply.tokens or self.prompt)[-1]

    def add(self, token: int) -> None:
        """The reply has taken it."""


class Steerer:
    """Chooses the tokens of one prompt's replies, of which each has a `Steering` of its own.

    The batch has a row for each reply, and after those a row for each rival.
    """

    def __init__(
        self,
        tokenizer: Tokenizer,
        prompt: Encoded,
        context: Sequence[Span],
        steerings: Sequence[Steering],
    ) -> None:
        self.tokenizer = tokenizer
        self.view = tokenizer.view
        self.prompt = prompt
        self.context = context
        self.steerings = steerings
        self._contrasted = [index for index, one in enumerate(steerings) if one.is_contrast]
        self._masks = [head_mask(list(one.heads), self.view.shape) for one in steerings]
        positions = prompt.overlapping(*context)
        self._keys = torch.tensor([at for at in positions if at > 0], dtype=torch.long)  # no sink
        self._copies = set(_runs([prompt.tokens[at] for at in positions], _LONGEST_COPY + 1))

    def fill(self, replies: Sequence[Reply], batching: Batching) -> None:
        """Decode a reply for each steering."""
        prompts = [self.prompt.tokens] * len(replies)
        silenced: list[Sequence[Head]] = [()] * len(replies)
        rivals = []
        for index in self._contrasted:
            is_cad = self.steerings[index].method == "cad"
            prompts.append(self._without_context if is_cad else self.prompt.tokens)
            silenced.append(() if is_cad else self.steerings[index].heads)
            rivals.append(_Rival(replies[index], prompts[-1]))
        room = min(replies[0].limits.max_new_tokens + 1, _USUAL_REPLY)
        batch = _read(self.view, batching, prompts, silenced, room)
        decode(batch, [*replies, *rivals], partial(self._choose, replies))

    @cached_property
    def _without_context(self) -> list[int]:
        tokens = self.tokenizer.encode(without(self.prompt.text, self.context)).tokens
        if not tokens:
            raise InputError("CAD needs a prompt that is more than its context.")
        return tokens

    def _choose(
        self, replies: Sequence[Reply], batch: Batch, going: list[int], tokens: list[int]
    ) -> list[int]:
        row_of = {index: row for row, index in enumerate(going)}
        own = {index: row for index, row in row_of.items() if index < len(replies)}
        masks = {row: self._masks[i] for i, row in own.items() if self.steerings[i].is_boost}
        logits, boosts = step_with_writes(self.view, batch, tokens, masks, self._keys)
        chosen = logits.argmax(-1).tolist()
        for index, row in own.items():
            steering = self.steerings[index]
            if steering.is_boost:
                steered = logits[row] + steering.strength * boosts[row]
                chosen[row] = self.guarded(replies[index], logits[row], steered)
            elif steering.is_contrast:
                rival = row_of[len(replies) + self._contrasted.index(index)]
                chosen[row] = int(_contrast(steering, logits[row], logits[rival]).argmax())
        return chosen

    def guarded(self, reply: Reply, plain: Logits, steered: Logits) -> int:
        """The boost chooses what is said. It may not prolong a reply, repeat it, or paste."""
        own = int(plain.argmax())
        choice = int(steered.argmax())
        if choice == own:
            return own
        ends = own in self.tokenizer.stop_tokens or "\n" in self.tokenizer.decode([own])
        prolongs = ends and bool(reply.text.strip())
        with_it = [*reply.tokens, choice]
        repeats = tuple(with_it[-2:]) in _runs(reply.tokens, 2)
        pastes = tuple(with_it[-_LONGEST_COPY - 1 :]) in self._copies
        return own if prolongs or repeats or pastes else choice


def _read(
    view: ModelView,
    batching: Batching,
    prompts: list[list[int]],
    silenced: list[Sequence[Head]],
    room: int,
) -> Batch:
    """A row for each prompt, up to its last token. From there on, some queries are zeroed."""
    distinct = list(dict.fromkeys(map(tuple, prompts)))
    places = [distinct.index(tuple(prompt)) for prompt in prompts]
    bodies = [prompt[:-1] for prompt in distinct]
    silencing = Replacement("query", torch.zeros(*view.shape, view.d_head))
    if view.small_cache is None:
        read = prefill(view, batching, bodies, room=room)
        batch = CachedBatch.stack([read[place] for place in places], room=room)
        return replace(batch, intervention=silencing, ablated=list(silenced))

    from locos_tl.model.small_cache.batch import SmallBatch, SmallRow  # imports `transformers`

    originals = [SmallRow(view, view.small_cache) for _ in bodies]
    for original, body in zip(originals, bodies, strict=True):
        original.read(body, batching.chunk_size)
    rows = [
        originals[x].copied() if x in places[:i] else originals[x] for i, x in enumerate(places)
    ]
    for row, heads in zip(rows, silenced, strict=True):
        row.hooks = silencing.hooks([heads])
    return SmallBatch(rows)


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
