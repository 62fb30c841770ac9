"""The `transport` command: from a file of labelled responses to a folder of results."""

from functools import partial
from pathlib import Path

from locos_tl.errors import checked_seed
from locos_tl.io.files import digest
from locos_tl.io.sources import read_options
from locos_tl.jobs.job import Findings, Job, Stage, load_chosen
from locos_tl.jobs.options import TransportOptions
from locos_tl.model import Model
from locos_tl.runs.folder import Report, Section
from locos_tl.transport.diagnosis import diagnose, encode
from locos_tl.transport.evaluation import evaluate
from locos_tl.transport.examples import Example, read_examples

_LEAD = (
    "Each response is teacher-forced, and every head's attention is measured as a transport "
    "between queries and keys. Hallucinated responses are often longer, and these measures move "
    "with length, so read the length-controlled (LC) AUROC beside that of length alone. AUROC is "
    "the chance that a hallucinated response scores above a right one. Conductance is how much "
    "attention crosses the narrowest cut between tokens; prefix conductance takes only the cuts "
    "between earlier and later tokens. sigma2 is the pattern's second singular value, kappa how "
    "unevenly the keys are attended to, and sink mass the share of attention on the first token. "
    "The other methods are published baselines. LLM-Check is the mean log of how much each token "
    "attends to itself, or the mean log eigenvalue of the tokens' hidden states. LapEigvals fits a "
    "classifier to the largest eigenvalues of each head's graph Laplacian. EigenTrack-style fits "
    "one to how the spectrum of the hidden states moves along the response."
)


def run_transport(out: Path, file: str, options: TransportOptions) -> None:
    seed = checked_seed(options.seed)
    examples = read_examples(file, read_options(options), options.n, seed)
    content = digest(repr([example[1:] for example in examples]))  # but for where each row is
    settings = {
        "command": "transport",
        **options.model_settings(),
        "examples": content,
        "seed": seed,
    }
    files = ("transport.csv", "examples.csv")
    job = Job(out, partial(load_chosen, options), settings, files)
    lengths = [encode(job.tokenizer, x.prompt, x.response, x.where).length for x in examples]
    shortest = examples[lengths.index(min(lengths))]

    def detect() -> Findings:
        result = evaluate(job.model, examples, seed=seed, progress=options.progress)
        tables = dict(zip(files, (result.to_frame(), result.examples), strict=True))
        sections = [Section("Detection", [result, result.plot()]), _one_text(job.model, shortest)]
        return Findings(tables, [result], sections, result.reading())

    report = Report(
        f"Attention as transport in {options.model_name}", _LEAD, [], settings | job.about
    )
    job.run([Stage("transport", "Detection", detect, files)], report=report)


def _one_text(model: Model, example: Example) -> Section:
    found = diagnose(model, example.prompt, example.response)
    ranked = found.scores("prefix_conductance").order
    items = [
        f"The shortest text: {example.prompt} {example.response}",
        found,
        found.plot(),
        found.plot("sink_mass"),
        "The heads with the least, the median and the greatest prefix conductance:",
        found.plot_landscape([ranked[-1], ranked[len(ranked) // 2], ranked[0]]),
    ]
    return Section("One text", items)
