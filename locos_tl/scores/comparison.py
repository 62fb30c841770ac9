"""How far rankings of the same heads agree."""

from collections.abc import Mapping
from itertools import combinations

import pandas as pd
from plotly.graph_objects import Figure

from locos_tl.errors import InputError, one_of, warn
from locos_tl.io.display import Shown, Summary
from locos_tl.maths.statistics import spearman
from locos_tl.plots import figures
from locos_tl.scores.head_scores import HeadScores


class Comparison(Shown):
    """Every pair of rankings, by rank correlation and by their top k."""

    def __init__(self, rankings: Mapping[str, HeadScores], k: int, notes: list[str]) -> None:
        self._rankings, self.k, self._notes = rankings, k, notes

    def to_frame(self) -> pd.DataFrame:
        """`a, b, spearman, overlap, shared`: the share of the top k in common, and those heads.

        A ranking whose scores are all tied has no top k, and so no overlap.
        """
        rows = []
        for (a, first), (b, second) in combinations(self._rankings.items(), 2):
            tied, theirs = first._all_tied or second._all_tied, set(second._ranking()[: self.k])
            shared = [str(h) for h in first._ranking()[: self.k] if h in theirs and not tied]
            overlap = float("nan") if tied else len(shared) / self.k
            rows.append((a, b, spearman(first.values, second.values), overlap, " ".join(shared)))
        return pd.DataFrame(rows, columns=["a", "b", "spearman", "overlap", "shared"])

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
        chance = (
            f"overlap: of the top {self.k} {first._unit}s; {self.k / first.values.numel():.2f} "
            f"by chance."
        )
        return Summary(
            "Agreement between rankings",
            self.to_frame().drop(columns="shared"),
            [chance, *self._notes],
        )


def compare(rankings: Mapping[str, HeadScores], *, k: int | None = None) -> Comparison:
    """Compare two or more rankings of one model's heads, over all heads and in the top k (20).

    If one of them is by KV group, the others are pooled into those groups by the mean.
    """
    named = dict(rankings) if isinstance(rankings, Mapping) else {}
    if len(named) < 2 or not all(isinstance(scores, HeadScores) for scores in named.values()):
        raise InputError("Give at least two rankings, as a mapping from name to HeadScores.")
    notes = [note for scores in named.values() for note in scores._notes()]
    if groups := [s.values.shape[1] for s in named.values() if s._grouped]:
        notes += [
            f"{name} is pooled into KV groups by the mean."
            for name, s in named.items()
            if not s._grouped
        ]
        named = {name: s if s._grouped else s.by_kv_group(groups[0]) for name, s in named.items()}
    if len({scores.values.shape for scores in named.values()}) > 1:
        sizes = ", ".join(
            "{} is {} × {}".format(name, *s.values.shape) for name, s in named.items()
        )
        raise InputError(f"These scores are from different models ({sizes}): compare one model's.")
    models = {
        str(s.meta["model"]).rpartition("/")[2].lower()
        for s in named.values()
        if s.meta.get("model")
    }
    if len(models) > 1:
        notes.append(f"These scores are from different models: {', '.join(sorted(models))}.")
        warn(notes[-1])
    first = next(iter(named.values()))
    k = min(20, max(1, first.values.numel() // 4)) if k is None else first._count(k, 1)
    return Comparison(named, k, notes)
