"""Text coloured by a number a token, as plain HTML that needs no script."""

from collections.abc import Sequence
from html import escape

from plotly.colors import hex_to_rgb

from locos_tl.plots.figures import BLUE, RED

_BOX = (
    "white-space:pre-wrap;font:14px/1.9 system-ui,sans-serif;color:#111;background:#fff;"
    "padding:10px;border:1px solid #ddd;border-radius:6px;max-height:30em;overflow:auto"
)
_NEEDLE = "border-bottom:2px solid #111"


def coloured_text(tokens: Sequence[str], values: Sequence[float], needle: Sequence[bool]) -> str:
    """Orange for positive and blue for negative, on one scale. The needle is underlined."""
    limit = max(map(abs, values)) or 1.0

    def span(text: str, value: float, underline: bool = False, title: str = "") -> str:
        red, green, blue = hex_to_rgb(RED if value > 0 else BLUE)
        style = f"background:rgba({red},{green},{blue},{0.8 * abs(value) / limit:.2f});"
        return f'<span style="{style}{_NEEDLE * underline}" title="{title}">{escape(text)}</span>'

    body = "".join(
        span(token, value, inside, f"position {i}: {value:.4g}")
        for i, (token, value, inside) in enumerate(zip(tokens, values, needle, strict=True))
    )
    scale = "".join(span(f" {limit * x:.3g} ", limit * x) for x in (-1, -0.5, 0, 0.5, 1))
    legend = f"φ: {scale}   {span('needle', 0, underline=True)}"
    return f'<div class="tex2jax_ignore mathjax_ignore" style="{_BOX}">{legend}\n\n{body}</div>'
