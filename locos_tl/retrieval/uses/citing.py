"""`cite`: where did each statement of a reply come from?"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import torch
from jaxtyping import Bool, Float
from torch import Tensor

from locos_tl.errors import InputError, whole_number
from locos_tl.heads import HeadLike, head_mask
from locos_tl.io.sentences import sentence_spans
from locos_tl.model.check import connect
from locos_tl.model.decode import Limits, Reply, finish
from locos_tl.model.network import Network
from locos_tl.model.prefill import prefill
from locos_tl.model.protocol import Model
from locos_tl.model.stream import Batching, Stream
from locos_tl.model.text import Codec, Encoded, Span
from locos_tl.retrieval.score.sources import Tracer, membership
from locos_tl.retrieval.uses.asking import (
    Asked,
    Context,
    asked,
    checked_text,
    context_spans,
    is_one_part,
    without,
)
from locos_tl.retrieval.uses.citations import Citations, Cited, cited_sources

Heads = HeadLike | Iterable[HeadLike] | None


@dataclass(frozen=True)
class CiteOptions:
    chat: bool = False
    gradient: bool = False
    verify: bool = False
    max_new_tokens: int = 200

    def __post_init__(self) -> None:
        whole_number("max_new_tokens", self.max_new_tokens, 1)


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
    options = CiteOptions(chat, gradient, verify, max_new_tokens)
    sources = source_spans(checked_text("prompt", prompt), context)
    if reply is not None:
        checked_text("reply", reply)
    net = connect(model)
    citer = Citer(Codec(net), chosen_heads(net, heads), options)
    return Citations(citer.cite(prompt, reply, sources, Batching(chunk_size=chunk_size)))


def source_spans(prompt: str, context: Context | None) -> list[Span]:
    if context is not None and not is_one_part(context):
        return context_spans(prompt, context, "source")
    if context is None:
        return sentence_spans(prompt)
    return sentence_spans(prompt, *context_spans(prompt, context))


def chosen_heads(net: Network, heads: Heads) -> Bool[Tensor, "layer head"]:
    listed = net.heads if heads is None else net.checked_heads(heads)
    if not listed:
        raise InputError("heads is empty: give some heads, or leave it out to use them all.")
    return head_mask(listed, net.shape)


@dataclass(frozen=True)
class Citer:
    codec: Codec
    heads: Bool[Tensor, "layer head"]
    options: CiteOptions

    def cite(
        self, prompt: str, reply: str | None, sources: list[Span], batching: Batching
    ) -> Cited:
        codec = self.codec
        question = asked(codec, prompt, self.options.chat)
        tokens = question.encoded.tokens
        given = None if reply is None else codec.encode_reply(question.encoded.text, reply)
        room = self.options.max_new_tokens if given is None else len(given.tokens)
        if given is not None:
            codec.require_fit("The prompt", len(tokens), room)
        with codec.net.pinned(len(tokens) + (0 if given is None else room)):
            [stream] = prefill(codec.net, batching, [tokens[:-1]], room=room)
            answer = given or self._generated(question, stream)
            statements = sentence_spans(answer.text)
            in_statement = membership(answer, statements)
            tracer = Tracer(tokens, answer.tokens, self.heads)
            written = self._written(tracer, stream, in_statement)
            scores = written @ membership(question.encoded, question.moved(sources)).float().T
            drops = None
            if self.options.verify:
                removed = [question.moved([sources[i] for i in cited_sources(x)]) for x in scores]
                drops = self._drops(question, answer, in_statement, removed, stream)
        return Cited(
            prompt=prompt,
            reply=answer.text,
            statements=statements,
            sources=sources,
            scores=scores.tolist(),
            drops=drops,
            gradient=self.options.gradient,
        )

    def _generated(self, question: Asked, stream: Stream) -> Encoded:
        """The stream is left as it was."""
        tokens = question.encoded.tokens
        limits = Limits(self.options.max_new_tokens, end_at="stop token")
        reply = Reply(self.codec, limits, question.encoded.text, len(tokens))
        ahead = stream.repeat(1)
        reply.add(int(ahead.feed([tokens[-1:]], [0]).argmax()))
        finish(ahead, [reply])
        if not reply.text.strip():
            raise InputError(
                "The model's reply is empty, so there is nothing to cite: use the chat template "
                "(chat=True, --chat), or give a reply."
            )
        located = self.codec.locate(reply.tokens[reply.start :])
        thinking = [(0, 0)] * reply.start  # its tokens are read, and are in no statement
        return Encoded(located.text, reply.tokens, thinking + located.offsets)

    def _written(
        self, tracer: Tracer, stream: Stream, in_statement: Bool[Tensor, "statement step"]
    ) -> Float[Tensor, "statement key"]:
        if not self.options.gradient:
            return in_statement.float() @ tracer.direct(stream, range(len(tracer.reply)))
        start = stream.width
        stream.feed([[tracer.prompt[-1], *tracer.reply[:-1]]])
        rows = []
        for members in in_statement:
            steps = members.nonzero().flatten().tolist()
            own = range(steps[0], steps[-1] + 1)
            rows.append(tracer.along_the_gradient(stream.row(0, start + own.start), own).sum(0))
        return torch.stack(rows)

    def _drops(
        self,
        question: Asked,
        answer: Encoded,
        in_statement: Bool[Tensor, "statement step"],
        removed: Sequence[list[Span]],
        stream: Stream,
    ) -> list[float]:
        whole = question.encoded

        def log_probabilities(text: str) -> Float[Tensor, " statement"]:
            tokens = self.codec.encode(text).tokens
            if not tokens:
                raise InputError("Without its cited sources the prompt is empty: give a context.")
            read = (whole.tokens[:-1], stream)
            [before] = prefill(self.codec.net, stream.batching, [tokens[:-1]], after=read)
            steps = range(len(answer.tokens))
            logits = before.feed([[tokens[-1], *answer.tokens[:-1]]], steps, last=True)[0]
            return in_statement.float() @ logits.log_softmax(-1)[steps, answer.tokens].cpu()

        texts = [without(whole.text, spans) for spans in removed]
        found = {text: log_probabilities(text) for text in dict.fromkeys([whole.text, *texts])}
        return [float(found[whole.text][i] - found[text][i]) for i, text in enumerate(texts)]
