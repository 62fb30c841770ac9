"""A KV-cache budget as a hook experiment: which groups of heads need the whole context?"""

import random
from collections.abc import Iterable, Mapping, Sequence
from itertools import product
from numbers import Real
from typing import cast

import numpy as np
import pandas as pd
from plotly.graph_objects import Figure

from locos_tl.errors import InputError, checked_seed, counted, one_of, whole_number
from locos_tl.io.display import Shown, Summary, with_interval
from locos_tl.model.check import connect, require_window
from locos_tl.model.decode import Limits
from locos_tl.model.identity import describe
from locos_tl.model.intervene import Window
from locos_tl.model.network import Network
from locos_tl.model.protocol import Model
from locos_tl.model.text import Codec
from locos_tl.plots import figures
from locos_tl.retrieval.causal.curve import METRICS, CurveMeta, mean_and_interval, resampling_note
from locos_tl.retrieval.causal.differences import in_words, paired_tests
from locos_tl.retrieval.causal.rankings import leak_note, named
from locos_tl.retrieval.causal.sweep import Conditions, Sweep, as_table, kept_trials
from locos_tl.retrieval.data.prompts import tokenise
from locos_tl.retrieval.data.trial import Trial, own_seed
from locos_tl.retrieval.data.trials import some_trials
from locos_tl.runs.runner import Runner
from locos_tl.scores.fit import require_fit
from locos_tl.scores.head_scores import HeadScores, without_layers
from locos_tl.scores.ranking import ranking_of, tie_notes

KEEP = (0.0, 0.1, 0.25, 0.5, 0.75, 1.0)
SINK = 4
RECENT = 32

KVGroups = Sequence[tuple[int, int]]  # each a layer and a KV head


class CacheCurve(Shown):
    """Accuracy against the share of the KV cache that is kept.

    Attributes:
        trials: A row for each method, number of full `groups` and trial, with its generation.
        meta: The model, `sink`, `recent` and the seed.
    """

    def __init__(self, trials: pd.DataFrame, meta: CurveMeta) -> None:
        self.trials = trials
        self.meta = meta

    def to_frame(self) -> pd.DataFrame:
        """`method, groups, kept, accuracy, low, high, nbytes`, with 95% intervals over trials.

        `groups` keep the whole context. `kept` is the mean share of the prompt's cache that
        remains, sink and recent tokens of the other groups included. `nbytes` is its mean size:
        what `compress` would hold at the end of a prompt.
        """
        table = []
        for (method, groups), rows in self.trials.groupby(["method", "groups"], sort=False):
            accuracy = mean_and_interval(rows["accuracy"], rows, self.meta["seed"], (0, 1))
            table.append((method, groups, rows["kept"].mean(), *accuracy, rows["nbytes"].mean()))
        columns = ["method", "groups", "kept", "accuracy", "low", "high", "nbytes"]
        return pd.DataFrame(table, columns=columns)

    def test(self, a: str, b: str, *, metric: str = "accuracy") -> pd.DataFrame:
        """`groups, difference, low, high, p`, as in `AblationCurve.test`."""
        one_of("metric", metric, METRICS)
        return paired_tests(self.trials, a, b, axis="groups", metric=metric, seed=self.meta["seed"])

    def reading(self) -> list[str]:
        """A sentence on the first ranking against random groups, at the smallest real budget."""
        lead = self.trials["method"].iloc[0]
        total = self.meta["kv_groups"]
        tests = self.test(lead, "random").query(f"0 < groups < {total}")
        if not len(tests):
            return []
        test = tests.iloc[0]
        verdict = in_words(test, "accuracy", lead, "random groups")
        return [f"If {test['groups']:.0f} of {total} KV groups keep the whole context, {verdict}"]

    @property
    def _rule(self) -> str:
        return f"Other groups see {self.meta['sink']} sink and {self.meta['recent']} recent tokens."

    def plot(self) -> Figure:
        """A curve for each ranking, and for groups drawn at random."""
        figure = figures.curves(
            self.to_frame()[["method", "kept", "accuracy", "low", "high"]],
            "Accuracy against the KV cache kept",
            f"{self._rule} Bands: 95% intervals",
            "cache kept",
            "accuracy",
            controls=["random"],
        )
        return figure.update_xaxes(tickformat=".0%")

    def _summary(self) -> Summary:
        frame = self.to_frame()
        frame["cell"] = [with_interval(r.accuracy, r.low, r.high) for r in frame.itertuples()]
        table = frame.pivot(index="groups", columns="method", values="cell")
        table = table[frame["method"].unique()]
        kept = frame.groupby("groups")["kept"].agg(["min", "max"]).map("{:.0%}".format)
        spans = kept["min"].where(kept["min"] == kept["max"], kept["min"] + " to " + kept["max"])
        table.insert(0, "cache kept", spans, allow_duplicates=True)
        table.insert(1, "MB", frame.groupby("groups")["nbytes"].mean() / 1e6, allow_duplicates=True)
        table = table.rename_axis(columns=None).reset_index(allow_duplicates=True)
        _, rows = next(iter(self.trials.groupby(["method", "groups"])))
        title = (
            "Accuracy by the number of KV groups that keep the whole context, "
            f"{counted(len(rows), 'trial')} [95% interval]"
        )
        return Summary(
            title, table, [self._rule, *self.reading(), *resampling_note(rows), *self.meta["notes"]]
        )


