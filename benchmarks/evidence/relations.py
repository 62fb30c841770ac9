"""Studies on public relations: the needle names a subject, and the answer is its object."""

from collections.abc import Sequence
from dataclasses import replace

import torch

import locos_tl as lt
from evidence import plan
from evidence.findings import Findings, accuracies, part_of, pooled
from evidence.lab import Lab
from locos_tl.causal.specificity import arithmetic
from locos_tl.curves.curve import Curve, rows_of
from locos_tl.curves.design import Estimate, groups_of
from locos_tl.data.facts import read_facts
from locos_tl.maths.statistics import paired_test

SETS = ("relations_everyday", "relations")
FAMILY_OF = {relation: name for name, family in plan.FAMILIES.items() for relation in family}
DETECTORS = "locos locos_logit locos_total dla attention wu headkv headkv_r2 qrhead contrastive"
_CONTROLS = ("random", "bottom", "no_needle", "wrong_question")


def inferred(lab: Lab, sets: Sequence[str] = SETS) -> Findings:
    """Whose heads matter most? And do those that were found on places serve other relations?"""
    curves = []
    wider = []
    trials: list[lt.Trial] = []
    found: Findings = {"k": lab.subject.k, "sets": {}}
    for name in sets:
        fit, held_out = _halves(lab, name)
        scores = lab.score(fit)
        on_places = lab.score(_of_family(fit, "places"))["locos"]
        curves.append(lab.ablate(fit, held_out, {**scores, "places": on_places}, _CONTROLS))
        rivals = {method: scores[method] for method in ("locos", "attention")}
        wider.append(lab.ablate(fit, held_out, rivals, controls=[], times=2))
        trials += held_out
        found["sets"][name] = accuracies(curves[-1]) | {
            "twice k": accuracies(wider[-1]),
            "scored": len(scores["locos"].per_trial),
            "heads": " ".join(map(str, scores["locos"].top(lab.subject.k))),
        }
    curve = pooled(curves)
    found["pooled"] = accuracies(curve) | {"twice k": accuracies(pooled(wider))}
    parts = {family: _of_family(trials, family) for family in plan.FAMILIES}
    parts["all but places"] = [x for x in trials if x not in parts["places"]]
    found["families"] = {name: accuracies(part_of(curve, x)) for name, x in parts.items() if x}
    return found


def checks(lab: Lab) -> Findings:
    """The same facts stated outright and from memory; sums; and the depth of the effects."""
    curves: dict[str, list[Curve]] = {"inferred": [], "literal": [], "recall": []}
    traced: list[lt.Trial] = []
    found: Findings = {"k": lab.subject.k}
    for name in SETS:
        fit, held_out = _halves(lab, name)
        held_out = held_out[: plan.CHECKED]
        scores = lab.score(fit)
        best = {"locos": scores["locos"]}
        curves["inferred"].append(lab.ablate(fit, held_out, scores))
        curves["recall"].append(lab.ablate(fit, _from_memory(lab, name, held_out), best))
        if name == SETS[0]:
            found["arithmetic"] = accuracies(lab.ablate(fit, arithmetic(plan.SEED), best))
        rankings = {**lab.score(stated_outright(fit)), "inferred": scores["locos"]}
        curves["literal"].append(lab.ablate(fit, stated_outright(held_out), rankings))
        traced += held_out[: plan.TRACED]
    by_task = {task: pooled(some) for task, some in curves.items()}
    found |= {task: accuracies(curve) for task, curve in by_task.items()}

    inferring, copying = by_task["inferred"], by_task["literal"]
    found["lead, inferred less literal"] = double_difference(
        inferring, ("locos", "attention"), copying, ("locos", "attention")
    )
    found["change, inferred less literal"] = double_difference(
        inferring, ("locos", "none"), copying, ("inferred", "none")
    )
    depths = lt.direct_path_check(lab.model, traced, seed=plan.SEED).depth()
    found["depth"] = {x.effect: Estimate(x.depth, x.low, x.high) for x in depths.itertuples()}
    found["traced"] = len(traced)
    return found


def detectors(lab: Lab) -> Findings:
    """Every ranking that the package has."""
    curves = []
    for name in SETS:
        fit, held_out = _halves(lab, name)
        rankings = lab.score(fit, DETECTORS.split())
        curves.append(lab.ablate(fit, held_out[: plan.CHECKED], rankings))
    return {"k": lab.subject.k, **accuracies(pooled(curves))}


def stated_outright(trials: lt.Trials) -> lt.Trials:
    """Each needle becomes the very sentence that the model must complete. All else stays."""
    literal = []
    for trial in trials:
        [(start, end)] = trial.spans
        answer_start = trial.prompt.rpartition("\nAnswer: ")[2]
        statement = f"{answer_start} {trial.answers[0]}."
        prompt = trial.prompt[:start] + statement + trial.prompt[end:]
        needle = (start, start + len(statement))
        literal.append(replace(trial, prompt=prompt, needle=needle, context=None))
    return lt.Trials(literal)


def double_difference(
    first: Curve, its_lines: tuple[str, str], second: Curve, their_lines: tuple[str, str]
) -> Estimate:
    """A difference in accuracy on one curve, less one on another whose trials match one to one."""

    def gaps(curve: Curve, lines: tuple[str, str]) -> torch.Tensor:
        a, b = (torch.tensor(rows_of(curve.trials, x)["accuracy"].tolist()) for x in lines)
        return a - b

    changes = gaps(first, its_lines) - gaps(second, their_lines)
    low, high, _ = paired_test(changes, plan.SEED, groups_of(rows_of(first.trials, "none")))
    return Estimate(float(changes.mean()), low, high)


def _halves(lab: Lab, name: str) -> tuple[lt.Trials, lt.Trials]:
    """Trials to score on, and trials with other facts, answers and names."""

    def make() -> lt.Trials:
        sizes = {"n": 2 * plan.HELD_OUT, "lengths": [plan.LENGTH]}
        made = lt.make_trials(lab.model, facts=lab.data / name, seed=plan.SEED, **sizes)
        return lt.Trials(replace(trial, id=f"{name} {trial.id}") for trial in made)

    fit, held_out = lab.kept(name, make).split()
    return fit[: plan.SCORED], held_out


def _of_family(trials: Sequence[lt.Trial], family: str) -> list[lt.Trial]:
    return [trial for trial in trials if FAMILY_OF[trial.meta["relation"]] == family]


def _from_memory(lab: Lab, name: str, trials: lt.Trials) -> lt.Trials:
    """Each of their facts once, in the relation's own template and with no context."""
    used = {(trial.meta["relation"], trial.meta["fact"], trial.answers) for trial in trials}
    facts = [x for x in read_facts(lab.data / name) if (x.relation, x.cue, x.answers) in used]
    return lt.Trials(lt.Trial(fact.cloze(fact.cue), None, fact.answers) for fact in facts)
