"""Getting through many trials: batches, a progress bar, resuming, ranks, running out of memory.

An experiment makes a `Runner` from its `batch_size`, `chunk_size` and `progress`, and maps a
function over its prompts. A command calls that same experiment inside `resumable`, and the work is
then also saved as it comes, and shared among the processes of a launcher.
"""

import gc
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, Protocol, TypedDict

import torch
from tqdm.auto import tqdm

from locos_tl.errors import ModelError, first_few, warn
from locos_tl.model.memory import out_of_memory
from locos_tl.model.network import Network
from locos_tl.model.prefill import sharing_order
from locos_tl.model.stream import Batching, Tokens
from locos_tl.runs import ranks
from locos_tl.runs.journal import Journal

Cell = tuple[int, str]  # a prompt's index, and a condition that it is run under
CellFunction = Callable[[list[Cell], Batching], Iterator[dict[Cell, Any]]]

_MAX_BATCH = 64
_RETRY_CHUNKS = (512, 32)


class Pace(TypedDict):
    """The options that every experiment takes."""

    batch_size: int | None
    chunk_size: int | None
    progress: bool


class Item(Protocol):
    """Anything with tokens, and a label for messages."""

    @property
    def label(self) -> str: ...
    @property
    def tokens(self) -> Tokens: ...
    @property
    def length(self) -> int:
        """Of the whole sequence that it stands for."""


class Text(NamedTuple):
    """The simplest `Item`."""

    label: str
    tokens: Tokens

    @property
    def length(self) -> int:
        return len(self.tokens)


class Done(NamedTuple):
    results: dict[int, Any]  # by index, in order, but for the prompts that memory could not hold
    notes: list[str]  # which name those


@dataclass
class _Resumable:
    journal: Journal
    file_for: Callable[[str, int], str]
    uses: Counter[str] = field(default_factory=Counter)


_resumable: ContextVar[_Resumable | None] = ContextVar("resumable", default=None)


@contextmanager
def resumable(
    journal: Journal, file_for: Callable[[str, int], str] = lambda name, use: name
) -> Iterator[None]:
    """Keep the work of this block in a journal, and share it among ranks.

    `file_for` gets a computation's name and how often the block has used that name before.
    """
    token = _resumable.set(_Resumable(journal, file_for))
    try:
        yield
    finally:
        _resumable.reset(token)


