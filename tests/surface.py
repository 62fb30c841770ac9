"""The public surface as data: names, arguments, attributes, frame columns and flags.

`python tests/surface.py FILE` writes today's. A release's is kept in `samples/`, and
`test_promises.py` holds every later release to it.
"""

import inspect
import json
import sys
import tempfile
import warnings
from pathlib import Path

import pandas as pd
import tiny
import torch
import typer
from cases import FIT, HELD_OUT

import locos_tl as lt
from locos_tl.cli.main import app

RESPONSES = [
    {"prompt": f"Question {i // 2}?", "response": "z" * (i % 3 + 1), "label": i % 2}
    for i in range(8)
]


def arguments(function):
    """Each parameter's name, kind and default."""
    listed = []
    for parameter in inspect.signature(function).parameters.values():
        required = parameter.default is parameter.empty
        default = "required" if required else repr(parameter.default)
        listed.append([parameter.name, parameter.kind.name, default])
    return listed


def functions():
    found = {}
    for module in (lt, lt.maths, lt.circuits, lt.transport, lt.sudoku):
        for name in module.__all__:
            if name != "Capture":  # a detector is given one, and never makes one
                found[f"{module.__name__}.{name}"] = arguments(getattr(module, name))
    return found


def retrieval_results(model):
    captures = []

    def keep(capture):
        captures.append(capture)
        return capture.phi.sum(-1)

    scores = lt.score_heads(model, FIT, methods=["locos", keep], teacher_force=True)
    locos = scores["locos"]
    sweep = {"k": [1], "mode": "zero", "max_new_tokens": 1}
    tasks = {"other": HELD_OUT[:2]}
    return {
        "Head": lt.Head(0, 0),
        "Trial": FIT[0],
        "Trials": lt.Trials(FIT),
        "Capture": captures[0],
        "TunedLens": lt.TunedLens(torch.zeros(3, 32, 32), torch.zeros(3, 32)),
        "score_heads": scores,
        "HeadScores": locos,
        "HeadScores by KV group": locos.by_kv_group(),
        "compare": lt.compare(scores),
        "attribute": lt.attribute(model, FIT[0]),
        "ablate": lt.ablate(model, "L0H0", mode="zero"),
        "ablation_curve": lt.ablation_curve(model, HELD_OUT, locos, **sweep),
        "specificity": lt.specificity(model, HELD_OUT, locos, tasks=tasks, **sweep),
        "cache_curve": lt.cache_curve(model, HELD_OUT, locos, keep=[0.5], max_new_tokens=1),
        "direct_path_check": lt.direct_path_check(model, FIT[:2]),
        "patch_heads": lt.patch_heads(model, FIT[:2]),
        "patch_residual": lt.patch_residual(model, FIT[:2]),
        "patch_paths": lt.patch_paths(model, FIT[:2], "L0H0"),
    }


def study_results(model):
    player = lt.sudoku.load_model(device="cpu")
    probes = lt.sudoku.probe_board(player, n=10)
    return {
        "fit_probe": lt.circuits.fit_probe(torch.eye(2), torch.eye(2).bool()),
        "measure": lt.transport.measure(torch.eye(3)),
        "diagnose": lt.transport.diagnose(model, "It rained.", "Yes"),
        "transport.evaluate": lt.transport.evaluate(model, RESPONSES),
        "sudoku.evaluate": lt.sudoku.evaluate(player, lt.sudoku.make_puzzles(2)),
        "probe_board": probes,
        "patch_units": lt.sudoku.patch_units(player, probes, n=10),
        "analyse_heads": lt.sudoku.analyse_heads(player, n=10),
        "logit_lens": lt.sudoku.logit_lens(player, n=10),
        "find_neurons": lt.sudoku.find_neurons(player, n=10),
    }


def member(result, name):
    """A method's arguments, a frame's columns, a `meta`'s keys; nothing for other attributes."""
    value = getattr(result, name)
    described = {}
    if inspect.ismethod(value):
        described["arguments"] = arguments(value)
        if "DataFrame" in str(inspect.signature(value).return_annotation):
            value = value(*{"contrast": ["L0H0"], "test": ["locos", "random"]}.get(name, []))
    if isinstance(value, pd.DataFrame):
        described["columns"] = [str(column) for column in value.columns]
    if name == "meta":
        described["keys"] = sorted(value)
    return described


def members(result):
    return {name: member(result, name) for name in dir(result) if not name.startswith("_")}


def flags(command, path):
    """Every command's options and arguments, with their defaults."""
    options = {}
    for parameter in command.params:
        for flag in parameter.opts:
            options[flag] = str(parameter.default)
    found = {path: options}
    for name, subcommand in getattr(command, "commands", {}).items():
        found |= flags(subcommand, f"{path} {name}")
    return found


def surface(model):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        results = retrieval_results(model) | study_results(model)
        return {
            "functions": functions(),
            "results": {name: members(result) for name, result in results.items()},
            "commands": flags(typer.main.get_command(app), "locos-tl"),
        }


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        found = surface(lt.load(tiny.save(folder, "llama"), device="cpu"))
    lines = []
    for part, entries in found.items():
        lines += [json.dumps([part, name, entry]) for name, entry in entries.items()]
    Path(sys.argv[1]).write_text("\n".join(lines) + "\n")
