"""The `cite` command: from one prompt, or a file of them, to a table and a page."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, replace
from typing import Any, NamedTuple

import pandas as pd

from locos_tl.errors import InputError, counted
from locos_tl.io.assembly import BRIEF_LEAD_IN, asking, assemble
from locos_tl.io.fields import Fields, as_text, is_blank, require_in_prompt, structured, text_of
from locos_tl.io.files import PathLike, digest, write_text
from locos_tl.io.rows import Expected
from locos_tl.io.sources import ReadOptions, open_rows
from locos_tl.jobs.migrations import Earlier
from locos_tl.model.running.cached_batch import Batching
from locos_tl.plots.tokens import page
from locos_tl.retrieval.citing.citations import Citations, Cited
from locos_tl.retrieval.citing.cite import CiteOptions, Citer, chosen_heads
from locos_tl.retrieval.citing.sources import Sourced, sourced
from locos_tl.retrieval.citing.support import SupportProbe, probe_for
from locos_tl.retrieval.uses.asking import Context
from locos_tl.runs.ledger import resumable
from locos_tl.runs.model_choice import ModelChoice
from locos_tl.runs.opening import Run
from locos_tl.runs.output import Output
from locos_tl.runs.runner import Runner

_REPLY_FIELDS = ("reply", "response", "answer")
_EXPECTED = Expected(
    lambda names: (
        bool(names & {"prompt", "messages"})
        or ("question" in names and bool(names & {"context", "documents"}))
    ),
    "messages, or prompt, or question with context or documents; and optionally reply",
)
_PRINTED = 3


class Item(NamedTuple):
    where: str
    asked: Sourced
    reply: str | None


@contextmanager
def _at(where: str) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        raise InputError(f"{where}: {error}") from None


def item(
    where: str, prompt: Any, reply: str | None, context: Context | None, documents: Any = None
) -> Item:
    return Item(where, *sourced(prompt, reply, context, documents))


def read_items(path: str, options: ReadOptions) -> list[Item]:
    name, rows, _ = open_rows(path, _EXPECTED, options)
    items = []
    for where, fields in rows:
        with _at(where):
            items.append(_row_item(where, fields))
    if not items:
        raise InputError(f"{name} holds no prompts: each row needs {_EXPECTED.fields}.")
    return items


def _row_item(where: str, fields: Fields) -> Item:
    replies = [fields[name] for name in _REPLY_FIELDS if not is_blank(fields.get(name))]
    reply = as_text(replies[0], "reply") if replies else None
    context = None if is_blank(fields.get("context")) else structured(fields["context"])
    if not isinstance(context, list) and context is not None:
        context = as_text(fields["context"], "context")
    documents = None if is_blank(fields.get("documents")) else structured(fields["documents"])
    if not is_blank(fields.get("messages")):
        messages = structured(fields["messages"])
        if not isinstance(messages, list):
            raise InputError("messages must be a list, each with a role and a content.")
        return item(where, messages, reply, context, documents or None)
    if documents is not None and is_blank(fields.get("prompt")):
        return item(where, asking(text_of(fields, "question")), reply, context, documents)
    if "prompt" in fields or "question" not in fields:
        text_of(fields, "prompt")  # refuses an empty one; a prompt is used with its white space
        prompt = as_text(fields["prompt"], "prompt")
        require_in_prompt(fields, "question", prompt)
        return item(where, prompt, reply, context, documents)
    if not context:
        raise InputError(f"No context: each row needs {_EXPECTED.fields}.")
    passages = [
        as_text(x, "context") for x in (context if isinstance(context, list) else [context])
    ]
    question = asking(text_of(fields, "question"))
    prompt, (start, _) = assemble("\n\n".join(passages), question, BRIEF_LEAD_IN)
    spans = []
    for passage in passages:
        spans.append((start, start + len(passage)))
        start += len(passage) + len("\n\n")
    return item(where, prompt, reply, spans if isinstance(context, list) else spans[0])


class _Text(NamedTuple):
    text: str

    def save(self, path: PathLike) -> None:
        write_text(path, self.text)


class Citing(NamedTuple):
    heads: list[str] | None
    options: CiteOptions
    support: SupportProbe | None


def run_citing(
    items: list[Item],
    how: Citing,
    choice: ModelChoice,
    output: Output,
    progress: bool,
) -> None:
    heads, options, support = how
    content = digest(repr([one[1:] for one in items]))  # but for where each row is
    settings: dict[str, Any] = {
        "command": "cite",
        **choice.recorded(),
        "prompts": content,
        "heads": heads,
    }
    earlier = Earlier(output.folder)
    settings = earlier.with_its_prompts(settings, [one.asked.text for one in items])
    files = ["citations.csv", "citations.html", "citations.jsonl"]
    settings["support"] = support and digest(repr([support.weights.tolist(), support.threshold]))
    run = Run(output, choice.load, settings | asdict(options), files, asdict(CiteOptions()))
    citer = Citer(
        run.tokenizer, chosen_heads(run.view, heads), options, probe_for(run.view, support)
    )

    requests = []
    for where, asked, reply in items:  # none should wait for its turn to be refused
        with _at(where):  # a reply that is typed, or kept in a cell, has lost the space before it
            requests.append(citer.request("The prompt", asked, reply, as_written=False))
    prompts = [replace(x.prompt, label=one.where) for x, one in zip(requests, items, strict=True)]

    def cite(index: int, batching: Batching) -> Cited:
        with _at(items[index].where):
            return citer.cite(requests[index], batching)[0]

    def inputs(index: int) -> list[Any]:
        return [items[index].asked, options, citer.probe and citer.probe.bias]

    with run.claimed() as journal, resumable(journal, None):
        results, _ = Runner(None, None, progress).map(
            "citing", run.view, prompts, cite, inputs=inputs
        )
        found = {index + 1: Citations(cited, run.about) for index, cited in results.items()}
        table = pd.concat({row: x.to_frame() for row, x in found.items()}, names=["prompt"])
        output.keep("citations.csv", table.reset_index("prompt"))
        output.keep(
            "citations.html", _Text(page("Citations", [x.to_html() for x in found.values()]))
        )
        output.keep("citations.jsonl", _Text("".join(f"{x.to_json()}\n" for x in found.values())))
    for citations in list(found.values())[:_PRINTED]:
        output.show(citations)
    output.show(f"Cited {counted(len(found), 'prompt')}: {output.folder / 'citations.html'}")
