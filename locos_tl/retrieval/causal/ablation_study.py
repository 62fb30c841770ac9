"""`ablation_curve`: from rankings to conditions, through the sweep, to a curve."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass
from typing import Any

import pandas as pd

from locos_tl.errors import InputError, one_of, warn, whole_number
from locos_tl.heads import Head, HeadLike, as_heads
from locos_tl.model.check import connect
from locos_tl.model.decode import Limits
from locos_tl.model.intervene import Replacement
from locos_tl.model.network import Network
from locos_tl.model.stream import Plan
from locos_tl.model.text import Codec
from locos_tl.retrieval.causal import ablation
from locos_tl.retrieval.causal.controls import CONTROLS, HEAD_CONTROLS, control_heads
from locos_tl.retrieval.causal.curve import AblationCurve
from locos_tl.retrieval.causal.sweep import sweep_table
from locos_tl.retrieval.data.prompts import tokenise
from locos_tl.retrieval.data.trials import Trial, Trials, digest, some_trials, ties
from locos_tl.runs.runner import Work
from locos_tl.scores.head_scores import HeadScores

DEFAULT_K = (0, 5, 10, 20)
Rankings = HeadScores | Mapping[str, HeadScores | Sequence[HeadLike]]


@dataclass(frozen=True)
class Design:
    """The settings of a sweep, checked as far as they can be without a model."""

    k: Sequence[int] | None = None
    site: str = "query"
    mode: str = "mean"
    controls: Sequence[str] = CONTROLS
    seed: int = 0

    def __post_init__(self) -> None:
        ablation.check_options(self.site, self.mode)
        object.__setattr__(self, "seed", whole_number("seed", self.seed))
        controls = [self.controls] if isinstance(self.controls, str) else self.controls
        object.__setattr__(self, "controls", list(dict.fromkeys(controls)))
        for control in self.controls:
            one_of("control", control, CONTROLS)
        if self.k is not None:
            ks = self.k if isinstance(self.k, Iterable) else [self.k]
            object.__setattr__(self, "k", sorted({whole_number("k", k) for k in ks}))
            if not self.k:
                raise InputError(
                    "k is empty: give the numbers of heads to ablate, such as [0, 5, 10]."
                )

    def counts(self, net: Network) -> Sequence[int]:
        total = net.n_layers * net.n_heads
        if self.k and max(self.k) > total:
            raise InputError(f"k={max(self.k)} is more than the model's {total} heads: lower it.")
        return self.k or sorted({min(k, total) for k in DEFAULT_K})


def ablation_curve(
    model: Any,
    trials: Iterable[Trial],
    rankings: Rankings,
    *,
    k: Sequence[int] | None = None,
    calibrate_on: ablation.Calibration | None = None,
    site: str = "query",
    mode: str = "mean",
    controls: Sequence[str] = CONTROLS,
    max_new_tokens: int = 50,
    thinking_budget: int = 1024,
    seed: int = 0,
    batch_size: int | None = None,
    chunk_size: int | None = None,
    progress: bool = True,
) -> AblationCurve:
    """Ablate each ranking's top k heads and measure the greedy replies on held-out trials.

    Args:
        rankings: From name to `HeadScores`, or to a list of heads with the best first.
        k: The numbers of heads to ablate; 0, 5, 10 and 20 by default.
        controls: Of "random", "layer_matched", "bottom" and "no_needle". The middle two refer to
            the ranking named locos, or else to the first.
        seed: For the random controls and the bootstrap.

    `site`, `mode` and `calibrate_on` are those of `ablate`; the rest those of `score_heads`.
    """
    design, work = (
        Design(k, site, mode, controls, seed),
        Work(Plan(batch_size, chunk_size), progress),
    )
    limits = Limits(max_new_tokens, thinking_budget)
    return study(model, trials, rankings, calibrate_on, design, limits, work)


def study(
    model: Any,
    trials: Iterable[Trial],
    rankings: Rankings,
    calibrate_on: ablation.Calibration | None,
    design: Design,
    limits: Limits,
    work: Work,
    replacement: Replacement | None = None,
    stage: str = "ablation",
) -> AblationCurve:
    """`ablation_curve`, on work that may resume or be shared. A `replacement` saves calibrating."""
    trials, net = some_trials(trials), connect(model)
    codec, ks = Codec(net), design.counts(net)
    prompts = tokenise(codec, trials)
    rankings = named(rankings)
    ranked = rank_heads(net, rankings, max(ks))
    reference = "locos" if "locos" in ranked else next(iter(ranked))
    calibration = ablation.calibration_items(calibrate_on) if design.mode == "mean" else []
    scores = [ranking for ranking in rankings.values() if isinstance(ranking, HeadScores)]
    notes = [note for ranking in scores for note in ranking._notes()]
    notes += leak(trials, scores, calibration)

    shape, controls = (
        (net.n_layers, net.n_heads),
        [c for c in design.controls if c in HEAD_CONTROLS],
    )
    if "bottom" in controls and len(ranked[reference]) < net.n_layers * net.n_heads:
        controls.remove("bottom")
        notes.append(f"No bottom control: {reference} does not rank every head.")
    # A trial's draw follows from its text, so the order of the trials changes nothing.
    draws = [f"{design.seed} {digest(trial.prompt)}" for trial in trials]
    heads: dict[tuple[str, int], list[list[Head]]] = {("none", 0): [[]] * len(trials)}
    heads |= {(name, k): [ranked[name][:k]] * len(trials) for name in ranked for k in ks}
    heads |= {
        (control, k): [control_heads(control, ranked[reference], k, shape, draw) for draw in draws]
        for control in controls
        for k in ks
    }

    replacement = replacement or ablation.calibrate(
        net, design.site, design.mode, calibration, work
    )
    stages = [(stage, prompts, heads)]
    if "no_needle" in design.controls and all(trial.spans for trial in trials):
        bare = tokenise(codec, trials, needles=False)
        stages.append((f"{stage}_no_needle", bare, {("no_needle", 0): heads["none", 0]}))
    table, lost = sweep_table(codec, limits, replacement, stages, work)
    notes += _silent(table)
    meta = net.describe() | asdict(design) | asdict(limits)
    meta |= {"k": list(ks), "controls": controls, "reference": reference, "notes": notes + lost}
    own_metric = all("metric" in trial.meta for trial in trials)
    return AblationCurve(table, meta | {"metric": "accuracy" if own_metric else "score"})


def _silent(table: pd.DataFrame) -> list[str]:
    replies = table["generation"][table["method"] == "none"]
    if (empty := int((replies == "").sum())) <= len(replies) / 2:
        return []
    note = (
        f"{empty} of {len(replies)} unablated replies are empty, and count as wrong: a reply ends "
        f"at its first newline. Use the chat template (as_chat, --chat) or an answer prefix."
    )
    warn(note)
    return [note]


def named(rankings: Any) -> dict[str, Any]:
    rankings = {rankings.method: rankings} if isinstance(rankings, HeadScores) else rankings
    if not isinstance(rankings, Mapping) or not rankings:
        raise InputError("rankings must map at least one name to HeadScores or to a list of heads.")
    for name in rankings:
        if not isinstance(name, str) or name in ("none", *CONTROLS):
            raise InputError(f"A ranking cannot be named {name!r}: use text that names no control.")
    return dict(rankings)


def rank_heads(net: Network, rankings: Mapping[str, Any], k: int) -> dict[str, list[Head]]:
    ranked = {}
    for name, ranking in rankings.items():
        if isinstance(ranking, HeadScores):
            require_same_model(net, name, ranking)
            ranked[name] = ranking.by_head(net.n_heads)._ranking()
        else:
            ranked[name] = as_heads(ranking, (net.n_layers, net.n_heads))
        if len(ranked[name]) < k:
            raise InputError(
                f"k={k} is more than the {len(ranked[name])} heads of {name!r}: lower it."
            )
    return ranked


def require_same_model(net: Network, name: str, scores: HeadScores) -> None:
    ours, theirs = net.describe(), scores.meta
    # Processing rewrites the weights, so across conventions only the name can tell.
    key = "fingerprint" if theirs.get("weights") == ours["weights"] else "model"
    here, there = (
        str(meta.get(key, ours[key])).rpartition("/")[2].lower() for meta in (ours, theirs)
    )
    layers, heads = scores.values.shape
    width = net.n_kv_heads if scores._grouped else net.n_heads
    if (layers, heads) != (net.n_layers, width) or here != there:
        raise InputError(
            f"The {name!r} scores are from another model ({theirs.get('model', 'unnamed')}, "
            f"{layers} × {heads} {scores._unit}s) than {net.name} ({net.n_layers} × {width}): "
            f"score "
            "this one, or pass scores.top(k) to transfer heads on purpose."
        )


def leak(trials: Trials, scores: list[HeadScores], calibration: list[Trial | str]) -> list[str]:
    used = {
        tie for ranking in scores for record in ranking._records for tie in record.get("ties", ())
    }
    used |= {tie for item in calibration if isinstance(item, Trial) for tie in ties(item)}
    leaked = sum(
        not used.isdisjoint(ties(trial)) or trial.prompt in calibration for trial in trials
    )
    if not leaked:
        return []
    note = (
        f"{leaked} of {len(trials)} trials are not held out: they share a needle, fact or name "
        "with those used for scoring or calibration. Trials.split() gives two sets that do not."
    )
    warn(note)
    return [note]