def cache_curve(
    model: Model,
    trials: Iterable[Trial],
    rankings: HeadScores | Mapping[str, HeadScores],
    *,
    keep: Sequence[float] = KEEP,
    sink: int = SINK,
    recent: int = RECENT,
    max_new_tokens: int = 50,
    thinking_budget: int = 1024,
    seed: int = 0,
    batch_size: int | None = None,
    chunk_size: int | None = None,
    progress: bool = True,
) -> CacheCurve:
    """Give each ranking's top KV groups the whole context, and limit the others, at every position,
    to the first `sink` and the last `recent` tokens. It masks attention; `compress` frees memory.

    Args:
        rankings: Scores by head are pooled into groups by the mean. For the maximum, pass
            `scores.by_kv_group(pool="max")`.
        keep: Shares of the KV groups that keep the whole context.
    """
    runner = Runner(batch_size, chunk_size, progress)
    limits = Limits(max_new_tokens, thinking_budget)
    shares = check_options(keep, sink, recent)
    seed = checked_seed(seed)
    trials = some_trials(trials)
    by_name = named(rankings)
    net = connect(model)
    codec = Codec(net)
    prompts = tokenise(codec, trials)
    require_window(net)
    groups = list(product(net.attention_layers, range(net.n_kv_heads)))
    counts = sorted({round(share * len(groups)) for share in shares})

    notes = []
    orders: dict[str, list[KVGroups]] = {}  # for each trial, the best group first
    for name, scores in by_name.items():
        if not isinstance(scores, HeadScores):
            raise InputError(f"The ranking {name!r} must be HeadScores, to be pooled into groups.")
        notes += require_fit(net, name, scores)
        by_group = without_layers(scores, net.headless_layers).by_kv_group(net.n_kv_heads)
        notes += tie_notes(by_group, counts)
        orders[name] = [ranking_of(by_group)] * len(trials)
    draws = [random.Random(own_seed(trial, seed)) for trial in trials]
    orders["random"] = [draw.sample(groups, len(groups)) for draw in draws]
    conditions: Conditions = {}
    for name, count in product(orders, counts):
        conditions[name, count] = [_heads_of(net, order[count:]) for order in orders[name]]

    window = Window(sink, recent, net.n_heads)
    swept = Sweep(codec, limits, window, runner).run("cache", prompts, conditions)
    table, lost = as_table(trials, [swept])
    held = []
    whole = []
    for (name, count), index in product(conditions, kept_trials([swept])):
        length = len(prompts[index].tokens)
        held.append(_bytes_held(net, window, length, orders[name][index][count:]))
        whole.append(_bytes_held(net, window, length, []))
    table.insert(table.columns.get_loc("heads"), "kept", np.divide(held, whole))
    table["nbytes"] = held
    notes += lost + leak_note(trials, by_name.values())
    meta = {**describe(net), "sink": sink, "recent": recent, "seed": seed, "notes": notes}
    meta["kv_groups"] = len(groups)
    table = table.drop(columns="heads").rename(columns={"k": "groups"})
    return CacheCurve(table, cast(CurveMeta, meta))


def check_options(keep: Sequence[float], sink: int, recent: int) -> list[float]:
    whole_number("sink", sink)
    whole_number("recent", recent, 1)
    shares = list(keep) if isinstance(keep, Iterable) else [keep]
    if not shares or not all(isinstance(x, Real) and 0 <= float(x) <= 1 for x in shares):
        raise InputError(f"keep must hold shares of the KV groups, from 0 to 1, not {keep!r}.")
    return shares


def _heads_of(net: Network, groups: KVGroups) -> list[tuple[int, int]]:
    size = net.n_heads // net.n_kv_heads
    return [(layer, group * size + i) for layer, group in groups for i in range(size)]


def _bytes_held(net: Network, window: Window, length: int, limited: KVGroups) -> int:
    """Of the keys and values that the prompt's last token still sees."""
    first_seen = [max(0, length - (size or length)) for size in net.backend.windows()]
    evicted = 0
    for layer, _ in limited:
        evicted += max(0, length - window.recent - max(window.sink, first_seen[layer]))
    whole = net.n_kv_heads * sum(length - first_seen[layer] for layer in net.attention_layers)
    return (whole - evicted) * 2 * net.d_head * net.dtype.itemsize
