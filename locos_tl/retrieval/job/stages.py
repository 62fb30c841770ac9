"""A job's stages. Each computes, writes its files, prints, and returns its part of the report."""

import random
from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass
from functools import cached_property
from typing import Any

import pandas as pd
from markupsafe import Markup

from locos_tl.model.check import connect
from locos_tl.model.decode import Limits
from locos_tl.model.intervene import Replacement
from locos_tl.retrieval.causal import cache_budget, direct_path, patching, paths
from locos_tl.retrieval.causal.ablation import calibrate
from locos_tl.retrieval.causal.ablation_study import Design, study
from locos_tl.retrieval.causal.specificity import Specificity, across_tasks
from locos_tl.retrieval.data.trials import Trials
from locos_tl.retrieval.job.inputs import TRANSFER
from locos_tl.retrieval.job.settings import Settings
from locos_tl.retrieval.score.attribution import attribute
from locos_tl.retrieval.score.scoring import Scores, score
from locos_tl.runs.launch import Launch
from locos_tl.runs.report import Section
from locos_tl.runs.runner import Work, out_of_memory
from locos_tl.scores.comparison import compare
from locos_tl.scores.head_scores import HeadScores

_PAPER_CALIBRATION = 50  # prompts


@dataclass
class Run:
    """What the stages share. `scores` are those given, until the scoring stage replaces them."""

    settings: Settings
    launch: Launch
    work: Work
    model: Any
    sets: Mapping[str, Trials]
    methods: Mapping[str, Any]
    scores: Scores
    rankings: list[str]
    transfer_names: list[str]
    design: Design
    limits: Limits

    @property
    def ranked(self) -> dict[str, HeadScores]:
        return {name: self.scores[name] for name in self.rankings}

    @property
    def lead(self) -> HeadScores:
        return self.scores["locos" if "locos" in self.rankings else self.rankings[0]]

    def leading(self, count: int) -> dict[str, HeadScores]:
        """For a costly experiment: every ranking that the user gave, or the first of a run's."""
        return dict(list(self.ranked.items())[: None if self.settings.scores else count])

    def sample(self, count: int) -> Trials:
        """A seeded sample of the scoring trials, for what is too costly to run on them all."""
        fit = self.sets["fit"]
        chosen = random.Random(self.settings.seed).sample(range(len(fit)), min(count, len(fit)))
        return Trials(fit[index] for index in sorted(chosen))

    @cached_property
    def calibration(self) -> Trials | None:
        return (
            self.sample(_PAPER_CALIBRATION)
            if self.settings.command == "paper"
            else self.sets.get("fit")
        )

    @cached_property
    def replacement(self) -> Replacement:
        return calibrate(
            connect(self.model), self.design.site, self.design.mode, self.calibration, self.work
        )


def _score(run: Run) -> list[Section]:
    s = run.settings
    run.scores = score(
        run.model, run.sets["fit"], run.methods, s.teacher_force, run.limits, s.seed, run.work
    )
    for name, result in run.scores.items():
        run.launch.keep(f"{name}.json", result)
    run.launch.show(run.lead)
    return [*describe_scores(run), Section("One prompt", [_example(run)])]


def describe_scores(run: Run) -> list[Section]:
    lead, scores = run.lead, run.scores
    items = [lead, lead.plot(), lead.plot_layers()]
    if lead.meta.get("kv_heads", lead.values.shape[1]) < lead.values.shape[1]:
        items.append(Section("By KV group", [lead.by_kv_group(), lead.by_kv_group().plot()]))
    items += [Section("Scoring trials", [lead.trials])] * bool(len(lead.trials))
    sections = [Section("Which heads", items)]
    if len(scores) > 1:
        by_head = Scores(
            {name: s.by_head(connect(run.model).n_heads) for name, s in scores.items()}
        )
        maps = Section(
            "The map of each method", [s.plot() for s in scores.values() if s is not lead]
        )
        agreement = compare(scores)
        others = [
            by_head,
            by_head.plot(),
            agreement.plot(),
            Section("Every pair", [agreement]),
            maps,
        ]
        sections.append(Section("Other methods", others))
    return sections


def _example(run: Run) -> str:
    """The shortest prompt that was answered correctly."""
    scored = zip(run.sets["fit"], run.lead.trials["steps"], strict=True)
    trial = min((trial for trial, steps in scored if steps), key=lambda trial: len(trial.prompt))
    try:
        view = attribute(
            run.model, trial, teacher_force=run.settings.teacher_force, **asdict(run.limits)
        )
    except (RuntimeError, MemoryError) as error:
        if not out_of_memory(error):
            raise
        return "Out of memory on the shortest prompt."
    return Markup(view.to_html(heads=run.lead._ranking()[:10]))


