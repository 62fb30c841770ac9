"""The figures of docs/finding.md: how a model finds its needle. Give it a model's name.

A circuit is found on half of the pairs of the task "lookup". Its *finders* are the heads that work
for the answer, look at neither city, and come before LOCOS's top head. They are then ablated on the
other half, to see where LOCOS's heads look without them.
"""

import random
import sys
from pathlib import Path

import torch
from common import MODEL
from torch import Tensor

import locos_tl as lt
from locos_tl.io.display import with_interval
from locos_tl.maths.statistics import interval, resampled_means
from locos_tl.model.text.tokenizer import Tokenizer
from locos_tl.model.view.model_view import ModelView

QUIET = {"progress": False}
EDGES = 200
READERS = 5  # LOCOS's top heads, whose attention is watched


def as_trials(task: lt.Task) -> list[lt.Trial]:
    """The clean prompts, whose needle is the sentence on the person who is asked for."""
    spans = [(x.positions["name"].start, x.positions["city"].stop + 1) for x in task.items]
    return [lt.Trial(*parts) for parts in zip(task.clean, spans, task.answer, strict=True)]


@torch.no_grad()
def watch(model: object, pair: lt.Task, readers: list[lt.Head], hooks: list) -> Tensor:
    """The readers' attention to the right city and to the other one, and the metric."""
    [tokens] = pair.pairs(Tokenizer(ModelView(model)))
    with model.hooks(hooks):
        logits, cache = model.run_with_cache(
            torch.tensor([tokens.clean]), names_filter=lambda name: name.endswith("hook_pattern")
        )
    rows = [cache[f"blocks.{x.layer}.attn.hook_pattern"][0, x.head, -1] for x in readers]
    right, other = (sum(rows)[tokens.named[name]].sum() for name in ("city", "other city"))
    return torch.stack(
        [right, other, logits[0, -1, tokens.targets[0]] - logits[0, -1, tokens.rival]]
    )


def mean(values: Tensor) -> str:
    return with_interval(float(values.mean()), *interval(resampled_means(values, 0)).tolist())


def in_their_layers(model: object, heads: list[lt.Head], spared: list[lt.Head], seed: int) -> list:
    """As many other heads of the same layers."""
    rng = random.Random(seed)
    drawn = []
    for layer in sorted({head.layer for head in heads}):
        free = [(layer, x) for x in range(model.cfg.n_heads) if (layer, x) not in heads + spared]
        drawn += rng.sample(free, min(len(free), sum(head.layer == layer for head in heads)))
    return drawn


def main(name: str = MODEL) -> None:
    model = lt.load(name)
    fit, held_out = lt.make_task(model, "lookup", n=128).split()
    fit = fit[:32]
    stem = f"lookup_{name.rpartition('/')[2]}"
    if not Path(f"{stem}.json").exists():
        found = lt.find_circuit(model, fit, edges=EDGES, refine=True, **QUIET)
        found.save(f"{stem}.json")
        print(found.curve(held_out, edges=EDGES, **QUIET))
    circuit = lt.Circuit.load(f"{stem}.json", model)
    print(circuit, flush=True)
    circuit.plot().write_image(f"{stem}.png", scale=1.5)

    scores = lt.score_heads(
        model, as_trials(fit), methods=["locos", "attention"], teacher_force=True, **QUIET
    )
    readers = scores["locos"].top(READERS)
    roles = circuit.roles().query("sign > 0 and looks_at not in ('city', 'other city')")
    finders = [x for x in roles["heads"].sum() if x not in readers and x.layer < readers[0].layer]
    last = model.cfg.n_layers - 1
    for label, heads in (("Readers", readers), ("Finders", finders)):
        depth = sum(head.layer for head in heads) / len(heads) / last
        print(f"{label}: {heads}, at a mean depth of {depth:.2f}")
        for method, ranking in scores.items():
            print(f"  ranks under {method}: {sorted(ranking.order.index(x) + 1 for x in heads)}")
    print(lt.inspect_head(model, readers[0], held_out[:16], **QUIET).why().head(4))

    def swapped(heads: list, index: int) -> list:
        return lt.ablate(model, heads, mode="resample", source=held_out.corrupted[index]).fwd_hooks

    averaged = lt.ablate(model, finders, site="output", calibrate_on=fit.clean, **QUIET).fwd_hooks
    conditions = {
        "untouched": lambda index: [],
        "finders, mean": lambda index: averaged,
        "finders, from the other question": lambda index: swapped(finders, index),
        "other heads of their layers, the same": lambda index: swapped(
            in_their_layers(model, finders, readers, index), index
        ),
    }
    for label, hooks in conditions.items():
        found = [watch(model, held_out[i], readers, hooks(i)) for i in range(len(held_out))]
        right, other, metric = torch.stack(found).T
        print(f"{label}: right city {mean(right / (right + other))}, metric {mean(metric)}")


if __name__ == "__main__":
    main(*sys.argv[1:])
