"""Plotly figures. Plotly reads tags in text, so every name is escaped."""

from collections.abc import Collection, Mapping, Sequence
from itertools import cycle
from typing import Any

import numpy as np
import pandas as pd
import plotly.graph_objects as go
from jaxtyping import Float
from plotly.colors import hex_to_rgb
from torch import Tensor

from locos_tl.io.display import plain
from locos_tl.maths.statistics import spearman

# Okabe and Ito's palette, which stays distinct under colour blindness.
RED = "#d55e00"
BLUE = "#0072b2"
GREY = "#8a8f98"
SERIES = (RED, BLUE, "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#000000")
DIVERGING = [(0, "#053061"), (0.3, "#67a9cf"), (0.5, "#f7f7f7"), (0.7, "#ef8a62"), (1, "#67001f")]

NO_UPLOAD = ["sendChartToCloud"]  # the button that would send the user's data to Plotly
_LABEL_SIZE = np.array([0.08, 0.06])  # of a head's name, as a share of the plot

Grid = Float[np.ndarray, "layer head"]


def blank(title: str, subtitle: str, x: str, y: str) -> go.Figure:
    return go.Figure().update_layout(
        template="plotly_white",
        title={"text": plain(title), "subtitle": {"text": plain(subtitle)}},
        xaxis_title=plain(x),
        yaxis_title=plain(y),
        height=420,
        modebar_remove=NO_UPLOAD,
        margin={"l": 60, "r": 20, "t": 80, "b": 50},
    )


def _names(grid: Grid) -> list[str]:
    return [f"L{layer}H{head}" for layer, head in np.ndindex(grid.shape)]


def whole_ticks(count: int) -> dict[str, Any]:
    return {"tick0": 0, "dtick": max(1, round(count / 16)), "zeroline": False}


def _band(figure: go.Figure, x: pd.Series, rows: pd.DataFrame, colour: str, group: str) -> None:
    figure.add_scatter(
        x=[*x, *x[::-1]],
        y=[*rows["high"], *rows["low"][::-1]],
        mode="none",
        fill="toself",
        fillcolor="rgba({},{},{},0.1)".format(*hex_to_rgb(colour)),
        hoverinfo="skip",
        legendgroup=group,
        showlegend=False,
    )


def head_map(
    values: Grid, name: str, note: str = "", unit: str = "head", *, signed: bool = True
) -> go.Figure:
    """A heat map whose neutral colour is zero; or, for values with no sign, from least to most."""
    limit = float(np.nanmax(np.abs(values))) or 1.0
    figure = blank(f"{name} by {unit}", note, "layer", unit)
    figure.add_heatmap(
        z=values.T,
        **({"zmin": -limit, "zmid": 0, "zmax": limit} if signed else {}),
        colorscale=DIVERGING if signed else "Viridis",
        colorbar={"title": "score" if signed else "", "thickness": 14},
        xgap=1,
        ygap=1,
        hoverongaps=False,
        hovertemplate=f"layer %{{x}}, {unit} %{{y}}: %{{z:.4g}}<extra></extra>",
    )
    figure.update_xaxes(showgrid=False, **whole_ticks(values.shape[0]))
    return figure.update_yaxes(showgrid=False, **whole_ticks(values.shape[1]))


def layer_profile(values: Grid, profile: pd.DataFrame, name: str) -> go.Figure:
    """Heads as dots, under each layer's mean and its band."""
    figure = blank(f"{name} by layer", "Band: 95% interval over trials", "layer", "score")
    figure.add_scatter(
        x=np.indices(values.shape)[0].ravel(),
        y=values.ravel(),
        text=_names(values),
        name="one head",
        mode="markers",
        marker={"color": GREY, "size": 5, "opacity": 0.7},
        hovertemplate="%{text}: %{y:.4g}<extra></extra>",
    )
    _band(figure, profile["layer"], profile, RED, "mean")
    figure.add_scatter(
        x=profile["layer"],
        y=profile["score"],
        name="layer mean",
        legendgroup="mean",
        line_color=RED,
        mode="lines",
    )
    return figure.update_xaxes(**whole_ticks(len(values)))


