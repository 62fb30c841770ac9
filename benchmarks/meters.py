"""A contender's peak memory."""

import contextlib
import gc
import threading
from collections.abc import Callable, Iterator

import psutil

from locos_tl.model.view.devices import return_freed_memory


@contextlib.contextmanager
def watching_memory() -> Iterator[Callable[[], float]]:
    """Yields a function that gives the peak resident size so far, in MB above that at the start."""
    gc.collect()
    return_freed_memory()  # or what loading freed would hide the peak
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
