"""From what a file holds to trials: a sample of them, each in a haystack if it needs one."""

import random
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import chain, zip_longest
from pathlib import Path

from locos_tl.data import filler
from locos_tl.data.groups import halves, text_label
from locos_tl.data.haystack import Haystack, Needle, check_grid
from locos_tl.data.trial import Trial, context_text
from locos_tl.data.trials import MAX_TRIALS, Trials
from locos_tl.errors import InputError, warn, whole_number
from locos_tl.io.files import PathLike
from locos_tl.model.text.tokenizer import Tokenizer
from locos_tl.model.view.model_view import ModelView
from locos_tl.model.view.protocol import Model

RELATED = "related"  # as the haystack: the set's other passages
_LENGTHS = (512,)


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
        """Which of so many items to keep, in order."""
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
    """A trial's whole context takes the needle's place in the haystack."""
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
) -> Callable[[int], filler.Filler]:
    """From a needle's index to the text that goes around it."""
    if placement.haystack == RELATED:
        return lambda index: filler.Filler(_related_sentences(needles, index))
    texts: Sequence[PathLike | None] = [placement.haystack]
    if placement.haystack is None and source.needles:
        texts = source.books or texts
        if not source.books:
            warn(
                f"No haystack/rand_shuffle/*.txt lies beside {source.name}, so its needles go into "
                "prose of our own. Give haystack= (--haystack) for the data set's own texts."
            )
    fillers = [filler.Filler(filler.sentences(text, placement.seed)) for text in texts]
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
                yield from filler.split(passage)
