"""A user's messages and documents: checking them, and finding each document or putting it in."""

from collections import Counter
from collections.abc import Mapping, Sequence
from numbers import Integral
from typing import Any

import regex

from locos_tl.data.matching import SearchedText
from locos_tl.errors import InputError
from locos_tl.io.spans import Span, shifted
from locos_tl.model.text.template import Message
from locos_tl.retrieval.uses.asking import checked_text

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


def checked_messages(messages: Sequence[Any]) -> list[Message]:
    """Copies, each with a known role and with text as its content."""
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
    """Copies, each with an id of its own and a text."""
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
    """Whether a part of a message stands apart, as a pasted document does and a user's word not."""
    start, end = span
    is_the_whole_turn = not regex.search(r"\w", message[:start] + message[end:])
    if is_the_whole_turn and len(message.split()) < _SENTENCE:
        return False
    before = message[max(0, start - 20) : start]
    return bool(_BEFORE_A_PASSAGE.search(before) and _AFTER_A_PASSAGE.match(message, end))
