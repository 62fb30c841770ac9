"""The explorer's two maps as SVG: all heads, and a circuit's roles.

Whatever has `data-nodes` can be clicked, and stands for the heads or MLPs that it names.
"""

from collections.abc import Iterable
from html import escape

import numpy as np
from plotly.colors import hex_to_rgb, label_rgb, sample_colorscale

from locos_tl.heads import MLP, Head
from locos_tl.plots import role_figure
from locos_tl.plots.figures import DIVERGING, Grid
from locos_tl.plots.role_layout import LINE, NARROW, Box, Diagram, Frame, Layout, Point, Route

_WIDTH = 560  # that the map of all heads fills, if it needs no more
_LEFT = 48
_TOP = 22
_SMALLEST_CELL = 16
_SMALLEST_SCALE = 0.9  # at which text can still be read. A narrower page scrolls
_SCALE = [[at, label_rgb(hex_to_rgb(colour))] for at, colour in DIVERGING]


def _svg(width: float, height: float, label: str, parts: Iterable[str]) -> str:
    return (
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {width:.0f} {height:.0f}" '
        f'width="{width:.0f}" role="group" aria-label="{escape(label)}" '
        'font-family="Arial,Helvetica,sans-serif" font-size="11.5" text-anchor="middle" '
        f'style="max-width:100%;min-width:{_SMALLEST_SCALE * width:.0f}px;background:#fff">'
        f"{''.join(parts)}</svg>"
    )


def _text(x: float, y: float, text: str, more: str = "") -> str:
    return f'<text x="{x:.1f}" y="{y + 4:.1f}" {more}>{escape(text)}</text>'


def _button(nodes: Iterable[object]) -> str:
    return f'data-nodes="{" ".join(map(str, nodes))}" role="button"'


def head_map(values: Grid, parts: set[Head], caption: str) -> str:
    """A square for each head, with the layers from left to right and their MLPs at the bottom."""
    n_layers, n_rows = values.shape
    cell = max(_SMALLEST_CELL, min(30, (_WIDTH - _LEFT) / n_layers, 440 / n_rows))
    limit = float(np.abs(np.nan_to_num(values)).max()) or 1.0
    drawn = []
    for part in sorted(parts):
        value = values[part]
        [colour] = sample_colorscale(_SCALE, float(0.5 + np.nan_to_num(value) / (2 * limit)))
        x, y = (
            _LEFT + part.layer * cell,
            _TOP + part.head % n_rows * cell + 6 * isinstance(part, MLP),
        )
        title = str(part) if np.isnan(value) else f"{part}: {value:.3g}"
        drawn.append(
            f'<rect {_button([part])} x="{x:.1f}" y="{y:.1f}" width="{cell - 2:.1f}" '
            f'height="{cell - 2:.1f}" fill="{colour}" stroke="#ddd"><title>{title}</title></rect>'
        )
    for layer in range(0, n_layers, 1 if cell > 20 else 2):
        drawn.append(_text(_LEFT + (layer + 0.45) * cell, 10, str(layer)))
    for index in range(n_rows - 1):
        drawn.append(_text(_LEFT - 12, _TOP + (index + 0.45) * cell, str(index)))
    bottom = _TOP + n_rows * cell + 6
    drawn += [_text(22, 10, "layer"), _text(_LEFT - 20, bottom - cell / 2, "MLP")]
    drawn.append(f'<text transform="translate(14 {bottom / 2:.0f}) rotate(-90)">head</text>')

    lines = [caption]
    if not np.isnan(values).all():
        lines.append(f"From blue, {-limit:.3g}, through white, 0, to red, {limit:.3g}.")
    for number, line in enumerate(lines, 1):
        drawn.append(_text(4, bottom + LINE * number, line, 'text-anchor="start" fill="#444"'))
    return _svg(max(470, _LEFT + n_layers * cell), bottom + 3 * LINE, "All heads", drawn)


def role_map(diagram: Diagram) -> str:
    """The picture of `Circuit.plot`. Each line lists the indices of its boxes in `data-boxes`."""
    layout = Layout(diagram, NARROW)
    labels = role_figure.labels_of(layout)
    top = layout.height
    drawn = [_route(route, top) for route in layout.routes]
    for number, (box, frame) in enumerate(zip(diagram.boxes, layout.boxes, strict=True)):
        drawn.append(f'<g data-box="{number}">{_box(box, frame, top)}</g>')
    drawn += [_text(x, top - y, text, f'fill="{colour}"') for x, y, text, colour in labels]
    return _svg(layout.width, top - min(label.y for label in labels) + LINE, "The roles", drawn)


def _box(box: Box, frame: Frame, top: float) -> str:
    border, inside = role_figure.colours_of(box)
    kind = box.nodes[0].kind
    upper = top - frame.bottom - frame.height
    drawn = [
        f'<rect {_button(box.nodes)} x="{frame.left:.1f}" y="{upper:.1f}" '
        f'width="{frame.width:.1f}" height="{frame.height}" rx="3" '
        f'fill="{inside}" stroke="{border}">'
        f"<title>{escape(role_figure.described(box))}</title></rect>"
    ]
    names = {str(node) for node in box.nodes}
    for number, line in enumerate([] if kind == "embed" else frame.lines):
        x, y = frame.centre[0], top - frame.centre[1] + LINE * (number + 0.5 - len(frame.lines) / 2)
        if number and kind == "head":
            words = [
                f"<tspan {_button([x])}>{x}</tspan>" if x in names else x for x in line.split()
            ]
            drawn.append(f'<text x="{x:.1f}" y="{y + 4:.1f}">{" ".join(words)}</text>')
        else:
            drawn.append(_text(x, y, line, "" if number else 'font-weight="bold"'))
    return "".join(drawn)


def _route(route: Route, top: float) -> str:
    def listed(points: list[Point]) -> str:
        return " ".join(f"{x:.1f},{top - y:.1f}" for x, y in points)

    colour, width, dash = role_figure.pen_of(route)
    dashes = dash.replace("solid", "none")
    shaft, head = role_figure.outline_of(route)
    label = role_figure.label_of(route)
    boxes = f"{route.arrow.start} {route.end}" if route.arrow else str(route.end)
    return (
        f'<g data-boxes="{boxes}" fill="{colour}"><polyline points="{listed(shaft)}" fill="none" '
        f'stroke="{colour}" stroke-width="{width:.1f}" stroke-dasharray="{dashes}"/>'
        f'<polygon points="{listed(head)}"/>{_text(label.x, top - label.y, label.text)}</g>'
    )


def marked(svg: str, chosen: object, out: Iterable[Head]) -> str:
    """A map that shows the chosen node and those that are taken out, with no page around it."""
    rules = [
        f'[data-nodes="{chosen}"]{{stroke:#111;stroke-width:2}}tspan{{stroke-width:.6!important}}'
    ]
    rules += [f'[data-nodes="{x}"]{{fill:#009e73;text-decoration:line-through}}' for x in out]
    return svg.removesuffix("</svg>") + f"<style>{''.join(rules)}</style></svg>"
