"""How far rankings of the same heads agree."""

from collections.abc import Mapping
from functools import partial
from itertools import combinations

import numpy as np
import pandas as pd
import torch
from jaxtyping import Float
from plotly.graph_objects import Figure
from torch import Tensor

from locos_tl.errors import InputError, one_of, warn
from locos_tl.heads import Head
from locos_tl.io.display import Table
from locos_tl.maths.statistics import spearman, top_k_chances, top_k_overlap
from locos_tl.model.view.identity import changed_parts, short_name
from locos_tl.plots import figures
from locos_tl.rankings.head_scores import HeadScores, origins_of, without_layers
from locos_tl.rankings.ranking import DELTANET_HEAD, KV_GROUP


def compare(
    rankings: Mapping[str, HeadScores], *, k: int | None = None, by_depth: bool = False
) -> Table:
    """Compare two or more rankings of one model's heads, over all heads and in the top k (20).

    The frame has `a, b, spearman, overlap, shared`: the share of the top k that two rankings have
    in common, and those heads. Where scores tie, the overlap is the mean over all ways to break the
    ties, and `shared` names the heads that are in both either way. If one ranking is by KV group,
    the others are pooled into its groups by the mean. `plot` takes "overlap" or "spearman".

    Rankings of different shapes, or any with `by_depth`, are compared over tenths of the depth.
    `spearman` is then that of their positive scores, `overlap` is the share of the top k that lie
    in the same tenths, and `depth_a` and `depth_b` are the mean depths of each top k.
    """
    named = dict(rankings) if isinstance(rankings, Mapping) else {}
    if len(named) < 2 or not all(isinstance(scores, HeadScores) for scores in named.values()):
        raise InputError("Give at least two rankings, as a mapping from name to HeadScores.")
    if by_depth or not _have_the_same_heads(list(named.values())):
        smallest = min(named.values(), key=lambda scores: len(scores.ranked_values))
        return _by_depth(named, _top_count(smallest, k))
    notes = []
    by_group = [scores for scores in named.values() if scores.unit == KV_GROUP]
    for name, scores in named.items():
        if by_group and scores.unit != KV_GROUP:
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
        if scores.all_tied:
            notes += scores.tie_notes([k])
        elif scores.tie_notes([k]):
            notes.append(f"{name} has ties at the edge of its top {k}: each counts by its chance.")
    rows = [(a, b, *_agreement(named[a], named[b], k)) for a, b in combinations(named, 2)]
    frame = pd.DataFrame(rows, columns=["a", "b", "spearman", "overlap", "shared"])
    chance = k / len(first.ranked_values)
    return Table(
        "Agreement between rankings",
        frame,
        partial(_matrix, k),
        printed=frame.drop(columns="shared"),
        notes=[f"overlap: of the top {k} {first.unit}s; {chance:.2f} by chance.", *notes],
        meta={"origin": origins_of(named.values())},
    )


def _agreement(first: HeadScores, second: HeadScores, k: int) -> tuple[float, float, str]:
    overlap = float("nan")
    if not (first.all_tied or second.all_tied):
        overlap = top_k_overlap(first.ranked_values, second.ranked_values, k)
    theirs = set(_surely_on_top(second, k))
    shared = " ".join(str(head) for head in _surely_on_top(first, k) if head in theirs)
    return spearman(first.ranked_values, second.ranked_values), overlap, shared


def _surely_on_top(scores: HeadScores, k: int) -> list[Head]:
    return scores.order[: int((top_k_chances(scores.ranked_values, k) == 1).sum())]


def _matrix(k: int, frame: pd.DataFrame, measure: str = "overlap") -> Figure:
    one_of("measure", measure, ("overlap", "spearman"))
    table = frame.pivot(index="b", columns="a", values=measure)
    table = table.loc[frame["b"].unique(), frame["a"].unique()].rename_axis(
        index=None, columns=None
    )
    title = f"Share of the top {k} in common" if measure == "overlap" else "Spearman ρ"
    return figures.matrix(table, title, "", measure, signed=measure == "spearman")


def _top_count(scores: HeadScores, k: int | None) -> int:
    if k is None:
        return min(20, max(1, len(scores.ranked_values) // 4))
    return scores.checked_k(k, 1)


def _have_the_same_heads(rankings: list[HeadScores]) -> bool:
    """Whether the rankings can be compared. Scores by KV group fit any heads in those groups."""
    kinds = {(len(scores.values), scores.unit == DELTANET_HEAD) for scores in rankings}
    heads = {scores.values.shape[1] for scores in rankings if scores.unit != KV_GROUP}
    groups = {scores.values.shape[1] for scores in rankings if scores.unit == KV_GROUP}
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


# Rankings of different models have no heads in common. What can be compared is their depth.


def _by_depth(rankings: Mapping[str, HeadScores], k: int) -> Table:
    tops = {name: _top_by_layer(scores, k) for name, scores in rankings.items()}
    rows = []
    for a, b in combinations(rankings, 2):
        masses = [rankings[name].values.clamp(min=0).sum(-1) for name in (a, b)]
        rho = spearman(*(torch.from_numpy(_in_tenths(x).round(9)) for x in masses))
        overlap = float(np.minimum(_in_tenths(tops[a]), _in_tenths(tops[b])).sum())
        rows.append((a, b, rho, overlap, _mean_depth(tops[a]), _mean_depth(tops[b])))
    note = (
        f"overlap: the share of the top {k} that lie in the same tenths of the depth. "
        "depth: their mean, from 0 (the input) to 1 (the output)."
    )
    return Table(
        "Agreement between models, by relative depth",
        pd.DataFrame(rows, columns=["a", "b", "spearman", "overlap", "depth_a", "depth_b"]),
        partial(_depth_curves, tops, k),
        notes=[note],
        meta={"origin": origins_of(rankings.values())},
    )


def _top_by_layer(scores: HeadScores, k: int) -> Float[Tensor, " layer"]:
    """Each layer's share of the top k."""
    shares = torch.zeros(len(scores.values), dtype=torch.float64)
    chances = top_k_chances(scores.ranked_values, k)
    shares[scores.layers] = chances.reshape(-1, scores.values.shape[1]).sum(-1) / k
    return shares


def _in_tenths(per_layer: Float[Tensor, " layer"]) -> Float[np.ndarray, " tenth"]:
    """Amounts by tenth of the depth. Layer l of L spreads its own from l/L to (l + 1)/L."""
    so_far = np.concatenate([[0], per_layer.double().cumsum(0).numpy()])
    return np.diff(np.interp(np.linspace(0, 1, 11), np.linspace(0, 1, len(so_far)), so_far))


def _mean_depth(shares: Float[Tensor, " layer"]) -> float:
    return float(shares @ ((torch.arange(len(shares)).double() + 0.5) / len(shares)))


def _depth_curves(tops: Mapping[str, Tensor], k: int, frame: pd.DataFrame) -> Figure:
    rows = []
    for name, shares in tops.items():
        for tenth, share in enumerate(_in_tenths(shares)):
            rows.append((name, (tenth + 0.5) / 10, share, None, None))
    title = f"Where the top {k} heads lie"
    return figures.curves(pd.DataFrame(rows), title, "", "relative depth", "share of them")
