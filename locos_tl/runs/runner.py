"""Getting through many trials: batches, a progress bar, resuming, ranks, running out of memory.

An experiment makes a `Runner` from its `batch_size`, `chunk_size` and `progress`, and maps a
function over its prompts. A command calls that same experiment inside `resumable`, and the work is
then also saved as it comes, and shared among the processes of a launcher.
"""

import gc
from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext
from dataclasses import replace
from typing import Any, NamedTuple, TypedDict

import torch
from tqdm.auto import tqdm

from locos_tl.errors import ModelError, first_few, warn
from locos_tl.model.running.cached_batch import Batching
from locos_tl.model.running.prefill import sharing_order
from locos_tl.model.text.prompt import Prompt
from locos_tl.model.view.memory import out_of_memory
from locos_tl.model.view.model_view import ModelView
from locos_tl.runs import ranks
from locos_tl.runs.ledger import Cell, Ledger, Work

CellFunction = Callable[[list[Cell], Batching], Iterator[dict[Cell, Any]]]

_MAX_BATCH = 64
_RETRY_CHUNKS = (512, 32)


class BatchOptions(TypedDict):
    """The options that every experiment takes."""

    batch_size: int | None
    chunk_size: int | None
    progress: bool


class Done(NamedTuple):
    results: dict[int, Any]  # by index, in order, but for the prompts that memory could not hold
    notes: list[str]  # which name those


class Runner:
    """Results are JSON values or tensors. One that was saved comes back with lists for tensors."""

    def __init__(
        self,
        batch_size: int | None,
        chunk_size: int | None,
        progress: bool,
        in_float32: bool = False,
    ) -> None:
        self.batching = Batching(batch_size, chunk_size)
        self.in_float32 = in_float32
        self.progress = progress

    def map(
        self,
        name: str,
        view: ModelView,
        prompts: Sequence[Prompt],
        compute: Callable[[int, Batching], Any],
        *,
        inputs: Callable[[int], Any] = lambda index: None,
    ) -> Done:
        """`compute` gets one prompt's index, and returns its result."""

        def one_by_one(cells: list[Cell], batching: Batching) -> Iterator[dict[Cell, Any]]:
            for cell in cells:
                yield {cell: compute(cell[0], batching)}

        return _only_condition(
            self.map_cells(
                name, view, prompts, [""], one_by_one, inputs=lambda cell: inputs(cell[0])
            )
        )

    def map_batches(
        self,
        name: str,
        view: ModelView,
        prompts: Sequence[Prompt],
        compute: Callable[[list[int], Batching], Iterator[tuple[int, Any]]],
        *,
        inputs: Any = None,
        save: Callable[[Any], bool] = lambda result: True,
    ) -> Done:
        """`compute` gets a batch of indices, and yields each with its result."""

        def together(cells: list[Cell], batching: Batching) -> Iterator[dict[Cell, Any]]:
            for index, result in compute([index for index, _ in cells], batching):
                yield {(index, ""): result}

        return _only_condition(
            self.map_cells(
                name, view, prompts, [""], together, inputs=lambda cell: inputs, save=save
            )
        )

    def map_cells(
        self,
        name: str,
        view: ModelView,
        prompts: Sequence[Prompt],
        conditions: Sequence[str],
        compute: CellFunction,
        *,
        inputs: Callable[[Cell], Any],
        save: Callable[[Any], bool] = lambda result: True,
    ) -> Done:
        """Every prompt under every condition: a prompt's result maps each condition to its own.

        `compute` gets a batch of cells, and yields results as it has them. Prompts come in sorted
        order, which puts shared prefixes side by side.

        A result is saved under its prompt and its `inputs`, which must hold all else that it
        depends on, such as the heads that were ablated. One that `save` declines is computed again
        when the run is resumed.
        """
        with view.in_float32() if self.in_float32 else nullcontext():
            return self._run(name, view, prompts, conditions, compute, inputs=inputs, save=save)

    def _run(
        self,
        name: str,
        view: ModelView,
        prompts: Sequence[Prompt],
        conditions: Sequence[str],
        compute: CellFunction,
        *,
        inputs: Callable[[Cell], Any],
        save: Callable[[Any], bool],
    ) -> Done:

        def compute_now(cell: Cell) -> Any:
            with view.pinned(prompts[cell[0]].length):
                found = list(compute([cell], self.batching.suited_to(view)))
            return next(results[cell] for results in found if cell in results)

        ledger = Ledger(Work(name, view, prompts, conditions, inputs, compute_now), save)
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
                with view.pinned(prompts[indices[0]].length):
                    for results in compute(cells, batching.suited_to(view)) if cells else ():
                        ledger.add(results)
                        bar.update(len(results))
                return True
            except (RuntimeError, MemoryError) as error:
                if not out_of_memory(error):
                    raise
            gc.collect()  # outside the handler, whose traceback holds the tensors
            torch.cuda.empty_cache()
            return False

        with tqdm(desc=name, total=total, initial=done, leave=False, **options) as bar:
            for batch in self._batches(view, prompts, todo):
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
        self, view: ModelView, prompts: Sequence[Prompt], order: list[int]
    ) -> Iterator[list[int]]:
        """Runs of prompts of the batch size, or else as many as a KV cache budget holds."""
        batch: list[int] = []
        for index in order:
            longest = max(1, *(len(prompts[i].tokens) for i in [*batch, index]))
            size = self.batching.suited_to(view).batch_size
            size = size or min(_MAX_BATCH, view.cache_tokens // longest)
            pins = {view.pin_for(prompts[i].length) for i in [*batch[:1], index]}
            if batch and (len(batch) >= size or len(pins) > 1):
                yield batch
                batch = []
            batch.append(index)
        if batch:
            yield batch


def _only_condition(done: Done) -> Done:
    return Done({index: result[""] for index, result in done.results.items()}, done.notes)


def _report_lost(labels: Sequence[str], total: int) -> list[str]:
    if not labels:
        return []
    note = (
        f"Out of memory on {len(labels)} of {total} trials, even alone and in small chunks: "
        f"{first_few(labels)}. Shorten them, or use bfloat16 or more GPUs."
    )
    if len(labels) == total:
        raise ModelError(note)
    note += " They are left out."
    warn(note)
    return [note]
