"""Score every head by several methods in one pass over the trials."""

from collections.abc import Iterable, Iterator
from dataclasses import asdict
from typing import Any

from locos_tl.data.prompts import TrialPrompt, forcing_note, tokenise
from locos_tl.data.trial import Trial
from locos_tl.data.trials import Trials, require_needles, some_trials
from locos_tl.defaults import MAX_NEW_TOKENS, THINKING_BUDGET
from locos_tl.errors import counted, one_of, warn
from locos_tl.model.observing.deltanet import delta_layers
from locos_tl.model.running.batch import Batching
from locos_tl.model.text.reply import Limits, ReplyEnd
from locos_tl.model.view.identity import warn_if_processed
from locos_tl.model.view.memory import out_of_memory
from locos_tl.model.view.protocol import Model
from locos_tl.model.view.undo import borrows_model
from locos_tl.rankings.sample import DELTANET_HEAD
from locos_tl.retrieval.scoring.answering import AnswerRecorder, StepsToCapture
from locos_tl.retrieval.scoring.by_method import Scores
from locos_tl.retrieval.scoring.cited_needles import NEEDLES, with_cited_needles
from locos_tl.retrieval.scoring.detectors import Detector
from locos_tl.retrieval.scoring.gathering import TrialResult, gather
from locos_tl.retrieval.scoring.methods import Methods, checked_scores, resolve
from locos_tl.runs.runner import Runner

_SEE_THE_SINK = ("attention", "headkv", "headkv_r2")


@borrows_model
def score_heads(
    model: Model,
    trials: Iterable[Trial],
    *,
    methods: Methods | None = None,
    needles: str = "marked",
    teacher_force: bool = False,
    max_new_tokens: int = MAX_NEW_TOKENS,
    thinking_budget: int = THINKING_BUDGET,
    end_at: ReplyEnd = "line",
    seed: int = 0,
    batch_size: int | None = None,
    chunk_size: int | None = None,
    progress: bool = True,
) -> Scores:
    """Score every attention head on the trials that the model answers correctly.

    Args:
        methods: Of locos, locos_logit, attention, dla, wu, headkv (the default six), locos_total,
            contrastive, qrhead, headkv_r2 and locos_deltanet; a `TunedLens`; your own functions of
            a `Capture`; or a mapping from name to any of these.
        needles: With "cited", a trial that marks no needle takes the sentence of its context that
            `cite` puts first for the expected answer. That costs a second pass.
        teacher_force: Score the expected answer in every trial, whatever the model would say.
        max_new_tokens: The longest reply, not counting a thinking block.
        thinking_budget: The longest thinking block.
        end_at: A reply ends with its first "line" of text, at a "newline token" as in the
            paper's code, or only at a "stop token".
        seed: For the bootstrap and for breaking ties.
        batch_size: Trials at a time, and `chunk_size` tokens at a time. They bound memory and
            change no score beyond rounding. By default both follow from the prompts' lengths.
    """
    limits = Limits(max_new_tokens, thinking_budget, end_at)
    chosen = resolve(methods, teacher_force)
    trials = some_trials(trials)
    one_of("needles", needles, NEEDLES)
    runner = Runner(model, seed, batch_size, chunk_size, progress)
    if needles == "cited":
        trials = with_cited_needles(runner, trials)
    return scored(runner, trials, chosen, teacher_force, limits)


def scored(
    runner: Runner, trials: Trials, chosen: dict[str, Detector], teacher_force: bool, limits: Limits
) -> Scores:
    """The work of `score_heads`, once its arguments are checked."""
    view, tokenizer = runner.view, runner.tokenizer
    require_needles(trials)
    prompts = tokenise(tokenizer, trials)
    warn_if_processed(view)
    if any(detector.deltanet for detector in chosen.values()):
        delta_layers(view)  # refuses a model with none
    runner.notes += _sink_note(prompts, [name for name in chosen if name in _SEE_THE_SINK])
    if teacher_force:
        runner.notes += forcing_note(prompts)
    on_every_trial = {name for name, f in chosen.items() if f.every_trial}
    whole_reply = any(f.whole_reply for f in chosen.values())
    wanted = StepsToCapture(bool(teacher_force), bool(on_every_trial), whole_reply)
    recorder = AnswerRecorder(tokenizer, limits, prompts, wanted)

    def score_batch(indices: list[int], batching: Batching) -> Iterator[tuple[int, TrialResult]]:
        for index, outcome in recorder.answer(indices, batching):
            capture = outcome.capture
            answered = outcome.verdict in ("correct", "forced")
            scores: dict[str, Any] = {}
            for name, detector in chosen.items():
                if capture is None or not (answered or name in on_every_trial):
                    continue
                try:
                    scores[name] = checked_scores(detector, name, capture, prompts[index].label)
                except (RuntimeError, MemoryError) as error:
                    if not (out_of_memory(error) and batching.last_resort):
                        raise  # or else the other methods' scores are kept
            result = TrialResult(
                generation=outcome.generation,
                verdict=outcome.verdict,
                steps=len(outcome.steps),
                scores=scores,
            )
            yield index, result

    def is_whole(result: TrialResult) -> bool:
        """Whether no method ran out of memory."""
        due = chosen if result["verdict"] in ("correct", "forced") else on_every_trial
        return set(due) <= set(result["scores"])

    inputs = [limits, wanted, sorted(chosen)]
    results = runner.map_batches("scoring", prompts, score_batch, lambda i: inputs, save=is_whole)
    settings = asdict(limits) | {"teacher_force": bool(teacher_force)}
    meta = runner.meta(trials) | settings
    scores = gather(list(chosen), trials, prompts, results, meta)
    for name in scores:
        if chosen[name].deltanet:
            scores[name].meta.update(
                {"unit": DELTANET_HEAD, "headless_layers": view.attention_layers}
            )
    return scores


def _sink_note(prompts: list[TrialPrompt], methods: list[str]) -> list[str]:
    count = sum(0 in prompt.needle for prompt in prompts)
    if not count or not methods:
        return []
    note = (
        f"In {count} of {counted(len(prompts), 'trial')} the needle holds the first token, where "
        "most heads rest their attention (the attention sink). That inflates "
        f"{' and '.join(methods)} for heads that retrieve nothing. Start each prompt with other "
        "text, or use the chat template (as_chat, --chat)."
    )
    warn(note)
    return [note]
