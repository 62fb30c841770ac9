"""Getting through many trials: batches, a progress bar, resuming, ranks, running out of memory."""

import gc
import os
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from datetime import timedelta
from functools import cache
from typing import Any

import torch
from tqdm.auto import tqdm

from locos_tl.errors import ModelError, first_few, warn
from locos_tl.model.network import Network
from locos_tl.model.prefill import sharing_order
from locos_tl.model.stream import Plan, Tokens
from locos_tl.runs.journal import Journal

Cell = tuple[int, str]  # a trial's index, and which of its results
Compute = Callable[[list[Cell], Plan], Iterator[dict[Cell, Any]]]

_MAX_BATCH = 64
_RETRY_CHUNKS = (512, 32)


@cache
def ranks() -> Any:
    """Accelerate's view of this process under `accelerate launch` or `torchrun`, or None."""
    if int(os.environ.get("WORLD_SIZE", "1")) < 2:
        return None
    from accelerate import PartialState

    cpu = (
        not torch.cuda.is_available() or os.environ.get("ACCELERATE_USE_CPU", "").lower() == "true"
    )
    # Ranks meet once a stage, and one of them can be hours ahead.
    return PartialState(cpu=cpu, timeout=timedelta(days=2))


def rank() -> int:
    """This process's index under a launcher, or else 0."""
    return ranks().process_index if ranks() else 0


@dataclass(frozen=True)
class Work:
    """Runs a computation over trials. With a journal it resumes; with a group it is shared out."""

    plan: Plan = field(default_factory=Plan)
    progress: bool = True
    journal: Journal | None = None
    group: Any = None

    def run(
        self,
        stage: str,
        net: Network,
        prompts: Sequence[Tokens],
        compute: Compute,
        parts: Sequence[str] = ("",),
    ) -> dict[Cell, Any]:
        """Every part of every prompt, less the cells that memory could not hold.

        `compute` gets a batch of cells and yields results as it has them, as JSON values or
        tensors. Prompts come in sorted order, which puts shared prefixes side by side.
        """
        order = sharing_order(prompts)
        cells = {f"{i}/{part}": (i, part) for i in order for part in parts}
        saved = self.journal.read(stage) if self.journal else {}
        results = self._merged({cells[key]: x for key, x in saved.items() if key in cells})
        todo = [i for i in order if any((i, part) not in results for part in parts)]
        if self.group:
            with self.group.split_between_processes(todo) as share:
                todo = share if self.group.process_index < len(todo) else []
        fresh: dict[Cell, Any] = {}

        def missing(trials: list[int]) -> list[Cell]:
            wanted = ((i, part) for i in trials for part in parts)
            return [cell for cell in wanted if cell not in results and cell not in fresh]

        def attempt(trials: list[int], plan: Plan) -> bool:
            try:
                for some in compute(batch, plan) if (batch := missing(trials)) else ():
                    if self.journal:
                        self.journal.append(stage, {f"{i}/{p}": x for (i, p), x in some.items()})
                    fresh.update(some)
                    bar.update(len(some))
                return True
            except (RuntimeError, MemoryError) as error:
                if not out_of_memory(error):
                    raise
            gc.collect()  # outside the handler, whose traceback holds the tensors
            torch.cuda.empty_cache()
            return False

        total, done = len(missing(todo)), len(results)
        hidden = not self.progress or bool(self.group and self.group.process_index)
        options = {"disable": True} if hidden else {}  # or else TQDM_DISABLE decides
        with tqdm(desc=stage, total=done + total, initial=done, leave=False, **options) as bar:
            for trials in self._batches(net, prompts, todo):
                if attempt(trials, self.plan):
                    continue
                for i in trials:
                    any(attempt([i], plan) for plan in self._smaller_plans())
        return results | self._merged(fresh)

    def _smaller_plans(self) -> Iterator[Plan]:
        yield self.plan
        for chunk in _RETRY_CHUNKS:
            yield replace(
                self.plan, chunk_size=min(chunk, self.plan.chunk_size or chunk), share=False
            )

    def _merged(self, mine: dict[Cell, Any]) -> dict[Cell, Any]:
        if not self.group:
            return mine
        from accelerate.utils import gather_object

        return dict(gather_object(list(mine.items())))

    def _batches(
        self, net: Network, prompts: Sequence[Tokens], order: list[int]
    ) -> Iterator[list[int]]:
        """Runs of prompts of the plan's size, or else as many as a KV cache budget holds."""
        batch: list[int] = []
        for i in order:
            longest = max(len(prompts[j]) for j in [*batch, i])
            size = self.plan.batch_size or min(_MAX_BATCH, net.cache_tokens // max(longest, 1))
            if batch and len(batch) >= size:
                yield batch
                batch = []
            batch.append(i)
        if batch:
            yield batch


def report_out_of_memory(labels: Sequence[str], total: int) -> list[str]:
    """Warn of the trials that were given up, and return the warning as notes for the result."""
    if not labels:
        return []
    note = (
        f"Out of memory on {len(labels)} of {total} trials, even alone and in small chunks: "
        f"{first_few(labels)}. Shorten them, or use bfloat16 or a device_map."
    )
    if len(labels) == total:
        raise ModelError(note)
    warn(f"{note} They are left out.")
    return [f"{note} They are left out."]


def out_of_memory(error: BaseException) -> bool:
    """CUDA has a class for it; the CPU and MPS have only words."""
    words = ("out of memory", "can't allocate memory", "not enough memory")
    kinds = (MemoryError, torch.OutOfMemoryError)
    return isinstance(error, kinds) or any(word in str(error) for word in words)
