"""`specificity`: the same ablation on other tasks, to see whether it harms retrieval alone."""

import random
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import pandas as pd
import torch
from jaxtyping import Float
from plotly.graph_objects import Figure
from torch import Tensor

from locos_tl.causal.ablation_curve import ablation_curve
from locos_tl.causal.calibration import Calibration, calibrate
from locos_tl.causal.rankings import Rankings, counts_for, named, rank_heads
from locos_tl.curves.curve import Curve, rows_of
from locos_tl.curves.design import groups_of
from locos_tl.data.built_in import make_trials
from locos_tl.data.facts import catalogue
from locos_tl.data.prompts import tokenise
from locos_tl.data.trial import Trial, TrialMeta, meta_of
from locos_tl.data.trials import Trials, some_trials
from locos_tl.defaults import MAX_NEW_TOKENS, THINKING_BUDGET
from locos_tl.errors import InputError, one_of
from locos_tl.io.display import Result, Summary, with_interval, with_origin
from locos_tl.maths.statistics import count_groups, interval, resampled_means, unseen_share
from locos_tl.model import Model
from locos_tl.model.text.reply import ReplyEnd
from locos_tl.model.view.undo import borrows_model
from locos_tl.plots import figures
from locos_tl.runs.runner import Runner

_N = 48
_SHORT_REPLY = 6  # tokens: a model that rambles on may name the answer by chance
# No place, job, sport or school subject: those are the built-in trials' domain.
_OTHER_FACTS = {
    "The opposite of {} is": (
        "hot:cold tall:short fast:slow heavy:light rich:poor wet:dry early:late empty:full "
        "strong:weak wide:narrow"
    ),
    "The day that comes after {} is": (
        "Monday:Tuesday Wednesday:Thursday Friday:Saturday Saturday:Sunday"
    ),
    "The month that comes after {} is": (
        "January:February March:April June:July August:September October:November November:December"
    ),
    "The chemical symbol for {} is": (
        "gold:Au silver:Ag iron:Fe copper:Cu sodium:Na lead:Pb zinc:Zn helium:He"
    ),
    "The plural of {} is": (
        "child:children mouse:mice tooth:teeth foot:feet woman:women leaf:leaves"
    ),
    "The past tense of {} is": (
        "go:went eat:ate swim:swam write:wrote buy:bought sing:sang take:took see:saw"
    ),
    "A baby {} is called a": "dog:puppy cat:kitten cow:calf sheep:lamb horse:foal bear:cub",
}

RETRIEVAL = "retrieval"
BUILT_IN_TASKS = ("literal", "recall_in_domain", "recall_out_of_domain", "arithmetic")
_COLUMNS = "task method k accuracy low high dissociation dissociation_low dissociation_high"


def _trials(name: str, pairs: Iterable[tuple[str, str | list[str]]]) -> Trials:
    meta: TrialMeta = {"metric": "whole word", "max_new_tokens": _SHORT_REPLY}
    return Trials(
        Trial(prompt, None, answer, id=f"{name}-{i}", meta=meta)
        for i, (prompt, answer) in enumerate(pairs)
    )


def recall_in_domain(trials: Iterable[Trial], seed: int) -> Trials:
    """The `inference` task's facts, asked outright. Those that `trials` rest on come first."""
    used = {(str(meta.get("relation")), str(meta.get("fact"))) for meta in map(meta_of, trials)}
    relations = catalogue()["relations"]
    facts = [(relation, cue) for relation, entry in relations.items() for cue in entry["facts"]]
    random.Random(f"recall {seed}").shuffle(facts)
    chosen = sorted(facts, key=lambda fact: fact not in used)[:_N]
    return _trials(
        "recall",
        ((relations[r]["recall"].format(cue=cue), relations[r]["facts"][cue]) for r, cue in chosen),
    )


def recall_out_of_domain() -> Trials:
    facts = [
        (form, *pair.split(":")) for form, pairs in _OTHER_FACTS.items() for pair in pairs.split()
    ]
    return _trials("other", ((form.format(cue), answer) for form, cue, answer in facts))


