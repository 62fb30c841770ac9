"""The figures of docs/circuits.md. Give it `refining TASK [MODEL [EDGES]]`,
`picture TASK [MODEL [EDGES]]`, `published`, `estimates` or `heads [MODEL]`."""

import sys

import torch
from common import MODEL
from torch import Tensor
from torch.nn.functional import normalize

import locos_tl as lt
from locos_tl.io.display import with_interval
from locos_tl.maths.statistics import interval, resampled_means

GPT2 = "openai-community/gpt2"
QUIET = {"progress": False}
# Wang et al. (2022). The first 13 are the main ones.
PUBLISHED = [
    *("9.9", "9.6", "10.0", "10.7", "11.10", "7.3", "7.9", "8.6", "8.10", "5.5", "6.9", "0.1"),
    *("3.0", "9.0", "9.7", "10.1", "10.2", "10.6", "10.10", "11.2", "11.9", "5.8", "5.9", "0.10"),
    *("2.2", "4.11"),
]


def refining(task: str, name: str = GPT2, fewer: str = "50") -> None:
    """Trained edges against untrained and random ones. A seed draws the pairs too."""
    model = lt.load(name)
    for seed in range(3):
        fit, held_out = lt.make_task(model, task, n=64, seed=seed).split()
        refined = lt.find_circuit(model, fit, edges="all", refine=True, seed=seed, **QUIET)
        plain = lt.Circuit(model, refined.to_frame().sort_values("score", key=abs, ascending=False))
        for label, circuit in (("By score", plain), ("Refined", refined)):
            curve = circuit.curve(held_out, edges=[int(fewer), 400], **QUIET)
            print(f"{label}, seed {seed}", curve, sep="\n", flush=True)
        refined.top(400).save(f"{task}_{seed}.json")


def picture(task: str, name: str = GPT2, edges: str = "100") -> None:
    model = lt.load(name)
    fit, held_out = lt.make_task(model, task, n=64).split()
    circuit = lt.find_circuit(model, fit, edges=int(edges), refine=True, **QUIET)
    print(circuit, circuit.curve(held_out, edges=len(circuit), **QUIET), sep="\n")
    stem = f"{task}_{name.rpartition('/')[2]}"
    circuit.save(f"{stem}.json")
    circuit.plot().write_image(f"{stem}.png", scale=1.5)


def published() -> None:
    """The heads of Wang et al., against the circuit that we find, and as a circuit themselves."""
    model = lt.load(GPT2)
    fit, held_out = lt.make_task(model, "ioi", n=64).split()
    found = {f"{x}.{y}" for x, y in lt.find_circuit(model, fit, edges=200, **QUIET).heads}
    print(f"200 edges miss {set(PUBLISHED[:13]) - found or 'none'} of the 13 main heads.")
    theirs = lt.Circuit(model, nodes=[*PUBLISHED, *(f"MLP{layer}" for layer in range(12))])
    print(theirs.curve(held_out, edges=len(theirs), **QUIET))


def estimates() -> None:
    """How near `patch(exact=False)` comes to exact patching."""
    model = lt.load(GPT2)
    task = lt.make_task(model, "ioi", n=16)
    for over in ("heads", "mlps", "resid"):
        how = {"over": over, "by_position": over != "heads", **QUIET}
        exact, estimate = (lt.patch(model, task, exact=x, **how).to_frame() for x in (True, False))
        correlation = exact["effect"].corr(estimate["effect"])
        worst = (exact["effect"] - estimate["effect"]).abs().max()
        print(f"{over}: correlation {correlation:.3f}, worst miss {worst:.2f} of the gap")


def ratio(above: Tensor, below: Tensor) -> str:
    """Of two sums over the pairs."""
    resampled = resampled_means(above, 0) / resampled_means(below, 0)
    return with_interval(float(above.sum() / below.sum()), *interval(resampled).tolist())


def mean_depth(per_pair: Tensor) -> tuple[Tensor, Tensor]:
    """Of the heads' positive effects, from 0 to 1: on all pairs, and on each resample of them."""

    def depth(effects: Tensor) -> Tensor:
        by_layer = effects.clamp(min=0).sum(-1).float()
        return by_layer @ torch.linspace(0, 1, by_layer.shape[-1]) / by_layer.sum(-1)

    return depth(per_pair.mean(0)), depth(resampled_means(per_pair, 0))


