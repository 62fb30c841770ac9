"""The `cite` command: from one prompt, or a file of them, to a table and a page."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict
from typing import NamedTuple

import pandas as pd

from locos_tl.errors import InputError, counted
from locos_tl.io.fields import Fields, as_text, is_blank, structured, text_of
from locos_tl.io.files import PathLike, digest, write_text
from locos_tl.io.grounded import asked as with_question
from locos_tl.io.rows import Expected
from locos_tl.io.sources import ReadOptions, open_rows
from locos_tl.model.check import connect
from locos_tl.model.identity import describe
from locos_tl.model.stream import Batching
from locos_tl.model.text import Codec, Span
from locos_tl.plots import citation_view
from locos_tl.retrieval.data.formats.passages import LEAD_IN
from locos_tl.retrieval.uses.asking import Context, asked, checked_text
from locos_tl.retrieval.uses.citations import Citations, Cited
from locos_tl.retrieval.uses.citing import CiteOptions, Citer, chosen_heads, source_spans
from locos_tl.runs.folder import RunFolder
from locos_tl.runs.model_choice import ModelChoice
from locos_tl.runs.output import Output
from locos_tl.runs.runner import Runner, Text, resumable

_REPLY_FIELDS = ("reply", "response")
_EXPECTED = Expected(
    lambda names: "prompt" in names or {"context", "question"} <= names,
    "prompt, or context and question; and optionally reply",
)
_PRINTED = 3


class Item(NamedTuple):
    where: str
    prompt: str
    reply: str | None
    sources: list[Span]


@contextmanager
def _at(where: str) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        raise InputError(f"{where}: {error}") from None


def item(where: str, prompt: str, reply: str | None, context: Context | None, chat: bool) -> Item:
    """A reply that is typed, or kept in a cell, has lost the space before it."""
    checked_text("prompt", prompt)
    if reply is not None:
        checked_text("reply", reply)
        if not (chat or prompt[-1].isspace() or reply[0].isspace()):
            reply = f" {reply}"
    return Item(where, prompt, reply, source_spans(prompt, context))


def read_items(path: str, options: ReadOptions, chat: bool) -> list[Item]:
    name, rows, _ = open_rows(path, _EXPECTED, options)
    items = []
    for where, fields in rows:
        with _at(where):
            items.append(_row_item(where, fields, chat))
    if not items:
        raise InputError(f"{name} holds no prompts: each row needs {_EXPECTED.fields}.")
    return items


def _row_item(where: str, fields: Fields, chat: bool) -> Item:
    replies = [fields[name] for name in _REPLY_FIELDS if not is_blank(fields.get(name))]
    reply = as_text(replies[0], "reply") if replies else None
    context = None if is_blank(fields.get("context")) else structured(fields["context"])
    if not isinstance(context, list) and context is not None:
        context = as_text(fields["context"], "context")
    if "prompt" in fields or "question" not in fields:
        text_of(fields, "prompt")  # refuses an empty one; a prompt is used with its white space
        return item(where, as_text(fields["prompt"], "prompt"), reply, context, chat)
    if not context:
        raise InputError(f"No context: each row needs {_EXPECTED.fields}.")
    passages = context if isinstance(context, list) else [context]
    prompt = LEAD_IN
    spans = []
    for passage in (as_text(passage, "context") for passage in passages):
        spans.append((len(prompt), len(prompt) + len(passage)))
        prompt += f"{passage}\n\n"
    prompt += with_question("", text_of(fields, "question"))
    return item(where, prompt, reply, spans if isinstance(context, list) else spans[0], chat)


class _Page(NamedTuple):
    views: list[str]

    def save(self, path: PathLike) -> None:
        write_text(path, citation_view.page(self.views))


def run_job(
    items: list[Item],
    heads: list[str] | None,
    options: CiteOptions,
    choice: ModelChoice,
    output: Output,
    progress: bool,
) -> None:
    content = digest(repr([one[1:] for one in items]))  # but for where each row is
    settings = {"command": "cite", **choice.recorded(), "prompts": content, "heads": heads}
    folder = RunFolder(
        output.folder, settings | asdict(options), ["citations.csv", "citations.html"]
    )
    net = connect(choice.load())
    codec = Codec(net)
    citer = Citer(codec, chosen_heads(net, heads), options)

    texts = []
    for one in items:  # no prompt should wait for its turn to be refused
        with _at(one.where):
            texts.append(Text(one.where, asked(codec, one.prompt, options.chat).encoded.tokens))

    def cite(index: int, batching: Batching) -> Cited:
        where, prompt, reply, sources = items[index]
        with _at(where):
            return citer.cite(prompt, reply, sources, batching)

    with folder.claimed(describe(net)) as journal, resumable(journal):
        results, _ = Runner(None, None, progress).map("citing", net, texts, cite)
        found = {index + 1: Citations(cited) for index, cited in results.items()}
        table = pd.concat({row: x.to_frame() for row, x in found.items()}, names=["prompt"])
        output.keep("citations.csv", table.reset_index("prompt"))
        output.keep("citations.html", _Page([x.to_html() for x in found.values()]))
    for citations in list(found.values())[:_PRINTED]:
        output.show(citations)
    output.show(f"Cited {counted(len(found), 'prompt')}: {output.folder / 'citations.html'}")
