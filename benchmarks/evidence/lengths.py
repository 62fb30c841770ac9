"""Studies on length: the public relations in a haystack of prose, beside a rival needle."""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from itertools import chain

import numpy as np
import torch
from torch import Tensor

import locos_tl as lt
from evidence import plan
from evidence.findings import Findings, accuracies, difference
from evidence.lab import Lab
from evidence.relations import SETS
from locos_tl.curves.curve import Curve, rows_of
from locos_tl.curves.design import Estimate, estimate, groups_of
from locos_tl.maths.statistics import Groups, interval, resampled_means

METHODS = ("locos", "attention")


def across_lengths(lab: Lab) -> Findings:
    ablated, others = plan.ABLATED_AT[lab.subject], plan.ALSO_SCORED_AT[lab.subject]
    return {
        "k": _k(lab),
        "ablated": {length: at_length(lab, length) for length in ablated},
        "rankings": {length: against_short(lab, length) for length in ablated + others},
    }


def _k(lab: Lab) -> int:
    return 2 * lab.subject.k


def at_length(lab: Lab, length: int) -> Findings:
    """Whose heads matter most in prompts of this length, and how much of that is retrieval?"""
    ablated, knocked = ablation(lab, length), knock_out(lab, length)
    found = accuracies(ablated) | {"knocked out": accuracies(knocked)}
    for curve, own in ((ablated, found), (knocked, found["knocked out"])):
        for line in curve.trials["method"].unique():
            own[line]["change, in nats"] = difference(curve, line, "none", "logprob")
    found["share of retrieval"] = share_of_damage((knocked, "locos"), (ablated, "locos"))
    found["share of the needle"] = share_of_damage((knocked, "locos"), (ablated, "no_needle"))
    if "short" in found:
        found["share of short"] = share_of_damage((ablated, "short"), (ablated, "locos"))
    return found


def ablation(lab: Lab, length: int) -> Curve:
    fit, held_out = halves(lab, length)
    rankings = dict(scores_at(lab, length))
    if length == max(plan.ABLATED_AT[lab.subject]):
        rankings["short"] = scores_at(lab, plan.LENGTH)["locos"]
    return lab.ablate(fit[: plan.CALIBRATION_LONG], held_out, rankings, ("random", "no_needle"), 2)


def knock_out(lab: Lab, length: int) -> Curve:
    _, held_out = halves(lab, length)
    how = {"k": [_k(lab)], "mode": "knock_out", "controls": [], **lab.options}
    return lt.ablation_curve(lab.model, held_out, scores_at(lab, length), **how)


def share_of_damage(part: tuple[Curve, str], whole: tuple[Curve, str]) -> Estimate:
    """The nats that one line of a curve loses, over those that another loses on the same trials."""
    losses = []
    for curve, line in (part, whole):
        untouched, rows = (rows_of(curve.trials, x).sort_values("id") for x in ("none", line))
        losses.append(untouched["logprob"].to_numpy() - rows["logprob"].to_numpy())
    return _ratio(torch.tensor(np.stack(losses, axis=1)), groups_of(rows))


def _ratio(both: Tensor, groups: Groups | None, weights: Tensor | None = None) -> Estimate:
    """The mean of the first of two columns over that of the second. A row is a trial."""
    above, below = resampled_means(both, plan.SEED, weights, groups).T
    sums = both.sum(0) if weights is None else weights.to(both) @ both
    return Estimate(float(sums[0] / sums[1]), *interval(above / below).tolist())


def against_short(lab: Lab, length: int) -> Findings:
    """LOCOS's top heads at this length, beside those of short prompts on the same facts."""
    short, own = (scores_at(lab, x)["locos"] for x in (plan.LENGTH, length))
    theirs, top = short.top(_k(lab)), own.top(_k(lab))
    sample = own.sample
    sums = [sum(sample.per_trial[:, x.layer, x.head] for x in heads) for heads in (theirs, top)]
    return {
        "heads": " ".join(map(str, top)),
        "shared": len(set(top) & set(theirs)),
        "stability": own.stability(_k(lab)),
        "share of the score": _ratio(torch.stack(sums, dim=1), sample.groups, sample.weights),
    }


def transfer(lab: Lab) -> Findings:
    """The heads of short prompts, ablated on BABILong if the model can do enough of it."""
    trials = lt.read_trials(lab.data / plan.BABILONG).as_chat(lab.model)
    how = {
        "k": [0],
        "mode": "zero",
        "controls": [],
        "max_new_tokens": plan.CHAT_REPLY,
        "seed": plan.SEED,
    }
    rankings = scores_at(lab, plan.LENGTH)
    untouched = lt.ablation_curve(lab.model, trials, rankings["locos"], **how).trials
    accuracy = estimate(untouched["accuracy"], untouched, plan.SEED, (0, 1))
    found: Findings = {"k": _k(lab), "asked": len(trials), "accuracy": accuracy}
    if accuracy.mean >= plan.CAN_DO_IT:
        fit, _ = halves(lab, plan.LENGTH)
        how |= {"k": [_k(lab)], "mode": "mean", "controls": ["random"], "calibrate_on": fit}
        found["ablated"] = accuracies(lt.ablation_curve(lab.model, trials, rankings, **how))
    return found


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
