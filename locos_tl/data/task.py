"""`Task`: pairs of a clean and a corrupted prompt, and a metric that tells them apart."""

from __future__ import annotations

from collections.abc import Iterable, KeysView, Mapping, Sequence, Set
from copy import copy
from dataclasses import replace
from os.path import commonprefix
from typing import Any, NamedTuple

import pandas as pd

from locos_tl.data import corruption
from locos_tl.data.pair import METRIC_NAMES, Metric, Pair, Sides, measured_at, paired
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
from locos_tl.errors import InputError, as_list, counted, excerpt, located, one_of, picked, warn
from locos_tl.heads import token_positions
from locos_tl.io.display import Result, Summary
from locos_tl.model.text.prompt import Prompt, encode_prompt, lacks_a_space
from locos_tl.model.text.tokenizer import Tokenizer

_ROWS_SHOWN = 6

Answer = str | tuple[str, ...]  # one text, or several that all count


class Item(NamedTuple):
    """One pair, as text."""

    label: str
    clean: str
    corrupted: str
    answer: Answer  # empty if the metric needs none
    rival: Answer | None
    positions: Mapping[str, Any]
    ties: Sequence[str]  # labels for what it must not share with a held-out pair
    trial: Trial | None = None  # that it was made from
    made: Pair | None = None  # its tokens then, as filler may not be read back from its text
    values: Mapping[str, Any] = {}


class Task(Result):
    """Pairs of prompts with equally many tokens: one that gives the answer, and one that does not.

    The metric is the answer's logit less the rival's, at the first token where they differ. With no
    rival it is the answer's logit less the mean logit, averaged over the answer's tokens. The *gap*
    is the metric on the clean prompts less that on the corrupted ones.

    Args:
        clean: A prompt for each pair; `corrupted`, `answer` and `rival` are such lists too.
        answer: It follows the prompt as written, so begin it with its space. An answer or a rival
            may be a list of texts, whose mean logit then counts.
        positions: Names tokens, for pairs that do not line up, as in `{"subject": ["Ann", "Bo"],
            "last": -1}`. Give one item for all pairs, or a list with one for each. An item is a
            token's index, a list of those, a piece of the clean prompt, or a slice of its text.
        metric: Replaces the default. "kl" is minus the KL divergence from the clean prediction, and
            "probability" is that of the answers less that of the rivals. A function gets one
            prompt's logits, 1 × position × vocabulary, and gives one number; if it gives one for
            each position, the last counts. Parameters named `answer` and `rival` get the id of
            each one's first token, or a list of ids for lists. "kl" and a function need no answer.
        values: Each pair's own arguments of that function, as in `{"year": [32, 57]}`.
    """

    def __init__(
        self,
        clean: Sequence[str],
        corrupted: Sequence[str],
        answer: Sequence[str | Sequence[str]] | None = None,
        rival: Sequence[str | Sequence[str]] | None = None,
        *,
        positions: Mapping[str, Any] | None = None,
        metric: Metric | None = None,
        values: Mapping[str, Any] | None = None,
    ) -> None:
        clean = _texts("clean", clean, None)
        count = len(clean)
        corrupted = _texts("corrupted", corrupted, count)
        self.metric = checked_metric(metric)
        if answer is None and (rival is not None or metric in (None, "probability")):
            raise InputError('With no answers, a task needs a metric: "kl", or a function.')
        answers = [""] * count if answer is None else _texts("answer", answer, count)
        rivals = [None] * count if rival is None else _texts("rival", rival, count)
        own_values = _by_pair("value", values or {}, count)
        self.name = ""
        self.remarks: list[str] = []  # on how it was read or made
        self.items = []
        for i, named in enumerate(_by_pair("position", positions or {}, count)):
            both = " | ".join(sorted([clean[i], corrupted[i]]))  # which a reversed pair has too
            ties = [text_label(text) for text in (clean[i], both, corrupted[i])]
            texts = clean[i], corrupted[i], answers[i], rivals[i]
            self.items.append(Item(str(i), *texts, named, ties, values=own_values[i]))

    @property
    def clean(self) -> list[str]:
        return [item.clean for item in self.items]

    @property
    def corrupted(self) -> list[str]:
        return [item.corrupted for item in self.items]

    @property
    def answer(self) -> list[Answer]:
        return [item.answer for item in self.items]

    @property
    def rival(self) -> list[Answer | None]:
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
    def metric_in_words(self) -> str:
        if callable(self.metric):
            return "your own function of the logits"
        against = "the rival's" if self.items[0].rival else "the mean logit"
        return {
            None: f"the answer's logit less {against}",
            "kl": "minus the KL divergence from the clean prediction",
            "probability": "the probability of the answers less that of the rivals",
        }[self.metric]

    @property
    def notes(self) -> list[str]:
        """What a result on this task must say of it, such as that filler corrupts some trials."""
        count = sum(item.made is not None and item.made.kind == "filler" for item in self.items)
        if not count:
            return self.remarks
        return [
            f"In {count} of {counted(len(self), 'pair')} the needle is overwritten with filler, "
            "and the metric is the answer's logit less the mean logit."
        ]

    def pairs(self, tokenizer: Tokenizer) -> list[Pair]:
        """Check and tokenise every pair before any is run."""
        if not self.items:
            raise InputError("The task has no pairs: give at least one.")
        written = [(x, text) for x in self.items if not x.trial for text in texts_of(x.answer)]
        if unspaced := [(x, text) for x, text in written if lacks_a_space(x.clean, text)]:
            item, answer = unspaced[0]
            warn(
                f"Pair {item.label}: the answer {excerpt(answer)} follows its prompt with no "
                "space, as written. If it is a new word, begin it with a space."
            )
        return [_tokenised(tokenizer, item, self.metric) for item in self.items]

    def to_frame(self) -> pd.DataFrame:
        """A table with a row for each pair: `id, clean, corrupted, answer, rival`, and values."""
        columns = ["id", "clean", "corrupted", "answer", "rival"]
        texts = pd.DataFrame([item[:5] for item in self.items], columns=columns)
        values = pd.DataFrame([item.values for item in self.items])
        return texts.join(values.rename(columns=lambda x: f"{x}_value" if x in columns else x))

    def _summary(self) -> Summary:
        table = self[:_ROWS_SHOWN].to_frame().fillna("")
        table[["clean", "corrupted"]] = table[["clean", "corrupted"]].map(excerpt)
        table[["answer", "rival"]] = table[["answer", "rival"]].map(in_brief)
        return Summary(self.data_name, table, ["…"] * (len(self) > _ROWS_SHOWN) + self.notes)


