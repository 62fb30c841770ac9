"""`generate`: a greedy reply, steered toward its context if you wish."""

from collections.abc import Iterable

from locos_tl.defaults import MAX_NEW_TOKENS, THINKING_BUDGET
from locos_tl.errors import InputError, finite_number, one_of
from locos_tl.heads import HeadLike
from locos_tl.model.checking.self_check import checked_view
from locos_tl.model.running.cached_batch import Batching
from locos_tl.model.text.prompt import encode_prompt
from locos_tl.model.text.reply import Limits, Reply, ReplyEnd
from locos_tl.model.text.tokenizer import Tokenizer
from locos_tl.model.view.protocol import Model
from locos_tl.model.view.undo import borrows_model
from locos_tl.retrieval.uses.asking import Context, as_asked, checked_text, context_spans
from locos_tl.retrieval.uses.steerer import METHODS, Steerer, Steering

DEFAULT_STRENGTH = {"boost": 2.0, "cad": 0.5, "decore": 0.5}


@borrows_model
def generate(
    model: Model,
    prompt: str,
    *,
    context: Context | None = None,
    heads: HeadLike | Iterable[HeadLike] | None = None,
    strength: float | None = None,
    method: str = "boost",
    chat: bool = False,
    max_new_tokens: int = MAX_NEW_TOKENS,
    thinking_budget: int = THINKING_BUDGET,
    end_at: ReplyEnd = "stop token",
    chunk_size: int | None = None,
) -> str:
    """The greedy reply alone, without any thinking block.

    With `heads` and a `context` it is steered toward that context, and away from memory.

    Args:
        context: A part of the prompt, or a list of parts.
        heads: Retrieval heads, such as `scores.top(5)`.
        strength: 0 gives the plain reply. By default 2 for the boost, and 0.5 for the others.
        method: "boost" adds to the logits what the heads write from the context. "cad" contrasts
            with the prompt without its context, and needs no heads. "decore" contrasts with the
            model without the heads. Those two take a second pass for every token.
        chat: Put the prompt into the model's chat template first.
        end_at: A reply ends at a "stop token", or with its first "line" of text.
    """
    one_of("method", method, METHODS)
    limits = Limits(max_new_tokens, thinking_budget, end_at)
    checked_text("prompt", prompt)
    spans = [] if context is None else context_spans(prompt, context)
    view = checked_view(model)
    chosen = () if heads is None else tuple(view.checked_heads(heads))
    is_steered = heads is not None or method != "boost"
    if strength is None:
        strength = DEFAULT_STRENGTH[method] if is_steered else 0.0
    steering = Steering(method, finite_number("strength", strength), chosen)
    _require_its_inputs(steering, has_context=bool(spans))

    tokenizer = Tokenizer(view)
    text, spans = as_asked(tokenizer, prompt, spans, chat)
    encoded = encode_prompt(tokenizer, "The prompt", text)
    tokenizer.require_fit("The prompt", len(encoded.tokens), 1)
    reply = Reply(tokenizer, limits, encoded)
    with view.pinned(len(encoded.tokens)):
        Steerer(tokenizer, encoded, spans, [steering]).fill(
            [reply], Batching(chunk_size=chunk_size)
        )
    reply.require_answer()
    return reply.text


def _require_its_inputs(steering: Steering, has_context: bool) -> None:
    needs_context = steering.method == "cad" or (steering.method == "boost" and steering.heads)
    if needs_context and not has_context:
        raise InputError("Steering needs a context: give the part of the prompt to be followed.")
    if steering.strength and steering.method != "cad" and not steering.heads:
        raise InputError(
            f"The method {steering.method!r} needs heads to steer with, such as scores.top(5)."
        )
