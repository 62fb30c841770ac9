"""The `circuit` command: find a circuit on half of a task's pairs, and test it on the others."""

from collections.abc import Mapping
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from typing import Any

import pandas as pd

from locos_tl.circuits.circuit import Circuit
from locos_tl.circuits.finding import MAX_STEPS, find_circuit
from locos_tl.circuits.patching import patch
from locos_tl.curves.curve import Curve
from locos_tl.data.built_in_tasks import TASKS, make_task, sample_of
from locos_tl.data.pair import Pair
from locos_tl.data.pair_files import read_pairs
from locos_tl.data.reading import read_trials
from locos_tl.data.task import Task, checked_metric, in_brief
from locos_tl.data.trials import as_jsonl
from locos_tl.errors import (
    InputError,
    checked_seed,
    counted,
    first_few,
    one_of,
    picked,
    whole_number,
)
from locos_tl.io.display import with_interval
from locos_tl.io.files import digest
from locos_tl.io.sources import read_options
from locos_tl.jobs.job import Findings, Job, Stage, load_chosen
from locos_tl.jobs.migrations import Earlier
from locos_tl.jobs.options import CircuitOptions, EdgeOptions
from locos_tl.model import Model
from locos_tl.model.checking.self_check import checked_view
from locos_tl.model.running.batch import Batching
from locos_tl.model.text.tokenizer import Tokenizer
from locos_tl.runs.folder import Report, Section

_TERMS = (
    "A pair is a clean prompt and a corrupted one. The metric is {metric}, "
    "and the gap is how much of it the corruption takes away. An edge is what one part of "
    "the model (the embedding, a head or an MLP) writes into the input of a later one. A circuit "
    "is a set of edges. Its faithfulness is the share of the gap that is left when every other "
    "edge carries what it does on the corrupted prompt: 1 for all edges, and 0 for none. Errors on "
    "single pairs can cancel in it. They cannot in the KL divergence from the clean prediction, so "
    "the share of that which the circuit removes stands beside it."
)
_ROLES = (
    "A role is a group of heads that act at the same position, look at the same position from "
    "there, and push the metric the same way."
)


def study(
    model: Model, fit: Task, held_out: Task, options: EdgeOptions, running: Mapping[str, Any]
) -> Findings:
    """Find a circuit on `fit`, and test it. `running` has keyword arguments for the experiments."""
    how: dict[str, Any] = {"edges": options.edges, "steps": options.steps, "refine": options.refine}
    circuit = find_circuit(model, fit, **how, **running)
    curve = circuit.curve(held_out, batch_size=running["batch_size"], progress=running["progress"])
    pairs = fit.pairs(Tokenizer(checked_view(model)))
    lengths = {len(pair.prompt.tokens) for pair in pairs}
    lines_up = fit.items[0].positions or fit.items[0].trial or len(lengths) == 1
    at = None if lines_up else [-1]
    stream = patch(model, fit, over="resid", by_position=True, positions=at, **running)
    method = (
        f"{_TERMS.format(metric=fit.metric_in_words)} The edges were "
        f"scored on {counted(len(fit), 'pair')}, by integrated gradients at "
        f"{counted(options.steps, 'point')}{', and their ranking was trained' * options.refine}. "
        f"They were tested on {counted(len(held_out), 'other')}."
    )
    items = [_one_pair(fit, pairs[0]), circuit.plot(), _ROLES, circuit, method, curve.plot(), curve]
    every_edge = Section("Every edge", [circuit.plot(all_edges=True), circuit.to_frame()])
    items += [stream.plot(), every_edge, Section("Pairs", [fit.to_frame()])]
    results = circuit, stream.to_frame(), circuit.to_frame(), curve.to_frame()
    files = dict(zip(CIRCUIT.files, results, strict=True))
    sentences = _sentences(circuit, curve)
    return Findings(files, [circuit, curve], [Section(CIRCUIT.title, items)], sentences)


def _one_pair(task: Task, pair: Pair) -> pd.DataFrame:
    """The task's first pair, with its answers and the text at each named position."""
    item = task.items[0]
    rows = {"clean prompt": item.clean, "corrupted prompt": item.corrupted}
    rows |= {"answer": in_brief(item.answer), "rival": in_brief(item.rival)}
    pieces = pair.prompt.pieces()
    for name, positions in pair.named.items():
        rows[f"position {name}"] = "".join(pieces[at] for at in positions if at < len(pieces))
    return pd.DataFrame([x for x in rows.items() if x[1]], columns=["One pair", ""])


