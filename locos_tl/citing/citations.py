"""`Citations`, the result of `cite`: the sources of any span of a reply, as a table or a view."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, TypedDict

import pandas as pd
import torch
from jaxtyping import Float
from plotly.graph_objects import Figure
from torch import Tensor
from torch.nn.functional import pad

from locos_tl.citing.sources import Document, DocumentId
from locos_tl.citing.support import CAVEAT, LEAST_SHARE, NEXT_TO_NOTHING, Evidence, SupportProbe
from locos_tl.data.trial import is_span
from locos_tl.errors import InputError, excerpt
from locos_tl.io.display import Result, Summary, with_origin
from locos_tl.io.files import PathLike, require_suffix, write_text
from locos_tl.io.text import Span
from locos_tl.model.view.identity import ModelInfo
from locos_tl.plots import figures
from locos_tl.plots.views import Sources, Statement, citation_view, page
from locos_tl.scoring.tracing import sum_by_span

_MOST_CITED = 3
_NEAR_THE_LARGEST = 1 / 2  # of the largest win, that a source needs to be cited beside the best

SourceScores = Float[Tensor, "statement source"]

_SOURCES_PLOTTED = 30
_OFFSETS = ["statement_start", "statement_end", "source_start", "source_end"]
_COLUMNS = ["statement", "rank", "source", "score", *_OFFSETS, "document", "support"]
_JSON = {"format": "locos_tl.citations", "version": 1}
_MEANINGS = {
    "probe": "a probe's probability that the sources support the statement",
    "share": "the share of the statement's logits that comes from the sources, with no probe",
}


class Judged(TypedDict):
    """Statements, as JSON values. One that is unsupported has nothing in `cited`."""

    statements: list[Span]
    scores: list[list[float]]
    support: list[float]
    cited: list[list[int]]
    support_method: str
    threshold: float


@dataclass(frozen=True)
class Trace:
    by_step: Float[Tensor, "step source"]
    evidence: Evidence
    probe: SupportProbe | None
    questions: list[int]  # sources that are never cited

    def scores(self, spans: list[Span]) -> SourceScores:
        return sum_by_span(self.by_step.T, self.evidence.reply, spans).T

    def judged(self, spans: list[Span], scores: SourceScores) -> Judged:
        share = self.evidence.share(spans)
        if self.probe is None:
            support, threshold = share, LEAST_SHARE
            is_supported = share >= threshold
        else:
            support, threshold = self.probe(self.evidence.features(spans)), self.probe.threshold
            is_supported = (support >= threshold) & (share >= NEXT_TO_NOTHING)
        can_be_cited = torch.ones(scores.shape[1])
        can_be_cited[self.questions] = 0
        if not can_be_cited.any():
            support = torch.zeros_like(support)
        cited = []
        for span, own, is_cited in zip(spans, scores, is_supported, strict=True):
            by_step = self.by_step[list(self.evidence.reply.tokens_in(span))]
            cited.append(
                best_sources(own * can_be_cited, by_step * can_be_cited) if is_cited else []
            )
        return Judged(
            statements=spans,
            scores=scores.tolist(),
            support=support.tolist(),
            cited=cited,
            support_method="share" if self.probe is None else "probe",
            threshold=threshold,
        )


def best_sources(
    scores: Float[Tensor, " source"], by_step: Float[Tensor, "step source"]
) -> list[int]:
    """The sources to cite: the one with the best score, and up to two that explain some token.

    A source *wins* a token if it writes more toward it than any other source does. One that only
    gathers a little from many tokens wins none, or none by much, and is beside the point.
    """
    most = by_step.amax(1, keepdim=True)
    largest_win = pad(by_step * (by_step == most), (0, 0, 0, 1)).amax(0)
    explains = largest_win >= _NEAR_THE_LARGEST * largest_win.max()
    best, *others = scores.argsort(descending=True, stable=True).tolist()
    chosen = [best, *(index for index in others if explains[index])]
    return [index for index in chosen[:_MOST_CITED] if scores[index] > 0]


class Cited(Judged):
    """The data behind `Citations`, as JSON values. `owners` gives each source's document."""

    prompt: str
    reply: str
    sources: list[Span]
    documents: list[Document]
    owners: list[int]
    drops: list[float] | None
    gradient: bool


