"""The same ablation on other tasks: does it harm retrieval alone, and does it carry over?"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import pandas as pd
import torch
from jaxtyping import Float
from plotly.graph_objects import Figure
from torch import Tensor

from locos_tl.errors import InputError, one_of
from locos_tl.io.display import Shown, Summary, with_interval
from locos_tl.maths.statistics import interval, resampled_means
from locos_tl.model.check import connect
from locos_tl.model.decode import Limits
from locos_tl.model.intervene import Replacement
from locos_tl.model.stream import Plan
from locos_tl.model.text import Codec
from locos_tl.plots import figures
from locos_tl.retrieval.causal import ablation
from locos_tl.retrieval.causal.ablation_study import Design, Rankings, named, rank_heads, study
from locos_tl.retrieval.causal.curve import AblationCurve
from locos_tl.retrieval.data import side_tasks
from locos_tl.retrieval.data.prompts import tokenise
from locos_tl.retrieval.data.tasks import make_trials
from locos_tl.retrieval.data.trials import Trial, Trials, some_trials
from locos_tl.runs.runner import Work

RETRIEVAL = "retrieval"
_SHORT_REPLY = 6  # tokens: a model that rambles on may name the answer by chance


class Specificity(Shown):
    """Accuracy on several tasks under the same ablations.

    Attributes:
        curves: Each task's `AblationCurve`, "retrieval" first.
    """

    def __init__(self, curves: Mapping[str, AblationCurve]) -> None:
        self.curves = dict(curves)

    def _loss(self, task: str, method: str, k: int) -> Float[Tensor, " 1+resample"]:
        """The share of the unablated accuracy that is lost, then its bootstrap resamples."""
        curve = self.curves[task]
        rows = curve._rows("none"), curve._rows(method).query(f"k == {k}")
        paired = torch.tensor([part["accuracy"].tolist() for part in rows]).double().T
        seed = curve.meta["seed"] + list(self.curves).index(task)  # tasks are drawn independently
        before, after = torch.cat([paired.mean(0)[None], resampled_means(paired, seed)]).T
        return (1 - after / before).masked_fill(before == 0, torch.nan)

    def to_frame(self) -> pd.DataFrame:
        """A row for each task, method and k: `accuracy, low, high`, and `dissociation` with its
        `_low` and `_high`: the share of retrieval that is lost, less the share of this task."""
        rows = []
        for task, curve in self.curves.items():
            for method, k, *accuracy in curve._of("accuracy").itertuples(index=False):
                gap = self._loss(RETRIEVAL, method, k) - self._loss(task, method, k)
                gap = gap * (torch.nan if task == RETRIEVAL else 1)
                rows.append(
                    (task, method, k, *accuracy, float(gap[0]), *interval(gap[1:]).tolist())
                )
        names = "task method k accuracy low high dissociation dissociation_low dissociation_high"
        return pd.DataFrame(rows, columns=names.split())

    def plot(self, method: str | None = None) -> Figure:
        """Every task's accuracy under one ranking's ablation: by default LOCOS, or the first."""
        frame, method = self.to_frame(), method or self.curves[RETRIEVAL].meta["reference"]
        one_of("method", method, list(frame["method"].unique()))
        rows = frame[frame["method"] == method][["task", "k", "accuracy", "low", "high"]]
        title = f"Ablating the top {method} heads, task by task"
        return figures.curves(rows, title, "Bands: 95% intervals", "heads ablated (k)", "accuracy")

    def _summary(self) -> Summary:
        frame, meta = self.to_frame(), self.curves[RETRIEVAL].meta
        rows = [
            (
                r.task,
                r.method,
                f"{self.curves[r.task]._rows('none')['accuracy'].mean():.2f}",
                with_interval(r.accuracy, r.low, r.high),
                with_interval(r.dissociation, r.dissociation_low, r.dissociation_high),
            )
            for r in frame[frame["k"] == max(meta["k"])].itertuples()
        ]
        columns = ["task", "method", "unablated", f"k={max(meta['k'])}", "dissociation"]
        note = (
            "dissociation: the share of retrieval accuracy lost, less the share of the task's. At "
            "1 only retrieval suffers; at 0 both suffer alike. It is blank where there was no "
            "accuracy to lose."
        )
        notes = dict.fromkeys(n for curve in self.curves.values() for n in curve.meta["notes"])
        title = f"Accuracy under {self.curves[RETRIEVAL]._label} [95% interval]"
        return Summary(title, pd.DataFrame(rows, columns=columns), [note, *notes])


def specificity(
    model: Any,
    trials: Iterable[Trial],
    rankings: Rankings,
    *,
    k: Sequence[int] | None = None,
    calibrate_on: ablation.Calibration | None = None,
    tasks: Mapping[str, Iterable[Trial]] | None = None,
    site: str = "query",
    mode: str = "mean",
    max_new_tokens: int = 50,
    seed: int = 0,
    progress: bool = True,
) -> Specificity:
    """Ablate the same heads, and random ones, on held-out `trials` and on other tasks.

    Args:
        tasks: From name to trials, such as MuSiQue's. By default: "literal" retrieval, recall of
            the built-in facts ("recall_in_domain") and of others ("recall_out_of_domain"), and
            "arithmetic".

    The other options are those of `ablation_curve`.
    """
    design, work = Design(k, site, mode, seed=seed), Work(Plan(), progress)
    return across_tasks(
        model, trials, rankings, calibrate_on, tasks, design, Limits(max_new_tokens), work
    )


def _built_in(model: Any, trials: Trials, seed: int) -> dict[str, Trials]:
    """The literal task takes the lengths and the template of the trials, where they have any."""
    lengths = sorted({t.meta["length"] for t in trials if type(t.meta.get("length")) is int})
    template = str(trials[0].meta.get("template", ""))
    style: dict[str, Any] = {"chat": "chat" in template, "thinking": "thinking" in template}
    literal = make_trials(
        model, "literal", n=min(len(trials), 100), lengths=lengths or None, seed=seed, **style
    )
    return {
        "literal": Trials(replace(t, meta={}) for t in literal),  # a shared name is no leak
        "recall_in_domain": side_tasks.recall_in_domain(trials, seed),
        "recall_out_of_domain": side_tasks.recall_out_of_domain(),
        "arithmetic": side_tasks.arithmetic(seed),
    }


def across_tasks(
    model: Any,
    trials: Iterable[Trial],
    rankings: Rankings,
    calibrate_on: ablation.Calibration | None,
    tasks: Mapping[str, Iterable[Trial]] | None,
    design: Design,
    limits: Limits,
    work: Work,
    replacement: Replacement | None = None,
) -> Specificity:
    net, trials, design = connect(model), some_trials(trials), replace(design, controls=["random"])
    if tasks is not None and (not isinstance(tasks, Mapping) or not tasks or RETRIEVAL in tasks):
        raise InputError(f"tasks must map at least one name, other than {RETRIEVAL!r}, to trials.")
    others = tasks or _built_in(model, trials, design.seed)
    sets = {RETRIEVAL: trials} | {str(name): some_trials(x, name) for name, x in others.items()}
    rank_heads(net, named(rankings), max(design.counts(net)))
    for some in sets.values():
        tokenise(Codec(net), some)
    replacement = replacement or ablation.calibrate(
        net, design.site, design.mode, calibrate_on, work
    )
    curves = {}
    for index, (name, some) in enumerate(sets.items()):
        stage = "ablation" if not index else f"task_{index}" if tasks else name
        length = (
            replace(limits, max_new_tokens=_SHORT_REPLY)
            if not tasks and not some[0].spans
            else limits
        )
        curves[name] = study(
            model, some, rankings, calibrate_on, design, length, work, replacement, stage
        )
    return Specificity(curves)
