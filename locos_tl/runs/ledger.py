"""Saved results: a journal on disk, the ledger of what is done, and the processes that share it.

A result is saved under a digest of what it depends on, and not under its place or its name. So a
resumed run cannot take it for another, whatever has changed in between.
"""

import json
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from datetime import timedelta
from functools import cache
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import torch

from locos_tl.errors import InputError
from locos_tl.io.files import digest, writing_to
from locos_tl.model.text.prompt import Prompt
from locos_tl.model.view.model_view import ModelView

Cell = tuple[int, str]  # a prompt's index, and a condition that it is run under


class Journal:
    """JSON lines of `[key, result]`, in one file for each computation and process."""

    def __init__(self, folder: Path, rank: int, suffix: str = ".jsonl") -> None:
        self.folder = folder
        self.rank = rank
        self.suffix = suffix

    def read(self, name: str) -> dict[str, Any]:
        """The results that any process has saved, by key."""
        paths = sorted(self.folder.glob(f"{name}.*{self.suffix}"))
        return {key: result for path in paths for key, result in entries(path)}

    def append(self, name: str, results: dict[str, Any]) -> None:
        lines = [json.dumps(pair, default=lambda x: x.tolist()) + "\n" for pair in results.items()]
        path = self.folder / f"{name}.{self.rank}{self.suffix}"
        with writing_to(path):
            self.folder.mkdir(parents=True, exist_ok=True)
            with path.open("a+b") as file:
                _drop_unfinished_line(file)
                file.write("".join(lines).encode())
                file.flush()
                os.fsync(file.fileno())


def entries(path: Path) -> Iterator[tuple[str, Any]]:
    """The keys and results in a journal's file, but for a last line that a kill cut short."""
    for number, line in enumerate(path.read_bytes().split(b"\n")[:-1], 1):
        try:
            key, result = json.loads(line)
        except (ValueError, TypeError):
            raise InputError(
                f"{path}, line {number} is damaged: delete that line to compute it again."
            ) from None
        yield key, result


def _drop_unfinished_line(file: BinaryIO) -> None:
    if file.tell() == 0:
        return
    file.seek(-1, os.SEEK_END)
    if file.read(1) != b"\n":
        file.seek(0)
        file.truncate(file.read().rfind(b"\n") + 1)


@cache
def ranks() -> Any:
    """Accelerate's view of this process under a launcher, or None."""
    if int(os.environ.get("WORLD_SIZE", "1")) < 2:
        return None
    from accelerate import PartialState

    told_to = os.environ.get("ACCELERATE_USE_CPU", "").lower() == "true"
    # Ranks meet once a stage, and one of them can be hours ahead.
    return PartialState(cpu=told_to or not torch.cuda.is_available(), timeout=timedelta(days=2))


def rank() -> int:
    """This process's index under a launcher, or else 0."""
    return ranks().process_index if ranks() else 0


def my_share(items: list[int]) -> list[int]:
    if not ranks():
        return items
    with ranks().split_between_processes(items) as share:
        return share if rank() < len(items) else []


def merged_over_ranks(mine: dict[Any, Any]) -> dict[Any, Any]:
    """The entries of all processes together, which each of them gets."""
    if not ranks():
        return mine
    from accelerate.utils import gather_object

    return dict(gather_object(list(mine.items())))


class Work(NamedTuple):
    """One computation: every prompt under every condition."""

    name: str
    view: ModelView
    prompts: Sequence[Prompt]
    conditions: Sequence[str]
    inputs: Callable[[Cell], Any]  # all but the prompt that a cell's result depends on
    compute: Callable[[Cell], Any]


Inherit = Callable[[Work, list[Cell]], dict[Cell, Any]]  # results from a folder's earlier release
_resumable: ContextVar[tuple[Journal, Inherit | None] | None] = ContextVar(
    "resumable", default=None
)


@contextmanager
def resumable(journal: Journal, inherit: Inherit | None = None) -> Iterator[None]:
    """Keep the work of this block in a journal, and share it among ranks."""
    token = _resumable.set((journal, inherit))
    try:
        yield
    finally:
        _resumable.reset(token)


def remembered(name: str, inputs: Any, compute: Callable[[], Any]) -> Any:
    """One result of all ranks together. If it was saved, it comes back with lists for tensors."""
    journal, _ = _resumable.get() or (None, None)
    if journal is None:
        return compute()
    key = digest(repr(inputs))
    saved = merged_over_ranks({own: x for own, x in journal.read(name).items() if own == key})
    if saved:
        return saved[key]
    result = compute()
    if rank() == 0:
        journal.append(name, {key: result})
    return result


def key_of(prompt: Prompt, inputs: Any) -> str:
    """The key that a result is saved under."""
    return f"{prompt.digest}/{digest(repr(inputs))}"


class Ledger:
    """The results of one computation so far. Outside `resumable` it saves nothing."""

    def __init__(self, work: Work, save: Callable[[Any], bool]) -> None:
        self.results: dict[Cell, Any] = {}
        self.work = work
        self._save = save
        self._fresh: dict[Cell, Any] = {}
        journal, inherit = _resumable.get() or (None, None)
        self._journal: Journal | None = journal
        self.shared = self._journal is not None
        if self._journal:
            saved = self._journal.read(work.name)
            keys = {cell: self._key(cell) for cell in self._all_missing()}
            self.results = {cell: saved[key] for cell, key in keys.items() if key in saved}
            if inherit:
                self.results |= inherit(work, self._all_missing())
            self.results = merged_over_ranks(self.results)

    def _key(self, cell: Cell) -> str:
        key = key_of(self.work.prompts[cell[0]], self.work.inputs(cell))
        if hooks := self.work.view.hook_key:
            key += f"/{digest(repr(hooks))}"
        return f"{key}/float32" if self.work.view.is_widened else key

    def _all_missing(self) -> list[Cell]:
        return self.missing(range(len(self.work.prompts)))

    def missing(self, indices: Sequence[int]) -> list[Cell]:
        cells = ((index, condition) for index in indices for condition in self.work.conditions)
        return [cell for cell in cells if cell not in self.results]

    def my_share(self, indices: list[int]) -> list[int]:
        return my_share(indices) if self.shared else indices

    def add(self, results: dict[Cell, Any]) -> None:
        worth_saving = {cell: x for cell, x in results.items() if self._save(x)}
        if self._journal and worth_saving:
            by_key = {self._key(cell): x for cell, x in worth_saving.items()}
            self._journal.append(self.work.name, by_key)
        self.results.update(results)
        self._fresh.update(results)

    def complete(self) -> dict[int, dict[str, Any]]:
        """The results of the prompts that have every condition, which keeps conditions paired."""
        if self.shared:
            self.results.update(merged_over_ranks(self._fresh))
        conditions = self.work.conditions
        return {
            index: {condition: self.results[index, condition] for condition in conditions}
            for index in range(len(self.work.prompts))
            if not self.missing([index])
        }
