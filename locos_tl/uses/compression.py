"""A smaller KV cache: `compress` installs it, and `cache_curve` measures what it costs."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import pandas as pd
import torch
from jaxtyping import Float
from plotly.graph_objects import Figure
from torch import Tensor

from locos_tl.curves.builder import CurveBuilder, Measured, Point, Run, by_trial
from locos_tl.curves.curve import Curve
from locos_tl.curves.design import Axis, Design
from locos_tl.data.prompts import TrialPrompt, question_span, tokenise
from locos_tl.data.trial import Trial
from locos_tl.data.trials import some_trials
from locos_tl.defaults import MAX_NEW_TOKENS, RECENT, SINK, THINKING_BUDGET
from locos_tl.errors import InputError, one_of
from locos_tl.io.display import Result, Summary, with_origin
from locos_tl.model import Model
from locos_tl.model.running.batch import Batching
from locos_tl.model.running.decode import decode
from locos_tl.model.small_cache.batch import SmallBatch, small_batch
from locos_tl.model.small_cache.cache import SmallCache
from locos_tl.model.small_cache.group import MostRecent, Rule, SnapKV
from locos_tl.model.small_cache.row import FEWEST_SPARE, CacheRow
from locos_tl.model.small_cache.targets import BridgedTarget, PlainTarget, target_of
from locos_tl.model.text.reply import Limits
from locos_tl.model.text.tokenizer import Tokenizer
from locos_tl.model.view.undo import UserBlock, borrows_model
from locos_tl.plots import figures
from locos_tl.runs.runner import Runner

KEEP = (0.1, 0.25, 0.5, 1.0)
_CONTROLS = {"snapkv": SnapKV, "recent": MostRecent}
_WHOLE = Rule(keep=1)

_DESIGN = Design(
    "Accuracy against the KV cache kept",
    Axis("keep", "cache kept", untouched=1, drawn_as="kept"),
    metrics=("accuracy", "score", "logprob"),
    printed=("accuracy",),
    rival="none",
    means=("kept", "nbytes"),
)


class Compression(Result):
    """A model's small cache, which is in use inside a `with` block."""

    def __init__(self, target: PlainTarget, cache: SmallCache, notes: list[str]) -> None:
        self.meta = target.describe()
        self._target = target
        self._cache = cache
        self._notes = notes
        self._entered: list[UserBlock] = []

    def __enter__(self) -> "Compression":
        self._entered.append(UserBlock(self._target.model, self._target.using(self._cache)))
        return self

    def __exit__(self, *error: object) -> None:
        self._entered.pop().close()

    @property
    def nbytes(self) -> int:
        """The bytes of keys and values held at the end of the last call; 0 before the first."""
        return self._cache.nbytes

    def to_frame(self) -> pd.DataFrame:
        """A table of `layer, kv_head, entries`: what each KV group held at the end of the last
        call, over all rows of the batch.
        """
        rows = [
            (layer, kv_head, entries)
            for layer, groups in self._cache.held.items()
            for kv_head, entries in enumerate(groups)
        ]
        return pd.DataFrame(rows, columns=["layer", "kv_head", "entries"])

    @with_origin
    def plot(self) -> Figure:
        """A map of how many entries each KV group holds."""
        table = self.to_frame().pivot(index="kv_head", columns="layer", values="entries")
        table = table.astype(float).rename_axis(index="KV group")
        return figures.matrix(table, "The entries that each KV group holds", "", "entries")

    def _summary(self) -> Summary:
        entries = self.to_frame()["entries"]
        row = {
            "keep": self._cache.rule.keep,
            "KV groups": len(entries),
            "fewest entries": entries.min(),
            "most entries": entries.max(),
            "MB held": self.nbytes / 1e6,
        }
        return Summary("A compressed KV cache", pd.DataFrame([row]), self._notes)


