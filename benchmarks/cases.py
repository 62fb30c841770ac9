"""Which contenders are set against each other, on what trials."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import retrieval
import studies
import uses
from common import GRANITE, Timed, floor

import locos_tl as lt
from locos_tl.sudoku.training import ROUND


@dataclass(frozen=True)
class Entry:
    name: str
    contender: Callable[..., Timed]
    trials: dict[str, Any] | lt.Trials  # as a rule, the options of `make_trials`
    scale: float = 1  # on its time: it does a sample of the work, or many conditions
    onednn: bool = True  # whether we may take oneDNN's products in place of PyTorch's default
    rounds: int = 3  # of its case, if it is the first


def one(length: int) -> dict[str, Any]:
    return {"task": "literal", "n": 1, "lengths": [length], "depths": [0.5]}


def _against_the_floor(ours: Callable[..., Timed], trials: Any, **how: Any) -> list[Entry]:
    return [Entry("floor", floor, trials), Entry("ours", ours, trials, **how)]


def _scoring(trials: dict[str, Any]) -> list[Entry]:
    return [
        *_against_the_floor(retrieval.scoring, trials),
        Entry("authors", retrieval.authors, trials),
    ]


def _growth(contender: Callable[..., Timed], sizes: list[dict[str, Any]]) -> list[Entry]:
    return [Entry("ours", contender, trials, rounds=1) for trials in sizes]


def _sudoku(preset: str) -> list[Entry]:
    return [
        Entry("a round of steps", partial(studies.sudoku_step, preset), one(96), scale=ROUND),
        Entry("its traces", partial(studies.sudoku_traces, preset), one(96)),
    ]


_DEPTHS = {"task": "literal", "n": 6, "lengths": [1024], "depths": [i / 5 for i in range(6)]}
_FORCED = partial(retrieval.scoring, teacher_force=True)

_NEEDLE = "The secret word is apple."
_SHORT = lt.Trials(
    [lt.Trial(f"Read this. {_NEEDLE} It rained all day long. The secret word is", _NEEDLE, "apple")]
)

CASES: dict[str, list[Entry]] = {
    "20": [Entry("floor", floor, _SHORT, rounds=15), Entry("ours", retrieval.scoring, _SHORT)],
    "1024": [*_scoring(one(1024)), Entry("run_with_cache", retrieval.run_with_cache, one(1024))],
    "4096": [
        *_scoring(one(4096)),
        Entry("ours, on the floor's kernels", retrieval.scoring, one(4096), onednn=False),
    ],
    "depths": _scoring(_DEPTHS),
    "sweep": _against_the_floor(retrieval.default_sweep, {"n": 48, "seed": 5}, scale=1 / 19),
    "granite": [
        Entry("floor", partial(floor, GRANITE), one(1024)),
        Entry("ours", partial(retrieval.scoring, GRANITE), one(1024)),
    ],
    "cite": [
        Entry("floor", uses.floor_with_the_reply, one(1024)),
        Entry("ours", uses.citing, one(1024)),
        Entry("ours, on the floor's kernels", uses.citing, one(1024), onednn=False),
    ],
    "sources": [
        Entry(f"{n:,} sources", partial(uses.citing, n), one(4096), rounds=1) for n in (1, 4000)
    ],
    "steer": [
        *(Entry(name, partial(uses.generating, name), one(256)) for name in uses.STEERINGS),
        Entry("transformers", uses.plain_decoding, one(256)),
    ],
    "patching": [
        Entry("a pass a head", retrieval.forward_per_head, one(512), scale=retrieval.HEADS_SAMPLED),
        Entry("ours", retrieval.patching, one(512)),
    ],
    "length": _growth(_FORCED, [one(length) for length in (2000, 4000, 8000)]),
    "tiny": _growth(retrieval.scoring_a_tiny_model, [one(length) for length in (8000, 32000)]),
    "trials": _growth(_FORCED, [{"n": n, "lengths": [256]} for n in (24, 120)]),
    "transport": [Entry("SVD", studies.svd, one(512)), Entry("ours", studies.transport, one(512))],
    "small": _sudoku("small"),
    "search": _sudoku("search"),
    "paper": _sudoku("paper"),
    "reading": [Entry(f"{n:,} rows", partial(studies.reading, n), one(96)) for n in (10**4, 10**5)],
}
