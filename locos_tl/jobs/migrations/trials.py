"""The trials of a folder of format version 1 or 2, which today's readers would not make alike."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace

from locos_tl.data.placement import as_needle, needs_placing, trials_from
from locos_tl.data.trial import Trial
from locos_tl.data.trials import Trials
from locos_tl.io.assembly import BRIEF_LEAD_IN, LEAD_IN
from locos_tl.io.spans import shifted
from locos_tl.jobs.retrieval.inputs import TrialInputs

_Description = tuple[Sequence[str], Sequence[str]]  # a trial's answers, and parts of its prompt


def with_todays_needles(stored: Mapping[str, Trials], inputs: TrialInputs) -> dict[str, Trials]:
    """Where a needle is the answer's sentence, those versions could cut it in the wrong place."""
    by_answers = defaultdict(list)
    for trial in inputs.source.whole if inputs.source else ():
        by_answers[trial.answers].append(trial)

    def marked_again(trial: Trial) -> Trial:
        choices = []
        for today in by_answers[trial.answers]:
            start, end = today.context_span or (0, 0)
            found = trial.prompt.find(today.prompt[start:end])
            if end and found >= 0 and today.prompt[end:] in trial.prompt:
                choices.append(tuple(shifted(span, found - start) for span in today.spans))
        if len(choices) != 1 or choices[0] == trial.spans:
            return trial
        return replace(trial, needle=choices[0])

    return {name: Trials(map(marked_again, trials)) for name, trials in stored.items()}


def has_the_same_trials(stored: Mapping[str, Trials], inputs: TrialInputs) -> bool:
    """Whether the stored trials are those of the files that are given now.

    Digests cannot tell, as the readers now mark contexts and groups, part lists that were glued
    together, and add lead-ins. So texts are compared, without lead-ins, white space or bars.
    """
    for name, trials in inputs.others.items():
        if name not in stored or not _are_among(stored[name], trials):
            return False
    if inputs.source is None:
        return set(stored) == {"fit", "held_out", *inputs.others}
    if not set(stored) <= {"fit", "held_out", "calibration", *inputs.others}:
        return False
    own = [trial for name in stored if name not in inputs.others for trial in stored[name]]
    if needs_placing(inputs.source, inputs.placement):
        needles = inputs.source.needles or map(as_needle, inputs.source.whole)
        return _all_described(own, [(x.answers, [x.before, x.text, x.after]) for x in needles])
    trials = trials_from(inputs.source, None, inputs.placement)
    if "fit" in inputs.others:  # then one half of the file may not have been stored
        return _all_described(own, _descriptions(trials))
    return _are_among(own, trials)


def _descriptions(trials: Sequence[Trial]) -> list[_Description]:
    return [(trial.answers, [trial.prompt]) for trial in trials]


def _are_among(stored: Sequence[Trial], given: Sequence[Trial]) -> bool:
    return len(stored) == len(given) and _all_described(stored, _descriptions(given))


def _all_described(stored: Sequence[Trial], descriptions: Sequence[_Description]) -> bool:
    by_answer = defaultdict(list)
    for answers, parts in descriptions:
        by_answer[_squeezed("".join(answers))].append([_squeezed(part) for part in parts])
    for trial in stored:
        prompt = _squeezed(trial.prompt)  # with any chat template around it
        candidates = by_answer[_squeezed("".join(trial.answers))]
        if not any(all(part in prompt for part in parts) for parts in candidates):
            return False
    return True


def _squeezed(text: str) -> str:
    text = text.replace(BRIEF_LEAD_IN, "").replace(LEAD_IN, "")
    return "".join(text.replace("|", "").split())
