"""Values drawn on Sudoku boards."""

from collections.abc import Mapping

import numpy as np
import plotly.graph_objects as go
from jaxtyping import Float
from plotly.subplots import make_subplots

from locos_tl.plots.figures import DIVERGING, plain

_COLUMNS = 4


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
    n, columns = box[0] * box[1], min(_COLUMNS, len(panels))
    rows = -(-len(panels) // columns)
    figure = make_subplots(
        rows,
        columns,
        subplot_titles=[plain(x) for x in panels],
        horizontal_spacing=0.04,
        vertical_spacing=0.22 / rows,
    )
    limit = top or float(np.nan_to_num(np.abs(list(panels.values()))).max()) or 1.0
    labels = np.array([x.strip(".") for x in text or "." * n * n]).reshape(n, n)
    edges = []
    for index, values in enumerate(panels.values()):
        place, axis = (
            {"row": index // columns + 1, "col": index % columns + 1},
            str(index + 1) * bool(index),
        )
        hover = "r%{y}c%{x}: %{z:.3g}<extra></extra>"
        figure.add_heatmap(
            z=values.reshape(n, n),
            text=labels,
            texttemplate="%{text}",
            coloraxis="coloraxis",
            xgap=1,
            ygap=1,
            hovertemplate=hover,
            **place,
        )
        figure.update_yaxes(range=[n - 0.45, -0.55], scaleanchor=f"x{axis}", **place)
        for y, x in np.ndindex(box[1], box[0]):
            corners = {
                "x0": x * box[1] - 0.5,
                "x1": (x + 1) * box[1] - 0.5,
                "y0": y * box[0] - 0.5,
                "y1": (y + 1) * box[0] - 0.5,
            }
            edges.append(
                {
                    "type": "rect",
                    "xref": f"x{axis}",
                    "yref": f"y{axis}",
                    "line_width": 1.5,
                    **corners,
                }
            )
    ticks = {
        "dtick": 1,
        "showgrid": False,
        "zeroline": False,
        "constrain": "domain",
        "tickfont_size": 10,
    }
    figure.update_xaxes(range=[-0.55, n - 0.45], **ticks).update_yaxes(**ticks)
    scale = {"cmin": -limit * signed, "cmax": limit, "colorscale": DIVERGING if signed else "Blues"}
    return figure.update_annotations(font_size=13).update_layout(
        template="plotly_white",
        title=plain(title),
        shapes=edges,
        coloraxis={**scale, "colorbar": {"title": name, "thickness": 14}},
        height=130 + rows * (200 if columns > 2 else 280),
        margin={"l": 40, "r": 20, "t": 90, "b": 40},
    )
