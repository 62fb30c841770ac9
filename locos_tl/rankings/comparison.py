"""How far rankings of the same heads agree."""

from collections.abc import Mapping
from itertools import combinations

import pandas as pd
from plotly.graph_objects import Figure

from locos_tl.errors import InputError, one_of, warn
from locos_tl.io.display import Result, Summary, with_origin
from locos_tl.maths.statistics import spearman, top_k_chances, top_k_overlap
from locos_tl.model.view.identity import changed_parts, short_name
from locos_tl.plots import figures
from locos_tl.rankings.by_depth import DepthComparison
from locos_tl.rankings.head_scores import HeadScores, origins_of, without_layers
from locos_tl.rankings.ranking import (
    all_tied,
    checked_k,
    ranked_values,
    ranking_of,
    tie_notes,
    unit_of,
)
from locos_tl.rankings.sample import DELTANET_HEAD, KV_GROUP


class Comparison(Result):
    """Every pair of rankings, by rank correlation and by their top k."""

    def __init__(self, rankings: Mapping[str, HeadScores], k: int, notes: list[str]) -> None:
        self.k = k
        self._rankings = rankings
        self._notes = notes

    def _origin(self) -> str:
        return origins_of(self._rankings.values())

    def to_frame(self) -> pd.DataFrame:
        """`a, b, spearman, overlap, shared`: the share of the top k in common, and those heads.

        Where scores tie, the overlap is the mean over all ways to break the ties, and `shared`
        names the heads that are in both whichever way. A ranking whose scores are all tied has no
        top k, and so no overlap.
        """
        rows = []
        for (a, first), (b, second) in combinations(self._rankings.items(), 2):
            overlap = float("nan")
            if not (all_tied(first) or all_tied(second)):
                overlap = top_k_overlap(ranked_values(first), ranked_values(second), self.k)
            theirs = set(self._surely_on_top(second))
            shared = " ".join(name for name in self._surely_on_top(first) if name in theirs)
            rho = spearman(ranked_values(first), ranked_values(second))
            rows.append((a, b, rho, overlap, shared))
        return pd.DataFrame(rows, columns=["a", "b", "spearman", "overlap", "shared"])

    def _surely_on_top(self, scores: HeadScores) -> list[str]:
        sure = int((top_k_chances(ranked_values(scores), self.k) == 1).sum())
        return [str(head) for head in ranking_of(scores)[:sure]]

    @with_origin
    def plot(self, measure: str = "overlap") -> Figure:
        """The matrix of "overlap" or of "spearman"."""
        one_of("measure", measure, ("overlap", "spearman"))
        names = list(self._rankings)
        table = self.to_frame().pivot(index="b", columns="a", values=measure)
        table = table.loc[names[1:], names[:-1]].rename_axis(index=None, columns=None)
        title = f"Share of the top {self.k} in common" if measure == "overlap" else "Spearman ρ"
        return figures.matrix(table, title, "", measure, signed=measure == "spearman")

    def _summary(self) -> Summary:
        first = next(iter(self._rankings.values()))
        chance = self.k / len(ranked_values(first))
        note = f"overlap: of the top {self.k} {unit_of(first)}s; {chance:.2f} by chance."
        table = self.to_frame().drop(columns="shared")
        return Summary("Agreement between rankings", table, [note, *self._notes])


def compare(
    rankings: Mapping[str, HeadScores], *, k: int | None = None, by_depth: bool = False
) -> Comparison | DepthComparison:
    """Compare two or more rankings of one model's heads, over all heads and in the top k (20).

    If one of them is by KV group, the others are pooled into those groups by the mean. Rankings
    of different shapes, or any with `by_depth`, are compared by relative depth instead.
    """
    named = dict(rankings) if isinstance(rankings, Mapping) else {}
    if len(named) < 2 or not all(isinstance(scores, HeadScores) for scores in named.values()):
        raise InputError("Give at least two rankings, as a mapping from name to HeadScores.")
    if by_depth or not _have_the_same_heads(list(named.values())):
        smallest = min(named.values(), key=lambda scores: len(ranked_values(scores)))
        return DepthComparison(named, _top_count(smallest, k))
    notes = []
    by_group = [scores for scores in named.values() if unit_of(scores) == KV_GROUP]
    for name, scores in named.items():
        if by_group and unit_of(scores) != KV_GROUP:
            named[name] = scores.by_kv_group(by_group[0].values.shape[1])
            notes.append(f"{name} is pooled into KV groups by the mean.")
    if note := _different_models(list(named.values())):
        notes.append(note)
        warn(note)
    headless = sorted({i for x in named.values() for i in x.meta.get("headless_layers", [])})
    named = {name: without_layers(scores, headless) for name, scores in named.items()}
    first = next(iter(named.values()))
    k = _top_count(first, k)
    for name, scores in named.items():
        if all_tied(scores):
            notes += tie_notes(scores, [k])
        elif tie_notes(scores, [k]):
            notes.append(f"{name} has ties at the edge of its top {k}: each counts by its chance.")
    return Comparison(named, k, notes)


def _top_count(scores: HeadScores, k: int | None) -> int:
    if k is None:
        return min(20, max(1, len(ranked_values(scores)) // 4))
    return checked_k(scores, k, 1)


def _have_the_same_heads(rankings: list[HeadScores]) -> bool:
    """Scores by KV group fit any number of heads that falls into those groups."""
    kinds = {(len(scores.values), unit_of(scores) == DELTANET_HEAD) for scores in rankings}
    heads = {scores.values.shape[1] for scores in rankings if unit_of(scores) != KV_GROUP}
    groups = {scores.values.shape[1] for scores in rankings if unit_of(scores) == KV_GROUP}
    divide = all(n_heads % n_groups == 0 for n_heads in heads for n_groups in groups)
    return len(kinds) == 1 and len(heads) <= 1 and len(groups) <= 1 and divide


def _different_models(rankings: list[HeadScores]) -> str | None:
    metas = [scores.meta for scores in rankings]
    known = [meta for meta in metas if "identity" in meta]
    conventions = {meta["weights"] for meta in known}
    if len(known) < len(metas) or len(conventions) > 1:  # then only their names can tell
        names = {short_name(meta["model"]) for meta in metas if meta.get("model")}
        if len(names) > 1:
            return f"These scores are from different models: {', '.join(sorted(names))}."
    changed = {part for meta in known[1:] for part in changed_parts(meta, known[0])}
    if changed:
        parts = " and ".join(sorted(changed))
        return f"These scores are from different models, which differ in their {parts}."
    return None
