"""A needle for a trial that marks none: the sentence that writes the most toward its answer."""

from collections.abc import Sequence
from dataclasses import replace

from locos_tl.data.prompts import tokenise
from locos_tl.data.trial import Trial, marked
from locos_tl.data.trials import Trials
from locos_tl.errors import InputError
from locos_tl.heads import head_mask
from locos_tl.io.sentences import sentence_spans
from locos_tl.io.spans import Span
from locos_tl.model.running.batch import Batching
from locos_tl.model.running.prefill import prefill
from locos_tl.retrieval.scoring.tracing import Tracer, sum_by_span
from locos_tl.runs.runner import Runner

NEEDLES = ("marked", "cited")


def with_cited_needles(runner: Runner, trials: Trials) -> Trials:
    """The trials, each with a needle. A trial that has one already keeps it."""
    view = runner.view
    lacking = [index for index, trial in enumerate(trials) if not trial.spans]
    if not lacking:
        return trials
    every_prompt = tokenise(runner.tokenizer, trials)
    prompts = [every_prompt[index] for index in lacking]
    sentences = [_sentences(trials[index], every_prompt[index].label) for index in lacking]

    def best_sentence(index: int, batching: Batching) -> int:
        prompt = prompts[index]
        tracer = Tracer(prompt.tokens, prompt.forced, head_mask(view.heads, view.shape))
        [cached] = prefill(view, batching, [prompt.tokens[:-1]], room=len(prompt.forced))
        written = tracer.direct(cached).written[prompt.forced_steps]
        return int(sum_by_span(written.sum(0), prompt, sentences[index]).argmax())

    chosen = runner.map("citing", prompts, best_sentence, sentences.__getitem__, needs_all=True)
    found = list(trials)
    for place, index in enumerate(lacking):
        span = sentences[place][chosen[place]]
        found[index] = replace(trials[index], needle=marked(trials[index].prompt, span))
    runner.notes.append(
        f"In {len(lacking)} of {len(trials)} trials the needle is the cited sentence. φ chose it, "
        "which favours LOCOS over the methods that do not use φ."
    )
    return Trials(found)


def _sentences(trial: Trial, label: str) -> Sequence[Span]:
    if trial.context_span is None:
        raise InputError(
            f"Trial {label} has neither a needle nor a context to cite one from: give it "
            "context=, the part of its prompt that is evidence."
        )
    return sentence_spans(trial.prompt, trial.context_span)
