"""Which trials belong together: they stay on one side of a split, and are resampled as one."""

from collections.abc import Callable, Sequence, Set
from itertools import pairwise
from typing import Any

from locos_tl.data.trial import Trial, context_text, meta_of
from locos_tl.errors import InputError, counted
from locos_tl.io.files import digest

_PASSAGE = 200  # characters that make a prompt's line a passage of its own


def text_label(text: str) -> str:
    """The same for texts that differ only in case and spacing."""
    return digest(" ".join(text.casefold().split()))


def _needle_and_groups(trial: Trial) -> list[str]:
    spans = trial.spans or [(0, len(trial.prompt))]
    labels = [text_label(trial.prompt[start:end]) for start, end in spans]
    groups = trial.meta.get("groups", [])
    if not isinstance(groups, (list, tuple)):
        groups = [groups]
    return labels + [digest(f"group {group}") for group in groups]


def _passages(trial: Trial) -> list[str]:
    """Its context; or, where none is marked, each long line that holds a needle."""
    if passage := meta_of(trial).get("passage"):
        return [str(passage)]
    if trial.context_span:
        return [text_label(context_text(trial))]
    labels = []
    for start, end in trial.spans:
        before = trial.prompt[:start].rpartition("\n")[2]
        line = before + trial.prompt[start:end] + trial.prompt[end:].partition("\n")[0]
        if len(line) >= _PASSAGE:
            labels.append(text_label(line))
    return labels


def ties(trial: Trial) -> list[str]:
    """Labels for all that a trial must not share with a held-out one."""
    labels = _needle_and_groups(trial) + _passages(trial)
    if pool := meta_of(trial).get("pool"):
        labels.append(digest(f"pool {pool}"))
    return list(dict.fromkeys(labels))


def is_among(trial: Trial, used: Set[str]) -> bool:
    """Whether trials with those `ties` had its needle, its passage, its group or its fact."""
    meta = meta_of(trial)
    if "fact" in meta and "relation" in meta:  # a name in common does not make it the same trial
        return digest(f"group {meta['relation']}: {meta['fact']}") in used
    return not used.isdisjoint(_needle_and_groups(trial) + _passages(trial))


def _dependence(trial: Trial) -> list[str]:
    """Labels for what makes trials succeed or fail together."""
    meta = meta_of(trial)
    if "fact" in meta and "relation" in meta:  # its groups also hold names, which do not
        return [digest(f"fact {meta['relation']} {meta['fact']}")]
    return _needle_and_groups(trial) + _passages(trial)


def sharing(labels: Sequence[Sequence[str]]) -> Any:
    """SciPy's `DisjointSet` of the indices, in which those with a label in common are joined."""
    from scipy.cluster.hierarchy import DisjointSet

    linked = DisjointSet(range(len(labels)))
    owners: dict[str, int] = {}
    for index, own in enumerate(labels):
        for label in own:
            linked.merge(owners.setdefault(label, index), index)
    return linked


def _linked(
    trials: Sequence[Trial], labels_of: Callable[[Trial], list[str]], *, by_prompt: bool
) -> list[set[int]]:
    """Sets of indices that a chain of shared labels joins, or else prompts that begin alike."""
    linked = sharing([labels_of(trial) for trial in trials])
    if by_prompt:
        unmarked = [i for i, trial in enumerate(trials) if trial.spans and not trial.context_span]
        for a, b in pairwise(sorted(unmarked, key=lambda i: trials[i].prompt)):
            if _share_a_passage(trials[a], trials[b]):
                linked.merge(a, b)
    return linked.subsets()


def _share_a_passage(a: Trial, b: Trial) -> bool:
    """Two questions after one passage: the prompts are the same up to the end of both needles."""
    end = max(a.spans[-1][1], b.spans[-1][1])
    return a.prompt[:end] == b.prompt[:end]


def related(trials: Sequence[Trial]) -> list[set[int]]:
    """The sets of indices that a split must keep together."""
    return _linked(trials, ties, by_prompt=True)


def halves(trials: Sequence[Trial]) -> tuple[list[int], list[int]]:
    """The indices of two sets of nearly equal size that have nothing in common."""
    return two_sides(related(trials), counted(len(trials), "trial"))


def two_sides(sets: Sequence[Set[int]], what: str) -> tuple[list[int], list[int]]:
    """Each set goes whole to the side that is the smaller so far."""
    if len(sets) < 2:
        raise InputError(
            f"Cannot split {what} into two sets with no needle, passage or group in common: add "
            "some on other passages, so that they can be held out."
        )
    sides: tuple[list[int], list[int]] = ([], [])
    for indices in sorted(sets, key=lambda indices: (-len(indices), min(indices))):
        min(sides, key=len).extend(indices)
    return sorted(sides[0]), sorted(sides[1])


def group_names(trials: Sequence[Trial]) -> list[str]:
    """For each trial, the group that it is resampled with. No name depends on the order."""
    names = [""] * len(trials)
    for indices in _linked(trials, _dependence, by_prompt=True):
        name = min(label for index in indices for label in _dependence(trials[index]))
        for index in indices:
            names[index] = name
    return names


def leak_note(count: int, total: int) -> str:
    return (
        f"{count} of {total} trials are not held out: they share a needle, passage, fact or name "
        "with those used for scoring or calibration. Trials.split() gives two sets that do not."
    )
