"""`patch`: which component, at which position, carries the difference between two prompts?"""

from collections.abc import Sequence
from itertools import product
from typing import Any

import pandas as pd
from jaxtyping import Float
from plotly.graph_objects import Figure
from torch import Tensor

from locos_tl.circuits.restoring import SITES, Restoring
from locos_tl.curves.gap import shares
from locos_tl.data.pair import Pair
from locos_tl.data.task import TaskLike, as_task
from locos_tl.errors import InputError, as_list, one_of
from locos_tl.io.display import Result, Summary, with_origin
from locos_tl.model.view.protocol import Model
from locos_tl.model.view.undo import borrows_model
from locos_tl.plots import figures
from locos_tl.runs.runner import Runner

NameOrIndex = int | str
_WHAT = {"heads": "a head's output", "mlps": "an MLP's output", "resid": "a layer's input"}
_ROWS_SHOWN = 10
_HEADS_DRAWN = 24


class Patching(Result):
    """The share of the gap that returns when one clean activation is restored.

    Attributes:
        per_pair: Each pair's own effects in the metric's units, a column for each row of the frame.
        gaps: Each pair's gap.
    """

    def __init__(
        self,
        frame: pd.DataFrame,
        per_pair: Float[Tensor, "pair row"],
        gaps: Float[Tensor, " pair"],
        meta: dict[str, Any],
    ) -> None:
        self._frame = frame
        self.per_pair = per_pair
        self.gaps = gaps
        self.meta = meta

    def to_frame(self) -> pd.DataFrame:
        """`layer`, `head` and `position` where they apply, and `effect, low, high`: the share of
        the gap, with its 95% interval."""
        return self._frame.copy()

    @property
    def _title(self) -> str:
        way = "" if self.meta["exact"] else ", estimated from gradients"
        return f"Share of the gap that restoring {_WHAT[self.meta['over']]} recovers{way}"

    @with_origin
    def plot(self) -> Figure:
        """A map by layer, and by head or position. By position it has the 24 strongest heads."""
        frame = self.to_frame()
        note = f"The gap is {float(self.gaps.mean()):.2f}"
        if "position" in frame:
            table = self._by_position(frame)
        elif "head" in frame:
            table = frame.pivot(index="head", columns="layer", values="effect")
        else:
            line = frame.assign(name=self.meta["over"])[["name", "layer", "effect", "low", "high"]]
            return figures.curves(line, self._title, note, "layer", "share of the gap")
        figure = figures.matrix(table, self._title, note, "share", signed=True)
        return figure.update_layout(height=max(420, 180 + 18 * len(table)))

    def _by_position(self, frame: pd.DataFrame) -> pd.DataFrame:
        rows = "layer"
        if "head" in frame:
            rows = "head"
            frame["head"] = "L" + frame["layer"].astype(str) + "H" + frame["head"].astype(str)
        table = frame.pivot_table("effect", rows, "position", sort=False)
        if rows == "head":
            strongest = table.abs().max(axis=1).nlargest(_HEADS_DRAWN).index
            table = table[table.index.isin(strongest)]
        tokens = self.meta["tokens"]
        return table.rename(columns=lambda x: x if isinstance(x, str) else f"{x} {tokens[x]}")

    def _summary(self) -> Summary:
        table = self._frame.sort_values("effect", key=abs, ascending=False)[:_ROWS_SHOWN]
        notes = [f"The gap is {float(self.gaps.mean()):.2f}. These are the largest effects."]
        return Summary(self._title, table, notes + self.meta["notes"])


@borrows_model
def patch(
    model: Model,
    task: TaskLike,
    *,
    over: str,
    by_position: bool = False,
    exact: bool = True,
    positions: NameOrIndex | Sequence[NameOrIndex] | None = None,
    seed: int = 0,
    batch_size: int | None = None,
    chunk_size: int | None = None,
    progress: bool = True,
) -> Patching:
    """Run the corrupted prompts, and restore one component's clean activation at a time.

    Args:
        over: "heads" or "mlps" for their outputs; "resid" for each layer's input.
        by_position: Restore one position at a time: each that the task names, or else each token.
            Trials name the "needle", what comes "after" it, and the "answer".
        exact: If False, estimate all effects at once, by integrated gradients, and measure only
            the eight largest of each pair.
        positions: Only these, by name or by index. By default, all.
    """
    one_of("over", over, SITES)
    runner = Runner(model, seed, batch_size, chunk_size, progress, in_float32=True)
    view, tokenizer = runner.view, runner.tokenizer
    task = as_task(tokenizer, task, runner.seed)
    pairs = task.pairs(tokenizer)
    chosen = _chosen(pairs, positions, by_position)
    places = [_places(pair, chosen, by_position) for pair in pairs]
    restoring = Restoring(over, exact)
    components = restoring.components(view)
    if not components:
        raise InputError(f"{view.name} has no MLPs.")

    restored = restoring.run("patch", runner, pairs, places)
    if over == "resid" and not chosen:
        runner.notes.append("A whole layer's input is the whole clean run: try by_position=True.")
    layers, heads = zip(*components, strict=True)
    effects = restored.effects[:, :, layers, heads].mT.flatten(1)
    groups = task.groups
    found = shares(
        effects, restored.gaps, [groups[index] for index in restored.indices], runner.seed
    )
    rows = [(*part, at) for part, at in product(components, chosen if by_position else [None])]
    frame = pd.DataFrame(rows, columns=["layer", "head", "position"]).dropna(axis=1)
    if over != "heads":
        frame = frame.drop(columns="head")
    frame[["effect", "low", "high"]] = found.T.double().numpy()
    tokens = [tokenizer.decode([token]) for token in pairs[0].prompt.tokens]
    meta = runner.meta(task) | {"over": over, "exact": exact, "tokens": tokens}
    return Patching(frame, effects, restored.gaps, meta)


def _chosen(pairs: Sequence[Pair], positions: Any, by_position: bool) -> list[NameOrIndex]:
    """Names and indices. An empty list stands for all positions at once."""
    if positions is not None:
        chosen = as_list(positions)
        if not chosen:
            raise InputError("positions is empty: give some names or indices, or leave it out.")
        return list(dict.fromkeys(chosen))
    first = pairs[0]
    if not by_position or first.named:
        return list(first.named) if by_position else []
    for pair in pairs:
        if len(pair.prompt.tokens) != len(first.prompt.tokens):
            raise InputError(
                f"Pair {pair.prompt.label} has {len(pair.prompt.tokens)} tokens and pair "
                f"{first.prompt.label} has {len(first.prompt.tokens)}, so their positions do not "
                "line up: name them, with Task(..., positions={...})."
            )
    return list(range(len(first.prompt.tokens)))


def _places(pair: Pair, chosen: list[NameOrIndex], by_position: bool) -> list[list[int]]:
    """Sets of positions, each of which is restored at once."""
    if by_position:
        return [pair.positions(position) for position in chosen]
    return [sorted(set(pair.positions(chosen or "all")))]
