"""The `cite` command: from one prompt, or a file of them, to a table and a page."""

from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import pandas as pd

from locos_tl.citing.citations import Citations, Cited
from locos_tl.citing.cite import CiteOptions, Citer, chosen_heads
from locos_tl.citing.sources import Sourced, sourced, transcript
from locos_tl.citing.support import SupportProbe, probe_for
from locos_tl.data.own_format import id_of
from locos_tl.errors import InputError, as_list, counted, located
from locos_tl.io.files import digest
from locos_tl.io.rows import (
    Expected,
    Fields,
    as_text,
    is_blank,
    require_in_prompt,
    structured,
    text_of,
)
from locos_tl.io.sources import ReadOptions, open_rows, read_options
from locos_tl.io.text import BRIEF_LEAD_IN, asking, assemble, shifted
from locos_tl.jobs.job import Findings, Job, Stage, load_chosen
from locos_tl.jobs.migrations import Earlier
from locos_tl.jobs.options import CitingOptions
from locos_tl.model.running.batch import Batching
from locos_tl.plots.views import page
from locos_tl.runs.runner import Runner
from locos_tl.uses.steering import Context, context_spans, is_one_part

# The names that a row's fields may have, of which the first that is there counts.
_REPLY_FIELDS = ("reply", "response", "output", "completion", "generation", "answer")
_DOCUMENT_FIELDS = (
    "documents",
    "docs",
    "contexts",
    "retrieved_contexts",
    "passages",
    "sources",
    "ctxs",
)
_SYSTEM_FIELDS = ("system", "system_prompt")
_EXPECTED = Expected(
    lambda names: (
        bool(names & {"prompt", "messages"})
        or ("question" in names and bool(names & {"context", *_DOCUMENT_FIELDS}))
    ),
    "messages, or prompt, or question with context or documents; and optionally reply",
)
_PRINTED = 3
_FILES = ("citations.csv", "citations.html", "citations.jsonl")


class CiteRow(NamedTuple):
    where: str
    asked: Sourced
    reply: str | None
    id: str | None = None


def item(
    where: str, prompt: Any, reply: str | None, context: Context | None, documents: Any = None
) -> CiteRow:
    return CiteRow(where, *sourced(prompt, reply, context, documents))


def read_items(path: str, options: ReadOptions) -> list[CiteRow]:
    name, rows, _ = open_rows(path, _EXPECTED, options)
    items = []
    for where, fields in rows:
        with located(where):
            items.append(_row_item(where, fields)._replace(id=id_of(fields)))
    if not items:
        raise InputError(f"{name} holds no prompts: each row needs {_EXPECTED.fields}.")
    return items


def _row_item(where: str, fields: Fields) -> CiteRow:
    reply = _first_text(fields, _REPLY_FIELDS)
    system = _first_text(fields, _SYSTEM_FIELDS)
    documents = _documents(fields)
    context = None if is_blank(fields.get("context")) else structured(fields["context"])
    if not isinstance(context, list) and context is not None:
        context = as_text(fields["context"], "context")

    prompt: Any
    if not is_blank(fields.get("messages")):
        prompt = structured(fields["messages"])
        if not isinstance(prompt, list):
            raise InputError("messages must be a list, each with a role and a content.")
    elif documents is not None and is_blank(fields.get("prompt")):
        prompt = asking(text_of(fields, "question"))
    elif "prompt" in fields or "question" not in fields:
        text_of(fields, "prompt")  # refuses an empty one; a prompt is used with its white space
        prompt = as_text(fields["prompt"], "prompt")
        require_in_prompt(fields, "question", prompt)
    else:
        prompt, context = _question_on(context, text_of(fields, "question"))

    if system and isinstance(prompt, str):
        context = _in_a_transcript(context, prompt, system)
        prompt = [{"role": "user", "content": prompt}]
    if system and prompt[:1] != [{"role": "system", "content": system}]:
        prompt = [{"role": "system", "content": system}, *prompt]
    return item(where, prompt, reply, context, documents)


def _first_text(fields: Fields, names: tuple[str, ...]) -> str | None:
    given = [name for name in names if not is_blank(fields.get(name))]
    return as_text(fields[given[0]], given[0]) if given else None


