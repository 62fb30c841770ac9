"""How results show themselves in a terminal and in a notebook."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field, replace
from functools import wraps
from html import escape
from importlib.util import find_spec
from pathlib import Path
from typing import Any, TypeVar, cast

import pandas as pd
from markupsafe import Markup
from plotly.graph_objects import Figure

from locos_tl.errors import InputError, one_of
from locos_tl.io.files import PathLike, write_bytes

Plot = TypeVar("Plot", bound=Callable[..., Any])

_HOOKS_SHOWN = 3
_LATEX = str.maketrans(
    {character: f"\\{character}" for character in "&%$#_{}"}
    | {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}"}
    | {"<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}"}
    | {"−": "$-$", "×": r"$\times$", "₂": "$_2$"}
    | {"φ": r"$\phi$", "ρ": r"$\rho$", "σ": r"$\sigma$", "κ": r"$\kappa$"}
)


@dataclass(frozen=True)
class Summary:
    """A title, a table and notes. Every cell that is not `Markup` is escaped in HTML."""

    title: str
    table: pd.DataFrame
    notes: Sequence[str] = ()
    origin: str = ""

    def text(self) -> str:
        lines = [self.title, *filter(None, [self.origin])]
        if len(self.table):
            lines.append(self.table.to_string(index=False, float_format=_number))
        return "\n".join([*lines, *self.notes])

    def __html__(self) -> str:
        cells = self.table.map(_as_html).rename(columns=lambda name: escape(str(name)))
        with pd.option_context("display.max_colwidth", None):
            table = cells.to_html(index=False, border=0, escape=False)
        notes = "".join(f'<p class="note">{escape(note)}</p>' for note in self.notes)
        # The classes keep Jupyter from typesetting dollar signs in users' text.
        return (
            '<div class="summary tex2jax_ignore mathjax_ignore">'
            f"<p><b>{escape(self.title)}</b><br>{escape(self.origin)}</p>{table}{notes}</div>"
        )

    def latex(self) -> str:
        caption = f"{self.title}. {self.origin}." if self.origin else self.title
        style = self.table.reset_index(drop=True).style.hide()
        style = style.format(_as_latex).format_index(_as_latex, axis=1)
        return style.to_latex(hrules=True, position_float="centering", caption=_as_latex(caption))


class Result:
    """The base of all results. It makes the text and the HTML from one `_summary`."""

    def _summary(self) -> Summary:
        raise NotImplementedError

    def _origin(self) -> str:
        """A line that names the model and the data behind the result."""
        return origin_of(getattr(self, "meta", {}))

    def _shown(self) -> Summary:
        return replace(self._summary(), origin=self._origin())

    def __repr__(self) -> str:
        return self._shown().text()

    def to_latex(self) -> str:
        """The printed table, for the booktabs package."""
        return self._shown().latex()

    def save_plot(self, path: PathLike, *arguments: Any) -> None:
        """Write `plot(*arguments)` as a PDF, SVG or PNG file, by the path's suffix."""
        kind = Path(path).suffix.lower().removeprefix(".")
        one_of("kind of figure", kind, ("pdf", "svg", "png"))
        if not hasattr(self, "plot"):
            raise InputError(f"{type(self).__name__} has no figure.")
        if find_spec("kaleido") is None:
            raise InputError("Saving a figure needs Kaleido: pip install kaleido.")
        write_bytes(path, self.plot(*arguments).to_image(format=kind))

    def __html__(self) -> str:
        """The result as HTML for a report, by Jinja's convention."""
        return self._shown().__html__()

    def _repr_html_(self) -> str:
        """The result as HTML for a notebook."""
        return self.__html__()


def model_name(meta: Mapping[str, Any]) -> str:
    """A model's name, with what tells it from other models of that name."""
    details = []
    if revision := meta.get("revision"):
        details.append(f"revision {revision[:8]}")
    elif weights := meta.get("identity", {}).get("weights"):
        details.append(f"weights {weights[:8]}")
    if meta.get("weights") == "processed":
        details.append("processed weights")
    name = str(meta.get("model") or "an unnamed model")
    if Path(name).is_absolute():
        name = Path(name).name
    return f"{name} ({', '.join(details)})" if details else name


