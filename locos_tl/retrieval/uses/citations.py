"""The result of `cite`: its table, its figure and its view."""

from typing import TypedDict

import pandas as pd
import torch
from jaxtyping import Float
from plotly.graph_objects import Figure
from torch import Tensor

from locos_tl.errors import excerpt
from locos_tl.io.display import Result, Summary, with_origin
from locos_tl.io.files import PathLike, require_suffix, write_text
from locos_tl.io.spans import Span
from locos_tl.model.view.identity import ModelInfo
from locos_tl.plots import citation_view, figures
from locos_tl.plots.tokens import page

_MOST_CITED = 3
_LEAST_SHARE = 1 / 3  # of the best source's score, that another needs to be cited beside it
_SOURCES_PLOTTED = 30
_COLUMNS = "statement rank source score statement_start statement_end source_start source_end"


class Cited(TypedDict):
    """All that a citation is, as JSON values."""

    prompt: str
    reply: str
    statements: list[Span]
    sources: list[Span]
    scores: list[list[float]]
    drops: list[float] | None
    gradient: bool


class Excerpt(str):
    """A part of a text that knows where it is: it equals `text[start:end]`."""

    start: int
    end: int


def _excerpt(text: str, span: Span) -> Excerpt:
    part = Excerpt(text[span[0] : span[1]])
    part.start, part.end = span
    return part


def cited_sources(scores: Float[Tensor, " source"]) -> list[int]:
    """The best source and up to two that come near it; none if no source writes toward it."""
    best = scores.argsort(descending=True, stable=True)[:_MOST_CITED].tolist()
    return [index for index in best if scores[index] > max(0, _LEAST_SHARE * float(scores.max()))]


class Citations(Result):
    """Where each statement of a reply came from. A notebook shows `to_html`.

    Attributes:
        statements: The reply's sentences, and `sources` the prompt's. Each is a `str` that also
            has its `start` and `end` in the `reply` or in the `prompt`.
        scores: What heads write from each source toward each statement.
        drops: With `verify`, the log-probability that each statement loses without the sources
            that are cited for it.
    """

    def __init__(self, cited: Cited, meta: ModelInfo) -> None:
        self.meta = meta
        self.prompt = cited["prompt"]
        self.reply = cited["reply"]
        self.statements = [_excerpt(self.reply, span) for span in cited["statements"]]
        self.sources = [_excerpt(self.prompt, span) for span in cited["sources"]]
        self.scores: Float[Tensor, "statement source"] = torch.tensor(cited["scores"])
        self.drops = cited["drops"]
        self._unit = "nats" if cited["gradient"] else "logits"

    def to_frame(self) -> pd.DataFrame:
        """A row for each statement and source that is cited for it, from `rank` 1; with their
        offsets, the `score`, and with `verify` the statement's `drop`."""
        rows = []
        for index, statement in enumerate(self.statements):
            row: dict[str, object] = {"statement": str(statement)}
            row |= {"statement_start": statement.start, "statement_end": statement.end}
            if self.drops:
                row["drop"] = self.drops[index]
            cited = cited_sources(self.scores[index])
            for rank, number in enumerate(cited, 1):
                source = self.sources[number]
                own: dict[str, object] = {"rank": rank, "source": str(source)}
                own |= {"source_start": source.start, "source_end": source.end}
                rows.append(row | own | {"score": float(self.scores[index, number])})
            if not cited:
                rows.append(row)
        frame = pd.DataFrame(rows, columns=_COLUMNS.split() + (["drop"] if self.drops else []))
        return frame.astype(dict.fromkeys(["rank", "source_start", "source_end"], "Int64"))

    @with_origin
    def plot(self) -> Figure:
        """Every statement against the sources: the strongest 30, in the prompt's order."""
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
        """Point at a statement, or reach it with Tab, and its sources light up. Works offline."""
        statements = []
        for index, text in enumerate(self.statements):
            statements.append(
                citation_view.Statement(
                    span=(text.start, text.end),
                    scores=self.scores[index].tolist(),
                    cited=cited_sources(self.scores[index]),
                    drop=self.drops[index] if self.drops else None,
                )
            )
        sources = [(source.start, source.end) for source in self.sources]
        return citation_view.view(
            self.prompt, sources, self.reply, statements, self._unit, self._origin()
        )

    def save(self, path: PathLike) -> None:
        """Write the view as a page of its own."""
        require_suffix(path, "a web page", (".html", ".htm"), "to_frame() gives a table")
        write_text(path, page("Citations", [self.to_html()]))

    def _repr_html_(self) -> str:
        return self.to_html()

    def _summary(self) -> Summary:
        table = self.to_frame().drop(columns=_COLUMNS.split()[4:])
        table["statement"] = [excerpt(text, 40) for text in table["statement"]]
        table["source"] = [excerpt(text, 50) for text in table["source"].fillna("")]
        table.loc[table["rank"].fillna(1) > 1, "statement"] = ""
        notes = [f"score: what heads write from the source toward the statement, in {self._unit}."]
        if self.drops:
            notes.append("drop: the log-probability that it loses without its cited sources.")
        return Summary("Sources of the reply", table.drop(columns="rank"), notes)