def head_scatter(
    first: Float[Tensor, "layer head"],
    second: Float[Tensor, "layer head"],
    x_name: str,
    y_name: str,
) -> go.Figure:
    """One method against another, a dot a head. Each method's best heads are labelled."""
    present = ~first.isnan()  # a layer with no heads is NaN
    heads = present.nonzero().tolist()
    names = [f"L{layer}H{head}" for layer, head in heads]
    points = np.stack([first[present].numpy(), second[present].numpy()], axis=1)
    rho = spearman(first[present], second[present])
    subtitle = "" if np.isnan(rho) else f"Spearman ρ = {rho:.2f} over {len(heads)} heads"
    figure = blank(f"{y_name} against {x_name}", subtitle, x_name, y_name)
    figure.add_scatter(
        x=points[:, 0],
        y=points[:, 1],
        text=names,
        mode="markers",
        marker={
            "color": [layer for layer, _ in heads],
            "colorscale": "Viridis",
            "colorbar": {"title": "layer", "thickness": 14},
            "size": 7,
        },
        hovertemplate="%{text}: %{x:.4g}, %{y:.4g}<extra></extra>",
    )
    best = [*np.argsort(-points[:, 1])[:6], *np.argsort(-points[:, 0])[:3]]
    _label(figure, points, {index: names[index] for index in best})
    return figure


def _label(figure: go.Figure, points: Float[np.ndarray, "point 2"], names: dict[int, str]) -> None:
    """Name some points, each on a side where the label covers no dot and no other label."""
    dots = points / np.maximum(np.ptp(points, axis=0), 1e-12)
    labels = np.empty((0, 2))
    for index, name in names.items():
        for side in np.array([(0, 1), (0, -1), (1, 0), (-1, 0)]):
            centre = dots[index] + side * _LABEL_SIZE * 0.8
            covers_a_dot = (np.abs(dots - centre) < _LABEL_SIZE * 0.7).all(axis=1).any()
            covers_a_label = (np.abs(labels - centre) < _LABEL_SIZE).all(axis=1).any()
            if not (covers_a_dot or covers_a_label):
                labels = np.vstack([labels, centre])
                x, y = points[index].tolist()
                shifts = {"xshift": 26 * int(side[0]), "yshift": 12 * int(side[1])}
                figure.add_annotation(x=x, y=y, text=name, showarrow=False, **shifts)
                break


def curves(
    frame: pd.DataFrame,
    title: str,
    subtitle: str,
    x_name: str,
    y_name: str,
    *,
    controls: Collection[str] = (),
    levels: Mapping[str, float] | None = None,
) -> go.Figure:
    """A line with a band for each name. The columns are, in order: name, x, y, low, high.

    Controls are grey, and `levels` are horizontal lines. The first line is thicker, so that it
    shows under another with the same values.
    """
    frame = frame.set_axis(["name", "x", "y", "low", "high"], axis=1)
    figure = blank(title, subtitle, x_name, y_name)
    colours = cycle(SERIES)
    dashes = cycle(("dash", "dot", "dashdot", "longdash"))
    symbols = cycle(("square", "diamond", "triangle-up", "x", "circle-open"))
    lines = list(frame.groupby("name", sort=False))
    colour_of = {name: GREY if name in controls else next(colours) for name, _ in lines}
    for name, rows in lines:  # all bands first, so that none is painted over a line
        _band(figure, rows["x"], rows, colour_of[name], name)
    for name, rows in lines:
        hover = "%{y:.3f}"
        if rows[["low", "high"]].notna().all(axis=None):
            hover += " [%{customdata[0]:.3f}, %{customdata[1]:.3f}]"
        figure.add_scatter(
            x=rows["x"],
            y=rows["y"],
            customdata=rows[["low", "high"]],
            name=plain(name),
            legendgroup=name,
            mode="lines+markers" if len(rows) < 40 else "lines",
            line={
                "color": colour_of[name],
                "dash": next(dashes) if name in controls else "solid",
                "width": 4 if colour_of[name] == RED else 2,
            },
            marker={"symbol": next(symbols), "size": 8} if name in controls else None,
            hovertemplate=hover,
        )
    xs = sorted(set(frame["x"]))
    for (name, level), dash in zip((levels or {}).items(), cycle(("solid", "dash"))):
        line = {"color": "black", "width": 1, "dash": dash}
        figure.add_scatter(x=[xs[0], xs[-1]], y=[level] * 2, name=name, mode="lines", line=line)
    few = len(xs) < 12 and pd.api.types.is_integer_dtype(frame["x"])
    figure.update_layout(legend_itemwidth=45, showlegend=True, hovermode="x unified")
    return figure.update_xaxes(tickvals=xs if few else None, zeroline=False)


