"""All edges of GPT-2: the time beside plain passes and TransformerLens's own, and the memory."""

import time
from collections.abc import Callable
from statistics import median

import torch
from common import plain
from held_memory import LiveBytes

import locos_tl as lt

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


def _memory(model: object) -> None:
    for words, count in ((128, 2), (256, 2), (512, 2), (8, 64), (8, 256)):
        text = " the gate" * (words // 2)
        task = lt.Task(
            [f"Mary{text} Mary and"] * count, [f"John{text} John and"] * count, [" Mary"] * count
        )
        with LiveBytes() as live:
            lt.find_circuit(model, task, steps=1, batch_size=1 if words > 8 else 8, progress=False)
        print(f"{count} pairs of {words + 3} tokens: {live.peak / 1e6:.0f} MB of tensors")


def report() -> None:
    model = lt.load(_MODEL, device="cpu")
    _time(model, lt.make_task(model, "ioi", n=8))
    _memory(model)
