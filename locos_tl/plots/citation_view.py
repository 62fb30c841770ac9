"""A reply beside its prompt, in which a statement lights up its sources."""

import json
import re
from bisect import bisect_left
from collections.abc import Callable, Sequence
from importlib.resources import files
from itertools import groupby, pairwise
from typing import NamedTuple

from jinja2 import Environment, StrictUndefined
from markupsafe import Markup

from locos_tl.io.spans import Span
from locos_tl.plots.tokens import as_html_text, in_ascii

_HIDDEN = "display:none"
_CODE = "font-family:monospace"
# From a style to the Markdown that asks for it. Links and images stay text, and fetch nothing.
_MARKDOWN = {
    _CODE: re.compile(r"(```\w*\n|`)(?P<text>[^`]+)(```|`)"),
    "font-weight:bold": re.compile(r"(?<![\w*])(\*\*|__)(?P<text>\S(.*?\S)??)\1(?![\w*])"),
    "font-weight:600": re.compile(r"(?m)^#{1,6} +(?P<text>.+)"),
    "font-style:italic": re.compile(r"(?<![\w*])([*_])(?P<text>[^\s*_](.*?[^\s*_])??)\1(?![\w*])"),
}


class Statement(NamedTuple):
    span: Span
    scores: list[float]  # of every source
    cited: list[int]  # none if it is unsupported
    support: float
    drop: float | None


class Sources(NamedTuple):
    prompt: str
    spans: Sequence[Span]
    documents: Sequence[str]  # the name of each source's, if there are any


def _pieces(
    text: str, spans: Sequence[Span], as_html: Callable[[int, int], Markup]
) -> list[tuple[Markup, list[int]]]:
    """The text, cut at both ends of every span, and the spans that each piece lies in."""
    cuts = sorted({0, len(text), *(end for span in spans for end in span)})
    pieces: list[tuple[Markup, list[int]]] = [(as_html(a, b), []) for a, b in pairwise(cuts)]
    for index, (start, end) in enumerate(spans):
        for _, inside in pieces[bisect_left(cuts, start) : bisect_left(cuts, end)]:
            inside.append(index)
    return pieces


def _from_markdown(reply: str, spans: Sequence[Span]) -> list[tuple[Markup, list[int]]]:
    """The reply's pieces with their emphasis and code shown as such, and the marks hidden."""
    styles: list[set[str]] = [set() for _ in reply]
    for style, pattern in _MARKDOWN.items():
        for match in pattern.finditer(reply):
            if not styles[match.start()] & {_CODE, _HIDDEN}:
                for index in range(*match.span()):
                    is_inside = match.start("text") <= index < match.end("text")
                    styles[index].add(style if is_inside else _HIDDEN)

    def styled(start: int, end: int) -> Markup:
        html = Markup()
        for own, run in groupby(range(start, end), lambda index: sorted(styles[index])):
            text = as_html_text("".join(reply[index] for index in run))
            html += (
                Markup('<span style="{}">{}</span>').format(";".join(own), text) if own else text
            )
        return html

    return _pieces(reply, spans, styled)


def view(
    sources: Sources, reply: str, statements: Sequence[Statement], unit: str, notes: Sequence[str]
) -> str:
    """With scripts off, each statement still has the numbers of its sources, or its mark."""
    folder = files(__package__)
    source = folder.joinpath("citation_view.html.j2").read_text(encoding="utf-8")
    template = Environment(autoescape=True, undefined=StrictUndefined).from_string(source)
    cited = sorted({index for statement in statements for index in statement.cited})
    pieces = _pieces(sources.prompt, sources.spans, lambda a, b: as_html_text(sources.prompt[a:b]))
    last_piece = {index: place for place, (_, inside) in enumerate(pieces) for index in inside}
    marks: list[list[int]] = [[] for _ in pieces]
    for index in cited:
        marks[last_piece[index]].append(index)
    highest = max(max(statement.scores) for statement in statements)
    data = {
        "statements": [statement._asdict() for statement in statements],
        "documents": {index: sources.documents[index] for index in cited if sources.documents},
        "highest": highest if highest > 0 else 1,
        "unit": unit,
    }
    html = template.render(
        data=json.dumps(data),
        reply=_from_markdown(reply, [statement.span for statement in statements]),
        statements=statements,
        notes=notes,
        prompt=pieces,
        marks=marks,
        script=Markup(folder.joinpath("citation_view.js").read_text(encoding="utf-8")),
    )
    return in_ascii(html)
