"""`evaluate`: from labelled responses to our features and published baselines, and their AUROC."""

import math
import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
from jaxtyping import Bool, Float
from plotly.graph_objects import Figure
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from torch import Tensor
from torch.nn.functional import pad

from locos_tl.errors import checked_seed, counted
from locos_tl.io.display import Result, Summary, with_interval, with_origin
from locos_tl.io.sources import ReadOptions
from locos_tl.model import Hook, Model, Tokens
from locos_tl.model.running.batch import Batching
from locos_tl.model.view.hook_points import attention_hook, block_hook
from locos_tl.model.view.identity import describe
from locos_tl.model.view.model_view import ModelView
from locos_tl.model.view.undo import borrows_model
from locos_tl.plots import figures
from locos_tl.runs.runner import Runner
from locos_tl.transport.auroc import (
    auroc_interval,
    controlled_auroc,
    joint_intervals,
    length_bins,
    raw_auroc,
    resamples,
)
from locos_tl.transport.diagnosis import encode, observe
from locos_tl.transport.examples import FOLDS, read_examples, require_both_classes

Patterns = Float[Tensor, "head token token"]
Hidden = Float[Tensor, "token d_model"]
Features = Float[Tensor, "item feature"]

FITTED = ("transport, fitted", "LapEigvals", "EigenTrack-style")  # the rest use one column each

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


def folds(
    questions: Sequence[Any], labels: Bool[Tensor, " item"], seed: int
) -> list[Bool[Tensor, " item"]]:
    """Held-out sets. Questions are dealt out by class, so every training set has both."""
    shares = pd.Series(labels.tolist()).groupby(list(questions), sort=False).mean()
    order = shares.sample(frac=1, random_state=seed).sort_values(kind="stable").index
    fold_of = {question: place % FOLDS for place, question in enumerate(order)}
    dealt = torch.tensor([fold_of[question] for question in questions])
    return [dealt == fold for fold in dealt.unique()]


def _polarity(signs: Tensor) -> str:
    """How hallucinations score, if the folds agree on it."""
    if len(signs.unique()) > 1:
        return "mixed"
    return {1: "higher", -1: "lower", 0: "none"}[int(signs[0])]


