"""What may be cited in a prompt, or in a user's messages and documents."""

from bisect import bisect_right
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from numbers import Integral
from typing import Any, NamedTuple

import regex

from locos_tl.data.matching import SearchedText, find_needle
from locos_tl.errors import InputError, excerpt
from locos_tl.io.text import Span, sentence_spans, shifted
from locos_tl.model.text.template import Message
from locos_tl.model.text.tokenizer import Tokenizer
from locos_tl.uses.steering import Context, checked_text, context_spans, is_one_part

# Each role that we know, and what chat templates call it.
_ROLES = {
    **dict.fromkeys(["assistant", "model", "bot", "chatbot", "ai", "gpt"], "assistant"),
    **dict.fromkeys(["user", "human"], "user"),
    **{role: role for role in ("system", "developer", "tool", "function", "ipython", "document")},
}
_LONG_DOCUMENT = 100  # characters. A shorter text may be in a message by chance
_SENTENCE = 4  # words. A turn with fewer is a query
_BEFORE_A_PASSAGE = regex.compile(
    r"""(?: \A | [\n\p{Sentence_Terminal}:\]>)|] | [-*•]\s ) [\s"'“`]* \Z""", regex.VERBOSE
)
_AFTER_A_PASSAGE = regex.compile(
    r"""(?<=\p{Sentence_Terminal}\W?) (?!\w|\W*\?) | ["'”`]* \.? [ \t]* (?: \Z | [\r\n<\[|] )""",
    regex.VERBOSE,
)

DocumentId = str | int
_QUESTION = regex.compile(r"[?？؟]\W*\Z")


def checked_messages(messages: Sequence[Any]) -> list[Message]:
    """Copies of the messages, each with a known role and with text as its content."""
    checked = []
    for number, message in enumerate(messages, 1):
        if not isinstance(message, Mapping) or not isinstance(message.get("role"), str):
            raise InputError(
                f"Message {number} must be a dict with a role and a content, not {message!r:.60}."
            )
        role = _ROLES.get(message["role"].strip().lower())
        if role is None:
            known = ", ".join(dict.fromkeys(_ROLES.values()))
            raise InputError(
                f"Message {number} has the role {message['role']!r:.40}, so we cannot tell whether "
                f"it is evidence or the model's own words: use {known}."
            )
        content = message.get("content")
        if message.get("tool_calls") and not content:
            content = ""
        if isinstance(content, list) and all(_is_text_part(part) for part in content):
            content = "\n".join(part["text"] for part in content)
        if not isinstance(content, str) or content.strip():
            content = checked_text(f"content of message {number}", content)
        checked.append({**message, "role": role, "content": content})
    return checked


def _is_text_part(part: Any) -> bool:
    return isinstance(part, Mapping) and isinstance(part.get("text"), str)


def without_the_reply(
    messages: list[Message], reply: str | None
) -> tuple[list[Message], str | None]:
    """The messages before the reply, and the reply, which may be the last of them."""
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


def checked_documents(documents: Any) -> list[dict[str, Any]]:
    """Copies of the documents, each with an id of its own and a text."""
    if not isinstance(documents, (list, tuple)):
        raise InputError(
            f"documents must be a list of dicts with an id and a text, not {documents!r:.60}."
        )
    if not documents:
        raise InputError(
            "documents must be a list of at least one, and is empty: nothing could support the "
            "reply. To cite the messages themselves, leave documents out."
        )
    checked = []
    for number, one in enumerate(documents, 1):
        if not isinstance(one, Mapping) or not isinstance(one.get("id"), (str, Integral)):
            raise InputError(
                f"Document {number} must be a dict with an id, which is text or a whole number, "
                f"and a text, not {one!r:.60}."
            )
        name = str(one["id"]) if isinstance(one["id"], str) else int(one["id"])
        checked_text(f"text of document {name!r}", one.get("text"))
        if one.get("title"):
            checked_text(f"title of document {name!r}", one["title"])
        checked.append({**one, "id": name})
    [(commonest, count)] = Counter(str(one["id"]) for one in checked).most_common(1)
    if count > 1:
        raise InputError(f"{count} documents have the id {commonest!r}: give each its own.")
    return checked


def with_documents(
    messages: list[Message], documents: list[dict[str, Any]]
) -> tuple[list[Message], list[tuple[int, Span]]]:
    """The messages with every document in them, and each document's message and span there.

    A document that is in no message goes before the user's last turn.
    """
    last_turn = max(i for i, message in enumerate(messages) if message["role"] == "user")
    searched = {
        index: SearchedText(message["content"])
        for index, message in enumerate(messages)
        if message["role"] != "assistant"  # which may quote a document, and is none
    }
    found = [_place_of(document, searched) for document in documents]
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
    last = messages[last_turn]
    messages[last_turn] = last | {"content": inserted + last["content"]}
    return messages, places


def _place_of(
    document: dict[str, Any], messages: Mapping[int, SearchedText]
) -> tuple[int, Span] | None:
    text = document["text"].strip()
    places = [
        (index, span)
        for index, message in messages.items()
        for span in message.find(text)
        if len(text) >= _LONG_DOCUMENT or _is_a_passage(message.text, span)
    ]
    if len(places) > 1:
        raise InputError(
            f"The document {document['id']!r} is in the messages {len(places)} times, so a "
            "citation could mean either: keep one."
        )
    return places[0] if places else None


def _is_a_passage(message: str, span: Span) -> bool:
    """Whether a part of a message stands apart from the rest, as a pasted document does."""
    start, end = span
    is_the_whole_turn = not regex.search(r"\w", message[:start] + message[end:])
    if is_the_whole_turn and len(message.split()) < _SENTENCE:
        return False
    before = message[max(0, start - 20) : start]
    return bool(_BEFORE_A_PASSAGE.search(before) and _AFTER_A_PASSAGE.match(message, end))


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
    """A prompt or a conversation, with the parts of it that may be cited.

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
    """The user's arguments as a `Sourced`, and the reply, which may be the last message."""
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
