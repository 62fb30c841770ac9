"""A needle for a trial that marks none: the sentence that writes the most toward its answer."""

from collections.abc import Sequence
from dataclasses import replace

from locos_tl.data.prompts import tokenise
from locos_tl.data.trial import Trial, marked
from locos_tl.data.trials import Trials
from locos_tl.errors import InputError, ModelError
from locos_tl.heads import head_mask
from locos_tl.io.sentences import sentence_spans
from locos_tl.io.spans import Span
from locos_tl.model.running.cached_batch import Batching
from locos_tl.model.running.prefill import prefill
from locos_tl.model.text.tokenizer import Tokenizer
from locos_tl.retrieval.scoring.tracing import Tracer, sum_by_span
from locos_tl.runs.runner import Runner

NEEDLES = ("marked", "cited")


def with_cited_needles(
    tokenizer: Tokenizer, trials: Trials, runner: Runner
) -> tuple[Trials, list[str]]:
    """The trials, and a note. One that has a needle keeps it."""
    view = tokenizer.view
    lacking = [index for index, trial in enumerate(trials) if not trial.spans]
    if not lacking:
        return trials, []
    every_prompt = tokenise(tokenizer, trials)
    prompts = [every_prompt[index] for index in lacking]
    sentences = [_sentences(trials[index], every_prompt[index].label) for index in lacking]

    def best_sentence(index: int, batching: Batching) -> int:
        prompt = prompts[index]
        tracer = Tracer(prompt.tokens, prompt.forced, head_mask(view.heads, view.shape))
        [cached] = prefill(view, batching, [prompt.tokens[:-1]], room=len(prompt.forced))
        written = tracer.direct(cached).written[prompt.forced_steps]
        return int(sum_by_span(written.sum(0), prompt, sentences[index]).argmax())

    chosen, lost = runner.map("citing", view, prompts, best_sentence, inputs=sentences.__getitem__)
    if lost:
        raise ModelError(lost[0].removesuffix(" They are left out."))
    found = list(trials)
    for place, index in enumerate(lacking):
        span = sentences[place][chosen[place]]
        found[index] = replace(trials[index], needle=marked(trials[index].prompt, span))
    note = (
        f"In {len(lacking)} of {len(trials)} trials the needle is the cited sentence. φ chose it, "
        "which favours LOCOS over the methods that do not use φ."
    )
    return Trials(found), [note]


def _sentences(trial: Trial, label: str) -> Sequence[Span]:
    if trial.context_span is None:
        raise InputError(
            f"Trial {label} has neither a needle nor a context to cite one from: give it "
            "context=, the part of its prompt that is evidence."
        )
    return sentence_spans(trial.prompt, trial.context_span)
