"""The picture of a circuit's roles, as a Plotly figure."""

from typing import Any, NamedTuple

import plotly.graph_objects as go

from locos_tl.errors import counted
from locos_tl.io.display import plain
from locos_tl.plots.figures import BLUE, GREY, RED, blank
from locos_tl.plots.graph import COLOURS
from locos_tl.plots.role_layout import LINE, Box, Diagram, Frame, Layout, Point, Route, wrapped

KEY = (
    "An arrow goes into a query (q), keys (k) or values (v). Dashed or blue: against the answer.",
    "A dotted line leads from a token to the heads that look at it. → shows the corrupted prompt.",
)
_MOST_BOXES = 40

# Plotly gives an annotation its index, and a line a class from its `uid`, which lists its boxes.
_LIGHTING = "".join(
    f'.js-plotly-plot:has(.annotation[data-index="{box}"]:hover) '
    f'[class*="traceroute_"]:not([class*="_{box}_"]){{opacity:.1!important}}'
    for box in range(_MOST_BOXES)
)


class LitFigure(go.Figure):
    """A figure that brings a style sheet, by which pointing at a box dims all lines but its own."""

    def to_html(self, *arguments: Any, **options: Any) -> str:
        return super().to_html(*arguments, **_with_lighting(options))

    def write_html(self, *arguments: Any, **options: Any) -> None:
        super().write_html(*arguments, **_with_lighting(options))

    def show(self, *arguments: Any, **options: Any) -> None:
        super().show(*arguments, **_with_lighting(options))
        _light_the_notebook()

    def _ipython_display_(self) -> None:
        super()._ipython_display_()
        _light_the_notebook()


def _with_lighting(options: dict[str, Any]) -> dict[str, Any]:
    script = f"document.head.insertAdjacentHTML('beforeend', `<style>{_LIGHTING}</style>`);"
    return {"post_script": script} | options


def _light_the_notebook() -> None:
    from IPython import display, get_ipython

    if get_ipython():
        display.display({"text/html": f"<style>{_LIGHTING}</style>", "text/plain": ""}, raw=True)


def role_figure(diagram: Diagram, title: str) -> go.Figure:
    layout = Layout(diagram)
    subtitle = "Point at a box for its paths"
    if diagram.left_out:
        subtitle += f". Not drawn: {counted(diagram.left_out, 'head')} in weaker roles"
    figure = LitFigure(blank(title, subtitle, "", ""))
    for box, frame in zip(diagram.boxes, layout.boxes, strict=True):  # first, for their indices
        _draw_box(figure, box, frame)
    for route in layout.routes:
        _draw_route(figure, route)
    labels = labels_of(layout)
    figure.add_scatter(
        x=[label.x for label in labels],
        y=[label.y for label in labels],
        text=[plain(label.text) for label in labels],
        textfont={"color": [label.colour for label in labels], "size": 11},
        mode="text",
        hoverinfo="skip",
        cliponaxis=False,
    )
    bottom = min(label.y for label in labels) - LINE
    figure.update_xaxes(visible=False, fixedrange=True, range=[0, layout.width])
    figure.update_yaxes(visible=False, fixedrange=True, range=[bottom, layout.height])
    return figure.update_layout(
        width=layout.width,
        height=100 + layout.height - bottom,
        margin={"l": 0, "r": 0, "t": 100, "b": 0},
        showlegend=False,
    )


class Label(NamedTuple):
    """A line of text, centred on a point."""

    x: float
    y: float
    text: str
    colour: str = "#555"


