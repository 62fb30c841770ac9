"""HTML views of text: tokens coloured by a number, and a reply beside the sources that it cites."""

import json
import re
from base64 import b64encode
from bisect import bisect_left
from collections.abc import Callable, Mapping, Sequence
from importlib.resources import files
from itertools import groupby, pairwise
from typing import NamedTuple

import numpy as np
from jaxtyping import Float
from jinja2 import Environment, StrictUndefined
from markupsafe import Markup, escape
from plotly.colors import hex_to_rgb

from locos_tl.io.text import Span
from locos_tl.plots.figures import BLUE, RED

Values = Float[np.ndarray, "choice step token"]

_PAGE = Markup(
    '<!DOCTYPE html>\n<html lang="en"><meta charset="utf-8"><title>{}</title>'
    '<meta name="viewport" content="width=device-width, initial-scale=1">'
    '<link rel="icon" href="data:,"><body style="max-width:60rem;margin:2rem auto;padding:0 1rem">'
    "{}</body></html>\n"
)

_HIDDEN = "display:none"
_CODE = "font-family:monospace"
# From a style to the Markdown that asks for it. Links and images stay text, and fetch nothing.
_MARKDOWN = {
    _CODE: re.compile(r"(```\w*\n|`)(?P<text>[^`]+)(```|`)"),
    "font-weight:bold": re.compile(r"(?<![\w*])(\*\*|__)(?P<text>\S(.*?\S)??)\1(?![\w*])"),
    "font-weight:600": re.compile(r"(?m)^#{1,6} +(?P<text>.+)"),
    "font-style:italic": re.compile(r"(?<![\w*])([*_])(?P<text>[^\s*_](.*?[^\s*_])??)\1(?![\w*])"),
}


def _packed(values: Values) -> dict[str, object]:
    """The values as float16, relative to each row's largest: a quarter of their size in JSON."""
    scales = np.maximum(np.abs(values).max(-1, keepdims=True), 1e-30)
    data = b64encode((values / scales).astype("<f2").tobytes()).decode()
    return {"scales": scales.ravel().tolist(), "data": data}


class Menus(NamedTuple):
    """What the reader can choose from."""

    measures: Mapping[str, Values]  # each has a row for every one of `heads`
    heads: Sequence[str]
    steps: Sequence[str]
    answer: str  # what all the steps write toward
    step: int | None  # the one that is chosen at first


def as_html_text(text: str) -> Markup:
    """The text escaped for HTML, with carriage returns that a browser leaves alone."""
    return escape(text).replace("\r", Markup("&#13;"))


def in_ascii(html: str) -> str:
    """HTML in ASCII alone. A fragment has no charset of its own, and this suits any."""
    return html.encode("ascii", "xmlcharrefreplace").decode()


def page(title: str, views: Sequence[str]) -> str:
    return str(_PAGE.format(title, Markup("<br>\n".join(views))))


def token_view(tokens: Sequence[str], needle: Sequence[bool], menus: Menus, note: str) -> str:
    """Text coloured by a number for each token. It opens on the first measure and head, at the
    chosen step or else averaged over steps. With scripts off it stays as first drawn.

    The colour scale leaves out the first token, which is a sink in most models.
    """
    first = next(iter(menus.measures.values()))[0]
    values = first.mean(0) if menus.step is None else first[menus.step]
    limit = float(np.abs(values[1:]).max(initial=0)) or 1.0

    def colour(value: float) -> str:
        return "rgba({},{},{},{:.2f})".format(
            *hex_to_rgb(RED if value > 0 else BLUE), 0.8 * min(1, abs(value) / limit)
        )

    folder = files(__package__)
    template = Environment(autoescape=True, undefined=StrictUndefined).from_string(
        folder.joinpath("tokens.html.j2").read_text(encoding="utf-8")
    )
    data = {
        "colours": [hex_to_rgb(BLUE), hex_to_rgb(RED)],
        "measures": [_packed(x) for x in menus.measures.values()],
        "signed": [bool((x < 0).any()) for x in menus.measures.values()],
    }
    html = template.render(
        note=note,
        data=json.dumps(data),
        menus=menus,
        legend=[(f"{limit * x:.3g}", colour(limit * x)) for x in (-1, -0.5, 0, 0.5, 1)],
        tokens=[
            (as_html_text(text), colour(x), inside, not text.strip("\r\n") and bool(text))
            for text, x, inside in zip(tokens, values.tolist(), needle, strict=True)
        ],
        script=Markup(folder.joinpath("tokens.js").read_text(encoding="utf-8")),
    )
    return in_ascii(html)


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


def citation_view(
    sources: Sources, reply: str, statements: Sequence[Statement], unit: str, notes: Sequence[str]
) -> str:
    """A reply beside its prompt, in which a statement lights up its sources. With scripts off, each
    statement still has the numbers of its sources, or its mark.
    """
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
