"""Time and peak memory on the CPU, side by side: `python benchmarks/run.py [CASE ...]`.

Each round runs every contender of a case once. A ratio is to the case's first contender in the same
round: the median, with the least and the most. Memory is the peak resident size above the loaded
model.
"""

import argparse
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from unittest.mock import patch

import edges
import editing
import exploring
import held_memory
import numpy as np
import small_cache
import starting
import transformers
import worth
from cases import CASES, Entry, one
from common import MODEL
from rounds import in_turn, print_row, with_range

import locos_tl as lt
from locos_tl.model.checking import check_shortcuts

_REPORTS = {
    "held": held_memory,
    "compress": small_cache,
    "start": starting,
    "edges": edges,
    "edits": editing,
    "shortcuts": worth,
    "explorer": exploring,
}
_COLUMNS = ("case", "contender", "trials", "seconds", "ratio", "peak MB")


def _prepared(entry: Entry, warm_up: lt.Trials, trials: lt.Trials) -> Callable[[], None]:
    if not entry.onednn:
        patch.object(check_shortcuts, "onednn_is_faster", return_value=False).start()
    run = entry.contender()
    run(warm_up)

    def timed() -> None:
        run(trials)

    return timed


def _options() -> argparse.Namespace:
    known = [*CASES, *_REPORTS]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", metavar="CASE", help=f"of {', '.join(known)}")
    parser.add_argument("--authors", metavar="DIR", help="a checkout of the paper's code")
    parser.add_argument("--rounds", type=int, help="in place of each case's own number")
    options = parser.parse_args()
    if unknown := set(options.cases) - set(known):
        parser.error(f"unknown case {', '.join(unknown)}")
    options.cases = options.cases or known
    return options


def _run_case(case: str, model: object, options: argparse.Namespace) -> None:
    warm_up = lt.make_trials(model, **one(96))
    entries = []
    for entry in CASES[case]:
        if entry.name != "authors":
            entries.append(entry)
        elif options.authors:
            entries.append(replace(entry, contender=partial(entry.contender, options.authors)))
    sets = [
        x.trials if isinstance(x.trials, lt.Trials) else lt.make_trials(model, **x.trials)
        for x in entries
    ]
    if case == "sweep":
        sets = [trials.split()[1] for trials in sets]
    contenders = [
        partial(_prepared, x, warm_up, trials) for x, trials in zip(entries, sets, strict=True)
    ]
    found = in_turn(contenders, options.rounds or entries[0].rounds)
    first = found[0]["seconds"] * entries[0].scale
    for entry, trials, own in zip(entries, sets, found, strict=True):
        seconds = own["seconds"] * entry.scale
        size = f"{len(trials)} × {len(model.tokenizer.encode(trials[0].prompt)):,}"
        times = f"{np.median(seconds):.2f}", with_range(seconds / first)
        print_row(case, entry.name, size, *times, f"{own['MB'].max():,.0f}")


def main() -> None:
    options = _options()
    transformers.logging.disable_progress_bar()
    model = lt.load(MODEL, device="cpu")
    model.cfg.n_ctx = 32768  # only its tokenizer is used, and the tiny model has that one too
    print_row(*_COLUMNS)
    print_row(*["---"] * len(_COLUMNS))
    for case in options.cases:
        if case in CASES:
            _run_case(case, model, options)
    for case, module in _REPORTS.items():
        if case in options.cases:
            module.report()


if __name__ == "__main__":
    main()
