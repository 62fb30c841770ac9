"""A KV-cache budget as a hook experiment: which groups of heads need the whole context?"""

import random
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from functools import lru_cache
from itertools import product
from numbers import Real

import numpy as np
import torch

from locos_tl.curves.curve import Axis, Curve, Design
from locos_tl.data.prompts import tokenise
from locos_tl.data.trial import Trial, own_seed
from locos_tl.data.trials import data_name, some_trials
from locos_tl.defaults import MAX_NEW_TOKENS, RECENT, SINK, THINKING_BUDGET
from locos_tl.errors import InputError, checked_seed, whole_number
from locos_tl.model.checking.self_check import checked_view, require_window
from locos_tl.model.intervening.head_edits import Window
from locos_tl.model.small_cache.layout import Reach
from locos_tl.model.text.reply import Limits
from locos_tl.model.text.tokenizer import Tokenizer
from locos_tl.model.view.identity import describe
from locos_tl.model.view.model_view import ModelView
from locos_tl.model.view.protocol import Model
from locos_tl.model.view.undo import borrows_model
from locos_tl.rankings.fit import require_fit
from locos_tl.rankings.head_scores import HeadScores, without_layers
from locos_tl.rankings.ranking import ranking_of, tie_notes
from locos_tl.retrieval.causal.rankings import held_out, named
from locos_tl.retrieval.causal.sweep import Conditions, Sweep, as_table, kept_trials
from locos_tl.runs.runner import Runner

KEEP = (0.0, 0.1, 0.25, 0.5, 0.75, 1.0)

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
    max_new_tokens: int = MAX_NEW_TOKENS,
    thinking_budget: int = THINKING_BUDGET,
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
    view = checked_view(model)
    tokenizer = Tokenizer(view)
    prompts = tokenise(tokenizer, trials)
    require_window(view)
    groups = list(product(view.attention_layers, range(view.n_kv_heads)))
    counts = sorted({round(share * len(groups)) for share in shares})

    notes = []
    orders: dict[str, list[KVGroups]] = {}  # for each trial, the best group first
    for name, scores in by_name.items():
        if not isinstance(scores, HeadScores):
            raise InputError(f"The ranking {name!r} must be HeadScores, to be pooled into groups.")
        notes += require_fit(view, name, scores)
        by_group = without_layers(scores, view.headless_layers).by_kv_group(view.n_kv_heads)
        notes += tie_notes(by_group, counts)
        orders[name] = [ranking_of(by_group)] * len(trials)
    draws = [random.Random(own_seed(trial, seed)) for trial in trials]
    orders["random"] = [draw.sample(groups, len(groups)) for draw in draws]
    conditions: Conditions = {}
    for name, count in product(orders, counts):
        conditions[name, count] = [_heads_of(view, order[count:]) for order in orders[name]]

    window = Window(sink, recent, view.n_heads)
    swept = Sweep(tokenizer, limits, window, runner).run("cache", prompts, conditions)
    table, lost = as_table(trials, [swept], held_out(trials, by_name.values()))
    held = []
    whole = []
    for (name, count), index in product(conditions, kept_trials([swept])):
        length = len(prompts[index].tokens)
        held.append(_bytes_held(view, window, length, orders[name][index][count:]))
        whole.append(_bytes_held(view, window, length, []))
    table.insert(table.columns.get_loc("heads"), "kept", np.divide(held, whole))
    table["nbytes"] = held
    rule = (
        f"groups: how many of the {len(groups)} KV groups keep the whole context. The others see "
        f"{sink} sink and {recent} recent tokens."
    )
    meta = {
        **describe(view),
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


def _heads_of(view: ModelView, groups: KVGroups) -> list[tuple[int, int]]:
    size = view.n_heads // view.n_kv_heads
    return [(layer, group * size + i) for layer, group in groups for i in range(size)]


def _bytes_held(view: ModelView, window: Window, length: int, limited: KVGroups) -> int:
    """Of the keys and values that the prompt's last token still sees."""
    n_limited = Counter(layer for layer, _ in limited)
    sizes = view.backend.windows()
    held = 0
    for layer in view.attention_layers:
        held += n_limited[layer] * _seen(Reach(window.sink, window.recent, sizes[layer]), length)
        held += (view.n_kv_heads - n_limited[layer]) * _seen(Reach(window=sizes[layer]), length)
    return held * 2 * view.d_head * view.dtype.itemsize


@lru_cache(maxsize=4096)
def _seen(reach: Reach, length: int) -> int:
    positions = torch.arange(length)[None]
    return int(reach.sees(positions[:, -1:], positions).sum())
