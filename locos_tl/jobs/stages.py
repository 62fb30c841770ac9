"""The experiments that the commands run. Any that `STAGES` lists can be added with `--also`."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import pandas as pd

from locos_tl.causal.ablation_curve import ablation_curve
from locos_tl.causal.direct_path import direct_path_check, patch_paths
from locos_tl.causal.head_patching import patch_heads, patch_residual
from locos_tl.causal.specificity import Specificity, specificity
from locos_tl.curves.curve import rows_of
from locos_tl.data.built_in_tasks import make_task
from locos_tl.data.trials import Trials
from locos_tl.errors import counted
from locos_tl.jobs.circuit import CIRCUIT, study
from locos_tl.jobs.job import Findings, Stage
from locos_tl.jobs.score_stage import StageInputs, score
from locos_tl.runs.folder import Section
from locos_tl.uses.compression import KEEP, cache_curve
from locos_tl.uses.steering_curve import STRENGTHS, steering_curve

_ABLATION = (
    "Each ranking's top k heads are ablated, and the model answers again. The controls ablate as "
    "many other heads: drawn at random (random), from the same layers or else the nearest "
    "(layer_matched), or from the bottom of the ranking (bottom). With no needle in the prompt, "
    "the model can only guess, and with another trial's question it should fail too. Accuracy is "
    "the share of replies that hold the answer, and log-probability is that of the expected "
    "answer. ROUGE-L, the paper's measure, is the overlap of their words, which also falls if a "
    "right reply is wordy."
)
_CACHE = (
    "How much of the KV cache can go? compress keeps the tokens that heads write most from while "
    "they read the end of the prompt. snapkv keeps those that get the most attention, and recent "
    "the last ones. All keep the first few, which are the attention sink."
)
_STEERING = (
    "A ranking's top heads attend more to the context: the strength is added to their attention "
    "scores there. The controls do so with as many random heads, or all heads. Three other methods "
    "take a second pass for each token. cad contrasts the prediction with that of a prompt without "
    "the context, and adacad does so as strongly as the two differ. decore contrasts it with that "
    "of the model without the heads. A reply follows the context if it gives the context's answer, "
    "and memory if it gives the remembered one instead."
)
_EFFECTS = ("direct", "linearized", "total")


def _sweep_options(inputs: StageInputs) -> dict[str, Any]:
    """The keyword arguments that `ablation_curve` and `specificity` have in common."""
    preset = inputs.preset
    k = inputs.options.k
    if k is None and preset.k:
        k = [count for count in preset.k if count <= len(inputs.lead.order)]
    return {
        "k": k,
        "site": inputs.options.site,
        "mode": inputs.options.mode,
        "calibrate_on": inputs.calibrated(),
        "random_draws": preset.random_draws,
        "end_at": preset.end_at,
        **inputs.reply_limits(preset.ablation_tokens),
        **inputs.running,
    }


def _ablate(inputs: StageInputs) -> Findings:
    curve = ablation_curve(
        inputs.model,
        inputs.sets["held_out"],
        inputs.rankings(),
        **_sweep_options(inputs),
    )
    other_metrics = [curve.plot(metric) for metric in curve.design.metrics if metric != "accuracy"]
    unablated = rows_of(curve.trials, "none")[["id", "answer", "generation", "verdict", "score"]]
    items = [
        _ABLATION,
        curve,
        curve.plot("accuracy"),  # of which the findings speak
        Section("Other metrics", other_metrics),
        Section("The test trials, with no ablation", [unablated]),
    ]
    files = {"ablation.csv": curve.to_frame(), "generations.csv": curve.trials}
    stand_in = "its mean" if inputs.options.mode == "mean" else "zero"
    done = f"each head's {inputs.options.site} was replaced by {stand_in}"
    if inputs.options.mode == "knock_out":
        done = "they could not attend to the needle"
    counts = ", ".join(str(k) for k in curve.meta["k"])
    what = (
        f"The top k heads of each ranking were ablated, for k = {counts}: "
        f"{done}, while the model answered "
        f"{counted(len(unablated), 'test trial')}."
    )
    sentences = [" ".join([what, *curve.levels()]), *curve.reading()]
    return Findings(
        files, [curve], [Section(ABLATE.title, items)], sentences, doubts=curve.shortcut()
    )


def _direct_path(inputs: StageInputs) -> Findings:
    model = inputs.model
    trials = inputs.sample()
    locos = inputs.scores.get("locos")
    check = direct_path_check(model, trials, locos=locos, **inputs.running)
    sender = inputs.options.sender or [*check.missed(), *check.scores["total"].order][0]
    paths = patch_paths(model, trials, sender, **inputs.running)
    method = (
        "One head's write from the needle is removed at the answer. The direct effect freezes "
        "every later head and MLP; the total effect lets them respond; the linearized effect "
        "estimates the total from one gradient. These are measured on a sample of "
        f"{counted(len(trials), 'scoring trial')}, each with its expected answer teacher-forced, "
        "whether or not the model would give it."
    )
    if locos is not None:
        method += " Whether LOCOS misses a head is judged by the run's own scores, above."
    agreement = Section("Rank agreement on this sample", [check.agreement()])
    items = [method, check, check.plot(), check.plot_heads(), agreement, paths.plot()]
    files = {f"{effect}.json": check.scores[effect] for effect in _EFFECTS}
    tables = {"direct_path.csv": check.to_frame(), "paths.csv": paths.to_frame()}
    return Findings(
        files | tables, [check, paths], [Section(DIRECT_PATH.title, items)], [check.reading()]
    )


def _patch(inputs: StageInputs) -> Findings:
    trials = inputs.sample()
    heads = patch_heads(
        inputs.model,
        trials,
        positions=inputs.options.positions,
        exact=not inputs.options.screen,
        corruption=inputs.options.corruption,
        **inputs.running,
    )
    layers = patch_residual(
        inputs.model, trials, corruption=inputs.options.corruption, **inputs.running
    )
    method = (
        f"The needle is corrupted, which costs {heads.trials['gap'].mean():.2f} logits on average. "
        "One head's output, or one layer's input, is then restored from the clean run. This is "
        f"measured on a sample of {counted(len(trials), 'scoring trial')}, each with its expected "
        "answer teacher-forced, whether or not the model would give it."
    )
    corruptions = heads.trials[["id", "answer", "corruption", "corrupted", "against", "gap"]]
    items = [
        method,
        heads,
        heads.plot(),
        layers.plot(),
        Section("By layer", [layers]),
        Section("Corruptions", [corruptions]),
    ]
    files = {"patching.json": heads, "residual_patching.csv": layers.to_frame()}
    best = ", ".join(map(str, heads.order[:3]))
    answer = f"In patching, the heads that restore the most are {best}. {layers.reading()}"
    return Findings(files, [heads, layers], [Section(PATCH.title, items)], [answer])


def _circuit(inputs: StageInputs) -> Findings:
    fit = make_task(inputs.model, inputs.sample(), seed=inputs.options.seed)
    held_out = make_task(
        inputs.model,
        inputs.sets["held_out"],
        n=inputs.options.check_trials,
        seed=inputs.options.seed,
    )
    return study(inputs.model, fit, held_out, inputs.options, inputs.running)


def _across(inputs: StageInputs, tasks: Mapping[str, Trials] | None) -> Specificity:
    return specificity(
        inputs.model,
        inputs.sets["held_out"],
        inputs.rankings(most=1),
        tasks=tasks,
        **_sweep_options(inputs),
    )


def _files(name: str, result: Specificity) -> dict[str, Any]:
    replies = pd.concat({task: x.trials for task, x in result.curves.items()}, names=["task"])
    return {
        f"{name}_generations.csv": replies.reset_index("task"),
        f"{name}.csv": result.to_frame(),
    }


def _specificity(inputs: StageInputs) -> Findings:
    result = _across(inputs, None)
    method = "The same heads are ablated on literal retrieval, and on tasks that need no context."
    section = Section(SPECIFICITY.title, [method, result, result.plot()])
    return Findings(_files("specificity", result), [result], [section], result.reading())


def _transfer(inputs: StageInputs) -> Findings:
    result = _across(inputs, inputs.transfer)
    method = "The same heads are ablated on other data sets, each judged by its own metric."
    items = [method, result, result.plot()]
    for name in inputs.transfer:
        items.append(Section(name, [result.curves[name], result.curves[name].plot("accuracy")]))
    return Findings(
        _files("transfer", result), [result], [Section(TRANSFER.title, items)], result.reading()
    )


def _cache(inputs: StageInputs) -> Findings:
    curve = cache_curve(
        inputs.model,
        inputs.sets["held_out"],
        keep=inputs.options.keep or KEEP,
        sink=inputs.options.sink,
        recent=inputs.options.recent,
        **inputs.reply_limits(),
        **inputs.running,
    )
    section = Section(CACHE.title, [_CACHE, curve, curve.plot()])
    return Findings({"cache.csv": curve.to_frame()}, [curve], [section], curve.reading())


def _steer(inputs: StageInputs) -> Findings:
    curve = steering_curve(
        inputs.model,
        inputs.sets["held_out"],
        inputs.rankings(most=1),
        k=inputs.options.steer_heads,
        strength=inputs.options.strength or STRENGTHS,
        **inputs.reply_limits(),
        **inputs.running,
    )
    items = [_STEERING, curve, curve.plot()]
    if curve.trials["memory"].notna().any():
        items.append(curve.plot("memory"))
    items.append(Section("What it costs", [curve.plot(x) for x in ("repeated", "pasted", "score")]))
    files = {"steering_generations.csv": curve.trials, "steering.csv": curve.to_frame()}
    return Findings(files, [curve], [Section(STEER.title, items)], curve.reading())


SCORE = Stage("score", "Which heads", score, ("trials",))
ABLATE = Stage("ablate", "Do they matter", _ablate, ("ablation.csv", "generations.csv"))
DIRECT_PATH = Stage(
    "direct-path",
    "Are late layers real",
    _direct_path,
    (*(f"{effect}.json" for effect in _EFFECTS), "direct_path.csv", "paths.csv"),
)
PATCH = Stage("patch", "Patching", _patch, ("patching.json", "residual_patching.csv"))
SPECIFICITY = Stage(
    "specificity",
    "What else suffers",
    _specificity,
    ("specificity_generations.csv", "specificity.csv"),
)
TRANSFER = Stage("transfer", "Transfer", _transfer, ("transfer_generations.csv", "transfer.csv"))
CACHE = Stage("cache", "KV-cache budget", _cache, ("cache.csv",))
STEER = Stage("steer", "Can they steer", _steer, ("steering_generations.csv", "steering.csv"))

STAGES = [
    SCORE,
    ABLATE,
    DIRECT_PATH,
    PATCH,
    replace(CIRCUIT, run=_circuit),
    SPECIFICITY,
    TRANSFER,
    CACHE,
    STEER,
]
