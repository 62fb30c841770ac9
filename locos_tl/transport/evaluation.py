"""From labelled responses to features and their AUROC, in a notebook or as a command."""

from collections import defaultdict
from collections.abc import Iterator
from hashlib import sha256
from typing import Any

import pandas as pd
import torch
from torch import Tensor

from locos_tl.errors import whole_number
from locos_tl.model.check import connect
from locos_tl.model.network import Network, attention_hook
from locos_tl.model.stream import Plan, Tokens, require_finite
from locos_tl.model.text import Codec
from locos_tl.runs.launch import Launch
from locos_tl.runs.report import Section
from locos_tl.runs.runner import Cell, Work, report_out_of_memory
from locos_tl.transport import baselines
from locos_tl.transport.detection import Detection
from locos_tl.transport.diagnosis import diagnose, encode, observe
from locos_tl.transport.examples import Example, read_examples, require_both_classes

_MEASURES = ("sigma2", "conductance", "prefix_conductance", "asymmetry", "log kappa", "sink_mass")
_LEAD = (
    "Each response is teacher-forced, and every head's attention is measured as a transport "
    "between queries and keys. Hallucinated responses are often longer, and these measures move "
    "with length, so read the length-controlled AUROC beside that of length alone."
)


def features(net: Network, tokens: Tokens, response: int) -> dict[str, Tensor]:
    """Our measures and the baselines', from one pass."""
    parts = defaultdict(list)

    def attention(pattern: Tensor, hook: Any) -> None:
        A = pattern[0].cpu().float()
        parts["LLM-Check, attention"].append(baselines.llm_check_attention(A))
        parts["LapEigvals"].append(baselines.lap_eigvals(A))

    def hidden(residual: Tensor, hook: Any) -> None:
        require_finite(net, residual, "residual stream")
        Z = residual[0].cpu().double()
        parts["LLM-Check, hidden"].append(baselines.llm_check_hidden(Z))
        parts["EigenTrack-style"].append(baselines.eigentrack(Z, response))

    layers = range(net.n_layers)
    hooks = [(attention_hook(i, "pattern"), attention) for i in layers]
    found = observe(
        net, tokens, [*hooks, *((f"blocks.{i}.hook_resid_post", hidden) for i in layers)]
    )
    found["log kappa"] = found["kappa"].log()
    grids = {name: found[name].double() for name in _MEASURES}
    ours = {}
    for name, grid in grids.items():
        ours[f"{name}, mean"], ours[f"{name}, sd"] = grid.mean()[None], grid.std(correction=0)[None]
    ours["transport, fitted"] = torch.cat(
        [x for grid in grids.values() for x in torch.std_mean(grid, dim=1, correction=0)]
    )
    return ours | {name: torch.cat(parts[name]) for name in sorted(parts)}


def _detect(
    net: Network, examples: list[Example], texts: list[tuple[list[int], int]], seed: int, work: Work
) -> Detection:
    def compute(cells: list[Cell], plan: Plan) -> Iterator[dict[Cell, Any]]:
        for cell in cells:
            yield {cell: features(net, *texts[cell[0]])}

    done = work.run("transport", net, [tokens for tokens, _ in texts], compute)
    notes = report_out_of_memory(
        [x.where for i, x in enumerate(examples) if (i, "") not in done], len(examples)
    )
    kept = sorted(index for index, _ in done)
    require_both_classes([examples[i] for i in kept], "What memory could hold")
    table = pd.DataFrame(
        {
            "question": pd.factorize(pd.Series([examples[i].question for i in kept]))[0],
            "response": [examples[i].response for i in kept],
            "hallucinated": [examples[i].hallucinated for i in kept],
            "length": [texts[i][1] for i in kept],
        }
    )
    columns = {"length alone": torch.tensor(table[["length"]].to_numpy())}
    for name in done[kept[0], ""]:
        columns[name] = torch.stack(
            [torch.as_tensor(done[i, ""][name], dtype=torch.float64) for i in kept]
        )
    return Detection(columns, table, net.describe() | {"seed": seed, "notes": notes})


def _encoded(net: Network, examples: list[Example]) -> list[tuple[list[int], int]]:
    codec = Codec(net)
    return [encode(codec, x.prompt, x.response, x.where) for x in examples]


def evaluate(
    model: Any,
    source: Any,
    *,
    n: int | None = None,
    seed: int = 0,
    encoding: str | None = None,
    subset: str | None = None,
    split: str | None = None,
    progress: bool = True,
) -> Detection:
    """Raw and length-controlled AUROC of our measures, four baselines and length alone.

    Args:
        source: HaluEval, MedHallu, or rows of `prompt, response, label` with 1 for hallucinated;
            in any form that `read_trials` takes.
        n: Keep a seeded sample of this many questions.
    """
    examples = read_examples(source, encoding, subset, split, n, whole_number("seed", seed))
    net = connect(model)
    return _detect(net, examples, _encoded(net, examples), seed, Work(progress=progress))


def run_job(
    launch: Launch,
    source: str,
    model: str,
    revision: str | None,
    dtype: str,
    n: int | None,
    seed: int,
    **reading: Any,
) -> None:
    examples = read_examples(source, n=n, seed=whole_number("seed", seed), **reading)
    digest = sha256(repr([example[1:] for example in examples]).encode()).hexdigest()[:12]
    settings = {
        "command": "transport",
        "model": model,
        "revision": revision,
        "dtype": dtype,
        "examples": digest,
        "seed": seed,
    }
    folder = launch.folder(settings, ["transport.csv", "examples.csv"])
    net = connect(launch.load(model, revision, dtype))
    texts, about = _encoded(net, examples), net.describe()
    with folder.claimed({"weights": about["fingerprint"]}):
        result = _detect(net, examples, texts, seed, launch.work(folder))
        launch.keep("transport.csv", result.to_frame())
        launch.keep("examples.csv", result.examples)
        launch.show(result)
        shortest = examples[min(range(len(texts)), key=lambda i: len(texts[i][0]))]
        one = diagnose(net.model, shortest.prompt, shortest.response)
        ranked = one.scores("prefix_conductance")._ranking()
        heads = [ranked[-1], ranked[len(ranked) // 2], ranked[0]]
        text = f"The shortest text: {shortest.prompt} {shortest.response}"
        sections = [
            Section("Detection", [result, result.plot()]),
            Section(
                "One text",
                [
                    text,
                    one,
                    one.plot(),
                    one.plot("sink_mass"),
                    "The heads with the least, the median and the greatest prefix conductance:",
                    one.plot_landscape(heads),
                ],
            ),
        ]
        launch.report(f"Attention as transport in {model}", _LEAD, sections, settings | about)
