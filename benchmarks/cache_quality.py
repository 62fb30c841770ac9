"""What does a smaller cache cost? `python benchmarks/cache_quality.py DATA_FOLDER`.

DATA_FOLDER holds the public files that docs/results.md names. Heads are scored on one part of
XQuAD. Questions of the other part are asked with their paragraph among others, under `compress` and
through the model's own `generate`.
"""

import argparse
import random
from pathlib import Path
from typing import Any

import pandas as pd
import torch
import transformers
from common import MODEL

import locos_tl as lt
from locos_tl.curves.curve import Axis, Curve, Design
from locos_tl.data.groups import group_names
from locos_tl.data.judge import Judge
from locos_tl.maths.statistics import seeded
from locos_tl.plots import figures

KEEP = (0.25, 0.5, 0.75)
LIMITS = {"sink": 16, "recent": 128}

Row = dict[str, Any]


class Examiner:
    def __init__(self, rankings: dict[str, lt.HeadScores], dtype: str) -> None:
        self.model = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=dtype)
        self.tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
        self.rankings = rankings

    def ask(self, trial: lt.Trial, scores: lt.HeadScores, keep: float) -> Row:
        prompt = self.tokenizer(trial.prompt, return_tensors="pt")
        with lt.compress(self.model, scores, keep=keep, **LIMITS) as small:
            tokens = self.model.generate(**prompt, do_sample=False, max_new_tokens=24)
        reply = self.tokenizer.decode(tokens[0, prompt["input_ids"].shape[1] :])
        accuracy = float(bool(Judge.of(trial).find(reply)))
        return {"groups": len(small.groups), "accuracy": accuracy, "nbytes": small.nbytes}

    def examine(self, trial: lt.Trial, seed: int) -> list[Row]:
        """A row for each ranking and size of cache."""
        shape = self.rankings["locos"].by_kv_group().values.shape
        drawn = torch.rand(shape, generator=seeded(seed))
        rankings = self.rankings | {"random": lt.HeadScores(drawn.repeat_interleave(3, 1))}
        least = self.ask(trial, rankings["random"], 0)
        whole = self.ask(trial, rankings["random"], 1)
        rows = []
        for name, scores in rankings.items():
            for found in (least, *(self.ask(trial, scores, keep) for keep in KEEP), whole):
                rows.append({"method": name, "kept": found["nbytes"] / whole["nbytes"], **found})
        return rows


def _show(table: pd.DataFrame, figure: Path) -> None:
    total = table["groups"].max()
    shared = table["groups"].isin([0, total])  # there every ranking is the same run
    runs = table["method"].mask(shared, "") + table["groups"].astype(str)
    table = table.assign(run=runs, verdict="", held_out=True)
    meta = {"seed": 0, "metric": "accuracy", "reference": "locos", "controls": ["random"]}
    axis = Axis("groups", "cache kept", untouched=total, drawn_as="kept")
    design = Design("Accuracy", axis, ("accuracy",), ("accuracy",), "random", ("kept", "nbytes"))
    curve = Curve(table, meta | {"notes": []}, design)
    print(curve)
    for pair in (("locos", "none"), ("attention", "none"), ("locos", "attention")):
        print(" - ".join(pair), curve.test(*pair).round(2), sep="\n")
    frame = curve.to_frame()
    frame["MB"] = frame["nbytes"] / 1e6
    figures.curves(
        frame[["method", "MB", "accuracy", "low", "high"]],
        "Accuracy with a smaller KV cache",
        "The leftmost point has sink and recent tokens alone. Bands: 95% intervals",
        "MB of keys and values held",
        "accuracy",
        controls=["random"],
    ).write_image(figure, scale=1.5)


def main(options: argparse.Namespace) -> None:
    model = lt.load(MODEL)
    file = options.data / "xquad_en.json"
    placing = {"model": model, "lengths": [options.length], "haystack": "related"}
    fit, held_out = lt.read_trials(file, n=240, **placing).as_chat(model).split()
    fit_questions = {trial.id.rsplit("-", 2)[0] for trial in fit}
    short = [x for x in lt.read_trials(file).as_chat(model) if x.id in fit_questions]
    how = {"methods": ["locos", "attention"], "teacher_force": True, "progress": False}
    rankings = dict(lt.score_heads(model, random.Random(0).sample(short, 30), **how))
    shuffled = random.Random(0).sample(list(held_out), len(held_out))
    groups = group_names(shuffled)
    examiner = Examiner(rankings, options.dtype)
    rows = []
    for number, trial in enumerate(shuffled[: options.n]):
        rows += [row | {"group": groups[number]} for row in examiner.examine(trial, number)]
        pd.DataFrame(rows).to_csv(options.figure.with_suffix(".csv"), index=False)
    _show(pd.DataFrame(rows), options.figure)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--n", type=int, default=50, help="questions")
    parser.add_argument("--length", type=int, default=2048)
    parser.add_argument("--dtype", default="float32")
    parser.add_argument("--figure", type=Path, default=Path("cache.png"))
    main(parser.parse_args())
