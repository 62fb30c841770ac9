"""A small call of every public function, by its name. Each gives what two devices must agree on."""

import torch
from cases import FIT, HELD_OUT, MILL, ROAD, ROME, task_for

import locos_tl as lt
from locos_tl import circuits, maths, sudoku, transport

HEADS = ["L1H1", "L2H0"]
SHORT = {"max_new_tokens": 2}
PROMPT = f"{MILL}{ROME} {ROAD}\nQuestion: What now?"
TOKENS = torch.arange(5, 21).reshape(2, 8)
NEURONS = "blocks.1.mlp.hook_post"
LABELLED = [
    {"context": context, "reply": reply, "supported": "Rome" in reply}
    for context in (ROME, MILL + ROME)
    for reply in ("In Rome.", "No.")
]


def noise(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(0))


def there(model, x):
    return x.to(model.embed.W_E.device)


def logits(model, hooks):
    return model.run_with_hooks(there(model, TOKENS), fwd_hooks=hooks).detach()


def task(model):
    return task_for(model, [0, 2])


def attend(model):
    _, cache = model.run_with_cache(there(model, TOKENS))
    return cache


def score_heads(model):
    methods = ["locos", "locos_logit", "attention", "dla", "wu", "headkv", "locos_total", "qrhead"]
    asked = lt.Trial(PROMPT, ROME, "Italian")
    found = lt.score_heads(model, [asked], methods=methods, teacher_force=True, chunk_size=32)
    return [scores.values for scores in found.values()]


def tuned_lens(model):
    lens = lt.TunedLens.fit(model, PROMPT * 3, steps=1)
    return lens.meta["kl_before"], lt.score_heads(model, FIT[:1], methods=lens, teacher_force=True)[
        "locos_lens"
    ].values


def generate(model):
    how = {"context": ROME, "heads": HEADS, "max_new_tokens": 3}
    return [lt.generate(model, PROMPT, method=x, **how) for x in ("attend+adacad", "decore")]


def compress(model):
    with lt.compress(model, keep=0.5) as small:
        reply = lt.generate(model, PROMPT, context=ROME, heads=HEADS, max_new_tokens=10)
    return reply, small.to_frame()


def cite(model):
    found = lt.cite(model, PROMPT, " It is. No.", gradient=True, verify=True)
    return (
        found.scores,
        found.support,
        found.drops,
        lt.cite(model, PROMPT, **SHORT).span(0, 1).scores,
    )


def find_circuit(model):
    circuit = lt.find_circuit(model, task(model), edges=8, steps=1)
    lt.find_circuit(model, task(model)[0], steps=1, refine=True)
    return circuit.to_frame(), circuit.faithfulness(task(model))


def inspect_head(model):
    found = lt.inspect_head(model, "L1H0", task(model))
    return found.senders(), found.looks(), found.why()


def explore(model):
    explorer = lt.explore(model, HELD_OUT[2:])
    explorer.head = "L1H1"
    explorer.ablated = HEADS
    return explorer.probability, explorer.reply


def ablate(model):
    resampled = {"mode": "resample", "source": MILL, "positions": [1]}
    with lt.ablate(model, ["L2H1", "MLP0"], **resampled):
        swapped = model(there(model, torch.tensor([model.tokenizer.encode(MILL)[::-1]]))).detach()
    return swapped, logits(model, lt.ablate(model, HEADS, calibrate_on=FIT[:1]).fwd_hooks)


def under(edits, model):
    with edits:
        return lt.score_heads(model, FIT[:2], methods="locos", teacher_force=True)["locos"].values


def phi_from_cache(model):
    return lt.phi_from_cache(
        model,
        attend(model),
        there(model, TOKENS[0, :2]),
        positions=there(model, torch.tensor([2, 5])),
    )


def patch_directions(model):
    given = (there(model, x) for x in (noise(2, 1, 32), noise(2, 32), torch.tensor([1, 3])))
    return logits(model, circuits.patch_directions("blocks.1.hook_resid_post", *given))


def curve(function, **options):
    def call(model):
        return function(model, HELD_OUT[1:], {"x": HEADS}, **SHORT, **options).trials

    return call


