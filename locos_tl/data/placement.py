"""From a file's rows to trials: a sample of them, with each needle placed in a haystack."""

import random
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import chain, zip_longest
from pathlib import Path

from locos_tl.data.haystack import (
    Filler,
    Haystack,
    Needle,
    check_grid,
    filler_sentences,
    split_filler,
)
from locos_tl.data.own_format import NeedleChoice, id_of
from locos_tl.data.trial import Trial, TrialMeta, context_text
from locos_tl.data.trials import MAX_TRIALS, Trials, halves, text_label
from locos_tl.errors import InputError, warn, whole_number
from locos_tl.io.files import PathLike
from locos_tl.io.rows import Fields, as_text, as_texts, required, structured, text_of
from locos_tl.io.text import asking, assemble
from locos_tl.model import Model
from locos_tl.model.text.tokenizer import Tokenizer
from locos_tl.model.view.model_view import ModelView

_PLACEHOLDER = re.compile(r"\{(CHAR|\d+)\}")
_N_RIVALS = 3
_OTHER_FACTS = (  # that answer none of NoLiMa's questions
    "It turned out that {CHAR} keeps bees behind the house.",
    "A note said that {CHAR} had sold an old bicycle.",
    "For some years {CHAR} has been learning to mend clocks.",
)

RELATED = "related"  # as the haystack: the set's other passages
_LENGTHS = (512,)


def read_wu(fields: Fields, reading: NeedleChoice) -> Iterator[Needle]:
    yield Needle(
        text_of(fields, "needle"),
        (text_of(fields, "real_needle"),),
        after="\n\n" + asking(text_of(fields, "question")),
        id=id_of(fields),
        meta={"metric": "ROUGE-1 recall"},
    )


def read_nolima(fields: Fields, reading: NeedleChoice) -> Iterator[Needle]:
    entry = text_of(fields, "id")
    needle = text_of(fields, "needle")
    template = fields.get("task_template") or assemble("{haystack}", asking("{question}")).text
    if template.count("{haystack}") != 1 or "{question}" not in template:
        raise InputError("The task_template must hold {haystack} once, and {question}.")
    template = template.replace("{{", "{").replace("}}", "}")  # it is a Python format string
    before, after = template.split("{haystack}")
    if system := (fields.get("system_prompt") or "").strip():
        before = f"{system}\n\n{before}"
    distractors = structured(fields.get("distractors")) or {}
    # 0402 and 0402Inv state the same facts in two word orders.
    family = entry[:4] if entry[:4].isdigit() else entry.removesuffix("Inv")

    tests = {
        test_id: {str(i): as_text(x, "argument") for i, x in enumerate(test["input_args"], 1)}
        for test_id, test in structured(required(fields, "tests")).items()
    }
    for test_id, test in structured(fields["tests"]).items():
        values = dict(tests[test_id])
        rng = random.Random(f"{reading.seed} {entry} {test_id}")
        names = as_texts(fields["character_set"], "name") if fields.get("character_set") else []
        if names:
            drawn = rng.choice(names)
            values["CHAR"] = names[0] if reading.first_name else drawn
        text = _filled(needle, values, test_id)
        rivals: tuple[str, ...] = ()
        if "{CHAR}" in needle:
            answers = [values["CHAR"]]
            others = [name for name in dict.fromkeys(names) if name != values["CHAR"]]
            rivals = _rivals(needle, tests, test_id, rng.sample(others, len(others)))
        else:
            answers = as_texts(required(test, "gold_answers"), "answer")
        for kind, form in structured(required(fields, "questions")).items():
            question = _filled(form, values, test_id)
            meta: TrialMeta = {
                "question_type": kind,
                "groups": [f"nolima {family} {test_id}"],
                "pool": f"nolima {family}",
            }
            distractor = distractors.get(kind)
            yield Needle(
                text,
                tuple(answers),
                before=before.replace("{question}", question),
                after=after.replace("{question}", question),
                distractors=(_filled(distractor, values, test_id),) if distractor else (),
                rivals=rivals,
                id=f"{entry}-{test_id}-{kind}",
                meta=meta,
            )