def arithmetic(seed: int) -> Trials:
    """Sums of two digits, after one example."""
    sums = [(a, b) for a in range(1, 10) for b in range(1, 10)]
    chosen = random.Random(f"sums {seed}").sample(sums, _N)
    return _trials("sum", ((f"10 + 20 = 30\n{a} + {b} =", str(a + b)) for a, b in chosen))


class _Loss(NamedTuple):
    """The share of the unablated accuracy that is lost."""

    value: float
    resamples: Float[Tensor, " resample"]
    unseen: float  # by how much trials of a kind that did not turn up could move it


class Specificity(Result):
    """Accuracy on several tasks under the same ablations.

    Attributes:
        curves: Each task's `Curve`, "retrieval" first.
    """

    def __init__(self, curves: Mapping[str, Curve]) -> None:
        self.curves = dict(curves)
        self.meta = self.curves[RETRIEVAL].meta

    def _loss(self, task: str, method: str, k: int) -> _Loss:
        curve = self.curves[task]
        unablated = rows_of(curve.trials, "none")
        ablated = rows_of(curve.trials, method).query(f"k == {k}")
        paired = torch.tensor([unablated["accuracy"].tolist(), ablated["accuracy"].tolist()]).T
        seed = curve.meta["seed"] + list(self.curves).index(task)  # tasks are drawn independently
        groups = groups_of(unablated)
        means = [paired.double().mean(0)[None], resampled_means(paired, seed, None, groups)]
        before, after = torch.cat(means).T
        loss = (1 - after / before).masked_fill(before == 0, torch.nan)
        unseen = unseen_share(count_groups(len(paired), groups)) if k else 0.0
        return _Loss(float(loss[0]), loss[1:], unseen)

    def _dissociation(self, task: str, method: str, k: int) -> tuple[float, float, float]:
        if task == RETRIEVAL:
            return torch.nan, torch.nan, torch.nan
        retrieval = self._loss(RETRIEVAL, method, k)
        other = self._loss(task, method, k)
        value = retrieval.value - other.value
        low, high = interval(retrieval.resamples - other.resamples).tolist()
        # A bootstrap has no width where all trials agree. Unseen ones could move either loss.
        down = max(retrieval.unseen * retrieval.value, other.unseen * (1 - other.value))
        up = max(retrieval.unseen * (1 - retrieval.value), other.unseen * other.value)
        return value, min(low, value - down), max(high, value + up)

    def to_frame(self) -> pd.DataFrame:
        """A table with a row for each task, method and k: `accuracy, low, high`, and `dissociation`
        with its `_low` and `_high`: the share of retrieval that is lost, less the share of this
        task.
        """
        table = []
        for task, curve in self.curves.items():
            for row in curve.to_frame().itertuples():
                accuracy = (row.accuracy, row.accuracy_low, row.accuracy_high)
                dissociation = self._dissociation(task, row.method, row.k)
                table.append((task, row.method, row.k, *accuracy, *dissociation))
        return pd.DataFrame(table, columns=_COLUMNS.split())

    def test(self, a: str, b: str, *, metric: str = "accuracy") -> pd.DataFrame:
        """A table of each task's `Curve.test`, with a column `task`."""
        tests = {task: curve.test(a, b, metric=metric) for task, curve in self.curves.items()}
        return pd.concat(tests, names=["task"]).reset_index("task").reset_index(drop=True)

    def reading(self) -> list[str]:
        """A sentence for each other task, on the leading ranking against random heads."""
        sentences = []
        for task, curve in self.curves.items():
            if task != RETRIEVAL:
                sentences += [f"On {task}: {sentence}" for sentence in curve.reading()[:1]]
        return sentences

    @with_origin
    def plot(self, method: str | None = None) -> Figure:
        """Every task's accuracy under one ranking's ablation: by default LOCOS, or the first."""
        frame = self.to_frame()
        method = method or self.curves[RETRIEVAL].meta["reference"]
        one_of("method", method, list(frame["method"].unique()))
        rows = frame[frame["method"] == method][["task", "k", "accuracy", "low", "high"]]
        title = f"Ablating the top {method} heads, task by task"
        return figures.curves(rows, title, "Bands: 95% intervals", "heads ablated (k)", "accuracy")

    def _summary(self) -> Summary:
        frame = self.to_frame()
        meta = self.curves[RETRIEVAL].meta
        k = max(meta["k"])
        rows = [
            (
                r.task,
                r.method,
                f"{rows_of(self.curves[r.task].trials, 'none')['accuracy'].mean():.2f}",
                with_interval(r.accuracy, r.low, r.high),
                with_interval(r.dissociation, r.dissociation_low, r.dissociation_high),
            )
            for r in frame[frame["k"] == k].itertuples()
        ]
        table = pd.DataFrame(
            rows, columns=["task", "method", "unablated", f"k={k}", "dissociation"]
        )
        notes = [
            "dissociation: the share of retrieval accuracy lost, less the share of the task's. At "
            "1 only retrieval suffers; at 0 both suffer alike. It is blank where there was no "
            "accuracy to lose."
        ]
        notes += dict.fromkeys(n for curve in self.curves.values() for n in curve.meta["notes"])
        return Summary(
            f"{self.curves[RETRIEVAL].design.title}: accuracy [95% interval]", table, notes
        )