TaskLike = Task | Iterable[Trial]


def checked_metric(metric: Any) -> Metric | None:
    if isinstance(metric, str):
        one_of("metric", metric, METRIC_NAMES)
    elif metric is not None and not callable(metric):
        raise InputError(f"metric must be a function of the logits, not {metric!r:.40}.")
    return metric


def texts_of(answer: Answer | None) -> list[str]:
    """The texts of an answer or a rival: none, one, or several."""
    return as_list(answer) if answer else []


def in_brief(answer: Answer | None) -> str:
    """An answer or a rival for people to read. Of a long list, only the two ends."""
    texts = [repr(text) for text in texts_of(answer)]
    return ", ".join(texts) if len(texts) <= 3 else f"{texts[0]} … {texts[-1]}"


def as_task(tokenizer: Tokenizer, task: TaskLike, seed: int) -> Task:
    """A task as it is; or trials as a task, in which each needle is corrupted."""
    if isinstance(task, Task):
        return task
    trials = some_trials(task)
    return task_of(tokenizer, trials, corruption.pairs(tokenizer, trials, "fact", seed))


def task_of(tokenizer: Tokenizer, trials: Trials, pairs: Sequence[Pair]) -> Task:
    """The task of some trials and their corruptions."""
    items = []
    for trial, pair in zip(trials, pairs, strict=True):
        texts = _as_texts(tokenizer, pair)
        labels = ties(trial) + [text_label(text) for text in texts[:2]]
        items.append(Item(pair.prompt.label, *texts, {}, labels, trial, pair))
    made = Task([x.clean for x in items], [x.corrupted for x in items], [x.answer for x in items])
    made.items = items
    if count := sum(pair.kind == "question" and pair.rival is None for pair in pairs):
        made.remarks = [
            f"In {count} of the {counted(len(pairs), 'pair')} that were made, the other question "
            "has no known answer, and the metric is the answer's logit less the mean logit."
        ]
    return made


