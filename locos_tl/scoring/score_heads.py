"""`score_heads`: several methods score every head in one pass over the trials."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import asdict
from typing import Any, TypedDict

import pandas as pd
import torch
from plotly.graph_objects import Figure

from locos_tl.data.prompts import TrialPrompt, forcing_note, tokenise
from locos_tl.data.trial import Trial, unanswered
from locos_tl.data.trials import Trials, group_names, require_needles, some_trials, ties
from locos_tl.defaults import MAX_NEW_TOKENS, THINKING_BUDGET
from locos_tl.errors import InputError, ModelError, counted, excerpt, one_of, warn
from locos_tl.io.display import Result, Summary, with_origin
from locos_tl.model import Model
from locos_tl.model.observing.recording import delta_layers
from locos_tl.model.running.batch import Batching
from locos_tl.model.text.prompt import Prompt
from locos_tl.model.text.reply import Limits, ReplyEnd
from locos_tl.model.view.devices import out_of_memory
from locos_tl.model.view.identity import warn_if_processed
from locos_tl.model.view.undo import borrows_model
from locos_tl.plots import figures
from locos_tl.rankings.head_scores import HeadScores, from_sample, origins_of
from locos_tl.rankings.ranking import DELTANET_HEAD, Sample, TrialRecord
from locos_tl.runs.runner import Runner
from locos_tl.scoring.answering import AnswerRecorder, StepsToCapture
from locos_tl.scoring.detectors import Detector, Methods, checked_scores, resolve
from locos_tl.scoring.tracing import NEEDLES, with_cited_needles

_HEADS_SHOWN = 6

_FEW = 10
_ANSWERED = ("correct", "forced")

_SEE_THE_SINK = ("attention", "headkv", "headkv_r2")


class Scores(Result, Mapping[str, HeadScores]):
    """A mapping from method name to `HeadScores`, all from the same trials."""

    def __init__(self, by_method: Mapping[str, HeadScores]) -> None:
        self._by_method = dict(by_method)

    def __getitem__(self, method: str) -> HeadScores:
        if method not in self._by_method:
            raise KeyError(f"{method!r} was not scored; there are {', '.join(self)}")
        return self._by_method[method]

    def __iter__(self) -> Iterator[str]:
        return iter(self._by_method)

    def __len__(self) -> int:
        return len(self._by_method)

    def _origin(self) -> str:
        return origins_of(self.values())

    @property
    def trials(self) -> pd.DataFrame:
        """A table of every trial's generation and verdict, scored or not."""
        return next(iter(self.values())).trials

    def to_frame(self) -> pd.DataFrame:
        """A table with a row for each method and head: `method, layer, head, score, low, high`."""
        frames = {method: scores.to_frame() for method, scores in self.items()}
        return pd.concat(frames, names=["method"]).reset_index("method").reset_index(drop=True)

    @with_origin
    def plot(self, x: str | None = None, y: str | None = None) -> Figure:
        """A scatter plot of the heads under two methods: by default LOCOS against attention."""
        names = sorted(self, key=lambda name: (name != "locos", name != "attention"))
        y = y or next((name for name in names if name != x), names[0])
        x = x or next((name for name in names if name != y), None)
        one_of("method", y, self)
        if x is None:
            return self[y].plot()
        one_of("method", x, self)
        if self[x].unit != self[y].unit:
            raise InputError(f"{x} and {y} do not score the same heads: plot each on its own.")
        return figures.head_scatter(self[x].blanked, self[y].blanked, x, y)

    def _summary(self) -> Summary:
        first = next(iter(self.values()))
        k = min(10, *(len(scores.ranked_values) for scores in self.values()))
        rows = []
        notes = [f"stability: the share of the top {k} that random halves of the trials agree on."]
        for name, scores in self.items():
            top = " ".join(map(str, scores.order[:_HEADS_SHOWN]))
            rows.append((name, "(all tied)" if scores.all_tied else top, scores.stability(k)))
            notes += scores.tie_notes([min(k, _HEADS_SHOWN)])
        title = "Head scores"
        if verdicts := Counter(first.trials["verdict"]):
            title += "; trials: " + ", ".join(f"{n} {verdict}" for verdict, n in verdicts.items())
        table = pd.DataFrame(rows, columns=["method", "top heads", "stability"])
        return Summary(title, table, notes + first.meta.get("notes", []))


