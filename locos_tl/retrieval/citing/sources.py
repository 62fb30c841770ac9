"""A prompt or a conversation, with the parts of it that may be cited."""

from bisect import bisect_right
from dataclasses import dataclass
from typing import Any, NamedTuple

import regex

from locos_tl.data.matching import find_needle
from locos_tl.errors import InputError, excerpt
from locos_tl.io.sentences import sentence_spans
from locos_tl.io.spans import Span, shifted
from locos_tl.model.text.template import Message
from locos_tl.model.text.tokenizer import Tokenizer
from locos_tl.retrieval.citing.messages import (
    checked_documents,
    checked_messages,
    with_documents,
    without_the_reply,
)
from locos_tl.retrieval.uses.asking import Context, checked_text, context_spans, is_one_part

DocumentId = str | int
_QUESTION = regex.compile(r"[?？؟]\W*\Z")


class Document(NamedTuple):
    """One of the user's documents, and where it lies in the transcript."""

    id: DocumentId
    title: str | None
    text: str
    span: Span

    def own_span(self, transcript: str, source: Span) -> Span | None:
        """Where a source is in `text`, which the messages may have spaced or quoted otherwise."""
        start = source[0] - self.span[0] + len(self.text) - len(self.text.lstrip())
        found = find_needle(transcript[slice(*source)], self.text)
        return min(found, key=lambda span: abs(span[0] - start), default=None)


@dataclass(frozen=True)
class Sourced:
    """What is asked.

    Attributes:
        text: The prompt; or a transcript of the messages, each after its role.
        starts: Where each message's content begins in it.
        sources: Parts of the text, and `owners` their places in `documents`, if there are any.
        questions: The places in `sources` of the conversation's own questions. They state nothing,
            so they are never cited and give no support.
    """

    text: str
    messages: list[Message]
    starts: list[int]
    sources: list[Span]
    documents: list[Document]
    owners: list[int]
    is_conversation: bool
    questions: list[int]

    def as_read(self, tokenizer: Tokenizer, chat: bool) -> tuple[str, list[Span]]:
        """The text that the model reads, and where the sources are in it."""
        if not (chat or self.is_conversation):
            return self.text, self.sources
        homes = [self._home_of(source) for source in self.sources]
        chats = tokenizer.template.conversation(self.messages, set(homes))
        moved = [
            chats[home].moved(shifted(source, -self.starts[home]))
            for home, source in zip(homes, self.sources, strict=True)
        ]
        return chats[homes[0]].text, moved

    def _home_of(self, source: Span) -> int:
        index = bisect_right(self.starts, source[0]) - 1
        if index >= 0 and source[1] <= self.starts[index] + len(self.messages[index]["content"]):
            return index
        raise InputError(f"The source {excerpt(self.text[slice(*source)])} is not in one message.")


def source_spans(prompt: str, context: Context) -> list[Span]:
    if not is_one_part(context):
        return context_spans(prompt, context, "source")
    return sentence_spans(prompt, *context_spans(prompt, context))


def sourced(
    prompt: Any, reply: str | None, context: Context | None = None, documents: Any = None
) -> tuple[Sourced, str | None]:
    """Also the reply, which may be the last of the messages."""
    if context is not None and documents is not None:
        raise InputError("Give either context or documents: each says what may be cited.")
    is_conversation = isinstance(prompt, (list, tuple))
    if is_conversation:
        messages, reply = without_the_reply(checked_messages(prompt), reply)
    else:
        messages = [{"role": "user", "content": checked_text("prompt", prompt)}]
    if reply is not None:
        checked_text("reply", reply)
    listed = [] if documents is None else checked_documents(documents)
    messages, places = with_documents(messages, listed)
    text, starts = transcript(messages) if is_conversation else (messages[0]["content"], [0])

    found = []
    sources: list[Span] = []
    owners: list[int] = []
    for one, (home, span) in zip(listed, places, strict=True):
        found.append(
            Document(one["id"], one.get("title"), one["text"], shifted(span, starts[home]))
        )
        sentences = sentence_spans(text, found[-1].span)
        sources += sentences
        owners += [len(found) - 1] * len(sentences)
    questions = []
    if context is not None:
        sources = source_spans(text, context)
    elif not listed:
        for start, message in zip(starts, messages, strict=True):
            if message["role"] != "assistant":  # whose earlier claims are no evidence
                sources += sentence_spans(text, (start, start + len(message["content"])))
        questions = [i for i, span in enumerate(sources) if _QUESTION.search(text[slice(*span)])]
    if not sources:
        raise InputError("The messages hold no text that could be cited.")
    return Sourced(
        text, messages, starts, sources, found, owners, is_conversation, questions
    ), reply


def transcript(messages: list[Message]) -> tuple[str, list[int]]:
    """The messages as one text, each after its role, and where each one's content starts."""
    text = ""
    starts = []
    for message in messages:
        text += f"{message['role']}: "
        starts.append(len(text))
        text += f"{message['content']}\n\n"
    return text.removesuffix("\n\n"), starts
