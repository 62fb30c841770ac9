"""`patch`: activation patching, which finds the components that carry the difference between two
prompts. It runs the corrupted prompt, restores one clean activation, and measures what returns.

An exact effect takes a pass for each activation. An estimate is (clean − corrupted activation) ·
the metric's gradient there. One gradient misses large effects altogether, so it is a mean over
points between the corrupted embeddings and the clean ones (an integrated gradient). The few
largest estimates are then measured exactly.
"""

from collections.abc import Callable, Sequence
from itertools import product
from statistics import fmean
from typing import Any, NamedTuple

import pandas as pd
import torch
from jaxtyping import Float
from plotly.graph_objects import Figure
from torch import Tensor

from locos_tl.curves.builder import require_a_gap, shares
from locos_tl.data.pair import Pair
from locos_tl.data.task import TaskLike, as_task
from locos_tl.errors import InputError, as_list, one_of
from locos_tl.io.display import Result, Summary, with_origin
from locos_tl.model import Model
from locos_tl.model.intervening.replay import Edit, Readout, replays
from locos_tl.model.running.batch import Batching
from locos_tl.model.view.model_view import ModelView
from locos_tl.model.view.undo import borrows_model
from locos_tl.plots import figures
from locos_tl.runs.runner import Runner

# The kinds of site that make up each kind of component.
SITES = {"heads": ["z"], "mlps": ["MLP", "experts"], "resid": ["input"]}
_POINTS = (0.1, 0.3, 0.5, 0.7, 0.9)  # of the way from the corrupted embeddings to the clean ones
_MEASURED = 8  # of a pair's estimates, the largest
_EMBEDDINGS = ("input", 0)

Places = list[list[int]]  # sets of positions, each of which is restored at once
Effects = Float[Tensor, "place layer head"]  # with one "head" for an MLP or a layer's input

NameOrIndex = int | str
_WHAT = {"heads": "a head's output", "mlps": "an MLP's output", "resid": "a layer's input"}
_ROWS_SHOWN = 10
_HEADS_DRAWN = 24


class Restored(NamedTuple):
    """The effects on a task's pairs, in the metric's units."""

    indices: list[int]  # of the pairs that memory could hold
    effects: Float[Tensor, "pair place layer head"]
    gaps: Float[Tensor, " pair"]


class Restoring(NamedTuple):
    """What is restored, one component at a time, and how the effect is found."""

    over: str
    exact: bool = True
    readout: Callable[[Pair, ModelView], Readout] = Pair.readout
    corrupts: bool = False  # the other way: a corrupted activation goes into the clean run

    def components(self, view: ModelView) -> list[tuple[int, int]]:
        """Each component's layer and head. The head is 0 where the component is no head."""
        if self.over == "heads":
            return list(view.heads)
        layers = range(view.n_layers)
        return [(layer, 0) for layer in layers if self.over == "resid" or view.mlp_hooks(layer)]

    def run(self, name: str, runner: Runner, pairs: list[Pair], places: list[Places]) -> Restored:
        """Measure each pair at its own places. A task with no positive gap is refused."""
        view = runner.view

        def measure(index: int, batching: Batching) -> dict[str, Any]:
            return self._measure(view, batching, pairs[index], places[index])

        def inputs(index: int) -> list[Any]:
            method = self.exact or [_POINTS, _MEASURED]
            key = [pairs[index].content, self.over, method, places[index]]
            return [*key, "corrupt"] if self.corrupts else key

        results = runner.map(name, [pair.prompt for pair in pairs], measure, inputs)
        gaps = torch.tensor([result["gap"] for result in results.values()])
        runner.notes += require_a_gap([pairs[index].prompt for index in results], gaps)
        effects = torch.stack([torch.as_tensor(result["value"]) for result in results.values()])
        effects = effects.reshape(len(results), len(places[0]), view.n_layers, -1)
        return Restored(list(results), effects, gaps)

    def _measure(
        self, view: ModelView, batching: Batching, pair: Pair, places: Places
    ) -> dict[str, Any]:
        passes = [_TwoRuns(self, view, batching, part, places) for part in pair.by_pass(view)]
        width = view.n_heads if self.over == "heads" else 1
        effects = torch.zeros(len(places), view.n_layers, width)
        to_measure = [self.components(view)] * len(places)
        if not self.exact:
            for runs in passes:
                runs.add_estimates(effects, 1 / len(passes))
            to_measure = _largest(effects)
        for place, components in enumerate(to_measure):
            if components:
                layers, heads = zip(*components, strict=True)
                measured = [runs.exact_effects(place, components) for runs in passes]
                effects[place, layers, heads] = torch.stack(measured).mean(0)
        sign = -1 if self.corrupts else 1  # the two runs have then changed places
        return {"gap": sign * fmean(runs.gap for runs in passes), "value": sign * effects}


