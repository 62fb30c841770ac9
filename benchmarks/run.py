"""Time and peak memory on the CPU, side by side: `python benchmarks/run.py [CASE ...]`.

Each contender runs in a process of its own. Memory is the peak resident size above the loaded
model. Time is the best of the repeats, and the ratio is to the first contender of the case.
"""

import argparse
import contextlib
import ctypes
import gc
import multiprocessing
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from typing import Any

import contenders
import psutil
import transformers

import locos_tl as lt

Row = tuple[str, dict[str, Any]]  # a contender, and the options of `make_trials`


def _one(length: int) -> dict[str, Any]:
    return {"task": "literal", "n": 1, "lengths": [length], "depths": [0.5]}


_GRID = {"task": "literal", "n": 12, "lengths": [1024], "depths": [i / 11 for i in range(12)]}
_SWEEP = {"n": 8, "lengths": [256]}
CASES: dict[str, list[Row]] = {
    "1024": [(name, _one(1024)) for name in ("floor", "ours", "authors", "run_with_cache")],
    "4096": [(name, _one(4096)) for name in ("floor", "ours", "authors")],
    "depths": [(name, _GRID) for name in ("floor", "ours", "authors")],
    "sweep": [("loop", _SWEEP), ("sweep", _SWEEP)],
    "length": [("ours_forced", _one(length)) for length in (800, 2000, 4000, 8000)],
    "tiny": [("ours_tiny", _one(length)) for length in (8000, 16000, 32000)],
    "trials": [("ours_forced", {"n": n, "lengths": [256]}) for n in (24, 240)],
    "patching": [(name, _one(512)) for name in ("forward_per_head", "patching")],
    "transport": [(name, _one(512)) for name in ("svd", "singular_values", "transport")],
    "small": [(name, _one(96)) for name in ("small_steps", "small_traces")],
    "paper": [(name, _one(96)) for name in ("paper_steps", "paper_traces")],
    "reading": [(name, _one(96)) for name in ("read_10_000", "read_100_000")],
}
_ONCE = ("length", "tiny", "trials")  # these are about memory
_NO_TRIALS = ("small", "paper", "reading")


@contextlib.contextmanager
def _watching_memory() -> Iterator[Callable[[], float]]:
    gc.collect()
    with contextlib.suppress(OSError, AttributeError):  # or what loading freed would hide the peak
        ctypes.CDLL("libc.so.6").malloc_trim(0)
    process = psutil.Process()
    done = threading.Event()
    start = peak = process.memory_info().rss

    def watch() -> None:
        nonlocal peak
        while not done.wait(0.01):
            peak = max(peak, process.memory_info().rss)

    threading.Thread(target=watch, daemon=True).start()
    try:
        yield lambda: (peak - start) / 1e6
    finally:
        done.set()


def _measure(
    name: str, arguments: list[str], warm_up: lt.Trials, trials: lt.Trials, repeats: int
) -> tuple[float, float]:
    transformers.logging.disable_progress_bar()
    run = getattr(contenders, name)(*arguments)
    run(warm_up)
    times = []
    peaks = []
    for _ in range(repeats):
        with _watching_memory() as megabytes:
            start = time.perf_counter()
            run(trials)
            times.append(time.perf_counter() - start)
        peaks.append(megabytes())
    return min(times) * contenders.SCALED.get(name, 1), max(peaks)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "cases", nargs="*", metavar="CASE", help=f"of {', '.join(CASES)}; all by default"
    )
    parser.add_argument(
        "--authors", metavar="DIR", help="a checkout of the paper's code, to time it too"
    )
    parser.add_argument("--repeats", type=int, default=3)
    options = parser.parse_args()
    if unknown := set(options.cases) - set(CASES):
        parser.error(f"unknown case {', '.join(unknown)}")

    transformers.logging.disable_progress_bar()
    model = lt.load(contenders.MODEL, device="cpu")
    model.cfg.n_ctx = 32768  # only its tokenizer is used, and the tiny model has that one too
    warm_up = lt.make_trials(model, **_one(96))
    print("| case | contender | trials × tokens | seconds | ratio | peak MB |\n" + "|---" * 6 + "|")
    for case in options.cases or CASES:
        first = None
        for name, shape in CASES[case]:
            if name == "authors" and not options.authors:
                continue
            arguments = [options.authors] if name == "authors" else []
            trials = lt.make_trials(model, **shape)
            repeats = 1 if case in _ONCE else options.repeats
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
                seconds, peak = pool.submit(
                    _measure, name, arguments, warm_up, trials, repeats
                ).result()
            first = first or seconds
            size = f"{shape['n']} × {shape['lengths'][0]:,}" * (case not in _NO_TRIALS)
            numbers = f"{seconds:.1f} | {seconds / first:.2f} | {peak:,.0f}"
            print(
                f"| {case} | {name} | {size} | {numbers} |",
                flush=True,
            )


if __name__ == "__main__":
    main()
