"""The paths from a head's write to the logits: the direct one, and those through later layers.

The effect of a head is what the metric loses when its write from the needle is removed at the
answer's steps. The metric is the answer's logit less the mean logit.
"""

from collections.abc import Iterable, Iterator
from functools import partial

import pandas as pd
import torch
from jaxtyping import Float
from plotly.graph_objects import Figure
from torch import Tensor

from locos_tl.data.prompts import forcing_note, tokenise
from locos_tl.data.trial import Trial
from locos_tl.data.trials import group_names, require_needles, some_trials
from locos_tl.errors import ModelError, counted
from locos_tl.heads import Head, HeadLike, as_head
from locos_tl.io.display import Result, Summary, Table, with_origin
from locos_tl.maths.contribution import pool
from locos_tl.maths.statistics import (
    bootstrap_interval,
    interval,
    numbered_groups,
    resampled_means,
    spearman,
)
from locos_tl.model import Model
from locos_tl.model.intervening.replay import Edit, sites_of
from locos_tl.model.running.batch import Batching
from locos_tl.model.text.reply import Limits
from locos_tl.model.view.model_view import ModelView
from locos_tl.model.view.undo import borrows_model
from locos_tl.plots import figures
from locos_tl.rankings.comparison import compare
from locos_tl.rankings.head_scores import HeadScores, origins_of, require_fit
from locos_tl.runs.runner import Runner
from locos_tl.scoring import detectors
from locos_tl.scoring.answering import AnswerRecorder, StepsToCapture
from locos_tl.scoring.capture import Capture, Pass
from locos_tl.scoring.detectors import PerStep, resolve
from locos_tl.scoring.score_heads import Scores, scored

_Component = tuple[str, int, int | None]  # the kind of site, the layer, and for "z" the head


def _z(one: Pass) -> Float[Tensor, "layer pos head d_head"]:
    return one.rows.view.by_layer(one.replay.record(["z"]).values())


def without_needle(one: Pass) -> Float[Tensor, "layer pos head d_head"]:
    """Every head's z over the replayed positions, less what it took from the needle."""
    z = _z(one)
    z[:, one.replay.columns] -= one.rows.output_from(one.needle).to(z)
    return z


def direct_effects(c: Capture) -> PerStep:
    """Each head's effect with every later head and MLP frozen."""

    def loss(one: Pass) -> PerStep:
        z = _z(one)[:, one.replay.columns]
        return -one.replay.direct_effects(z, -one.rows.output_from(one.needle).to(z))

    return c.by_step(loss)


def linearized_effects(c: Capture) -> PerStep:
    """Each head's effect through all later layers, to first order."""
    return c.phi_total[..., c.needle].sum(-1)


def total_effects(c: Capture) -> PerStep:
    """Each head's exact effect through all later layers."""

    def loss(one: Pass) -> PerStep:
        z = without_needle(one)
        edits = [[Edit(("z", layer), z[layer], head)] for layer, head in c.view.heads]
        return c.view.by_layer(-one.replay.effects(edits).unflatten(0, (-1, c.view.n_heads)))

    return c.by_step(loss)


_EFFECTS = {"direct": direct_effects, "linearized": linearized_effects, "total": total_effects}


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
        """A table with a row for each head, in the model's order: `layer, head, direct, linearized,
        total, locos`.
        """
        layer, head = torch.cartesian_prod(*map(torch.arange, self.scores["total"].values.shape)).T
        columns = {name: s.values.flatten().tolist() for name, s in self.scores.items()}
        frame = pd.DataFrame({"layer": layer.tolist(), "head": head.tolist(), **columns})
        return frame[frame["layer"].isin(self.scores["total"].layers)].reset_index(drop=True)

    def layer_profile(self) -> pd.DataFrame:
        """A table of `effect, layer, score, low, high`: the mean over a layer's heads, with a 95%
        interval.
        """
        frames = [self.scores[name].layer_profile().assign(effect=name) for name in _EFFECTS]
        return pd.concat(frames, ignore_index=True)[["effect", "layer", "score", "low", "high"]]

    def depth(self) -> pd.DataFrame:
        """A table of `effect, depth, low, high`: where positive effects lie on average, from 0 (the
        first layer) to 1 (the last). The last row is the paired difference of direct and total.
        """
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
        """A table of `a, b, spearman, overlap`: rank correlation over all heads, and the shared top
        k.
        """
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
        """A few sentences that interpret the numbers."""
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
        """A figure of the three effects by layer."""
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
        """A scatter plot of each head's total effect against its direct one."""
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