def labels_of(layout: Layout) -> list[Label]:
    """All text outside the boxes: the prompt, the layers, and the key."""
    labels = []
    for column, frame in zip(layout.columns, layout.tokens, strict=True):
        n_clean = len(wrapped(column.clean, frame.width))
        lines = [(x, "#111" if number < n_clean else RED) for number, x in enumerate(frame.lines)]
        if column.position and not column.position.endswith(")"):  # or it is named by its token
            lines.append((column.position, "#666"))
        for number, (line, colour) in enumerate(lines):
            labels.append(
                Label(
                    frame.centre[0],
                    -LINE * (number + 0.75) - 4 * (number == len(frame.lines)),
                    line,
                    colour,
                )
            )

    for box, frame in zip(layout.diagram.boxes[1:-1], layout.boxes[1:-1], strict=True):
        layers = dict.fromkeys(f(node.layer for node in box.nodes) for f in (min, max))
        labels.append(Label(24, frame.centre[1], "–".join(map(str, layers))))
    labels.append(Label(24, layout.boxes[-1].centre[1], "layer"))
    below = min(label.y for label in labels) - 2 * LINE
    return labels + [Label(layout.width / 2, below - LINE * i, x) for i, x in enumerate(KEY)]


def colours_of(box: Box) -> tuple[str, str]:
    """The colours of a box's border and of its inside."""
    if box.nodes[0].kind != "head":
        return "#555", "#f1f1f1"
    return (BLUE, "#e3f0f8") if box.share < 0 else (RED, "#fdf0e6")


def described(box: Box) -> str:
    """What pointing at a box says."""
    names = " ".join(map(str, box.nodes))
    if box.nodes[0].kind in ("embed", "logits"):
        return names
    return f"{names}, at {box.position}: {box.share:+.0%} of the gap"


def pen_of(route: Route) -> tuple[str, float, str]:
    """A line's colour, width and dashes."""
    if route.arrow is None:
        return GREY, 1.5, "2px,3px"
    share = route.arrow.share
    colour = COLOURS.get(route.arrow.inputs, "#7b4ea3")
    return colour, 1 + 3.5 * min(1, abs(share)) ** 0.5, "7px,4px" if share < 0 else "solid"


def outline_of(route: Route) -> tuple[list[Point], list[Point]]:
    """The points of a line's shaft, and the corners of its head if it has one."""
    if route.arrow is None:
        return route.points, []
    before, tip = (complex(*point) for point in route.points[-2:])
    back = (6 + pen_of(route)[1]) * (before - tip) / abs(before - tip)
    base, *head = (
        (x.real, x.imag)
        for x in (tip + back, tip, tip + back * (1 + 0.6j), tip + back * (1 - 0.6j))
    )
    return [*route.points[:-1], base], head


def label_of(route: Route) -> Label:
    """The q, k or v beside an arrow's head."""
    (x0, _), (x, y) = route.points[-2:]
    inputs = route.arrow.inputs if route.arrow else ""
    offset = (16, -9) if x0 == x else (17 if x0 > x else -17, 7)
    return Label(x + offset[0], y + offset[1], inputs, pen_of(route)[0])


def _draw_box(figure: go.Figure, box: Box, frame: Frame) -> None:
    border, inside = colours_of(box)
    heading, *rest = map(plain, frame.lines)
    is_a_token = box.nodes[0].kind == "embed"  # whose text is that of the prompt
    figure.add_annotation(
        x=frame.centre[0],
        y=frame.centre[1],
        width=frame.width - 4,
        height=frame.height - 4,
        text=" " if is_a_token else "<br>".join([f"<b>{heading}</b>", *rest]),
        hovertext=plain(described(box)),
        font={"size": 11, "color": "#111"},
        bordercolor=border,
        bgcolor="rgba(0,0,0,0)" if is_a_token else inside,
        showarrow=False,
    )


def _draw_route(figure: go.Figure, route: Route) -> None:
    colour, width, dash = pen_of(route)
    name = f"route_{route.arrow.start if route.arrow else 'look'}_{route.end}_"
    shaft, head = outline_of(route)

    def draw(part: str, points: list[Point], **style: Any) -> None:
        xs, ys = zip(*points, strict=True)
        figure.add_scatter(x=xs, y=ys, uid=name + part, hoverinfo="skip", **style)

    draw("shaft", shaft, mode="lines", line={"color": colour, "width": width, "dash": dash})
    if head:
        draw("head", head, mode="none", fill="toself", fillcolor=colour)
        x, y, text, _ = label_of(route)
        draw("text", [(x, y)], mode="text", text=f"<b>{text}</b>", textfont_color=colour)
