"""Which results of a computation there are already, and keeping each new one.

A result is saved under a digest of what it depends on, and not under its place or its name. So a
resumed run cannot take it for another, whatever has changed in between.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, NamedTuple

from locos_tl.io.files import digest
from locos_tl.model.text.prompt import Prompt
from locos_tl.model.view.model_view import ModelView
from locos_tl.runs import ranks
from locos_tl.runs.journal import Journal

Cell = tuple[int, str]  # a prompt's index, and a condition that it is run under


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
    saved = ranks.merged({own: x for own, x in journal.read(name).items() if own == key})
    if saved:
        return saved[key]
    result = compute()
    if ranks.rank() == 0:
        journal.append(name, {key: result})
    return result


def key_of(prompt: Prompt, inputs: Any) -> str:
    """What a result is saved under."""
    return f"{prompt.digest}/{digest(repr(inputs))}"


class Ledger:
    """Outside `resumable` it starts empty, and saves nothing."""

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
            self.results = ranks.merged(self.results)

    def _key(self, cell: Cell) -> str:
        key = key_of(self.work.prompts[cell[0]], self.work.inputs(cell))
        return f"{key}/float32" if self.work.view.is_widened else key

    def _all_missing(self) -> list[Cell]:
        return self.missing(range(len(self.work.prompts)))

    def missing(self, indices: Sequence[int]) -> list[Cell]:
        cells = ((index, condition) for index in indices for condition in self.work.conditions)
        return [cell for cell in cells if cell not in self.results]

    def my_share(self, indices: list[int]) -> list[int]:
        return ranks.my_share(indices) if self.shared else indices

    def add(self, results: dict[Cell, Any]) -> None:
        worth_saving = {cell: x for cell, x in results.items() if self._save(x)}
        if self._journal and worth_saving:
            by_key = {self._key(cell): x for cell, x in worth_saving.items()}
            self._journal.append(self.work.name, by_key)
        self.results.update(results)
        self._fresh.update(results)

    def complete(self) -> dict[int, dict[str, Any]]:
        """A prompt that lacks one condition leaves them all, which keeps them paired."""
        if self.shared:
            self.results.update(ranks.merged(self._fresh))
        conditions = self.work.conditions
        return {
            index: {condition: self.results[index, condition] for condition in conditions}
            for index in range(len(self.work.prompts))
            if not self.missing([index])
        }
