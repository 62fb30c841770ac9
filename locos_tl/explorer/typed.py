"""What a student types into the explorer: a pair of prompts, or a changed trial."""

from typing import Any

from locos_tl.causal.sweep import AblatedMetric
from locos_tl.data.task import Task, in_brief
from locos_tl.data.trial import Trial
from locos_tl.errors import InputError
from locos_tl.explorer.case import Case
from locos_tl.model.text.prompt import lacks_a_space
from locos_tl.runs.runner import Runner


class UnequalPrompts(InputError):
    """Two prompts of different lengths, with the text of each one's `tokens`."""

    def __init__(self, tokens: list[list[str]]) -> None:
        super().__init__(
            f"The model reads the clean prompt as {len(tokens[0])} tokens, and the corrupted one "
            f"as {len(tokens[1])}. They need equally many, so that each token has its twin. Below, "
            "find a word that is cut into more pieces than its twin, and choose a commoner one."
        )
        self.tokens = tokens


def fields_of(case: Case) -> dict[str, dict[str, str]]:
    """The texts that the page's two forms start with."""
    [item] = case.task.items
    answer, rival = (x if isinstance(x, str) else in_brief(x) for x in (item.answer, item.rival))
    return {
        "pair": {
            "clean": item.clean,
            "corrupted": item.corrupted,
            "answer": answer,
            "rival": rival,
        },
        "trial": {"prompt": case.trial.prompt, "answer": case.trial.answers[0]},
    }


def pair(runner: Runner, case: Case, fields: dict[str, str]) -> Task:
    """The task of a typed pair. Answers that are left as they were keep their lists and metric."""
    before = fields_of(case)["pair"]
    if fields == before and not case.is_a_trial:
        return case.task
    clean, corrupted = fields["clean"], fields["corrupted"]
    if not (clean.strip() and corrupted.strip()):
        raise InputError("Type both prompts: the same sentence twice, with a word or two changed.")
    if clean.endswith(" ") or corrupted.endswith(" "):  # which belongs to the answer's first token
        clean, corrupted = clean.rstrip(" "), corrupted.rstrip(" ")
    tokenizer = runner.tokenizer
    tokens = [tokenizer.encode(text).tokens for text in (clean, corrupted)]
    if len(tokens[0]) != len(tokens[1]):
        raise UnequalPrompts([[tokenizer.decode_reply([x]) for x in own] for own in tokens])
    if tokens[0] == tokens[1]:
        raise InputError("The two prompts are the same. Change a word that decides the answer.")

    [item] = case.task.items
    if all(fields[name] == before[name] for name in ("answer", "rival")):
        answer, rival, metric = item.answer, item.rival, case.task.metric
    else:
        answer, rival = (_spaced(clean, fields[name]) for name in ("answer", "rival"))
        metric = None
    if not (answer or metric):
        raise InputError("Type the answer: the word that should follow the clean prompt.")
    values = {name: [value] for name, value in item.values.items()}
    sides: Any = [[x] if x else None for x in (answer, rival)]
    task = Task([clean], [corrupted], *sides, metric=metric, values=values)
    task.items[0] = task.items[0]._replace(label="of yours")
    _require_a_gap(runner, task)
    return task


def _spaced(prompt: str, answer: str) -> str:
    answer = answer.rstrip()
    return f" {answer}" if answer and lacks_a_space(prompt, answer) else answer


def _require_a_gap(runner: Runner, task: Task) -> None:
    experiment = AblatedMetric(runner.tokenizer, task, "resample", None, False)
    [found] = experiment.measure([(0, ())], runner.batching.suited_to(runner.view))
    clean, corrupted = (found[0, ()][name] for name in ("clean", "corrupted"))
    if clean <= corrupted:
        raise InputError(
            f"The clean prompt does not favour the answer more than the corrupted one does: its "
            f"metric is {clean:.2f}, against {corrupted:.2f}. So there is no circuit to find. Are "
            "the answer and the rival the right way round? If so, this model cannot do it."
        )


def trial(old: Trial, prompt: str, answer: str, needle: list[int] | None = None) -> Trial:
    """A changed trial. It keeps its needle if that is still there, and none is marked anew."""
    marked: Any = needle and tuple(needle)
    if not marked:
        marked = old.spans if prompt == old.prompt else [old.prompt[a:b] for a, b in old.spans]
        if prompt != old.prompt and any(prompt.count(text) != 1 for text in marked):
            raise InputError("The needle has changed: select it in the prompt, and mark it.")
    answers = old.answer if answer == old.answers[0] else answer
    meta = {key: x for key, x in old.meta.items() if prompt == old.prompt or key == "as_written"}
    return Trial(prompt, marked, answers, meta=meta)
