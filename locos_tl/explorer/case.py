"""What the explorer shows: one trial's numbers for all heads, and two SVG pictures of them.

The numbers are computed at once, so that choosing a head needs no pass. In the pictures, whatever
has `data-head` can be clicked.
"""

from collections.abc import Collection
from html import escape

import numpy as np
import pandas as pd
import torch
from jaxtyping import Float
from plotly.colors import hex_to_rgb, label_rgb, sample_colorscale
from torch import Tensor

from locos_tl.causal.node_inputs import top_tokens
from locos_tl.circuits.positions import Positions
from locos_tl.circuits.survey import scored
from locos_tl.data.pair import Pair
from locos_tl.data.prompts import tokenise
from locos_tl.data.trial import Trial
from locos_tl.defaults import STEPS
from locos_tl.errors import ModelError
from locos_tl.heads import Head, Node, head_mask
from locos_tl.model.checking.check_graph import checked_graph
from locos_tl.model.running.batch import Batching
from locos_tl.model.running.decode import new_batch
from locos_tl.model.text.reply import Limits
from locos_tl.model.text.tokenizer import Tokenizer
from locos_tl.plots import graph
from locos_tl.plots.figures import DIVERGING, Grid
from locos_tl.runs.runner import Runner
from locos_tl.scoring.attribution import attributed
from locos_tl.scoring.capture import Pass

REPLY_TOKENS = 16
_SHORT = 256  # tokens, past which the edges are scored at one point alone
_FEEDS_SHOWN = 6

_WIDTH = 860
_NARROWEST = 620  # that a caption needs
_LEFT = 44
_TOP = 20
_ROW = 26  # of the graph
_SCALE = [[at, label_rgb(hex_to_rgb(colour))] for at, colour in DIVERGING]


