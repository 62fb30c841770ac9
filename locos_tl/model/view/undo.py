"""We borrow the user's model: one call at a time, and it goes back as it came.

Each change is noted *before* it is made. So if Ctrl-C cuts a clean-up short, the call that is
ending still knows what is left to undo.
"""

import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import wraps
from typing import Any, TypeVar, cast
from weakref import WeakKeyDictionary

import torch

Function = TypeVar("Function", bound=Callable[..., Any])


class _Undo:
    """Runs its action to the end once. The action must be safe to start again."""

    def __init__(self, action: Callable[[], Any]) -> None:
        self._action: Callable[[], Any] | None = action

    def __call__(self) -> None:
        if self._action is not None:
            self._action()
        self._action = None


class _ThisThread(threading.local):
    def __init__(self) -> None:
        self.pending: dict[_Undo, None] = {}  # in the order of the changes


_thread = _ThisThread()
_locks: WeakKeyDictionary[torch.nn.Module, threading.RLock] = WeakKeyDictionary()


@contextmanager
def undone(action: Callable[[], Any]) -> Iterator[None]:
    """Make a change inside this block, and `action` takes it back at the end."""
    undo = _Undo(action)
    pending = _thread.pending
    pending[undo] = None
    try:
        yield
    finally:
        undo()
        pending.pop(undo, None)


def _taken_since(earlier: set[_Undo]) -> list[_Undo]:
    """The changes that were made since, newest first. They are now the caller's to undo."""
    later = [undo for undo in reversed(_thread.pending) if undo not in earlier]
    for undo in later:
        del _thread.pending[undo]
    return later


def _run(undos: list[_Undo]) -> None:
    for undo in undos:
        undo()


def _lock_of(model: Any) -> threading.RLock:
    if not isinstance(model, torch.nn.Module):  # no model, which the call will say
        return threading.RLock()
    return _locks.setdefault(model, threading.RLock())


@contextmanager
def borrowed(model: Any) -> Iterator[None]:
    """A block in which this call alone has the model. It leaves any autocast block too, so that a
    result has the dtype that it records.
    """
    with _lock_of(model), ExitStack() as stack:
        for kind in filter(torch.is_autocast_enabled, ("cpu", "cuda", "mps")):
            stack.enter_context(torch.autocast(kind, enabled=False))
        earlier = set(_thread.pending)
        had_gradients = torch.is_grad_enabled()
        try:
            yield
        finally:
            _run(_taken_since(earlier))
            torch.set_grad_enabled(had_gradients)


def borrows_model(function: Function) -> Function:
    """A decorator that runs a public function in `borrowed`. The model comes first."""

    @wraps(function)
    def borrowing(model: Any, *arguments: Any, **options: Any) -> Any:
        with borrowed(model):
            return function(model, *arguments, **options)

    return cast(Function, borrowing)


class UserBlock:
    """Changes that last for a user's own `with` block. It holds the lock only at its two ends."""

    def __init__(self, model: Any, changes: AbstractContextManager[None]) -> None:
        self._lock = _lock_of(model)
        self._stack = ExitStack()
        with self._lock:
            earlier = set(_thread.pending)
            try:
                self._stack.enter_context(changes)
            except BaseException:
                _run(_taken_since(earlier))
                raise
            self._undos = _taken_since(earlier)

    def close(self) -> None:
        with self._lock:
            try:
                self._stack.close()
            finally:
                _run(self._undos)
