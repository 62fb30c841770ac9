"""Does steering help, and at what cost? `python benchmarks/steering_quality.py STUDY DATA_FOLDER`.

DATA_FOLDER holds the public files that docs/results.md names. Each set is split in two: defaults
were chosen on the first part, and the second is reported. The heads come from the built-in task.
"""

import argparse
import random
from pathlib import Path

import pandas as pd
from common import MODEL

import locos_tl as lt
from locos_tl.curves.curve import Curve
from locos_tl.data import side_tasks
from locos_tl.model.view.protocol import Model

FILES = {
    "NQ-Swap": "nq_swap_400.parquet",
    "MemoTrap": "memotrap_proverbs_500.csv",
    "XQuAD": "xquad_en.json",
}
SHORT = {"max_new_tokens": 12, "progress": False}


def _part(file: Path, half: int, n: int) -> list[lt.Trial]:
    return random.Random(0).sample(list(lt.read_trials(file).split()[half]), n)


def choose(model: Model, scores: lt.HeadScores, options: argparse.Namespace) -> None:
    for name, file in FILES.items():
        trials = _part(options.data / file, 0, options.n)
        how = {"k": [5, 10, 20], "strength": [0, 0.5, 1, 2], "controls": ["cad", "decore"]}
        curve = lt.steering_curve(model, trials, scores, **how, **SHORT)
        table = curve.to_frame().pivot(index=["method", "k"], columns="strength", values="accuracy")
        print(name, table.round(2), sep="\n", flush=True)


def report(model: Model, scores: lt.HeadScores, options: argparse.Namespace) -> None:
    """Each method as it did best on the first part. MemoTrap's prompts are meant to be continued,
    and the other two sets' questions go into the chat template."""
    sets = {name: _part(options.data / file, 1, options.n) for name, file in FILES.items()}
    sets["beside the point"] = _beside_the_point(sets["XQuAD"])
    for name in ("NQ-Swap", "XQuAD"):
        sets[name] = list(lt.Trials(sets[name]).as_chat(model))
    how = {"max_new_tokens": 24, "progress": False}
    for name, trials in sets.items():
        ours = lt.steering_curve(
            model, trials, scores, strength=[0, 2], controls=options.controls, **how
        )
        peers = lt.steering_curve(
            model, trials, scores, k=10, strength=0.5, controls=["cad", "decore"], **how
        )
        rivals = peers.trials.query("method != 'locos'").assign(strength=2.0)
        curve = Curve(pd.concat([ours.trials, rivals]), ours.meta, ours.design)
        print(
            f"{name}, {len(trials)} trials",
            curve.to_frame()[["method", "strength", "accuracy", "memory", "tokens"]].round(2),
            sep="\n",
        )
        pairs = [(x, "none") for x in ("locos", *options.controls, "cad", "decore")]
        pairs += [("locos", "cad"), ("locos", "decore")]
        tests = {f"{a} - {b}": curve.test(a, b).query("strength == 2") for a, b in pairs}
        print(pd.concat(tests).round(2), flush=True)


def _beside_the_point(others: list[lt.Trial]) -> list[lt.Trial]:
    """Questions that the model answers from memory, after a sentence about something else."""
    trials = []
    for trial, other in zip(side_tasks.recall_out_of_domain(), others, strict=False):
        lead = "Some text: "
        passage = other.prompt[slice(*other.spans[0])]
        span = (len(lead), len(lead) + len(passage))
        trials.append(
            lt.Trial(f"{lead}{passage}\n\n{trial.prompt}", None, trial.answer, context=span)
        )
    return trials


def long_replies(model: Model, scores: lt.HeadScores, options: argparse.Namespace) -> None:
    trials = []
    for trial in _part(options.data / FILES["XQuAD"], 1, options.n):
        passage = trial.prompt[slice(*trial.context_span)]
        prompt = f"Here is a text.\n\n{passage}\n\nExplain it to a child, in your own words."
        trials.append(lt.Trial(prompt, None, "none", context=passage))
    curve = lt.steering_curve(
        model,
        lt.Trials(trials).as_chat(model),
        scores,
        strength=[0, 2],
        controls=[],
        max_new_tokens=100,
        end_at="stop token",
        progress=False,
    )
    print(curve.to_frame()[["method", "strength", "repeated", "pasted", "tokens"]].round(2))
    print(
        curve.test("locos", "none", metric="repeated"), curve.test("locos", "none", metric="pasted")
    )


if __name__ == "__main__":
    studies = {"choose": choose, "report": report, "long": long_replies}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("study", choices=studies)
    parser.add_argument("data", type=Path)
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--n", type=int, default=60, help="trials a set")
    parser.add_argument("--controls", nargs="*", default=["random", "all"])
    parser.add_argument("--dtype", default="float32")
    arguments = parser.parse_args()
    loaded = lt.load(arguments.model, dtype=arguments.dtype)
    built_in = lt.make_trials(loaded, n=24)
    heads = lt.score_heads(loaded, built_in, methods="locos", teacher_force=True, progress=False)
    studies[arguments.study](loaded, heads["locos"], arguments)
