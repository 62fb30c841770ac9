"""How results show themselves in a terminal and in a notebook."""

from collections.abc import Sequence
from dataclasses import dataclass
from html import escape

import pandas as pd


@dataclass(frozen=True)
class Summary:
    """A title, a table and notes. Every cell is escaped in HTML."""

    title: str
    table: pd.DataFrame
    notes: Sequence[str] = ()

    def text(self) -> str:
        lines = [self.title]
        if len(self.table):
            lines.append(self.table.to_string(index=False, float_format=_number))
        return "\n".join([*lines, *self.notes])

    def html(self) -> str:
        table = self.table.to_html(index=False, border=0, float_format=_number, na_rep="")
        notes = "".join(f'<p class="note">{escape(note)}</p>' for note in self.notes)
        # The classes keep Jupyter from typesetting dollar signs in users' text.
        return (
            '<div class="summary tex2jax_ignore mathjax_ignore">'
            f"<p><b>{escape(self.title)}</b></p>{table}{notes}</div>"
        )


class Shown:
    """Gives a result both reprs from one `_summary`."""

    def _summary(self) -> Summary:
        raise NotImplementedError

    def __repr__(self) -> str:
        return self._summary().text()

    def __html__(self) -> str:
        """For a report, by Jinja's convention."""
        return self._summary().html()

    def _repr_html_(self) -> str:
        """For a notebook."""
        return self.__html__()


def with_interval(value: float, low: float, high: float) -> str:
    """`0.52 [0.40, 0.64]`, or as much of it as is defined."""
    if pd.isna(value):
        return ""
    if pd.isna(low):
        return f"{value:.2f}"
    return f"{value:.2f} [{low:.2f}, {high:.2f}]"


def _number(value: float) -> str:
    return f"{value:.3f}" if value == 0 or 0.01 <= abs(value) < 1e4 else f"{value:.2g}"
