"""`Task`: pairs of a clean and a corrupted prompt, and a metric that tells them apart."""

from __future__ import annotations

from collections.abc import Iterable, KeysView, Mapping, Sequence, Set
from copy import copy
from dataclasses import replace
from typing import Any, NamedTuple

import pandas as pd

from locos_tl.data import corruption
from locos_tl.data.prompts import Metric, Pair, measured_at, paired
from locos_tl.data.trial import Trial
from locos_tl.data.trials import (
    Trials,
    data_name,
    group_names,
    sharing,
    some_trials,
    text_label,
    ties,
    two_sides,
)
from locos_tl.errors import InputError, as_list, counted, excerpt, located, picked, warn
from locos_tl.heads import token_positions
from locos_tl.io.display import Result, Summary
from locos_tl.model.text.prompt import Prompt, encode_prompt, lacks_a_space
from locos_tl.model.text.tokenizer import Tokenizer

_ROWS_SHOWN = 6


class Item(NamedTuple):
    """One pair, as text."""

    label: str
    clean: str
    corrupted: str
    answer: str
    rival: str | None
    positions: Mapping[str, Any]
    ties: Sequence[str]  # labels for what it must not share with a held-out pair
    trial: Trial | None = None  # that it was made from
    made: Pair | None = None  # its tokens then, as filler may not be read back from its text


class Task(Result):
    """Pairs of prompts with equally many tokens: one that gives the answer, and one that does not.

    The metric is the answer's logit less the rival's, at the first token where they differ. With no
    rival it is the answer's logit less the mean logit, averaged over the answer's tokens. The *gap*
    is the metric on the clean prompts less that on the corrupted ones.

    Args:
        clean: A prompt for each pair; `corrupted`, `answer` and `rival` are such lists too.
        answer: It follows the prompt as written, so begin it with its space.
        positions: Names tokens, for pairs that do not line up, as in `{"subject": ["Ann", "Bo"],
            "last": -1}`. Give one item for all pairs, or a list with one for each. An item is a
            token's index, a list of those, a piece of the clean prompt, or a slice of its text.
        metric: Replaces the default. It gets one prompt's logits, 1 × position × vocabulary, and
            gives one number; if it gives one for each position, the last counts. Parameters named
            `answer` and `rival` get the id of each one's first token.
    """

    def __init__(
        self,
        clean: Sequence[str],
        corrupted: Sequence[str],
        answer: Sequence[str],
        rival: Sequence[str] | None = None,
        *,
        positions: Mapping[str, Any] | None = None,
        metric: Metric | None = None,
    ) -> None:
        clean = _texts("clean", clean, None)
        count = len(clean)
        corrupted = _texts("corrupted", corrupted, count)
        answer = _texts("answer", answer, count)
        rivals = [None] * count if rival is None else _texts("rival", rival, count)
        if metric is not None and not callable(metric):
            raise InputError(f"metric must be a function of the logits, not {metric!r:.40}.")
        self.metric = metric
        self.name = ""
        self.items = []
        for i, named in enumerate(_by_pair(positions or {}, count)):
            both = " | ".join(sorted([clean[i], corrupted[i]]))  # which a reversed pair has too
            ties = [text_label(text) for text in (clean[i], both, corrupted[i])]
            texts = clean[i], corrupted[i], answer[i], rivals[i]
            self.items.append(Item(str(i), *texts, named, ties))

    @property
    def clean(self) -> list[str]:
        return [item.clean for item in self.items]

    @property
    def corrupted(self) -> list[str]:
        return [item.corrupted for item in self.items]

    @property
    def answer(self) -> list[str]:
        return [item.answer for item in self.items]

    @property
    def rival(self) -> list[str | None]:
        return [item.rival for item in self.items]

    def __len__(self) -> int:
        return len(self.items)

    def __getitem__(self, index: int | slice | Sequence[int]) -> Task:
        """Some of the pairs, or one, as a task."""
        return self._with(picked(self.items, index))

    def _with(self, items: list[Item]) -> Task:
        task = copy(self)
        task.items = items
        return task

    def split(self) -> tuple[Task, Task]:
        """Two halves with no prompt in common; for a built-in task, no name or word either."""
        sets = sharing([item.ties for item in self.items]).subsets()
        if len(sets) < 2 and not self.items[0].trial:
            raise InputError(
                f"Cannot split {counted(len(self), 'pair')} into two sets with no prompt in "
                "common: add pairs with other clean and corrupted prompts, or slice the task."
            )
        first, second = two_sides(sets, counted(len(self), "pair"))
        return self[first], self[second]

    @property
    def groups(self) -> list[str]:
        """The name of each pair's group. A bootstrap resamples whole groups."""
        if trials := [item.trial for item in self.items if item.trial]:
            return group_names(trials)
        return [item.ties[1] for item in self.items]

    @property
    def data_name(self) -> str:
        """The task's name in a caption."""
        if trials := [item.trial for item in self.items if item.trial]:
            return data_name(trials).replace(" trial", " pair", 1)
        return counted(len(self), "pair") + (f" of {self.name}" if self.name else "")

    @property
    def notes(self) -> list[str]:
        """A sentence, if the prompts of some trials were corrupted with filler."""
        count = sum(item.made is not None and item.made.kind == "filler" for item in self.items)
        if not count:
            return []
        return [
            f"In {count} of {counted(len(self), 'pair')} the needle is overwritten with filler, "
            "and the metric is the answer's logit less the mean logit."
        ]

    def pairs(self, tokenizer: Tokenizer) -> list[Pair]:
        """Check and tokenise every pair before any is run."""
        if not self.items:
            raise InputError("The task has no pairs: give at least one.")
        if unspaced := [x for x in self.items if not x.trial and lacks_a_space(x.clean, x.answer)]:
            warn(
                f"Pair {unspaced[0].label}: the answer {excerpt(unspaced[0].answer)} follows its "
                "prompt with no space, as written. If it is a new word, begin it with a space."
            )
        return [_tokenised(tokenizer, item, self.metric) for item in self.items]

    def to_frame(self) -> pd.DataFrame:
        """A table with a row for each pair: `id, clean, corrupted, answer, rival`."""
        columns = ["id", "clean", "corrupted", "answer", "rival"]
        return pd.DataFrame([item[:5] for item in self.items], columns=columns)

    def _summary(self) -> Summary:
        table = self[:_ROWS_SHOWN].to_frame().fillna("")
        table[["clean", "corrupted"]] = table[["clean", "corrupted"]].map(excerpt)
        return Summary(self.data_name, table, ["…"] * (len(self) > _ROWS_SHOWN) + self.notes)