@borrows_model
def compress(
    model: Any,
    *,
    keep: float,
    sink: int = SINK,
    recent: int = RECENT,
    reread: bool = True,
) -> Compression:
    """A smaller KV cache for a `with` block. It keeps the tokens that heads write most from.

    Args:
        model: One from `load`, for `locos_tl.generate`; or a plain `transformers` model, for its
            own `generate`.
        keep: The share of the whole cache that may be held.
        sink: How many first tokens every KV group keeps in any case, and `recent` how many last.
        reread: When a later turn is added to a cache, read the conversation again with it. Without,
            the turn is quick, and what it asks about may be gone.
    """
    rule = Rule(keep, sink, recent)
    target = target_of(model)
    notes = [f"Every group keeps at least the first {sink} and the last {recent} tokens."]
    return Compression(target, target.cache_for(rule, reread), notes)


class _Condition(NamedTuple):
    rule: Rule
    is_later: bool  # whether the question comes after the cache was made


@borrows_model
def cache_curve(
    model: Model,
    trials: Iterable[Trial],
    *,
    keep: Sequence[float] = KEEP,
    controls: Sequence[str] = tuple(_CONTROLS),
    later: bool = False,
    sink: int = SINK,
    recent: int = RECENT,
    max_new_tokens: int = MAX_NEW_TOKENS,
    thinking_budget: int = THINKING_BUDGET,
    seed: int = 0,
    batch_size: int | None = None,
    chunk_size: int | None = None,
    progress: bool = True,
) -> Curve:
    """Answer each trial with the cache of `compress` at several sizes, and with rival rules.

    Args:
        keep: Shares of the whole cache.
        controls: "snapkv" keeps the tokens that got the most attention, and "recent" the last ones.
        later: Add a line for each rule in which the cache is made before the question's line is
            read, as with `compress(reread=False)`.
        batch_size: Conditions of one trial at a time. A prompt is always read in one piece.

    The frame's `nbytes` is the mean size of a prompt's cache, and `kept` its share of the whole.
    `logprob` is that of the answer, read in one piece from that cache.
    """
    limits = Limits(max_new_tokens, thinking_budget)
    points = _points(checked_shares(keep, sink, recent), controls, later, sink, recent)
    trials = some_trials(trials)
    target = BridgedTarget(model)
    runner = Runner(model, seed, batch_size, chunk_size, progress)
    runner.notes.append(
        f"Every KV group keeps at least the first {sink} and the last {recent} tokens."
    )
    prompts = tokenise(runner.tokenizer, trials)
    starts = [_question_start(prompt) if later else 0 for prompt in prompts]

    builder = CurveBuilder(runner, _DESIGN, trials, [True] * len(trials))
    conditions = {point: [condition] * len(trials) for point, condition in points.items()}
    with target.using(target.cache_for(_WHOLE, rereads=False)):
        builder.add(
            "cache", _SmallCacheReplies(runner.tokenizer, prompts, starts, limits), conditions
        )
    rivals = [name for name, _ in points if not name.startswith("compress")]
    return builder.curve("compress", rivals, sink=sink, recent=recent)


def checked_shares(keep: Sequence[float], sink: int, recent: int) -> list[float]:
    listed = list(keep) if isinstance(keep, Iterable) else [keep]
    if not listed:
        raise InputError("keep is empty: give some shares of the cache, such as [0.25, 1].")
    return sorted({float(Rule(share, sink, recent).keep) for share in listed})


def _points(
    shares: list[float], controls: Sequence[str], later: bool, sink: int, recent: int
) -> dict[Point, _Condition]:
    """The condition for each line and share. With the whole cache, all lines are one condition."""
    rules: dict[str, type[Rule]] = {"compress": Rule}
    for name in [controls] if isinstance(controls, str) else controls:
        one_of("control", name, _CONTROLS)
        rules[name] = _CONTROLS[name]
    points: dict[Point, _Condition] = {}
    for is_later in (False, True) if later else (False,):
        for name, rule in rules.items():
            for share in shares:
                own = _Condition(rule(share, sink, recent), is_later)
                line = f"{name}, later" if is_later else name
                points[line, share] = _Condition(_WHOLE, False) if share == 1 else own
    return points