class TrialResult(TypedDict):
    """What the journal keeps of one scored trial."""

    generation: str
    verdict: str
    steps: int
    scores: dict[str, Any]  # from method to a layer × head grid and its weighting


_LOST = TrialResult(generation="", verdict="out of memory", steps=0, scores={})


def unscored_records(trials: Sequence[Trial], prompts: Sequence[Prompt]) -> list[TrialRecord]:
    """A record of each trial as it would be if memory had not held it."""
    return [
        TrialRecord(
            id=prompt.label,
            answer=trial.answers[0],
            generation="",
            verdict="out of memory",
            steps=0,
            prompt_tokens=len(prompt.tokens),
            ties=ties(trial),
            group=group,
        )
        for trial, prompt, group in zip(trials, prompts, group_names(trials), strict=True)
    ]


def gather(
    methods: Sequence[str],
    trials: Sequence[Trial],
    prompts: Sequence[TrialPrompt],
    results: Mapping[int, TrialResult],
    meta: dict[str, Any],
) -> Scores:
    every = [results.get(index, _LOST) for index in range(len(trials))]
    records = unscored_records(trials, prompts)
    for record, result in zip(records, every, strict=True):
        record["generation"] = result["generation"]
        record["verdict"] = result["verdict"]
    _require_enough_correct(records)
    meta["notes"] += unanswered([record["verdict"] for record in records])
    samples = {method: _sample(method, records, every) for method in methods}
    meta["notes"] += _out_of_memory_notes(methods, every)
    by_method = {name: from_sample(x, name, meta) for name, x in samples.items() if x is not None}
    if not by_method:
        raise ModelError(meta["notes"][-1])
    return Scores(by_method)


def _sample(method: str, records: list[TrialRecord], results: list[TrialResult]) -> Sample | None:
    own_records = []
    grids = []
    for record, result in zip(records, results, strict=True):
        record = record.copy()
        if method in result["scores"]:
            grid, weighting = result["scores"][method]
            grids.append(torch.as_tensor(grid))
            record["steps"] = result["steps"]
        elif result["verdict"] in _ANSWERED:
            record["verdict"] = "out of memory"
        own_records.append(record)
    return Sample(torch.stack(grids), own_records, weighting) if grids else None


def _out_of_memory_notes(methods: Sequence[str], results: list[TrialResult]) -> list[str]:
    answered = [result for result in results if result["verdict"] in _ANSWERED]
    notes = []
    for method in methods:
        if lost := sum(method not in result["scores"] for result in answered):
            notes.append(
                f"{method} ran out of memory on {lost} of {counted(len(answered), 'trial')}, and "
                "has no score for those; the other methods keep theirs. Leave it out of methods "
                "(--methods), or use bfloat16 (--dtype) or a device_map (--device-map)."
            )
            warn(notes[-1])
    return notes


def _require_enough_correct(records: Sequence[TrialRecord]) -> None:
    verdicts = [record["verdict"] for record in records]
    correct = sum(verdict in _ANSWERED for verdict in verdicts)
    causes = "".join(f" {sentence}" for sentence in unanswered(verdicts))
    if not correct:
        examples = "; ".join(
            f"trial {r['id']} gave {excerpt(r['generation'], 40)} for {excerpt(r['answer'], 40)}"
            for r in records[:3]
        )
        raise InputError(
            f"No trial of {len(records)} was answered correctly: {examples}.{causes} Try the chat "
            "template (as_chat, --chat), an answer prefix at the end of the prompt, or teacher "
            "forcing (teacher_force=True, --teacher-force)."
        )
    if correct < len(records) and correct < max(_FEW, len(records) / 4):
        warn(
            f"Only {correct} of {len(records)} trials were answered correctly, and the scores rest "
            f"on those.{causes} See .trials for the generations; add trials or use teacher forcing."
        )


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
