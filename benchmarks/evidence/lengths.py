"""Studies on length: the public relations in a haystack of prose, beside a rival needle."""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from itertools import chain

import locos_tl as lt
from evidence import plan
from evidence.findings import Findings, accuracies
from evidence.lab import Lab
from evidence.relations import SETS
from locos_tl.curves.curve import Curve

METHODS = ("locos", "attention")


def at_length(lab: Lab, length: int) -> Findings:
    """Whose heads matter most in prompts of this length?"""
    return {"k": 2 * lab.subject.k, **accuracies(_ablated(lab, length))}


def _ablated(lab: Lab, length: int) -> Curve:
    fit, held_out = halves(lab, length)
    rankings = dict(scores_at(lab, length))
    if length == max(plan.ABLATED_AT[lab.subject]):
        rankings["short"] = scores_at(lab, plan.LENGTH)["locos"]
    return lab.ablate(fit[: plan.CALIBRATION_LONG], held_out, rankings, ("random", "no_needle"), 2)


def scores_at(lab: Lab, length: int) -> Mapping[str, lt.HeadScores]:
    fit, _ = halves(lab, length)
    return lt.score_heads(lab.model, fit, methods=METHODS, teacher_force=True, seed=plan.SEED)


def halves(lab: Lab, length: int) -> tuple[lt.Trials, lt.Trials]:
    """Trials to score on, and held-out ones. The two sets of relations take turns."""
    made = [lab.kept(f"{name} {length}", partial(_made, lab, name, length)) for name in SETS]
    fit, held_out = (
        lt.Trials(chain.from_iterable(zip(*sides, strict=True)))
        for sides in zip(*(trials.split() for trials in made), strict=True)
    )
    return fit[: plan.SCORED_LONG], held_out


def _made(lab: Lab, name: str, length: int) -> lt.Trials:
    trials = lt.make_trials(
        lab.model,
        facts=lab.data / name,
        haystack=lab.data / plan.PROSE,
        rival=True,
        n=plan.HELD_OUT_LONG[lab.subject],
        lengths=[length],
        seed=plan.SEED,
    )
    return lt.Trials(replace(trial, id=f"{name} {trial.id}") for trial in trials)
