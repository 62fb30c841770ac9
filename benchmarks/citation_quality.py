"""How good are the citations? `python benchmarks/citation_quality.py STUDY DATA_FOLDER`.

DATA_FOLDER holds the public files that docs/results.md names. Each set is split in two: defaults
were chosen on the first part, and the second is reported.
"""

import argparse
import random
import re
import time
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from common import MODEL
from sklearn.linear_model import Lasso
from sklearn.preprocessing import StandardScaler
from tqdm import tqdm

import locos_tl as lt
from locos_tl.citing.citations import Citations
from locos_tl.citing.sources import source_spans
from locos_tl.curves.curve import rows_of
from locos_tl.curves.design import difference, estimate
from locos_tl.data.trials import group_names
from locos_tl.heads import Marks
from locos_tl.io.display import with_interval
from locos_tl.io.text import without
from locos_tl.model import Model
from locos_tl.model.checking.self_check import checked_view
from locos_tl.model.running.batch import Batching
from locos_tl.model.running.decode import prefill
from locos_tl.model.text.tokenizer import Tokenizer
from locos_tl.scoring.tracing import sum_by_span

Removed = frozenset[int]


class Question:
    """A trial with its expected answer as the reply."""

    def __init__(self, model: Model, trial: lt.Trial) -> None:
        self.model = model
        self.tokenizer = Tokenizer(checked_view(model))
        self.trial = trial
        self.reply = f" {trial.answers[0]}"
        self.sources = source_spans(trial.prompt, trial.context_span)
        self.known: dict[Removed, float] = {}

    def is_true(self, source: int) -> bool:
        start, end = self.sources[source]
        return any(start < high and end > low for low, high in self.trial.spans)

    def log_probabilities(self, removals: list[Removed]) -> np.ndarray:
        """Of the reply. Each prompt is read once, and after the one that is most like it."""
        answer = self.tokenizer.encode_reply(self.trial.prompt, self.reply).tokens
        prompts = {}
        for removed in set(removals) - set(self.known):
            text = without(self.trial.prompt, [self.sources[index] for index in removed])
            prompts[removed] = self.tokenizer.encode(text).tokens
        last = None
        for removed, tokens in sorted(prompts.items(), key=lambda item: item[1]):
            how = {"after": last, "room": len(answer)}
            [cached] = prefill(
                self.tokenizer.view, Batching(), [tokens[:-1]], [Marks(len(tokens))], **how
            )
            logits = cached.feed([[tokens[-1], *answer[:-1]]], range(len(answer)))[0]
            self.known[removed] = float(logits.log_softmax(-1)[range(len(answer)), answer].sum())
            last = (tokens[:-1], cached)
        return np.array([self.known[removed] for removed in removals])

    def citations(self, **options: object) -> Citations:
        return lt.cite(self.model, self.trial.prompt, self.reply, context=self.sources, **options)

    def cite(self, **options: object) -> np.ndarray:
        return self.citations(**options).scores.sum(0).numpy()

    def is_marked_unsupported(self) -> bool:
        """A false alarm, as the reply is the right answer."""
        return not all(self.citations().cited)

    def attention(self) -> np.ndarray:
        def by_source(c: lt.Capture) -> torch.Tensor:
            mass.append(c.pattern.sum((0, 1, 2)))
            return c.pattern.sum(-1)

        mass: list[torch.Tensor] = []
        lt.score_heads(
            self.model, [self.trial], methods=by_source, teacher_force=True, progress=False
        )
        mass[0][0] = 0  # the sink
        return sum_by_span(mass[0], self.tokenizer.encode(self.trial.prompt), self.sources).numpy()

    def word_overlap(self) -> np.ndarray:
        words = set(re.findall(r"\w+", self.reply.casefold()))
        texts = [self.trial.prompt[start:end].casefold() for start, end in self.sources]
        return np.array([len(words & set(re.findall(r"\w+", text))) for text in texts])

    def leave_one_out(self) -> np.ndarray:
        return -self.log_probabilities([frozenset([i]) for i in range(len(self.sources))])

    def context_cite(self) -> np.ndarray:
        """A Lasso from 64 random ablations to the logit of the reply's probability, per token."""
        kept = np.random.default_rng(0).random((64, len(self.sources))) < 0.5
        logs = self.log_probabilities([frozenset(np.flatnonzero(~row).tolist()) for row in kept])
        n_tokens = len(self.tokenizer.encode_reply(self.trial.prompt, self.reply).tokens)
        logits = (logs - np.log(-np.expm1(logs.clip(max=-1e-9)))) / n_tokens
        scaler = StandardScaler().fit(kept)
        return Lasso(alpha=0.01).fit(scaler.transform(kept), logits).coef_ / scaler.scale_