class Runner:
    """Results are JSON values or tensors. One that was saved comes back with lists for tensors."""

    def __init__(self, batch_size: int | None, chunk_size: int | None, progress: bool) -> None:
        self.batching = Batching(batch_size, chunk_size)
        self.progress = progress

    def map(
        self,
        name: str,
        net: Network,
        prompts: Sequence[Item],
        compute: Callable[[int, Batching], Any],
    ) -> Done:
        """`compute` gets one prompt's index, and returns its result."""

        def one_by_one(cells: list[Cell], batching: Batching) -> Iterator[dict[Cell, Any]]:
            for cell in cells:
                yield {cell: compute(cell[0], batching)}

        return _only_condition(self.map_cells(name, net, prompts, [""], one_by_one))

    def map_batches(
        self,
        name: str,
        net: Network,
        prompts: Sequence[Item],
        compute: Callable[[list[int], Batching], Iterator[tuple[int, Any]]],
        *,
        save: bool = True,
    ) -> Done:
        """`compute` gets a batch of indices, and yields each with its result."""

        def together(cells: list[Cell], batching: Batching) -> Iterator[dict[Cell, Any]]:
            for index, result in compute([index for index, _ in cells], batching):
                yield {(index, ""): result}

        return _only_condition(self.map_cells(name, net, prompts, [""], together, save=save))

    def map_cells(
        self,
        name: str,
        net: Network,
        prompts: Sequence[Item],
        conditions: Sequence[str],
        compute: CellFunction,
        *,
        save: bool = True,
    ) -> Done:
        """Every prompt under every condition: a prompt's result maps each condition to its own.

        `compute` gets a batch of cells, and yields results as it has them. Prompts come in sorted
        order, which puts shared prefixes side by side.
        """
        ledger = _Ledger(name, len(prompts), conditions, save)
        order = sharing_order([prompt.tokens for prompt in prompts])
        todo = ledger.my_share([index for index in order if ledger.missing([index])])
        done = len(ledger.results)
        total = done + len(ledger.missing(todo))
        hidden = not self.progress or (ledger.shared and ranks.rank() > 0)
        options = {"disable": True} if hidden else {}  # or else TQDM_DISABLE decides

        def attempt(indices: list[int], batching: Batching) -> bool:
            """False if memory ran out."""
            try:
                cells = ledger.missing(indices)
                with net.pinned(prompts[indices[0]].length):
                    for results in compute(cells, batching) if cells else ():
                        ledger.add(results)
                        bar.update(len(results))
                return True
            except (RuntimeError, MemoryError) as error:
                if not out_of_memory(error):
                    raise
            gc.collect()  # outside the handler, whose traceback holds the tensors
            torch.cuda.empty_cache()
            return False

        with tqdm(desc=ledger.name, total=total, initial=done, leave=False, **options) as bar:
            for batch in self._batches(net, prompts, todo):
                if attempt(batch, self.batching):
                    continue
                for index in batch:
                    for batching in self._ever_smaller():
                        if attempt([index], batching):
                            break
        results = ledger.complete()
        lost = [prompt.label for index, prompt in enumerate(prompts) if index not in results]
        return Done(results, _report_lost(lost, len(prompts)))

    def _ever_smaller(self) -> Iterator[Batching]:
        yield self.batching
        for size in _RETRY_CHUNKS:
            chunk_size = min(size, self.batching.chunk_size or size)
            last = size == _RETRY_CHUNKS[-1]
            yield replace(self.batching, chunk_size=chunk_size, share=False, last_resort=last)

    def _batches(
        self, net: Network, prompts: Sequence[Item], order: list[int]
    ) -> Iterator[list[int]]:
        """Runs of prompts of the batch size, or else as many as a KV cache budget holds."""
        batch: list[int] = []
        for index in order:
            longest = max(1, *(len(prompts[i].tokens) for i in [*batch, index]))
            size = self.batching.batch_size or min(_MAX_BATCH, net.cache_tokens // longest)
            pins = {net.pin_for(prompts[i].length) for i in [*batch[:1], index]}
            if batch and (len(batch) >= size or len(pins) > 1):
                yield batch
                batch = []
            batch.append(index)
        if batch:
            yield batch


class _Ledger:
    """Which cells of one computation have a result, from the journal or from this run."""

    def __init__(self, name: str, n_prompts: int, conditions: Sequence[str], save: bool) -> None:
        self.name = name
        self.results: dict[Cell, Any] = {}
        self._n_prompts = n_prompts
        self._conditions = conditions
        self._fresh: dict[Cell, Any] = {}
        self._journal = None
        context = _resumable.get()
        self.shared = context is not None
        if context and save:
            self.name = context.file_for(name, context.uses[name])
            context.uses[name] += 1
            self._journal = context.journal
            saved = context.journal.read(self.name)
            cells = self.missing(range(n_prompts))
            mine = {cell: saved[_key(cell)] for cell in cells if _key(cell) in saved}
            self.results = ranks.merged(mine)

    def missing(self, indices: Sequence[int]) -> list[Cell]:
        cells = ((index, condition) for index in indices for condition in self._conditions)
        return [cell for cell in cells if cell not in self.results]

    def my_share(self, indices: list[int]) -> list[int]:
        return ranks.my_share(indices) if self.shared else indices

    def add(self, results: dict[Cell, Any]) -> None:
        if self._journal:
            self._journal.append(self.name, {_key(cell): x for cell, x in results.items()})
        self.results.update(results)
        self._fresh.update(results)

    def complete(self) -> dict[int, dict[str, Any]]:
        """A prompt that lacks one condition leaves them all, which keeps them paired."""
        if self.shared:
            self.results.update(ranks.merged(self._fresh))
        return {
            index: {condition: self.results[index, condition] for condition in self._conditions}
            for index in range(self._n_prompts)
            if not self.missing([index])
        }


def _key(cell: Cell) -> str:
    return f"{cell[0]}/{cell[1]}"


def _only_condition(done: Done) -> Done:
    return Done({index: result[""] for index, result in done.results.items()}, done.notes)


def _report_lost(labels: Sequence[str], total: int) -> list[str]:
    if not labels:
        return []
    note = (
        f"Out of memory on {len(labels)} of {total} trials, even alone and in small chunks: "
        f"{first_few(labels)}. Shorten them, or use bfloat16 or a device_map."
    )
    if len(labels) == total:
        raise ModelError(note)
    note += " They are left out."
    warn(note)
    return [note]
