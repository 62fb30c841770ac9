"""How soon the explorer answers, and how much it sends."""

import json
import time
from statistics import median

from common import MODEL, floor

import locos_tl as lt


def report() -> None:
    model = lt.load(MODEL, device="cpu")
    trials = lt.make_trials(model, n=1, lengths=[100])
    plain_pass = floor()
    explorer = lt.explore(model, trials, progress=False)
    shown = []
    explorer.observe(lambda _: shown.append(time.perf_counter()), "outcome")
    ablating, choosing = [], []
    for head in range(7):
        start = time.perf_counter()
        plain_pass(trials)
        unit = time.perf_counter() - start
        shown.clear()
        start = time.perf_counter()
        explorer.ablated = [(23, head)]
        ablating.append((shown[0] - start) / unit)
        start = time.perf_counter()
        explorer.head = (23, head)
        choosing.append((time.perf_counter() - start) / unit)
    for name, ratios in (("An ablation's probability", ablating), ("Choosing a head", choosing)):
        spread = f"from {min(ratios):.2f} to {max(ratios):.2f}"
        print(f"{name}, in plain passes: {median(ratios):.2f}, {spread}")

    long = lt.explore(model, lt.make_trials(model, n=1, lengths=[2000]), progress=False)
    print(f"The first message at 2,000 tokens: {len(json.dumps(long.get_state())) / 1e6:.2f} MB")
