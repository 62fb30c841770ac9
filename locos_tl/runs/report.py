"""A report: one HTML page that needs no network. Every text in it is escaped."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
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
    appendix: bool = False  # it comes after the sections that are not

    @cached_property
    def body(self) -> Markup:
        return Markup("\n").join(map(_html, self.items))

    @property
    def folded(self) -> Markup:
        return Markup("<details><summary>{}</summary>{}</details>").format(self.title, self.body)


def _html(item: Any) -> Markup:
    if isinstance(item, Section):
        return item.folded
    if isinstance(item, Figure):
        config = {"displaylogo": False, "responsive": True, "showSendToCloud": False}
        height = item.layout.height
        return Markup(
            item.to_html(config, full_html=False, include_plotlyjs=False, default_height=height)
        )
    if isinstance(item, pd.DataFrame):
        table = item.to_html(
            index=False, border=0, classes="text", na_rep="", float_format="{:.3g}".format
        )
        return Markup(f'<div class="scroll">{table}</div>')
    if isinstance(item, Markup):
        return item
    if isinstance(item, str):
        return Markup(f"<p>{escape(item)}</p>")
    return Markup(item.__html__())


@dataclass(frozen=True)
class Report:
    title: str
    lead: str
    sections: Sequence[Section]
    settings: Mapping[str, Any]
    pending: Sequence[str] = ()  # the titles of sections that are still being computed
    findings: Sequence[str] = ()

    def save(self, path: PathLike) -> None:
        environment = Environment(autoescape=True, undefined=StrictUndefined, trim_blocks=True)
        template = files(__package__).joinpath("report.html.j2").read_text(encoding="utf-8")
        page = environment.from_string(template).render(
            title=self.title,
            lead=self.lead,
            pending=self.pending,
            findings=self.findings,
            sections=sorted(self.sections, key=lambda section: section.appendix),
            settings=Section("Settings", [self._settings_table()]),
            plotly=Markup(get_plotlyjs()),
        )
        write_text(path, page)

    def _settings_table(self) -> pd.DataFrame:
        rows = []
        for name, value in {**self.settings, **library_versions()}.items():
            if isinstance(value, Mapping):
                value = [f"{key} {part!s:.16}" for key, part in value.items()]
            if isinstance(value, (list, tuple)):
                value = ", ".join(map(str, value))
            if value not in (None, ""):
                rows.append((name, str(value)))
        return pd.DataFrame(rows, columns=["setting", "value"])
