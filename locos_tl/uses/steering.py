"""Steering: `generate` decodes greedily toward a context, and `scale` turns heads up or down.

The conditions of one prompt decode together. The methods are:

- "attend" adds a constant to some heads' attention scores at the context. It takes one pass.
- "cad" contrasts the prediction with that of a prompt without the context.
- "adacad" does so as strongly as the two predictions differ.
- "attend+adacad" does both.
- "decore" contrasts it with that of the model without some heads' queries.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any, NamedTuple

import torch
from jaxtyping import Float
from torch import Tensor

from locos_tl.data.trial import is_span, is_text, locate
from locos_tl.defaults import MAX_NEW_TOKENS, THINKING_BUDGET
from locos_tl.errors import InputError, as_list, finite_number, one_of
from locos_tl.heads import Head, HeadLike, Marks, head_mask
from locos_tl.io.text import Span, without
from locos_tl.maths.statistics import jensen_shannon
from locos_tl.model import Hook, Model
from locos_tl.model.checking.self_check import checked_view
from locos_tl.model.intervening.head_edits import Nudge, Nudges
from locos_tl.model.intervening.places import PlainPasses
from locos_tl.model.intervening.token_edits import Edits, TokenEdit
from locos_tl.model.running.batch import Batching, stacked
from locos_tl.model.running.decode import Decodable, decode, prefill
from locos_tl.model.text.prompt import Prompt, encode_prompt
from locos_tl.model.text.reply import Limits, Reply, ReplyEnd
from locos_tl.model.text.tokenizer import Tokenizer
from locos_tl.model.view.devices import Sent
from locos_tl.model.view.hook_points import attention_hook
from locos_tl.model.view.undo import borrows_model

Context = str | Span | Sequence[str | Span]

DEFAULT_STRENGTH = {"attend": 1.0, "adacad": 1.0, "attend+adacad": 1.0, "cad": 0.5, "decore": 0.5}
NEED_NO_HEADS = ("cad", "adacad")
WITH_HEADS = "attend"  # the default method
WITHOUT_HEADS = "adacad"

_USUAL_REPLY = 256  # tokens that get room in the cache before decoding starts

Logits = Float[Tensor, " d_vocab"]


def checked_text(name: str, text: Any) -> str:
    if not isinstance(text, str) or not text.strip():
        raise InputError(f"The {name} must be text and not empty, but is {text!r:.60}.")
    if not is_text(text):
        raise InputError(f"The {name} holds a lone surrogate, which is no character: remove it.")
    return text


def is_one_part(context: Context) -> bool:
    """Whether it is one text or span, and not a list of them."""
    return (
        isinstance(context, str) or is_span(as_list(context)) or not isinstance(context, Iterable)
    )


def context_spans(prompt: str, context: Context, what: str = "context") -> list[Span]:
    """Where the parts of the context are. Each must be in the prompt exactly once."""
    parts = as_list(context)
    if is_span(parts):
        parts = [parts]
    if not parts:
        raise InputError("context is an empty list: give at least one part of the prompt.")
    return [locate(prompt, part, what) for part in parts]


def as_asked(
    tokenizer: Tokenizer, prompt: str, spans: Sequence[Span], chat: bool
) -> tuple[str, list[Span]]:
    """The text that the model reads, and where those parts of the prompt are in it."""
    if not chat:
        return prompt, list(spans)
    in_template = tokenizer.template.chat(prompt)
    return in_template.text, [in_template.moved(span) for span in spans]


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
        """The contrasted prediction, (1 + a) log p − a log p′."""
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
        """Follow the token that the reply has taken."""


class Steerer:
    """Chooses the tokens of one prompt's replies, of which each has a `Steering` of its own.

    The batch has a row for each reply, and after those a row for each rival.
    """

    def __init__(
        self,
        tokenizer: Tokenizer,
        prompt: Prompt,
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
        self.view.require_score_edits("use method='adacad'")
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
        """A table with a row for each prompt, up to its last token. From there on, it is nudged."""
        view = self.view
        intervention = Nudges(view, self._keys)
        marks = [self._marks_of(prompt) for prompt in prompts]
        if view.small_cache is not None:
            from locos_tl.model.small_cache.batch import SteeredRows

            return SteeredRows(view, prompts, marks, intervention, nudges)
        distinct = dict(zip(map(tuple, prompts), marks, strict=True))
        starts = [prompt[:-1] for prompt in distinct]
        read = dict(
            zip(
                distinct,
                prefill(view, batching, starts, [*distinct.values()], room=room),
                strict=True,
            )
        )
        batch = stacked([read[tuple(prompt)] for prompt in prompts], room=room)
        return batch.under(intervention, nudges)

    def _marks_of(self, tokens: list[int]) -> Marks:
        """The prompt's marks. In the prompt without its context, no needle is left."""
        if tokens == self.prompt.tokens:
            return self.prompt.marks
        return Marks(len(tokens), {name: [] for name in self.prompt.named})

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


