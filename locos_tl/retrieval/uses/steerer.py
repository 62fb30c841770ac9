"""Greedy decoding that is steered toward a context. One prompt's conditions decode together.

- "attend" adds a constant to some heads' attention scores at the context. It takes one pass.
- "cad" contrasts the prediction with that of a prompt without the context.
- "adacad" does so as strongly as the two predictions differ.
- "attend+adacad" does both.
- "decore" contrasts it with that of the model without some heads' queries.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import NamedTuple

import torch
from jaxtyping import Float
from torch import Tensor

from locos_tl.errors import InputError, ModelError
from locos_tl.heads import Head
from locos_tl.io.spans import Span, without
from locos_tl.maths.statistics import jensen_shannon
from locos_tl.model.intervening.head_edits import Nudge, Nudges
from locos_tl.model.running.batch import Batching, stacked
from locos_tl.model.running.decode import Decodable, decode
from locos_tl.model.running.prefill import prefill
from locos_tl.model.text.reply import Reply
from locos_tl.model.text.tokenizer import Encoded, Tokenizer

DEFAULT_STRENGTH = {"attend": 1.0, "adacad": 1.0, "attend+adacad": 1.0, "cad": 0.5, "decore": 0.5}
NEED_NO_HEADS = ("cad", "adacad")
WITH_HEADS = "attend"  # the default method
WITHOUT_HEADS = "adacad"

_USUAL_REPLY = 256  # tokens that get room in the cache before decoding starts

Logits = Float[Tensor, " d_vocab"]


@dataclass(frozen=True)
class Steering:
    """A method with its settings. At a strength of 0, every method is plain greedy decoding."""

    method: str = "attend"
    strength: float = 0.0
    heads: tuple[Head, ...] = ()

    @property
    def nudge(self) -> Nudge:
        """What is done to the row that writes the reply."""
        attends = self.method.startswith("attend") and self.strength != 0
        return Nudge(self.heads, self.strength) if attends else Nudge()

    @property
    def is_contrast(self) -> bool:
        return self.method != "attend" and self.strength != 0

    def contrast(self, own: Logits, rival: Logits) -> Logits:
        """(1 + a) log p − a log p′."""
        own = own.log_softmax(-1)
        rival = rival.log_softmax(-1)
        a: Tensor | float = self.strength
        if self.method == "decore":
            a = self.strength * torch.special.entr(own.exp()).sum()
        elif self.method == "adacad":
            a = self.strength * jensen_shannon(own.exp(), rival.exp())
        elif self.method == "attend+adacad":  # whose strength is that of attending
            a = jensen_shannon(own.exp(), rival.exp())
        return (1 + a) * own - a * rival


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
        self._keys = [at for at in prompt.overlapping(*context) if at > 0]  # not the sink
        if any(one.nudge.attending for one in steerings):
            self._require_attending()

    def _require_attending(self) -> None:
        view = self.view
        if not view.wiring.takes_score_edits:
            raise ModelError(
                f"{view.architecture} ({view.name}) ignores edits of hook_attn_scores, so its "
                "heads cannot attend more: use method='adacad'."
            )
        if not self._keys:
            raise InputError(
                "The context is only the prompt's first token, on which heads rest their "
                "attention: put some text before it."
            )

    def fill(self, replies: Sequence[Reply], batching: Batching) -> None:
        """Decode a reply for each steering. A single reply may have begun already."""
        prompts = [self.prompt.tokens] * len(replies)
        nudges = [steering.nudge for steering in self.steerings]
        rivals = []
        for index in self._contrasted:
            steering = self.steerings[index]
            if steering.method == "decore":
                prompts.append(self.prompt.tokens)
                nudges.append(Nudge(silenced=steering.heads))
            else:
                prompts.append(self._without_context)
                nudges.append(Nudge())
            rivals.append(_Rival(replies[index], prompts[-1]))
        room = min(replies[0].limits.max_new_tokens + 1, _USUAL_REPLY)
        batch = self._read(batching, prompts, nudges, room)
        for read in range(len(replies[0].tokens)):
            batch.step([[prompt[-1], *replies[0].tokens][read] for prompt in prompts])
        decode(batch, [*replies, *rivals], partial(self._choose, len(replies)))

    @cached_property
    def _without_context(self) -> list[int]:
        tokens = self.tokenizer.encode(without(self.prompt.text, self.context)).tokens
        if not tokens:
            raise InputError("A contrast needs a prompt that is more than its context.")
        return tokens

    def _read(
        self, batching: Batching, prompts: list[list[int]], nudges: list[Nudge], room: int
    ) -> Decodable:
        """A row for each prompt, up to its last token. From there on, it is nudged."""
        view = self.view
        intervention = Nudges(view, self._keys)
        if view.small_cache is not None:
            from locos_tl.model.small_cache.batch import SteeredRows  # imports `transformers`

            return SteeredRows(view, prompts, intervention, nudges)
        distinct = list(dict.fromkeys(map(tuple, prompts)))
        read = prefill(view, batching, [prompt[:-1] for prompt in distinct], room=room)
        batch = stacked([read[distinct.index(tuple(x))] for x in prompts], room=room)
        return batch.under(intervention, nudges)

    def _choose(
        self, n_replies: int, batch: Decodable, going: list[int], tokens: list[int]
    ) -> list[int]:
        logits = batch.step(tokens)
        row_of = {index: row for row, index in enumerate(going)}
        for number, index in enumerate(self._contrasted):
            if index in row_of:
                own = row_of[index]
                rival = row_of[n_replies + number]
                logits[own] = self.steerings[index].contrast(logits[own], logits[rival])
        return logits.argmax(-1).tolist()