def dots(
    frame: pd.DataFrame, title: str, subtitle: str, x_name: str, level: float | None = None
) -> go.Figure:
    """A row of dots with error bars for each label. The columns: series, label, x, low, high."""
    frame = frame.set_axis(["series", "label", "x", "low", "high"], axis=1)
    figure = blank(title, subtitle, x_name, "")
    for colour, (series, rows) in zip(cycle(SERIES), frame.groupby("series", sort=False)):
        figure.add_scatter(
            x=rows["x"],
            y=rows["label"].map(plain),
            error_x={
                "array": rows["high"] - rows["x"],
                "arrayminus": rows["x"] - rows["low"],
                "width": 0,
            },
            name=plain(series),
            mode="markers",
            marker={"color": colour, "size": 8},
            orientation="h",
            hovertemplate="%{y}: %{x:.3f}",
        )
    if level is not None:
        figure.add_vline(x=level, line={"color": "black", "width": 1})
    figure.update_layout(scattermode="group", height=max(300, 150 + 16 * len(frame)))
    return figure.update_yaxes(autorange="reversed", type="category", automargin=True)


def matrix(
    table: pd.DataFrame, title: str, subtitle: str, name: str, *, signed: bool = False
) -> go.Figure:
    """A labelled heat map: from 0 to at least 1, or `signed` about zero. The axes take the table's
    names."""
    figure = blank(title, subtitle, table.columns.name or "", table.index.name or "")
    limit = float(np.nan_to_num(table.abs().max().max())) or 1.0
    figure.add_heatmap(
        z=table.to_numpy(),
        x=[plain(str(label)) for label in table.columns],
        y=[plain(str(label)) for label in table.index],
        zmin=-limit if signed else 0,
        zmax=limit if signed else max(limit, 1),
        colorscale=DIVERGING if signed else "Blues",
        colorbar={"title": name, "thickness": 14},
        texttemplate="%{z:.2f}" if table.size <= 100 and table.shape[1] <= 16 else None,
        xgap=1,
        ygap=1,
        hoverongaps=False,
        hovertemplate="%{y}, %{x}: %{z:.3g}<extra></extra>",
    )
    figure.update_xaxes(type="category", showgrid=False, automargin=True)
    return figure.update_yaxes(
        type="category", showgrid=False, autorange="reversed", automargin=True
    )


def token_bars(
    tokens: Sequence[str], values: Sequence[float], needle: Sequence[bool], subtitle: str
) -> go.Figure:
    """φ along the prompt, the needle in colour."""
    figure = blank("φ by position", subtitle, "token position", "φ")
    for name, inside, colour in (("needle", True, RED), ("elsewhere", False, GREY)):
        at = [i for i, flag in enumerate(needle) if flag == inside]
        figure.add_bar(
            x=at,
            y=[values[i] for i in at],
            hovertext=[plain(tokens[i]) for i in at],
            name=name,
            marker={"color": colour, "line": {"color": colour, "width": 1}},
            hovertemplate="%{x} %{hovertext}: %{y:.4g}<extra></extra>",
        )
    return figure.update_layout(barmode="overlay")
