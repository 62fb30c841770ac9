"""Values drawn on Sudoku boards."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
import plotly.graph_objects as go
from jaxtyping import Float
from plotly.subplots import make_subplots

from locos_tl.io.display import plain
from locos_tl.plots.figures import DIVERGING, NO_UPLOAD

_COLUMNS = 4
_TICKS = {
    "dtick": 1,
    "showgrid": False,
    "zeroline": False,
    "constrain": "domain",
    "tickfont_size": 10,
}


def boards(
    panels: Mapping[str, Float[np.ndarray, " cell"]],
    box: tuple[int, int],
    title: str,
    name: str,
    *,
    signed: bool = False,
    top: float | None = None,
    text: str | None = None,
) -> go.Figure:
    """A board for each panel, on one colour scale. `text` has a character to write in each cell."""
    n = box[0] * box[1]
    columns = min(_COLUMNS, len(panels))
    rows = math.ceil(len(panels) / columns)
    figure = make_subplots(
        rows,
        columns,
        subplot_titles=[plain(name) for name in panels],
        horizontal_spacing=0.04,
        vertical_spacing=0.22 / rows,
    )
    labels = np.array([cell.strip(".") for cell in text or "." * n * n]).reshape(n, n)
    edges = []
    for index, values in enumerate(panels.values()):
        place = {"row": index // columns + 1, "col": index % columns + 1}
        axis = str(index + 1) if index else ""  # Plotly's axes are x, x2, x3, …
        figure.add_heatmap(
            z=values.reshape(n, n),
            text=labels,
            texttemplate="%{text}",
            coloraxis="coloraxis",
            xgap=1,
            ygap=1,
            hovertemplate="r%{y}c%{x}: %{z:.3g}<extra></extra>",
            **place,
        )
        figure.update_yaxes(range=[n - 0.4, -0.6], scaleanchor=f"x{axis}", **place)
        edges += _box_edges(box, axis)
    figure.update_xaxes(range=[-0.6, n - 0.4], **_TICKS)
    figure.update_yaxes(**_TICKS)
    figure.update_annotations(font_size=13)
    limit = top or float(np.nan_to_num(np.abs(list(panels.values()))).max()) or 1.0
    return figure.update_layout(
        template="plotly_white",
        title=plain(title),
        shapes=edges,
        modebar_remove=NO_UPLOAD,
        coloraxis={
            "cmin": -limit if signed else 0,
            "cmax": limit,
            "colorscale": DIVERGING if signed else "Blues",
            "colorbar": {"title": name, "thickness": 14},
        },
        height=130 + rows * (200 if columns > 2 else 280),
        margin={"l": 40, "r": 20, "t": 90, "b": 40},
    )


def _box_edges(box: tuple[int, int], axis: str) -> list[dict[str, Any]]:
    """A dark line on a white one, which shows on light cells and on dark."""
    height, width = box
    edges = []
    for line in ({"color": "white", "width": 5}, {"color": "black", "width": 1.5}):
        for down, across in np.ndindex(width, height):
            edges.append(
                {
                    "type": "rect",
                    "xref": f"x{axis}",
                    "yref": f"y{axis}",
                    "line": line,
                    "x0": across * width - 0.5,
                    "x1": (across + 1) * width - 0.5,
                    "y0": down * height - 0.5,
                    "y1": (down + 1) * height - 0.5,
                }
            )
    return edges
