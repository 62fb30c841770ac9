"""Heads to ablate for comparison. Every trial gets a draw of its own, so that a control's mean
and interval cover the luck of the draw at the cost of a single run."""

import random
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
