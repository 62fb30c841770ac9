"""`generate`: a greedy reply, steered toward its context if you wish."""

from collections.abc import Iterable

from locos_tl.defaults import MAX_NEW_TOKENS, THINKING_BUDGET
from locos_tl.errors import InputError, finite_number, one_of
from locos_tl.heads import Head, HeadLike
from locos_tl.model.checking.self_check import checked_view
from locos_tl.model.running.batch import Batching
from locos_tl.model.text.prompt import encode_prompt
from locos_tl.model.text.reply import Limits, Reply, ReplyEnd
from locos_tl.model.text.tokenizer import Tokenizer
from locos_tl.model.view.protocol import Model
from locos_tl.model.view.undo import borrows_model
from locos_tl.retrieval.uses.asking import Context, as_asked, checked_text, context_spans
from locos_tl.retrieval.uses.steerer import (
    DEFAULT_STRENGTH,
    NEED_NO_HEADS,
    WITH_HEADS,
    WITHOUT_HEADS,
    Steerer,
    Steering,
)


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
    """The greedy reply alone, without any thinking block.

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
