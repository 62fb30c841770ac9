"""`head_examples`: what a head does on ordinary text.

At each token, the head writes toward the token that really comes next. An *example* is the key
from which it writes most: the token that it read, and the token that this predicted.
"""

import re
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import pandas as pd
import torch
from jaxtyping import Float
from markupsafe import Markup
from plotly.graph_objects import Figure
from torch import Tensor
from tqdm import tqdm

from locos_tl.errors import InputError, counted, whole_number
from locos_tl.heads import Head, HeadLike, Marks, as_head
from locos_tl.io.display import Summary, origin_of, signed
from locos_tl.maths.contribution import phi
from locos_tl.model import Model
from locos_tl.model.observing.recording import Rows, recording_of
from locos_tl.model.running.decode import new_batch
from locos_tl.model.text.tokenizer import Encoded
from locos_tl.model.view.identity import describe
from locos_tl.model.view.undo import borrows_model
from locos_tl.plots.head_figure import Panel, head_figure
from locos_tl.runs.runner import Runner

# A passage has at most 1,000 characters, and ends before a space if it can.
_PASSAGE = re.compile(r".{1,1000}(?=\s|\Z)|.{1000}", re.DOTALL)
_SENTENCE_START = re.compile(r"(?<=[.!?。])\W*\s|\n\n")
_MOST_TOKENS = 512  # in one pass
_BEFORE = 70  # characters of its sentence that are shown before a token, at most
_AFTER = 20


class Example(NamedTuple):
    read: str
    predicted: str
    phi: float
    attention: float
    pieces: tuple[str, ...]  # of the text, in which the two tokens are the second and the fourth


class Examples(pd.DataFrame):
    """A table of `read, predicted, phi, attention, text`, with the largest φ first.

    Attributes:
        copying: The share of the head's positive φ, over all of the text, that it writes toward a
            token from the same token, in any letter case.
    """

    @property
    def copying(self) -> float:
        return self.attrs["copying"]

    def to_frame(self) -> pd.DataFrame:
        return pd.DataFrame(self, copy=True)

    def plot(self) -> Figure:
        """The strongest examples as bars."""
        names = self["read"].map(repr) + " → " + self["predicted"].map(repr)
        panel = Panel("What it read, and predicted", "φ", self["phi"].set_axis(names))
        return signed(head_figure(self.attrs["head"], None, [panel]), self.attrs["origin"])

    def _summary(self) -> Summary:
        note = f"{self.copying:.0%} of its positive φ is plain copying."
        title = f"What {self.attrs['head']} writes toward the next token"
        return Summary(title, self.to_frame(), [note], self.attrs["origin"])

    def to_latex(self, *arguments: Any, **options: Any) -> str:
        return self._summary().latex()

    def __repr__(self) -> str:
        return self._summary().text()

    def _repr_html_(self) -> str:
        """The table, with the token that was read marked, and the predicted one in bold."""
        summary = self._summary()
        marking = Markup("{}<mark>{}</mark>{}<b><u>{}</u></b>{}")
        marked = [marking.format(*self.attrs["pieces"][label]) for label in self.index]
        return replace(
            summary, table=summary.table.assign(text=pd.Series(marked, self.index, object))
        ).__html__()