class Case:
    """One trial, worked out for all heads. Edges are scored against its corruption, in `pair`."""

    def __init__(self, tokenizer: Tokenizer, trial: Trial, pair: Pair) -> None:
        self.trial = trial
        self.has_needle = pair.kind != "given"  # a task's pair has none
        self.steps = STEPS if len(pair.clean) <= _SHORT else 1
        self._tokenizer = tokenizer
        self.attribution, self._capture = attributed(tokenizer, trial, Limits(REPLY_TOKENS))
        self.no_edges = ""  # the cause, if there are none
        view = tokenizer.view
        try:
            self._graph = checked_graph(view)
            quiet = Runner(view.model, progress=False)
            positions = Positions(tokenizer, [pair])
            self._scores = scored(quiet, self._graph, [pair], positions, self.steps).edges
        except ModelError as error:
            self.no_edges = str(error)

    def writes(self, head: Head) -> list[tuple[str, float]]:
        """The tokens that a head's output from the needle raises most, in logits above the mean."""
        view = self._tokenizer.view

        def write(one: Pass) -> Float[Tensor, "d_model step"]:
            keys = one.needle if self.has_needle else torch.ones_like(one.needle)
            return one.rows.write_from(keys, head_mask(head, view.shape)).T

        logits = view.times_W_U(self._capture.by_step(write).mean(-1)) * view.wiring.logit_scale
        return top_tokens(self._tokenizer, logits)

    def feeds(self, head: Head) -> pd.DataFrame:
        """A table of `sender, input, score`: the strongest edges into its query and its KV
        group.
        """
        view = self._tokenizer.view
        group = Node("KV", head.layer, head.head * view.n_kv_heads // view.n_heads)
        rows = []
        for number, (node, path) in enumerate([] if self.no_edges else self._graph.receiver_nodes):
            if node in (Node("head", *head), group):
                for sender in self._graph.edges[number].nonzero()[:, 0].tolist():
                    score = float(self._scores[number, sender])
                    rows.append((str(self._graph.sender_nodes[sender]), path, score))
        rows.sort(key=lambda row: -abs(row[2]))
        return pd.DataFrame(rows[:_FEEDS_SHOWN], columns=["sender", "input", "score"])


def answer_probability(tokenizer: Tokenizer, trial: Trial) -> float:
    """The probability of the whole expected answer, from one pass."""
    [prompt] = tokenise(tokenizer, [trial])
    steps = range(prompt.answer_start, len(prompt.forced))
    columns = [len(prompt.tokens) - 1 + step for step in steps]
    with tokenizer.view.pinned(prompt.length):
        cached = new_batch(tokenizer.view, Batching(), [prompt.marks])
        logits = cached.feed([[*prompt.tokens, *prompt.forced[:-1]]], columns)[0]
    logprobs = logits.log_softmax(-1)[torch.arange(len(steps)), prompt.answer.tokens]
    return float(logprobs.sum().exp())


def _svg(width: float, height: float, label: str, parts: list[str]) -> str:
    return (
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {width:.0f} {height:.0f}" '
        f'width="{width:.0f}" role="group" aria-label="{escape(label)}" '
        'font-family="system-ui,sans-serif" font-size="11" text-anchor="middle" '
        f'style="max-width:100%;background:#fff">{"".join(parts)}</svg>'
    )


def draw_head_map(
    values: Grid, caption: str, chosen: Head | None = None, ablated: Collection[Head] = ()
) -> str:
    """The map of heads as SVG, with layers from left to right. NaN stays blank."""
    n_layers, n_heads = values.shape
    cell = min(28, (_WIDTH - _LEFT) / n_layers, 420 / n_heads)
    limit = float(np.nanmax(np.abs(values))) or 1.0
    bottom = _TOP + n_heads * cell
    parts = []
    for layer, index in np.argwhere(~np.isnan(values)).tolist():
        head = Head(layer, index)
        [colour] = sample_colorscale(_SCALE, float(0.5 + values[head] / (2 * limit)))
        x, y = _LEFT + layer * cell, _TOP + index * cell
        outline = ' stroke="#111" stroke-width="2"' if head == chosen else ""
        parts.append(
            f'<rect data-head="{head}" role="button" x="{x:.1f}" y="{y:.1f}" '
            f'width="{cell - 2:.1f}" height="{cell - 2:.1f}" fill="{colour}"{outline}>'
            f"<title>{head}: {values[head]:.3g}</title></rect>"
        )
        if head in ablated:
            parts.append(f'<text x="{x + cell / 2 - 1:.1f}" y="{y + cell / 2 + 3:.1f}">✕</text>')
    for layer in range(0, n_layers, max(1, round(22 / cell))):
        parts.append(f'<text x="{_LEFT + (layer + 0.45) * cell:.1f}" y="14">{layer}</text>')
    for index in range(0, n_heads, max(1, round(16 / cell))):
        parts.append(f'<text x="30" y="{_TOP + (index + 0.62) * cell:.1f}">{index}</text>')
    parts.append('<text x="20" y="14">layer</text>')
    parts.append(f'<text transform="translate(12 {bottom / 2 + 10:.0f}) rotate(-90)">head</text>')
    lines = [
        *caption.split("\n"),
        f"From blue, {-limit:.3g}, through white, 0, to red, {limit:.3g}.",
    ]
    for number, line in enumerate(lines, 1):
        at = f'x="{_LEFT}" y="{bottom + 15 * number:.0f}"'
        parts.append(f'<text {at} text-anchor="start" fill="#444">{escape(line)}</text>')
    return _svg(
        max(_NARROWEST, _LEFT + n_layers * cell),
        bottom + 15 * len(lines) + 6,
        "The map of heads",
        parts,
    )


def draw_circuit(edges: pd.DataFrame) -> str:
    """The picture of `Circuit.plot` as SVG, which spares the browser all of Plotly."""
    places = graph.places_of(edges)
    height = _ROW * (max((y for _, y in places.values()), default=0) + 2)

    def pixels(x: float, y: float) -> tuple[int, int]:
        return round((x + 0.1) / 1.18 * _WIDTH), round(height - (y + 1.3) * _ROW)

    parts = []
    for stroke, arcs in graph.strokes(edges, places).items():
        path = "".join("M" + "L".join("{},{}".format(*pixels(*p)) for p in arc) for arc in arcs)
        parts.append(
            f'<path d="{path}" fill="none" stroke="{graph.COLOURS[stroke.input]}" '
            f'stroke-width="{stroke.width}" opacity="{stroke.opacity}" '
            f'stroke-dasharray="{"8 5" if stroke.is_negative else "none"}"/>'
        )
    strong = graph.strong_nodes(edges)
    for node, place in places.items():
        x, y = pixels(*place)
        colour = "#111" if node in strong else "#888"
        button = f' data-head="{node}" role="button"' if node.kind == "head" else ""
        parts.append(
            f'<rect{button} x="{x - 24}" y="{y - 8}" width="48" height="16" fill="#fff" '
            f'stroke="{colour}"/><text x="{x}" y="{y + 4}" fill="{colour}">{node}</text>'
        )
    for number, (path, name) in enumerate(graph.INPUTS.items()):
        at = f'x="{120 + 190 * number}" y="{height - 4:.0f}"'
        parts.append(f'<text {at} fill="{graph.COLOURS[path]}">━ {name}</text>')
    return _svg(_WIDTH, height, "The circuit", parts)
