"""Text coloured by a number a token. With scripts off it stays as first drawn."""

import json
from base64 import b64encode
from collections.abc import Mapping, Sequence
from importlib.resources import files
from typing import NamedTuple

import numpy as np
from jaxtyping import Float
from jinja2 import Environment, StrictUndefined
from markupsafe import Markup, escape
from plotly.colors import hex_to_rgb

from locos_tl.plots.figures import BLUE, RED

Values = Float[np.ndarray, "choice step token"]

_PAGE = Markup(
    '<!DOCTYPE html>\n<html lang="en"><meta charset="utf-8"><title>{}</title>'
    '<meta name="viewport" content="width=device-width, initial-scale=1">'
    '<link rel="icon" href="data:,"><body style="max-width:60rem;margin:2rem auto;padding:0 1rem">'
    "{}</body></html>\n"
)


def _packed(values: Values) -> dict[str, object]:
    """float16, relative to each row's largest value: three digits in a quarter of JSON's size."""
    scales = np.maximum(np.abs(values).max(-1, keepdims=True), 1e-30)
    data = b64encode((values / scales).astype("<f2").tobytes()).decode()
    return {"scales": scales.ravel().tolist(), "data": data}


class Menus(NamedTuple):
    """What the reader can choose from."""

    measures: Mapping[str, Values]  # each has a row for every one of `heads`
    heads: Sequence[str]
    steps: Sequence[str]
    answer: str  # what all the steps write toward
    step: int | None  # the one that is chosen at first


def as_html_text(text: str) -> Markup:
    """Escaped, and with a carriage return that a browser does not turn into a newline."""
    return escape(text).replace("\r", Markup("&#13;"))


def in_ascii(html: str) -> str:
    """A fragment has no charset of its own, and so reads the same under any."""
    return html.encode("ascii", "xmlcharrefreplace").decode()


def page(title: str, views: Sequence[str]) -> str:
    return str(_PAGE.format(title, Markup("<br>\n".join(views))))


def script() -> str:
    return files(__package__).joinpath("tokens.js").read_text(encoding="utf-8")


def token_view(
    tokens: Sequence[str], needle: Sequence[bool], menus: Menus, note: str, with_script: bool = True
) -> str:
    """Opens on the first measure and head, at the chosen step or else averaged over steps.

    The colour scale leaves out the first token, which is a sink in most models.
    """
    first = next(iter(menus.measures.values()))[0]
    values = first.mean(0) if menus.step is None else first[menus.step]
    limit = float(np.abs(values[1:]).max(initial=0)) or 1.0

    def colour(value: float) -> str:
        return "rgba({},{},{},{:.2f})".format(
            *hex_to_rgb(RED if value > 0 else BLUE), 0.8 * min(1, abs(value) / limit)
        )

    folder = files(__package__)
    template = Environment(autoescape=True, undefined=StrictUndefined).from_string(
        folder.joinpath("tokens.html.j2").read_text(encoding="utf-8")
    )
    data = {
        "colours": [hex_to_rgb(BLUE), hex_to_rgb(RED)],
        "measures": [_packed(x) for x in menus.measures.values()],
        "signed": [bool((x < 0).any()) for x in menus.measures.values()],
    }
    html = template.render(
        note=note,
        data=json.dumps(data),
        menus=menus,
        legend=[(f"{limit * x:.3g}", colour(limit * x)) for x in (-1, -0.5, 0, 0.5, 1)],
        tokens=[
            (as_html_text(text), colour(x), inside, not text.strip("\r\n") and bool(text))
            for text, x, inside in zip(tokens, values.tolist(), needle, strict=True)
        ],
        script=Markup(script() if with_script else ""),
    )
    return in_ascii(html)
