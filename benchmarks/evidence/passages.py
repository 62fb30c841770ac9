"""Studies on XQuAD: answers that can be copied, and answers that must be translated."""

from dataclasses import replace
from pathlib import Path

import pandas as pd

import locos_tl as lt
from evidence import plan
from evidence.findings import Findings, accuracies
from evidence.lab import Lab
from locos_tl.curves.design import estimate
from locos_tl.data.haystack import gives_away


def copied(lab: Lab) -> Findings:
    lab = replace(lab, max_new_tokens=plan.CHAT_REPLY)
    trials = lt.read_trials(lab.data / "xquad_en.json", n=plan.QUESTIONS, seed=plan.SEED)
    fit, held_out = trials.as_chat(lab.model).split()
    fit = fit[: plan.QUESTIONS_SCORED]
    return {"k": lab.subject.k, **accuracies(lab.ablate(fit, held_out, lab.score(fit)))}


def translated(lab: Lab) -> Findings:
    """Heads are ablated only if the model can do the task."""
    lab = replace(lab, max_new_tokens=plan.CHAT_REPLY)
    fit, held_out = in_german_passages(lab.data).as_chat(lab.model).split()
    scores = lab.score(fit)
    replies = pd.DataFrame(scores["locos"].sample.records)  # `.trials` leaves out the groups
    is_correct = (replies["verdict"] == "correct").astype(float)
    accuracy = estimate(is_correct, replies, plan.SEED, (0, 1))
    found: Findings = {"k": lab.subject.k, "asked": len(fit), "accuracy": accuracy}
    if accuracy.mean >= plan.CAN_DO_IT:
        found["ablated"] = accuracies(lab.ablate(fit, held_out, scores))
    return found


def in_german_passages(data: Path) -> lt.Trials:
    """English questions and answers, where the German passage does not hold that answer."""
    english = {trial.id: trial for trial in lt.read_trials(data / "xquad_en.json")}
    trials = []
    for german in lt.read_trials(data / "xquad_de.json"):
        asked = english[german.id]
        passage = german.prompt[: german.context_span[1]]
        prompt = passage + asked.prompt[asked.context_span[1] :]
        if not gives_away(prompt, asked.answers):
            marks = {"needle": german.spans, "context": german.context_span}
            trials.append(replace(asked, prompt=prompt, **marks))
    return lt.Trials(trials)
