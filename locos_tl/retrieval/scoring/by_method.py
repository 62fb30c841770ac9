"""Several methods' scores on the same trials."""

from collections import Counter
from collections.abc import Iterator, Mapping

import pandas as pd
from plotly.graph_objects import Figure

from locos_tl.errors import InputError, one_of
from locos_tl.io.display import Result, Summary, with_origin
from locos_tl.plots import figures
from locos_tl.rankings.head_scores import HeadScores, origins_of

_HEADS_SHOWN = 6


class Scores(Result, Mapping[str, HeadScores]):
    """A mapping from method name to `HeadScores`, all from the same trials."""

    def __init__(self, by_method: Mapping[str, HeadScores]) -> None:
        self._by_method = dict(by_method)

    def __getitem__(self, method: str) -> HeadScores:
        if method not in self._by_method:
            raise KeyError(f"{method!r} was not scored; there are {', '.join(self)}")
        return self._by_method[method]

    def __iter__(self) -> Iterator[str]:
        return iter(self._by_method)

    def __len__(self) -> int:
        return len(self._by_method)

    def _origin(self) -> str:
        return origins_of(self.values())

    @property
    def trials(self) -> pd.DataFrame:
        """Every trial's generation and verdict, scored or not."""
        return next(iter(self.values())).trials

    def to_frame(self) -> pd.DataFrame:
        """A row for each method and head: `method, layer, head, score, low, high`."""
        frames = {method: scores.to_frame() for method, scores in self.items()}
        return pd.concat(frames, names=["method"]).reset_index("method").reset_index(drop=True)

    @with_origin
    def plot(self, x: str | None = None, y: str | None = None) -> Figure:
        """One method against another, a dot a head: by default LOCOS against attention."""
        names = sorted(self, key=lambda name: (name != "locos", name != "attention"))
        y = y or next((name for name in names if name != x), names[0])
        x = x or next((name for name in names if name != y), None)
        one_of("method", y, self)
        if x is None:
            return self[y].plot()
        one_of("method", x, self)
        if self[x].unit != self[y].unit:
            raise InputError(f"{x} and {y} do not score the same heads: plot each on its own.")
        return figures.head_scatter(self[x].blanked, self[y].blanked, x, y)

    def _summary(self) -> Summary:
        first = next(iter(self.values()))
        k = min(10, *(len(scores.ranked_values) for scores in self.values()))
        rows = []
        notes = [f"stability: the share of the top {k} that random halves of the trials agree on."]
        for name, scores in self.items():
            top = " ".join(map(str, scores.order[:_HEADS_SHOWN]))
            rows.append((name, "(all tied)" if scores.all_tied else top, scores.stability(k)))
            notes += scores.tie_notes([min(k, _HEADS_SHOWN)])
        title = "Head scores"
        if verdicts := Counter(first.trials["verdict"]):
            title += "; trials: " + ", ".join(f"{n} {verdict}" for verdict, n in verdicts.items())
        table = pd.DataFrame(rows, columns=["method", "top heads", "stability"])
        return Summary(title, table, notes + first.meta.get("notes", []))
