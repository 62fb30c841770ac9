"""Resuming a folder of format version 1, which the first release wrote."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

from locos_tl.retrieval.data.placement import needs_placing, trials_from
from locos_tl.retrieval.data.trial import Trial
from locos_tl.retrieval.data.trials import Trials
from locos_tl.retrieval.job.inputs import TrialInputs

_Description = tuple[Sequence[str], Sequence[str]]  # a trial's answers, and parts of its prompt


def upgraded_result(name: str, result: Any, forced_into_thinking: bool) -> Any:
    """A result as we would save it today, or None where that release could get it wrong.

    It ended a reply at a newline before any text, and it forced answers inside a thinking block.
    It did not record whether a limit had cut a reply off.
    """
    judged = isinstance(result, dict) and "generation" in result
    verdict = result.get("verdict") if judged else None
    if forced_into_thinking and (name != "scoring" or verdict == "forced"):
        return None
    if not judged:
        return result
    if verdict == "forced":
        return {**result, "generation": ""}
    if not result["generation"] and verdict != "still thinking":
        return None
    if "accuracy" in result:
        return {**result, "verdict": "correct" if result["accuracy"] else "wrong"}
    return {"scores": {}, **result}


def has_the_same_trials(stored: Mapping[str, Trials], inputs: TrialInputs) -> bool:
    """Whether the stored trials are those of the files that are given now.

    Digests cannot tell, as the readers now mark contexts and groups, and part lists that the first
    release glued together. So texts are compared, without white space or bars.
    """
    for name, trials in inputs.others.items():
        if name not in stored or not _are_among(stored[name], trials):
            return False
    if inputs.source is None:
        return set(stored) == {"fit", "held_out", *inputs.others}
    if not set(stored) <= {"fit", "held_out", *inputs.others}:
        return False
    own = [trial for name in stored if name not in inputs.others for trial in stored[name]]
    if needs_placing(inputs.source, inputs.placement):
        needles = inputs.source.needles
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
    return "".join(text.replace("|", "").split())