@torch.no_grad()
def take_apart(model: object, task: lt.Task, best: lt.Head) -> dict[str, Tensor]:
    """For each pair, in logits of the answer less the rival: every head's direct effect, and what
    the best head's values make of parts of the change at the tokens that differ."""
    layers = range(model.cfg.n_layers)
    block = model.blocks[best.layer]
    group = best.head * block.attn.W_V.shape[0] // model.cfg.n_heads
    OV = block.attn.W_V[group] @ block.attn.W_O[best.head]
    read = f"blocks.{best.layer}.ln1.hook_out"
    kept = ("hook_z", "hook_pattern", "hook_scale", "ln1.hook_out")

    def run(tokens: Tensor) -> object:
        return model.run_with_cache(
            tokens, names_filter=lambda name: name.endswith(kept) or name.endswith("o.hook_in")
        )[1]

    rows = []
    for texts in zip(task.clean, task.corrupted, task.answer, task.rival, strict=True):
        clean, corrupted, answer, rival = (model.to_tokens(text) for text in texts)
        changed = (clean != corrupted)[0].nonzero()[:, 0] if clean.shape == corrupted.shape else []
        if not len(changed) or rival.shape[1] > 1:  # the two answers part after their first token
            continue
        a, b = run(clean), run(corrupted)
        u = model.W_U[:, answer[0, 0]] - model.W_U[:, rival[0, 0]]
        u_final = u * model.ln_final.weight / a["ln_final.hook_scale"][0, -1]
        z = [
            a[f"blocks.{i}.attn.hook_z"][0, -1] - b[f"blocks.{i}.attn.hook_z"][0, -1]
            for i in layers
        ]
        direct = torch.stack(
            [(z[i][:, None] @ model.blocks[i].attn.W_O)[:, 0] @ u_final for i in layers]
        )

        pattern = a[f"blocks.{best.layer}.attn.hook_pattern"][0, best.head, -1]
        change = pattern @ (a[read][0] - b[read][0])  # of what the head reads
        # How the model holds the two answers at that layer, if they stand in the cue's place.
        start = clean[:, : changed[0]]
        said = [run(torch.cat([start, x[:, :1]], dim=1))[read][0, -1] for x in (answer, rival)]
        basis = torch.linalg.qr(
            torch.stack([u * model.ln_final.weight * block.ln1.weight, u, said[0] - said[1]]).T
        ).Q
        along_logit = normalize(basis[:, 0], dim=0)
        parts = {
            "whole": change,
            "along the answer's logit": (change @ along_logit) * along_logit,
            "along the answer's logit or word": basis @ (basis.T @ change),
        }
        rows.append({"direct": direct} | {name: x @ OV @ u_final for name, x in parts.items()})
    return {name: torch.stack([row[name] for row in rows]) for name in rows[0]} | {
        "count": len(rows)
    }


def heads(name: str = MODEL) -> None:
    """The head is chosen on one half of the pairs, and taken apart on the other."""
    model = lt.load(name)
    fit, held_out = lt.make_task(model, "inference", n=64).split()
    trials = [item.trial for item in fit.items]
    [best] = lt.score_heads(model, trials, methods="locos", teacher_force=True, **QUIET)[
        "locos"
    ].top(1)
    found = lt.inspect_head(model, best, held_out[:8], verify=0, **QUIET)
    print(found.totals(), found.senders().nlargest(3, "v"), sep="\n")
    parts = take_apart(model, held_out, best)
    print(f"{best}, on the {parts['count']} pairs whose answers part at once:")
    for part in list(parts)[2:-1]:
        print(f"  share of its write that was {part}: {ratio(parts[part], parts['whole'])}")

    shape = (-1, model.cfg.n_layers, model.cfg.n_heads)
    total = lt.patch(model, held_out, over="heads", exact=False, **QUIET)
    print(total)
    for label, effects in (
        ("direct", parts["direct"]),
        ("every path", total.per_pair.reshape(shape)),
    ):
        depth, resampled = mean_depth(effects)
        bounds = interval(resampled).tolist()
        print(f"Mean depth of heads, {label}: {with_interval(float(depth), *bounds)}")


if __name__ == "__main__":
    studies = {x.__name__: x for x in (refining, picture, published, estimates, heads)}
    studies[sys.argv[1]](*sys.argv[2:])