class _TwoRuns:
    """A pair's clean run and its corrupted one, from the first position that is restored."""

    def __init__(
        self, how: Restoring, view: ModelView, batching: Batching, pair: Pair, places: Places
    ) -> None:
        readout = how.readout(pair, view)
        # Before the first change the two runs are the same, and restoring does nothing.
        changed = range(pair.first_change, len(pair.clean))
        places = [[position for position in at if position in changed] for at in places]
        first = min([readout.columns[0], *(at[0] for at in places if at)])
        shared = min(first, pair.first_change)

        self._over = how.over
        self._places = [[position - first for position in at] for at in places]
        self._skip = first - shared
        twins = pair.twins(view, readout)
        if how.corrupts:
            twins = twins._replace(clean=twins.corrupted, corrupted=twins.clean)
        self._from_the_change = replays(view, batching, [twins], shared)
        clean, self._corrupted = (run.from_column(self._skip) for run in self._from_the_change)
        self._restored = clean.record(SITES[how.over])
        self.gap = float((clean.metric - self._corrupted.metric).mean())

    def exact_effects(
        self, place: int, components: Sequence[tuple[int, int]]
    ) -> Float[Tensor, " component"]:
        columns = self._places[place]
        corrupted = self._corrupted
        if not columns:
            return torch.zeros(len(components))
        skip = min(columns[0], corrupted.columns[0])
        at = torch.isin(torch.arange(skip, corrupted.length), torch.tensor(columns))
        variants = []
        for layer, head in components:
            own = head if self._over == "heads" else None
            sites = [site for site in self._restored if site[1] == layer]
            variants.append([Edit(site, self._restored[site][skip:], own, at) for site in sites])
        return corrupted.from_column(skip).effects(variants).mean(-1).cpu()

    def add_estimates(self, effects: Effects, weight: float) -> None:
        before = self._corrupted.record(SITES[self._over])
        clean, corrupted = self._from_the_change
        start, end = (run.record(["input"], layers=[0])[_EMBEDDINGS] for run in (corrupted, clean))
        points = [[Edit(_EMBEDDINGS, start.lerp(end, point))] for point in _POINTS]
        weight /= len(points) * len(self._corrupted.metric)  # a gradient is a sum over both
        for batch in corrupted.in_batches(points):
            gradients = corrupted.gradients_at(SITES[self._over], batch, self._skip)
            for site, gradient in gradients.items():
                change = (self._restored[site] - before[site]).to(gradient)
                by_position = (gradient * change).sum(-1).cpu()
                for place, columns in enumerate(self._places):
                    effects[place, site[1]] += weight * by_position[columns].sum(0)


def _largest(estimates: Effects) -> list[list[tuple[int, int]]]:
    """For each place, the layers and heads that have one of the largest estimates of all."""
    sizes = estimates.abs()
    least = sizes.flatten().topk(min(_MEASURED, sizes.numel())).values[-1]
    is_large = (sizes >= least) & (sizes > 0)
    return [[(layer, head) for layer, head in own.nonzero().tolist()] for own in is_large]


class Patching(Result):
    """The result of `patch`: the share of the gap that each restored activation brings back.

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
        """A table of `layer`, `head` and `position` where they apply, and `effect, low, high`: the
        share of the gap, with its 95% interval.
        """
        return self._frame.copy()

    @property
    def _title(self) -> str:
        way = "" if self.meta["exact"] else ", estimated from gradients"
        what = _WHAT[self.meta["over"]]
        if self.meta["direction"] == "corrupt":
            return f"Share of the gap that corrupting {what} takes away{way}"
        return f"Share of the gap that restoring {what} recovers{way}"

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
    direction: str = "restore",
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
        direction: "corrupt" goes the other way. It runs the clean prompts, corrupts one activation
            at a time, and gives the share of the gap that is lost.
        positions: Only these, by name or by index. By default, all.
    """
    one_of("over", over, SITES)
    one_of("direction", direction, ("restore", "corrupt"))
    runner = Runner(model, seed, batch_size, chunk_size, progress, in_float32=True)
    view, tokenizer = runner.view, runner.tokenizer
    task = as_task(tokenizer, task, runner.seed)
    pairs = task.pairs(tokenizer)
    chosen = _chosen(pairs, positions, by_position)
    places = [_places(pair, chosen, by_position) for pair in pairs]
    restoring = Restoring(over, exact, corrupts=direction == "corrupt")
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
    meta["direction"] = direction
    return Patching(frame, effects, restored.gaps, meta)


def _chosen(pairs: Sequence[Pair], positions: Any, by_position: bool) -> list[NameOrIndex]:
    """The positions that the user chose, as names and indices. Empty means all at once."""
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