CALLS = {
    "score_heads": score_heads,
    "TunedLens": tuned_lens,
    "attribute": lambda model: lt.attribute(model, FIT[0], teacher_force=True).phi,
    "phi_from_cache": phi_from_cache,
    "make_trials": lambda model: [x.prompt for x in lt.make_trials(model, n=2, lengths=[200])],
    "make_task": lambda model: lt.make_task(model, "induction", n=2).clean,
    "ablate": ablate,
    "edit": lambda model: under(lt.edit(model, NEURONS, torch.tanh, positions="needle"), model),
    "knock_out": lambda model: under(lt.knock_out(model, HEADS), model),
    "Circuit": lambda model: lt.Circuit(model, nodes=HEADS).roles(task(model))["share"],
    "head_examples": lambda model: lt.head_examples(model, "L1H0", ROME, n=3).to_frame(),
    "scale": lambda model: logits(model, lt.scale(model, HEADS, 2).fwd_hooks),
    "ablation_curve": curve(lt.ablation_curve, k=[2], calibrate_on=FIT[:1], controls=["random"]),
    "sufficiency_curve": curve(lt.sufficiency_curve, keep=[2], mode="zero"),
    "steering_curve": curve(lt.steering_curve, strength=[1], controls=["cad"]),
    "specificity": lambda model: lt.specificity(
        model, HELD_OUT[2:], {"x": HEADS}, k=[0, 2], mode="zero", tasks={"own": FIT[2:]}, **SHORT
    ).to_frame(),
    "cache_curve": lambda model: (
        lt.cache_curve(
            model, [lt.Trial(PROMPT, ROME, "Rome")], keep=[0.6], later=True, **SHORT
        ).trials
    ),
    "direct_path_check": lambda model: lt.direct_path_check(model, FIT[:1]).to_frame(),
    "patch": lambda model: [
        lt.patch(model, task(model), over="mlps").to_frame(),
        lt.patch(model, task(model), over="heads", by_position=True, exact=False).to_frame(),
    ],
    "patch_heads": lambda model: lt.patch_heads(model, FIT[:1]).values,
    "patch_residual": lambda model: lt.patch_residual(model, FIT[:1]).to_frame(),
    "patch_paths": lambda model: lt.patch_paths(model, FIT[:1], "L1H0").to_frame(),
    "find_circuit": find_circuit,
    "inspect_head": inspect_head,
    "explore": explore,
    "generate": generate,
    "compress": compress,
    "cite": cite,
    "fit_support": lambda model: lt.fit_support(model, LABELLED).to_frame(),
    "record": lambda model: circuits.record(model, TOKENS, [NEURONS])[NEURONS],
    "patch_directions": patch_directions,
    "ablate_neurons": lambda model: logits(model, circuits.ablate_neurons(NEURONS, [1], noise(48))),
    "fit_probe": lambda model: (
        circuits.fit_probe(there(model, noise(40, 3)), noise(40, 1) > 0).weight
    ),
    "selectivity": lambda model: circuits.selectivity(
        there(model, noise(60, 3)), (noise(60, 1) > 0).long(), 1
    ),
    "phi": lambda model: maths.phi(
        *(there(model, noise(*shape)) for shape in [(2, 3, 4), (4, 1, 5), (2, 5, 6), (3, 6)])
    ),
    "spatial_contrast": lambda model: maths.spatial_contrast(
        *(there(model, x) for x in (noise(2, 3), torch.arange(3) > 1, torch.ones(2, 3) > 0))
    ),
    "measure": lambda model: transport.measure(
        attend(model)["blocks.1.attn.hook_pattern"][0].detach()
    ).to_frame(),
    "diagnose": lambda model: transport.diagnose(model, PROMPT, "so").to_frame(),
    "lc_auroc": lambda model: transport.lc_auroc(*(there(model, x) for x in RATED)),
    "lc_auroc_interval": lambda model: transport.lc_auroc_interval(
        *(there(model, x) for x in RATED)
    ),
    "transport.evaluate": lambda model: transport.evaluate(model, RESPONSES).to_frame()["method"],
}
RATED = (noise(40), torch.arange(40) % 2, torch.arange(40))
RESPONSES = [
    {"prompt": f"Say {i}.", "response": "so " * (1 + i % 4), "hallucinated": i % 2}
    for i in range(12)
]


def sudoku_calls(player):
    """For a Sudoku model, which is one of its own."""
    probes = sudoku.probe_board(player, n=20)
    puzzles = sudoku.make_puzzles(1, size=4)
    return [
        str(sudoku.solve(player, puzzles)),
        sudoku.evaluate(player, puzzles).to_frame(),
        sudoku.patch_units(player, probes, n=10).to_frame().shape,
        sudoku.analyse_heads(player, n=10).to_frame(),
        sudoku.logit_lens(player, n=10).to_frame(),
        sudoku.find_neurons(player, n=20).to_frame().shape,
    ]