@borrows_model
def head_examples(
    model: Model, head: HeadLike, texts: str | Iterable[str], *, n: int = 20, progress: bool = True
) -> Examples:
    """A head's largest φ toward the next token of some text, with one row for each distinct pair of
    the token that it read and the token that it predicted. A passage's first token is a sink, and
    is never the one that is read.

    Args:
        texts: One text or any number, such as the lines of a file. Each is read in passages of up
            to 1,000 characters, one at a time, so memory does not grow with the text.
    """
    n = whole_number("n", n, 1)
    runner = Runner(model, progress=progress)
    view = runner.view
    chosen = as_head(head, view.shape, view.headless_layers)
    best: dict[tuple[str, str], Example] = {}
    n_tokens, copied, total = 0, 0.0, 0.0
    options = {} if progress else {"disable": True}
    for passage in tqdm(
        _passages(runner, texts), "examples", leave=False, unit=" passages", **options
    ):
        written, attention = _written(runner, chosen, passage.tokens)
        words = [runner.tokenizer.decode_reply([token]) for token in passage.tokens]
        kinds = torch.as_tensor(pd.factorize(pd.Series(words).str.strip().str.casefold())[0])
        positive = written.nan_to_num(neginf=0).clamp(min=0)
        copied += float(positive[kinds[1:, None] == kinds[:-1]].sum())
        total += float(positive.sum())
        n_tokens += len(words)

        largest, keys = written.max(-1)
        for row, key in list(enumerate(keys.tolist()))[1:]:
            both = words[key], words[row + 1]
            if largest[row] > (best[both].phi if both in best else -torch.inf):
                numbers = float(largest[row]), float(attention[row, key])
                best[both] = Example(*both, *numbers, _pieces(passage, key, row + 1))
        best = dict(sorted(best.items(), key=lambda item: -item[1].phi)[:n])
    if not best:
        raise InputError("The texts are too short: give some with at least three tokens.")

    pieces = [example.pieces for example in best.values()]
    rows = [(*example[:4], "".join(example.pieces)) for example in best.values()]
    found = Examples(rows, columns=[*Example._fields[:4], "text"])
    origin = origin_of({**describe(view), "data": counted(n_tokens, "token")})
    found.attrs = {"head": str(chosen), "origin": origin, "pieces": pieces}
    found.attrs["copying"] = copied / (total or 1)
    return found


def _passages(runner: Runner, texts: str | Iterable[str]) -> Iterator[Encoded]:
    size = min(_MOST_TOKENS, runner.view.reply_limit)
    for text in texts if isinstance(texts, Iterable) and not isinstance(texts, str) else [texts]:
        if not isinstance(text, str):
            raise InputError(
                f"texts must be some text, or a list of texts, and holds {text!r:.40}."
            )
        for match in _PASSAGE.finditer(text):
            whole = runner.tokenizer.encode(match[0])
            for first in range(0, len(whole.tokens) - 2, size):
                own = slice(first, first + size)
                yield Encoded(whole.text, whole.tokens[own], whole.offsets[own])


def _written(runner: Runner, head: Head, tokens: list[int]) -> Float[Tensor, "2 row key"]:
    """φ toward each next token, with −∞ at the sink and at unseen keys; and the attention."""
    view = runner.view
    columns = range(len(tokens) - 1)
    with view.pinned(len(tokens)):
        batch = new_batch(view, runner.batching, [Marks(len(tokens))])
        recording = recording_of(batch, [tokens[:-1]], columns, layers=[head.layer], unembed=False)
        rows = recording.rows(0, columns, len(columns))
    written, attention = phi_and_attention(rows, head, tokens[1:])
    view.require_finite(written, "attention or values")
    written[:, 0] = -torch.inf
    return torch.stack([written.masked_fill(attention == 0, -torch.inf), attention])


def phi_and_attention(rows: Rows, head: Head, targets: list[int]) -> Float[Tensor, "2 row key"]:
    """One head's φ toward each row's target, and its attention. `rows` holds its layer alone."""
    [(_, pattern, v, gate)] = rows.layers
    u = rows.view.unembedding(torch.tensor(targets)).to(v.device)
    written = phi(pattern, v, rows.view.W_O(head.layer), u, gate=gate)[head.head].cpu()
    written *= rows.factors[head][:, None].cpu()
    return torch.stack([written, pattern[head.head].to(written)])


def _pieces(passage: Encoded, read: int, predicted: int) -> tuple[str, ...]:
    """The text around two tokens, each in its sentence, cut at the ends of both."""
    (a, b), (c, d) = passage.offsets[[read, predicted]].tolist()
    text = passage.text

    def lead(start: int, end: int) -> str:
        """The last of the text between, from the start of its sentence if that is near."""
        return _SENTENCE_START.split(text[max(start, end - _BEFORE) : end])[-1]

    between = text[b:c]
    if len(between) > _AFTER + _BEFORE:
        between = f"{text[b : b + _AFTER]} … {lead(b, c)}"
    pieces = lead(0, a), text[a:b], between, text[max(b, c) : d], text[d : d + _AFTER]
    return tuple(piece.replace("\n", " ") for piece in pieces)
