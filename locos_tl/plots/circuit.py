"""A head between what feeds it and the tokens that it writes."""

from collections.abc import Sequence

import pandas as pd
import plotly.graph_objects as go

from locos_tl.io.display import plain
from locos_tl.plots.figures import SERIES, blank

_PORTS = {"query": 0.8, "keys": 0.5, "values": 0.2}  # heights, from 0 to 1
_SENDER_X = 0.07
_PORT_X = 0.52
_HEAD_X = 0.7
_TOKENS_X = 0.92


def circuit(edges: pd.DataFrame, head: str, tokens: Sequence[str]) -> go.Figure:
    """`edges` has a `sender`, a `path` and an `effect`. A dashed edge works against the answer."""
    subtitle = "Numbers: what the metric loses when that edge is corrupted"
    figure = blank(f"The circuit around {head}", subtitle, "", "")
    ordered = edges.sort_values("path", key=lambda paths: -paths.map(_PORTS), kind="stable")
    largest = max(edges["effect"].abs(), default=0) or 1
    colours = dict(zip(_PORTS, SERIES, strict=False))
    for place, edge in enumerate(ordered.itertuples()):
        y = 1 - (place + 0.5) / len(ordered)
        dash = "solid" if edge.effect >= 0 else "dash"
        width = 1 + 7 * abs(edge.effect) / largest
        line = {"color": colours[edge.path], "width": width, "dash": dash}
        _line(figure, (_SENDER_X, y), (_PORT_X, _PORTS[edge.path]), line)
        _box(figure, _SENDER_X, y, f"{edge.sender}  {edge.effect:+.2f}", colours[edge.path])
    for path, y in _PORTS.items():
        _line(figure, (_PORT_X, y), (_HEAD_X, 0.5), {"color": colours[path], "width": 1.5})
        _box(figure, _PORT_X, y, path, colours[path])
    _line(figure, (_HEAD_X, 0.5), (_TOKENS_X, 0.5), {"color": "black", "width": 1.5})
    _box(figure, _HEAD_X, 0.5, f"<b>{head}</b>", "black")
    _box(figure, _TOKENS_X, 0.5, "<br>".join(["writes", *map(plain, map(repr, tokens))]), "black")
    figure.update_xaxes(visible=False, range=[-0.06, 1.04])
    figure.update_yaxes(visible=False, range=[0, 1])
    return figure.update_layout(showlegend=False, height=max(380, 130 + 36 * len(edges)))


def _line(
    figure: go.Figure, start: tuple[float, float], end: tuple[float, float], line: object
) -> None:
    xs, ys = zip(start, end, strict=True)
    figure.add_scatter(x=xs, y=ys, mode="lines", line=line, hoverinfo="skip")


def _box(figure: go.Figure, x: float, y: float, text: str, colour: str) -> None:
    style = {"bgcolor": "white", "bordercolor": colour, "borderpad": 4, "showarrow": False}
    figure.add_annotation(x=x, y=y, text=text, **style)
