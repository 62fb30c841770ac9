"""Is a late concentration real, or only what a direct path to the logit must show?"""

from collections.abc import Iterable
from typing import Any

import pandas as pd
import torch
from jaxtyping import Float
from plotly.graph_objects import Figure
from torch import Tensor

from locos_tl.heads import Head
from locos_tl.io.display import Shown, Summary
from locos_tl.maths.statistics import interval, resampled_means, spearman
from locos_tl.model.check import connect
from locos_tl.model.decode import Limits
from locos_tl.model.replay import warn_if_coarse
from locos_tl.model.stream import Plan
from locos_tl.plots import figures
from locos_tl.retrieval.causal import effects
from locos_tl.retrieval.data.trials import Trial
from locos_tl.retrieval.score import detectors
from locos_tl.retrieval.score.scoring import Scores, score
from locos_tl.runs.runner import Work
from locos_tl.scores.comparison import compare

_EFFECTS = {"direct": effects.direct, "linearized": effects.linearized, "total": effects.total}


def _mean_depth(scores: Float[Tensor, "*batch layer head"]) -> Float[Tensor, "*batch"]:
    mass = scores.clamp(min=0).sum(-1).double()
    return mass @ torch.linspace(0, 1, mass.shape[-1], dtype=mass.dtype) / mass.sum(-1)


class DirectPath(Shown):
    """The effects of each head's write from the needle, in logits.

    Attributes:
        scores: `HeadScores` for "direct", "linearized", "total" and "locos", on the same trials.
    """

    def __init__(self, scores: Scores) -> None:
        self.scores = scores

    def to_frame(self) -> pd.DataFrame:
        """A row a head, in the model's order: `layer, head, direct, linearized, total, locos`."""
        layer, head = torch.cartesian_prod(*map(torch.arange, self.scores["total"].values.shape)).T
        columns = {name: s.values.flatten().tolist() for name, s in self.scores.items()}
        return pd.DataFrame({"layer": layer.tolist(), "head": head.tolist(), **columns})

    def layer_profile(self) -> pd.DataFrame:
        """`effect, layer, score, low, high`: the mean over a layer's heads, with a 95% interval."""
        frames = [self.scores[name].layer_profile().assign(effect=name) for name in _EFFECTS]
        return pd.concat(frames, ignore_index=True)[["effect", "layer", "score", "low", "high"]]

    def depth(self) -> pd.DataFrame:
        """`effect, depth, low, high`: where positive effects lie on average, from 0 (the first
        layer) to 1 (the last). The last row is the paired difference of direct and total."""
        point, samples = {}, {}
        for name, scores in self.scores.items():
            per_trial, weights = scores._sample()
            point[name] = _mean_depth(scores.values)
            samples[name] = _mean_depth(resampled_means(per_trial, scores._seed, weights))
        for depths in (point, samples):
            depths["direct − total"] = depths["direct"] - depths["total"]
        rows = [(name, float(point[name]), *interval(samples[name]).tolist()) for name in point]
        return pd.DataFrame(rows, columns=["effect", "depth", "low", "high"])

    def agreement(self, k: int | None = None) -> pd.DataFrame:
        """`a, b, spearman, overlap`: rank correlation over all heads, and the shared top k."""
        return compare(self.scores, k=k).to_frame().drop(columns="shared")

    def missed(self) -> list[Head]:
        """The heads that LOCOS misses, largest first: their total effect is over a tenth of the
        largest, at most a quarter of it is direct, and they score under 5% of LOCOS's best."""
        total, direct, locos = (self.scores[name] for name in ("total", "direct", "locos"))
        large, best = (max(float(s.values.max()), 0) for s in (total, locos))
        return [
            head
            for head in total._ranking()
            if total[head] > large / 10
            and direct[head] <= total[head] / 4
            and locos[head] <= best / 20
        ]

    def reading(self) -> str:
        """What the numbers say, in a few sentences."""
        depth = self.depth().set_index("effect")
        direct, total, gap = (depth.loc[name] for name in ("direct", "total", "direct − total"))
        if pd.isna(gap["depth"]):
            return (
                "No head's write from the needle raises the answer's logit: there is no depth "
                "to read."
            )
        where = (
            f"Direct effects lie at a mean depth of {direct['depth']:.2f}, and total effects at "
            f"{total['depth']:.2f}."
        )
        if pd.isna(gap["low"]):
            return f"{where} One trial gives no interval, so nothing more can be said."
        if gap["low"] > 0:
            shift = "So the direct path makes retrieval look later than it is"
        elif gap["high"] < 0:
            shift = "So the direct path makes retrieval look earlier than it is"
        else:
            shift = "These trials show no difference between the two"
        if total["low"] > 0.5:
            late = "With all paths counted, the effect lies in the later half of the model."
        elif total["high"] < 0.5:
            late = "With all paths counted, the effect lies in the earlier half of the model."
        else:
            late = (
                "With all paths counted, these trials cannot say which half of the model it "
                "lies in."
            )
        missed = ", ".join(map(str, self.missed()))
        heads = (
            f"LOCOS misses {missed}, which act mostly through later components."
            if missed
            else "LOCOS misses no head with a large effect."
        )
        return (
            f"{where} {shift} ({gap['depth']:+.2f}; 95% interval {gap['low']:+.2f} to "
            f"{gap['high']:+.2f}). {late} {heads} Heads that move the needle's content to other "
            "positions first are not counted here: patch_heads(positions='all') finds those."
        )

    def plot(self) -> Figure:
        """The three effects by layer."""
        subtitle = "Mean over a layer's heads. Bands: 95% intervals over trials"
        title = "Effect of the write from the needle, by layer"
        return figures.curves(
            self.layer_profile(),
            title,
            subtitle,
            "layer",
            "logits lost without it",
            controls=["linearized"],
        )

    def plot_heads(self) -> Figure:
        """Total against direct, a dot a head."""
        return self.scores.plot(x="direct", y="total")

    def _summary(self) -> Summary:
        rho = spearman(self.scores["linearized"].values, self.scores["total"].values)
        trials = int((self.scores.trials["steps"] > 0).sum())
        return Summary(
            f"Mean depth of the needle's effect, 0 to 1, over {trials} trials [95% interval]",
            self.depth(),
            [self.reading(), f"linearized against total: Spearman ρ = {rho:.3f}."],
        )


def direct_path_check(
    model: Any,
    trials: Iterable[Trial],
    *,
    teacher_force: bool = True,
    seed: int = 0,
    progress: bool = True,
) -> DirectPath:
    """Remove each head's write from the needle at the answer's steps, and measure the loss of the
    answer's logit less the mean logit: directly, to first order, and exactly.

    Args:
        teacher_force: Use every trial's expected answer. If False, use only the trials that the
            model answers correctly, as `score_heads` does.
    """
    return check(model, trials, teacher_force, Limits(), seed, Work(Plan(), progress))


def check(
    model: Any, trials: Iterable[Trial], teacher_force: bool, limits: Limits, seed: int, work: Work
) -> DirectPath:
    warn_if_coarse(connect(model))
    methods = _EFFECTS | {"locos": detectors.locos}
    return DirectPath(
        score(model, trials, methods, teacher_force, limits, seed, work, "direct_path")
    )
