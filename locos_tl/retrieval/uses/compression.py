"""`compress`: a KV cache that is really smaller."""

from typing import Any

import pandas as pd
from plotly.graph_objects import Figure

from locos_tl.defaults import RECENT, SINK
from locos_tl.errors import InputError, finite_number
from locos_tl.heads import Head
from locos_tl.io.display import Result, Summary, with_origin
from locos_tl.model.small_cache.cache import SmallCache
from locos_tl.model.small_cache.targets import PlainTarget, target_of
from locos_tl.model.view.undo import UserBlock, borrows_model
from locos_tl.plots import figures
from locos_tl.rankings.fit import require_fit_to
from locos_tl.rankings.head_scores import HeadScores, without_layers
from locos_tl.rankings.ranking import ranking_of, tie_notes
from locos_tl.retrieval.causal.cache_budget import check_options


class Compression(Result):
    """A model's small cache, which is in use inside a `with` block.

    Attributes:
        groups: The KV groups that keep every position, best first.
    """

    def __init__(
        self, target: PlainTarget, cache: SmallCache, groups: list[Head], notes: list[str]
    ) -> None:
        self.groups = groups
        self.meta = target.describe()
        self._target = target
        self._cache = cache
        self._notes = notes
        self._entered: list[UserBlock] = []

    def __enter__(self) -> "Compression":
        self._entered.append(UserBlock(self._target.model, self._target.using(self._cache)))
        return self

    def __exit__(self, *error: object) -> None:
        self._entered.pop().close()

    @property
    def nbytes(self) -> int:
        """The keys and values held at the end of the last call; 0 before the first."""
        return sum(self._cache.held.values())

    def to_frame(self) -> pd.DataFrame:
        """`layer, kv_head, whole`: a row for each KV group."""
        rows = [
            (layer, kv_head, reach.recent is None)
            for layer, reaches in self._cache.reaches.items()
            for kv_head, reach in enumerate(reaches)
        ]
        return pd.DataFrame(rows, columns=["layer", "kv_head", "whole"])

    @with_origin
    def plot(self) -> Figure:
        """Where the whole groups are."""
        table = self.to_frame().pivot(index="kv_head", columns="layer", values="whole")
        table = table.astype(float).rename_axis(index="KV group")
        title = "The KV groups that keep every position"
        return figures.matrix(table, title, self._notes[0], "whole").update_traces(showscale=False)

    def _summary(self) -> Summary:
        row = {
            "KV groups": len(self.to_frame()),
            "whole": len(self.groups),
            "MB held": self.nbytes / 1e6,
        }
        return Summary("A compressed KV cache", pd.DataFrame([row]), self._notes)


@borrows_model
def compress(
    model: Any, scores: HeadScores, *, keep: float, sink: int = SINK, recent: int = RECENT
) -> Compression:
    """Inside the block, only the top KV groups keep every position. The others keep the first
    `sink` and the last `recent`, and drop the rest as the prompt is read.

    Args:
        model: One from `load`, for `locos_tl.generate`; or a plain `transformers` model, for its
            own `generate`.
        scores: They are pooled into KV groups by the mean, as in `cache_curve`.
        keep: The share of the KV groups that keep every position.
    """
    [share] = check_options([finite_number("keep", keep)], sink, recent)
    if not isinstance(scores, HeadScores):
        raise InputError(
            f"scores must be HeadScores, such as score_heads(...)['locos'], not "
            f"{type(scores).__name__}."
        )
    target = target_of(model)
    shape = (target.n_layers, target.n_heads, target.n_kv_heads)
    notes = [f"The other groups keep {sink} sink and {recent} recent tokens."]
    notes += require_fit_to(target.describe(), shape, scores.method, scores)
    headless = [layer for layer in range(target.n_layers) if layer not in target.attention_layers]
    by_group = without_layers(scores, headless).by_kv_group(target.n_kv_heads)
    ranking = ranking_of(by_group)
    whole = ranking[: round(share * len(ranking))]
    notes += tie_notes(by_group, [len(whole)])
    cache = target.cache_for(set(whole), sink, recent)
    return Compression(target, cache, whole, notes)
