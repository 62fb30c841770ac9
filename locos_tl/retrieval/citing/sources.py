"""A prompt or a conversation, with the parts of it that may be cited."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from locos_tl.data.matching import find_needle
from locos_tl.errors import InputError, excerpt
from locos_tl.io.sentences import sentence_spans
from locos_tl.io.spans import Span, shifted
from locos_tl.model.text.template import Message
from locos_tl.model.text.tokenizer import Tokenizer
from locos_tl.retrieval.uses.asking import Context, checked_text, context_spans, is_one_part

DocumentId = str | int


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
    """

    text: str
    messages: list[Message]
    starts: list[int]
    sources: list[Span]
    documents: list[Document]
    owners: list[int]
    is_conversation: bool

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
        for index, (start, message) in enumerate(zip(self.starts, self.messages, strict=True)):
            if start <= source[0] and source[1] <= start + len(message["content"]):
                return index
        raise InputError(f"The source {excerpt(self.text[slice(*source)])} is not in one message.")


def source_spans(prompt: str, context: Context | None) -> list[Span]:
    if context is not None and not is_one_part(context):
        return context_spans(prompt, context, "source")
    if context is None:
        return sentence_spans(prompt)
    return sentence_spans(prompt, *context_spans(prompt, context))


def sourced(
    prompt: Any, reply: str | None, context: Context | None = None, documents: Any = None
) -> tuple[Sourced, str | None]:
    """Also the reply, which may be the last of the messages."""
    if context is not None and documents is not None:
        raise InputError("Give either context or documents: each says what may be cited.")
    is_conversation = isinstance(prompt, (list, tuple))
    if is_conversation:
        messages, reply = _without_the_reply(_checked_messages(prompt), reply)
    else:
        messages = [{"role": "user", "content": checked_text("prompt", prompt)}]
    if reply is not None:
        checked_text("reply", reply)
    listed = [] if documents is None else _checked_documents(documents)
    messages, places = _with_documents(messages, listed)
    text, starts = _transcript(messages) if is_conversation else (messages[0]["content"], [0])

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
    if context is not None:
        sources = source_spans(text, context)
    elif not listed:
        for start, message in zip(starts, messages, strict=True):
            if message["role"] != "assistant":  # whose earlier claims are no evidence
                sources += sentence_spans(text, (start, start + len(message["content"])))
    if not sources:
        raise InputError("The messages hold no text that could be cited.")
    return Sourced(text, messages, starts, sources, found, owners, is_conversation), reply


def _checked_messages(messages: Sequence[Any]) -> list[Message]:
    checked = []
    for number, message in enumerate(messages, 1):
        if not isinstance(message, Mapping) or not isinstance(message.get("role"), str):
            raise InputError(
                f"Message {number} must be a dict with a role and a content, not {message!r:.60}."
            )
        content = (
            ""
            if message.get("tool_calls") and not message.get("content")
            else message.get("content")
        )
        if isinstance(content, list) and all(_is_text_part(part) for part in content):
            content = "\n".join(part["text"] for part in content)
        if not isinstance(content, str) or content.strip():
            content = checked_text(f"content of message {number}", content)
        checked.append({**message, "role": message["role"].strip().lower(), "content": content})
    return checked


def _is_text_part(part: Any) -> bool:
    return isinstance(part, Mapping) and isinstance(part.get("text"), str)


def _without_the_reply(
    messages: list[Message], reply: str | None
) -> tuple[list[Message], str | None]:
    if messages and messages[-1]["role"] == "assistant":
        *messages, last = messages
        if reply is not None and str(reply).strip() != last["content"].strip():
            raise InputError(
                "The last message is the assistant's, and differs from the reply: leave one out."
            )
        reply = last["content"] if reply is None else reply
    if not any(message["role"] == "user" for message in messages):
        raise InputError("The messages have no turn with the role 'user'.")
    return messages, reply


def _checked_documents(documents: Any) -> list[dict[str, Any]]:
    if not isinstance(documents, (list, tuple)) or not documents:
        raise InputError(
            f"documents must be a list of dicts with an id and a text, not {documents!r:.60}."
        )
    for number, one in enumerate(documents, 1):
        if not isinstance(one, Mapping) or not isinstance(one.get("id"), (str, int)):
            raise InputError(
                f"Document {number} must be a dict with an id, which is text or a whole number, "
                f"and a text, not {one!r:.60}."
            )
        checked_text(f"text of document {one['id']!r}", one.get("text"))
        if one.get("title"):
            checked_text(f"title of document {one['id']!r}", one["title"])
    [(commonest, count)] = Counter(str(one["id"]) for one in documents).most_common(1)
    if count > 1:
        raise InputError(f"{count} documents have the id {commonest!r}: give each its own.")
    return list(map(dict, documents))


def _with_documents(
    messages: list[Message], documents: list[dict[str, Any]]
) -> tuple[list[Message], list[tuple[int, Span]]]:
    """Each document's message and its span there. One that is in none goes before the user's last
    turn."""
    last_turn = max(i for i, message in enumerate(messages) if message["role"] == "user")
    found = [_place_of(document, messages) for document in documents]
    inserted = ""
    own_spans = {}
    for index, document in enumerate(documents):
        if found[index] is None:
            inserted += f"Document {index + 1}: {document.get('title') or ''}".rstrip() + "\n"
            own_spans[index] = len(inserted), len(inserted) + len(document["text"].strip())
            inserted += document["text"].strip() + "\n\n"
    places = []
    for index, place in enumerate(found):
        if place is None:
            places.append((last_turn, own_spans[index]))
        else:
            home, span = place
            places.append((home, shifted(span, len(inserted) if home == last_turn else 0)))
    messages = list(messages)
    messages[last_turn] = messages[last_turn] | {
        "content": inserted + messages[last_turn]["content"]
    }
    return messages, places


def _place_of(document: dict[str, Any], messages: list[Message]) -> tuple[int, Span] | None:
    """An assistant's earlier turn may quote it, and that is not the document."""
    places = [
        (index, span)
        for index, message in enumerate(messages)
        if message["role"] != "assistant"
        for span in find_needle(document["text"].strip(), message["content"])
    ]
    if len(places) > 1:
        raise InputError(
            f"The document {document['id']!r} is in the messages {len(places)} times, so a "
            "citation could mean either: keep one."
        )
    return places[0] if places else None


def _transcript(messages: list[Message]) -> tuple[str, list[int]]:
    text = ""
    starts = []
    for message in messages:
        text += f"{message['role']}: "
        starts.append(len(text))
        text += f"{message['content']}\n\n"
    return text.removesuffix("\n\n"), starts