def _sets(model: Model, data: Path) -> dict[str, lt.Trials]:
    return {
        "XQuAD": lt.read_trials(data / "xquad_en.json", n=120),
        "inferred": lt.make_trials(model, n=60, lengths=[96], rival=True),
    }


def _judged(question: Question, method: Callable[[Question], np.ndarray]) -> dict[str, float]:
    start = time.process_time()
    scores = method(question)
    seconds = time.process_time() - start
    best = np.flatnonzero(scores == scores.max())
    order = np.lexsort((np.random.default_rng(0).random(len(scores)), -scores)).tolist()
    whole, *rest = question.log_probabilities([frozenset(order[:k]) for k in (0, 1, 2)])
    first = np.mean([question.is_true(source) for source in best])
    return {
        "first": first,
        "drop 1": whole - rest[0],
        "drop 2": whole - rest[1],
        "seconds": seconds,
    }


def compare(model: Model, options: argparse.Namespace) -> None:
    methods = {"cite": Question.cite, "cite, gradient": lambda q: q.cite(gradient=True)}
    if options.study == "choose":
        heads = lt.score_heads(model, lt.make_trials(model, n=24, seed=1), progress=False)["locos"]
        methods["cite, 10 heads"] = lambda q: q.cite(heads=heads.top(10))
    else:
        methods |= {"attention": Question.attention, "word overlap": Question.word_overlap}
        methods |= {"leave one out": Question.leave_one_out, "ContextCite": Question.context_cite}
    for name, trials in _sets(model, options.data).items():
        part = list(trials.split()[0 if options.study == "choose" else 1])
        random.Random(0).shuffle(part)
        questions = [Question(model, trial) for trial in part]
        questions = [x for x in questions if len(x.sources) >= 4][: options.n]
        groups = group_names([question.trial for question in questions])
        rows = [
            {"method": method, "run": method, "group": group, **_judged(question, function)}
            for question, group in zip(tqdm(questions, name), groups, strict=True)
            for method, function in methods.items()
        ]
        alarms = sum(question.is_marked_unsupported() for question in questions)
        print(f"{name}: {len(questions)} questions, {alarms} of them marked as unsupported")
        print(_table(pd.DataFrame(rows)).to_string(), flush=True)


def _table(rows: pd.DataFrame) -> pd.DataFrame:
    """Intervals resample passages or facts. Each difference from `cite` is paired."""
    ours = rows_of(rows, "cite")
    table = {}
    for method, own in rows.groupby("method", sort=False):
        cells = {"seconds": f"{own['seconds'].mean():.1f}"}
        for metric, limits in (("first", (0, 1)), ("drop 1", None), ("drop 2", None)):
            cells[metric] = with_interval(*estimate(own[metric], own, 0, limits))
            paired = difference(own, ours, metric, 0, limits)
            cells[f"{metric}, less cite"] = with_interval(*paired[:3])
        table[method] = cells
    return pd.DataFrame(table).T


def needles(model: Model, options: argparse.Namespace) -> None:
    marked = lt.read_trials(options.data / "xquad_en.json", n=options.n)
    bare = [replace(trial, needle=None) for trial in marked]
    how = {"methods": "locos", "teacher_force": True, "progress": False}
    true = lt.score_heads(model, marked, **how)["locos"]
    cited = lt.score_heads(model, bare, needles="cited", **how)["locos"]
    print(lt.compare({"true": true, "cited": cited}, k=10))


if __name__ == "__main__":
    studies = {"choose": compare, "report": compare, "needles": needles}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("study", choices=studies)
    parser.add_argument("data", type=Path)
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--n", type=int, default=30, help="questions a set")
    parser.add_argument("--dtype", default="float32")
    arguments = parser.parse_args()
    studies[arguments.study](lt.load(arguments.model, dtype=arguments.dtype), arguments)