class Excerpt(str):
    """A part of a text that knows where it is: it equals `text[start:end]`.

    A source also has the id of its `document`, if there are documents.
    """

    start: int
    end: int
    document: DocumentId | None = None


def _excerpt(text: str, span: Span) -> Excerpt:
    part = Excerpt(text[span[0] : span[1]])
    part.start, part.end = span
    return part


class Citations(Result):
    """The result of `cite`: the sources of each statement of a reply. A notebook shows `to_html`.

    Attributes:
        prompt: Your text, or a transcript of your messages, with any documents that were put in.
        statements: The reply's sentences, and `sources` the prompt's. Each is a `str` that also
            has its `start` and `end` in the `reply` or in the `prompt`.
        scores: What heads write from each source toward each statement.
        support: For each statement; higher where it is better supported. Below `threshold` it gets
            no citation. `support_method` is "probe", or "share" for the score without labels.
        cited: Each statement's sources, best first. One with none is marked as unsupported.
        drops: With `verify`, the log-probability that each statement loses without the sources
            that are cited for it.
    """

    def __init__(
        self, cited: Cited, meta: ModelInfo, trace: Trace | None = None, id: str | None = None
    ) -> None:
        self.meta = meta
        self.id = id  # of its row, in a file of prompts
        self.prompt = cited["prompt"]
        self.reply = cited["reply"]
        self.statements = [_excerpt(self.reply, span) for span in cited["statements"]]
        self.sources = [_excerpt(self.prompt, span) for span in cited["sources"]]
        self._documents = [Document(*cited["documents"][owner]) for owner in cited["owners"]]
        for source, document in zip(self.sources, self._documents, strict=False):
            source.document = document.id
        self.scores: Float[Tensor, "statement source"] = torch.tensor(cited["scores"])
        self.support: Float[Tensor, " statement"] = torch.tensor(cited["support"])
        self.support_method = cited["support_method"]
        self.threshold = cited["threshold"]
        self.cited = [[self.sources[index] for index in own] for own in cited["cited"]]
        self.drops = cited["drops"]
        self._values = cited
        self._trace = trace
        self._unit = "nats" if cited["gradient"] else "logits"

    def _origin(self) -> str:
        return super()._origin() + (f", on the row {self.id}" if self.id else "")

    def span(self, start: int, end: int) -> "Citations":
        """The citations of `reply[start:end]`, taken as one statement. It runs no model."""
        if self._trace is None:
            raise InputError("With gradient=True only whole statements are traced: leave it out.")
        if not is_span((start, end)) or not 0 <= start < end <= len(self.reply):
            raise InputError(
                f"({start!r}, {end!r}) is no span of a reply of {len(self.reply)} characters: give "
                "start < end, counted from 0."
            )
        spans = [(int(start), int(end))]
        cited = self._values.copy()
        cited.update({**self._trace.judged(spans, self._trace.scores(spans)), "drops": None})
        return Citations(cited, self.meta, self._trace)

    def to_frame(self) -> pd.DataFrame:
        """A table with a row for each statement and source that is cited for it, from `rank` 1;
        with their offsets, the `score`, the `document`, the statement's `support`, and with
        `verify` its `drop`. An unsupported statement has one row, with no source.
        """
        rows = []
        for index, statement in enumerate(self.statements):
            row: dict[str, object] = {"statement": str(statement)}
            row |= {"statement_start": statement.start, "statement_end": statement.end}
            row["support"] = float(self.support[index])
            if self.drops:
                row["drop"] = self.drops[index]
            for rank, number in enumerate(self._values["cited"][index], 1):
                source = self.sources[number]
                own = {"rank": rank, "source": str(source), "document": source.document}
                own |= {"source_start": source.start, "source_end": source.end}
                rows.append(row | own | {"score": float(self.scores[index, number])})
            if not self.cited[index]:
                rows.append(row)
        frame = pd.DataFrame(rows, columns=_COLUMNS + (["drop"] if self.drops else []))
        frame["document"] = pd.Series([row.get("document") for row in rows], dtype=object)
        return frame.astype(dict.fromkeys(["rank", "source_start", "source_end"], "Int64"))

    def to_json(self) -> str:
        """One line of JSON, with each statement, its support and its citations."""
        statements = []
        for index, statement in enumerate(self.statements):
            numbers = self._values["cited"][index]
            statements.append(
                {
                    "text": statement,
                    "start": statement.start,
                    "end": statement.end,
                    "support": self._values["support"][index],
                    "supported": bool(numbers),
                    "citations": [self._citation(index, number) for number in numbers],
                }
                | ({"drop": self.drops[index]} if self.drops else {})
            )
        about: dict[str, Any] = {"id": self.id} if self.id else {}
        about |= {"model": self.meta.get("model"), "unit": self._unit}
        if "hooks" in self.meta:
            about["hooks"] = self.meta["hooks"]
        about |= {"support_method": self.support_method, "caveat": CAVEAT}
        whole = {"threshold": self.threshold, "reply": self.reply, "statements": statements}
        return json.dumps({**_JSON, **about, **whole})

    def _citation(self, statement: int, number: int) -> dict[str, Any]:
        """One citation. Its offsets count in its document's text, or else in the prompt."""
        source = self.sources[number]
        span: Span | None = (source.start, source.end)
        title = None
        if self._documents:
            span = self._documents[number].own_span(self.prompt, (source.start, source.end))
            title = self._documents[number].title
        start, end = span or (None, None)
        return {
            "text": source,
            "document": source.document,
            "title": title,
            "start": start,
            "end": end,
            "score": self._values["scores"][statement][number],
        }

    @with_origin
    def plot(self) -> Figure:
        """A heat map of every statement against the 30 strongest sources, in their order."""
        strongest = self.scores.amax(0).argsort(descending=True)[:_SOURCES_PLOTTED]
        shown = sorted(strongest.tolist())
        table = pd.DataFrame(
            self.scores[:, shown].T.numpy(),
            index=[f"{i + 1}. {excerpt(self.sources[i], 40)}" for i in shown],
            columns=[f"{i + 1}. {excerpt(text, 20)}" for i, text in enumerate(self.statements)],
        )
        table = table.rename_axis(index="source", columns="statement")
        title = "What each source writes toward each statement"
        figure = figures.matrix(table, title, "", self._unit, signed=True)
        return figure.update_layout(height=max(320, 200 + 22 * len(shown)))

    def to_html(self) -> str:
        """An offline view. Pointing at a statement, or Tab, lights up its sources."""
        values = self._values
        drops: Sequence[float | None] = self.drops or [None] * len(self.statements)
        columns = (
            values["statements"],
            values["scores"],
            values["cited"],
            values["support"],
            drops,
        )
        statements = [Statement(*row) for row in zip(*columns, strict=True)]
        names = [f"{x.title} ({x.id})" if x.title else str(x.id) for x in self._documents]
        sources = Sources(self.prompt, values["sources"], names)
        notes = [self._support_note(), self._origin()]
        return citation_view(sources, self.reply, statements, self._unit, notes)

    def _support_note(self) -> str:
        meaning = _MEANINGS[self.support_method]
        rule = f"below {self.threshold:.2f}, or if they write next to nothing toward it"
        return f"Support is {meaning}. It is marked as unsupported {rule}. {CAVEAT}"

    def save(self, path: PathLike) -> None:
        """Write the view as a page of its own."""
        require_suffix(path, "a web page", (".html", ".htm"), "to_frame() gives a table")
        write_text(path, page("Citations", [self.to_html()]))

    def _repr_html_(self) -> str:
        return self.to_html()

    def _summary(self) -> Summary:
        table = self.to_frame()
        table["statement"] = [excerpt(text, 40) for text in table["statement"]]
        table["source"] = ["unsupported" if pd.isna(x) else excerpt(x, 50) for x in table["source"]]
        table["document"] = ["" if name is None else str(name) for name in table["document"]]
        table.loc[table["rank"].fillna(1) > 1, "statement"] = ""
        notes = [f"score: what heads write from the source toward the statement, in {self._unit}."]
        notes.append(self._support_note())
        if self.drops:
            notes.append("drop: the log-probability that it loses without its cited sources.")
        hidden = ["rank", *_OFFSETS] + ([] if self._documents else ["document"])
        return Summary("Sources of the reply", table.drop(columns=hidden), notes)
