"""Plotly figures. Plotly reads tags in text, so every name is escaped."""

from collections.abc import Collection, Mapping, Sequence
from html import escape
from itertools import cycle
from typing import Any

import numpy as np
import pandas as pd
import plotly.graph_objects as go
from jaxtyping import Float
from plotly.colors import hex_to_rgb

# Okabe and Ito's palette, which stays distinct under colour blindness.
RED, BLUE, GREY = "#d55e00", "#0072b2", "#8a8f98"
_SERIES = (RED, BLUE, "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#000000")
_DIVERGING = [(0, "#053061"), (0.3, "#67a9cf"), (0.5, "#f7f7f7"), (0.7, "#ef8a62"), (1, "#67001f")]

Grid = Float[np.ndarray, "layer head"]


def _text(text: str) -> str:
    return escape(text, quote=False).replace("%{", "%&#123;").replace("$", "&#36;")


def _figure(title: str, subtitle: str, x: str, y: str) -> go.Figure:
    return go.Figure().update_layout(
        template="plotly_white",
        title={"text": _text(title), "subtitle": {"text": _text(subtitle)}},
        xaxis_title=_text(x),
        yaxis_title=_text(y),
        height=420,
        margin={"l": 60, "r": 20, "t": 80, "b": 50},
    )


def _names(grid: Grid) -> list[str]:
    return [f"L{layer}H{head}" for layer, head in np.ndindex(grid.shape)]


def _whole_ticks(count: int) -> dict[str, Any]:
    return {"tick0": 0, "dtick": max(1, round(count / 16)), "zeroline": False}


def _band(figure: go.Figure, x: pd.Series, rows: pd.DataFrame, colour: str, group: str) -> None:
    figure.add_scatter(
        x=[*x, *x[::-1]],
        y=[*rows["high"], *rows["low"][::-1]],
        mode="none",
        fill="toself",
        fillcolor="rgba({},{},{},0.13)".format(*hex_to_rgb(colour)),
        hoverinfo="skip",
        legendgroup=group,
        showlegend=False,
    )


def head_map(values: Grid, name: str, note: str = "") -> go.Figure:
    """A heat map whose neutral colour is zero."""
    limit = float(np.abs(values).max()) or 1.0
    figure = _figure(f"{name} by head", note, "layer", "head")
    figure.add_heatmap(
        z=values.T,
        zmin=-limit,
        zmid=0,
        zmax=limit,
        colorscale=_DIVERGING,
        colorbar={"title": "score", "thickness": 14},
        xgap=1,
        ygap=1,
        hovertemplate="L%{x}H%{y}: %{z:.4g}<extra></extra>",
    )
    figure.update_xaxes(showgrid=False, **_whole_ticks(values.shape[0]))
    return figure.update_yaxes(showgrid=False, **_whole_ticks(values.shape[1]))


def layer_profile(values: Grid, profile: pd.DataFrame, name: str) -> go.Figure:
    """Heads as dots, under each layer's mean and its band."""
    figure = _figure(f"{name} by layer", "Band: 95% interval over trials", "layer", "score")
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
    return figure.update_xaxes(**_whole_ticks(len(values)))


def head_scatter(x: Grid, y: Grid, x_name: str, y_name: str, subtitle: str) -> go.Figure:
    """One method against another, a dot a head. Each method's best heads are labelled."""
    figure = _figure(f"{y_name} against {x_name}", subtitle, x_name, y_name)
    names, points = _names(x), np.stack([x.ravel(), y.ravel()], axis=1)
    figure.add_scatter(
        x=points[:, 0],
        y=points[:, 1],
        text=names,
        mode="markers",
        marker={
            "color": np.indices(x.shape)[0].ravel(),
            "colorscale": "Viridis",
            "colorbar": {"title": "layer", "thickness": 14},
            "size": 7,
        },
        hovertemplate="%{text}: %{x:.4g}, %{y:.4g}<extra></extra>",
    )
    scaled, labelled = points / np.maximum(np.ptp(points, axis=0), 1e-12), list[int]()
    for index in [*np.argsort(-points[:, 1])[:6], *np.argsort(-points[:, 0])[:3]]:
        if not (np.abs(scaled[labelled] - scaled[index]) < (0.08, 0.06)).all(axis=1).any():
            labelled.append(index)
            at_x, at_y = points[index].tolist()
            figure.add_annotation(x=at_x, y=at_y, text=names[index], showarrow=False, yshift=12)
    return figure


def curves(
    frame: pd.DataFrame,
    controls: Collection[str],
    levels: Mapping[str, float],
    title: str,
    subtitle: str,
    y_name: str,
) -> go.Figure:
    """A line with a band for each `method` of `method, k, score, low, high`. Controls are grey."""
    figure = _figure(title, subtitle, "heads ablated (k)", y_name)
    colours, dashes = cycle(_SERIES), cycle(("dash", "dot", "dashdot"))
    for method, rows in frame.groupby("method", sort=False):
        control = method in controls
        colour = GREY if control else next(colours)
        _band(figure, rows["k"], rows, colour, method)
        figure.add_scatter(
            x=rows["k"],
            y=rows["score"],
            customdata=rows[["low", "high"]],
            name=_text(method),
            legendgroup=method,
            mode="lines+markers",
            line={"color": colour, "dash": next(dashes) if control else "solid"},
            hovertemplate="k=%{x}: %{y:.3f} [%{customdata[0]:.3f}, %{customdata[1]:.3f}]",
        )
    ks = sorted(set(frame["k"]))
    for name, level in levels.items():
        line = {"color": "black", "width": 1}
        figure.add_scatter(x=[ks[0], ks[-1]], y=[level] * 2, name=name, mode="lines", line=line)
    figure.update_layout(legend_itemwidth=45)
    return figure.update_xaxes(tickvals=ks, zeroline=False)


def token_bars(
    tokens: Sequence[str], values: Sequence[float], needle: Sequence[bool], subtitle: str
) -> go.Figure:
    """φ along the prompt, the needle in colour."""
    figure = _figure("φ by position", subtitle, "token position", "φ")
    for name, inside, colour in (("needle", True, RED), ("elsewhere", False, GREY)):
        at = [i for i, flag in enumerate(needle) if flag == inside]
        figure.add_bar(
            x=at,
            y=[values[i] for i in at],
            hovertext=[_text(tokens[i]) for i in at],
            name=name,
            marker={"color": colour, "line": {"color": colour, "width": 1}},
            hovertemplate="%{x} %{hovertext}: %{y:.4g}<extra></extra>",
        )
    return figure.update_layout(barmode="overlay")
