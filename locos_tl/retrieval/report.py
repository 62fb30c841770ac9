"""One HTML page with every result of a run. It needs no network."""

from collections.abc import Mapping
from importlib.resources import files
from typing import Any

from jinja2 import Environment, StrictUndefined
from markupsafe import Markup
from plotly.graph_objects import Figure
from plotly.offline import get_plotlyjs

from locos_tl.head_scores import HeadScores
from locos_tl.retrieval.curve import AblationCurve
from locos_tl.retrieval.scoring import Scores, library_versions


def _figure(figure: Figure) -> Markup:
    config = {"displaylogo": False, "responsive": True}
    return Markup(
        figure.to_html(
            full_html=False, include_plotlyjs=False, config=config, default_height="420px"
        )
    )


def render(
    scores: Scores,
    lead: HeadScores,
    curve: AblationCurve | None,
    example: str | None,
    settings: Mapping[str, Any],
) -> str:
    """`lead` is the ranking that the page is about, and `example` an attribution's HTML."""
    environment = Environment(autoescape=True, undefined=StrictUndefined, trim_blocks=True)
    environment.filters["figure"] = _figure
    environment.filters["summary"] = lambda result: Markup(result._repr_html_())
    template = files(__package__).joinpath("report.html.j2").read_text(encoding="utf-8")
    return environment.from_string(template).render(
        scores=scores,
        lead=lead,
        curve=curve,
        example=example and Markup(example),
        settings={**settings, **library_versions()},
        plotly=Markup(get_plotlyjs()),
    )
