"""`compress`: a KV cache that is really smaller."""

from typing import Any

import pandas as pd
from plotly.graph_objects import Figure

from locos_tl.defaults import RECENT, SINK
from locos_tl.io.display import Result, Summary, with_origin
from locos_tl.model.small_cache.cache import SmallCache
from locos_tl.model.small_cache.rules import Rule
from locos_tl.model.small_cache.targets import PlainTarget, target_of
from locos_tl.model.view.undo import UserBlock, borrows_model
from locos_tl.plots import figures


class Compression(Result):
    """A model's small cache, which is in use inside a `with` block."""

    def __init__(self, target: PlainTarget, cache: SmallCache, notes: list[str]) -> None:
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
        return self._cache.nbytes

    def to_frame(self) -> pd.DataFrame:
        """`layer, kv_head, entries`: what each KV group held then, over all rows of the batch."""
        rows = [
            (layer, kv_head, entries)
            for layer, groups in self._cache.held.items()
            for kv_head, entries in enumerate(groups)
        ]
        return pd.DataFrame(rows, columns=["layer", "kv_head", "entries"])

    @with_origin
    def plot(self) -> Figure:
        """Which groups got the budget."""
        table = self.to_frame().pivot(index="kv_head", columns="layer", values="entries")
        table = table.astype(float).rename_axis(index="KV group")
        return figures.matrix(table, "The entries that each KV group holds", "", "entries")

    def _summary(self) -> Summary:
        entries = self.to_frame()["entries"]
        row = {
            "keep": self._cache.rule.keep,
            "KV groups": len(entries),
            "fewest entries": entries.min(),
            "most entries": entries.max(),
            "MB held": self.nbytes / 1e6,
        }
        return Summary("A compressed KV cache", pd.DataFrame([row]), self._notes)


@borrows_model
def compress(
    model: Any,
    *,
    keep: float,
    sink: int = SINK,
    recent: int = RECENT,
    reread: bool = True,
) -> Compression:
    """Inside the block, the KV cache keeps only the tokens that heads write most from.

    Args:
        model: One from `load`, for `locos_tl.generate`; or a plain `transformers` model, for its
            own `generate`.
        keep: The share of the whole cache that may be held.
        sink: How many first tokens every KV group keeps in any case, and `recent` how many last.
        reread: When a later turn is added to a cache, read the conversation again with it. Without,
            the turn is quick, and what it asks about may be gone.
    """
    rule = Rule(keep, sink, recent)
    target = target_of(model)
    notes = [f"Every group keeps at least the first {sink} and the last {recent} tokens."]
    return Compression(target, target.cache_for(rule, reread), notes)
