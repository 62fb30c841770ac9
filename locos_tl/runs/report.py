"""A report: one HTML page that needs no network. Every text in it is escaped."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from importlib.resources import files
from typing import Any

import pandas as pd
from jinja2 import Environment, StrictUndefined
from markupsafe import Markup, escape
from plotly.graph_objects import Figure
from plotly.offline import get_plotlyjs

from locos_tl.io.files import PathLike, write_text
from locos_tl.io.versions import library_versions


@dataclass(frozen=True)
class Section:
    """Items are paragraphs, results, figures, tables, `Markup`, or sections, which are folded."""

    title: str
    items: Sequence[Any]


def _html(item: Any) -> Markup:
    if isinstance(item, Section):
        body = Markup("\n").join(map(_html, item.items))
        return Markup("<details><summary>{}</summary>{}</details>").format(item.title, body)
    if isinstance(item, Figure):
        config, height = {"displaylogo": False, "responsive": True}, item.layout.height
        return Markup(
            item.to_html(config, full_html=False, include_plotlyjs=False, default_height=height)
        )
    if isinstance(item, pd.DataFrame):
        table = item.to_html(
            index=False, border=0, classes="text", na_rep="", float_format="{:.3g}".format
        )
        return Markup(f'<div class="scroll">{table}</div>')
    if isinstance(item, str):
        return item if isinstance(item, Markup) else Markup(f"<p>{escape(item)}</p>")
    return Markup(item._repr_html_())


def write_page(
    path: PathLike, title: str, lead: str, sections: Sequence[Section], settings: Mapping[str, Any]
) -> None:
    rows = [
        (name, ", ".join(map(str, value)) if isinstance(value, (list, tuple)) else str(value))
        for name, value in {**settings, **library_versions()}.items()
        if value not in (None, "", [], {})
    ]
    environment = Environment(autoescape=True, undefined=StrictUndefined, trim_blocks=True)
    environment.filters["html"] = _html
    template = files(__package__).joinpath("report.html.j2").read_text(encoding="utf-8")
    page = environment.from_string(template).render(
        title=title,
        lead=lead,
        sections=sections,
        settings=Section("Settings", [pd.DataFrame(rows, columns=["setting", "value"])]),
        plotly=Markup(get_plotlyjs()),
    )
    write_text(path, page)