class Detection(Result):
    """The result of `evaluate`: every method's AUROC, raw and with length controlled.

    Attributes:
        examples: A row a response: `question, hallucinated, length` in tokens, and each method's
            score (for a fitted one, from the folds that did not see it).
        meta: The model and the settings.
    """

    def __init__(
        self, features: Mapping[str, Features], examples: pd.DataFrame, meta: Mapping[str, Any]
    ) -> None:
        self.examples = examples
        self.meta = dict(meta)
        self._labels = torch.tensor(examples["hallucinated"].tolist())
        self._lengths = torch.tensor(examples["length"].tolist()).double()
        self._folds = folds(examples["question"].tolist(), self._labels, meta["seed"])
        weights = resamples(examples["question"], meta["seed"])
        judged = [self._judge(name, x.double(), weights) for name, x in features.items()]
        self._frame = pd.DataFrame([row for row, _ in judged])
        resampled = torch.stack([values for _, values in judged])
        joint = joint_intervals(resampled, examples["question"].nunique())
        self._frame[["lc_joint_low", "lc_joint_high"]] = joint.numpy()

    def _auroc(self, controlled: bool, x: Tensor, signs: Tensor, weights: Tensor) -> Tensor:
        if controlled:
            return controlled_auroc(x, self._labels, self._lengths, weights, signs)
        return raw_auroc((x - x.median()) * signs, self._labels, weights)

    def _judge(self, name: str, x: Features, weights: Tensor) -> tuple[dict[str, Any], Tensor]:
        """A method's row, and its LC-AUROC followed by that of each resample."""
        row: dict[str, Any] = {"method": name}
        fitted = (self._fit(x), torch.ones(len(x))) if name in FITTED else None
        for prefix, controlled in (("", False), ("lc_", True)):
            scores, signs = fitted or self._choose(x, controlled)
            self.examples[name] = self.examples.get(name, scores.numpy())
            values = self._auroc(controlled, scores, signs, weights)
            low, high = auroc_interval(values, self.examples["question"].nunique())
            found = {
                "auroc": float(values[0]),
                "low": low,
                "high": high,
                "polarity": "fitted" if fitted else _polarity(signs),
            }
            row |= {prefix + key: value for key, value in found.items()}
        return row, values

    def _choose(self, x: Features, controlled: bool) -> tuple[Tensor, Tensor]:
        """For each fold, the column and the sign that do best on the other folds."""
        if x.shape[1] > 1:
            x = (x - x.mean(0)) / x.std(0).clamp(min=1e-12)
        scores = torch.zeros(len(x)).double()
        signs = torch.zeros_like(scores)
        training = (~torch.stack(self._folds)).double()
        unturned = torch.ones_like(scores)
        aurocs = [self._auroc(controlled, column, unturned, training) for column in x.T]
        edges = torch.stack(aurocs) - 0.5
        for held_out, edge in zip(self._folds, edges.nan_to_num().T, strict=True):
            best = edge.abs().argmax()
            scores[held_out] = x[held_out, best]
            signs[held_out] = edge[best].sign()
        return scores, signs

    def _fit(self, x: Features) -> Tensor:
        scores = np.zeros(len(x))
        for held_out in self._folds:
            regression = LogisticRegression(class_weight="balanced", max_iter=2000)
            classifier = make_pipeline(StandardScaler(), regression)
            classifier.fit(x[~held_out].numpy(), self._labels[~held_out].numpy())
            scores[held_out.numpy()] = classifier.decision_function(x[held_out].numpy())
        return torch.from_numpy(scores)

    def to_frame(self) -> pd.DataFrame:
        """A table with a row for each method: `auroc, low, high, polarity`, and the same with the
        prefix `lc_`.

        The polarity says whether hallucinations score "higher" or "lower" in the training folds,
        or that these disagree ("mixed"). The 95% intervals resample questions.
        `lc_joint_low` and `lc_joint_high` hold for all methods at once: quote them for a method
        that you picked because it did best.
        """
        return self._frame.copy()

    @property
    def pairs(self) -> dict[str, int]:
        """How many pairs of a right and a hallucinated response there are, in `all` and within a
        length bin (`controlled`); and for how many `questions` both lie in one bin."""
        questions = set()
        controlled = 0
        for members in length_bins(self._lengths):
            rows = self.examples.iloc[members.tolist()]
            right = rows.loc[~rows["hallucinated"], "question"]
            wrong = rows.loc[rows["hallucinated"], "question"]
            controlled += len(right) * len(wrong)
            questions |= set(right) & set(wrong)
        everything = int(self._labels.sum() * (~self._labels).sum())
        return {"all": everything, "controlled": controlled, "questions": len(questions)}

    @with_origin
    def plot(self) -> Figure:
        """Each method's AUROC before and after the length control."""
        rows = []
        for series, prefix in (("raw", ""), ("length-controlled", "lc_")):
            columns = ["method", f"{prefix}auroc", f"{prefix}low", f"{prefix}high"]
            rows += [(series, *row) for row in self._ranked()[columns].to_numpy().tolist()]
        subtitle = "Bars: 95% intervals over questions. The line is chance"
        return figures.dots(
            pd.DataFrame(rows), "Detecting hallucinations", subtitle, "AUROC", level=0.5
        )

    def reading(self) -> list[str]:
        """Sentences on which methods beat chance once length is controlled."""
        frame = self._ranked().set_index("method")
        sentences = []
        if "length alone" in frame.index:
            length = with_interval(*frame.loc["length alone", ["auroc", "low", "high"]])
            sentences.append(f"Length alone has an AUROC of {length}, where 0.5 is chance.")
        others = frame.drop("length alone", errors="ignore")
        better = others[others["lc_joint_low"] > 0.5]
        pairs = self.pairs
        controlled = (
            f"With length controlled, which leaves {pairs['controlled']:,} of {pairs['all']:,} "
            "pairs of a right and a hallucinated response,"
        )
        if not len(better):
            return [
                *sentences,
                f"{controlled} none of {len(others)} methods is clearly above chance.",
            ]
        verb = "is" if len(better) == 1 else "are"
        listed = [
            f"{name} {with_interval(x.lc_auroc, x.lc_joint_low, x.lc_joint_high)}"
            for name, x in better.iterrows()
        ]
        sentences.append(
            f"{controlled} {len(better)} of {len(others)} methods {verb} above chance: "
            f"{'; '.join(listed)}. These intervals allow for picking the best. For the other "
            "methods it is unclear, or they are below chance."
        )
        return sentences

    def _ranked(self) -> pd.DataFrame:
        return self._frame.sort_values("lc_auroc", ascending=False, kind="stable")

    def _summary(self) -> Summary:
        rows = [
            (
                r.method,
                with_interval(r.auroc, r.low, r.high),
                r.polarity,
                with_interval(r.lc_auroc, r.lc_low, r.lc_high),
                "" if pd.isna(r.lc_auroc) else f"[{r.lc_joint_low:.2f}, {r.lc_joint_high:.2f}]",
                r.lc_polarity,
            )
            for r in self._ranked().itertuples()
        ]
        pairs = self.pairs
        lengths = self.examples.groupby("hallucinated")["length"].mean()
        notes = [
            f"Right responses average {lengths[False]:.1f} tokens, and hallucinated ones "
            f"{lengths[True]:.1f}. The length control keeps {pairs['controlled']:,} of "
            f"{pairs['all']:,} pairs, and both responses of "
            f"{counted(pairs['questions'], 'question')} share a bin.",
            "polarity: how hallucinations score in the training folds. joint: an interval for the "
            "LC-AUROC that holds for all methods at once, and so allows for picking the best.",
        ]
        if not pairs["controlled"]:
            notes.append("No length bin holds both classes, so LC-AUROC is undefined.")
        title = f"Detecting hallucinations in {len(self.examples)} responses [95% interval]"
        columns = ["method", "AUROC", "polarity", "LC-AUROC", "joint", "LC polarity"]
        return Summary(title, pd.DataFrame(rows, columns=columns), notes + self.meta["notes"])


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
