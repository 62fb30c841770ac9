"""The heads that an experiment ablates: the user's rankings, and controls to compare them with.

Every trial gets its own draw of a random control, so that the control's mean and interval cover the
luck of the draw at the cost of a single run.
"""

import random
from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

from locos_tl.data.task import Task
from locos_tl.data.trial import Trial
from locos_tl.data.trials import leak_note, related, ties
from locos_tl.errors import InputError, warn, whole_number
from locos_tl.heads import Head, HeadLike
from locos_tl.model.view.model_view import ModelView
from locos_tl.rankings.head_scores import HeadScores, require_fit, without_layers
from locos_tl.runs.runner import Runner

HEAD_CONTROLS = ("random", "layer_matched", "bottom")
CONTROLS = (*HEAD_CONTROLS, "no_needle", "wrong_question")

DEFAULT_K = (0, 5, 10, 20)
Rankings = HeadScores | Mapping[str, HeadScores | Sequence[HeadLike]]


def control_heads(
    control: str, ranking: Sequence[Head], k: int, every_head: Sequence[Head], seed: str
) -> list[Head]:
    """k heads to set against the top k of `ranking`. `seed` names the trial and the run."""
    if control == "bottom":
        return list(ranking[::-1][:k])
    heads = list(every_head)
    random.Random(f"{control} {seed}").shuffle(heads)
    return heads[:k] if control == "random" else _layer_matched(ranking[:k], heads)


def _layer_matched(top: Sequence[Head], shuffled: list[Head]) -> list[Head]:
    """For each top head, another from its layer, or from the nearest layer that has one left.

    Top heads themselves are taken only once every other head has been.
    """
    tested = set(top)
    free = [head for head in shuffled if head not in tested]
    chosen = []
    unmatched = list(top)
    distance = 0
    while unmatched and free:
        for head in list(unmatched):
            if match := next((h for h in free if abs(h.layer - head.layer) == distance), None):
                free.remove(match)
                unmatched.remove(head)
                chosen.append(match)
        distance += 1
    return chosen + unmatched


def unmatched_note(ranking: Sequence[Head], counts: Sequence[int], n_heads: int) -> list[str]:
    """A sentence, if the top heads fill over half of a layer, which then has too few others."""
    shortfalls = []
    for k in counts:
        by_layer = Counter(head.layer for head in ranking[:k])
        if missing := sum(max(0, 2 * count - n_heads) for count in by_layer.values()):
            shortfalls.append(f"{missing} of {k}")
    if not shortfalls:
        return []
    return [
        f"Some layers have too few other heads, so layer_matched takes {', '.join(shortfalls)} "
        "from the nearest layers."
    ]


def named(rankings: Any) -> dict[str, Any]:
    if isinstance(rankings, HeadScores):
        rankings = {rankings.method: rankings}
    if not isinstance(rankings, Mapping) or not rankings:
        raise InputError("rankings must map at least one name to HeadScores or to a list of heads.")
    for name in rankings:
        if not isinstance(name, str) or name in ("none", *CONTROLS):
            raise InputError(f"A ranking cannot be named {name!r}: use text that names no control.")
    return dict(rankings)


def checked_counts(k: Any, name: str = "k") -> list[int]:
    """Numbers of heads, in order and without repeats."""
    counts = sorted({whole_number(name, x) for x in (k if isinstance(k, Iterable) else [k])})
    if not counts:
        raise InputError(f"{name} is empty: give some numbers of heads, such as [0, 5, 10].")
    return counts


def counts_for(view: ModelView, k: int | Sequence[int] | None, name: str = "k") -> list[int]:
    total = len(view.heads)
    if k is None:
        return sorted({min(count, total) for count in DEFAULT_K})
    counts = checked_counts(k, name)
    if counts[-1] > total:
        raise InputError(f"{name}={counts[-1]} is more than the model's {total} heads: lower it.")
    return counts


def rank_heads(
    runner: Runner, rankings: Mapping[str, Any], counts: list[int], with_mlps: bool = False
) -> dict[str, list[Head]]:
    """Each ranking's heads, best first. Ties, and scores of a changed model, get a note."""
    ranked = {}
    view = runner.view
    for name, ranking in rankings.items():
        if isinstance(ranking, HeadScores):
            runner.notes += require_fit(view, name, ranking)
            by_head = without_layers(ranking, view.headless_layers).by_head(view.n_heads)
            runner.notes += by_head.tie_notes(counts)
            ranked[name] = by_head.order
        else:
            ranked[name] = (view.checked_parts if with_mlps else view.checked_heads)(ranking)
        if len(ranked[name]) < counts[-1]:
            raise InputError(
                f"k={counts[-1]} is more than the {len(ranked[name])} heads of {name!r}: lower it."
            )
    return ranked


def ties_behind(rankings: Iterable[Any]) -> set[str]:
    """The labels (see `ties`) of the trials that these rankings were scored on."""
    samples = [x.sample for x in rankings if isinstance(x, HeadScores) and x.sample]
    return {
        tie for sample in samples for record in sample.records for tie in record.get("ties", ())
    }


def held_out(
    trials: Sequence[Trial], rankings: Iterable[Any], calibration: Sequence[Trial | str] = ()
) -> list[bool]:
    """Whether each trial has nothing in common with those behind the scores or the means."""
    used = ties_behind(rankings)
    texts = {item for item in calibration if isinstance(item, str)}
    leaked = {i for i, t in enumerate(trials) if t.prompt in texts or not used.isdisjoint(ties(t))}
    together = [*trials, *(item for item in calibration if isinstance(item, Trial))]
    for indices in related(together):
        if max(indices) >= len(trials):
            leaked |= {index for index in indices if index < len(trials)}
    if leaked:
        warn(leak_note(len(leaked), len(trials)))
    return [index not in leaked for index in range(len(trials))]


def held_out_pairs(task: Task, rankings: Iterable[Any]) -> list[bool]:
    """Whether each pair has nothing in common with the trials behind the scores."""
    used = ties_behind(rankings)
    is_held_out = [used.isdisjoint(item.ties) for item in task.items]
    if not all(is_held_out):
        warn(leak_note(is_held_out.count(False), len(task)))
    return is_held_out


def leading(rankings: Collection[str]) -> str:
    """The name of the ranking that controls refer to: locos, or else the first."""
    return "locos" if "locos" in rankings else next(iter(rankings))