def _sentences(circuit: Circuit, curve: Curve) -> list[str]:
    points = curve.to_frame().set_index(["method", "edges"])

    def shown(method: str, metric: str) -> str:
        columns = [metric, f"{metric}_low", f"{metric}_high"]
        return with_interval(*points.loc[(method, len(circuit)), columns])

    sentences = [
        f"On held-out pairs, a circuit of {counted(len(circuit), 'edge')} among "
        f"{counted(len(circuit.heads), 'head')} has a faithfulness of "
        f"{shown('circuit', 'faithfulness')}, and removes {shown('circuit', 'kl_removed')} of the "
        f"KL divergence. All other edges have a faithfulness of {shown('circuit', 'complement')}, "
        f"and as many random ones {shown('random', 'faithfulness')}."
    ]
    for role in circuit.roles()[:1].itertuples():
        sentences.append(
            f"Its strongest role acts at {role.position}, and looks at {role.looks_at}: "
            f"{first_few(list(map(str, role.heads)))}."
        )
    edges = circuit.connected()
    last = edges[(edges["receiver"] == "logits") & (edges["score"] > 0)]["sender"][:5]
    if len(last):
        sentences.append(f"The answer is written mostly by {', '.join(last)}.")
    return sentences


def _study_alone(*arguments: Any) -> Findings:
    """The study as a command of its own, which prints its findings too."""
    findings = study(*arguments)
    return replace(findings, printed=[*findings.printed, " ".join(findings.sentences)])


CIRCUIT = Stage(
    "circuit",
    "The circuit",
    _study_alone,
    ("circuit.json", "residual_by_position.csv", "circuit.csv", "faithfulness.csv"),
)


def run_circuit_job(out: Path, options: CircuitOptions) -> None:
    whole_number("--edges", options.edges, 1)
    whole_number("--steps", options.steps, 1, MAX_STEPS)
    Batching(options.batch_size)
    seed = checked_seed(options.seed)
    metric = checked_metric(options.metric)
    n = options.n if options.n is None else whole_number("--n", options.n, 2)
    sources = [name for name in ("task", "trials", "pairs") if getattr(options, name)]
    if len(sources) > 1:
        raise InputError(f"--{sources[0]} and --{sources[1]} both give the pairs: choose one.")
    if options.chat and not options.trials:
        raise InputError("--chat goes with --trials.")

    given: Any = (options.task or "inference").lower()
    content = given
    if options.pairs:
        given = read_pairs(options.pairs, read_options(options), metric)
        given = given._replace(rows=picked(given.rows, sample_of(len(given.rows), n, seed)))
        ids = [row.ids for row in given.rows if row.ids]
        content = digest(repr([row[1:5] for row in given.rows] + ids + [*given.positions.items()]))
    elif options.trials:
        given = read_trials(options.trials, n=n or 32, seed=seed, **asdict(read_options(options)))
        content = digest(as_jsonl(given))
    else:
        one_of("task", given, TASKS)

    settings = {"command": "circuit", **options.model_settings(), "pairs": content}
    names = ("edges", "steps", "refine", "metric", "n", "chat", "seed")
    settings |= {name: getattr(options, name) for name in names}
    if options.pairs:
        settings = Earlier(out).with_its_pairs(settings, given.rows)
    job = Job(out, partial(load_chosen, options), settings, CIRCUIT.files, {"refine": False})
    if options.chat:
        given = given.as_chat(job.model)
    task = make_task(job.model, given, n=n, seed=seed, metric=metric)
    task.pairs(job.tokenizer)  # none should wait for its turn to be refused

    lead = "Which parts of the model carry a behaviour, and do they carry it alone?"
    about = settings | job.about | {"pairs": task.data_name}
    report = Report(f"A circuit of {options.model_name}", lead, [], about)
    running = {"seed": seed, "batch_size": options.batch_size, "progress": options.progress}
    job.run([CIRCUIT], job.model, *task.split(), options, running, report=report)