@borrows_model
def generate(
    model: Model,
    prompt: str,
    *,
    context: Context | None = None,
    heads: HeadLike | Iterable[HeadLike] | None = None,
    strength: float | None = None,
    method: str | None = None,
    chat: bool = False,
    max_new_tokens: int = MAX_NEW_TOKENS,
    thinking_budget: int = THINKING_BUDGET,
    end_at: ReplyEnd = "stop token",
    chunk_size: int | None = None,
) -> str:
    """The model's greedy reply to a prompt, without any thinking block, and steered if you wish.

    With a `context` it is steered toward that context, and away from memory.

    Args:
        context: A part of the prompt, or a list of parts.
        heads: Retrieval heads, such as `scores.top(40)`.
        strength: 0 gives the plain reply. By default 0.5 for "cad" and "decore", and else 1.
        method: With "attend", the heads attend more to the context. "cad" contrasts with the
            prompt without its context, and "adacad" does so as strongly as the two predictions
            differ; they need no heads. "attend+adacad" does both. "decore" contrasts with the
            model without the heads. By default "attend" with heads, and "adacad" without.
        chat: Put the prompt into the model's chat template first.
        end_at: A reply ends at a "stop token", or with its first "line" of text.
    """
    limits = Limits(max_new_tokens, thinking_budget, end_at)
    checked_text("prompt", prompt)
    spans = [] if context is None else context_spans(prompt, context)
    view = checked_view(model)
    chosen = () if heads is None else tuple(view.checked_heads(heads))
    if heads is not None and not chosen:
        raise InputError("heads is empty: give some heads, or leave it out.")
    steering = Steering()
    if any(given is not None for given in (context, heads, method, strength or None)):
        steering = _steering(method, strength, chosen, has_context=bool(spans))

    tokenizer = Tokenizer(view)
    text, spans = as_asked(tokenizer, prompt, spans, chat)
    encoded = encode_prompt(tokenizer, "The prompt", text)
    tokenizer.require_fit("The prompt", len(encoded.tokens), 1)
    reply = Reply(tokenizer, limits, encoded)
    steerer = Steerer(tokenizer, encoded, spans, [steering])
    batching = Batching(chunk_size=chunk_size)
    with view.pinned(len(encoded.tokens)):
        steerer.fill([reply], batching)
    if reply.reopened():
        with view.pinned(reply.read + 1):
            steerer.fill([reply], batching)
    reply.require_answer()
    return reply.text


def _steering(
    method: str | None, strength: float | None, heads: tuple[Head, ...], has_context: bool
) -> Steering:
    if method is None:
        method = WITH_HEADS if heads else WITHOUT_HEADS
    one_of("method", method, DEFAULT_STRENGTH)
    strength = finite_number("strength", DEFAULT_STRENGTH[method] if strength is None else strength)
    if strength and method != "decore" and not has_context:
        raise InputError("Steering needs a context: give the part of the prompt to be followed.")
    if strength and method not in NEED_NO_HEADS and not heads:
        raise InputError(
            f"The method {method!r} needs heads to steer with, such as scores.top(40)."
        )
    return Steering(method, strength, heads)


@borrows_model
def scale(model: Model, heads: HeadLike | Iterable[HeadLike], factor: float) -> Edits:
    """Multiply heads' output at every position, inside a `with` block or through `.fwd_hooks`."""
    factor = finite_number("factor", factor)
    view = checked_view(model)
    chosen = view.checked_heads(heads)
    factors = torch.where(head_mask(chosen, view.shape), factor, 1.0)
    passes = PlainPasses(model)
    hooks: list[Hook] = []
    for layer in sorted({head.layer for head in chosen}):
        name = f"{factor:g} × {' '.join(str(head) for head in chosen if head.layer == layer)}"
        scaled = partial(_scaled, Sent(factors[layer, :, None]))
        hooks.append(
            (attention_hook(layer, "z"), TokenEdit(name, scaled, passes, None, f"{factor}"))
        )
    return Edits(model, hooks, passes)


def _scaled(factors: Sent, z: Float[Tensor, "token head d_head"]) -> Tensor:
    return z * factors.beside(z)
