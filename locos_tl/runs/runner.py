"""`Runner`: the setting of one call, and the way through its many trials.

An experiment makes a `Runner` of its arguments, and maps a function over its prompts. The runner
makes batches, shows progress, and tries again in smaller pieces if memory runs out. A command calls
that same experiment inside `resumable`. The work is then also saved as it comes, and shared among
the processes of a launcher.
"""

import gc
from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext
from dataclasses import replace
from functools import cached_property
from typing import Any

import torch
from tqdm import tqdm

from locos_tl.data.task import Task
from locos_tl.data.trial import meta_of
from locos_tl.data.trials import Trials, data_name
from locos_tl.defaults import library_versions
from locos_tl.errors import ModelError, checked_seed, first_few, warn
from locos_tl.model import Model
from locos_tl.model.checking.self_check import checked_view
from locos_tl.model.running.batch import Batching
from locos_tl.model.running.decode import sharing_order
from locos_tl.model.text.prompt import Prompt
from locos_tl.model.text.tokenizer import Tokenizer
from locos_tl.model.view.devices import out_of_memory
from locos_tl.model.view.identity import describe
from locos_tl.runs.ledger import Cell, Ledger, Work, rank

CellFunction = Callable[[list[Cell], Batching], Iterator[dict[Cell, Any]]]
_MAX_BATCH = 64
_RETRY_CHUNKS = (512, 32)


