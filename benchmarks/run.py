"""Time and peak memory on the CPU, side by side: `python benchmarks/run.py [CASE ...]`.

Each contender runs in a process of its own. Memory is the peak resident size above the loaded
model. Time is the best of the repeats, and ratios are to the first contender of the case.
"""

import argparse
import multiprocessing
import time
import warnings
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from functools import partial
from typing import NamedTuple
from unittest.mock import patch

import edges
import exploring
import held_memory
import small_cache
import transformers
import worth
from cases import CASES, Entry, one
from common import MODEL
from meters import ProductTimer, watching_memory

import locos_tl as lt
from locos_tl.model.view import shortcuts

_REPORTS = {
    "held": held_memory,
    "compress": small_cache,
    "edges": edges,
    "shortcuts": worth,
    "explorer": exploring,
}
_COLUMNS = ("case", "contender", "trials", "seconds", "ratio", "products alone", "peak MB")


class Measured(NamedTuple):
    seconds: float
    in_products: float | None
    megabytes: float


def _measure(entry: Entry, warm_up: lt.Trials, trials: lt.Trials, repeats: int) -> Measured:
    transformers.logging.disable_progress_bar()
    warnings.simplefilter("ignore")
    if not entry.onednn:
        patch.object(shortcuts, "onednn_is_faster", return_value=False).start()
    run = entry.contender()
    run(warm_up)
    times = []
    peaks = []
    for _ in range(entry.repeats or repeats):
        with watching_memory() as megabytes:
            start = time.perf_counter()
            run(trials)
            times.append(time.perf_counter() - start)
        peaks.append(megabytes())
    in_products = None
    if entry.products:
        with ProductTimer() as timer:
            run(trials)
        in_products = timer.seconds * entry.scale
    return Measured(min(times) * entry.scale, in_products, max(peaks))


def _options() -> argparse.Namespace:
    known = [*CASES, *_REPORTS]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", metavar="CASE", help=f"of {', '.join(known)}")
    parser.add_argument("--authors", metavar="DIR", help="a checkout of the paper's code")
    parser.add_argument("--repeats", type=int, default=3)
    options = parser.parse_args()
    if unknown := set(options.cases) - set(known):
        parser.error(f"unknown case {', '.join(unknown)}")
    options.cases = options.cases or known
    return options


def _print_row(*cells: str) -> None:
    print("| " + " | ".join(cells) + " |", flush=True)


def _run_case(case: str, model: object, options: argparse.Namespace) -> None:
    warm_up = lt.make_trials(model, **one(96))
    first = None
    for entry in CASES[case]:
        if entry.name == "authors":
            if not options.authors:
                continue
            entry = replace(entry, contender=partial(entry.contender, options.authors))
        trials = lt.make_trials(model, **entry.trials)
        if case == "sweep":
            _, trials = trials.split()
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            found = pool.submit(_measure, entry, warm_up, trials, options.repeats).result()
        first = first or found.seconds
        _print_row(
            case,
            entry.name,
            f"{len(trials)} × {trials[0].meta['length']:,}",
            f"{found.seconds:.1f}",
            f"{found.seconds / first:.2f}",
            "" if found.in_products is None else f"{found.in_products / first:.2f}",
            f"{found.megabytes:,.0f}",
        )


def main() -> None:
    options = _options()
    transformers.logging.disable_progress_bar()
    model = lt.load(MODEL, device="cpu")
    model.cfg.n_ctx = 32768  # only its tokenizer is used, and the tiny model has that one too
    _print_row(*_COLUMNS)
    _print_row(*["---"] * len(_COLUMNS))
    for case in options.cases:
        if case in CASES:
            _run_case(case, model, options)
    for case, module in _REPORTS.items():
        if case in options.cases:
            module.report()


if __name__ == "__main__":
    main()
