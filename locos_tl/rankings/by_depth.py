"""Rankings of different models have no heads in common. What can be compared is their depth."""

from collections.abc import Mapping
from itertools import combinations

import numpy as np
import pandas as pd
import torch
from jaxtyping import Float
from plotly.graph_objects import Figure
from torch import Tensor

from locos_tl.io.display import Result, Summary, with_origin
from locos_tl.maths.statistics import spearman, top_k_chances
from locos_tl.plots import figures
from locos_tl.rankings.head_scores import HeadScores, origins_of
from locos_tl.rankings.ranking import layers_of, ranked_values

_BINS = 10


def _by_depth(per_layer: Float[Tensor, " layer"]) -> Float[np.ndarray, " bin"]:
    """Layer l of L covers the depths from l/L to (l + 1)/L, and shares its amount among those."""
    so_far = np.concatenate([[0], per_layer.double().cumsum(0).numpy()])
    edges = np.linspace(0, 1, _BINS + 1)
    return np.diff(np.interp(edges, np.linspace(0, 1, len(so_far)), so_far))


class DepthComparison(Result):
    """Where rankings put their top k heads, by relative depth from 0 to 1."""

    def __init__(self, rankings: Mapping[str, HeadScores], k: int) -> None:
        self.k = k
        self._rankings = rankings

    def _origin(self) -> str:
        return origins_of(self._rankings.values())

    def _top_by_layer(self, name: str) -> Float[Tensor, " layer"]:
        scores = self._rankings[name]
        shares = torch.zeros(len(scores.values), dtype=torch.float64)
        chances = top_k_chances(ranked_values(scores), self.k)
        shares[layers_of(scores)] = chances.reshape(-1, scores.values.shape[1]).sum(-1) / self.k
        return shares

    def _mean_depth(self, name: str) -> float:
        shares = self._top_by_layer(name)
        return float(shares @ ((torch.arange(len(shares)).double() + 0.5) / len(shares)))

    def to_frame(self) -> pd.DataFrame:
        """`a, b, spearman, overlap, depth_a, depth_b`, over tenths of the depth: the rank
        correlation of their positive scores, the share of the top k that lie alike, and the mean
        depth of each top k."""
        rows = []
        for a, b in combinations(self._rankings, 2):
            tops = [_by_depth(self._top_by_layer(name)) for name in (a, b)]
            masses = [self._rankings[name].values.clamp(min=0).sum(-1) for name in (a, b)]
            rho = spearman(*(torch.from_numpy(_by_depth(x).round(9)) for x in masses))
            overlap = float(np.minimum(*tops).sum())
            rows.append((a, b, rho, overlap, self._mean_depth(a), self._mean_depth(b)))
        return pd.DataFrame(rows, columns=["a", "b", "spearman", "overlap", "depth_a", "depth_b"])

    @with_origin
    def plot(self) -> Figure:
        """Each ranking's share of its top k in each tenth of the depth."""
        rows = []
        for name in self._rankings:
            for tenth, share in enumerate(_by_depth(self._top_by_layer(name))):
                rows.append((name, (tenth + 0.5) / _BINS, share, None, None))
        title = f"Where the top {self.k} heads lie"
        return figures.curves(pd.DataFrame(rows), title, "", "relative depth", "share of them")

    def _summary(self) -> Summary:
        note = (
            f"overlap: the share of the top {self.k} that lie in the same tenths of the depth. "
            "depth: their mean, from 0 (the input) to 1 (the output)."
        )
        return Summary("Agreement between models, by relative depth", self.to_frame(), [note])
