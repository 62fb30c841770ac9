"""`cite`: where did each statement of a reply come from?"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from jaxtyping import Bool, Float
from torch import Tensor

from locos_tl.defaults import THINKING_BUDGET
from locos_tl.errors import InputError
from locos_tl.heads import HeadLike, head_mask
from locos_tl.io.sentences import sentence_spans
from locos_tl.io.spans import Span, without
from locos_tl.model.checking.self_check import checked_view
from locos_tl.model.running.cached_batch import Batching, CachedBatch
from locos_tl.model.running.decode import finish
from locos_tl.model.running.prefill import prefill
from locos_tl.model.text.prompt import Prompt, encode_prompt
from locos_tl.model.text.reply import Limits, Reply
from locos_tl.model.text.tokenizer import Encoded, Tokenizer
from locos_tl.model.view.identity import describe_briefly
from locos_tl.model.view.model_view import ModelView
from locos_tl.model.view.protocol import Model
from locos_tl.model.view.undo import borrows_model
from locos_tl.retrieval.scoring.tracing import Tracer, sum_by_span
from locos_tl.retrieval.uses.asking import (
    Context,
    as_asked,
    checked_text,
    context_spans,
    is_one_part,
)
from locos_tl.retrieval.uses.citations import Citations, Cited, cited_sources

Heads = HeadLike | Iterable[HeadLike] | None
_USUAL_REPLY = 256  # tokens that get room in the cache before the reply is known


@dataclass(frozen=True)
class CiteOptions:
    chat: bool = False
    gradient: bool = False
    verify: bool = False
    max_new_tokens: int = 200
    thinking_budget: int = THINKING_BUDGET

    def __post_init__(self) -> None:
        self.limits()

    def limits(self) -> Limits:
        return Limits(self.max_new_tokens, self.thinking_budget, "stop token")


@borrows_model
def cite(
    model: Model,
    prompt: str,
    reply: str | None = None,
    *,
    context: Context | None = None,
    heads: Heads = None,
    chat: bool = False,
    gradient: bool = False,
    verify: bool = False,
    max_new_tokens: int = 200,
    thinking_budget: int = THINKING_BUDGET,
    chunk_size: int | None = None,
) -> Citations:
    """Score each source for each sentence of the reply, by what heads write from it, in logits.

    Args:
        reply: Text that follows the prompt exactly as written, so mind its first space. By default
            the model's own greedy reply.
        context: A part of the prompt, whose sentences are the sources; or a list of parts, which
            are the sources as they are. By default, the whole prompt's sentences.
        heads: Whose writes count. By default all heads'.
        chat: Put the prompt into the model's chat template first. Offsets stay those of `prompt`.
        gradient: Follow the writes through all later layers, along the gradient of each statement's
            log-probability. It costs a backward pass over the reply.
        verify: Remove each statement's cited sources, and report by how much its log-probability
            drops. It costs a pass for each statement.
    """
    options = CiteOptions(chat, gradient, verify, max_new_tokens, thinking_budget)
    sources = source_spans(checked_text("prompt", prompt), context)
    if reply is not None:
        checked_text("reply", reply)
    view = checked_view(model)
    citer = Citer(Tokenizer(view), chosen_heads(view, heads), options)
    request = citer.request("The prompt", prompt, reply, sources, as_written=not chat)
    return Citations(citer.cite(request, Batching(chunk_size=chunk_size)), describe_briefly(view))


def source_spans(prompt: str, context: Context | None) -> list[Span]:
    if context is not None and not is_one_part(context):
        return context_spans(prompt, context, "source")
    if context is None:
        return sentence_spans(prompt)
    return sentence_spans(prompt, *context_spans(prompt, context))


def chosen_heads(view: ModelView, heads: Heads) -> Bool[Tensor, "layer head"]:
    listed = view.heads if heads is None else view.checked_heads(heads)
    if not listed:
        raise InputError("heads is empty: give some heads, or leave it out to use them all.")
    return head_mask(listed, view.shape)


class Request(NamedTuple):
    """A prompt with its sources: as the user gave them, and as the model reads them."""

    text: str
    sources: list[Span]
    prompt: Prompt  # with the reply as its answer, if one was given
    sources_in_prompt: list[Span]


@dataclass(frozen=True)
class Citer:
    tokenizer: Tokenizer
    heads: Bool[Tensor, "layer head"]
    options: CiteOptions

    def request(
        self, label: str, text: str, reply: str | None, sources: list[Span], *, as_written: bool
    ) -> Request:
        """A reply that is not `as_written` gets the space, or the template's lead, before it."""
        asked, moved = as_asked(self.tokenizer, text, sources, self.options.chat)
        if reply and self.options.chat:
            self.tokenizer.template.require_plain_text(reply)
        prompt = encode_prompt(self.tokenizer, label, asked, reply or "", as_written=as_written)
        self.tokenizer.require_fit(label, len(prompt.tokens), 1)
        return Request(text, sources, prompt, moved)

    def cite(self, request: Request, batching: Batching) -> Cited:
        prompt = request.prompt
        view = self.tokenizer.view
        room = len(prompt.forced) or min(self.options.max_new_tokens, _USUAL_REPLY)
        with view.pinned(prompt.length):
            [cached] = prefill(view, batching, [prompt.tokens[:-1]], room=room)
            if prompt.forced:
                reply = prompt.answer.after(prompt.lead.tokens)
            else:
                reply = self._generated(prompt, cached)
            statements = sentence_spans(reply.text)
            written = self._written(prompt, reply, statements, cached)
            scores = sum_by_span(written, prompt, request.sources_in_prompt)
            drops = None
            if self.options.verify:
                removed = [[request.sources_in_prompt[i] for i in cited_sources(x)] for x in scores]
                drops = self._drops(prompt, reply, statements, removed, cached)
        return Cited(
            prompt=request.text,
            reply=reply.text,
            statements=statements,
            sources=request.sources,
            scores=scores.tolist(),
            drops=drops,
            gradient=self.options.gradient,
        )

    def _generated(self, prompt: Prompt, cached: CachedBatch) -> Encoded:
        """The batch is left as it was."""
        reply = Reply(self.tokenizer, self.options.limits(), prompt)
        finish([cached], [reply])
        reply.require_answer()
        if not reply.text.strip():
            way_out = "" if self.options.chat else "use the chat template (chat=True, --chat), or "
            raise InputError(
                f"The model's reply is empty, so there is nothing to cite: {way_out}give a reply."
            )
        thinking = reply.tokens[: reply.start]  # which is read, and is in no statement
        return self.tokenizer.locate(reply.tokens[reply.start :]).after(thinking)

    def _written(
        self, prompt: Prompt, reply: Encoded, statements: list[Span], cached: CachedBatch
    ) -> Float[Tensor, "statement key"]:
        tracer = Tracer(prompt.tokens, reply.tokens, self.heads)
        if not self.options.gradient:
            by_step = tracer.direct(cached, range(len(reply.tokens)))
            return sum_by_span(by_step.T, reply, statements).T
        start = cached.width
        cached.feed([[prompt.tokens[-1], *reply.tokens[:-1]]])
        rows = []
        for statement in statements:
            steps = reply.tokens_in(statement)
            rows.append(tracer.along_the_gradient(cached.row(0, start + steps.start), steps))
        return torch.stack(rows)

    def _drops(
        self,
        prompt: Prompt,
        reply: Encoded,
        statements: list[Span],
        removed: Sequence[list[Span]],
        cached: CachedBatch,
    ) -> list[float]:
        def log_probabilities(text: str) -> Float[Tensor, " statement"]:
            tokens = self.tokenizer.encode(text).tokens
            if not tokens:
                raise InputError("Without its cited sources the prompt is empty: give a context.")
            read = (prompt.tokens[:-1], cached)
            [before] = prefill(self.tokenizer.view, cached.batching, [tokens[:-1]], after=read)
            steps = range(len(reply.tokens))
            logits = before.feed([[tokens[-1], *reply.tokens[:-1]]], steps, last=True)[0]
            return sum_by_span(logits.log_softmax(-1)[steps, reply.tokens], reply, statements)

        texts = [without(prompt.text, spans) for spans in removed]
        found = {text: log_probabilities(text) for text in dict.fromkeys([prompt.text, *texts])}
        return [float(found[prompt.text][i] - found[text][i]) for i, text in enumerate(texts)]
