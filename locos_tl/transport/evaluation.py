"""`evaluate`: from labelled responses to our features and published baselines, and their AUROC."""

import math
import re
from collections import defaultdict
from pathlib import Path
from typing import Any

import pandas as pd
import torch
from jaxtyping import Float
from torch import Tensor
from torch.nn.functional import pad

from locos_tl.errors import checked_seed
from locos_tl.io.sources import ReadOptions
from locos_tl.model import Hook, Model, Tokens
from locos_tl.model.running.batch import Batching
from locos_tl.model.view.hook_points import attention_hook, block_hook
from locos_tl.model.view.identity import describe
from locos_tl.model.view.model_view import ModelView
from locos_tl.model.view.undo import borrows_model
from locos_tl.runs.runner import Runner
from locos_tl.transport.detection import Detection
from locos_tl.transport.diagnosis import encode, observe
from locos_tl.transport.examples import read_examples, require_both_classes

Patterns = Float[Tensor, "head token token"]
Hidden = Float[Tensor, "token d_model"]

_TOP = 5  # Laplacian eigenvalues a head
_WINDOW = 16
_WINDOWS = 16

_MEASURES = ("sigma2", "conductance", "prefix_conductance", "asymmetry", "log kappa", "sink_mass")


def llm_check_attention(A: Patterns) -> Float[Tensor, " 1"]:
    """Σ over heads of the mean log A_ii. An underflowed weight counts as the least float."""
    diagonal = A.diagonal(dim1=-2, dim2=-1).clamp(min=torch.finfo(torch.float32).tiny)
    return diagonal.log().mean(-1).sum()[None]


def llm_check_hidden(Z: Hidden) -> Float[Tensor, " 1"]:
    """The mean log eigenvalue of ZZᵀ + 0.001 I, each token centred over its features."""
    Z = Z - Z.mean(-1, keepdim=True)
    values = torch.linalg.eigvalsh(Z @ Z.T if len(Z) <= Z.shape[1] else Z.T @ Z).clamp(min=0)
    return (pad(values, (len(Z) - len(values), 0)) + 1e-3).log().mean()[None]


def lap_eigvals(A: Patterns) -> Float[Tensor, " feature"]:
    """Each head's largest λ_j = Σ_i A_ij / (n − j) − A_jj; zeros make up for a very short text."""
    n = A.shape[-1]
    values = A.sum(-2) / torch.arange(n, 0, -1) - A.diagonal(dim1=-2, dim2=-1)
    return pad(values.topk(min(_TOP, n)).values, (0, max(0, _TOP - n))).flatten()


def eigentrack(Z: Hidden, response: int) -> Float[Tensor, " 12"]:
    """Features of covariances over windows that end in the response: three leading log eigenvalues,
    their two gaps and the spectrum's entropy. Each gives its mean and its deviation over the
    windows.
    """
    rows = []
    stride = max(1, math.ceil(response / _WINDOWS))
    for end in range(len(Z), len(Z) - response, -stride):
        window = Z[max(0, end - _WINDOW) : end]
        values = torch.linalg.svdvals(window - window.mean(0)).square() / len(window)
        values = pad(values, (0, 3)).clamp(min=1e-12)
        leading = values[:3].log()
        entropy = torch.special.entr(values / values.sum()).sum()
        rows.append(torch.cat([leading, -leading.diff(), entropy[None]]))
    deviation, mean = torch.std_mean(torch.stack(rows), dim=0, correction=0)
    return torch.cat([mean, deviation])


def features(view: ModelView, tokens: Tokens, response: int) -> dict[str, Tensor]:
    """Our measures and the baselines', from one pass."""
    parts = defaultdict(list)

    def attention(pattern: Tensor, hook: Any) -> None:
        A = pattern[0].cpu().float()
        parts["LLM-Check, attention"].append(llm_check_attention(A))
        parts["LapEigvals"].append(lap_eigvals(A))

    def hidden(residual: Tensor, hook: Any) -> None:
        view.require_finite(residual, "residual stream")
        Z = residual[0].cpu().double()
        parts["LLM-Check, hidden"].append(llm_check_hidden(Z))
        parts["EigenTrack-style"].append(eigentrack(Z, response))

    hooks: list[Hook] = [(attention_hook(i, "pattern"), attention) for i in view.attention_layers]
    hooks += [(block_hook(i, "resid_post"), hidden) for i in range(view.n_layers)]
    found = observe(view, tokens, hooks)
    found["log kappa"] = found["kappa"].log()
    grids = {name: found[name].double() for name in _MEASURES}
    ours = {}
    for name, grid in grids.items():
        ours[f"{name}, mean"] = grid.mean()[None]
        ours[f"{name}, sd"] = grid.std(correction=0)[None]
    ours["transport, fitted"] = torch.cat(
        [x for grid in grids.values() for x in torch.std_mean(grid, dim=1, correction=0)]
    )
    return ours | {name: torch.cat(parts[name]) for name in sorted(parts)}


@borrows_model
def evaluate(
    model: Model,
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
    examples = read_examples(source, ReadOptions(encoding, subset, split), n, checked_seed(seed))
    runner = Runner(model, seed, progress=progress)
    texts = [encode(runner.tokenizer, x.prompt, x.response, x.where) for x in examples]

    def measure(index: int, batching: Batching) -> dict[str, Tensor]:
        text = texts[index]
        return features(runner.view, text.tokens + text.forced, len(text.answer.tokens))

    results = runner.map("transport", texts, measure, inputs=lambda index: None)
    kept = [examples[index] for index in results]
    require_both_classes(kept, "What memory could hold")
    table = pd.DataFrame(
        {
            "question": pd.factorize(pd.Series([example.question for example in kept]))[0],
            "response": [example.response for example in kept],
            "hallucinated": [example.hallucinated for example in kept],
            "length": [len(texts[index].answer.tokens) for index in results],
        }
    )
    columns = {"length alone": torch.tensor(table[["length"]].to_numpy())}
    for name in next(iter(results.values())):
        rows = [torch.as_tensor(result[name], dtype=torch.float64) for result in results.values()]
        columns[name] = torch.stack(rows)
    data = Path(re.sub(r", (line|row|item|sheet) .*", "", examples[0].where)).name
    meta = {**describe(runner.view), "data": data, "seed": runner.seed, "notes": runner.notes}
    return Detection(columns, table, meta)