@borrows_model
def specificity(
    model: Model,
    trials: Iterable[Trial],
    rankings: Rankings,
    *,
    k: Sequence[int] | None = None,
    calibrate_on: Calibration | None = None,
    tasks: Mapping[str, Iterable[Trial]] | None = None,
    site: str = "query",
    mode: str = "mean",
    random_draws: int | None = None,
    max_new_tokens: int = MAX_NEW_TOKENS,
    thinking_budget: int = THINKING_BUDGET,
    end_at: ReplyEnd = "line",
    seed: int = 0,
    batch_size: int | None = None,
    chunk_size: int | None = None,
    progress: bool = True,
) -> Specificity:
    """Ablate the same heads, and random ones, on held-out `trials` and on other tasks.

    Args:
        tasks: From name to trials, such as MuSiQue's. By default: "literal" retrieval, recall of
            the built-in facts ("recall_in_domain") and of others ("recall_out_of_domain"), and
            "arithmetic".

    The other options are those of `ablation_curve`.
    """
    if tasks is not None and (not isinstance(tasks, Mapping) or not tasks or RETRIEVAL in tasks):
        raise InputError(f"tasks must map at least one name, other than {RETRIEVAL!r}, to trials.")
    runner = Runner(model, seed, batch_size, chunk_size, progress)
    sets = {RETRIEVAL: some_trials(trials)}
    for name, some in (tasks or _built_in(model, sets[RETRIEVAL], runner.seed)).items():
        sets[str(name)] = some_trials(some, name)
    # No task should wait for its turn to be refused.
    rank_heads(runner, named(rankings), counts_for(runner.view, k), with_mlps=True)
    for some in sets.values():
        tokenise(runner.tokenizer, some)

    calibrated = calibrate(runner, site, mode, calibrate_on)
    curves = {}
    for name, some in sets.items():
        curves[name] = ablation_curve(
            model,
            some,
            rankings,
            k=k,
            calibrate_on=calibrated,
            site=site,
            mode=mode,
            controls=["random"],
            random_draws=random_draws,
            max_new_tokens=max_new_tokens,
            thinking_budget=thinking_budget,
            end_at=end_at,
            seed=seed,
            batch_size=batch_size,
            chunk_size=chunk_size,
            progress=progress,
        )
    return Specificity(curves)


def _built_in(model: Model, trials: Trials, seed: int) -> dict[str, Trials]:
    """The built-in side tasks. The literal one has the trials' lengths and template."""
    metas = [meta_of(trial) for trial in trials]
    lengths = sorted({meta["length"] for meta in metas if type(meta.get("length")) is int})
    template = str(metas[0].get("template", ""))
    literal = make_trials(
        model,
        "literal",
        n=min(len(trials), 100),
        lengths=lengths or None,
        seed=seed,
        chat="chat" in template,
        thinking="thinking" in template,
    )
    sets = [
        Trials(_without_groups(trial) for trial in literal),  # a shared name is no leak
        recall_in_domain(trials, seed),
        recall_out_of_domain(),
        arithmetic(seed),
    ]
    return dict(zip(BUILT_IN_TASKS, sets, strict=True))


def _without_groups(trial: Trial) -> Trial:
    return replace(trial, meta={key: x for key, x in trial.meta.items() if key != "groups"})
