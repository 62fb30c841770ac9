"""All edges of GPT-2: the time beside plain passes and TransformerLens's own, and the memory."""

import time
from collections.abc import Callable
from statistics import median
from unittest.mock import patch

import torch
from common import plain
from held_memory import LiveBytes

import locos_tl as lt
from locos_tl.circuits import refining

_MODEL = "openai-community/gpt2"
_ROUNDS = 5


def _seconds(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def _time(model: object, task: lt.Task) -> None:
    from transformer_lens.tools.analysis import attribution_patching as theirs

    reference, tokenizer = plain("sdpa", _MODEL)
    clean, corrupted = (torch.tensor(tokenizer(x).input_ids) for x in (task.clean, task.corrupted))
    answer, rival = (tokenizer.encode(x[0])[0] for x in (task.answer, task.rival))

    @torch.inference_mode()
    def floor() -> None:
        reference(torch.cat([clean, corrupted]), logits_to_keep=1, use_cache=False)

    def ours(pairs: lt.Task = task) -> object:
        return lt.find_circuit(model, pairs, edges="all", steps=1, progress=False)

    def transformer_lens() -> object:
        def metric(logits: torch.Tensor) -> torch.Tensor:
            return logits[0, -1, answer] - logits[0, -1, rival]

        config = theirs.EdgeAttributionConfig(granularity="edge")
        return theirs.attribution_patch(model, clean[:1], corrupted[:1], metric, config)

    ours()
    rounds = [(_seconds(floor), _seconds(ours)) for _ in range(_ROUNDS)]
    ratios = [mine / plain_pass for plain_pass, mine in rounds]
    print(
        f"Edges, in plain passes: {median(ratios):.1f}, from {min(ratios):.1f} to {max(ratios):.1f}"
    )
    one_pair = _seconds(transformer_lens) * len(task) / median(x for x, _ in rounds)
    print(f"TransformerLens's own, from one of the pairs: {one_pair:.0f}")


def _refining(model: object, task: lt.Task) -> None:
    scoring = _seconds(lambda: lt.find_circuit(model, task, progress=False))
    both = _seconds(lambda: lt.find_circuit(model, task, refine=True, progress=False))
    print(f"Scoring took {scoring:.0f} s, and refining {both / scoring - 1:.1f} times as long")


def _why(model: object, task: lt.Task) -> None:
    reference, tokenizer = plain("sdpa", _MODEL)
    tokens = torch.tensor(tokenizer(task.clean + task.corrupted).input_ids)

    @torch.inference_mode()
    def floor() -> None:
        reference(tokens, logits_to_keep=1, use_cache=False)

    def why() -> None:
        lt.inspect_head(model, "L9H9", task, progress=False).why()

    ratios = [_seconds(why) / _seconds(floor) for _ in range(_ROUNDS)]
    print(
        f"why(), in plain passes: {median(ratios):.1f}, from {min(ratios):.1f} to {max(ratios):.1f}"
    )


def _memory(model: object) -> None:
    for words, count in ((128, 2), (256, 2), (512, 2), (8, 64), (8, 256)):
        text = " the gate" * (words // 2)
        task = lt.Task(
            [f"Mary{text} Mary and"] * count, [f"John{text} John and"] * count, [" Mary"] * count
        )
        with LiveBytes() as live:
            lt.find_circuit(model, task, steps=1, batch_size=1 if words > 8 else 8, progress=False)
        print(f"{count} pairs of {words + 3} tokens: {live.peak / 1e6:.0f} MB of tensors")
    for count in (16, 64):
        with LiveBytes() as live, patch.object(refining, "_ROUNDS", 3):
            task = lt.make_task(model, "ioi", n=count)
            lt.find_circuit(model, task, steps=1, refine=True, progress=False)
        print(f"Refining on {count} pairs of IOI: {live.peak / 1e6:.0f} MB of tensors")


def report() -> None:
    model = lt.load(_MODEL, device="cpu")
    _time(model, lt.make_task(model, "ioi", n=8))
    _why(model, lt.make_task(model, "ioi", n=16))
    _refining(model, lt.make_task(model, "ioi", n=32))
    _memory(model)
