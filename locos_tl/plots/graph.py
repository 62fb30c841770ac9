"""The picture of all of a circuit's edges."""

from collections import defaultdict
from typing import NamedTuple, get_args

import numpy as np
import pandas as pd
import plotly.graph_objects as go

from locos_tl.heads import Node, NodeKind
from locos_tl.plots.figures import SERIES, blank

INPUTS = {
    "q": "into a query",
    "k": "into keys",
    "v": "into values",
    "": "into an MLP or the logits",
}
COLOURS = dict(zip(INPUTS, (*SERIES[:3], "#555555"), strict=True))
STRONG = 40  # edges that are drawn in full colour
_ROW_PIXELS = 30
_PER_ROW = 9  # nodes, so that their names fit a narrow page
_LISTED = 5  # edges, each way, when one points at a node

Layout = dict[Node, tuple[float, float]]


class Stroke(NamedTuple):
    width: float
    opacity: float
    input: str
    is_negative: bool


def graph_figure(edges: pd.DataFrame, title: str) -> go.Figure:
    """A circuit's picture. `edges` has two nodes, an `input` and a `score`, strongest first."""
    subtitle = f"The {STRONG} strongest are bold. Dashed: negative. Point at a name for its edges"
    figure = blank(title, subtitle, "", "")
    places = _places_of(edges)
    _draw_edges(figure, edges, places)
    _draw_nodes(figure, edges, places)
    rows = max((y for _, y in places.values()), default=0) + 1
    figure.update_xaxes(visible=False, range=[-0.1, 1.08])
    figure.update_yaxes(visible=False, range=[-0.8, rows - 0.2])
    legend = {"orientation": "h", "y": 0, "yanchor": "top"}
    return figure.update_layout(
        height=max(380, 160 + _ROW_PIXELS * rows), legend=legend, margin_l=10
    )


def _places_of(edges: pd.DataFrame) -> Layout:
    """Where each node is drawn. MLPs stand in a column on the left, beside their layer's heads."""
    by_layer = defaultdict(list)
    for node in dict.fromkeys([*edges["sender"], *edges["receiver"]]):
        by_layer[node.layer].append(node)
    places = {}
    row = 0.0
    for turn, layer in enumerate(sorted(by_layer)):
        nodes = sorted(by_layer[layer], key=lambda x: (get_args(NodeKind).index(x.kind), x.index))
        mlps = [node for node in nodes if node.kind == "MLP"]
        others = [node for node in nodes if node not in mlps]
        for first in range(0, max(1, len(others)), _PER_ROW):
            some = others[first : first + _PER_ROW]
            shift = 0.5 if nodes[0].kind in ("embed", "logits") else (0.3, 0.7, 0.5)[turn % 3]
            for place, node in enumerate(some):
                places[node] = 0.12 + 0.92 * (place + shift) / len(some), row
            row += 1
        places |= dict.fromkeys(mlps, (0.0, row - 0.7))
        row += 0.5
    return places


def _arc(start: tuple[float, float], end: tuple[float, float]) -> np.ndarray:
    """An edge's path. It leaves upward and arrives from below, or swings out between two MLPs."""
    a, d = np.array(start), np.array(end)
    rise = d[1] - a[1]
    swing = -min(0.12, 0.02 * rise) if a[0] == d[0] else 0
    b, c = a + np.array([swing, rise / 3]), d + np.array([swing, -rise / 3])
    t = np.linspace(0, 1, 14)[:, None]
    return ((1 - t) ** 3 * a + 3 * (1 - t) ** 2 * t * b + 3 * (1 - t) * t**2 * c + t**3 * d).round(
        3
    )


def _strokes(edges: pd.DataFrame, places: Layout) -> dict[Stroke, list[np.ndarray]]:
    """The arcs of the edges that look alike. The strong ones come last, and so lie on top."""
    edges = edges.fillna({"score": 0})  # a circuit that was made by hand has none
    largest = max(edges["score"].abs(), default=0) or 1
    arcs = defaultdict(list)
    for rank, edge in enumerate(edges.itertuples()):
        width = 1 + round(5 * (abs(edge.score) / largest) ** 0.5) if rank < STRONG else 0.8
        stroke = Stroke(width, 0.8 if rank < STRONG else 0.14, edge.input, edge.score < 0)
        arcs[stroke].append(_arc(places[edge.sender], places[edge.receiver]))
    return dict(sorted(arcs.items()))


def _strong_nodes(edges: pd.DataFrame) -> set[Node]:
    return {*edges["sender"][:STRONG], *edges["receiver"][:STRONG]}


def _draw_edges(figure: go.Figure, edges: pd.DataFrame, places: Layout) -> None:
    for stroke, arcs in _strokes(edges, places).items():
        x, y = np.concatenate([np.vstack([points, [np.nan, np.nan]]) for points in arcs]).T
        dash = "dash" if stroke.is_negative else "solid"
        figure.add_scatter(
            x=x,
            y=y,
            mode="lines",
            line={"color": COLOURS[stroke.input], "width": stroke.width, "dash": dash},
            opacity=stroke.opacity,
            legendgroup=INPUTS[stroke.input],
            showlegend=False,
            hoverinfo="skip",
        )
    for path, name in INPUTS.items():
        line = {"color": COLOURS[path], "width": 3}
        figure.add_scatter(x=[None], y=[None], mode="lines", line=line, name=name, legendgroup=name)


def _draw_nodes(figure: go.Figure, edges: pd.DataFrame, places: Layout) -> None:
    strong = _strong_nodes(edges)
    for node, (x, y) in places.items():
        own = [edges[edges[end] == node][:_LISTED] for end in ("receiver", "sender")]
        lines = [
            f"{edge.sender} → {edge.receiver} {edge.input}"
            + ("" if pd.isna(edge.score) else f": {edge.score:+.1%} of the gap")
            for edge in pd.concat(own).itertuples()
        ]
        figure.add_annotation(
            x=x,
            y=y,
            text=f"<b>{node}</b>" if node in strong else str(node),
            hovertext="<br>".join(lines),
            font={
                "size": 11 if node in strong else 10,
                "color": "black" if node in strong else "#666",
            },
            bgcolor="white",
            bordercolor="black" if node in strong else "#ccc",
            showarrow=False,
        )
