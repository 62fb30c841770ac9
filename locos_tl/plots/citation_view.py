"""A reply beside its prompt, in which a statement lights up its sources."""

import json
from collections.abc import Sequence
from importlib.resources import files
from itertools import pairwise
from typing import NamedTuple

from jinja2 import Environment, StrictUndefined
from markupsafe import Markup

from locos_tl.plots.tokens import as_html_text

Span = tuple[int, int]

_PAGE = Markup(
    '<!DOCTYPE html>\n<html lang="en"><meta charset="utf-8"><title>Citations</title>'
    '<meta name="viewport" content="width=device-width, initial-scale=1">'
    '<link rel="icon" href="data:,"><body style="max-width:60rem;margin:2rem auto;padding:0 1rem">'
    "{}</body></html>\n"
)


class Statement(NamedTuple):
    span: Span
    scores: list[float]  # of every source
    cited: list[int]
    drop: float | None


def _pieces(text: str, spans: Sequence[Span]) -> list[tuple[Markup, list[int]]]:
    """The text, cut at both ends of every span, and the spans that each piece lies in."""
    cuts = sorted({0, len(text), *(end for span in spans for end in span)})
    pieces = []
    for start, end in pairwise(cuts):
        inside = [i for i, (low, high) in enumerate(spans) if low <= start and end <= high]
        pieces.append((as_html_text(text[start:end]), inside))
    return pieces


def view(
    prompt: str, sources: Sequence[Span], reply: str, statements: Sequence[Statement], unit: str
) -> str:
    """With scripts off, each statement still has the numbers of its sources."""
    folder = files(__package__)
    source = folder.joinpath("citation_view.html.j2").read_text(encoding="utf-8")
    template = Environment(autoescape=True, undefined=StrictUndefined).from_string(source)
    data = [{"scores": x.scores, "cited": x.cited, "drop": x.drop} for x in statements]
    cited = sorted({index for statement in statements for index in statement.cited})
    pieces = _pieces(prompt, sources)
    last_piece = {index: place for place, (_, inside) in enumerate(pieces) for index in inside}
    return template.render(
        data=json.dumps({"statements": data, "unit": unit}),
        reply=_pieces(reply, [statement.span for statement in statements]),
        statements=statements,
        prompt=pieces,
        marks=[[i for i in cited if last_piece[i] == place] for place in range(len(pieces))],
        script=Markup(folder.joinpath("citation_view.js").read_text(encoding="utf-8")),
    )


def page(views: Sequence[str]) -> str:
    return str(_PAGE.format(Markup("<br>\n".join(views))))
