"""What does a smaller cache cost? `python benchmarks/cache_quality.py DATA_FOLDER`.

DATA_FOLDER holds the public files that docs/results.md names. XQuAD's questions are asked with
their paragraph among others. The rule was chosen on the first part of the split, and this runs the
second. It resumes if it is repeated.
"""

import argparse
from pathlib import Path

import pandas as pd
from common import MODEL

import locos_tl as lt
from locos_tl.runs.ledger import Journal, resumable


def main(options: argparse.Namespace) -> None:
    model = lt.load(options.model, dtype=options.dtype)
    placing = {"model": model, "lengths": [1450], "haystack": "related"}
    trials = lt.read_trials(options.data / "xquad_en.json", n=420, **placing).as_chat(model)
    held_out = list(trials.split()[1])[: options.n]
    rivals = {"controls": []} if options.alone else {"later": True}
    with resumable(Journal(options.out / "progress", 0, ".jsonl"), None):
        curve = lt.cache_curve(model, held_out, keep=options.keep, max_new_tokens=24, **rivals)
    frame = curve.to_frame()
    frame.to_csv(options.out / "cache.csv", index=False)
    columns = ["method", "keep", "kept", "accuracy", "change", "change_low", "change_high"]
    print(f"{len(held_out)} questions", frame[[*columns, "logprob"]].to_string(), sep="\n")
    if not options.alone:
        metrics = ("accuracy", "logprob")
        print(pd.concat({x: curve.test("compress", "snapkv", metric=x) for x in metrics}).round(3))
    curve.plot().write_image(options.out / "cache.png", scale=1.5)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--dtype", default="float32")
    parser.add_argument("--n", type=int, help="questions, if not all")
    parser.add_argument("--keep", type=float, nargs="+", default=[0.1, 0.25, 1])
    parser.add_argument("--alone", action="store_true", help="without rivals and later questions")
    parser.add_argument("--out", type=Path, default=Path("cache-quality"))
    main(parser.parse_args())