def _rivals(
    needle: str, tests: Mapping[str, Mapping[str, str]], test_id: str, names: list[str]
) -> tuple[str, ...]:
    """Needles about other people: as far as possible the same one, from tests that have no argument
    in common with ours, and so cannot answer its questions."""
    own = tests[test_id]
    nameless = {"CHAR": "{CHAR}"}
    unrelated = [x for x in tests.values() if set(own.values()).isdisjoint(x.values())]
    texts = dict.fromkeys(_filled(needle, {**x, **nameless}, test_id) for x in unrelated)
    texts.pop(_filled(needle, {**own, **nameless}, test_id), None)
    chosen = [*texts, *_OTHER_FACTS][:_N_RIVALS]
    return tuple(text.replace("{CHAR}", name) for text, name in zip(chosen, names, strict=False))


def _filled(text: str, values: Mapping[str, str], test_id: str) -> str:
    if unknown := set(_PLACEHOLDER.findall(text)) - set(values):
        raise InputError(
            f"Test {test_id} has no value for {{{min(unknown)}}}: add it to input_args or "
            "character_set."
        )
    return _PLACEHOLDER.sub(lambda match: values[match[1]], text)


@dataclass(frozen=True)
class Source:
    """What a file holds: whole trials, or needles."""

    name: str
    whole: list[Trial]
    needles: list[Needle]
    books: list[Path]  # haystacks that come with the needles
    remarks: list[str]


@dataclass(frozen=True)
class Placement:
    """Which trials to make of a source."""

    haystack: PathLike | None = None
    lengths: Sequence[int] | None = None
    depths: Sequence[float] | None = None
    n: int | None = None
    seed: int = 0
    stratified: bool = False  # sample each needle at each depth about equally often

    def sample(self, count: int) -> Sequence[int]:
        """The indices of the items to keep, in order."""
        if self.n is None or whole_number("n", self.n, 1) >= count:
            return range(count)
        return sorted(random.Random(self.seed).sample(range(count), self.n))


def needs_placing(source: Source, placement: Placement) -> bool:
    """Whether the trials go into haystacks. Refuses options that the source has no use for."""
    if source.needles:
        if placement.haystack == RELATED:
            raise InputError(
                f"{source.name} holds no passages for a related haystack: give a text."
            )
        return True
    options = ("lengths", "haystack", "depths")
    given = [name for name in options if getattr(placement, name) is not None]
    if not given:
        return False
    for index, trial in enumerate(source.whole):
        if trial.context_span is None:
            raise InputError(
                f"{source.name}: trial {trial.id or index} is a whole prompt with no context "
                f"marked, so it has no use for {given[0]}: drop that, or add a context field."
            )
    if placement.lengths is None:
        raise InputError(f"{given[0]} goes with lengths: say how many tokens a prompt should have.")
    return True


def trials_from(source: Source, model: Model | None, placement: Placement) -> Trials:
    if not needs_placing(source, placement):
        return Trials(source.whole[index] for index in placement.sample(len(source.whole)))
    if model is None and placement.lengths is not None:
        raise InputError("Lengths count a model's tokens: give model= too.")
    tokenizer = None if model is None else Tokenizer(ModelView(model))
    lengths, depths = check_grid(placement.lengths, placement.depths, _LENGTHS)
    needles = source.needles or [as_needle(trial) for trial in source.whole]
    if placement.haystack == RELATED:
        needles = _in_two_pools(needles, source.whole)
    if not _is_in_its_own_books(source, placement):  # or else the answer is the prompt's only name
        needles = [replace(x, distractors=x.distractors + x.rivals) for x in needles]
    filler_for = _fillers(source, needles, placement)
    haystack = Haystack(tokenizer, lengths)
    trials = []
    for index, length, depth in _cells(len(needles), lengths, depths, placement):
        rng = random.Random(f"{placement.seed} {index} {depth}")
        trial = haystack.place(needles[index], filler_for(index), length, depth, rng)
        trials.append(replace(trial, id=f"{needles[index].id or index}-{length}-{depth:g}"))
    haystack.warn_if_short()
    return Trials(trials)


