"""The `transport` command: from a file of labelled responses to a folder of results."""

from locos_tl.io.files import digest
from locos_tl.jobs.migrations import Earlier
from locos_tl.model.view.protocol import Model
from locos_tl.rankings.ranking import ranking_of
from locos_tl.runs.ledger import resumable
from locos_tl.runs.model_choice import ModelChoice
from locos_tl.runs.opening import Run
from locos_tl.runs.output import Output
from locos_tl.runs.report import Report, Section
from locos_tl.transport.diagnosis import diagnose, encode
from locos_tl.transport.evaluation import evaluate
from locos_tl.transport.examples import Example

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


def run_transport(
    examples: list[Example], choice: ModelChoice, seed: int, output: Output, progress: bool
) -> None:
    content = digest(repr([example[1:] for example in examples]))  # but for where each row is
    settings = {"command": "transport", **choice.recorded(), "examples": content, "seed": seed}
    run = Run(output, choice.load, settings, ["transport.csv", "examples.csv"])
    model = run.model
    lengths = [encode(run.tokenizer, x.prompt, x.response, x.where).length for x in examples]
    with run.claimed() as journal:
        with resumable(journal, Earlier(output.folder).inheritance("transport")):
            result = evaluate(model, examples, seed=seed, progress=progress)
        output.keep("transport.csv", result.to_frame())
        output.keep("examples.csv", result.examples)
        output.show(result)
        shortest = examples[lengths.index(min(lengths))]
        sections = [Section("Detection", [result, result.plot()]), _one_text(model, shortest)]
        title = f"Attention as transport in {choice.name}"
        output.publish(
            Report(title, _LEAD, sections, {**settings, **run.about}, findings=result.reading())
        )


def _one_text(model: Model, example: Example) -> Section:
    found = diagnose(model, example.prompt, example.response)
    ranked = ranking_of(found.scores("prefix_conductance"))
    items = [
        f"The shortest text: {example.prompt} {example.response}",
        found,
        found.plot(),
        found.plot("sink_mass"),
        "The heads with the least, the median and the greatest prefix conductance:",
        found.plot_landscape([ranked[-1], ranked[len(ranked) // 2], ranked[0]]),
    ]
    return Section("One text", items)