def _question_start(prompt: TrialPrompt) -> int:
    """The first token of the question's line; or of the question, if a needle is in that line."""
    question = question_span(prompt.trial)
    if question is not None:
        line = prompt.text.rfind("\n", 0, question[0]) + 1
        has_needle = any(end > line for _, end in prompt.trial.spans)
        start = question[0] if has_needle or not line else line
        if first := prompt.tokens_in((start, question[1])).start:
            return first
    raise InputError(
        f"Trial {prompt.label} has no question after its context, to be asked later: give its "
        "text as meta['question'], or leave out later=True."
    )


class _SmallCacheReplies(NamedTuple):
    """The experiment of answering from a small cache.

    A prompt is read once, exactly, and each rule then drops from a copy of that cache.
    """

    tokenizer: Tokenizer
    prompts: Sequence[TrialPrompt]
    starts: Sequence[int]  # of each prompt's question, if any condition asks it later; or else 0
    limits: Limits

    def inputs(self, index: int, condition: _Condition) -> list[Any]:
        start = self.starts[index]
        row = CacheRow(condition.rule, self.tokenizer.view.small_cache.shapes)
        spare = row.spare(start or len(self.prompts[index].tokens))
        drops_early = [spare] if spare < FEWEST_SPARE else []
        return [self.limits, repr(condition), start, *drops_early]

    def measure(self, runs: list[Run], batching: Batching) -> Iterator[dict[Run, Measured]]:
        for index, conditions in by_trial(runs).items():
            yield dict(self._results(index, conditions, batching))

    def _results(
        self, index: int, conditions: list[_Condition], batching: Batching
    ) -> Iterator[tuple[Run, Measured]]:
        prompt = self.prompts[index]
        start = self.starts[index]
        rest = prompt.tokens[start:]
        whole = small_batch(self.tokenizer.view, _WHOLE, prompt.marks)
        if start:
            whole.feed(prompt.tokens[:start], [start - 1])
        before_the_question = whole.copied()
        exact = whole.feed(rest, [len(rest) - 1])[:, 0]

        for is_later in (False, True):
            own = [condition for condition in conditions if condition.is_later == is_later]
            size = batching.batch_size or max(1, len(own))
            for first in range(0, len(own), size):
                some = own[first : first + size]
                batch = (before_the_question if is_later else whole).under([x.rule for x in some])
                logits = exact.expand(len(some), -1)
                if is_later:
                    logits = batch.feed(rest, [len(rest) - 1])[:, 0]
                answers = self._answers(prompt, batch, logits, whole.rows[0].nbytes)
                yield from zip([(index, x) for x in some], answers, strict=True)

    def _answers(
        self, prompt: TrialPrompt, batch: SmallBatch, logits: Float[Tensor, "row vocab"], whole: int
    ) -> list[Measured]:
        """The replies of rows that have read the prompt, from their logits after it."""
        sizes = [row.nbytes for row in batch.rows]
        logprobs = _logprobs(prompt, batch, logits)
        replies = [prompt.reply(self.tokenizer, self.limits) for _ in sizes]
        for reply, token in zip(replies, logits.argmax(-1).tolist(), strict=True):
            reply.add(token)
        going = batch.drop_rows([row for row, reply in enumerate(replies) if reply.done])
        decode(batch, [replies[row] for row in going])
        return [
            prompt.judge.marks(reply, logprob=logprob) | {"kept": nbytes / whole, "nbytes": nbytes}
            for reply, logprob, nbytes in zip(replies, logprobs, sizes, strict=True)
        ]


def _logprobs(
    prompt: TrialPrompt, batch: SmallBatch, first: Float[Tensor, "row vocab"]
) -> list[float]:
    """The log-probability of the expected answer in each row."""
    forced = prompt.forced
    logits = first[:, None]
    if len(forced) > 1:
        others = batch.copied().feed(forced[:-1], list(range(len(forced) - 1)))
        logits = torch.cat([logits, others], dim=1)
    chosen = logits.log_softmax(-1)[:, range(len(forced)), forced]
    return chosen[:, prompt.answer_start :].sum(-1).tolist()
