"""`cite`: where did each statement of a reply come from?"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from jaxtyping import Bool, Float
from torch import Tensor

from locos_tl.citing.citations import Citations, Cited, Trace
from locos_tl.citing.sources import Sourced, sourced
from locos_tl.citing.support import Evidence, SupportProbe, probe_for, words_of
from locos_tl.defaults import THINKING_BUDGET
from locos_tl.errors import InputError
from locos_tl.heads import HeadLike, Marks, head_mask
from locos_tl.io.files import PathLike
from locos_tl.io.text import Span, statement_spans, without
from locos_tl.model.checking.self_check import checked_view
from locos_tl.model.loading.load import as_model
from locos_tl.model.running.batch import Batch, Batching
from locos_tl.model.running.decode import finish, prefill
from locos_tl.model.text.prompt import Prompt, encode_prompt
from locos_tl.model.text.reply import Limits, Reply
from locos_tl.model.text.template import Message
from locos_tl.model.text.tokenizer import Encoded, Tokenizer
from locos_tl.model.view.identity import describe_briefly
from locos_tl.model.view.model_view import ModelView
from locos_tl.model.view.undo import borrowed
from locos_tl.scoring.tracing import Tracer, sum_by_span
from locos_tl.uses.steering import Context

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


def cite(
    model: Any,
    prompt: str | Sequence[Message],
    reply: str | None = None,
    *,
    documents: Sequence[Mapping[str, Any]] | None = None,
    tokenizer: Any = None,
    support: SupportProbe | PathLike | None = None,
    context: Context | None = None,
    heads: Heads = None,
    chat: bool = False,
    gradient: bool = False,
    verify: bool = False,
    max_new_tokens: int = 200,
    thinking_budget: int = THINKING_BUDGET,
    chunk_size: int | None = None,
) -> Citations:
    """Find the sources of each sentence of a reply. A source's score is what the heads write from
    it toward the sentence's tokens, in logits.

    Args:
        model: One from `load`; or a plain `transformers` model with its `tokenizer`, which are
            left as they were.
        prompt: A text, or messages with a `role` and a `content`, which go into the chat template.
        reply: It follows a plain prompt exactly as written, so mind its first space. By default the
            last message, if that is the assistant's, and else the model's own greedy reply.
        documents: Each has an `id`, a `text` and maybe a `title`, and their sentences are the
            sources. One that is not in the prompt is put before the user's last turn.
        support: A probe from `fit_support`, or its file. By default a bundled one if it is this
            model's, and else a score that needs no labels.
        context: A part of the prompt, whose sentences are the sources; or a list of parts, which
            are the sources as they are. By default, the whole prompt's sentences, of which
            questions are never cited.
        heads: Whose writes count. By default all heads'.
        chat: Put the prompt into the model's chat template first. Offsets stay those of `prompt`.
        gradient: Follow the writes through all later layers, along the gradient of each statement's
            log-probability. It costs a backward pass over the reply.
        verify: Remove each statement's cited sources, and report by how much its log-probability
            drops. It costs a pass for each statement.
    """
    options = CiteOptions(chat, gradient, verify, max_new_tokens, thinking_budget)
    asked, reply = sourced(prompt, reply, context, documents)
    model = as_model(model, tokenizer)
    with borrowed(model):
        view = checked_view(model)
        citer = Citer(Tokenizer(view), chosen_heads(view, heads), options, probe_for(view, support))
        as_written = not (chat or asked.is_conversation)
        request = citer.request("The prompt", asked, reply, as_written=as_written)
        cited, trace = citer.cite(request, Batching(chunk_size=chunk_size))
        return Citations(cited, describe_briefly(view), trace)


def chosen_heads(view: ModelView, heads: Heads) -> Bool[Tensor, "layer head"]:
    listed = view.heads if heads is None else view.checked_heads(heads)
    if not listed:
        raise InputError("heads is empty: give some heads, or leave it out to use them all.")
    return head_mask(listed, view.shape)


class Request(NamedTuple):
    """A prompt with its sources: as the user gave them, and as the model reads them."""

    asked: Sourced
    prompt: Prompt  # with the reply as its answer, if one was given
    sources_in_prompt: list[Span]


@dataclass(frozen=True)
class Citer:
    tokenizer: Tokenizer
    heads: Bool[Tensor, "layer head"]
    options: CiteOptions
    probe: SupportProbe | None = None

    def request(
        self, label: str, asked: Sourced, reply: str | None, *, as_written: bool
    ) -> Request:
        """The prompt and reply as tokens. A reply not `as_written` gets a space or the template's
        lead.
        """
        text, sources = asked.as_read(self.tokenizer, self.options.chat)
        if reply and (self.options.chat or asked.is_conversation):
            self.tokenizer.template.require_plain_text(reply)
        prompt = encode_prompt(self.tokenizer, label, text, reply or "", as_written=as_written)
        self.tokenizer.require_fit(label, len(prompt.tokens), 1)
        return Request(asked, prompt, sources)

    def cite(self, request: Request, batching: Batching) -> tuple[Cited, Trace | None]:
        """Score one request's sources. Along the gradient they are scored by statement only, and
        not by token, as each statement has a gradient of its own.
        """
        asked, prompt, sources = request
        view = self.tokenizer.view
        room = len(prompt.forced) or min(self.options.max_new_tokens, _USUAL_REPLY)
        length = prompt.length
        with view.pinned(length):
            [cached] = prefill(view, batching, [prompt.tokens[:-1]], [prompt.marks], room=room)
            if prompt.forced:
                reply = prompt.answer.after(prompt.lead.tokens)
            else:
                reply = self._generated(request, cached)
        if view.pin_for(length) == 1 and len(prompt.tokens) + len(reply.tokens) > view.reply_limit:
            length = len(prompt.tokens) + len(reply.tokens)  # with other rotary frequencies
            with view.pinned(length):
                [cached] = prefill(view, batching, [prompt.tokens[:-1]], [prompt.marks], room=room)

        with view.pinned(length):
            statements = statement_spans(reply.text)
            evidence = self.evidence(request, reply, cached)
            by_step = sum_by_span(evidence.reading.written, prompt, sources)
            trace = Trace(by_step, evidence, self.probe, asked.questions)
            scores = trace.scores(statements)
            if self.options.gradient:
                written = self._along_the_gradient(prompt, reply, statements, cached)
                scores = sum_by_span(written, prompt, sources)
            judged = trace.judged(statements, scores)
            drops = None
            if self.options.verify:
                removed = [[sources[index] for index in own] for own in judged["cited"]]
                drops = self._drops(prompt, reply, statements, removed, cached)
        cited = Cited(
            prompt=asked.text,
            reply=reply.text,
            sources=asked.sources,
            documents=list(asked.documents),
            owners=asked.owners,
            drops=drops,
            gradient=self.options.gradient,
            **judged,
        )
        return cited, None if self.options.gradient else trace

    def evidence(self, request: Request, reply: Encoded, cached: Batch) -> Evidence:
        """The evidence on each token of the reply. `cached` has read the prompt but for its last
        token, and reads on through the reply.
        """
        prompt = request.prompt
        tracer = Tracer(prompt.tokens, reply.tokens, self.heads)
        questions = set(request.asked.questions)
        stated = [x for i, x in enumerate(request.sources_in_prompt) if i not in questions]
        reading = tracer.direct(cached, prompt.overlapping(*stated))
        texts = [prompt.text[start:end] for start, end in stated]
        return Evidence(reply, reading, frozenset(words_of(" ".join(texts))))

    def _generated(self, request: Request, cached: Batch) -> Encoded:
        """The model's own greedy reply. The batch is left as it was."""
        reply = Reply(self.tokenizer, self.options.limits(), request.prompt)
        finish([cached], [reply])
        if reply.reopened():
            view = self.tokenizer.view
            with view.pinned(reply.read + 1):
                so_far = [*request.prompt.tokens, *reply.tokens[:-1]]
                finish(prefill(view, cached.batching, [so_far], [request.prompt.marks]), [reply])
        reply.require_answer()
        if not reply.text.strip():
            is_chat = self.options.chat or request.asked.is_conversation
            way_out = "" if is_chat else "use the chat template (chat=True, --chat), or "
            raise InputError(
                f"The model's reply is empty, so there is nothing to cite: {way_out}give a reply."
            )
        thinking = reply.tokens[: reply.start]  # which is read, and is in no statement
        return self.tokenizer.locate(reply.tokens[reply.start :]).after(thinking)

    def _along_the_gradient(
        self, prompt: Prompt, reply: Encoded, statements: list[Span], cached: Batch
    ) -> Float[Tensor, "statement key"]:
        tracer = Tracer(prompt.tokens, reply.tokens, self.heads)
        start = len(prompt.tokens) - 1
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
        cached: Batch,
    ) -> list[float]:
        def log_probabilities(text: str) -> Float[Tensor, " statement"]:
            tokens = self.tokenizer.encode(text).tokens
            if not tokens:
                raise InputError("Without its cited sources the prompt is empty: give a context.")
            read = (prompt.tokens[:-1], cached)
            marks = [Marks(len(tokens))]
            [before] = prefill(cached.view, cached.batching, [tokens[:-1]], marks, after=read)
            steps = range(len(reply.tokens))
            logits = before.feed([[tokens[-1], *reply.tokens[:-1]]], steps, last=True)[0]
            return sum_by_span(logits.log_softmax(-1)[steps, reply.tokens], reply, statements)

        texts = [without(prompt.text, spans) for spans in removed]
        found = {text: log_probabilities(text) for text in dict.fromkeys([prompt.text, *texts])}
        return [float(found[prompt.text][i] - found[text][i]) for i, text in enumerate(texts)]
