"""The picture of one head or MLP: where it looks, and its strongest links."""

from math import ceil
from typing import NamedTuple

import pandas as pd
import plotly.graph_objects as go

from locos_tl.io.display import plain
from locos_tl.plots.figures import BLUE, GREY, RED, blank

_BARS = 5  # in a panel
_MOST_KEYS = 16


class Panel(NamedTuple):
    """Some named numbers, of which the largest are drawn as bars."""

    title: str
    unit: str
    values: pd.Series


def head_figure(name: str, looks: pd.DataFrame | None, panels: list[Panel]) -> go.Figure:
    """The panels two to a row, under the attention that `looks` has for each key, in order."""
    top = int(looks is not None)
    n_rows = top + ceil(len(panels) / 2)
    titles = [panel.title for panel in panels]
    if looks is not None:
        titles.insert(0, f"Where it looks from {next(iter(looks['position']), 'the sink')}")
    figure = blank(name, "Orange is positive, and blue negative", "", "")
    figure.set_subplots(
        n_rows,
        2,
        specs=[[{"colspan": 2}, None]] * top + [[{}, {}]] * (n_rows - top),
        subplot_titles=[plain(title) for title in titles],
        horizontal_spacing=0.18,
        vertical_spacing=0.5 / n_rows,
    )
    if looks is not None:
        strongest = looks[["clean", "corrupted"]].max(axis=1).nlargest(_MOST_KEYS).index
        shown = looks[looks.index.isin(strongest)]
        for run, colour in (("clean", RED), ("corrupted", GREY)):
            keys = [plain(key) for key in shown.index]
            figure.add_bar(
                x=keys, y=shown[run], name=f"{run} prompt", marker_color=colour, row=1, col=1
            )
        figure.update_yaxes(title="attention", row=1, col=1)
    for number, panel in enumerate(panels):
        _draw(figure, panel, {"row": top + 1 + number // 2, "col": 1 + number % 2})
    for unit in {panel.unit for panel in panels}:  # panels of one unit share their scale
        first, *others = (x for x in figure.select_xaxes() if x.title.text == unit)
        for axis in others:
            axis.matches = first.plotly_name.replace("axis", "")
    legend = {"orientation": "h", "x": 1, "xanchor": "right", "y": 0.97, "yref": "container"}
    return figure.update_annotations(font_size=14).update_layout(
        height=100 + 220 * n_rows, legend=legend
    )


def _draw(figure: go.Figure, panel: Panel, place: dict[str, int]) -> None:
    values = panel.values.sort_values(key=abs, ascending=False, kind="stable")[:_BARS]
    values = values[values != 0][::-1]
    figure.add_bar(
        x=values.to_numpy(),
        y=[plain(name) for name in values.index],
        orientation="h",
        marker_color=[RED if value > 0 else BLUE for value in values],
        hovertemplate="%{y}: %{x:.3g}<extra></extra>",
        showlegend=False,
        **place,
    )
    figure.update_xaxes(title={"text": panel.unit, "font_size": 12, "standoff": 4}, **place)
    figure.update_yaxes(type="category", **place)