def _is_in_its_own_books(source: Source, placement: Placement) -> bool:
    if placement.haystack is None:
        return bool(source.books)
    return any(
        part.startswith(("rand_shuffle", "rand_book"))
        for part in Path(placement.haystack).parts[-2:]
    )


def _cells(
    n_needles: int, lengths: list[int], depths: list[float], placement: Placement
) -> Iterator[tuple[int, int, float]]:
    """A needle's index, a length and a depth for each trial of the sample."""
    count = n_needles * len(lengths) * len(depths)
    wanted = count if placement.n is None else min(count, whole_number("n", placement.n, 1))
    if wanted > MAX_TRIALS:
        raise InputError(f"That makes {wanted:,} trials; the limit is {MAX_TRIALS:,}. Lower n.")
    if placement.stratified:
        chosen = _stratified(n_needles, len(lengths), len(depths), placement.seed)[:wanted]
    else:
        chosen = list(placement.sample(count))
    for cell in sorted(chosen):
        needle_and_length, depth = divmod(cell, len(depths))
        needle, length = divmod(needle_and_length, len(lengths))
        yield needle, lengths[length], depths[depth]


def _stratified(n_needles: int, n_lengths: int, n_depths: int, seed: int) -> list[int]:
    """Every cell, in rounds that each take every needle at every depth, at a random length."""
    rng = random.Random(seed)
    strata = []
    for needle in range(n_needles):
        for depth in range(n_depths):
            lengths = rng.sample(range(n_lengths), n_lengths)
            strata.append([(needle * n_lengths + x) * n_depths + depth for x in lengths])
    rng.shuffle(strata)
    return list(chain.from_iterable(zip(*strata, strict=True)))


def as_needle(trial: Trial) -> Needle:
    """A trial as a needle: its whole context goes into the haystack."""
    assert trial.context_span is not None
    start, end = trial.context_span
    return Needle(
        trial.prompt[start:end],
        trial.answers,
        before=trial.prompt[:start],
        after=trial.prompt[end:],
        id=trial.id,
        meta={"passage": text_label(context_text(trial)), **trial.meta},
        marks=trial.spans,
    )


def _in_two_pools(needles: list[Needle], trials: list[Trial]) -> list[Needle]:
    """A passage is filler only within its own pool, so that the two pools can be split apart."""
    second = set(halves(trials)[1])
    return [
        replace(needle, meta={**needle.meta, "pool": f"related {int(index in second)}"})
        for index, needle in enumerate(needles)
    ]


def _fillers(
    source: Source, needles: list[Needle], placement: Placement
) -> Callable[[int], Filler]:
    """The filler for each needle, by the needle's index."""
    if placement.haystack == RELATED:
        return lambda index: Filler(_related_sentences(needles, index))
    texts: Sequence[PathLike | None] = [placement.haystack]
    if placement.haystack is None and source.needles:
        texts = source.books or texts
        if not source.books:
            warn(
                f"No haystack/rand_shuffle/*.txt lies beside {source.name}, so its needles go into "
                "prose of our own. Give haystack= (--haystack) for the data set's own texts."
            )
    fillers = [Filler(filler_sentences(text, placement.seed)) for text in texts]
    return lambda index: fillers[index % len(fillers)]


def _related_sentences(needles: list[Needle], index: int) -> Iterator[str]:
    """The other passages of a needle's pool, the nearest in the file first: in most data sets
    those are on the same subject."""
    own = needles[index]
    seen = set(own.text.split("\n\n"))
    nearest_first = zip_longest(needles[index + 1 :], reversed(needles[:index]))
    for other in chain.from_iterable(nearest_first):
        if other is None or other.meta["pool"] != own.meta["pool"]:
            continue
        for passage in other.text.split("\n\n"):
            if passage not in seen:
                seen.add(passage)
                yield from split_filler(passage)