TaskLike = Task | Iterable[Trial]


def as_task(tokenizer: Tokenizer, task: TaskLike, seed: int) -> Task:
    """A task as it is; or trials as a task, in which each needle is corrupted."""
    if isinstance(task, Task):
        return task
    trials = Trials(some_trials(task))
    items = []
    for trial, pair in zip(trials, corruption.pairs(tokenizer, trials, "fact", seed), strict=True):
        texts = _as_texts(tokenizer, pair)
        labels = ties(trial) + [text_label(text) for text in texts[:2]]
        items.append(Item(pair.prompt.label, *texts, {}, labels, trial, pair))
    made = Task([x.clean for x in items], [x.corrupted for x in items], [x.answer for x in items])
    made.items = items
    return made


def _as_texts(tokenizer: Tokenizer, pair: Pair) -> tuple[str, str, str, str | None]:
    """The two prompts, the answer and the rival of a trial whose needle was corrupted."""
    prompt = pair.prompt
    first, last = pair.named["needle"][0], pair.named["needle"][-1]
    needle = tokenizer.decode_reply(pair.corrupted[first : last + 1])
    before = prompt.text[: prompt.offsets[first, 0]]
    after = prompt.text[prompt.offsets[last, 1] :]
    if before[-1:] == needle[:1] == " ":  # some tokenizers leave a token's space out of its span
        before = before[:-1]
    rival = None
    if pair.rival is not None:
        rival = tokenizer.decode_reply([*pair.clean[len(prompt.tokens) :], pair.rival])
    return prompt.text, before + needle + after, prompt.answer.text, rival


