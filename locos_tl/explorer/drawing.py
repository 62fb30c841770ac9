"""The explorer's two pictures, as SVG. Whatever has `data-head` can be clicked."""

from collections.abc import Collection
from html import escape

import numpy as np
import pandas as pd
from plotly.colors import hex_to_rgb, label_rgb, sample_colorscale

from locos_tl.heads import Head
from locos_tl.plots import graph
from locos_tl.plots.figures import DIVERGING, Grid

_WIDTH = 860
_NARROWEST = 620  # that a caption needs
_LEFT = 44
_TOP = 20
_ROW = 26  # of the graph
_SCALE = [[at, label_rgb(hex_to_rgb(colour))] for at, colour in DIVERGING]


def _svg(width: float, height: float, label: str, parts: list[str]) -> str:
    return (
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {width:.0f} {height:.0f}" '
        f'width="{width:.0f}" role="group" aria-label="{escape(label)}" '
        'font-family="system-ui,sans-serif" font-size="11" text-anchor="middle" '
        f'style="max-width:100%;background:#fff">{"".join(parts)}</svg>'
    )


def head_map(
    values: Grid, caption: str, chosen: Head | None = None, ablated: Collection[Head] = ()
) -> str:
    """Layers run from left to right. A layer with no heads is NaN, and stays blank."""
    n_layers, n_heads = values.shape
    cell = min(28, (_WIDTH - _LEFT) / n_layers, 420 / n_heads)
    limit = float(np.nanmax(np.abs(values))) or 1.0
    bottom = _TOP + n_heads * cell
    parts = []
    for layer, index in np.argwhere(~np.isnan(values)).tolist():
        head = Head(layer, index)
        [colour] = sample_colorscale(_SCALE, float(0.5 + values[head] / (2 * limit)))
        x, y = _LEFT + layer * cell, _TOP + index * cell
        outline = ' stroke="#111" stroke-width="2"' if head == chosen else ""
        parts.append(
            f'<rect data-head="{head}" role="button" x="{x:.1f}" y="{y:.1f}" '
            f'width="{cell - 2:.1f}" height="{cell - 2:.1f}" fill="{colour}"{outline}>'
            f"<title>{head}: {values[head]:.3g}</title></rect>"
        )
        if head in ablated:
            parts.append(f'<text x="{x + cell / 2 - 1:.1f}" y="{y + cell / 2 + 3:.1f}">✕</text>')
    for layer in range(0, n_layers, max(1, round(22 / cell))):
        parts.append(f'<text x="{_LEFT + (layer + 0.45) * cell:.1f}" y="14">{layer}</text>')
    for index in range(0, n_heads, max(1, round(16 / cell))):
        parts.append(f'<text x="30" y="{_TOP + (index + 0.62) * cell:.1f}">{index}</text>')
    parts.append('<text x="20" y="14">layer</text>')
    parts.append(f'<text transform="translate(12 {bottom / 2 + 10:.0f}) rotate(-90)">head</text>')
    lines = [
        *caption.split("\n"),
        f"From blue, {-limit:.3g}, through white, 0, to red, {limit:.3g}.",
    ]
    for number, line in enumerate(lines, 1):
        at = f'x="{_LEFT}" y="{bottom + 15 * number:.0f}"'
        parts.append(f'<text {at} text-anchor="start" fill="#444">{escape(line)}</text>')
    return _svg(
        max(_NARROWEST, _LEFT + n_layers * cell),
        bottom + 15 * len(lines) + 6,
        "The map of heads",
        parts,
    )


def circuit_graph(edges: pd.DataFrame) -> str:
    """The same picture as `Circuit.plot`, which would need all of Plotly in the browser."""
    places = graph.places_of(edges)
    height = _ROW * (max((y for _, y in places.values()), default=0) + 2)

    def pixels(x: float, y: float) -> tuple[int, int]:
        return round((x + 0.1) / 1.18 * _WIDTH), round(height - (y + 1.3) * _ROW)

    parts = []
    for stroke, arcs in graph.strokes(edges, places).items():
        path = "".join("M" + "L".join("{},{}".format(*pixels(*p)) for p in arc) for arc in arcs)
        parts.append(
            f'<path d="{path}" fill="none" stroke="{graph.COLOURS[stroke.input]}" '
            f'stroke-width="{stroke.width}" opacity="{stroke.opacity}" '
            f'stroke-dasharray="{"8 5" if stroke.is_negative else "none"}"/>'
        )
    strong = graph.strong_nodes(edges)
    for node, place in places.items():
        x, y = pixels(*place)
        colour = "#111" if node in strong else "#888"
        button = f' data-head="{node}" role="button"' if node.kind == "head" else ""
        parts.append(
            f'<rect{button} x="{x - 24}" y="{y - 8}" width="48" height="16" fill="#fff" '
            f'stroke="{colour}"/><text x="{x}" y="{y + 4}" fill="{colour}">{node}</text>'
        )
    for number, (path, name) in enumerate(graph.INPUTS.items()):
        at = f'x="{120 + 190 * number}" y="{height - 4:.0f}"'
        parts.append(f'<text {at} fill="{graph.COLOURS[path]}">━ {name}</text>')
    return _svg(_WIDTH, height, "The circuit", parts)
