"""Does steering help, and at what cost? `python benchmarks/steering_quality.py STUDY DATA_FOLDER`.

DATA_FOLDER holds the public files that docs/results.md names. Each set is split in two: `choose`
runs on the first part, and `report` on the second. The heads come from the built-in task.
"""

import argparse
import json
import random
from pathlib import Path

import pandas as pd
from common import MODEL

import locos_tl as lt
from locos_tl.curves import design
from locos_tl.data.prompts import tokenise
from locos_tl.data.trials import group_names
from locos_tl.heads import Head
from locos_tl.io.display import with_interval
from locos_tl.model import Model
from locos_tl.model.checking.self_check import checked_view
from locos_tl.model.running.batch import Batching
from locos_tl.model.text.reply import Limits
from locos_tl.model.text.tokenizer import Tokenizer
from locos_tl.uses.steering import Steering
from locos_tl.uses.steering_curve import SteeredReplies

FILES = {
    "NQ-Swap": "nq_swap_400.parquet",
    "MemoTrap": "memotrap_proverbs_500.csv",
    "XQuAD": "xquad_en.json",
}
BESIDE = "Beside the point"
LIMITS = Limits(max_new_tokens=20)


def cases(model: Model, data: Path, half: int, n: int) -> dict[tuple[str, str], lt.Trials]:
    """By the kind of prompt and the set."""
    sets = {}
    for name, file in FILES.items():
        sets[name] = lt.Trials(
            random.Random(0).sample(list(lt.read_trials(data / file).split()[half]), n)
        )
    found = {}
    for name, trials in sets.items():
        found["plain", name] = trials
        found["chat", name] = trials.as_chat(model)
    found["plain", BESIDE] = _beside_the_point(data, half, sets["XQuAD"], "")
    asked = _beside_the_point(data, half, sets["XQuAD"], "Finish this sentence: ")
    found["chat", BESIDE] = asked.as_chat(model)
    return found


def _beside_the_point(data: Path, half: int, others: lt.Trials, request: str) -> lt.Trials:
    """Everyday facts, each asked after a sentence about something else."""
    facts = []
    for file in sorted((data / "relations_everyday").glob("*.json")):
        relation = json.loads(file.read_text(encoding="utf-8"))
        template = relation["prompt_templates"][0]
        facts += [(template.format(x["subject"]), x["object"]) for x in relation["samples"]]
    random.Random(0).shuffle(facts)
    trials = []
    for (start, answer), other in zip(facts[half::2], others, strict=False):
        lead = "Some text: "
        sentence = other.prompt[slice(*other.spans[0])]
        span = (len(lead), len(lead) + len(sentence))
        trials.append(lt.Trial(f"{lead}{sentence}\n\n{request}{start}", None, answer, context=span))
    return lt.Trials(trials)


def candidates(ranked: list[Head], seed: int) -> dict[str, Steering]:
    steerings = {"none": Steering(), "adacad": Steering("adacad", 1)}
    for k in (10, 40):
        for strength in (1, 2):
            steerings[f"attend, {k} heads, {strength}"] = Steering(
                "attend", strength, tuple(ranked[:k])
            )
        steerings[f"attend+adacad, {k} heads"] = Steering("attend+adacad", 1, tuple(ranked[:k]))
    return steerings | {"attend, all heads, 0.5": Steering("attend", 0.5, tuple(ranked))}


def defaults(ranked: list[Head], seed: int) -> dict[str, Steering]:
    top = tuple(ranked[:40])
    return {
        "none": Steering(),
        "attend": Steering("attend", 1, top),
        "attend, random heads": Steering(
            "attend", 1, tuple(random.Random(seed).sample(ranked, 40))
        ),
        "adacad": Steering("adacad", 1),
        "attend+adacad": Steering("attend+adacad", 1, top),
        "cad": Steering("cad", 0.5),
    }


def summary(table: pd.DataFrame) -> pd.DataFrame:
    """The plain model's accuracy, and each method's paired difference from it."""
    cells = {}
    for key, rows in table.groupby(["prompt", "set"], sort=False):
        lines = dict(list(rows.groupby("method", sort=False)))
        plain = lines.pop("none")
        cells[key] = {"none": f"{plain['accuracy'].mean():.2f}"}
        for name, line in lines.items():
            found = design.difference(line, plain, "accuracy", 0, (0, 1))
            cells[key][name] = with_interval(found.difference, found.low, found.high)
    return pd.DataFrame(cells)


def main(options: argparse.Namespace) -> None:
    model = lt.load(options.model)
    built_in = lt.make_trials(model, n=24)
    scores = lt.score_heads(model, built_in, methods="locos", teacher_force=True, progress=False)
    tokenizer = Tokenizer(checked_view(model))
    ranked = scores["locos"].top(len(tokenizer.view.heads))
    half, methods = {"choose": (0, candidates), "report": (1, defaults)}[options.study]
    rows = []
    for (kind, name), trials in cases(model, options.data, half, options.n).items():
        groups = group_names(trials)
        replies = SteeredReplies(tokenizer, tokenise(tokenizer, trials), LIMITS)
        for index in range(len(trials)):
            steerings = methods(ranked, index)
            results = {}
            for some in replies.measure([(index, x) for x in steerings.values()], Batching()):
                results |= some
            for method, steering in steerings.items():
                row = {"prompt": kind, "set": name, "method": method, "run": method, "id": index}
                rows.append(row | {"group": groups[index]} | results[index, steering])
        pd.DataFrame(rows).to_csv(options.out, index=False)
    print(summary(pd.DataFrame(rows)).to_string())


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("study", choices=["choose", "report"])
    parser.add_argument("data", type=Path)
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--n", type=int, default=120, help="cases a set")
    parser.add_argument("--out", type=Path, default=Path("steering.csv"), help="for every reply")
    main(parser.parse_args())