def origin_of(meta: Mapping[str, Any]) -> str:
    """The line under a title that names the model and the data."""
    if not meta.get("model"):
        return meta.get("origin", "")
    origin = model_name(meta)
    if hooks := meta.get("hooks"):
        more = f" and {len(hooks) - _HOOKS_SHOWN} more" if len(hooks) > _HOOKS_SHOWN else ""
        origin += f" under hooks ({', '.join(hooks[:_HOOKS_SHOWN])}{more})"
    return f"{origin}, on {meta['data']}" if meta.get("data") else origin


def signed(figure: Figure, origin: str) -> Figure:
    """The figure with the model and the data under its title."""
    subtitle = figure.layout.title.subtitle.text or ""
    if (origin := plain(origin)) not in subtitle:
        figure.layout.title.subtitle.text = f"{subtitle}<br>{origin}" if subtitle else origin
        figure.update_layout(margin_t=100, title={"y": 1, "yanchor": "top", "pad": {"t": 22}})
    return figure


def with_origin(plot: Plot) -> Plot:
    """A decorator for a result's plots, which signs them with the result's model and data."""

    @wraps(plot)
    def signing(result: Any, *arguments: Any, **options: Any) -> Any:
        return signed(plot(result, *arguments, **options), result._origin())  # noqa: SLF001

    return cast(Plot, signing)


def plain(text: str) -> str:
    """Text that Plotly shows as it is."""
    return escape(text, quote=False).replace("%{", "%&#123;").replace("$", "&#36;")


def with_interval(value: float, low: float, high: float) -> str:
    """A number as `0.52 [0.40, 0.64]`, or as much of that as is defined."""
    if pd.isna(value):
        return ""
    shown = f"{value:.2f}" if pd.isna(low) else f"{value:.2f} [{low:.2f}, {high:.2f}]"
    return shown.replace("-0.00", "0.00")


def _as_html(cell: Any) -> str:
    if isinstance(cell, float):
        return "" if pd.isna(cell) else _number(cell)
    return str(cell) if isinstance(cell, Markup) else escape(str(cell), quote=False)


def _as_latex(cell: Any) -> str:
    """A cell escaped for LaTeX. pandas's own escaping leaves out <, > and |, and all Greek."""
    if isinstance(cell, float):
        cell = "" if pd.isna(cell) else _number(cell)
    text = " ".join(str(cell).split()).translate(_LATEX)
    return "{}" + text if text.startswith(("[", "*")) else text  # or the line before would take it


def _number(value: float) -> str:
    return f"{value:.3f}" if value == 0 or 0.01 <= abs(value) < 1e4 else f"{value:.2g}"


@dataclass(repr=False, eq=False)
class Table(Result):
    """A result that is one frame of numbers, with a title, notes and a figure.

    Attributes:
        draw: Makes the figure from the frame, and from any arguments of `plot`.
        printed: The table that is printed, if that is not the whole frame.
        meta: The model and the settings. Its `notes` are printed too.
    """

    title: str
    frame: pd.DataFrame
    draw: Callable[..., Figure]
    _: KW_ONLY
    printed: pd.DataFrame | None = None
    notes: Sequence[str] = ()
    meta: Mapping[str, Any] = field(default_factory=dict)

    def to_frame(self) -> pd.DataFrame:
        """The numbers. The function that gave this result lists the columns."""
        return self.frame.copy()

    @with_origin
    def plot(self, *arguments: Any, **options: Any) -> Figure:
        """The numbers as a figure."""
        return self.draw(self.to_frame(), *arguments, **options)

    def _summary(self) -> Summary:
        notes = list(dict.fromkeys([*self.notes, *self.meta.get("notes", [])]))
        return Summary(self.title, self.frame if self.printed is None else self.printed, notes)
