"""How soon the explorer answers, and how much it sends."""

import json
import time
from collections.abc import Callable
from statistics import median

from common import MODEL, floor

import locos_tl as lt


def seconds(action: Callable[..., object], *arguments: object) -> float:
    start = time.perf_counter()
    action(*arguments)
    return time.perf_counter() - start


def report() -> None:
    model = lt.load(MODEL, device="cpu")
    trials = lt.make_trials(model, n=1, lengths=[100])
    plain_pass = floor()
    explorer = lt.explore(model, trials, progress=False)

    def opening(_: int) -> None:
        lt.explore(model, trials, progress=False)

    def ablating(head: int) -> float:
        explorer.ablated = [(23, head)]
        return explorer.probability

    ablating(8)  # which also takes the means, once
    for name, action in (("Opening", opening), ("An ablation's probability", ablating)):
        ratios = [seconds(action, head) / seconds(plain_pass, trials) for head in range(7)]
        spread = f"from {min(ratios):.2f} to {max(ratios):.2f}"
        print(f"{name}, in plain passes: {median(ratios):.2f}, {spread}")

    long = lt.explore(model, lt.make_trials(model, n=1, lengths=[2000]), progress=False)
    size = len(json.dumps(long.widget.get_state()))
    print(f"The first message at 2,000 tokens: {size / 1e6:.2f} MB")
