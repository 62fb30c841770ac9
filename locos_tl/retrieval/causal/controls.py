"""Heads to ablate for comparison. Every trial gets a draw of its own, so that a control's mean
and interval cover the luck of the draw at the cost of a single run."""

import random
from collections import Counter
from collections.abc import Sequence

from locos_tl.heads import Head

HEAD_CONTROLS = ("random", "layer_matched", "bottom")
CONTROLS = (*HEAD_CONTROLS, "no_needle", "wrong_question")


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
