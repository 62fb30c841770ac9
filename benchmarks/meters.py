"""Measuring one contender: its time, its peak memory, and its time in matrix products."""

import contextlib
import ctypes
import gc
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any

import psutil
from torch.overrides import TorchFunctionMode

_PRODUCTS = ("linear", "matmul", "einsum", "scaled_dot_product")


@contextlib.contextmanager
def watching_memory() -> Iterator[Callable[[], float]]:
    """Yields a function that gives the peak resident size so far, in MB above that at the start."""
    gc.collect()
    with contextlib.suppress(OSError, AttributeError):  # or what loading freed would hide the peak
        ctypes.CDLL("libc.so.6").malloc_trim(0)
    process = psutil.Process()
    start = process.memory_info().rss
    peak = start
    done = threading.Event()

    def watch() -> None:
        nonlocal peak
        while not done.wait(0.01):
            peak = max(peak, process.memory_info().rss)

    threading.Thread(target=watch, daemon=True).start()
    try:
        yield lambda: (peak - start) / 1e6
    finally:
        done.set()


class ProductTimer(TorchFunctionMode):
    """Adds up the time inside linear layers and attention: what no tuning of Python can save."""

    seconds = 0.0

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        start = time.perf_counter()
        result = func(*args, **(kwargs or {}))
        if any(word in getattr(func, "__name__", "") for word in _PRODUCTS):
            self.seconds += time.perf_counter() - start
        return result
