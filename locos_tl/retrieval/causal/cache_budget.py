"""A KV-cache budget as a hook experiment: which groups of heads need the whole context?"""

import random
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from itertools import product
from numbers import Real
from typing import Any

import pandas as pd
import torch
from plotly.graph_objects import Figure

from locos_tl.errors import InputError, whole_number
from locos_tl.heads import Head
from locos_tl.io.display import Shown, Summary, with_interval
from locos_tl.maths.statistics import bootstrap_interval
from locos_tl.model.check import connect, require_window
from locos_tl.model.decode import Limits
from locos_tl.model.intervene import Window
from locos_tl.model.network import Network
from locos_tl.model.stream import Plan
from locos_tl.model.text import Codec
from locos_tl.plots import figures
from locos_tl.retrieval.causal.ablation_study import leak, named, require_same_model
from locos_tl.retrieval.causal.sweep import sweep_table
from locos_tl.retrieval.data.prompts import tokenise
from locos_tl.retrieval.data.trials import Trial, digest, some_trials
from locos_tl.runs.runner import Work
from locos_tl.scores.head_scores import HeadScores

KEEP = (0.0, 0.1, 0.25, 0.5, 0.75, 1.0)
SINK, RECENT = 4, 32


class CacheCurve(Shown):
    """Accuracy against the share of the KV cache that is kept.

    Attributes:
        trials: A row for each method, number of full `groups` and trial, with its generation.
        meta: The model, `sink`, `recent` and the seed.
    """

    def __init__(self, trials: pd.DataFrame, meta: Mapping[str, Any]) -> None:
        self.trials, self.meta = trials, dict(meta)

    def to_frame(self) -> pd.DataFrame:
        """`method, groups, kept, accuracy, low, high`, with 95% intervals over trials.

        `groups` keep the whole context. `kept` is the mean share of the prompt's cache that
        remains, sink and recent tokens of the other groups included.
        """
        rows = []
        for key, part in self.trials.groupby(["method", "groups"], sort=False):
            right = torch.tensor(part["accuracy"].to_numpy())
            bounds = bootstrap_interval(right, None, self.meta["seed"]).tolist()
            rows.append((*key, part["kept"].mean(), float(right.mean()), *bounds))
        return pd.DataFrame(rows, columns=["method", "groups", "kept", "accuracy", "low", "high"])

    @property
    def _rule(self) -> str:
        return f"Other groups see {self.meta['sink']} sink and {self.meta['recent']} recent tokens."

    def plot(self) -> Figure:
        """A curve for each ranking, and for groups drawn at random."""
        frame, title = self.to_frame().drop(columns="groups"), "Accuracy against the KV cache kept"
        subtitle = f"{self._rule} Bands: 95% intervals"
        figure = figures.curves(
            frame, title, subtitle, "cache kept", "accuracy", controls=["random"]
        )
        return figure.update_xaxes(tickformat=".0%")

    def _summary(self) -> Summary:
        frame = self.to_frame()
        frame["cell"] = [with_interval(r.accuracy, r.low, r.high) for r in frame.itertuples()]
        table = frame.pivot(index="groups", columns="method", values="cell")[
            frame["method"].unique()
        ]
        kept = frame.groupby("groups")["kept"].agg(["min", "max"]).map("{:.0%}".format)
        spans = kept["min"].where(kept["min"] == kept["max"], kept["min"] + " to " + kept["max"])
        table.insert(0, "cache kept", spans, allow_duplicates=True)
        title = "Accuracy by the number of KV groups that keep the whole context [95% interval]"
        table = table.rename_axis(columns=None).reset_index(allow_duplicates=True)
        return Summary(title, table, [self._rule, *self.meta["notes"]])


def cache_curve(
    model: Any,
    trials: Iterable[Trial],
    rankings: HeadScores | Mapping[str, HeadScores],
    *,
    keep: Sequence[float] = KEEP,
    sink: int = SINK,
    recent: int = RECENT,
    max_new_tokens: int = 50,
    seed: int = 0,
    progress: bool = True,
) -> CacheCurve:
    """Give each ranking's top KV groups the whole context, and limit the others, at every position,
    to the first `sink` and the last `recent` tokens. It masks attention, and frees no memory.

    Args:
        rankings: Scores by head are pooled into groups by the mean. For the maximum, pass
            `scores.by_kv_group(pool="max")`.
        keep: Shares of the KV groups that keep the whole context.
    """
    limits, work = Limits(max_new_tokens), Work(Plan(), progress)
    return budget(model, trials, rankings, keep, sink, recent, limits, seed, work)


def check_options(keep: Sequence[float], sink: int, recent: int) -> list[float]:
    whole_number("sink", sink)
    whole_number("recent", recent, 1)
    shares = list(keep) if isinstance(keep, Iterable) else [keep]
    if not shares or not all(isinstance(x, Real) and 0 <= float(x) <= 1 for x in shares):
        raise InputError(f"keep must hold shares of the KV groups, from 0 to 1, not {keep!r}.")
    return shares


def budget(
    model: Any,
    trials: Iterable[Trial],
    rankings: Any,
    keep: Sequence[float],
    sink: int,
    recent: int,
    limits: Limits,
    seed: int,
    work: Work,
) -> CacheCurve:
    shares, seed = check_options(keep, sink, recent), whole_number("seed", seed)
    net, trials, rankings = connect(model), some_trials(trials), named(rankings)
    codec, window = Codec(net), Window(sink, recent, net.n_heads)
    prompts = tokenise(codec, trials)
    require_window(net)
    groups = list(product(range(net.n_layers), range(net.n_kv_heads)))
    orders: dict[str, list[Sequence[tuple[int, int]]]] = {}
    for name, scores in rankings.items():
        if not isinstance(scores, HeadScores):
            raise InputError(
                f"The ranking {name!r} must be HeadScores, to be pooled into KV groups."
            )
        require_same_model(net, name, scores)
        orders[name] = [scores.by_kv_group(net.n_kv_heads)._ranking()] * len(trials)
    orders["random"] = [
        random.Random(f"{seed} {digest(t.prompt)}").sample(groups, len(groups)) for t in trials
    ]

    size = net.n_heads // net.n_kv_heads
    counts = sorted({round(share * len(groups)) for share in shares})
    limited = {
        (name, count): [
            [Head(layer, group * size + i) for layer, group in order[count:] for i in range(size)]
            for order in orders[name]
        ]
        for name, count in product(orders, counts)
    }
    indexed = [replace(prompt, label=str(i)) for i, prompt in enumerate(prompts)]
    table, notes = sweep_table(codec, limits, window, [("cache", indexed, limited)], work)
    table["kept"] = [
        _kept(
            net, window, len(prompts[int(row.id)].tokens), orders[row.method][int(row.id)][row.k :]
        )
        for row in table.itertuples()
    ]
    table["id"] = [prompts[int(index)].label for index in table["id"]]
    notes += [note for scores in rankings.values() for note in scores._notes()]
    notes += leak(trials, list(rankings.values()), [])
    meta = net.describe() | {"sink": sink, "recent": recent, "seed": seed, "notes": notes}
    return CacheCurve(table.drop(columns="heads").rename(columns={"k": "groups"}), meta)


def _kept(net: Network, window: Window, length: int, limited: Sequence[tuple[int, int]]) -> float:
    """The share of keys that the prompt's last token still sees, of those that it would have."""
    starts = [max(0, length - (size or length)) for size in net.windows]
    evicted = sum(max(0, length - window.recent - max(window.sink, starts[i])) for i, _ in limited)
    return 1 - evicted / (net.n_kv_heads * sum(length - start for start in starts))