class Runner:
    """A checked model with its tokenizer, a seed, and how the work is cut up.

    Attributes:
        in_float32: Compute in float32 whatever the weights are stored in, as small effects need.
        notes: What the result must say of itself, such as which trials memory could not hold.
    """

    def __init__(
        self,
        model: Model,
        seed: int = 0,
        batch_size: int | None = None,
        chunk_size: int | None = None,
        progress: bool = True,
        *,
        in_float32: bool = False,
    ) -> None:
        self.batching = Batching(batch_size, chunk_size)
        self.seed = checked_seed(seed)
        self.view = checked_view(model)
        self.progress = progress
        self.in_float32 = in_float32
        self.notes: list[str] = []

    @cached_property
    def tokenizer(self) -> Tokenizer:
        return Tokenizer(self.view)

    def meta(self, data: Trials | Task) -> dict[str, Any]:
        """What a result records of the model, the data and this call."""
        meta: dict[str, Any] = {**describe(self.view)}
        notes = self.notes
        if isinstance(data, Task):
            meta["data"] = data.data_name
            notes = notes + data.notes
        else:
            templates = {str(meta_of(trial).get("template", "plain")) for trial in data}
            meta |= {"data": data_name(data), "template": ", ".join(sorted(templates))}
        meta |= {"seed": self.seed, "versions": library_versions()}
        return meta | {"notes": list(dict.fromkeys(notes))}

    def map(
        self,
        name: str,
        prompts: Sequence[Prompt],
        compute: Callable[[int, Batching], Any],
        inputs: Callable[[int], Any],
        **options: Any,
    ) -> dict[int, Any]:
        """Run every prompt once. `compute` gets one prompt's index."""

        def one_by_one(indices: list[int], batching: Batching) -> Iterator[tuple[int, Any]]:
            return ((index, compute(index, batching)) for index in indices)

        return self.map_batches(name, prompts, one_by_one, inputs, **options)

    def map_batches(
        self,
        name: str,
        prompts: Sequence[Prompt],
        compute: Callable[[list[int], Batching], Iterator[tuple[int, Any]]],
        inputs: Callable[[int], Any],
        **options: Any,
    ) -> dict[int, Any]:
        """Run every prompt once, in batches. `compute` yields each index with its result."""

        def together(cells: list[Cell], batching: Batching) -> Iterator[dict[Cell, Any]]:
            for index, result in compute([index for index, _ in cells], batching):
                yield {(index, ""): result}

        done = self.map_cells(name, prompts, [""], together, lambda x: inputs(x[0]), **options)
        return {index: by_condition[""] for index, by_condition in done.items()}

    def map_cells(
        self,
        name: str,
        prompts: Sequence[Prompt],
        conditions: Sequence[str],
        compute: CellFunction,
        inputs: Callable[[Cell], Any],
        *,
        save: Callable[[Any], bool] = lambda result: True,
        needs_all: bool = False,
    ) -> dict[int, dict[str, Any]]:
        """Run every prompt under every condition. Gives the results by index and condition.

        A result is JSON values or tensors. One that was saved comes back with lists for tensors.

        Args:
            compute: Gets a batch of cells, and yields results as it has them. Prompts come in
                sorted order, which puts shared prefixes side by side.
            inputs: All that a cell's result depends on, beside its prompt and `name`, such as the
                heads that were ablated. The result is saved under those.
            save: Whether to save a result. One that is not is computed again on resuming.
            needs_all: Refuse to go on without a prompt that memory cannot hold. Otherwise that
                prompt is left out, with a note.
        """
        view = self.view

        def compute_now(cell: Cell) -> Any:
            with view.pinned(prompts[cell[0]].length):
                found = list(compute([cell], self.batching.suited_to(view)))
            return next(results[cell] for results in found if cell in results)

        with view.in_float32() if self.in_float32 else nullcontext():
            ledger = Ledger(Work(name, view, prompts, conditions, inputs, compute_now), save)
            self._fill(ledger, compute)
        results = ledger.complete()
        if lost := [prompt.label for index, prompt in enumerate(prompts) if index not in results]:
            note = (
                f"Out of memory on {len(lost)} of {len(prompts)} trials, even alone and in small "
                f"chunks: {first_few(lost)}. Shorten them, or use bfloat16 or more GPUs."
            )
            if needs_all or not results:
                raise ModelError(note)
            self.notes.append(f"{note} They are left out.")
            warn(self.notes[-1])
        return results

    def _fill(self, ledger: Ledger, compute: CellFunction) -> None:
        """Compute what the ledger lacks: in batches, or else one by one in ever smaller chunks."""
        prompts = ledger.work.prompts
        order = sharing_order([prompt.tokens for prompt in prompts])
        todo = ledger.my_share([index for index in order if ledger.missing([index])])
        done = len(ledger.results)
        total = done + len(ledger.missing(todo))
        hidden = not self.progress or (ledger.shared and rank() > 0)
        options = {"disable": True} if hidden else {}  # or else TQDM_DISABLE decides

        def attempt(indices: list[int], batching: Batching) -> bool:
            """False if memory ran out."""
            try:
                if cells := ledger.missing(indices):
                    with self.view.pinned(prompts[indices[0]].length):
                        for results in compute(cells, batching.suited_to(self.view)):
                            ledger.add(results)
                            bar.update(len(results))
                return True
            except (RuntimeError, MemoryError) as error:
                if not out_of_memory(error):
                    raise
            gc.collect()  # outside the handler, whose traceback holds the tensors
            torch.cuda.empty_cache()
            return False

        # A bar of text: a widget's would leave an error in a saved notebook.
        with tqdm(desc=ledger.work.name, total=total, initial=done, leave=False, **options) as bar:
            for batch in self._batches(prompts, todo):
                if attempt(batch, self.batching):
                    continue
                for index in batch:
                    for batching in self._ever_smaller():
                        if attempt([index], batching):
                            break

    def _ever_smaller(self) -> Iterator[Batching]:
        yield self.batching
        for size in _RETRY_CHUNKS:
            chunk_size = min(size, self.batching.chunk_size or size)
            last = size == _RETRY_CHUNKS[-1]
            yield replace(self.batching, chunk_size=chunk_size, share=False, last_resort=last)

    def _batches(self, prompts: Sequence[Prompt], order: list[int]) -> Iterator[list[int]]:
        """Runs of prompts of the batch size, or else as many as a KV cache budget holds."""
        view = self.view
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
