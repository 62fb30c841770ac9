"""A KV-cache budget as a hook experiment: which groups of heads need the whole context?"""

import random
from collections.abc import Iterable, Mapping, Sequence
from itertools import product
from numbers import Real

import numpy as np

from locos_tl.errors import InputError, checked_seed, whole_number
from locos_tl.model.check import connect, require_window
from locos_tl.model.decode import Limits
from locos_tl.model.identity import describe
from locos_tl.model.intervene import Window
from locos_tl.model.network import Network
from locos_tl.model.protocol import Model
from locos_tl.model.text import Codec
from locos_tl.model.undo import borrows_model
from locos_tl.retrieval.causal.curve import Axis, Curve, Design
from locos_tl.retrieval.causal.rankings import held_out, named
from locos_tl.retrieval.causal.sweep import Conditions, Sweep, as_table, kept_trials
from locos_tl.retrieval.data.prompts import tokenise
from locos_tl.retrieval.data.trial import Trial, own_seed
from locos_tl.retrieval.data.trials import data_name, some_trials
from locos_tl.runs.runner import Runner
from locos_tl.scores.fit import require_fit
from locos_tl.scores.head_scores import HeadScores, without_layers
from locos_tl.scores.ranking import ranking_of, tie_notes

KEEP = (0.0, 0.1, 0.25, 0.5, 0.75, 1.0)
SINK = 4
RECENT = 32

KVGroups = Sequence[tuple[int, int]]  # each a layer and a KV head


@borrows_model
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
) -> Curve:
    """Give each ranking's top KV groups the whole context, and limit the others, at every position,
    to the first `sink` and the last `recent` tokens. It masks attention; `compress` frees memory.

    Args:
        rankings: Scores by head are pooled into groups by the mean. For the maximum, pass
            `scores.by_kv_group(pool="max")`.
        keep: Shares of the KV groups that keep the whole context.

    The frame's `groups` is their number. `kept` is the mean share of a prompt's cache that remains,
    and `nbytes` its mean size: what `compress` would hold at the end of the prompt.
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
    table, lost = as_table(trials, [swept], held_out(trials, by_name.values()))
    held = []
    whole = []
    for (name, count), index in product(conditions, kept_trials([swept])):
        length = len(prompts[index].tokens)
        held.append(_bytes_held(net, window, length, orders[name][index][count:]))
        whole.append(_bytes_held(net, window, length, []))
    table.insert(table.columns.get_loc("heads"), "kept", np.divide(held, whole))
    table["nbytes"] = held
    rule = (
        f"groups: how many of the {len(groups)} KV groups keep the whole context. The others see "
        f"{sink} sink and {recent} recent tokens."
    )
    meta = {
        **describe(net),
        "data": data_name(trials),
        "sink": sink,
        "recent": recent,
        "kv_groups": len(groups),
        "seed": seed,
        "reference": next(iter(by_name)),
        "controls": ["random"],
        "metric": "accuracy",
        "notes": [rule, *notes, *lost],
    }
    design = Design(
        "Accuracy against the KV cache kept",
        Axis("groups", "cache kept", untouched=len(groups), drawn_as="kept"),
        metrics=("accuracy", "score", "logprob"),
        printed=("accuracy",),
        rival="random",
        means=("kept", "nbytes"),
    )
    return Curve(table.drop(columns="heads").rename(columns={"k": "groups"}), meta, design)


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