@borrows_model
def patch_paths(
    model: Model,
    trials: Iterable[Trial],
    sender: HeadLike,
    *,
    seed: int = 0,
    batch_size: int | None = None,
    chunk_size: int | None = None,
    progress: bool = True,
) -> Table:
    """Remove `sender`'s write from the needle from the input of one later head or MLP at a time.

    All else reaches that receiver unchanged, and all that follows it is recomputed. The steps and
    the metric are those of `direct_path_check`.

    The frame has `receiver, effect, low, high`, in logits: "total", "direct", and then each later
    head and MLP by size. To first order, the rest add up to the total.
    """
    trials = some_trials(trials)
    require_needles(trials)
    runner = Runner(model, seed, batch_size, chunk_size, progress, in_float32=True)
    view = runner.view
    head = as_head(sender, view.shape, view.headless_layers)
    tokenizer = runner.tokenizer
    prompts = tokenise(tokenizer, trials)
    receivers = _receivers(view, head)
    recorder = AnswerRecorder(tokenizer, Limits(), prompts, StepsToCapture(teacher_force=True))

    def trace(indices: list[int], batching: Batching) -> Iterator[tuple[int, Tensor]]:
        for index, outcome in recorder.answer(indices, batching):
            assert outcome.capture is not None
            yield index, outcome.capture.by_step(partial(_losses, head, receivers)).cpu()

    results = runner.map_batches(f"paths_{head}", prompts, trace, lambda index: None)
    runner.notes += forcing_note(prompts)
    losses = [torch.as_tensor(result) for result in results.values()]
    per_trial = torch.stack([x.mean(-1) for x in losses])
    steps = torch.tensor([x.shape[-1] for x in losses])
    groups = numbered_groups(group_names([trials[index] for index in results]))
    low, high = bootstrap_interval(per_trial, steps, runner.seed, groups).tolist()
    names = [f"{kind}{layer}" if h is None else str(Head(layer, h)) for kind, layer, h in receivers]
    frame = pd.DataFrame(
        {
            "receiver": ["total", "direct", *names],
            "effect": pool(per_trial, steps).tolist(),
            "low": low,
            "high": high,
        }
    )
    by_size = frame[2:].sort_values("effect", key=abs, ascending=False)
    frame = pd.concat([frame[:2], by_size], ignore_index=True)
    title = f"Logits lost when the needle write of {head} is removed from one path (teacher-forced)"
    return Table(title, frame, partial(_draw, head), printed=frame[:10], meta=runner.meta(trials))


def _draw(sender: Head, frame: pd.DataFrame) -> Figure:
    """A figure of the total effect, the direct path and the ten largest receivers."""
    rows = frame.head(12).assign(series="")[["series", *frame]]
    title = f"Through what {sender} acts"
    return figures.dots(rows, title, "Bars: 95% intervals over trials", "logits lost", level=0)


def _receivers(view: ModelView, sender: Head) -> list[_Component]:
    receivers: list[_Component] = []
    for layer in range(sender.layer, view.n_layers):
        for kind in sites_of(view, layer):
            if kind == "z" and layer > sender.layer:
                receivers += [("z", layer, head) for head in range(view.n_heads)]
            elif kind not in ("input", "z"):
                receivers.append((kind, layer, None))
    return receivers


def _losses(sender: Head, receivers: list[_Component], one: Pass) -> Float[Tensor, "path step"]:
    replay = one.replay
    kinds = {kind for kind, _, _ in receivers}
    removal = Edit(("z", sender.layer), without_needle(one)[sender.layer], sender.head)
    clean = replay.record(kinds)
    later = dict.fromkeys(receiver[:2] for receiver in receivers)
    frozen = [removal, *(Edit(site, clean[site]) for site in later)]
    # Frozen, no receiver passes anything on, so one pass shows what each makes of the removal.
    responses = replay.record(kinds, frozen)
    singly = [
        [Edit((kind, layer), responses[kind, layer], head)] for kind, layer, head in receivers
    ]
    return -replay.effects([[removal], frozen, *singly])
