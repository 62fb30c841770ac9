"""The `circuit` command: find a circuit on half of a task's pairs, and test it on the others."""

from collections.abc import Mapping
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from typing import Any

from locos_tl.circuits.circuit import MAX_STEPS, Circuit, find_circuit
from locos_tl.circuits.patching import patch
from locos_tl.curves.curve import Curve
from locos_tl.data.built_in import TASKS, make_task
from locos_tl.data.reading import read_pairs, read_trials
from locos_tl.data.task import Task
from locos_tl.data.trials import as_jsonl
from locos_tl.errors import InputError, checked_seed, counted, one_of, whole_number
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
    "A pair is a clean prompt and a corrupted one. The metric is the answer's logit less a "
    "rival's, and the gap is how much of it the corruption takes away. An edge is what one part of "
    "the model (the embedding, a head or an MLP) writes into the input of a later one. A circuit "
    "is a set of edges. Its faithfulness is the share of the gap that is left when every other "
    "edge carries what it does on the corrupted prompt: 1 for all edges, and 0 for none."
)


def study(
    model: Model, fit: Task, held_out: Task, options: EdgeOptions, running: Mapping[str, Any]
) -> Findings:
    """Find a circuit on `fit`, and test it. `running` has keyword arguments for the experiments."""
    circuit = find_circuit(model, fit, edges=options.edges, steps=options.steps, **running)
    curve = circuit.curve(held_out, batch_size=running["batch_size"], progress=running["progress"])
    lengths = {len(pair.prompt.tokens) for pair in fit.pairs(Tokenizer(checked_view(model)))}
    lines_up = fit.items[0].positions or fit.items[0].trial or len(lengths) == 1
    at = None if lines_up else [-1]
    stream = patch(model, fit, over="resid", by_position=True, positions=at, **running)
    method = (
        f"{_TERMS} The edges were scored on {counted(len(fit), 'pair')}, by integrated gradients "
        f"at {counted(options.steps, 'point')}, and tested on {counted(len(held_out), 'other')}."
    )
    items = [method, curve.plot(), curve, circuit.plot(), circuit, stream.plot()]
    items += [Section("Every edge", [circuit.to_frame()]), Section("Pairs", [fit.to_frame()])]
    tables = stream.to_frame(), circuit.to_frame(), curve.to_frame()
    files = dict(zip(CIRCUIT.files, tables, strict=True))
    return Findings(
        files, [circuit, curve], [Section(CIRCUIT.title, items)], _sentences(circuit, curve)
    )


def _sentences(circuit: Circuit, curve: Curve) -> list[str]:
    points = curve.to_frame().set_index(["method", "edges"])[["faithfulness", "low", "high"]]
    ours, drawn = (with_interval(*points.loc[x, len(circuit)]) for x in ("circuit", "random"))
    edges = circuit.connected()
    strongest = [
        f"{edge.sender} → {edge.receiver}" + (f" ({edge.input})" if edge.input else "")
        for edge in edges[:5].itertuples()
    ]
    last = edges[(edges["receiver"] == "logits") & (edges["score"] > 0)]["sender"][:5]
    sentences = [
        f"On held-out pairs, a circuit of {counted(len(circuit), 'edge')} among "
        f"{counted(len(circuit.heads), 'head')} has a faithfulness of {ours}. As many random edges "
        f"have {drawn}.",
        f"Its strongest edges are {', '.join(strongest)}.",
    ]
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
    ("residual_by_position.csv", "circuit.csv", "faithfulness.csv"),
)


def run_circuit_job(out: Path, options: CircuitOptions) -> None:
    whole_number("--edges", options.edges, 1)
    whole_number("--steps", options.steps, 1, MAX_STEPS)
    Batching(options.batch_size)
    seed = checked_seed(options.seed)
    n = options.n if options.n is None else whole_number("--n", options.n, 2)
    sources = [name for name in ("task", "trials", "pairs") if getattr(options, name)]
    if len(sources) > 1:
        raise InputError(f"--{sources[0]} and --{sources[1]} both give the pairs: choose one.")
    if options.chat and not options.trials:
        raise InputError("--chat goes with --trials.")

    given: Any = (options.task or "inference").lower()
    content = given
    if options.pairs:
        given = read_pairs(options.pairs, read_options(options), n, seed)
        content = digest(repr([item[1:5] for item in given.items]))
    elif options.trials:
        given = read_trials(options.trials, n=n or 32, seed=seed, **asdict(read_options(options)))
        content = digest(as_jsonl(given))
    else:
        one_of("task", given, TASKS)

    settings = {"command": "circuit", **options.model_settings(), "pairs": content}
    settings |= {name: getattr(options, name) for name in ("edges", "steps", "n", "chat", "seed")}
    if options.pairs:
        settings = Earlier(out).with_its_pairs(settings, given)
    job = Job(out, partial(load_chosen, options), settings, CIRCUIT.files)
    if options.chat:
        given = given.as_chat(job.model)
    task = given if isinstance(given, Task) else make_task(job.model, given, n=n, seed=seed)
    task.pairs(job.tokenizer)  # none should wait for its turn to be refused

    lead = "Which parts of the model carry a behaviour, and do they carry it alone?"
    about = settings | job.about | {"pairs": task.data_name}
    report = Report(f"A circuit of {options.model_name}", lead, [], about)
    running = {"seed": seed, "batch_size": options.batch_size, "progress": options.progress}
    job.run([CIRCUIT], job.model, *task.split(), options, running, report=report)