def _as_texts(tokenizer: Tokenizer, pair: Pair) -> tuple[str, str, str, str | None]:
    """The two prompts, the answer and the rival of a trial that was corrupted."""
    prompt = pair.prompt
    changed = pair.named.get("question") or pair.named["needle"]
    first, last = changed[0], changed[-1]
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
    checked: list[Any] = []
    for index, given in enumerate(listed):
        own = as_list(given) if name in ("answer", "rival") else [given]
        if not own or not all(isinstance(text, str) and text.strip() for text in own):
            raise InputError(f"Pair {index}: {name} must be some text, not {given!r:.40}.")
        checked.append(own[0] if len(own) == 1 else tuple(own))
    return checked


def _by_pair(what: str, by_name: Any, count: int) -> list[dict[str, Any]]:
    """The named positions or values of each pair."""
    if not isinstance(by_name, Mapping):
        raise InputError(f'{what}s must map names to lists, as in {{"subject": [3, 4]}}.')
    named: list[dict[str, Any]] = [{} for _ in range(count)]
    for name, given in by_name.items():
        items = _in_order(f"The {what} {name!r}", given)
        if (
            isinstance(given, str)
            or not isinstance(given, Iterable)
            or getattr(given, "ndim", 1) == 0
        ):
            items *= count
        if len(items) != count:
            raise InputError(
                f"The {what} {name!r} has {counted(len(items), 'item')} for "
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

    answers = [encoded(item.clean, text) for text in texts_of(item.answer) or [""]]
    rivals = [encoded(item.clean, text) for text in texts_of(item.rival)]
    prompt = answers[0]
    made = item.made
    is_as_made = (
        made and made.prompt.tokens == prompt.tokens and _as_texts(tokenizer, made) == item[1:5]
    )
    if made and is_as_made and metric in (None, "kl"):
        return replace(made, metric=metric)
    corrupted = encoded(item.corrupted, prompt.answer.text).tokens
    if len(corrupted) != len(prompt.tokens):
        raise InputError(
            f"{where}: the clean prompt has {len(prompt.tokens)} tokens and the corrupted one "
            f"{len(corrupted)}, and they must have the same length: {excerpt(item.clean)} and "
            f"{excerpt(item.corrupted)}. Choose words with equally many tokens."
        )
    if corrupted == prompt.tokens:
        raise InputError(f"{where}: its two prompts are the same, so there is no gap between them.")
    with located(where):
        pair = _measured(answers, rivals, corrupted, metric)
    pair = replace(pair, metric=metric, values=item.values)
    if item.trial:
        return corruption.around_the_needle(pair, prompt.overlapping(*item.trial.spans))
    named = {name: _positions(prompt, name, given) for name, given in item.positions.items()}
    return replace(pair, named=named)


def _measured(
    answers: list[Prompt], rivals: list[Prompt], corrupted: list[int], metric: Metric | None
) -> Pair:
    """The pair, measured where the answers and the rivals part. The user's metric gets the
    prompt alone.
    """
    prompt = answers[0]
    other = next(iter(rivals), None)
    if len(answers) > 1 or len(rivals) > 1 or metric == "probability":
        step = 0
        if len(answers + rivals) > 1 and not callable(metric):
            step = len(commonprefix([x.forced[:-1] for x in answers + rivals]))
        sides = Sides(*(sorted({x.forced[step] for x in side}) for side in (answers, rivals)))
        if set(sides.answers) & set(sides.rivals):
            raise InputError(
                "an answer and a rival begin with the same token, and one token is measured. "
                "Leave one of them out."
            )
        return replace(paired(prompt, corrupted, [step], None, "given"), sides=sides)

    steps, rival = measured_at(prompt, other)
    if callable(metric):
        steps, rival = [0], other.forced[0] if other else None
    elif other and rival is None:
        raise InputError(
            f"the answer {prompt.answer.text!r} and its rival {other.answer.text!r} differ in no "
            "token that both have. Choose another rival, or add what follows the shorter one."
        )
    return paired(prompt, corrupted, steps, rival, "given")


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