def _ablate(run: Run) -> list[Section]:
    curve = study(
        run.model,
        run.sets["held_out"],
        run.ranked,
        run.calibration,
        run.design,
        run.limits,
        run.work,
        run.replacement,
    )
    run.launch.keep("ablation.csv", curve.to_frame())
    run.launch.keep("generations.csv", curve.trials)
    run.launch.show(curve)
    text = (
        "Each ranking's top k heads are ablated, and the model answers again. The controls ablate "
        "as many other heads: drawn at random, drawn from the same layers, or from the bottom of "
        "the ranking. With no needle in the prompt, the model can only guess."
    )
    others = [curve.plot(x) for x in ("score", "accuracy", "logprob") if x != curve.meta["metric"]]
    unablated = curve._rows("none")[["id", "answer", "generation", "score"]]
    folds = (
        Section("Other metrics", others),
        Section("Held-out trials, with no ablation", [unablated]),
    )
    return [Section("Do they matter", [text, curve, curve.plot(), *folds])]


def _direct_path(run: Run) -> list[Section]:
    s, trials = run.settings, run.sample(run.settings.check_trials)
    check = direct_path.check(run.model, trials, True, run.limits, s.seed, run.work)
    for name in ("direct", "linearized", "total"):
        run.launch.keep(f"{name}.json", check.scores[name])
    run.launch.keep("direct_path.csv", check.to_frame())
    run.launch.show(check)
    sender = s.sender or [*check.missed(), *check.scores["total"]._ranking()][0]
    routes = paths.trace(run.model, trials, sender, s.seed, run.work)
    run.launch.keep("paths.csv", routes.to_frame())
    run.launch.show(routes)
    text = (
        "One head's write from the needle is removed at the answer. The direct effect freezes "
        "every later head and MLP; the total effect lets them respond; the linearized effect "
        "estimates the total from one gradient."
    )
    agreement = Section("Rank agreement", [check.agreement()])
    return [
        Section(
            "Are late layers real",
            [text, check, check.plot(), check.plot_heads(), agreement, routes.plot()],
        )
    ]


def _patch(run: Run) -> list[Section]:
    s, trials = run.settings, run.sample(run.settings.check_trials)
    heads = patching.heads(
        run.model, trials, s.positions, not s.screen, s.corruption, s.seed, run.work
    )
    run.launch.keep("patching.json", heads)
    run.launch.show(heads)
    stream = patching.residual(run.model, trials, s.corruption, s.seed, run.work)
    run.launch.keep("residual_patching.csv", stream.to_frame())
    run.launch.show(stream)
    text = (
        f"The needle is corrupted, which costs {heads.trials['gap'].mean():.2f} logits on average. "
        f"One head's output, or one layer's input, is then restored from the clean run."
    )
    corruptions = Section(
        "Corruptions", [heads.trials[["id", "answer", "corrupted", "against", "gap"]]]
    )
    return [
        Section(
            "Patching",
            [text, heads, heads.plot(), stream.plot(), Section("By layer", [stream]), corruptions],
        )
    ]


def _across(run: Run, name: str, tasks: Mapping[str, Trials] | None) -> Specificity:
    result = across_tasks(
        run.model,
        run.sets["held_out"],
        run.leading(1),
        run.calibration,
        tasks,
        run.design,
        run.limits,
        run.work,
        run.replacement,
    )
    replies = pd.concat(
        {task: curve.trials for task, curve in result.curves.items()}, names=["task"]
    )
    run.launch.keep(f"{name}_generations.csv", replies.reset_index("task"))
    run.launch.keep(f"{name}.csv", result.to_frame())
    run.launch.show(result)
    return result


def _specificity(run: Run) -> list[Section]:
    result = _across(run, "specificity", None)
    text = "The same heads are ablated on literal retrieval, and on tasks that need no context."
    return [Section("What else suffers", [text, result, result.plot()])]


def _transfer(run: Run) -> list[Section]:
    tasks = {name: run.sets[f"{TRANSFER}{i}"] for i, name in enumerate(run.transfer_names)}
    result = _across(run, "transfer", tasks)
    folds = [Section(name, [result.curves[name], result.curves[name].plot()]) for name in tasks]
    text = "The same heads are ablated on other data sets, each judged by its own metric."
    return [Section("Transfer", [text, result, result.plot(), *folds])]


def _cache(run: Run) -> list[Section]:
    s, keep = run.settings, run.settings.keep or cache_budget.KEEP
    curve = cache_budget.budget(
        run.model,
        run.sets["held_out"],
        run.leading(2),
        keep,
        s.sink,
        s.recent,
        run.limits,
        s.seed,
        run.work,
    )
    run.launch.keep("cache.csv", curve.to_frame())
    run.launch.show(curve)
    return [Section("KV-cache budget", [curve, curve.plot()])]


# A stage, and the files that it writes; the last of them shows that it has run.
STAGES: dict[str, tuple[Callable[[Run], list[Section]], str]] = {
    "score": (_score, "trials"),
    "ablate": (_ablate, "ablation.csv generations.csv"),
    "direct-path": (
        _direct_path,
        "direct.json linearized.json total.json direct_path.csv paths.csv",
    ),
    "patch": (_patch, "patching.json residual_patching.csv"),
    "specificity": (_specificity, "specificity_generations.csv specificity.csv"),
    "transfer": (_transfer, "transfer_generations.csv transfer.csv"),
    "cache": (_cache, "cache.csv"),
}
