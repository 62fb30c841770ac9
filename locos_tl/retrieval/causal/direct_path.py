"""Is a late concentration real, or only what a direct path to the logit must show?"""

from collections.abc import Iterable

import pandas as pd
import torch
from jaxtyping import Float
from plotly.graph_objects import Figure
from torch import Tensor

from locos_tl.data.trial import Trial
from locos_tl.data.trials import some_trials
from locos_tl.errors import ModelError, counted
from locos_tl.heads import Head
from locos_tl.io.display import Result, Summary, with_origin
from locos_tl.maths.statistics import interval, resampled_means, spearman
from locos_tl.model.text.reply import Limits
from locos_tl.model.view.protocol import Model
from locos_tl.model.view.undo import borrows_model
from locos_tl.plots import figures
from locos_tl.rankings.comparison import compare
from locos_tl.rankings.fit import require_fit
from locos_tl.rankings.head_scores import HeadScores, origins_of
from locos_tl.retrieval.causal import effects
from locos_tl.retrieval.scoring import detectors
from locos_tl.retrieval.scoring.by_method import Scores
from locos_tl.retrieval.scoring.methods import resolve
from locos_tl.retrieval.scoring.score_heads import scored
from locos_tl.runs.runner import Runner

_EFFECTS = {"direct": effects.direct, "linearized": effects.linearized, "total": effects.total}


def _mean_depth(scores: Float[Tensor, "*batch layer head"]) -> Float[Tensor, "*batch"]:
    mass = scores.clamp(min=0).sum(-1).double()
    return mass @ torch.linspace(0, 1, mass.shape[-1], dtype=mass.dtype) / mass.sum(-1)


class DirectPath(Result):
    """The effects of each head's write from the needle, in logits.

    Attributes:
        scores: `HeadScores` for "direct", "linearized", "total" and "locos", on the same trials.
    """

    def __init__(self, scores: Scores, locos: HeadScores | None = None) -> None:
        self.scores = scores
        self._locos = locos or scores["locos"]

    def _origin(self) -> str:
        return origins_of(self.scores.values())

    def to_frame(self) -> pd.DataFrame:
        """A row a head, in the model's order: `layer, head, direct, linearized, total, locos`."""
        layer, head = torch.cartesian_prod(*map(torch.arange, self.scores["total"].values.shape)).T
        columns = {name: s.values.flatten().tolist() for name, s in self.scores.items()}
        frame = pd.DataFrame({"layer": layer.tolist(), "head": head.tolist(), **columns})
        return frame[frame["layer"].isin(self.scores["total"].layers)].reset_index(drop=True)

    def layer_profile(self) -> pd.DataFrame:
        """`effect, layer, score, low, high`: the mean over a layer's heads, with a 95% interval."""
        frames = [self.scores[name].layer_profile().assign(effect=name) for name in _EFFECTS]
        return pd.concat(frames, ignore_index=True)[["effect", "layer", "score", "low", "high"]]

    def depth(self) -> pd.DataFrame:
        """`effect, depth, low, high`: where positive effects lie on average, from 0 (the first
        layer) to 1 (the last). The last row is the paired difference of direct and total."""
        point = {}
        samples = {}
        for name, scores in self.scores.items():
            sample = scores.sample
            assert sample is not None
            resampled = resampled_means(
                sample.per_trial, scores.seed, sample.weights, sample.groups
            )
            point[name] = _mean_depth(scores.values)
            samples[name] = _mean_depth(resampled)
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
        total = self.scores["total"]
        largest = max(float(total.values.max()), 0)
        best = max(float(self._locos.values.max()), 0)
        return [
            head
            for head in total.order
            if total[head] > largest / 10
            and self.scores["direct"][head] <= total[head] / 4
            and self._locos[head] <= best / 20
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
        heads = "LOCOS misses no head with a large effect."
        if missed := ", ".join(map(str, self.missed())):
            heads = f"LOCOS misses {missed}, whose effect is mostly through later components."
        return (
            f"{where} {shift} ({gap['depth']:+.2f}; 95% interval {gap['low']:+.2f} to "
            f"{gap['high']:+.2f}). {late} {heads} Heads that move the needle's content to other "
            "positions first are not counted here: patch_heads(positions='all') finds those."
        )

    @with_origin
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

    @with_origin
    def plot_heads(self) -> Figure:
        """Total against direct, a dot a head."""
        return self.scores.plot(x="direct", y="total")

    def _summary(self) -> Summary:
        rho = spearman(*(self.scores[name].ranked_values for name in ("linearized", "total")))
        total = self.scores["total"]
        kind = "teacher-forced trial" if total.meta["teacher_force"] else "correct trial"
        count = counted(int((total.trials["steps"] > 0).sum()), kind)
        notes = [self.reading(), f"linearized against total: Spearman ρ = {rho:.3f}."]
        return Summary(
            f"Mean depth of the needle's effect, 0 to 1, over {count} [95% interval]",
            self.depth(),
            notes + total.meta["notes"],
        )


@borrows_model
def direct_path_check(
    model: Model,
    trials: Iterable[Trial],
    *,
    teacher_force: bool = True,
    locos: HeadScores | None = None,
    seed: int = 0,
    batch_size: int | None = None,
    chunk_size: int | None = None,
    progress: bool = True,
) -> DirectPath:
    """Remove each head's write from the needle at the answer's steps, and measure the loss of the
    answer's logit less the mean logit: directly, to first order, and exactly.

    Args:
        teacher_force: Use every trial's expected answer. If False, use only the trials that the
            model answers correctly, as `score_heads` does.
        locos: The scores by which a head counts as missed. By default, LOCOS on these same trials.
    """
    runner = Runner(model, seed, batch_size, chunk_size, progress, in_float32=True)
    if locos is not None:
        require_fit(runner.view, locos.method, locos)
    chosen = resolve(_EFFECTS | {"locos": detectors.locos}, teacher_force)
    scores = scored(runner, some_trials(trials), chosen, teacher_force, Limits())
    if lost := [name for name in _EFFECTS if name not in scores]:
        raise ModelError(f"Out of memory for the {lost[0]} effect: use shorter trials.")
    return DirectPath(scores, locos)
