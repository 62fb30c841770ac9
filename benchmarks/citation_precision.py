"""Do the cited sources bear on their statement? `python benchmarks/citation_precision.py`.

chatbot_replies.jsonl holds short replies of a chatbot, each statement with the sentences of the
documents that bear on it. They are model-written and model-labelled. The rule for citing is chosen
on the even rows, and reported on the odd ones.
"""

import json
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch
from common import MODEL
from torch import Tensor

import locos_tl as lt
from locos_tl.citing import citations
from locos_tl.io.display import with_interval
from locos_tl.maths.statistics import interval, resampled_means

Rule = Callable[[Tensor, Tensor], list[int]]


def by_score(share: float) -> Rule:
    def rule(scores: Tensor, by_step: Tensor) -> list[int]:
        best = scores.argsort(descending=True)[:3].tolist()
        return [index for index in best if scores[index] > max(0, share * float(scores.max()))]

    return rule


def by_win(share: float) -> Rule:
    def rule(scores: Tensor, by_step: Tensor) -> list[int]:
        with patch.object(citations, "_NEAR_THE_LARGEST", share):
            return best_sources(scores, by_step)

    return rule


best_sources = citations.best_sources
RULES = {f"score ≥ {x:.2f} of the best": by_score(x) for x in (1 / 3, 1 / 2)}
RULES |= {f"win ≥ {x:.2f} of the largest": by_win(x) for x in (1 / 3, 1 / 2, 2 / 3)}


def counts(found: Any, row: dict[str, Any], rule: Rule) -> list[int]:
    """Right citations, all citations, true sources, invented statements, and those with none."""
    right = n_cited = n_true = n_invented = n_marked = 0
    for statement, labelled in zip(found.statements, row["reply"], strict=True):
        with patch.object(citations, "best_sources", rule):
            [cited] = found.span(statement.start, statement.end).cited
        numbers = {found.sources.index(source) for source in cited}
        right += len(numbers & set(labelled["sources"]))
        n_cited += len(numbers)
        n_true += len(labelled["sources"])
        n_invented += not labelled["sources"]
        n_marked += not labelled["sources"] and not numbers
    return [right, n_cited, n_true, n_invented, n_marked]


def cite(model: Any, row: dict[str, Any]) -> Any:
    documents = [{"id": i, "text": " ".join(text)} for i, text in enumerate(row["documents"], 1)]
    reply = " ".join(statement["text"] for statement in row["reply"])
    messages = [{"role": "user", "content": row["question"]}]
    return lt.cite(model, messages, reply, documents=documents)


def main(half: str = "report", name: str = MODEL) -> None:
    lines = Path(__file__).with_name("chatbot_replies.jsonl").read_text().splitlines()
    rows = [json.loads(line) for line in lines[half == "report" :: 2]]
    model = lt.load(name)
    found = [cite(model, row) for row in rows]
    print(f"{len(rows)} replies, {sum(len(row['reply']) for row in rows)} statements")
    for label, rule in RULES.items():
        table = torch.tensor([counts(*both, rule) for both in zip(found, rows, strict=True)])
        means = torch.cat([table.double().mean(0)[None], resampled_means(table, 0)])
        ratios = (means[:, 0] / means[:, column] for column in (1, 2))
        precision, recall = (with_interval(x[0].item(), *interval(x[1:]).tolist()) for x in ratios)
        *_, invented, marked = table.sum(0).tolist()
        print(f"{label}: precision {precision}, recall {recall}; {marked} of {invented} marked")


if __name__ == "__main__":
    main(*sys.argv[1:])