def _documents(fields: Fields) -> Any:
    """A row's documents. Those that have no id are numbered from 1."""
    given = [name for name in _DOCUMENT_FIELDS if not is_blank(fields.get(name))]
    if len(given) > 1:
        raise InputError(f"Both {given[0]} and {given[1]} could be the documents: keep one.")
    if not given:
        return None
    listed = structured(fields[given[0]])
    documents = []
    for number, one in enumerate(listed if isinstance(listed, list) else [listed], 1):
        one = {"text": one} if isinstance(one, str) else one
        documents.append({"id": number, **one} if isinstance(one, dict) else one)
    return documents


def _question_on(context: Any, question: str) -> tuple[str, Context]:
    """A prompt with the context and the question, and where the context is in it."""
    if not context:
        raise InputError(f"No context: each row needs {_EXPECTED.fields}.")
    passages = [as_text(passage, "context") for passage in as_list(context)]
    prompt, (start, _) = assemble("\n\n".join(passages), asking(question), BRIEF_LEAD_IN)
    spans = []
    for passage in passages:
        spans.append((start, start + len(passage)))
        start += len(passage) + len("\n\n")
    return prompt, spans if isinstance(context, list) else spans[0]


def _in_a_transcript(context: Context | None, prompt: str, system: str) -> Context | None:
    """Where a prompt's context is, once that prompt is the user's turn after a system message."""
    if context is None:
        return None
    _, starts = transcript(
        [{"role": "system", "content": system}, {"role": "user", "content": prompt}]
    )
    spans = [shifted(span, starts[1]) for span in context_spans(prompt, context)]
    return spans[0] if is_one_part(context) else spans


def _items_of(file: str | None, options: CitingOptions) -> list[CiteRow]:
    if (file is None) == (options.prompt is None):
        raise InputError("Give either a file of prompts or --prompt.")
    if file is None:
        context = options.context
        sources = context[0] if context and len(context) == 1 else context or None
        return [item("--prompt", options.prompt or "", options.reply, sources)]
    if options.reply is not None or options.context:
        raise InputError("--reply and --context go with --prompt: give the file such columns.")
    return read_items(file, read_options(options))


def run_citing(out: Path, file: str | None, options: CitingOptions) -> None:
    how = CiteOptions(
        options.chat,
        options.gradient,
        options.verify,
        options.max_new_tokens,
        options.thinking_budget,
    )
    items = _items_of(file, options)
    heads = options.heads.split(",") if options.heads else None
    support = SupportProbe.load(options.support) if options.support else None

    content = digest(repr([(one.asked, one.reply) for one in items]))
    settings = {"command": "cite", **options.model_settings(), "prompts": content, "heads": heads}
    settings = Earlier(out).with_its_prompts(settings, [one.asked.text for one in items])
    settings["support"] = support and digest(repr([support.weights.tolist(), support.threshold]))
    load = partial(load_chosen, options)
    job = Job(out, load, settings | asdict(how), _FILES, asdict(CiteOptions()))

    citer = Citer(job.tokenizer, chosen_heads(job.view, heads), how, probe_for(job.view, support))
    requests = []
    for where, asked, reply, _ in items:  # none should wait for its turn to be refused
        # A reply that is typed, or kept in a cell, has lost the space before it.
        with located(where):
            requests.append(citer.request("The prompt", asked, reply, as_written=False))
    prompts = [replace(x.prompt, label=one.where) for x, one in zip(requests, items, strict=True)]

    def cite(index: int, batching: Batching) -> Cited:
        with located(items[index].where):
            return citer.cite(requests[index], batching)[0]

    def inputs(index: int) -> list[Any]:
        return [items[index].asked, how, citer.probe and citer.probe.bias]

    def cite_all() -> Findings:
        results = Runner(job.model, progress=options.progress).map("citing", prompts, cite, inputs)
        found = {i + 1: Citations(cited, job.about, id=items[i].id) for i, cited in results.items()}
        table = pd.concat({row: x.to_frame() for row, x in found.items()}, names=["prompt"])
        table = table.reset_index("prompt")
        if any(one.id for one in items):
            table.insert(1, "id", [found[row].id for row in table["prompt"]])
        html = page("Citations", [x.to_html() for x in found.values()])
        lines = "".join(f"{x.to_json()}\n" for x in found.values())
        done = f"Cited {counted(len(found), 'prompt')}: {out / 'citations.html'}"
        files = dict(zip(_FILES, (table, html, lines), strict=True))
        return Findings(files, [*list(found.values())[:_PRINTED], done])

    job.run([Stage("cite", "Citations", cite_all, _FILES)])
