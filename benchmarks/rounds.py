"""Contenders in turn, several times, so that a change of load on the host hits them all alike."""

import multiprocessing
import time
import warnings
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from typing import Any

import numpy as np
import transformers
from meters import watching_memory

Prepare = Callable[[], Callable[[], Any]]  # loads what it needs, and returns the part to time

_prepared: list[Callable[[], Any]] = []  # in a contender's own process


def _prepare(prepare: Prepare) -> None:
    transformers.logging.disable_progress_bar()
    warnings.simplefilter("ignore")
    _prepared.append(prepare())


def _once() -> dict[str, float]:
    with watching_memory() as megabytes:
        start = time.perf_counter()
        own = _prepared[0]()
        seconds = time.perf_counter() - start
    return {"seconds": seconds, "MB": megabytes()} | (own if isinstance(own, dict) else {})


def in_turn(contenders: Sequence[Prepare], rounds: int) -> list[dict[str, np.ndarray]]:
    """For each contender: its `seconds`, its peak `MB` above the loaded model, and any figures that
    it returns as a dict; each with a value for every round. Each has a process of its own."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["transformer_lens.model_bridge", "common"])
    with ExitStack() as stack:
        pools = [stack.enter_context(ProcessPoolExecutor(1, context)) for _ in contenders]
        for pool, prepare in zip(pools, contenders, strict=True):
            pool.submit(_prepare, prepare).result()
        found = [[pool.submit(_once).result() for pool in pools] for _ in range(rounds)]
    return [
        {name: np.array([one[name] for one in own]) for name in own[0]}
        for own in zip(*found, strict=True)
    ]


def with_range(values: np.ndarray) -> str:
    """The median, and the least and the most."""
    median = f"{np.median(values):.2f}"
    return median if len(values) == 1 else f"{median} [{values.min():.2f}, {values.max():.2f}]"


def print_row(*cells: str) -> None:
    print("| " + " | ".join(cells) + " |", flush=True)
