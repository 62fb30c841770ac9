"""Does `.support` tell unsupported sentences? `python benchmarks/support_quality.py DATA_FOLDER`.

DATA_FOLDER holds the public files that docs/results.md names. The model reads other models' replies
in RAGTruth. Every sentence is scored by a probe that was fitted on other sources, and on inferred
answers. `--save` writes the probe of them all, which is the bundled one. A repeated run resumes.
"""

import argparse
import random
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from common import MODEL
from sklearn.metrics import precision_score, recall_score, roc_auc_score

import locos_tl as lt
from locos_tl.citing.cite import CiteOptions, Citer, chosen_heads
from locos_tl.citing.fitting import (
    Statements,
    fitted,
    folds,
    read_labelled,
    read_statements,
    regression,
)
from locos_tl.citing.sources import sourced
from locos_tl.citing.support import LEAST_SHARE, NEXT_TO_NOTHING
from locos_tl.io.display import with_interval
from locos_tl.model import Model
from locos_tl.model.checking.self_check import checked_view
from locos_tl.model.running.batch import Batching
from locos_tl.model.text.tokenizer import Tokenizer
from locos_tl.model.view.identity import describe
from locos_tl.model.view.undo import borrowed
from locos_tl.runs.ledger import Journal, resumable
from locos_tl.runs.runner import Runner

RESAMPLES = 1000
_SET = 10**6  # between the numbers of two sets' sources


def inferred_answers(model: Model, half: int) -> Statements:
    """One-word answers to our own task, after a plain prompt: the right one, and another fact's.

    RAGTruth has none like them, and a probe that has seen none marks most of the right ones.
    """
    view = checked_view(model)
    citer = Citer(Tokenizer(view), chosen_heads(view, None), CiteOptions())
    trials = lt.make_trials(model, n=240, lengths=[96, 160], rival=True).split()[half]
    facts = list(dict.fromkeys(trial.meta["fact"] for trial in trials))
    rng = random.Random(0)
    rows = []
    for trial in trials:
        others = [x.answers[0] for x in trials if x.meta["relation"] != trial.meta["relation"]]
        asked, _ = sourced(trial.prompt, None, trial.context_span)
        for answer, is_right in ((trial.answers[0], True), (rng.choice(others), False)):
            request = citer.request("The prompt", asked, answer, as_written=False)
            with borrowed(model):
                cited, trace = citer.cite(request, Batching())
            [features] = trace.evidence.features(cited["statements"][:1])
            [share] = trace.evidence.share(cited["statements"][:1])
            rows.append((features.numpy(), share, is_right, facts.index(trial.meta["fact"])))
    return Statements(*map(np.array, zip(*rows, strict=True)))


def scored(fit: Statements, new: Statements) -> pd.DataFrame:
    """Each method's score for the new statements, and whether they are marked."""
    n_heads = (fit.features.shape[1] - 2) // 2
    table = {"word overlap": -new.features[:, -1], "log-probability": new.features[:, -2]}
    table["share"] = new.shares
    for name, first in (("Lookback Lens", n_heads), ("φ by head", 0)):
        own = slice(first, first + n_heads)
        probe = regression().fit(fit.features[:, own], fit.supported)
        table[name] = probe.predict_proba(new.features[:, own])[:, 1]
    probe = fitted(fit, {})
    table["probe"] = probe(torch.tensor(new.features).float()).numpy()
    table["probe marks"] = table["probe"] < probe.threshold
    table["cite marks"] = table["probe marks"] | (new.shares < NEXT_TO_NOTHING)
    table["share marks"] = new.shares < LEAST_SHARE
    return pd.DataFrame(table | {"supported": new.supported, "context": new.contexts})


def report(name: str, table: pd.DataFrame) -> None:
    """The intervals resample whole sources, the same ones for every method."""
    members = list(table.groupby("context").indices.values())
    draws = np.random.default_rng(0).integers(len(members), size=(RESAMPLES, len(members)))
    samples = [np.arange(len(table))] + [np.concatenate([members[i] for i in x]) for x in draws]
    supported = table["supported"].to_numpy()

    def resampled(metric: Callable[..., float], truth: np.ndarray, column: str) -> np.ndarray:
        values = table[column].to_numpy()
        return np.array([metric(truth[rows], values[rows]) for rows in samples])

    def shown(values: np.ndarray) -> str:
        return with_interval(values[0], *np.quantile(values[1:], [0.025, 0.975]))

    aurocs = {method: resampled(roc_auc_score, supported, method) for method in table.columns[:6]}
    rows = {}
    for method, own in aurocs.items():
        rows[method] = {"AUROC": shown(own)}
        for rival in ("word overlap", "Lookback Lens"):
            rows[method][f"over {rival}"] = shown(own - aurocs[rival])
    counts = f"{len(members)} sources, {len(table)} sentences, {(~supported).sum()} unsupported"
    print(f"\n{name}: {counts}", pd.DataFrame(rows).T.to_string(), sep="\n")
    for mark in ("cite marks", "probe marks", "share marks"):
        precision = resampled(partial(precision_score, zero_division=0), ~supported, mark)
        recall = resampled(recall_score, ~supported, mark)
        print(
            f"{mark} {table[mark].mean():.2f}: precision {shown(precision)}, recall {shown(recall)}"
        )


def main(options: argparse.Namespace) -> None:
    model = lt.load(options.model, dtype=options.dtype)
    view = checked_view(model)
    sets = []
    for file in ("ragtruth_qa_100.jsonl", "ragtruth_summary_50.jsonl"):
        replies = read_labelled(options.data / file)[1][: options.n]
        with resumable(Journal(options.out / file, 0), None):
            sets.append(read_statements(Runner(model, batch_size=6), replies))
    sets.append(inferred_answers(model, 0))
    sets = [one._replace(contexts=one.contexts + _SET * i) for i, one in enumerate(sets)]
    every = Statements(*map(np.concatenate, zip(*sets, strict=True)))
    table = pd.concat([scored(every.only(fit), every.only(new)) for fit, new in folds(every)])
    for number, name in enumerate(["QA", "Summaries"]):
        report(name, table[table["context"] // _SET == number])
    report("Inferred answers, of other facts", scored(every, inferred_answers(model, 1)))
    if options.save:
        meta = {**describe(view), "shape": list(view.shape)}
        meta["data"] = "150 sources of RAGTruth (Niu et al., 2024), and 120 built-in trials"
        fitted(every, meta).save(options.save)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--dtype", default="float32")
    parser.add_argument("--n", type=int, help="replies a set, if not all")
    parser.add_argument("--out", type=Path, default=Path("support-quality"))
    parser.add_argument("--save", type=Path, help="for the probe")
    main(parser.parse_args())