def _in_order(name: str, given: Any) -> list[Any]:
    if isinstance(given, (Set, Mapping)) and not isinstance(given, KeysView):
        raise InputError(
            f"{name} is a {type(given).__name__}, which does not say which item goes with which "
            "pair: give a list."
        )
    return as_list(given)


def _texts(name: str, texts: Any, count: int | None) -> list[Any]:
    listed = _in_order(name, texts)
    if not listed or (count is not None and len(listed) != count):
        raise InputError(
            f"{name} has {counted(len(listed), 'item')}: give one for each of "
            f"{'at least one pair' if count is None else counted(count, 'pair')}."
        )
    for index, text in enumerate(listed):
        if not isinstance(text, str) or not text.strip():
            raise InputError(f"Pair {index}: {name} must be some text, not {text!r:.40}.")
    return listed


def _by_pair(positions: Any, count: int) -> list[dict[str, Any]]:
    if not isinstance(positions, Mapping):
        raise InputError('positions must map names to tokens, as in {"subject": [3, 4]}.')
    named: list[dict[str, Any]] = [{} for _ in range(count)]
    for name, given in positions.items():
        items = _in_order(f"The position {name!r}", given)
        if (
            isinstance(given, str)
            or not isinstance(given, Iterable)
            or getattr(given, "ndim", 1) == 0
        ):
            items *= count
        if len(items) != count:
            raise InputError(
                f"The position {name!r} has {counted(len(items), 'item')} for "
                f"{counted(count, 'pair')}: give one for each pair, or a single one for all."
            )
        for own, item in zip(named, items, strict=True):
            own[str(name)] = item
    return named


def _tokenised(tokenizer: Tokenizer, item: Item, metric: Metric | None) -> Pair:
    where = f"Pair {item.label}"

    def encoded(text: str, answer: str) -> Prompt:
        return replace(
            encode_prompt(tokenizer, where, text, answer, as_written=True), label=item.label
        )

    prompt = encoded(item.clean, item.answer)
    made = item.made
    is_as_made = (
        made and made.prompt.tokens == prompt.tokens and _as_texts(tokenizer, made) == item[1:5]
    )
    if made and is_as_made and metric is None:
        return made
    corrupted = encoded(item.corrupted, item.answer).tokens
    if len(corrupted) != len(prompt.tokens):
        raise InputError(
            f"{where}: the clean prompt has {len(prompt.tokens)} tokens and the corrupted one "
            f"{len(corrupted)}, and they must have the same length: {excerpt(item.clean)} and "
            f"{excerpt(item.corrupted)}. Choose words with equally many tokens."
        )
    if corrupted == prompt.tokens:
        raise InputError(f"{where}: its two prompts are the same, so there is no gap between them.")
    other = None if item.rival is None else encoded(item.clean, item.rival)
    steps, rival = measured_at(prompt, other)
    if metric is not None:
        steps, rival = [0], other.forced[0] if other else None
    elif other and rival is None:
        raise InputError(
            f"{where}: the answer {item.answer!r} and its rival {item.rival!r} differ in no token "
            "that both have. Choose another rival, or add what follows the shorter one."
        )
    pair = replace(paired(prompt, corrupted, steps, rival, "given"), metric=metric)
    if item.trial:
        return corruption.around_the_needle(pair, prompt.overlapping(*item.trial.spans))
    named = {name: _positions(prompt, name, given) for name, given in item.positions.items()}
    return replace(pair, named=named)


def _positions(prompt: Prompt, name: str, given: Any) -> list[int]:
    where = f"Pair {prompt.label}, position {name!r}"
    if isinstance(given, str):
        if (count := prompt.text.count(given)) != 1:
            raise InputError(
                f"{where}: {given!r} occurs {counted(count, 'time')} in the clean prompt. Give a "
                "piece that occurs once, or a token's index."
            )
        given = slice(prompt.text.index(given), prompt.text.index(given) + len(given))
    if isinstance(given, slice):
        given = prompt.overlapping(given.indices(len(prompt.text))[:2])
    with located(where):
        return sorted(set(token_positions(given, len(prompt.tokens))))
